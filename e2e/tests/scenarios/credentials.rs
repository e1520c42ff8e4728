//! The ways in which a kubeconfig reaches the real API server.

use std::{fs, path::Path};

use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use http::Method;
use jiff::{SignedDuration, Timestamp};
use outrigger_e2e::{api::Api, cluster, process};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufStream},
    net::{TcpListener, TcpStream},
};

use crate::prelude::*;

scenarios! {
    same: [the_master_flag_overrides_the_kubeconfigs_server],
    differs: [
        each_means_of_logging_in_and_of_trusting_the_server_works_or_says_why_not,
        a_kubeconfig_is_read_as_kubectl_reads_it,
        a_bare_address_with_no_authority_gets_http_and_no_token,
        a_rotated_token_file_fails_no_request,
        a_plugins_revoked_token_is_renewed_and_fails_no_request,
        a_plugin_runs_again_only_once_its_token_has_expired,
        what_a_kubeconfig_does_not_use_or_leaves_empty_does_no_harm,
        an_empty_namespace_in_the_context_is_the_default_one,
    ],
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

/// What `csi-preflight` prints once it has listed the cluster.
pub const LISTED: &str = "plugins";

/// Runs `csi-preflight` with `kubeconfig`, checks that it says `outcome`, and gives all that it said.
pub async fn preflight_says(w: &World, kubeconfig: &str, outcome: &str) -> Result<String> {
    fs::write(w.folder.join("config"), kubeconfig)?;
    let mut preflight = std::process::Command::new(w.binaries.own("csi-preflight"));
    let paths = std::env::join_paths([w.folder.join("absent"), w.folder.join("config")])?;
    preflight.arg("--output=json").env("KUBECONFIG", paths);
    let output = tokio::task::spawn_blocking(move || preflight.output()).await??;
    let said = String::from_utf8([output.stdout, output.stderr].concat())?;
    assert!(said.contains(outcome) && (output.status.code() == Some(2)) != (outcome == LISTED), "{outcome}: {said}");
    Ok(said)
}

pub fn admin_kubeconfig(w: &World) -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(&w.plane.admin_kubeconfig)?)?)
}

/// A user whose exec plugin runs `script`, with `argument` as `$0`.
pub fn plugin(script: &str, argument: &str) -> Value {
    let args = ["-c", script, argument];
    json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": args}})
}

/// Replaces a file in one step, so that no reader sees it half written.
pub fn replace(path: &Path, text: &str) -> Result<()> {
    let new = path.with_extension("new");
    fs::write(&new, text)?;
    Ok(fs::rename(new, path)?)
}

async fn each_means_of_logging_in_and_of_trusting_the_server_works_or_says_why_not(w: &mut World) -> Result<()> {
    let admin = admin_kubeconfig(w)?;
    let (token, cluster) = (&admin["users"][0]["user"], &admin["clusters"][0]["cluster"]);
    let secret = text(&token["token"]);
    let file = |name: &str| fs::read_to_string(w.plane.folder.join(name));
    let printing = |status: Value| plugin(r#"printf %s "$0""#, &json!({"status": status}).to_string());
    let (certificate, key) = (file("client.crt")?, file("client.key")?);
    fs::write(w.folder.join("my.crt"), &certificate)?;
    let with_certificate = json!({"client-certificate": "my.crt", "client-key-data": BASE64.encode(&key)});
    let trusting = |pem: &str| json!({"certificate-authority": null, "certificate-authority-data": BASE64.encode(pem)});
    let proxied =
        json!({"server": "https://kubernetes.default:1", "proxy-url": tunnel_to(text(&cluster["server"])).await?});

    for (user, change, outcome) in [
        (with_certificate.clone(), json!({}), LISTED),
        (merged(with_certificate, plugin("exit 1", "")), json!({}), LISTED),
        (printing(json!({"clientCertificateData": certificate, "clientKeyData": key})), json!({}), LISTED),
        (printing(token.clone()), json!({}), LISTED),
        (printing(json!({"token": "wrong"})), json!({}), "Unauthorized"),
        (printing(json!({"token": [secret]})), json!({}), "did not print an ExecCredential"),
        (plugin(r#"echo "$0"; exit 3"#, secret), json!({}), "ended with exit status: 3"),
        (plugin(r#"echo "$KUBERNETES_EXEC_INFO" >&2; exit 3"#, secret), json!({}), r#""interactive":false"#),
        (json!({"token": [secret]}), json!({}), "of the wrong type"),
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
        let said = preflight_says(w, &config.to_string(), outcome).await?;
        assert!(!said.contains(secret), "{said}");
    }
    Ok(())
}

async fn a_kubeconfig_is_read_as_kubectl_reads_it(w: &mut World) -> Result<()> {
    let admin = admin_kubeconfig(w)?;
    let address = text(&admin["clusters"][0]["cluster"]["server"]).replace("https://", "");
    let token = text(&admin["users"][0]["user"]["token"]);
    let authority = BASE64.encode(fs::read(w.plane.folder.join("apiserver.crt"))?);
    let (first_line, second_line) = authority.split_at(64);
    let config = format!(
        "
shared: &login
  token: '{token}'
current-context: test
contexts:
- name: test
  context: {{cluster: test, user: test}}
clusters:
- name: test
  cluster:
    server: {address}
    certificate-authority: ''
    certificate-authority-data: |
      {first_line}
      {second_line}
users:
- name: test
  user:
    <<: [*login]
"
    );
    preflight_says(w, &config, LISTED).await?;
    let said = preflight_says(w, &config.replace("'\ncurrent-context", "' x\ncurrent-context"), "line 3").await?;
    assert!(!said.contains(token), "{said}");
    Ok(())
}

async fn a_bare_address_with_no_authority_gets_http_and_no_token(w: &mut World) -> Result<()> {
    let listener = TcpListener::bind(("127.0.0.1", process::free_port()?)).await?;
    let mut config = w.plane.kubeconfig(json!({"token": "hunter2"}));
    config["clusters"][0]["cluster"] = json!({"server": listener.local_addr()?.to_string()});
    fs::write(w.kubeconfig(Provisioner).await?, config.to_string())?;
    let provisioner = w.start(Provisioner, "").await?;

    let (socket, _) = tokio::time::timeout(Duration::from_secs(90), listener.accept()).await??;
    let (mut socket, mut head) = (BufStream::new(socket), String::new());
    while socket.read_line(&mut head).await? > "\r\n".len() {}
    assert!(head.contains(" HTTP/1.1\r\n") && !head.contains("hunter2"), "{head}");
    assert!(provisioner.log().contains("http and no credentials"));
    Ok(())
}

async fn a_rotated_token_file_fails_no_request(w: &mut World) -> Result<()> {
    let file = w.folder.join("token");
    survives_a_revoked_token(w, json!({"tokenFile": file}), |token| replace(&file, token)).await
}

async fn a_plugins_revoked_token_is_renewed_and_fails_no_request(w: &mut World) -> Result<()> {
    let file = w.folder.join("credential");
    let user = plugin(r#"printf . >>"$0.runs"; cat "$0""#, &file.to_string_lossy());
    survives_a_revoked_token(w, user, |token| replace(&file, &json!({"status": {"token": token}}).to_string())).await?;
    assert_eq!(fs::read_to_string(file.with_extension("runs"))?, "..", "the plugin runs once for each token");
    Ok(())
}

async fn a_plugin_runs_again_only_once_its_token_has_expired(w: &mut World) -> Result<()> {
    let kubeconfig = w.kubeconfig(Provisioner).await?;
    let token = w.token(Provisioner, json!({})).await?;
    let file = w.folder.join("credential");
    let issue = |expires: Timestamp| {
        replace(&file, &json!({"status": {"token": token, "expirationTimestamp": expires}}).to_string())
    };
    let runs = || fs::read(file.with_extension("runs")).map_or(0, |dots| dots.len());
    let user = plugin(r#"printf . >>"$0.runs"; sleep 1; cat "$0""#, &file.to_string_lossy());
    fs::write(kubeconfig, w.plane.kubeconfig(user).to_string())?;
    w.class(json!({})).await?;
    let expires = Timestamp::now() + SignedDuration::from_secs(40);
    issue(expires)?;
    let provisioner = w.start(Provisioner, &format!("{NO_RETRIES} --leader-election")).await?;
    w.bound(&w.claim("before", json!({})).await?).await?;

    issue(expires + SignedDuration::from_hours(1))?;
    wait::until("the second run", || runs() > 1).await?;
    assert!(Timestamp::now() >= expires, "the plugin ran again before its token had expired");
    w.bound(&w.claim("after", json!({})).await?).await?;
    assert_eq!(runs(), 2);
    assert!(!provisioner.log().contains("Stopped leading"));
    Ok(())
}

async fn what_a_kubeconfig_does_not_use_or_leaves_empty_does_no_harm(w: &mut World) -> Result<()> {
    let kubeconfig = w.kubeconfig(Provisioner).await?;
    let mut config: Value = serde_json::from_slice(&fs::read(&kubeconfig)?)?;
    for (list, unused) in [
        ("users", json!({"name": "old", "user": {"auth-provider": {"name": "gcp", "config": null}}})),
        ("users", json!({"name": "older", "user": {"exec": {"interactiveMode": "", "provideClusterInfo": null}}})),
        ("contexts", json!({"name": "unfinished", "context": {"user": "old"}})),
    ] {
        config[list].as_array_mut().unwrap().insert(0, unused);
    }
    fs::write(kubeconfig, config.to_string())?;
    // No proxy applies to a server on loopback.
    let launch = w.launch(Provisioner).await?.env("HTTPS_PROXY", "http://not a url").env("HTTP_PROXY", "%");
    let _provisioner = launch.start().await?;
    w.class(json!({})).await?;
    w.bound(&w.claim("data", json!({})).await?).await.map(drop)
}

async fn an_empty_namespace_in_the_context_is_the_default_one(w: &mut World) -> Result<()> {
    let mut config = admin_kubeconfig(w)?;
    config["contexts"][0]["context"]["namespace"] = json!("");
    fs::write(w.folder.join("config"), config.to_string())?;
    let special = json!({"metadata": {"name": w.own("claim")}, "spec": {"accessModes": ["ReadWriteOnce"]}});
    let claim = merged(merged(special, sized("1Gi")), json!({"spec": {"storageClassName": w.own("absent")}}));
    let claim = w.api.within("default").create("PersistentVolumeClaim", &w.own("claim"), claim).await?;

    let mut why = std::process::Command::new(w.binaries.own("kubectl-outrigger"));
    why.args(["why", &format!("pvc/{}", claim.name), "--after=0"]).env("KUBECONFIG", w.folder.join("config"));
    let said = crate::plugin::output(why).await?;
    assert!(said.stdout.contains(&w.own("absent")), "{}{}", said.stdout, said.stderr);
    claim.delete().await
}

/// Starts a provisioner as `user`, hands it a second token through `issue`, and revokes the first.
async fn survives_a_revoked_token(w: &World, user: Value, issue: impl Fn(&str) -> Result<()>) -> Result<()> {
    fs::write(w.kubeconfig(Provisioner).await?, w.plane.kubeconfig(user).to_string())?;
    let anchor = w.api.create("Secret", "anchor", json!({})).await?;
    let bound = json!({"boundObjectRef": {"apiVersion": "v1", "kind": "Secret", "name": "anchor"}});
    let old = w.token(Provisioner, bound).await?;
    issue(&old)?;
    let provisioner = w.start(Provisioner, NO_RETRIES).await?;
    w.class(json!({})).await?;
    w.bound(&w.claim("before", json!({})).await?).await?;

    issue(&w.token(Provisioner, json!({})).await?)?;
    anchor.delete().await?;
    fs::write(w.folder.join("old"), w.plane.kubeconfig(json!({"token": old})).to_string())?;
    let probe = Api { client: cluster::connect(&w.folder.join("old")).await?, namespace: w.name.clone() };
    let is_refused = async || Ok((probe.send(Method::GET, "/api", None).await?.0 == 401).then_some(()));
    wait::find("the API server to forget the old token", is_refused).await?;

    w.bound(&w.claim("after", json!({})).await?).await?;
    assert!(!provisioner.log().contains("Unauthorized"));
    assert_eq!(provisioner.metric("csi_sidecar_api_requests_total", &["code=\"401\""]), None);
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
