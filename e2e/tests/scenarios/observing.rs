//! Metrics and logs, and what must never be in them.

use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use outrigger_e2e::life_cycle::{self, Narrator};

use crate::prelude::*;

scenarios! {
    same: [upstreams_metrics_keep_their_names_and_labels, the_metrics_path_can_be_moved],
    differs: [each_controller_has_client_gos_rest_client_metrics, the_host_label_leaves_out_the_credentials_of_the_servers_url, our_own_metrics_show_waiting_and_finished_work, a_secret_shows_nowhere, json_logs_name_the_object_and_keep_text_as_text],
}

async fn upstreams_metrics_keep_their_names_and_labels(w: &mut World) -> Result<()> {
    let scraped = life_cycle::on_control_plane(w, &mut Narrator::new(|_, _| {})).await?;
    let driver = w.driver_name();
    let resizer_queue = format!("{driver}-pvc");
    let expected = [
        ("CreateVolume", &["claims", "volumes"][..]),
        ("ControllerPublishVolume", &["csi-attacher-va"]),
        ("ControllerExpandVolume", &[&resizer_queue]),
    ];
    for (metrics, (method, queues)) in scraped.iter().zip(expected) {
        let labels =
            format!(r#"driver_name="{driver}",grpc_status_code="OK",method_name="/csi.v1.Controller/{method}""#);
        let mut wanted = vec![
            "# HELP csi_sidecar_operations_seconds [ALPHA] ".to_owned(),
            format!("csi_sidecar_operations_seconds_bucket{{{labels},le=\"600\"}}"),
            r#"csi_sidecar_operations_seconds_count{driver_name="unknown-driver",grpc_status_code="OK",method_name="/csi.v1.Identity/Probe"} 1"#.into(),
            "process_start_time_seconds ".into(),
            "process_resident_memory_bytes ".into(),
            "process_cpu_seconds_total ".into(),
        ];
        for family in [
            "depth",
            "adds_total",
            "retries_total",
            "queue_duration_seconds_sum",
            "work_duration_seconds_sum",
            "unfinished_work_seconds",
        ] {
            wanted.extend(queues.iter().map(|queue| format!("workqueue_{family}{{name=\"{queue}\"}}")));
        }
        for start in wanted {
            assert!(metrics.lines().any(|line| line.starts_with(&start)), "no {start}");
        }
    }
    Ok(())
}

async fn each_controller_has_client_gos_rest_client_metrics(w: &mut World) -> Result<()> {
    let (provisioner, proxy) = w.start_behind_proxy(Provisioner, "").await?;
    let config: Value = serde_json::from_slice(&std::fs::read(&proxy.kubeconfig)?)?;
    let host = format!("host=\"{}\"", text(&config["clusters"][0]["cluster"]["server"]).replace("https://", ""));
    proxy.judge_once(&["POST /api/v1/persistentvolumes"], Verdict::Refuse(429));
    w.class(json!({})).await?;
    w.bound(&w.claim("data", json!({})).await?).await?;
    provisioner
        .until_metric("rest_client_requests_total", &[&format!(r#"{{code="429",{host},method="POST"}}"#)], 1)
        .await?;
    provisioner
        .until_metric("rest_client_request_retries_total", &[&format!(r#"{{code="201",{host},verb="POST"}}"#)], 1)
        .await?;
    // The 429 asked for a pause of two seconds, which counts as a wait and as part of the request.
    let posts = format!(r#"{{{host},verb="POST"}}"#);
    for family in ["rest_client_request_duration_seconds_sum", "rest_client_rate_limiter_duration_seconds_sum"] {
        wait::until(family, || provisioner.metric(family, &[&posts]) > Some(1.)).await?;
    }

    for sidecar in [provisioner, w.start(Attacher, "").await?, w.start(Resizer, "").await?] {
        for (family, last_bucket) in [
            ("request_duration_seconds", 60),
            ("rate_limiter_duration_seconds", 60),
            ("request_size_bytes", 16 << 20),
            ("response_size_bytes", 16 << 20),
        ] {
            let (name, labels) = (format!("rest_client_{family}_bucket"), format!(r#"verb="GET",le="{last_bucket}""#));
            wait::until(&name, || sidecar.metric(&name, &[&labels]) > Some(0.)).await?;
        }
        assert!(sidecar.metric("rest_client_response_size_bytes_sum", &[]) > Some(0.));
    }
    Ok(())
}

async fn the_host_label_leaves_out_the_credentials_of_the_servers_url(w: &mut World) -> Result<()> {
    let mut config: Value = serde_json::from_slice(&std::fs::read(w.kubeconfig(Attacher).await?)?)?;
    let server = &mut config["clusters"][0]["cluster"]["server"];
    let host = text(server).replace("https://", "");
    *server = json!(format!("https://someone:hunter2@{host}"));
    let kubeconfig = w.folder.join("with-password.kubeconfig");
    std::fs::write(&kubeconfig, config.to_string())?;
    let attacher = w.launch(Attacher).await?.path("--kubeconfig", &kubeconfig).start().await?;
    let label = format!("host=\"{host}\"");
    wait::until("a request", || attacher.metric("rest_client_requests_total", &[&label]).is_some()).await?;
    let metrics = attacher.get("/metrics")?.1;
    assert!(!metrics.contains("hunter2") && !metrics.contains("someone"), "{metrics}");
    Ok(())
}

async fn the_metrics_path_can_be_moved(w: &mut World) -> Result<()> {
    let attacher = w.start(Attacher, "--metrics-path=/elsewhere").await?;
    assert_eq!((attacher.get("/elsewhere")?.0, attacher.get("/metrics")?.0), (200, 404));
    Ok(())
}

async fn our_own_metrics_show_waiting_and_finished_work(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    w.class(json!({})).await?;
    w.driver.script::<Create>(|_| Act::fail(Code::Aborted));
    let claim = w.claim("data", json!({})).await?;
    let operation = ["operation=\"provision\""];
    wait::until("an old item", || provisioner.metric("csi_sidecar_oldest_waiting_seconds", &operation) > Some(2.))
        .await?;
    provisioner.until_metric("csi_sidecar_journal_unsettled_entries", &[], 1).await?;
    w.driver.release();
    w.bound(&claim).await?;
    provisioner.until_metric("csi_sidecar_oldest_waiting_seconds", &operation, 0).await?;
    assert!(provisioner.metric("csi_sidecar_request_duration_seconds_sum", &operation) > Some(2.));
    provisioner
        .until_metric(
            "csi_sidecar_api_requests_total",
            &[r#"code="201",resource="persistentvolumes",verb="create""#],
            1,
        )
        .await?;
    provisioner.until_metric("csi_sidecar_build_info", &["csi-provisioner"], 1).await?;
    let call = ["CreateVolume", "grpc_status_code=\"OK\"", "migrated=\"false\""];
    provisioner.until_metric("csi_sidecar_duration_seconds_bucket", &[&call[..], &["le=\"600\""]].concat(), 1).await?;
    assert!(provisioner.metric("csi_sidecar_duration_seconds_bucket", &["le=\"0.001\""]).is_some());
    assert_eq!(["/healthz", "/readyz", "/other"].map(|path| provisioner.get(path).unwrap().0), [200, 200, 404]);
    Ok(())
}

async fn a_secret_shows_nowhere(w: &mut World) -> Result<()> {
    const CANARY: &str = "canary-7f3a";
    const OPTION: &str = "password=option-9c1b";
    w.secret("login", CANARY).await?;
    w.api
        .create("Secret", "binary", json!({"data": {"key": BASE64.encode([CANARY.as_bytes(), &[0xff]].concat())}}))
        .await?;
    let flags = format!("-v=10 {QUICK_RETRIES}");
    let sidecars =
        [w.start(Provisioner, &flags).await?, w.start(Attacher, &flags).await?, w.start(Resizer, &flags).await?];
    let quote = || format!("bad login {CANARY:?}, sent as {}", BASE64.encode(CANARY));
    w.driver.script::<Create>(move |_| Act::Fail(Code::Internal, quote()));
    w.driver.script::<Publish>(move |_| Act::Fail(Code::Internal, quote()));
    w.driver.script::<Expand>(move |_| Act::Fail(Code::Internal, quote()));
    w.class(json!({"parameters": secret_parameters(w, "secret", "${pvc.name}"), "mountOptions": [OPTION]})).await?;
    w.csi_node("n", &[]).await?;
    w.claim("binary", json!({})).await?.event("ProvisioningFailed", "not UTF-8").await?;
    w.claim("login", json!({})).await?.event("ProvisioningFailed", "bad login").await?;
    let reference = json!({"name": "login", "namespace": w.name});
    let spec = json!({"mountOptions": [OPTION], "csi": {"controllerPublishSecretRef": reference, "controllerExpandSecretRef": reference}});
    let (claim, volume) = w.bound_claim("data", json!({"spec": spec})).await?;
    let attachment =
        w.attachment("a", &volume, "n").await?.until("the error", |it| it["status"]["attachError"].is_object()).await?;
    claim.patch(sized("2Gi")).await?;
    claim.event("VolumeResizeFailed", "bad login").await?;

    let mut shown =
        json!([attachment, claim.read().await?, w.api.list("Event").await?, w.api.list("Lease").await?]).to_string();
    assert!(shown.contains("entry.journal.outrigger"));
    for sidecar in sidecars {
        assert!(sidecar.log().contains("***stripped***") && !sidecar.log().contains(OPTION));
        shown += &(sidecar.log() + &sidecar.get("/metrics")?.1);
    }
    assert!(!shown.contains(CANARY) && !shown.contains(BASE64.encode(CANARY).trim_end_matches('=')));
    Ok(())
}

async fn json_logs_name_the_object_and_keep_text_as_text(w: &mut World) -> Result<()> {
    const FORGERY: &str = "a\"b\nE0101 forged";
    w.driver.storage().name = format!("{}{FORGERY}", w.name);
    let probe = w.program("livenessprobe").start().await?;
    probe.until_status("/healthz", 200).await?;
    assert!(!(probe.log() + &probe.get("/metrics")?.1).lines().any(|line| line.starts_with("E0101")));

    w.driver.storage().name = w.own("driver");
    let attacher = w.start(Attacher, "--logging-format=json").await?;
    w.csi_node("n", &[]).await?;
    w.driver.script::<Publish>(|_| Act::Fail(Code::Internal, FORGERY.into()));
    let attachment = w.attachment("a", &w.volume("v", json!({})).await?, "n").await?;
    attacher.until_logged("forged").await?;
    attacher.kill();
    let lines: Vec<Value> = attacher.log().lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    let line = lines.iter().find(|line| text(&line["err"]).ends_with(FORGERY)).unwrap();
    assert!(line["object"] == attachment.name && line["operation"] == "attachment" && line["ts"].is_f64(), "{line}");
    Ok(())
}
