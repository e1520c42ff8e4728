//! Orphans: PVs that keep a volume in sight although no claim wants it.

use jiff::Timestamp;
use outrigger_common::{
    cluster::{Key, finalizers},
    storage::{PersistentVolume, Phase, ReclaimPolicy},
};
use serde_json::{Value, json};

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

    /// Gives the PV the policy `Delete` and the `finalizer`, once only: a person who sets `Retain` again has the last word.
    pub fn expiry_patch(&self, finalizer: &str) -> Value {
        let mut patch = finalizers::add_strategic(&self.uid, &self.finalizers, finalizer);
        patch["metadata"]["annotations"] = json!({DELETABLE: null});
        patch["spec"] = json!({"persistentVolumeReclaimPolicy": ReclaimPolicy::Delete});
        patch
    }
}

/// Takes an orphan out of the reach of `--delete-orphans-after`.
pub fn no_expiry_patch() -> Value {
    json!({"metadata": {"annotations": {DELETABLE: null}}})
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::fixtures;

    fn marked(policy: ReclaimPolicy, claim_exists: bool) -> PersistentVolume {
        let mut volume = fixtures::volume("pv", "handle", policy, &fixtures::meta("ns", "claim", 1));
        mark(&mut volume, claim_exists);
        (volume.status.phase, volume.metadata.creation_timestamp) = (Phase::Released, Some(Timestamp::UNIX_EPOCH));
        volume
    }

    #[test]
    fn an_orphan_is_retained_and_deletable_only_if_its_class_said_delete() {
        for (policy, claim_exists, is_deletable) in [
            (ReclaimPolicy::Delete, false, true),
            (ReclaimPolicy::Delete, true, true),
            (ReclaimPolicy::Retain, false, false),
            (ReclaimPolicy::Other, true, false),
        ] {
            let volume = marked(policy, claim_exists);
            let orphan = Orphan::of(&volume).unwrap();
            assert_eq!(volume.spec.persistent_volume_reclaim_policy, ReclaimPolicy::Retain);
            assert_eq!((orphan.claim.as_str(), orphan.deletable_since.is_some()), ("ns/claim", is_deletable));
            assert_eq!(volume.spec.claim_ref.unwrap().uid != fixtures::meta("", "", 1).uid, claim_exists);
        }
    }

    #[test]
    fn a_persons_retain_ends_an_orphans_expiry() {
        let mut volume = marked(ReclaimPolicy::Delete, false);
        let patch = Orphan::of(&volume).unwrap().expiry_patch("finalizer");
        fixtures::apply(&patch, &mut volume);
        assert_eq!(volume.spec.persistent_volume_reclaim_policy, ReclaimPolicy::Delete);
        assert_eq!(volume.metadata.finalizers, ["finalizer"]);

        volume.spec.persistent_volume_reclaim_policy = ReclaimPolicy::Retain;
        assert_eq!(Orphan::of(&volume).unwrap().deletable_since, None);
    }

    #[test]
    fn a_pv_that_a_person_has_touched_is_no_orphan_or_is_not_deletable() {
        let is_deletable = |change: fn(&mut PersistentVolume)| {
            let mut volume = marked(ReclaimPolicy::Delete, false);
            change(&mut volume);
            Orphan::of(&volume).map(|orphan| orphan.deletable_since.is_some())
        };
        assert_eq!(is_deletable(|pv| pv.metadata.labels.clear()), None);
        assert_eq!(is_deletable(|pv| pv.status.phase = Phase::Bound), None);
        assert_eq!(is_deletable(|pv| pv.spec.persistent_volume_reclaim_policy = ReclaimPolicy::Delete), None);
        assert_eq!(is_deletable(|pv| pv.status.phase = Phase::Other), Some(false));
        assert_eq!(is_deletable(|pv| pv.spec.claim_ref = None), Some(false));
        assert_eq!(is_deletable(|pv| pv.spec.claim_ref.as_mut().unwrap().uid = "a later claim".into()), Some(false));
        assert_eq!(is_deletable(|pv| pv.metadata.deletion_timestamp = Some(Timestamp::UNIX_EPOCH)), Some(false));
    }
}
