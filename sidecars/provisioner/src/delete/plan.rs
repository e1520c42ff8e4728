//! What a PV of ours needs, decided without I/O.

use anyhow::Context;
use jiff::{SignedDuration, Timestamp};
use outrigger_common::{
    cluster::{Labels, secrets::SecretRef},
    migration::Plugin,
    storage::{StorageClass, Volume, annotation},
};

use crate::intent::{
    DELETION_SECRET,
    recipe::Recipe,
    secrets::{self, Names},
};

pub const FINALIZER: &str = "external-provisioner.volume.kubernetes.io/finalizer";
/// The API server gives the time of a release in whole seconds.
const FRESH_FOR: SignedDuration = SignedDuration::from_secs(3);

#[derive(Clone, Debug, PartialEq)]
pub enum Chore {
    Protect {
        uid: String,
        finalizers: Vec<String>,
    },
    /// `foreign_since` is when another node's PV was made.
    Unprotect {
        uid: String,
        foreign_since: Option<Timestamp>,
    },
    Delete(Box<Volume>),
}

impl Chore {
    /// `is_here` is false for another node's volume.
    pub fn of(volume: &Volume, is_here: bool) -> Option<Self> {
        let meta = &volume.metadata;
        let (is_protected, uid) = (meta.has_finalizer(FINALIZER), || meta.uid.clone());
        match (volume.spec.persistent_volume_reclaim_policy.as_str(), volume.status.phase.as_str()) {
            ("Retain" | "Recycle", _) if is_protected => {
                Some(Self::Unprotect { uid: uid(), foreign_since: meta.creation_timestamp.filter(|_| !is_here) })
            }
            ("Delete", "Bound") if !is_protected && !meta.is_deleting() => {
                Some(Self::Protect { uid: uid(), finalizers: meta.finalizers.clone() })
            }
            ("Delete", "Released") if is_here && (is_protected || !meta.is_deleting()) => {
                Some(Self::Delete(volume.clone().into()))
            }
            _ => None,
        }
    }
}

/// Whether our copy of a released PV is so young that reading it again could show nothing more. An older one may be
/// from a lagging watch, and miss that someone has since chosen to keep the volume.
pub fn is_fresh(volume: &Volume, now: Timestamp) -> bool {
    volume.status.last_phase_transition_time.is_some_and(|released| now.duration_since(released).abs() < FRESH_FOR)
}

pub fn class_name(volume: &Volume) -> &str {
    volume.metadata.annotation(annotation::BETA_STORAGE_CLASS).unwrap_or(&volume.spec.storage_class_name)
}

/// Empty annotations mean no secret. Only a PV without them is as its class says.
pub fn secret(
    volume: &Volume,
    class: Option<&StorageClass>,
    plugin: Option<&dyn Plugin>,
) -> anyhow::Result<Option<SecretRef>> {
    let (meta, [name, namespace]) = (&volume.metadata, DELETION_SECRET);
    if meta.annotation(name).and(meta.annotation(namespace)).is_some() {
        return Ok(SecretRef::from_pair(&meta.annotations, name, namespace));
    }
    let Some((class, claim)) = class.zip(volume.spec.claim_ref.as_ref()) else { return Ok(None) };
    let names = Names { volume: &meta.name, claim: &claim.key(), annotations: &Labels::new() };
    secrets::for_provisioner(&Recipe::of(class, plugin)?.class.parameters, &names)
        .context("cannot find the deletion secret")
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn the_chore_follows_policy_phase_and_finalizer() {
        // Without the finalizer, with it, and both again while the PV is being deleted.
        for (policy, phase, is_here, expected) in [
            ("Delete", "Bound", true, "P---"),
            ("Delete", "Released", true, "DD-D"),
            ("Delete", "Released", false, "----"),
            ("Delete", "Failed", true, "----"),
            ("Delete", "Available", true, "----"),
            ("Retain", "Released", true, "-U-U"),
            ("Recycle", "Bound", false, "-U-U"),
        ] {
            let chore = |(deleted, finalizers): (Option<&str>, &[&str])| {
                let metadata = json!({"deletionTimestamp": deleted, "finalizers": finalizers});
                let volume = json!({"metadata": metadata, "spec": {"persistentVolumeReclaimPolicy": policy}, "status": {"phase": phase}});
                Chore::of(&from_value(volume).unwrap(), is_here).map_or('-', |chore| format!("{chore:?}").remove(0))
            };
            let deleted = Some("2026-01-01T00:00:00Z");
            let states: [(_, &[&str]); 4] =
                [(None, &[]), (None, &[FINALIZER]), (deleted, &[]), (deleted, &[FINALIZER])];
            assert_eq!(String::from_iter(states.map(chore)), expected, "{policy} {phase}");
        }
    }

    #[test]
    fn the_annotations_name_the_secret_even_when_empty_and_else_the_class_does() {
        let [name, namespace] = DELETION_SECRET;
        let find = |annotations, template: &str| {
            let volume = json!({"metadata": {"name": "pv", "annotations": annotations}, "spec": {"claimRef": {"namespace": "ns", "name": "c"}}});
            let parameters = json!({"csi.storage.k8s.io/secret-name": template, "csi.storage.k8s.io/secret-namespace": "${pvc.namespace}"});
            let class = from_value(json!({"parameters": parameters})).unwrap();
            secret(&from_value(volume).unwrap(), Some(&class), None)
                .ok()
                .map(|it| it.map(|it| it.to_string()).unwrap_or_default())
        };
        assert_eq!(find(json!({name: "a", namespace: "b"}), "x").unwrap(), "b/a");
        assert_eq!(find(json!({name: "", namespace: ""}), "x").unwrap(), "");
        assert_eq!(find(json!({name: "a"}), "${pvc.name}-${pv.name}").unwrap(), "ns/c-pv");
        assert_eq!(find(json!({}), "${pvc.annotations['a']}"), None);
    }
}
