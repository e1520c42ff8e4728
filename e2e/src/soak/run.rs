//! One soak, from the set-up to its verdict.

use std::{sync::Arc, time::Instant};

use anyhow::Result;
use futures_util::future::join_all;
use outrigger_proto::{Rpc, csi::DeleteVolumeRequest};
use parking_lot::Mutex;
use serde_json::json;

use super::{
    books::{self, Books},
    crew::Crew,
    lives::NODES,
    state::{Plan, Soak, Tally},
    terms::Terms,
};
use crate::{driver::ControllerRpc, roles::Role, world::World};

const LIVES_AT_ONCE: u64 = 40;
const SNAPSHOT_LIVES_AT_ONCE: u64 = 10;

/// `progress` is told of the tally now and then.
pub async fn run(world: &mut World, plan: Plan, progress: impl Fn(&Tally)) -> Result<Tally> {
    for role in Role::ALL {
        world.restrict(role, |resource, _| !plan.has_leases && resource == "leases").await?;
    }
    world.class(json!({})).await?;
    world.named_class("kept", json!({"reclaimPolicy": "Retain"})).await?;
    world.driver.storage().controller.insert(ControllerRpc::CreateDeleteSnapshot);
    world.api.define_snapshots().await?;
    world.snapshot_class(json!({})).await?;
    world.named_snapshot_class("kept", json!({"deletionPolicy": "Retain"})).await?;
    for node in 0..NODES {
        world.csi_node(&format!("n{node}"), &[]).await?;
    }
    let mut soak = Soak { world, plan, started: Instant::now(), tally: Mutex::default(), books: Arc::default() };
    let (mut crew, mut terms) = (Crew::default(), Terms::default());
    books::script(&world.driver, &soak.books, plan.seed);
    for host in if plan.has_leases { &["a", "b"][..] } else { &["a"] } {
        crew.add(world, host, plan.has_leases).await?;
    }
    crew.revive(Instant::now())?;
    soak.abandon_a_volume(&mut crew).await?;

    soak.started = Instant::now();
    let storm = async {
        let (.., disturbed) = tokio::join!(
            join_all((0..LIVES_AT_ONCE).map(|slot| soak.live(slot))),
            join_all((0..SNAPSHOT_LIVES_AT_ONCE).map(|slot| soak.live_with_snapshots(slot))),
            soak.disturb(&mut crew, &progress),
        );
        disturbed?;
        soak.check_the_end().await
    };
    tokio::select! {
        outcome = storm => outcome?,
        never = terms.follow(world) => match never {},
    }
    let (mut tally, books) = (soak.tally.into_inner(), std::mem::take(&mut *soak.books.lock()));
    (tally.terms, tally.spoilt_replies) = (terms.count(), books.spoilt_replies);
    tally.violations.extend(terms.usurpers(world, &crew.hosts));
    judge_calls(world, &crew, books, &mut tally);
    Ok(tally)
}

/// Upstream looks for attachments in its cache, so a delete of its own under an attachment is no violation of ours.
fn judge_calls(world: &World, crew: &Crew, books: Books, tally: &mut Tally) {
    let calls = world.driver.callers();
    let deleters: Vec<_> =
        calls.iter().filter(|(path, ..)| *path == DeleteVolumeRequest::PATH).map(|(.., caller)| *caller).collect();
    let (upstreams, ours): (Vec<_>, Vec<_>) = books
        .deleted_while_attached
        .iter()
        .partition(|(_, number)| deleters.get(*number).is_some_and(|it| crew.is_upstreams(*it)));

    tally.upstream_calls = crew.upstream_calls(&world.driver);
    tally.violations.extend(ours.iter().map(|(id, _)| format!("{id} was deleted under its attachment")));
    let published = world.driver.storage().deleted_while_published.clone();
    for id in published.iter().filter(|id| upstreams.iter().all(|(theirs, _)| theirs != *id)) {
        tally.violations.push(format!("{id} was deleted while published: {}", world.driver.history(id).join(", ")));
    }
    tally.violations.extend(books.deleted_while_wanted);
}
