//! Follows a control plane's progress cheaply, because the harness shares the machine with what it measures.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use http_body_util::BodyExt;
use outrigger_e2e::{
    api::{Api, text},
    wait::many,
    world::World,
};

pub const ADDED: &str = r#"{"type":"ADDED""#;
pub const DELETED: &str = r#"{"type":"DELETED""#;
const PHASE_LIMIT: Duration = Duration::from_mins(10);

/// Each object's event with its time, by the object's name.
type Marked = HashMap<String, (Instant, String)>;

/// Runs `act` for many volumes at once, and watches `kind` until as many objects have shown `mark`.
pub async fn phase<T>(
    api: &Api,
    kind: &str,
    mark: &str,
    count: usize,
    act: impl AsyncFn(usize) -> Result<T>,
) -> Result<(Vec<T>, Marked)> {
    watching(api, kind, mark, count, many(count, act)).await
}

/// Does `work`, and watches `kind` until `count` objects have shown `mark`. Events are searched and not parsed, to take
/// little of the machine.
pub async fn watching<T>(
    api: &Api,
    kind: &str,
    mark: &str,
    count: usize,
    work: impl Future<Output = Result<T>>,
) -> Result<(T, Marked)> {
    let path = api.collection(kind);
    let mut version =
        text(&api.call(http::Method::GET, &format!("{path}?limit=1"), None).await?["metadata"]["resourceVersion"])
            .to_owned();
    let watch = async {
        let mut marked = HashMap::new();
        while marked.len() < count {
            let request = http::Request::get(format!("{path}?watch=true&resourceVersion={version}"))
                .body(kube::client::Body::empty())?;
            let (mut stream, mut text) = (api.client.send(request).await?.into_body(), String::new());
            while marked.len() < count {
                let Some(frame) = stream.frame().await else { break };
                text += &String::from_utf8_lossy(&frame?.into_data().unwrap_or_default());
                let whole: String = text.drain(..text.rfind('\n').map_or(0, |end| end + 1)).collect();
                for event in whole.lines() {
                    anyhow::ensure!(!event.starts_with(r#"{"type":"ERROR""#), "the watch failed: {event}");
                    field(event, "resourceVersion").clone_into(&mut version);
                    if event.contains(mark) {
                        marked.entry(field(event, "name").into()).or_insert((Instant::now(), event.into()));
                    }
                }
            }
        }
        Ok(marked)
    };
    tokio::time::timeout(PHASE_LIMIT, async { tokio::try_join!(work, watch) })
        .await
        .with_context(|| format!("waiting for {mark}"))?
}

/// The first string field of that name in compact JSON.
pub fn field<'a>(json: &'a str, name: &str) -> &'a str {
    json.split_once(&format!("\"{name}\":\"")).and_then(|(_, rest)| rest.split('"').next()).unwrap_or_default()
}

/// Waits until the last events have been written.
pub async fn until_quiet(world: &World) -> Result<()> {
    let size = || anyhow::Ok(world.plane.folder.join("audit.jsonl").metadata()?.len());
    let mut last = 0;
    while std::mem::replace(&mut last, size()?) != last {
        tokio::time::sleep(Duration::from_secs(3)).await;
    }
    Ok(())
}
