//! Whatever the API server can store decodes, so that another's object never stops the work.

use crate::{
    credentials::{LISTED, admin_kubeconfig, preflight_says},
    fixtures::*,
    plugin,
    prelude::*,
    snapshot_fixtures::{ready_snapshot, release, set_up},
};

scenarios! {
    differs: [
        another_drivers_odd_times_and_sizes_stop_no_work @ Alone @ Since(31),
        a_snapshot_with_a_time_in_the_year_9999_and_an_unknown_mode_is_deleted @ Alone,
    ],
}

/// With their offsets, the second is in the year 10000 and the third before the year 0.
const TIMES: [&str; 6] = [
    "9999-12-31T23:59:59Z",
    "9999-12-31T23:59:59-23:00",
    "0000-01-01T00:00:00+23:00",
    "0000-01-01T00:00:00Z",
    "0001-01-01T00:00:01Z",
    "1969-12-31T23:59:59Z",
];
const SIZES: [&str; 6] = ["1e30", "9Ei", "1n", "0.1", "9223372036854775807", "1.5Gi"];

fn condition_at(time: &str) -> Value {
    json!({"conditions": [{"type": "Odd", "status": "True", "lastProbeTime": time, "lastTransitionTime": time}]})
}

async fn odd_objects(w: &World, number: usize) -> Result<()> {
    let name = format!("odd{number}");
    let time = TIMES[number];
    let spec =
        json!({"csi": {"driver": "other.test"}, "capacity": {"storage": SIZES[number]}, "storageClassName": name});
    let volume = w.volume(&name, json!({"spec": spec})).await?;
    volume.until_field("/status/phase", "Available").await?;
    volume.patch_status(json!({"lastPhaseTransitionTime": time})).await?;
    let claim = w.claim(&name, merged(sized(SIZES[number]), json!({"spec": {"storageClassName": "other"}}))).await?;
    claim.patch_status(condition_at(time)).await?;
    let (seconds, zone) = time.split_at(19);
    let renewed = format!("{seconds}.000000{zone}");
    w.api.create("Lease", &name, json!({"spec": {"acquireTime": renewed, "renewTime": renewed}})).await?;
    let node = w.api.create("Node", &w.own(&name), json!({})).await?;
    node.patch_status(json!({"conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": time}]})).await?;
    Ok(())
}

async fn another_drivers_odd_times_and_sizes_stop_no_work(w: &mut World) -> Result<()> {
    many(TIMES.len(), async |number| odd_objects(w, number).await).await?;
    w.class(json!({})).await?;
    w.csi_node(NODE, &[]).await?;
    for form in ["protobuf", "json"] {
        let mut controllers = Vec::new();
        for role in [Provisioner, Attacher, Resizer] {
            let proxy = w.proxy(role).await?;
            // The proxy asks for JSON whenever it may have to alter an answer.
            proxy.judge(move |_| if form == "json" { Verdict::rewrite(|_| {}) } else { Verdict::Pass });
            controllers.push((w.start_through(&proxy, role, NO_RETRIES).await?, proxy));
        }
        let (claim, volume) = provisioned(w, form).await?;
        claim.patch_status(condition_at(TIMES[0])).await?;
        expand(&claim, "2Gi").await?;
        attached(w, form, &volume).await?.delete_and_wait().await?;
        claim.delete().await?;
        volume.until_gone().await?;
        for (controller, proxy) in &controllers {
            assert!(proxy.content_types("/persistentvolumes?").iter().all(|it| it.contains(form)));
            assert!(!controller.log().contains("decode"), "{}", controller.log());
        }
    }

    let preflight = preflight_says(w, &admin_kubeconfig(w)?.to_string(), LISTED).await?;
    let stuck = plugin::run(w, "stuck --after=0").await?;
    assert!(stuck.stdout.contains("odd0"), "{}", stuck.stderr);
    for said in [preflight, stuck.stdout, stuck.stderr] {
        assert!(!said.contains("decode") && !said.contains("panicked"), "{said}");
    }
    Ok(())
}

async fn a_snapshot_with_a_time_in_the_year_9999_and_an_unknown_mode_is_deleted(w: &mut World) -> Result<()> {
    let (controller, _) = set_up(w, "").await?;
    let (snapshot, content) = ready_snapshot(w, "snap", json!({})).await?;
    w.imported_content("odd", json!({"spec": {"sourceVolumeMode": "Tape"}})).await?;
    let error = json!({"time": TIMES[0], "message": "odd"});
    content.patch_status(json!({"error": error})).await?;
    snapshot.patch_status(json!({"creationTime": TIMES[0], "error": error})).await?;
    snapshot.delete().await?;
    release(&content).await?;
    snapshot.until_gone().await?;
    assert!(!controller.log().contains("decode"), "{}", controller.log());
    Ok(())
}
