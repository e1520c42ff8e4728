//! Answers the kubelet's two calls.

use std::{sync::Arc, time::Duration};

use hyper::server::conn::http2;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    service::TowerToHyperService,
};
use metrics::gauge;
use outrigger_common::driver::transport::Stream;
use outrigger_proto::registration::{
    InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse,
    registration_server::{Registration, RegistrationServer},
};
use tokio::{
    io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    sync::watch,
    time::timeout,
};
use tonic::{Request, Response, Status};

use crate::authority::Repairer;

/// The kubelet is silent between its two calls for as long as the driver's `NodeGetInfo` takes: two minutes at most.
const IDLE_LIMIT: Duration = Duration::from_mins(3);
const CHUNK: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Awaited,
    Registered,
    Refused(String),
}

#[derive(Clone)]
pub struct Service {
    info: Arc<PluginInfo>,
    verdict: watch::Sender<Verdict>,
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
        let service = Self { info: info.into(), verdict: watch::Sender::new(Verdict::Awaited) };
        service.decide(Verdict::Awaited);
        service
    }

    pub fn verdict(&self) -> watch::Receiver<Verdict> {
        self.verdict.subscribe()
    }

    pub fn decide(&self, verdict: Verdict) {
        gauge!("csi_sidecar_registered").set(u8::from(verdict == Verdict::Registered));
        self.verdict.send_if_modified(|current| {
            let stands = matches!(current, Verdict::Refused(_));
            !stands && std::mem::replace(current, verdict) != *current
        });
    }

    pub async fn serve(self, stream: Stream) {
        let (from_client, to_client) = io::split(stream);
        let (repaired, to_server) = io::duplex(CHUNK);
        let service = TowerToHyperService::new(RegistrationServer::new(self).max_decoding_message_size(64 * 1024));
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

async fn pump(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    let (mut repairer, mut chunk) = (Repairer::new(), vec![0; CHUNK]);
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

#[tonic::async_trait]
impl Registration for Service {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>, Status> {
        Ok(Response::new(PluginInfo::clone(&self.info)))
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> Result<Response<RegistrationStatusResponse>, Status> {
        let RegistrationStatus { plugin_registered, error } = request.into_inner();
        if plugin_registered {
            tracing::info!("The kubelet has registered the driver");
        }
        self.decide(if plugin_registered { Verdict::Registered } else { Verdict::Refused(error) });
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}
