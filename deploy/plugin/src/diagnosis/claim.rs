//! What blocks a PersistentVolumeClaim.

use outrigger_common::{cluster::Key, snapshot::names};

use super::{blocker::Blocker, cause, finalizer, provisioning, resizing, snapshot};
use crate::{
    cluster::{Claim, ClaimState, Deletion, Pod, Snapshot, View},
    name::{Name, Resource},
};

pub fn diagnose(view: &mut View, key: &Key, claim: &Claim) -> Option<Blocker> {
    let name = Resource::Claim.named(key);
    match (&claim.meta.deletion, &claim.state) {
        (Some(deletion), _) => held_by_pod(view, &name, deletion)
            .or_else(|| snapshot::source_in_use(view, &name, &claim.meta, deletion))
            .or_else(|| held_by_snapshot(view, &name, deletion))
            .or_else(|| finalizer::blocker(&name, deletion)),
        (None, ClaimState::Unbound(request)) => provisioning::diagnose(view, &name, claim, request),
        (None, ClaimState::Changing(change)) => resizing::diagnose(view, &name, claim, change),
        (None, ClaimState::Bound) => None,
    }
}

/// Kubernetes keeps the claim for every pod that has a node, even one that has ended.
fn held_by_pod(view: &mut View, name: &Name, deletion: &Deletion) -> Option<Blocker> {
    deletion.finalizers.iter().find(|it| *it == super::finalizer::CLAIM_PROTECTION)?;
    let mut pods = view.referring::<Pod>(&name.key, name.key.namespace())?;
    pods.retain(|(_, pod)| pod.node.is_some());
    let (key, pod) = pods.first()?;
    let more = if pods.len() > 1 { format!(", and by {} more", pods.len() - 1) } else { String::new() };
    let detail = format!("The claim is deleted, and is held by the {} pod {key}{more}.", pod.phase.to_lowercase());
    Some(cause::HELD_BY_POD.at(name, deletion.since, detail))
}

fn held_by_snapshot(view: &mut View, name: &Name, deletion: &Deletion) -> Option<Blocker> {
    deletion.finalizers.iter().find(|it| *it == names::finalizer::CLAIM)?;
    let snapshots = view.referring::<Snapshot>(&name.key, name.key.namespace())?;
    let (key, _) = snapshots.into_iter().find(|(_, snapshot)| !snapshot.is_ready)?;
    let blocker = cause::SOURCE_IN_USE.at(name, deletion.since, format!("Its snapshot {key} is not ready yet."));
    Some(blocker.with_command(Resource::Snapshot.named(key).kubectl("outrigger why", &[])))
}
