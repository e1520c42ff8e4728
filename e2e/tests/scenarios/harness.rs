//! The faults and the control planes that the harness makes are what scenarios take them for.

use http::Method;
use outrigger_e2e::{
    api::Api,
    cluster,
    life_cycle::{self, Narrator},
};

use crate::prelude::*;

scenarios! {
    same: [
        a_volume_lives_on_kubernetes_1_29 @ Kubernetes("1.29.4"),
        a_volume_lives_on_kubernetes_1_33 @ Kubernetes("1.33.4"),
    ],
    differs: [
        the_proxys_refusals_are_worded_as_the_api_servers,
        a_restore_takes_objects_and_versions_back @ Alone @ EachEtcd,
        the_api_server_takes_a_scenarios_flags @ Since(31)
            @ Flags("--feature-gates=VolumeAttributesClass=true --runtime-config=storage.k8s.io/v1beta1=true"),
    ],
}

async fn the_proxys_refusals_are_worded_as_the_api_servers(w: &mut World) -> Result<()> {
    w.expects_refusals = true;
    let proxy = w.proxy(Attacher).await?;
    let direct = Api { client: cluster::connect(&w.kubeconfig(Attacher).await?).await?, namespace: w.name.clone() };
    let proxied = cluster::client_config(&proxy.kubeconfig).await?;
    let path = |kind| w.api.object(kind, "absent").path;
    for (method, path, code) in [
        (Method::GET, path("Lease"), 404),
        (Method::GET, path("PersistentVolume"), 404),
        (Method::PATCH, path("VolumeAttachment") + "/status", 404),
        (Method::GET, path("Secret"), 403),
        (Method::GET, w.api.collection("StorageClass") + "?&limit=1", 403),
        (Method::GET, w.api.collection("Pod") + "?&watch=true", 403),
        (Method::POST, w.api.collection("PersistentVolume") + "?", 403),
        (Method::PATCH, path("PersistentVolumeClaim") + "/status", 403),
        (Method::GET, "/metrics".into(), 403),
    ] {
        proxy.judge(move |_| Verdict::Refuse(code));
        let (_, real) = direct.send(method.clone(), &path, Some(&json!({}))).await?;
        assert_eq!(ask_in_http2(&proxied, method, &path).await?, real);
    }
    Ok(())
}

async fn ask_in_http2(config: &kube::Config, method: Method, path: &str) -> Result<Value> {
    use http_body_util::{BodyExt, Empty};
    use hyper_util::rt::{TokioExecutor, TokioIo};
    use kube::client::ConfigExt;

    let mut tls = config.rustls_client_config()?;
    tls.alpn_protocols = vec![b"h2".into()];
    let address = config.cluster_url.authority().unwrap();
    let stream = tokio::net::TcpStream::connect(address.as_str()).await?;
    let stream = tokio_rustls::TlsConnector::from(std::sync::Arc::new(tls)).connect("127.0.0.1".try_into()?, stream);
    let (mut sender, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(stream.await?)).await?;
    tokio::spawn(connection);
    let request = http::Request::builder().method(method).uri(format!("https://{address}{path}"));
    let response = sender.send_request(request.body(Empty::<bytes::Bytes>::new())?).await?;
    Ok(serde_json::from_slice(&response.collect().await?.to_bytes())?)
}

async fn a_restore_takes_objects_and_versions_back(w: &mut World) -> Result<()> {
    let kept = w.api.create("ConfigMap", "kept", json!({"data": {"state": "before"}})).await?;
    let before = kept.read().await?;
    let backup = w.plane.back_up().await?;
    kept.patch(json!({"data": {"state": "after"}})).await?;
    let lost = w.api.create("ConfigMap", "lost", json!({})).await?;
    w.plane.restore(&backup).await?;
    assert_eq!((kept.read().await?, lost.get().await?), (before, None));
    Ok(())
}

async fn the_api_server_takes_a_scenarios_flags(w: &mut World) -> Result<()> {
    let list = w.api.call(Method::GET, "/apis/storage.k8s.io/v1beta1/volumeattributesclasses", None).await?;
    assert_eq!(list["kind"], "VolumeAttributesClassList");
    Ok(())
}

async fn a_volume_lives_on(w: &World, minor: &str) -> Result<()> {
    assert_eq!(w.api.call(Method::GET, "/version", None).await?["minor"], minor);
    life_cycle::on_control_plane(w, &mut Narrator::new(|_, _| {})).await.map(drop)
}

async fn a_volume_lives_on_kubernetes_1_29(w: &mut World) -> Result<()> {
    a_volume_lives_on(w, "29").await
}

async fn a_volume_lives_on_kubernetes_1_33(w: &mut World) -> Result<()> {
    a_volume_lives_on(w, "33").await
}
