//! The ways in which a kubeconfig reaches the real API server.

use std::{fs, process::Command};

use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use outrigger_e2e::process;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufStream},
    net::{TcpListener, TcpStream},
};

use crate::prelude::*;

scenarios! {
    same: [the_master_flag_overrides_the_kubeconfigs_server],
    differs: [each_means_of_logging_in_and_of_trusting_the_server_works_or_says_why_not],
}

async fn the_master_flag_overrides_the_kubeconfigs_server(w: &mut World) -> Result<()> {
    let kubeconfig = w.kubeconfig(Provisioner).await?;
    let mut config: Value = serde_json::from_slice(&fs::read(&kubeconfig)?)?;
    let nowhere = format!("https://127.0.0.1:{}", process::free_port()?);
    let server = std::mem::replace(&mut config["clusters"][0]["cluster"]["server"], nowhere.into());
    fs::write(kubeconfig, config.to_string())?;
    let _provisioner = w.start(Provisioner, &format!("--master={}", text(&server))).await?;
    w.class(json!({})).await?;
    w.bound(&w.claim("data", json!({})).await?).await.map(drop)
}

async fn each_means_of_logging_in_and_of_trusting_the_server_works_or_says_why_not(w: &mut World) -> Result<()> {
    const LISTED: &str = "plugins";
    let admin: Value = serde_json::from_slice(&fs::read(&w.plane.admin_kubeconfig)?)?;
    let (token, cluster) = (&admin["users"][0]["user"], &admin["clusters"][0]["cluster"]);
    let file = |name: &str| fs::read_to_string(w.plane.folder.join(name));
    let printing = |status: Value| {
        let output = json!({"status": status}).to_string();
        json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "printf", "args": ["%s", output]}})
    };
    let (certificate, key) = (file("client.crt")?, file("client.key")?);
    fs::write(w.folder.join("my.crt"), &certificate)?;
    let trusting = |pem: &str| json!({"certificate-authority": null, "certificate-authority-data": BASE64.encode(pem)});
    let proxied =
        json!({"server": "https://kubernetes.default:1", "proxy-url": tunnel_to(text(&cluster["server"])).await?});

    for (user, change, outcome) in [
        (json!({"client-certificate": "my.crt", "client-key-data": BASE64.encode(&key)}), json!({}), LISTED),
        (printing(json!({"clientCertificateData": certificate, "clientKeyData": key})), json!({}), LISTED),
        (printing(token.clone()), json!({}), LISTED),
        (printing(json!({"token": "wrong"})), json!({}), "Unauthorized"),
        (merged(token.clone(), json!({"as": "nobody"})), json!({}), "User \\\"nobody\\\" cannot list"),
        (token.clone(), trusting(&file("apiserver.crt")?), LISTED),
        (token.clone(), trusting(&certificate), "invalid peer certificate"),
        (token.clone(), trusting("words"), "no PEM certificate"),
        (token.clone(), json!({"certificate-authority": null}), "invalid peer certificate"),
        (token.clone(), json!({"certificate-authority": null, "insecure-skip-tls-verify": true}), LISTED),
        (token.clone(), json!({"tls-server-name": "kubernetes.default"}), LISTED),
        (token.clone(), json!({"tls-server-name": "other.test"}), "invalid peer certificate"),
        (token.clone(), proxied, LISTED),
    ] {
        let mut config = w.plane.kubeconfig(user);
        config["clusters"][0]["cluster"] = merged(cluster.clone(), change);
        fs::write(w.folder.join("config"), config.to_string())?;
        let mut preflight = Command::new(w.binaries.own("csi-preflight"));
        let output = preflight.arg("--output=json").env("KUBECONFIG", w.folder.join("config")).output()?;
        let said = String::from_utf8([output.stdout, output.stderr].concat())?;
        assert!(
            said.contains(outcome) && (output.status.code() == Some(2)) != (outcome == LISTED),
            "{outcome}: {said}"
        );
    }
    Ok(())
}

/// An HTTP proxy that connects everyone to `server`. Gives its URL.
async fn tunnel_to(server: &str) -> Result<String> {
    let listener = TcpListener::bind(("127.0.0.1", process::free_port()?)).await?;
    let (url, server) = (format!("http://{}", listener.local_addr()?), server.replace("https://", ""));
    tokio::spawn(async move {
        while let (Ok((near, _)), Ok(mut far)) = (listener.accept().await, TcpStream::connect(&server).await) {
            tokio::spawn(async move {
                let mut near = BufStream::new(near);
                while near.read_line(&mut String::new()).await? > "\r\n".len() {}
                near.get_mut().write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
                tokio::io::copy_bidirectional(near.get_mut(), &mut far).await
            });
        }
    });
    Ok(url)
}
