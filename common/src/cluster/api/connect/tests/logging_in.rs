//! What a kubeconfig makes a request carry, and when it is loaded again.

use std::{collections::HashSet, convert::Infallible, fs, sync::Arc};

use bytes::Bytes;
use futures_util::future::join_all;
use http::{HeaderMap, Request, Response, StatusCode};
use http_body_util::Empty;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::net::TcpListener;

use crate::cluster::api::connect::{Channel, Credentials, Transport, kubeconfig};

const HEAD: &str = "current-context: x\ncontexts: [{name: x, context: {cluster: c, user: u}}]\n";

/// A server that answers 401 to the token `old` and 200 to all else, and a folder for its kubeconfig.
struct Fixture {
    address: String,
    folder: TempDir,
    seen: Arc<Mutex<Vec<Seen>>>,
}

#[derive(Clone)]
struct Seen {
    client_port: u16,
    uri: String,
    headers: HeaderMap,
}

impl Fixture {
    async fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let this = Self { address, folder: TempDir::new().unwrap(), seen: Arc::default() };
        let seen = this.seen.clone();
        tokio::spawn(async move {
            while let Ok((socket, peer)) = listener.accept().await {
                let seen = seen.clone();
                let answer = service_fn(move |request: Request<_>| {
                    let (uri, headers) = (request.uri().to_string(), request.headers().clone());
                    let status =
                        if headers.get("authorization").is_some_and(|it| it == "Bearer old") { 401 } else { 200 };
                    seen.lock().push(Seen { client_port: peer.port(), uri, headers });
                    async move {
                        Ok::<_, Infallible>(Response::builder().status(status).body(Empty::<Bytes>::new()).unwrap())
                    }
                });
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), answer));
            }
        });
        this
    }

    fn path(&self, name: &str) -> String {
        self.folder.path().join(name).display().to_string()
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    /// `ADDRESS` stands for the server's.
    fn configure(&self, cluster: &str, user: &str) {
        let text = format!("{HEAD}clusters: [{{name: c, cluster: {cluster}}}]\nusers: [{{name: u, user: {user}}}]");
        self.write("config", &text.replace("ADDRESS", &self.address));
    }

    async fn connect(&self, master: Option<String>) -> anyhow::Result<Transport> {
        Transport::connect(Credentials { kubeconfig: Some(self.path("config")), master, ..Default::default() }, "agent")
            .await
    }

    async fn connect_as(&self, user: &str) -> anyhow::Result<Transport> {
        self.configure("{server: 'http://ADDRESS'}", user);
        self.connect(None).await
    }

    fn last(&self) -> Seen {
        self.seen.lock().last().unwrap().clone()
    }

    fn last_authorization(&self) -> String {
        self.last().headers.get("authorization").map_or("none", |it| it.to_str().unwrap()).into()
    }
}

async fn get(transport: &Transport, channel: Channel) -> anyhow::Result<StatusCode> {
    Ok(transport.send(channel, &Request::get("/api?a=b").body(Bytes::new())?).await?.status())
}

#[tokio::test]
async fn a_user_logs_in_by_the_first_means_that_it_has() {
    let server = Fixture::new().await;
    server.write("plain", "from-file");
    server.write("line", "from-file\r\n");
    for (user, expected) in [
        ("null", "none"),
        ("{token: 123, exec: {command: x}}", "Bearer 123"),
        ("{token: \" padded\\n\", username: a, password: b}", "Bearer padded"),
        ("{token: inline, tokenFile: plain}", "Bearer from-file"),
        ("{token: inline, tokenFile: line}", "Bearer from-file"),
        ("{token: inline, tokenFile: absent}", "Bearer inline"),
        ("{token: '', tokenFile: '', client-certificate: '', client-key-data: '', username: a}", "Basic YTo="),
        ("{username: a, password: b, auth-provider: {name: gcp}}", "Basic YTpi"),
        ("{auth-provider: {name: oidc, config: {id-token: t}}, client-key: absent}", "Bearer t"),
        ("{<<: [{token: merged}, {token: later}]}", "Bearer merged"),
    ] {
        get(&server.connect_as(user).await.unwrap(), Channel::Requests).await.unwrap();
        assert_eq!(server.last_authorization(), expected, "{user}");
    }
}

#[tokio::test]
async fn the_servers_url_decides_the_path_and_whether_credentials_are_sent() {
    let server = Fixture::new().await;
    for (cluster, master, uri, authorization) in [
        (
            "{server: 'http://ADDRESS/gateway/', proxy-url: '', tls-server-name: ''}",
            None,
            "/gateway/api?a=b",
            "Bearer t",
        ),
        ("{server: 'ADDRESS', certificate-authority: ''}", None, "/api?a=b", "none"),
        ("{}", Some(format!("http://{}", server.address)), "/api?a=b", "Bearer t"),
        ("{server: 'https://127.0.0.1:1'}", Some(server.address.clone()), "/api?a=b", "none"),
    ] {
        server.configure(cluster, "{token: t}");
        get(&server.connect(master).await.unwrap(), Channel::Requests).await.unwrap();
        assert_eq!((&*server.last().uri, &*server.last_authorization()), (uri, authorization), "{cluster}");
    }
}

#[tokio::test]
async fn impersonation_and_the_user_agent_become_headers() {
    let server = Fixture::new().await;
    let transport = server.connect_as("{as: a, as-uid: '', as-groups: [g, h], as-user-extra: {x/y: [z]}}").await;
    get(&transport.unwrap(), Channel::Requests).await.unwrap();
    let headers = server.last().headers;
    let shown: Vec<_> = headers
        .iter()
        .filter(|(name, _)| *name != "host")
        .map(|(name, value)| {
            format!("{}={}", name.as_str().trim_start_matches("impersonate-"), value.to_str().unwrap())
        })
        .collect();
    assert_eq!(shown, ["user-agent=agent", "user=a", "group=g", "group=h", "extra-x%2fy=z"]);
}

#[tokio::test]
async fn a_mistake_in_a_kubeconfig_is_named_and_no_credential_is_quoted() {
    let server = Fixture::new().await;
    let check = |outcome: anyhow::Result<Transport>, cause: &str| {
        let error = format!("{:#}", outcome.err().expect(cause));
        assert!(error.contains(cause) && !error.contains("hunter2"), "{cause}: {error}");
    };
    for (text, cause) in [
        ("", "no current-context"),
        ("hunter2", "line 1, column 1: bad YAML"),
        ("a: 1\ntoken: hunter2: x", "line 2"),
        ("current-context: z", "no context \"z\""),
        (HEAD, "no cluster \"c\""),
    ] {
        server.write("config", text);
        check(server.connect(None).await, cause);
    }
    for (cluster, cause) in [
        ("{server: ''}", "has no server"),
        ("{server: 'ftp://ADDRESS'}", "http or https"),
        ("{server: ADDRESS, certificate-authority: config}", "no PEM certificate"),
        ("{server: ADDRESS, certificate-authority: absent}", "absent"),
        ("{server: ADDRESS, tls-server-name: 'a b'}", "bad tls-server-name"),
        ("{server: ADDRESS, proxy-url: 'socks5://a:hunter2@127.0.0.1:1'}", "must be http"),
    ] {
        server.configure(&cluster.replace(": ADDRESS", ": 'ADDRESS'"), "{token: hunter2}");
        check(server.connect(None).await, cause);
    }
    server.write("key", "-----BEGIN PRIVATE KEY hunter2\n");
    for (user, cause) in [
        ("{token: [hunter2]}", "of the wrong type"),
        ("{token: \"hunter2\\nx\"}", "a header cannot hold"),
        ("{tokenFile: absent}", "cannot read the token"),
        ("{client-certificate: key}", "needs a client-key"),
        ("{client-certificate: key, client-key: key}", "not valid PEM"),
        ("{client-certificate: key, client-key-data: 'hunter2!'}", "client key: failed to decode base64"),
        ("{auth-provider: {name: gcp}}", "use an exec plugin"),
        ("{exec: {}}", "no command"),
        ("{as: \"a\\nb\"}", "bad impersonation"),
    ] {
        check(server.connect_as(user).await, cause);
    }
}

#[test]
fn the_first_file_to_define_a_name_wins() {
    let folder = TempDir::new().unwrap();
    let cluster = "clusters: [{name: c, cluster: {server: 'host:1', insecure-skip-tls-verify: true}}]";
    let files = ["current-context: ''", cluster, &cluster.replace("host", "later"), HEAD];
    let paths: Vec<_> = (0..files.len()).map(|number| folder.path().join(number.to_string())).collect();
    paths.iter().zip(files).for_each(|(path, text)| fs::write(path, text).unwrap());
    assert_eq!(kubeconfig::load(&paths, None, None).unwrap().cluster_url, "https://host:1/");
}

#[test]
fn a_kubeconfig_is_read_in_each_encoding_and_only_its_entries_in_use_must_make_sense() {
    let text = "current-context: x\r
contexts: [{name: x, context: {cluster: c, user: u, namespace: ''}}, {name: odd, context: {}}, {context: null}]\r
clusters: [{name: c, cluster: {server: 'https://old', server: 'https://host'}}]\r
users: [{name: odd, user: {auth-provider: {name: gcp, config: null}}}, {name: u, user: {as-user-extra: {a: null}}}]";
    let marked = format!("\u{feff}{text}");
    let utf16 = |order: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(order).collect::<Vec<_>>();
    let folder = TempDir::new().unwrap();
    let path = [folder.path().join("config")];
    for bytes in [text.into(), marked.clone().into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        fs::write(&path[0], bytes).unwrap();
        let config = kubeconfig::load(&path, None, None).unwrap();
        assert_eq!((config.cluster_url.to_string(), &*config.default_namespace), ("https://host/".into(), "default"));
    }
}

#[tokio::test]
async fn each_channel_has_a_connection_of_its_own() {
    let server = Fixture::new().await;
    let transport = server.connect_as("{}").await.unwrap();
    for channel in [Channel::Requests, Channel::Watches, Channel::Lease] {
        get(&transport, channel).await.unwrap();
    }
    assert_eq!(server.seen.lock().iter().map(|it| it.client_port).collect::<HashSet<_>>().len(), 3);
}

#[tokio::test]
async fn a_401_loads_the_kubeconfig_again_but_never_follows_it_to_another_server() {
    let (server, other) = (Fixture::new().await, Fixture::new().await);
    let transport = server.connect_as("{token: old}").await.unwrap();
    server.configure(&format!("{{server: 'http://{}'}}", other.address), "{token: other}");
    assert_eq!(get(&transport, Channel::Requests).await.unwrap(), 401);
    assert!(other.seen.lock().is_empty());

    server.configure("{server: 'http://ADDRESS'}", "{token: new}");
    assert_eq!(get(&transport, Channel::Requests).await.unwrap(), 200);
    assert_eq!(server.last_authorization(), "Bearer new");
}

#[tokio::test]
async fn a_token_file_is_read_again_although_its_kubeconfig_is_gone() {
    let server = Fixture::new().await;
    server.write("token", "old");
    let transport = server.connect_as("{tokenFile: token}").await.unwrap();
    fs::remove_file(server.path("config")).unwrap();
    server.write("token", "new\n");
    assert_eq!(get(&transport, Channel::Lease).await.unwrap(), 200);
}

#[cfg(unix)]
mod plugins {
    use serde_json::json;

    use super::*;

    /// A user whose plugin runs `script` in the fixture's folder, and counts its runs there.
    fn running(server: &Fixture, script: &str) -> String {
        let args = ["-c", &format!("cd \"$FOLDER\"; printf . >>runs; {script}"), "hunter2"];
        let env = [json!({"name": "FOLDER", "value": server.path("")})];
        json!({"exec": {"apiVersion": "v", "command": "sh", "args": args, "env": env}}).to_string()
    }

    fn runs(server: &Fixture) -> usize {
        fs::read(server.path("runs")).map_or(0, |dots| dots.len())
    }

    fn issue(server: &Fixture, token: &str, year: u32) {
        let status = json!({"token": token, "expirationTimestamp": format!("{year}-01-01T00:00:00Z")});
        server.write("output", &json!({"status": status}).to_string());
    }

    #[tokio::test]
    async fn concurrent_requests_share_one_run_of_the_plugin_for_each_login() {
        let server = Fixture::new().await;
        issue(&server, "old", 2999);
        let script = r#"cat output; echo '{"status": {"token": "new"}}' >output"#;
        let transport = server.connect_as(&running(&server, script)).await.unwrap();
        let channels = [Channel::Requests, Channel::Watches, Channel::Lease].repeat(5);
        for status in join_all(channels.into_iter().map(|channel| get(&transport, channel))).await {
            assert_eq!(status.unwrap(), 200);
        }
        assert_eq!(runs(&server), 2);
    }

    #[tokio::test]
    async fn an_expired_token_is_renewed_without_a_401() {
        let server = Fixture::new().await;
        issue(&server, "first", 2000);
        let transport = server.connect_as(&running(&server, "cat output")).await.unwrap();
        get(&transport, Channel::Requests).await.unwrap();
        issue(&server, "second", 9999);
        // A plugin whose tokens have expired already runs at most once a second.
        tokio::time::pause();
        tokio::time::advance(std::time::Duration::from_secs(1)).await;
        tokio::time::resume();
        get(&transport, Channel::Lease).await.unwrap();
        assert_eq!(server.last_authorization(), "Bearer second");
    }

    #[tokio::test]
    async fn a_token_in_its_last_minute_is_used_as_it_is() {
        let server = Fixture::new().await;
        let expires = jiff::Timestamp::now() + jiff::SignedDuration::from_secs(59);
        server.write("output", &json!({"status": {"token": "t", "expirationTimestamp": expires}}).to_string());
        let transport = server.connect_as(&running(&server, "cat output")).await.unwrap();
        for channel in [Channel::Requests, Channel::Watches, Channel::Lease] {
            get(&transport, channel).await.unwrap();
        }
        assert_eq!(runs(&server), 1);
    }

    #[tokio::test]
    async fn a_plugin_is_told_of_the_cluster_as_the_kubeconfig_has_it() {
        let server = Fixture::new().await;
        issue(&server, "t", 2999);
        let user = running(&server, r#"printf %s "$KUBERNETES_EXEC_INFO" >info; cat output"#);
        let extension = "{name: client.authentication.k8s.io/exec, extension: {port: 1, zone: ''}}";
        let cluster = format!("{{server: 'http://ADDRESS/', extensions: [{extension}]}}");
        server.configure(&cluster, &user.replace(r#""command""#, r#""provideClusterInfo":true,"command""#));
        get(&server.connect(None).await.unwrap(), Channel::Requests).await.unwrap();
        let info: serde_json::Value = serde_json::from_slice(&fs::read(server.path("info")).unwrap()).unwrap();
        let expected = json!({"server": format!("http://{}/", server.address), "config": {"port": 1, "zone": ""}});
        assert_eq!(info["spec"]["cluster"], expected);
    }

    #[tokio::test]
    async fn a_slow_plugin_leaves_the_thread_free_and_outlives_a_caller_that_gives_up() {
        let server = Fixture::new().await;
        let script = "for _ in $(seq 6000); do [ -s output ] && break; sleep 0.01; done; cat output";
        let transport = server.connect_as(&running(&server, script)).await.unwrap();
        let started = async {
            while runs(&server) == 0 {
                tokio::task::yield_now().await;
            }
        };
        tokio::select! {
            outcome = get(&transport, Channel::Requests) => panic!("{outcome:?}"),
            () = started => issue(&server, "late", 2999),
        }
        assert_eq!((get(&transport, Channel::Requests).await.unwrap(), runs(&server)), (StatusCode::OK, 1));
    }

    #[tokio::test]
    async fn a_plugins_failure_fails_the_request_and_quotes_no_credential() {
        let server = Fixture::new().await;
        let absent = "{exec: {apiVersion: v, command: ./absent, installHint: Install it}}".to_owned();
        for (user, cause) in [
            (running(&server, "echo hunter2; exit 3"), "the exec plugin sh ended with exit status: 3"),
            (running(&server, "echo hunter2"), "did not print an ExecCredential"),
            (running(&server, "echo {}"), "did not contain a status"),
            (running(&server, "echo 'status: {}'"), "neither a token nor a certificate"),
            (running(&server, "echo 'status: {token: t, expirationTimestamp: hunter2}'"), "bad expirationTimestamp"),
            (running(&server, r#"printf %s 'status: {token: "hunter2\n."}'"#), "a header cannot hold"),
            (absent, "Install it"),
        ] {
            let transport = server.connect_as(&user).await.unwrap();
            let error = format!("{:#}", get(&transport, Channel::Requests).await.unwrap_err());
            assert!(error.contains(cause) && !error.contains("hunter2"), "{cause}: {error}");
        }
    }
}
