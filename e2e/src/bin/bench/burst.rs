//! Many volumes through their whole life at once, each phase run to its end before the next.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use anyhow::Result;
use outrigger_e2e::{
    api::text, binaries::Binaries, cluster::Plane, process::cpu_seconds, roles::Role, sidecar::Sidecar, wait::many,
    world::World,
};
use serde_json::{Value, json};

use crate::{
    figures::{Figures, Side, real},
    replay,
    watch::{ADDED, DELETED, field, phase, until_quiet, watching},
};

pub const NO_LIMIT: &str = "--kube-api-qps=10000 --kube-api-burst=10000";
const NODES: usize = 10;
const REQUEST_SORTS: [&str; 5] = ["writes of objects", "events", "GETs", "lists and watches", "journal writes"];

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
            let requests_before = requests(&world).await?;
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
            let mut requests = requests(&world).await?;
            requests.retain(|id, _| !requests_before.contains_key(id));
            let (after, each) = (cpu()?, |total: f64| total / real(count));
            let calls = world.driver.callers().into_iter().filter(|(path, ..)| path.ends_with("Volume")).count();
            figures.note(*side, "One life: the sidecars' CPU", each(after[0] - before[0]) * 1000., "ms")?;
            figures.note(*side, "One life: the API server's CPU", each(after[1] - before[1]) * 1000., "ms")?;
            figures.note(*side, "One life: API requests", each(real(requests.len())), "")?;
            for sort in REQUEST_SORTS {
                let count = requests.values().filter(|it| **it == sort).count();
                figures.note(*side, &format!("Of those, {sort}"), each(real(count)), "")?;
            }
            figures.note(*side, "One life: driver calls for the volume", each(real(calls)), "")?;
            if *side == Side::Ours {
                drop((world, sidecars));
                let time = replay::burst(binaries, count).await?;
                figures.note(*side, "Burst of 1000, replayed with no sidecar", time.as_secs_f64(), "s")?;
            }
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

/// The sort of each of the sidecars' requests so far, by its ID in the audit log.
async fn requests(world: &World) -> Result<HashMap<String, &'static str>> {
    until_quiet(world).await?;
    let audit = world.plane.audit(&world.name)?;
    let [writes, events, gets, lists, journal] = REQUEST_SORTS;
    let sort = |request: &Value| match (text(&request["verb"]), text(&request["objectRef"]["resource"])) {
        ("get", _) => gets,
        ("list" | "watch", _) => lists,
        (_, "events") => events,
        (_, "leases") => journal,
        _ => writes,
    };
    Ok(audit.iter().map(|request| (text(&request["auditID"]).into(), sort(request))).collect())
}

/// Each claim is created once the one before is bound.
pub async fn one_at_a_time(sides: &[(Side, Binaries)], figures: &mut Figures) -> Result<()> {
    const CLAIMS: usize = 200;
    for (side, binaries) in sides {
        let (world, _sidecars) = set_up(binaries, NO_LIMIT).await?;
        let in_turn = async {
            let mut created = Vec::new();
            for number in 0..CLAIMS {
                let started = Instant::now();
                let claim = world.claim(&format!("alone-{number}"), json!({})).await?;
                created.push((world.bound(&claim).await?.name, started));
            }
            Ok(created)
        };
        // One watch sees all PVs, because opening a connection for each would take longer than making the PV.
        let (created, seen) = watching(&world.api, "PersistentVolume", ADDED, CLAIMS, in_turn).await?;
        let mut waits: Vec<_> = created.iter().map(|(volume, started)| seen[volume].0 - *started).collect();
        waits.sort_unstable();
        for percentile in [50, 99] {
            let wait = waits[CLAIMS * percentile / 100].as_secs_f64() * 1000.;
            figures.note(*side, &format!("One volume alone: claim to PV, p{percentile}"), wait, "ms")?;
        }
    }
    Ok(())
}
