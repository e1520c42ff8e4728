//! From the driver's reply to the PV.

use outrigger_common::{
    migration::{self, Plugin, SourceError},
    storage::{
        AccessMode, Bytes, CsiSource, PersistentVolume, PersistentVolumeSpec, ReclaimPolicy, Requirement, ResourceList,
        SelectorTerm, VolumeMode, annotation,
    },
};
use outrigger_proto::csi;

use super::{request::Intent, secrets::Secrets};

pub const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
/// The annotations for the name and the namespace.
pub const DELETION_SECRET: [&str; 2] = [
    "volume.kubernetes.io/provisioner-deletion-secret-name",
    "volume.kubernetes.io/provisioner-deletion-secret-namespace",
];
const IDENTITY_ATTRIBUTE: &str = "storage.kubernetes.io/csiProvisionerIdentity";

/// The provisioner that writes the PV.
#[derive(Clone, Default)]
pub struct ProvisionerIdentity {
    pub driver: String,
    pub plugin: Option<&'static dyn Plugin>,
    pub identity: String,
    pub has_topology: bool,
    pub marks_read_only: bool,
}

/// What a PV has that the driver is not asked about. For an entry that we did not write, a live class supplies it.
#[derive(Clone, Debug, PartialEq)]
pub struct PvOverrides {
    pub secrets: Secrets,
    pub mount_options: Vec<String>,
    pub policy: ReclaimPolicy,
}

/// Why a volume that the driver made cannot serve its claim.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Rejection {
    #[error("the driver made a volume of {} bytes, less than the {} requested", .got.0, .asked.0)]
    TooSmall { asked: Bytes, got: Bytes },
    #[error("the driver's reply has no content_source, so the volume may be empty")]
    NotFilled,
    #[error("the volume has no in-tree form: {0}")]
    Untranslatable(SourceError),
}

impl Intent {
    pub fn overrides(&self) -> PvOverrides {
        PvOverrides {
            secrets: self.secrets.clone(),
            mount_options: self.usage.mount_options.clone(),
            policy: self.policy,
        }
    }

    /// The PV as it is to be stored. Even a rejected volume has one, for when it must be kept.
    pub fn volume(
        &self,
        reply: csi::Volume,
        overrides: PvOverrides,
        provisioner: &ProvisionerIdentity,
    ) -> (PersistentVolume, Option<Rejection>) {
        let rejection = match Bytes(reply.capacity_bytes) {
            got if got.0 != 0 && got < self.bytes => Some(Rejection::TooSmall { asked: self.bytes, got }),
            _ => (self.source.is_some() && reply.content_source.is_none()).then_some(Rejection::NotFilled),
        };
        let volume = self.csi_volume(reply, overrides, provisioner);
        let Some(plugin) = provisioner.plugin.filter(|_| self.in_tree) else { return (volume, rejection) };

        let mut in_tree = volume.clone();
        in_tree.metadata.annotations.insert(PROVISIONED_BY.into(), plugin.in_tree_name().into());
        // A PV that does not translate back could never be deleted.
        match migration::volume_to_in_tree(plugin, &mut in_tree)
            .map_err(Into::into)
            .and_then(|()| migration::resolve(in_tree.clone()))
        {
            Ok(_) => (in_tree, rejection),
            Err(error) => (volume, Some(Rejection::Untranslatable(error))),
        }
    }

    fn csi_volume(
        &self,
        reply: csi::Volume,
        PvOverrides { secrets, mount_options, policy }: PvOverrides,
        provisioner: &ProvisionerIdentity,
    ) -> PersistentVolume {
        let mut volume_attributes = reply.volume_context;
        volume_attributes.entry(IDENTITY_ATTRIBUTE.into()).or_insert_with(|| provisioner.identity.clone());
        let csi = CsiSource {
            driver: provisioner.driver.clone(),
            volume_handle: reply.volume_id,
            read_only: provisioner.marks_read_only && self.usage.access_modes == [AccessMode::ReadOnlyMany],
            fs_type: if self.usage.volume_mode == VolumeMode::Block {
                String::new()
            } else {
                self.usage.fs_type.clone()
            },
            volume_attributes,
            controller_publish_secret_ref: secrets.controller_publish,
            controller_expand_secret_ref: secrets.controller_expand,
            node_stage_secret_ref: secrets.node_stage,
            node_publish_secret_ref: secrets.node_publish,
            node_expand_secret_ref: secrets.node_expand,
        };
        let size = if reply.capacity_bytes > 0 { Bytes(reply.capacity_bytes) } else { self.bytes };
        let mut spec = PersistentVolumeSpec {
            capacity: ResourceList { storage: Some(size.into()) },
            access_modes: self.usage.access_modes.clone(),
            volume_mode: self.usage.volume_mode,
            mount_options,
            claim_ref: Some(self.claim.clone()),
            persistent_volume_reclaim_policy: policy,
            storage_class_name: self.class.clone(),
            volume_attributes_class_name: self.attributes_class.clone(),
            csi: Some(csi),
            ..PersistentVolumeSpec::default()
        };
        let places = reply
            .accessible_topology
            .into_iter()
            .filter(|place| provisioner.has_topology && !place.segments.is_empty());
        let term = |place: csi::Topology| SelectorTerm {
            match_expressions: place
                .segments
                .into_iter()
                .map(|(key, value)| Requirement::one_of(&key, vec![value]))
                .collect(),
        };
        spec.set_affinity(places.map(term).collect());

        let mut volume = PersistentVolume { spec, ..PersistentVolume::default() };
        volume.metadata.name.clone_from(&self.name);
        let annotations = &mut volume.metadata.annotations;
        annotations.insert(PROVISIONED_BY.into(), provisioner.driver.clone());
        let modify = secrets
            .controller_modify
            .map(|secret| ([annotation::MODIFY_SECRET_NAME, annotation::MODIFY_SECRET_NAMESPACE], secret));
        for ([name, namespace], secret) in
            modify.into_iter().chain([(DELETION_SECRET, secrets.provisioner.unwrap_or_default())])
        {
            annotations.extend([(name.into(), secret.name), (namespace.into(), secret.namespace)]);
        }
        volume
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::intent::source::{Source, SourceKind};

    fn outcome(intent: &Intent, reply: csi::Volume, driver: &str) -> (PersistentVolume, Option<Rejection>) {
        let provisioner = ProvisionerIdentity {
            driver: driver.into(),
            plugin: migration::for_driver(driver),
            ..ProvisionerIdentity::default()
        };
        intent.volume(csi::Volume { volume_id: "id".into(), ..reply }, intent.overrides(), &provisioner)
    }

    #[test]
    fn no_size_means_the_requested_one_and_a_smaller_one_is_rejected() {
        let intent = Intent { bytes: Bytes(2048), ..Intent::default() };
        for (capacity_bytes, size, is_rejected) in
            [(0, "2Ki", false), (4096, "4Ki", false), (2047, "2047", true), (-1, "2Ki", true)]
        {
            let (volume, rejection) = outcome(&intent, csi::Volume { capacity_bytes, ..Default::default() }, "d");
            assert_eq!((&*volume.spec.capacity.storage.unwrap().0, rejection.is_some()), (size, is_rejected));
        }
    }

    #[test]
    fn an_unfilled_or_untranslatable_volume_is_rejected() {
        let source = Source { kind: SourceKind::Clone, object: String::new(), id: String::new() };
        let clone = Intent { source: Some(source), ..Intent::default() };
        assert_eq!(outcome(&clone, csi::Volume::default(), "d").1, Some(Rejection::NotFilled));
        for driver in ["pd.csi.storage.gke.io", "csi.vsphere.vmware.com"] {
            let (volume, rejection) =
                outcome(&Intent { in_tree: true, ..Intent::default() }, csi::Volume::default(), driver);
            assert!(matches!(rejection, Some(Rejection::Untranslatable(_))) && volume.spec.is_served_by(driver));
        }
    }
}
