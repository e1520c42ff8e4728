//! Serves the driver over gRPC.

use std::{convert::Infallible, path::Path, sync::Arc};

use anyhow::Result;
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};
use http_body_util::StreamBody;
use hyper::{
    body::{Frame, Incoming},
    server::conn::http2,
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
#[allow(clippy::wildcard_imports, reason = "every message is named below")]
use outrigger_proto::csi::*;
use tokio::net::UnixListener;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::{Request, Response, Status, body::Body, codec::CompressionEncoding::Gzip};
use tower::ServiceExt;

use super::{RawReply, state::State};

macro_rules! service {
    ($service:path { $($method:ident: $request:ty,)* }) => {
        #[tonic::async_trait]
        impl $service for State {$(
            async fn $method(&self, request: Request<$request>) -> Result<Response<<$request as outrigger_proto::Rpc>::Reply>, Status> {
                let caller = request.extensions().get().copied().unwrap_or_default();
                self.answer(request.into_inner(), caller).await.map(Response::new)
            }
        )*}
    };
}

service!(identity_server::Identity {
    get_plugin_info: GetPluginInfoRequest,
    get_plugin_capabilities: GetPluginCapabilitiesRequest,
    probe: ProbeRequest,
});

service!(controller_server::Controller {
    create_volume: CreateVolumeRequest,
    delete_volume: DeleteVolumeRequest,
    controller_publish_volume: ControllerPublishVolumeRequest,
    controller_unpublish_volume: ControllerUnpublishVolumeRequest,
    list_volumes: ListVolumesRequest,
    get_capacity: GetCapacityRequest,
    controller_get_capabilities: ControllerGetCapabilitiesRequest,
    controller_expand_volume: ControllerExpandVolumeRequest,
    controller_modify_volume: ControllerModifyVolumeRequest,
    create_snapshot: CreateSnapshotRequest,
    delete_snapshot: DeleteSnapshotRequest,
    list_snapshots: ListSnapshotsRequest,
});

service!(group_controller_server::GroupController {
    group_controller_get_capabilities: GroupControllerGetCapabilitiesRequest,
    create_volume_group_snapshot: CreateVolumeGroupSnapshotRequest,
    delete_volume_group_snapshot: DeleteVolumeGroupSnapshotRequest,
    get_volume_group_snapshot: GetVolumeGroupSnapshotRequest,
});

service!(node_server::Node {
    node_stage_volume: NodeStageVolumeRequest,
    node_unstage_volume: NodeUnstageVolumeRequest,
    node_publish_volume: NodePublishVolumeRequest,
    node_unpublish_volume: NodeUnpublishVolumeRequest,
    node_expand_volume: NodeExpandVolumeRequest,
    node_get_capabilities: NodeGetCapabilitiesRequest,
    node_get_info: NodeGetInfoRequest,
});

/// Serves until the guard is dropped.
pub(super) fn listen(socket: &Path, state: Arc<State>) -> Result<DropGuard> {
    let (listener, stop) = (UnixListener::bind(socket)?, CancellationToken::new());
    let guard = stop.clone().drop_guard();
    tokio::spawn(async move {
        while let Some(Ok((stream, _))) = stop.run_until_cancelled(listener.accept()).await {
            let state = state.clone();
            let caller = stream.peer_cred().ok().and_then(|peer| u32::try_from(peer.pid()?).ok()).unwrap_or_default();
            let service = service_fn(move |mut request: http::Request<_>| {
                request.extensions_mut().insert(caller);
                route(state.clone(), request)
            });
            let connection = http2::Builder::new(TokioExecutor::new())
                .max_concurrent_streams(None)
                .serve_connection(TokioIo::new(stream), service);
            tokio::spawn(stop.clone().run_until_cancelled_owned(connection));
        }
    });
    Ok(guard)
}

async fn route(state: Arc<State>, mut request: http::Request<Incoming>) -> Result<http::Response<Body>, Infallible> {
    // tonic compresses exactly when this header is there.
    request.headers_mut().remove("grpc-accept-encoding");
    if state.storage.lock().compresses {
        request.headers_mut().insert("grpc-accept-encoding", HeaderValue::from_static("gzip"));
    }
    let raw_reply = state.raw_replies.lock().get(request.uri().path()).cloned();
    let response = match request.uri().path().split('/').nth(1) {
        Some("csi.v1.Controller") => {
            controller_server::ControllerServer::from_arc(state).send_compressed(Gzip).oneshot(request).await?
        }
        Some("csi.v1.GroupController") => {
            let server = group_controller_server::GroupControllerServer::from_arc(state);
            server.send_compressed(Gzip).oneshot(request).await?
        }
        Some("csi.v1.Node") => node_server::NodeServer::from_arc(state).send_compressed(Gzip).oneshot(request).await?,
        _ => identity_server::IdentityServer::from_arc(state).send_compressed(Gzip).oneshot(request).await?,
    };
    Ok(raw_reply.map_or(response, raw_response))
}

fn raw_response(reply: RawReply) -> http::Response<Body> {
    let header_map = |fields: Vec<(&'static str, &'static str)>| -> HeaderMap {
        fields
            .into_iter()
            .map(|(name, value)| (HeaderName::from_static(name), HeaderValue::from_static(value)))
            .collect()
    };
    let mut frames = Vec::new();
    if !reply.body.is_empty() {
        frames.push(Ok::<_, Infallible>(Frame::data(Bytes::from(reply.body))));
    }
    if !reply.trailers.is_empty() {
        frames.push(Ok(Frame::trailers(header_map(reply.trailers))));
    }
    let body =
        if frames.is_empty() { Body::empty() } else { Body::new(StreamBody::new(futures_util::stream::iter(frames))) };
    let mut response = http::Response::new(body);
    *response.headers_mut() = header_map(reply.headers);
    response.headers_mut().insert("content-type", HeaderValue::from_static("application/grpc"));
    response
}
