//! Unusual replies from the driver: compressed, malformed and large ones.

use outrigger_e2e::driver::RawReply;
use outrigger_proto::csi::{self, GetPluginInfoRequest, ListVolumesRequest, ProbeRequest, list_volumes_response};

use crate::prelude::*;

scenarios! {
    differs: [
        a_driver_that_gzips_its_replies_is_served,
        a_status_keeps_its_code_whatever_else_is_malformed,
        a_volume_is_found_again_after_a_reply_without_a_status,
        a_reply_over_4_mib_is_an_error_that_names_the_limit,
        one_page_may_list_100_000_volumes,
    ],
}

const CALLS: &str = "csi_sidecar_operations_seconds_count";

async fn a_driver_that_gzips_its_replies_is_served(w: &mut World) -> Result<()> {
    w.driver.storage().compresses = true;
    let _provisioner = w.start(Provisioner, NO_RETRIES).await?;
    w.class(json!({})).await?;
    w.bound(&w.claim("data", json!({})).await?).await?;
    assert_eq!(w.driver.count::<Create>(), 1);
    Ok(())
}

async fn a_status_keeps_its_code_whatever_else_is_malformed(w: &mut World) -> Result<()> {
    let probe = w.program("livenessprobe").flags("--probe-timeout=30s").spawn()?;
    probe.until_status("/healthz", 200).await?;
    let cases = [
        (vec![("grpc-status", "5"), ("grpc-message", "gone"), ("grpc-status-details-bin", "!")], "NotFound", "gone"),
        (vec![("grpc-status", "3"), ("grpc-message", "a%20%FF%")], "InvalidArgument", "a \u{fffd}%"),
        (vec![("grpc-status", "42"), ("grpc-message", "new")], "Code(42)", "new"),
    ];
    for (status, code, message) in cases {
        for reply in [
            RawReply { headers: status.clone(), ..RawReply::default() },
            RawReply { trailers: status, ..RawReply::default() },
        ] {
            w.driver.replace_replies::<ProbeRequest>(reply);
            assert_eq!(
                probe.get("/healthz")?,
                (500, format!("Probe failed: rpc error: code = {code} desc = {message}"))
            );
        }
        probe.until_metric(CALLS, &["Probe", &format!("grpc_status_code=\"{code}\"")], 2).await?;
    }
    w.driver.release();
    assert_eq!(probe.get("/healthz")?.0, 200);
    Ok(())
}

/// The driver has made the volume. If the error counted as its final answer, the volume would leak.
async fn a_volume_is_found_again_after_a_reply_without_a_status(w: &mut World) -> Result<()> {
    w.driver.replace_replies::<Create>(RawReply { body: vec![0; 5], ..RawReply::default() });
    let provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    w.class(json!({})).await?;
    let claim = w.claim("data", json!({})).await?;
    provisioner.until_logged("the driver's reply is malformed").await?;
    claim.delete().await?;
    claim.until_gone().await?;
    w.driver.call::<Create>(w.driver.count::<Create>() + 2).await?;
    w.driver.release();
    w.driver.until_holding(0).await
}

async fn a_reply_over_4_mib_is_an_error_that_names_the_limit(w: &mut World) -> Result<()> {
    let padded = |pad| {
        w.driver.play::<GetPluginInfoRequest>(vec![Act::Alter(pad)]);
        w.program("livenessprobe").spawn()
    };
    for compresses in [false, true] {
        w.driver.storage().compresses = compresses;
        let probe = padded(|reply| reply.vendor_version = "x".repeat((4 << 20) - 100))?;
        probe.until_metric(CALLS, &["GetPluginInfo", "OK"], 1).await?;
        let probe = padded(|reply| reply.vendor_version = "x".repeat(4 << 20))?;
        probe.until_logged("the driver's reply is over the limit of 4 MiB").await?;
        probe.until_status("/healthz", 200).await?;
    }
    Ok(())
}

async fn one_page_may_list_100_000_volumes(w: &mut World) -> Result<()> {
    enable(w, &[ControllerRpc::ListVolumes, ControllerRpc::ListVolumesPublishedNodes]);
    w.driver.play(vec![Act::<ListVolumesRequest>::Alter(|reply| {
        let entry = |number: u32| list_volumes_response::Entry {
            volume: Some(csi::Volume { volume_id: format!("{number:0>200}"), ..Default::default() }),
            status: Some(list_volumes_response::VolumeStatus { published_node_ids: vec!["n".repeat(100)] }),
        };
        reply.entries = (0..100_000).map(entry).collect();
    })]);
    let attacher = w.start(Attacher, "--reconcile-sync=200ms --timeout=1m").await?;
    w.driver.call::<ListVolumesRequest>(2).await?;
    assert_eq!(attacher.metric(CALLS, &["ListVolumes", "ResourceExhausted"]), None);
    assert!(attacher.metric(CALLS, &["ListVolumes", "OK"]) >= Some(1.));

    // The length in front of a message is enough to refuse it.
    let body = [&[0][..], &((128_u32 << 20) + 1).to_be_bytes()].concat();
    w.driver.replace_replies::<ListVolumesRequest>(RawReply { body, ..RawReply::default() });
    attacher.until_logged("the driver's reply is over the limit of 128 MiB").await
}
