//! The registrar, with the scenario in the kubelet's place.

use std::{
    io::{Read, Write},
    os::unix::{
        fs::{MetadataExt, PermissionsExt},
        net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
};

use outrigger_e2e::sidecar::Launch;
use outrigger_proto::{
    Rpc,
    csi::{GetPluginInfoRequest, NodeGetInfoRequest},
    registration::{InfoRequest, PluginInfo, RegistrationStatus},
};
use prost::Message;

use crate::{fixtures::warnings, prelude::*};

scenarios! {
    same: [
        the_registrar_answers_whatever_the_authority,
        the_registrars_health_follows_the_socket_and_sigterm_removes_it,
        a_missing_registration_socket_gives_404,
        the_kubelets_refusal_ends_the_registrar_and_leaves_the_socket,
        the_registrar_replaces_an_old_socket_but_no_other_file,
    ],
    differs: [
        the_registrar_serves_metrics_and_outlives_garbage,
        the_registrar_takes_the_socket_back_from_a_successor_that_died,
        idle_clients_of_the_registration_socket_give_way_to_the_kubelet,
        the_registrar_is_healthy_and_not_ready_while_it_waits_for_the_driver,
        a_restarted_driver_is_registered_again_only_if_the_kubelet_can_accept_it,
        a_kubelet_that_never_calls_is_reported_once_with_the_folder,
    ],
}

fn registrar(w: &World) -> (Launch, PathBuf) {
    let launch =
        w.program("csi-node-driver-registrar").flags("--kubelet-registration-path=/host/csi.sock --timeout=30s");
    (launch.path("--plugin-registration-path", &w.folder), w.folder.join(format!("{}-reg.sock", w.driver_name())))
}

async fn start(w: &World) -> Result<(Sidecar, PathBuf)> {
    let (launch, socket) = registrar(w);
    let registrar = launch.spawn()?;
    until_serving(&registrar).await?;
    Ok((registrar, socket))
}

/// `/healthz` alone does not tell, because it is 200 during the wait for the driver too.
async fn until_serving(registrar: &Sidecar) -> Result<()> {
    let has_socket = || registrar.get("/readyz").is_ok_and(|(_, reason)| !reason.contains("still waiting"));
    wait::until("the registration socket", has_socket).await?;
    registrar.until_status("/healthz", 200).await
}

/// Speaks HTTP/2 by hand, because no client library sends these authorities.
struct Client {
    stream: UnixStream,
    encoder: loona_hpack::Encoder<'static>,
    next_stream: u32,
}

impl Client {
    fn connect(socket: &Path) -> Result<Self> {
        let mut client =
            Self { stream: UnixStream::connect(socket)?, encoder: loona_hpack::Encoder::new(), next_stream: 1 };
        client.stream.set_read_timeout(Some(Duration::from_mins(1)))?;
        client.stream.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0")?;
        Ok(client)
    }

    /// Sends the headers of a request, and its message if there is one.
    fn send<R: Rpc>(&mut self, authority: &str, request: Option<&R>) -> Result<()> {
        let fields = [
            (":method", "POST"),
            (":scheme", "http"),
            (":path", R::PATH),
            (":authority", authority),
            ("content-type", "application/grpc"),
            ("te", "trailers"),
        ];
        let headers = self.encoder.encode(fields.map(|(name, value)| (name.as_bytes(), value.as_bytes())));
        let mut frames = vec![([1, 4], headers)];
        if let Some(request) = request {
            let length = u32::try_from(request.encoded_len())?.to_be_bytes();
            frames.push(([0, 1], [&[0][..], &length, &request.encode_to_vec()].concat()));
        }
        for (kind_and_flags, payload) in frames {
            let length = u32::try_from(payload.len())?.to_be_bytes();
            self.stream
                .write_all(&[&length[1..], &kind_and_flags, &self.next_stream.to_be_bytes(), &payload].concat())?;
        }
        self.next_stream += 2;
        Ok(())
    }

    fn call<R: Rpc>(&mut self, authority: &str, request: &R) -> Result<R::Reply> {
        self.send(authority, Some(request))?;
        loop {
            let mut head = [0; 9];
            self.stream.read_exact(&mut head)?;
            let mut payload = vec![0; usize::from(u16::from_be_bytes([head[1], head[2]]))];
            self.stream.read_exact(&mut payload)?;
            match head[3] {
                0 => return Ok(R::Reply::decode(&payload[5..])?),
                3 | 7 => anyhow::bail!("{authority:?} was refused"),
                _ => {}
            }
        }
    }
}

async fn the_registrar_answers_whatever_the_authority(w: &mut World) -> Result<()> {
    let (_registrar, socket) = start(w).await?;
    let expected = PluginInfo {
        r#type: "CSIPlugin".into(),
        name: w.driver_name(),
        endpoint: "/host/csi.sock".into(),
        supported_versions: vec!["1.0.0".into()],
    };
    let authorities = ["%2Fvar%2Flib%2Fx-reg.sock", "/var/lib/x-reg.sock", r"C:\var\lib\x-reg.sock", "", "localhost"];
    let mut client = Client::connect(&socket)?;
    for authority in authorities.repeat(2) {
        assert_eq!(client.call(authority, &InfoRequest {})?, expected);
    }
    assert_eq!(socket.metadata()?.permissions().mode() & 0o777, 0o700);
    Ok(())
}

async fn the_registrars_health_follows_the_socket_and_sigterm_removes_it(w: &mut World) -> Result<()> {
    let (registrar, socket) = start(w).await?;
    let (launch, _) = self::registrar(w);
    assert_eq!(launch.flags("--mode=kubelet-registration-probe").spawn()?.exit_code().await?, Some(0));
    w.driver.stop();
    assert_eq!([registrar.get("/healthz")?, registrar.get("/other")?].map(|(status, _)| status), [200, 404]);
    assert_eq!((registrar.terminate().await?, socket.exists()), (Some(0), false));

    w.driver.listen()?;
    let (registrar, _) = start(w).await?;
    std::fs::write(w.folder.join("plain"), "")?;
    std::fs::rename(w.folder.join("plain"), &socket)?;
    registrar.until_status("/healthz", 500).await
}

/// The whole folder goes, so that the socket cannot be made again.
async fn a_missing_registration_socket_gives_404(w: &mut World) -> Result<()> {
    let folder = w.folder.join("r");
    std::fs::create_dir(&folder)?;
    let registrar = registrar(w).0.path("--plugin-registration-path", &folder).spawn()?;
    until_serving(&registrar).await?;
    std::fs::rename(&folder, w.folder.join("moved"))?;
    registrar.until_status("/healthz", 404).await
}

async fn the_kubelets_refusal_ends_the_registrar_and_leaves_the_socket(w: &mut World) -> Result<()> {
    let (registrar, socket) = start(w).await?;
    let mut client = Client::connect(&socket)?;
    client.call("localhost", &RegistrationStatus { plugin_registered: true, error: "ignored".into() })?;
    // It may exit before it replies.
    drop(client.call("localhost", &RegistrationStatus { plugin_registered: false, error: "not today".into() }));
    assert_eq!(
        (registrar.exit_code().await?, registrar.log().contains("not today"), socket.exists()),
        (Some(1), true, true)
    );
    Ok(())
}

async fn the_registrar_replaces_an_old_socket_but_no_other_file(w: &mut World) -> Result<()> {
    let (launch, socket) = registrar(w);
    std::fs::write(&socket, "data")?;
    assert_eq!((launch.spawn()?.exit_code().await?, std::fs::read(&socket)?), (Some(1), b"data".into()));
    assert_eq!(w.program("csi-node-driver-registrar").spawn()?.exit_code().await?, Some(1));
    assert_eq!(launch.flags("--health-port=1").spawn()?.exit_code().await?, Some(1));
    std::fs::remove_file(&socket)?;
    let _old = UnixListener::bind(&socket)?;
    start(w).await.map(drop)
}

async fn the_registrar_serves_metrics_and_outlives_garbage(w: &mut World) -> Result<()> {
    let (registrar, socket) = start(w).await?;
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..100 {
        drop(
            Client::connect(&socket)?
                .stream
                .write_all(&std::iter::repeat_with(|| random.u8(..)).take(200).collect::<Vec<_>>()),
        );
    }
    Client::connect(&socket)?.call("", &InfoRequest {})?;
    for family in ["csi_sidecar_duration_seconds_count", "csi_sidecar_operations_seconds_count"] {
        registrar.until_metric(family, &["GetPluginInfo"], 1).await?;
    }
    Ok(())
}

async fn the_registrar_takes_the_socket_back_from_a_successor_that_died(w: &mut World) -> Result<()> {
    let (old, socket) = start(w).await?;
    start(w).await?.0.kill();
    old.until_logged("socket again").await?;
    Client::connect(&socket)?.call("", &InfoRequest {}).map(drop)
}

const ACCEPTED: RegistrationStatus = RegistrationStatus { plugin_registered: true, error: String::new() };

async fn idle_clients_of_the_registration_socket_give_way_to_the_kubelet(w: &mut World) -> Result<()> {
    const CROWD: usize = 150;
    let (registrar, socket) = start(w).await?;
    let silent = || Ok(UnixStream::connect(&socket)?);
    let with_preface = || Ok(Client::connect(&socket)?.stream);
    let with_half_a_request = || {
        let mut client = Client::connect(&socket)?;
        client.send::<InfoRequest>("", None)?;
        Ok(client.stream)
    };
    let crowds: [&dyn Fn() -> Result<UnixStream>; 3] = [&silent, &with_preface, &with_half_a_request];
    for idle_client in crowds {
        // The kubelet is idle too between its two calls, while it asks the driver and updates the Node.
        let mut kubelet = Client::connect(&socket)?;
        kubelet.call("", &InfoRequest {})?;
        let _idle = (0..CROWD).map(|_| idle_client()).collect::<Result<Vec<_>>>()?;
        Client::connect(&socket)?.call("", &InfoRequest {})?;
        kubelet.call("", &ACCEPTED)?;
        assert!(registrar.metric("process_open_fds", &[]).is_some_and(|open| open < 60.));
    }

    // Clients that have made a call and stay connected give way as well.
    let mut finished = Vec::new();
    for _ in 0..CROWD {
        let mut client = Client::connect(&socket)?;
        client.call("", &InfoRequest {})?;
        finished.push(client);
    }
    assert_eq!(registrar.get("/healthz")?.0, 200);
    Ok(())
}

async fn the_registrar_is_healthy_and_not_ready_while_it_waits_for_the_driver(w: &mut World) -> Result<()> {
    w.driver.stop();
    let (launch, socket) = registrar(w);
    let registrar = launch.flags("--timeout=2s").spawn()?;
    registrar.until_status("/healthz", 200).await?;
    let reason = format!("still waiting for the CSI driver at {}", w.driver.socket.display());
    assert_eq!((registrar.get("/readyz")?, socket.exists()), ((503, reason), false));
    registrar.until_metric("csi_sidecar_driver_connected", &[], 0).await?;
    // The fifth reminder comes after 40 s, and upstream gives up after 30.
    wait::until("five reminders", || registrar.log().matches("Still connecting").count() >= 5).await?;

    w.driver.play::<GetPluginInfoRequest>(vec![Act::LoseReply, Act::fail(Code::Unavailable)]);
    w.driver.listen()?;
    until_serving(&registrar).await?;
    Client::connect(&socket)?.call("", &ACCEPTED)?;
    assert_eq!(registrar.get("/readyz")?.0, 200);
    Ok(())
}

async fn a_restarted_driver_is_registered_again_only_if_the_kubelet_can_accept_it(w: &mut World) -> Result<()> {
    const CONFLICT: &str = "csi_sidecar_topology_conflict";
    let restart = |id: &str, topology: &[(&str, &str)]| {
        w.driver.storage().node_id = id.into();
        w.driver.storage().node_topology = topology.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        w.driver.listen()
    };
    restart("n", &[("zone", "a")])?;
    let (registrar, socket) = start(w).await?;
    registrar.until_metric("csi_sidecar_operations_seconds_count", &[NodeGetInfoRequest::PATH], 1).await?;
    Client::connect(&socket)?.call("", &ACCEPTED)?;
    let first_socket = socket.metadata()?.ino();

    // Another value, alone or with a new node ID, and then the old one again.
    for id in ["n", "m"] {
        restart(id, &[("zone", "b")])?;
        registrar.until_metric(CONFLICT, &[r#"key="zone""#], 1).await?;
        restart("n", &[("zone", "a")])?;
        registrar.until_metric(CONFLICT, &[r#"key="zone""#], 0).await?;
    }
    registrar.until_logged(r#"key="zone" label="a" reported="b" remedy="#).await?;
    restart("n", &[("zone", "a"), ("rack", "not a label")])?;
    registrar.until_metric(CONFLICT, &[r#"key="rack""#], 1).await?;
    restart("", &[("zone", "a")])?;
    registrar.until_logged("node ID is empty").await?;
    assert_eq!((socket.metadata()?.ino(), registrar.get("/readyz")?.0), (first_socket, 200));

    // A key is added, and then another is dropped.
    for topology in [&[("zone", "a"), ("rack", "1")][..], &[("rack", "1")]] {
        restart("n", topology)?;
        registrar.until_status("/readyz", 503).await?;
        Client::connect(&socket)?.call("", &ACCEPTED)?;
    }

    // The Node keeps the dropped key's label, until someone removes it and the kubelet registers the driver again.
    restart("n", &[("zone", "b"), ("rack", "1")])?;
    registrar.until_metric(CONFLICT, &[r#"key="zone""#], 1).await?;
    Client::connect(&socket)?.call("", &ACCEPTED)?;
    registrar.until_metric(CONFLICT, &[], 0).await
}

async fn a_kubelet_that_never_calls_is_reported_once_with_the_folder(w: &mut World) -> Result<()> {
    // This one starts first, so its time is up by the other's warning.
    let (called, socket) = start(w).await?;
    Client::connect(&socket)?.call("", &ACCEPTED)?;
    let folder = w.folder.join("unwatched");
    std::fs::create_dir(&folder)?;
    let uncalled = registrar(w).0.path("--plugin-registration-path", &folder).spawn()?;
    // The health check calls the socket too, and must not pass for the kubelet.
    until_serving(&uncalled).await?;
    uncalled.until_logged("The kubelet has not called").await?;

    let socket = folder.join(socket.file_name().unwrap());
    std::fs::remove_file(&socket)?;
    uncalled.until_logged("Made the registration socket again").await?;
    Client::connect(&socket)?.call("", &ACCEPTED)?;
    uncalled.until_status("/readyz", 200).await?;
    let said = warnings(&uncalled);
    assert!(said.len() == 1 && said[0].contains(&format!("folder=\"{}\"", folder.display())), "{said:?}");
    assert_eq!(warnings(&called), [""; 0]);
    Ok(())
}
