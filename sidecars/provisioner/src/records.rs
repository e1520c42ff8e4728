//! What the provisioner keeps of claims and volumes. Of a settled claim that is nothing.

use std::sync::Arc;

use outrigger_common::{
    cluster::{Key, fingerprint},
    migration::{self, Plugin},
    storage::{Claim, Volume, annotation},
};

use crate::{
    delete::Chore,
    intent::{
        PROVISIONED_BY,
        source::{Named, SourceKind},
    },
    nodes::LocalNode,
};

pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
const ALPHA_SELECTED_NODE: &str = "volume.alpha.kubernetes.io/selected-node";
const PROVISIONER_ANNOTATIONS: [&str; 2] =
    ["volume.kubernetes.io/storage-provisioner", "volume.beta.kubernetes.io/storage-provisioner"];

#[derive(Clone, Debug, PartialEq)]
pub struct ClaimRecord {
    /// The claim, while it waits for a volume from this provisioner.
    pub waiting: Option<Arc<Claim>>,
    /// What it is still to be filled from, whoever provisions it.
    pub source: Option<(SourceKind, Key)>,
    /// It is being deleted, and has the finalizer of a clone's source.
    pub is_held: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct VolumeRecord {
    claim: u64,
    /// See [`migration::handle_identity`].
    pub identity: Option<u64>,
    pub chore: Option<Arc<Chore>>,
}

impl VolumeRecord {
    pub fn is_for(&self, claim_uid: &str) -> bool {
        self.claim == fingerprint(Some(claim_uid))
    }
}

// One is kept for every volume of the driver.
const _: () = assert!(size_of::<VolumeRecord>() <= 32);

/// The index terms of claims.
pub mod term {
    use super::{Key, SourceKind};

    pub fn class(name: &str) -> Key {
        Key::new("class", name)
    }

    /// The empty name stands for claims that have no selected node.
    pub fn node(name: &str) -> Key {
        Key::new("node", name)
    }

    pub fn source(kind: SourceKind, object: &Key) -> Key {
        Key::new(kind.object().plural, object.as_str())
    }
}

impl ClaimRecord {
    pub fn terms(&self) -> Vec<Key> {
        let waits_on = self
            .waiting
            .iter()
            .flat_map(|claim| [term::class(class_name(claim)), term::node(selected_node(claim).unwrap_or_default())]);
        waits_on.chain(self.source.iter().map(|(kind, object)| term::source(*kind, object))).collect()
    }
}

pub fn class_name(claim: &Claim) -> &str {
    claim
        .metadata
        .annotation(annotation::BETA_STORAGE_CLASS)
        .or(claim.spec.storage_class_name.as_deref())
        .unwrap_or_default()
}

/// For topology, which also honours the alpha annotation.
pub fn selected_node(claim: &Claim) -> Option<&str> {
    claim
        .metadata
        .annotation(SELECTED_NODE)
        .or(claim.metadata.annotation(ALPHA_SELECTED_NODE))
        .filter(|node| !node.is_empty())
}

pub fn scheduled_node(claim: &Claim) -> Option<&str> {
    claim.metadata.annotation(SELECTED_NODE).filter(|node| !node.is_empty())
}

/// Which objects are this provisioner's.
#[derive(Clone, Default)]
pub struct Scope {
    pub driver: Arc<str>,
    pub plugin: Option<&'static dyn Plugin>,
    pub local: Option<LocalNode>,
    pub competes: bool,
}

impl Scope {
    pub fn is_our_name(&self, name: &str) -> bool {
        name == &*self.driver || self.plugin.is_some_and(|plugin| plugin.in_tree_name() == name)
    }

    pub fn claim(&self, claim: Claim) -> Option<ClaimRecord> {
        let meta = &claim.metadata;
        let is_pending = claim.spec.volume_name.is_empty();
        let source = Named::by(&claim).filter(|_| is_pending).and_then(|named| Some((named.kind()?, named.key())));
        let is_held = meta.is_deleting() && meta.has_finalizer(SourceKind::Clone.finalizer());

        let provisioner = PROVISIONER_ANNOTATIONS.into_iter().find_map(|key| meta.annotation(key)).unwrap_or_default();
        let names_driver = [Some(provisioner), meta.annotation(annotation::MIGRATED_TO)].contains(&Some(&self.driver));
        let is_here = self
            .local
            .as_ref()
            .is_none_or(|local| scheduled_node(&claim).map_or(self.competes, |node| node == local.name));
        let waits = is_pending && self.is_our_name(provisioner) && names_driver && is_here;
        (waits || is_held || source.is_some()).then(|| ClaimRecord {
            waiting: waits.then(|| claim.into()),
            source,
            is_held,
        })
    }

    pub fn volume(&self, volume: Volume) -> Option<VolumeRecord> {
        let (is_ours, is_here) = (self.owns(&volume), self.is_here(&volume));
        let chore = is_ours.then(|| Chore::of(&volume, is_here)).flatten().map(Arc::new);
        let is_served =
            volume.spec.is_served_by(&self.driver) || self.plugin.is_some_and(|plugin| plugin.owns(&volume.spec));
        let claim = fingerprint(volume.spec.claim_ref.as_ref().map(|claim| claim.uid.as_str()));
        (chore.is_some() || is_here && (is_ours || is_served)).then(|| VolumeRecord {
            claim,
            identity: self.identity(volume),
            chore,
        })
    }

    pub fn identity(&self, volume: Volume) -> Option<u64> {
        Some(migration::handle_identity(self.plugin, &migration::resolve(volume).ok()?.csi.volume_handle))
    }

    /// Whether this provisioner's driver can reach the volume.
    pub fn is_here(&self, volume: &Volume) -> bool {
        let Some(segment) = self.local.as_ref().and_then(|local| local.segment.as_ref()) else { return true };
        let mut volume = volume.clone();
        migration::volume_to_csi(&mut volume).is_err() || segment.satisfies(volume.spec.affinity())
    }

    fn owns(&self, volume: &Volume) -> bool {
        let is_ours = |key| volume.metadata.annotation(key).map(|name| self.is_our_name(name));
        let migrated_to_us = is_ours(annotation::MIGRATED_TO) == Some(true);
        match (is_ours(PROVISIONED_BY), &volume.spec.csi) {
            (Some(made_by_us), _) => made_by_us || migrated_to_us,
            (None, Some(csi)) => self.is_our_name(&csi.driver),
            (None, None) => migrated_to_us,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    const DRIVER: &str = "ebs.csi.aws.com";
    const IN_TREE: &str = "kubernetes.io/aws-ebs";

    fn scope() -> Scope {
        Scope { driver: DRIVER.into(), plugin: migration::for_driver(DRIVER), ..Scope::default() }
    }

    #[test]
    fn a_claim_is_ours_by_its_annotations_and_its_node() {
        let [current, beta] = PROVISIONER_ANNOTATIONS;
        let on_node =
            |competes| Scope { local: Some(LocalNode { name: "here".into(), segment: None }), competes, ..scope() };
        for (annotations, scope, expected) in [
            (json!({current: DRIVER}), scope(), true),
            (json!({beta: DRIVER}), scope(), true),
            (json!({current: "other", beta: DRIVER}), scope(), false),
            (json!({current: IN_TREE}), scope(), false),
            (json!({current: IN_TREE, annotation::MIGRATED_TO: DRIVER}), scope(), true),
            (json!({current: "other", annotation::MIGRATED_TO: DRIVER}), scope(), false),
            (json!({current: DRIVER, SELECTED_NODE: "here"}), on_node(false), true),
            (json!({current: DRIVER, SELECTED_NODE: "there"}), on_node(true), false),
            (json!({current: DRIVER}), on_node(true), true),
            (json!({current: DRIVER}), on_node(false), false),
        ] {
            let mut claim: Claim = from_value(json!({"metadata": {"annotations": annotations}})).unwrap();
            assert_eq!(scope.claim(claim.clone()).is_some(), expected, "{annotations}");
            claim.spec.volume_name = "pv".into();
            assert_eq!(scope.claim(claim), None);
        }
    }

    #[test]
    fn a_volume_is_ours_by_who_made_it_or_else_by_its_source() {
        let csi = |driver| json!({"driver": driver});
        for (annotations, csi, expected) in [
            (json!({PROVISIONED_BY: DRIVER}), csi("other"), true),
            (json!({PROVISIONED_BY: IN_TREE}), Value::Null, true),
            (json!({PROVISIONED_BY: "other"}), csi(DRIVER), false),
            (json!({PROVISIONED_BY: "other", annotation::MIGRATED_TO: DRIVER}), Value::Null, true),
            (json!({}), csi(DRIVER), true),
            (json!({annotation::MIGRATED_TO: DRIVER}), csi("other"), false),
            (json!({annotation::MIGRATED_TO: DRIVER}), Value::Null, true),
            (json!({}), Value::Null, false),
        ] {
            let volume = from_value(json!({"metadata": {"annotations": annotations}, "spec": {"csi": csi}})).unwrap();
            assert_eq!(scope().owns(&volume), expected, "{annotations} {csi}");
        }
    }
}
