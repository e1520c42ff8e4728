//! Many volumes through their whole life at once, each phase run to its end before the next.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use http_body_util::BodyExt;
use outrigger_e2e::{
    api::{Api, text},
    binaries::Binaries,
    cluster::Plane,
    process::cpu_seconds,
    roles::Role,
    sidecar::Sidecar,
    wait::many,
    world::World,
};
use serde_json::{Value, json};

use crate::figures::{Figures, Side, real};

pub const NO_LIMIT: &str = "--kube-api-qps=10000 --kube-api-burst=10000";
const NODES: usize = 10;
const PHASE_LIMIT: Duration = Duration::from_mins(10);

pub async fn measure(sides: &[(Side, Binaries)], figures: &mut Figures) -> Result<()> {
    // With no limit to set the pace, the machine's own speed does, and that drifts. So the sides take three turns each.
    let unlimited = [("Burst of 1000, no limit", 1000, NO_LIMIT); 3];
    let limited = [
        ("Burst of 100, 20 requests a second", 100, "--kube-api-qps=20 --kube-api-burst=20"),
        ("Burst of 100, default flags", 100, ""),
    ];
    for (name, count, flags) in unlimited.into_iter().chain(limited) {
        for (side, binaries) in sides {
            let (world, sidecars) = set_up(binaries, flags).await?;
            let cpu = || {
                anyhow::Ok([
                    sidecars.iter().map(|it| cpu_seconds(it.id())).sum::<Result<f64>>()?,
                    cpu_seconds(world.plane.api_server_id())?,
                ])
            };
            let (before, started) = (cpu()?, Instant::now());
            let mut waits = burst(&world, "c", count, count).await?;
            figures.note(*side, name, started.elapsed().as_secs_f64(), "s")?;
            waits.sort_unstable();
            for percentile in [50, 99] {
                figures.note(
                    *side,
                    &format!("{name}: claim to bound, p{percentile}"),
                    waits[count * percentile / 100].as_secs_f64(),
                    "s",
                )?;
            }
            if flags != NO_LIMIT {
                continue;
            }
            let (for_volumes, for_journal) = requests(&world).await?;
            let (after, each) = (cpu()?, |total: f64| total / real(count));
            let calls = world.driver.callers().into_iter().filter(|(path, ..)| path.ends_with("Volume")).count();
            figures.note(*side, "One life: the sidecars' CPU", each(after[0] - before[0]) * 1000., "ms")?;
            figures.note(*side, "One life: the API server's CPU", each(after[1] - before[1]) * 1000., "ms")?;
            figures.note(*side, "One life: API requests, the journal's apart", each(real(for_volumes)), "")?;
            figures.note(*side, "One life: journal writes", each(real(for_journal)), "")?;
            figures.note(*side, "One life: driver calls for the volume", each(real(calls)), "")?;
        }
    }
    Ok(())
}

/// One volume in five is also attached and grown.
pub async fn churn(ours: &Binaries, figures: &mut Figures) -> Result<()> {
    const BURST: usize = 500;
    /// The sidecars give freed memory back every five seconds.
    const TIDYING: Duration = Duration::from_secs(6);
    let (world, sidecars) = set_up(ours, "").await?;
    let mut done = 0;
    // The first life reads in the code that it needs, and makes the metrics' series.
    for total in [0, 1, BURST, 5000, 10_000, 20_000] {
        while done < total {
            let count = BURST.min(total - done);
            eprintln!("Churning: {done} of {total} volumes");
            burst(&world, &format!("r{done}-"), count, count.div_ceil(5)).await?;
            done += count;
        }
        until_quiet(&world).await?;
        tokio::time::sleep(TIDYING).await;
        for (name, field) in [("Memory", "VmRSS"), ("Of that, data", "RssAnon")] {
            let memory = sidecars.iter().map(|it| it.mebibytes(field)).sum::<Result<_>>()?;
            figures.note(Side::Ours, &format!("{name}, after {total} volumes have come and gone"), memory, "MiB")?;
        }
    }
    Ok(())
}

async fn set_up(binaries: &Binaries, flags: &str) -> Result<(World, Vec<Sidecar>)> {
    let world = World::new(Plane::on_loopback().await?.into(), binaries).await?;
    world.class(json!({})).await?;
    many(NODES, async |node| world.csi_node(&format!("n{node}"), &[]).await).await?;
    let sidecars = many(Role::ALL.len(), async |role| world.start(Role::ALL[role], flags).await).await?;
    tokio::time::sleep(Duration::from_secs(2)).await;
    Ok((world, sidecars))
}

/// Of `count` volumes, `used` are attached and grown. Gives each claim's time from its creation to its binding.
async fn burst(world: &World, prefix: &str, count: usize, used: usize) -> Result<Vec<Duration>> {
    const CLAIM: &str = "PersistentVolumeClaim";
    const DELETED: &str = r#"{"type":"DELETED""#;
    let (api, name) = (&world.api, |number| format!("{prefix}{number}"));
    let create = async |number| Ok((Instant::now(), world.claim(&name(number), json!({})).await?));
    let (claims, bound) = phase(api, CLAIM, r#""phase":"Bound""#, count, create).await?;
    let volume = |number| api.object("PersistentVolume", field(&bound[&name(number)].1, "volumeName"));

    let attach = async |number| world.attachment(&name(number), &volume(number), &format!("n{}", number % NODES)).await;
    let (attachments, _) = phase(api, "VolumeAttachment", r#""attached":true"#, used, attach).await?;
    let grow = async |number: usize| {
        claims[number].1.patch(json!({"spec": {"resources": {"requests": {"storage": "2Gi"}}}})).await
    };
    phase(api, CLAIM, r#""capacity":{"storage":"2Gi"}"#, used, grow).await?;
    phase(api, "VolumeAttachment", DELETED, used, async |number: usize| attachments[number].delete().await).await?;
    phase(api, "PersistentVolume", DELETED, count, async |number: usize| claims[number].1.delete().await).await?;
    Ok(claims.iter().map(|(created, claim)| bound[&claim.name].0 - *created).collect())
}

/// Runs `act` for each volume, and watches `kind` until that many objects have shown `mark`. Gives when each did, and
/// its event. The events are searched and not parsed, so that the harness takes little of the machine.
pub async fn phase<T>(
    api: &Api,
    kind: &str,
    mark: &str,
    count: usize,
    act: impl AsyncFn(usize) -> Result<T>,
) -> Result<(Vec<T>, HashMap<String, (Instant, String)>)> {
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
    tokio::time::timeout(PHASE_LIMIT, async { tokio::try_join!(many(count, act), watch) })
        .await
        .with_context(|| format!("waiting for {mark}"))?
}

/// The first string field of that name in compact JSON.
fn field<'a>(json: &'a str, name: &str) -> &'a str {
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

/// The requests for volumes, and those for the journal.
async fn requests(world: &World) -> Result<(usize, usize)> {
    until_quiet(world).await?;
    let is_work = |request: &Value| !["list", "watch"].contains(&text(&request["verb"]));
    let resources: Vec<_> = world
        .plane
        .audit(&world.name)?
        .into_iter()
        .filter(is_work)
        .map(|mut request| request["objectRef"]["resource"].take())
        .collect();
    let count = |names: &[&str]| resources.iter().filter(|resource| names.contains(&text(resource))).count();
    Ok((count(&["persistentvolumes", "persistentvolumeclaims", "volumeattachments", "events"]), count(&["leases"])))
}
