//! What it costs to read all PVs in each way that the API server offers. The bytes are counted and not decoded.

use std::time::Instant;

use anyhow::{Result, ensure};
use http::{Request, header};
use http_body_util::BodyExt;
use outrigger_e2e::{process::cpu_seconds, world::World};

use crate::figures::{Figures, Side};

const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
const STREAMING: &str = "watch=true&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";
/// The annotation of the bookmark that ends a streaming list. The bookmark is the last thing in its chunk.
const STREAM_END: &[u8] = b"k8s.io/initial-events-end";
const TURNS: usize = 5;

pub async fn measure(world: &World, size: usize, figures: &mut Figures) -> Result<()> {
    let ways = [
        ("a JSON list", "application/json", ""),
        ("a protobuf list", PROTOBUF, ""),
        ("a streaming protobuf list", PROTOBUF, STREAMING),
    ];
    for (way, accept, query) in ways.repeat(TURNS) {
        let (before, started) = (cpu_seconds(world.plane.api_server_id())?, Instant::now());
        let request = Request::get(format!("/api/v1/persistentvolumes?{query}"))
            .header(header::ACCEPT, accept)
            .header(header::ACCEPT_ENCODING, "identity");
        let response = world.api.client.send(request.body(kube::client::Body::empty())?).await?;
        ensure!(response.status().is_success(), "the API server refuses {way}: {}", response.status());
        let mut body = response.into_body();
        while let Some(frame) = body.frame().await {
            let chunk = frame?.into_data().unwrap_or_default();
            if chunk[chunk.len().saturating_sub(200)..].windows(STREAM_END.len()).any(|part| part == STREAM_END) {
                break;
            }
        }
        let (time, cpu) = (started.elapsed(), cpu_seconds(world.plane.api_server_id())? - before);
        figures.note(Side::Ours, &format!("{size} PVs as {way}"), time.as_secs_f64(), "s")?;
        figures.note(Side::Ours, &format!("{size} PVs as {way}: the API server's CPU"), cpu, "s")?;
    }
    Ok(())
}
