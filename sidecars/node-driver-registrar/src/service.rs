//! Answers the kubelet's two calls.

use std::{sync::Arc, time::Duration};

use hyper::server::conn::http2;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    service::TowerToHyperService,
};
use metrics::gauge;
use outrigger_common::{driver::transport::Stream, process::clients::Activity};
use outrigger_proto::registration::{
    InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse,
    registration_server::{Registration, RegistrationServer},
};
use tokio::{
    io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    sync::watch,
    time::timeout,
};
use tonic::{Request, Response};

use crate::authority::Repairer;

/// The kubelet is silent between its two calls for as long as the driver's `NodeGetInfo` takes: two minutes at most.
const IDLE_LIMIT: Duration = Duration::from_mins(3);
const CHUNK: usize = 4096;

/// What the kubelet has said about the registration.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Status {
    Pending,
    Registered,
    Refused(String),
}

#[derive(Clone)]
pub struct Service {
    info: Arc<PluginInfo>,
    status: watch::Sender<Status>,
}

impl Service {
    pub fn new(driver: &str, endpoint: &str) -> Self {
        let supported_versions = vec!["1.0.0".into()];
        let info = PluginInfo {
            r#type: "CSIPlugin".into(),
            name: driver.into(),
            endpoint: endpoint.into(),
            supported_versions,
        };
        Self { info: info.into(), status: watch::Sender::new(Status::Pending) }
    }

    /// The receiver wakes for each answer of the kubelet, a repeated one too.
    pub fn status(&self) -> watch::Receiver<Status> {
        self.status.subscribe()
    }

    /// A refusal is never overwritten, because it must end the process.
    pub fn set_status(&self, status: Status) {
        if !matches!(*self.status.borrow(), Status::Refused(_)) {
            gauge!("csi_sidecar_registered").set(u8::from(status == Status::Registered));
            self.status.send_replace(status);
        }
    }

    /// Serves one connection until it ends.
    pub async fn serve(self, stream: Stream, activity: Activity) {
        let (from_client, to_client) = io::split(stream);
        let (repaired, to_server) = io::duplex(CHUNK);
        let service = TowerToHyperService::new(
            RegistrationServer::new(Client { service: self, activity }).max_decoding_message_size(64 * 1024),
        );
        let mut server = http2::Builder::new(TokioExecutor::new());
        let connection =
            server.max_concurrent_streams(16).serve_connection(TokioIo::new(io::join(repaired, to_client)), service);
        let outcome = tokio::select! {
            outcome = connection => outcome.map_err(io::Error::other),
            Err(error) = pump(from_client, to_server) => Err(error),
        };
        if let Err(error) = outcome {
            tracing::debug!(err = %error, "A connection to the registration socket ended badly");
        }
    }
}

/// Copies the client's bytes to the server, with each `:authority` repaired.
async fn pump(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    let (mut repairer, mut chunk) = (Repairer::default(), vec![0; CHUNK]);
    loop {
        let length = timeout(IDLE_LIMIT, from.read(&mut chunk)).await??;
        if length == 0 {
            return to.shutdown().await;
        }
        repairer.push(&chunk[..length]);
        while let Some(bytes) = repairer.pop().map_err(io::Error::other)? {
            to.write_all(&bytes).await?;
        }
    }
}

/// The service as one connection sees it.
struct Client {
    service: Service,
    activity: Activity,
}

#[tonic::async_trait]
impl Registration for Client {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>, tonic::Status> {
        let _working = self.activity.begin_request();
        Ok(Response::new(PluginInfo::clone(&self.service.info)))
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> Result<Response<RegistrationStatusResponse>, tonic::Status> {
        let _working = self.activity.begin_request();
        let RegistrationStatus { plugin_registered, error } = request.into_inner();
        if plugin_registered {
            tracing::info!("The kubelet has registered the driver");
        }
        self.service.set_status(if plugin_registered { Status::Registered } else { Status::Refused(error) });
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}
