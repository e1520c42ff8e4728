//! Orphans: PVs that keep a volume in sight although no claim wants it.

use jiff::Timestamp;
use outrigger_common::{
    cluster::Key,
    storage::{PersistentVolume, Phase, ReclaimPolicy},
};

pub const LABEL: &str = "journal.outrigger/orphan";
/// Only an orphan whose StorageClass said `Delete` has this annotation. It holds the UID in the `claimRef` as we wrote
/// it, so a PV that has since been bound to any claim no longer matches.
pub const DELETABLE: &str = "journal.outrigger/deletable-while-claim-uid";

/// What is kept of an orphan PV.
#[derive(Clone, Debug, PartialEq)]
pub struct Orphan {
    pub uid: String,
    pub finalizers: Vec<String>,
    /// The name that its claim had.
    pub claim: Key,
    /// When it was written, if `--delete-orphans-after` may delete it.
    pub deletable_since: Option<Timestamp>,
}

impl Orphan {
    /// None for any other PV, and for an orphan that a person has bound or given another policy.
    pub fn of(volume: &PersistentVolume) -> Option<Self> {
        let PersistentVolume { metadata: meta, spec, status } = volume;
        let is_labelled = meta.labels.get(LABEL).is_some_and(|value| value == "true");
        if !is_labelled
            || spec.persistent_volume_reclaim_policy != ReclaimPolicy::Retain
            || status.phase == Phase::Bound
        {
            return None;
        }
        let claim = spec.claim_ref.clone().unwrap_or_default();
        let is_untouched =
            status.phase == Phase::Released && !meta.is_deleting() && meta.annotation(DELETABLE) == Some(&claim.uid);
        Some(Self {
            uid: meta.uid.clone(),
            finalizers: meta.finalizers.clone(),
            claim: claim.key(),
            deletable_since: meta.creation_timestamp.filter(|_| is_untouched),
        })
    }
}

/// Turns the PV that a claim would have got into an orphan.
///
/// Kubernetes releases a PV only if no claim has the UID in its `claimRef`, so a claim that still exists is named under
/// another UID.
pub fn mark(volume: &mut PersistentVolume, claim_exists: bool) {
    let claim = volume.spec.claim_ref.get_or_insert_default();
    if claim_exists {
        claim.uid.insert_str(0, "orphan-");
    }
    if volume.spec.persistent_volume_reclaim_policy == ReclaimPolicy::Delete {
        volume.metadata.annotations.insert(DELETABLE.into(), claim.uid.clone());
    }
    volume.spec.persistent_volume_reclaim_policy = ReclaimPolicy::Retain;
    volume.metadata.labels.insert(LABEL.into(), "true".into());
}
