//! Which claims and PVs are this provisioner's.

use std::sync::Arc;

use outrigger_common::{
    migration::{self, Plugin, VolumeIdentity},
    storage::{PersistentVolume, PersistentVolumeClaim, annotation},
};

use crate::{
    intent::{
        PROVISIONED_BY,
        source::{Named, SourceKind},
    },
    nodes::LocalNode,
    records::{ClaimRecord, PvAction, VolumeRecord, scheduled_node},
};

const PROVISIONER_ANNOTATIONS: [&str; 2] =
    ["volume.kubernetes.io/storage-provisioner", "volume.beta.kubernetes.io/storage-provisioner"];

#[derive(Clone, Default)]
pub struct Scope {
    pub driver: Arc<str>,
    /// The in-tree plugin that the driver replaces.
    pub plugin: Option<&'static dyn Plugin>,
    /// With `--node-deployment`.
    pub local: Option<LocalNode>,
    /// Whether this node competes for the claims that have no selected node.
    pub competes: bool,
}

impl Scope {
    pub fn is_our_name(&self, name: &str) -> bool {
        name == &*self.driver || self.plugin.is_some_and(|plugin| plugin.in_tree_name() == name)
    }

    /// Whether the claim is unbound, and addressed to this provisioner.
    pub fn is_waiting(&self, claim: &PersistentVolumeClaim) -> bool {
        let provisioner = provisioner_of(claim).unwrap_or_default();
        let is_migrated_to_us = claim.metadata.annotation(annotation::MIGRATED_TO) == Some(&self.driver);
        let is_ours = provisioner == &*self.driver || (self.is_our_name(provisioner) && is_migrated_to_us);
        let is_on_this_node = match (&self.local, scheduled_node(claim)) {
            (None, _) => true,
            (Some(local), Some(node)) => node == local.name,
            (Some(_), None) => self.competes,
        };
        claim.spec.volume_name.is_empty() && is_ours && is_on_this_node
    }

    pub fn claim(&self, claim: PersistentVolumeClaim) -> Option<ClaimRecord> {
        let is_pending = claim.spec.volume_name.is_empty();
        let source = Named::by(&claim).filter(|_| is_pending).and_then(|named| Some((named.kind()?, named.key())));
        let is_deleting_clone_source =
            claim.metadata.is_deleting() && claim.metadata.has_finalizer(SourceKind::Clone.finalizer());
        let created = claim.metadata.creation_timestamp;
        let waiting = self.is_waiting(&claim).then(|| Arc::new(claim));
        (waiting.is_some() || is_deleting_clone_source || source.is_some()).then_some(ClaimRecord {
            waiting,
            source,
            created,
            is_deleting_clone_source,
        })
    }

    pub fn volume(&self, volume: PersistentVolume) -> Option<VolumeRecord> {
        let (is_ours, is_on_this_node) = (self.owns(&volume), self.is_on_this_node(&volume));
        let action = if is_ours { PvAction::of(&volume, is_on_this_node) } else { None };
        let is_reachable = is_on_this_node && (is_ours || self.has_our_source(&volume));
        if action.is_none() && !is_reachable {
            return None;
        }
        let mut record = VolumeRecord::new(&volume, is_ours && is_on_this_node, action);
        if is_reachable {
            record.id = VolumeIdentity::of(self.plugin, volume);
        }
        Some(record)
    }

    /// Whether the PV's source is the driver's, in CSI form or in-tree.
    pub fn has_our_source(&self, volume: &PersistentVolume) -> bool {
        volume.spec.is_served_by(&self.driver) || self.plugin.is_some_and(|plugin| plugin.owns(&volume.spec))
    }

    /// False for a PV whose node affinity excludes the node of a `--node-deployment`.
    pub fn is_on_this_node(&self, volume: &PersistentVolume) -> bool {
        let Some(segment) = self.local.as_ref().and_then(|local| local.segment.as_ref()) else { return true };
        let mut volume = volume.clone();
        migration::volume_to_csi(&mut volume).is_err() || volume.spec.is_accessible_from(&segment.labels())
    }

    fn owns(&self, volume: &PersistentVolume) -> bool {
        let is_ours = |key| volume.metadata.annotation(key).map(|name| self.is_our_name(name));
        let migrated_to_us = is_ours(annotation::MIGRATED_TO) == Some(true);
        match (is_ours(PROVISIONED_BY), &volume.spec.csi) {
            (Some(made_by_us), _) => made_by_us || migrated_to_us,
            (None, Some(csi)) => self.is_our_name(&csi.driver),
            (None, None) => migrated_to_us,
        }
    }
}

/// The provisioner that Kubernetes has asked to serve the claim.
pub fn provisioner_of(claim: &PersistentVolumeClaim) -> Option<&str> {
    PROVISIONER_ANNOTATIONS.into_iter().find_map(|key| claim.metadata.annotation(key))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::records::SELECTED_NODE;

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
            let mut claim: PersistentVolumeClaim =
                from_value(json!({"metadata": {"annotations": annotations}})).unwrap();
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
