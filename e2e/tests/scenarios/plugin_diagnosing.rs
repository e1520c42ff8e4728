//! `kubectl outrigger why`, `stuck`, `orphans` and `preflight`.

use std::{
    fs,
    io::Read,
    process::{Command, Stdio},
};

use crate::{
    fixtures::{attached, is_list},
    journal::{abandon, nothing_remains, until_orphaned},
    plugin::{command, output, paste, run, until_stuck},
    prelude::*,
};

scenarios! {
    same: [
        why_follows_a_claim_from_a_misspelt_class_to_a_pod_that_holds_it,
        why_gives_the_way_out_when_a_node_is_gone_and_the_driver_answers_not_found,
        why_names_a_controller_that_nobody_leads,
        stuck_groups_by_cause_and_prints_a_drivers_error_as_text,
        the_plugin_names_what_it_may_not_read_and_only_reads,
        colour_and_progress_show_only_on_a_terminal,
    ],
    differs: [
        orphans_gives_the_commands_that_let_an_entry_and_an_orphan_go @ Alone,
        the_plugins_preflight_is_that_of_csi_preflight @ Alone,
        stuck_holds_50_000_volumes_in_100_mebibytes @ Heavy,
    ],
}

async fn why_follows_a_claim_from_a_misspelt_class_to_a_pod_that_holds_it(w: &mut World) -> Result<()> {
    w.class(json!({"parameters": secret_parameters(w, "provisioner-secret", "login")})).await?;
    w.claim("typo", json!({"spec": {"storageClassName": w.own("clas")}})).await?;
    let report = until_stuck(w, "pvc/typo", "ClassMissing").await?;
    assert!(text(&report["blocker"]["detail"]).ends_with(&format!("did you mean {}?", w.own("class"))), "{report}");

    let claim = w.claim("data", json!({})).await?;
    until_stuck(w, "pvc/data", "DriverNotInstalled").await?;
    w.csi_node("node", &[]).await?;
    let report = until_stuck(w, "persistentvolumeclaims data", "SecretMissing").await?;
    assert!(text(&report["blocker"]["detail"]).contains(&format!("{}/login", w.name)), "{report}");

    w.secret("login", "one").await?;
    until_stuck(w, "pvc/data", "Unanswered").await?;
    assert_eq!(run(w, "why pvc/data --after=1h").await?.code, 0);
    let _provisioner = w.start(Provisioner, "--leader-election").await?;
    let volume = w.bound(&claim).await?;
    let healthy = run(w, "why pvc/data").await?;
    let is_shown = |part: &str| healthy.stdout.contains(part);
    assert!(healthy.code == 0 && is_shown(&volume.name) && is_shown("leads as provisioner"), "{}", healthy.stdout);

    let source = json!({"persistentVolumeClaim": {"claimName": "data"}});
    w.pod("user", source, &[], json!({"spec": {"nodeName": w.own("node")}})).await?;
    until_stuck(w, "pod/user", "NodeGone").await?;
    claim.delete().await?;
    let report = until_stuck(w, "pvc/data", "HeldByPod").await?;
    assert_eq!(report["finalizers"][0]["owner"], "kube-controller-manager");
    Ok(())
}

async fn why_gives_the_way_out_when_a_node_is_gone_and_the_driver_answers_not_found(w: &mut World) -> Result<()> {
    let [node, _] = w.node("node", "zone", "a").await?;
    w.node("next", "zone", "a").await?;
    let _attacher = w.start(Attacher, NO_RETRIES).await?;
    let (_, volume) = w.bound_claim("data", json!({})).await?;
    let attachment = attached(w, "a", &volume).await?;
    w.driver.script::<Unpublish>(|_| Act::Fail(Code::NotFound, "no such instance".into()));
    attachment.delete().await?;
    let blocker = until_stuck(w, "pvc/data", "DetachFailed").await?["blocker"].take();
    assert!(text(&blocker["detail"]).contains(&node.name) && text(&blocker["lastError"]).contains("no such instance"));

    node.delete_and_wait().await?;
    let report = until_stuck(w, &format!("va/{}", attachment.name), "NodeGoneNotFound").await?;
    assert!(
        ["\"id-data\"", "\"id-node\""].iter().all(|part| text(&report["blocker"]["detail"]).contains(part)),
        "{report}"
    );
    assert_eq!(report["finalizers"][0]["name"], attacher_finalizer(w));
    paste(w, &report["blocker"]["command"])?;
    attachment.until_gone().await?;

    // The same command must not free a later attachment of that name.
    let later = w.attachment("a", &volume, "next").await?;
    later.until_field("/status/attached", true).await?;
    assert!(paste(w, &report["blocker"]["command"]).is_err());
    assert!(holds(&later.read().await?, &attacher_finalizer(w)));
    Ok(())
}

async fn why_names_a_controller_that_nobody_leads(w: &mut World) -> Result<()> {
    w.class(json!({})).await?;
    w.claim("data", json!({})).await?;
    let spec =
        json!({"holderIdentity": "gone", "leaseDurationSeconds": 15, "renewTime": "2020-01-01T00:00:00.000000Z"});
    let lease = w.api.create("Lease", &w.driver_name().replace('.', "-"), json!({"spec": spec})).await?;
    let report = until_stuck(w, "pvc/data", "NoLeader").await?;
    assert!(text(&report["blocker"]["detail"]).contains(&lease.name), "{report}");
    Ok(())
}

async fn stuck_groups_by_cause_and_prints_a_drivers_error_as_text(w: &mut World) -> Result<()> {
    const HOSTILE: &str = "quota\x1b[2J\nNothing is stuck\u{9b}";
    w.class(json!({})).await?;
    w.bound_claim("healthy", json!({})).await?;
    assert_eq!(run(w, "stuck").await?.code, 0);
    w.driver.script::<Create>(|_| Act::Fail(Code::Internal, HOSTILE.into()));
    let _provisioner = w.start(Provisioner, NO_RETRIES).await?;
    for name in ["a", "b"] {
        w.claim(name, json!({})).await?.event("ProvisioningFailed", "quota").await?;
    }
    w.claim("c", json!({"spec": {"storageClassName": "absent"}})).await?;

    let listed = run(w, "stuck -o json").await?;
    let report = listed.json();
    let stuck = report["stuck"].as_array().unwrap().iter();
    let mut found: Vec<_> = stuck.map(|it| (text(&it["object"]["name"]), text(&it["cause"]))).collect();
    found.sort_unstable();
    assert_eq!(found, [("a", "ProvisioningFailed"), ("b", "ProvisioningFailed"), ("c", "ClassMissing")]);
    let (table, why) = (run(w, "stuck").await?, run(w, "why pvc/a").await?);
    assert!(table.stdout.contains("The volume cannot be created (2)"), "{}", table.stdout);
    for output in [listed, table, why] {
        assert!(output.code == 1 && output.stdout.contains("quota"), "{}", output.stdout);
        assert!(!output.stdout.contains(|c: char| c.is_control() && c != '\n'), "{:?}", output.stdout);
        assert!(!output.stdout.contains("\nNothing is stuck"));
    }
    Ok(())
}

async fn the_plugin_names_what_it_may_not_read_and_only_reads(w: &mut World) -> Result<()> {
    w.class(json!({})).await?;
    w.claim("data", json!({})).await?;
    // The attacher's role may read PVs, and neither claims nor classes.
    w.expects_refusals = true;
    let mut kubeconfig: Value = serde_json::from_slice(&fs::read(w.kubeconfig(Attacher).await?)?)?;
    kubeconfig["contexts"][0]["context"]["namespace"] = json!(w.name);
    fs::write(w.folder.join("limited"), kubeconfig.to_string())?;
    let limited = async |w: &World, line: &str| {
        let mut command = Command::new(w.binaries.own("kubectl-outrigger"));
        command.current_dir(&w.folder).args(line.split(' ')).args(["--kubeconfig", "limited", "--context", "test"]);
        output(command).await
    };
    let refused = limited(w, "why pvc/data").await?;
    let message = format!("cannot read PersistentVolumeClaim {}/data", w.name);
    assert!(refused.code == 2 && refused.stderr.contains(&message), "{}", refused.stderr);

    w.grant(Attacher, "persistentvolumeclaims", "get list").await?;
    let absent = limited(w, "why pvc/other").await?;
    assert!(absent.code == 2 && absent.stderr.contains("there is no PersistentVolumeClaim"), "{}", absent.stderr);
    for (line, part) in [
        ("why pvc/data", "Cannot read storageclasses"),
        ("stuck", "Cannot read pods in the namespace"),
        ("orphans", "Cannot read leases"),
        ("check", "Cannot read deployments"),
    ] {
        let output = limited(w, line).await?;
        assert!(output.code == 2 && output.stdout.contains(part), "{line}: {}", output.stdout);
    }
    assert!(w.plane.audit(&w.name)?.iter().all(|request| ["get", "list"].contains(&text(&request["verb"]))));
    Ok(())
}

async fn orphans_gives_the_commands_that_let_an_entry_and_an_orphan_go(w: &mut World) -> Result<()> {
    assert_eq!(run(w, "orphans").await?.code, 0);
    let (_, volume) = abandon(w, json!({})).await?;
    let listed = run(w, "orphans -o json").await?;
    let entry = listed.json()["entries"][0].take();
    assert_eq!((listed.code, text(&entry["volume"]), text(&entry["state"])), (1, &*volume.name, "abandoned"));
    assert_eq!(entry["bytes"], GIB);

    let lease = w.api.object("Lease", text(&entry["lease"]["name"]));
    let annotations = lease.read().await?["metadata"]["annotations"].take();
    paste(w, &entry["command"])?;
    assert_eq!(run(w, "orphans -o json").await?.json()["entries"], json!([]));
    lease.patch(json!({"metadata": {"annotations": annotations}})).await?;

    let provisioner = w.start(Provisioner, "").await?;
    until_orphaned(&volume).await?;
    let orphan = run(w, "orphans -o json --context test").await?.json()["orphans"][0].take();
    assert_eq!(
        [&orphan["name"], &orphan["formerClaim"], &orphan["bytes"]],
        [&entry["volume"], &entry["claim"], &json!(GIB)]
    );
    assert!(text(&orphan["command"]).ends_with(" --context=test"), "{orphan}");
    let table = run(w, "orphans --context test").await?;
    assert!(table.code == 1 && table.stdout.contains(text(&orphan["command"])), "{}", table.stdout);
    w.until_volumes_reconciled(&provisioner).await?;
    assert_eq!(w.driver.count::<Delete>(), 0);
    paste(w, &orphan["command"])?;
    nothing_remains(w, &volume).await
}

async fn the_plugins_preflight_is_that_of_csi_preflight(w: &mut World) -> Result<()> {
    assert_eq!(run(w, "preflight").await?.code, 0);
    w.volume("ceph", json!({"spec": {"rbd": {"monitors": ["m"], "image": "i"}}})).await?;
    for format in ["table", "json"] {
        let mut program = Command::new(w.binaries.own("csi-preflight"));
        program.env("KUBECONFIG", &w.plane.admin_kubeconfig).args(["-o", format]);
        let (own, plugins) = (output(program).await?, run(w, &format!("preflight -o {format}")).await?);
        assert_eq!((plugins.code, plugins.stdout), (1, own.stdout));
    }
    Ok(())
}

async fn colour_and_progress_show_only_on_a_terminal(w: &mut World) -> Result<()> {
    w.claim("data", json!({})).await?;
    let proxy = outrigger_e2e::proxy::Proxy::start(&w.plane.admin_kubeconfig).await?;
    let multiply = |list: &mut Value| list["items"] = vec![list["items"][0].take(); 1000].into();
    proxy.judge(
        move |line| if is_list(line, "persistentvolumeclaims") { Verdict::rewrite(multiply) } else { Verdict::Pass },
    );
    let line = format!("{} stuck -n {}", w.binaries.own("kubectl-outrigger").display(), w.name);
    let on_terminal = ["script", "--quiet", "--return", "/dev/null", "--command"];
    for (wrapper, no_colour, expected) in
        [(&on_terminal[..], "", [true, true]), (&on_terminal, "1", [false, true]), (&["sh", "-c"], "", [false, false])]
    {
        let mut command = Command::new(wrapper[0]);
        command.args(&wrapper[1..]).arg(&line).env("KUBECONFIG", &proxy.kubeconfig).env("NO_COLOR", no_colour);
        let shown = output(command).await?;
        let all = shown.stdout + &shown.stderr;
        assert_eq!(shown.code, 1, "{all}");
        assert_eq!(["\x1b[", "Reading persistentvolumeclaims: 1000"].map(|part| all.contains(part)), expected, "{all}");
    }
    Ok(())
}

/// The proxy turns one real volume into many, each with its claim, its PV and an attachment that fails to detach.
async fn stuck_holds_50_000_volumes_in_100_mebibytes(w: &mut World) -> Result<()> {
    const VOLUMES: usize = 50_000;
    const SEED: &str = "00000000-seed-0000-0000-000000000000";
    w.node("node", "zone", "a").await?;
    let attacher = w.start(Attacher, NO_RETRIES).await?;
    let attachment =
        attached(w, &format!("{SEED}-{}", "0".repeat(26)), &w.bound_claim(SEED, json!({})).await?.1).await?;
    w.driver.script::<Unpublish>(|_| Act::fail(Code::Internal));
    attachment.delete().await?;
    attachment.until("a detachError", |it| it["status"]["detachError"].is_object()).await?;
    attacher.kill();

    let proxy = outrigger_e2e::proxy::Proxy::start(&w.plane.admin_kubeconfig).await?;
    let multiply = |list: &mut Value| {
        let mut item = list["items"][0].take();
        item["metadata"].as_object_mut().unwrap().remove("managedFields");
        let item = item.to_string();
        let copy = |number| serde_json::from_str::<Value>(&item.replace("00000000-seed", &format!("{number:08}-copy")));
        list["items"] = (0..VOLUMES).map(|number| copy(number).unwrap()).collect();
    };
    proxy.judge(move |line| {
        let is_volumes =
            ["persistentvolumeclaims", "persistentvolumes", "volumeattachments"].iter().any(|it| is_list(line, it));
        if is_volumes { Verdict::rewrite(multiply) } else { Verdict::Pass }
    });
    let mut plugin = command(w, "stuck -A").env("KUBECONFIG", &proxy.kubeconfig).stdout(Stdio::piped()).spawn()?;
    let measure = move || {
        // The report is far longer than a pipe holds, so the plugin is still running when its first line has come.
        let (mut stdout, mut report) = (plugin.stdout.take().unwrap(), vec![0; 1]);
        stdout.read_exact(&mut report)?;
        let status = fs::read_to_string(format!("/proc/{}/status", plugin.id()))?;
        stdout.read_to_end(&mut report)?;
        anyhow::Ok((status, String::from_utf8(report)?, plugin.wait()?.code()))
    };
    let (status, report, code) = tokio::task::spawn_blocking(measure).await??;
    assert_eq!((code, report.lines().next()), (Some(1), Some("The volume cannot be detached (50000)")));
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    let mebibytes = peak.trim().trim_end_matches(" kB").parse::<u32>()? / 1024;
    println!("The plugin's peak was {mebibytes} MiB");
    assert!(mebibytes < 100, "{mebibytes} MiB");
    Ok(())
}
