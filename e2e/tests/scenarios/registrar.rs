//! The registrar, with the scenario in the kubelet's place.

use std::{
    io::{Read, Write},
    os::unix::{
        fs::PermissionsExt,
        net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
};

use outrigger_e2e::sidecar::Launch;
use outrigger_proto::{
    Rpc,
    registration::{InfoRequest, PluginInfo, RegistrationStatus},
};
use prost::Message;

use crate::prelude::*;

scenarios! {
    same: [
        it_answers_whatever_the_authority,
        health_follows_the_socket_and_sigterm_removes_it,
        a_socket_that_is_missing_gives_404,
        a_refusal_ends_it_and_leaves_the_socket,
        it_replaces_an_old_socket_but_no_other_file,
    ],
    differs: [it_serves_metrics_and_outlives_garbage, it_takes_the_socket_back_from_a_successor_that_died],
}

fn registrar(w: &World) -> (Launch, PathBuf) {
    let launch =
        w.program("csi-node-driver-registrar").flags("--kubelet-registration-path=/host/csi.sock --timeout=30s");
    (launch.path("--plugin-registration-path", &w.folder), w.folder.join(format!("{}-reg.sock", w.driver_name())))
}

async fn start(w: &World) -> Result<(Sidecar, PathBuf)> {
    let (launch, socket) = registrar(w);
    let registrar = launch.spawn()?;
    registrar.until_status("/healthz", 200).await?;
    Ok((registrar, socket))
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

    fn call<R: Rpc>(&mut self, authority: &str, request: &R) -> Result<R::Reply> {
        let fields = [
            (":method", "POST"),
            (":scheme", "http"),
            (":path", R::PATH),
            (":authority", authority),
            ("content-type", "application/grpc"),
            ("te", "trailers"),
        ];
        let headers = self.encoder.encode(fields.map(|(name, value)| (name.as_bytes(), value.as_bytes())));
        let message =
            [&[0][..], &u32::try_from(request.encoded_len())?.to_be_bytes(), &request.encode_to_vec()].concat();
        for (kind_and_flags, payload) in [([1, 4], headers), ([0, 1], message)] {
            let length = u32::try_from(payload.len())?.to_be_bytes();
            self.stream
                .write_all(&[&length[1..], &kind_and_flags, &self.next_stream.to_be_bytes(), &payload].concat())?;
        }
        self.next_stream += 2;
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

async fn it_answers_whatever_the_authority(w: &mut World) -> Result<()> {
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

async fn health_follows_the_socket_and_sigterm_removes_it(w: &mut World) -> Result<()> {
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
async fn a_socket_that_is_missing_gives_404(w: &mut World) -> Result<()> {
    let folder = w.folder.join("r");
    std::fs::create_dir(&folder)?;
    let registrar = registrar(w).0.path("--plugin-registration-path", &folder).spawn()?;
    registrar.until_status("/healthz", 200).await?;
    std::fs::rename(&folder, w.folder.join("moved"))?;
    registrar.until_status("/healthz", 404).await
}

async fn a_refusal_ends_it_and_leaves_the_socket(w: &mut World) -> Result<()> {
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

async fn it_replaces_an_old_socket_but_no_other_file(w: &mut World) -> Result<()> {
    let (launch, socket) = registrar(w);
    std::fs::write(&socket, "data")?;
    assert_eq!((launch.spawn()?.exit_code().await?, std::fs::read(&socket)?), (Some(1), b"data".into()));
    assert_eq!(w.program("csi-node-driver-registrar").spawn()?.exit_code().await?, Some(1));
    assert_eq!(launch.flags("--health-port=1").spawn()?.exit_code().await?, Some(1));
    std::fs::remove_file(&socket)?;
    let _old = UnixListener::bind(&socket)?;
    start(w).await.map(drop)
}

async fn it_serves_metrics_and_outlives_garbage(w: &mut World) -> Result<()> {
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

async fn it_takes_the_socket_back_from_a_successor_that_died(w: &mut World) -> Result<()> {
    let (old, socket) = start(w).await?;
    start(w).await?.0.kill();
    old.until_logged("socket again").await?;
    Client::connect(&socket)?.call("", &InfoRequest {}).map(drop)
}
