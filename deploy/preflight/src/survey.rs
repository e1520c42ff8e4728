//! Folds the cluster's objects, one at a time, into what the assessment needs.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{
    api::{
        coordination::v1::Lease,
        core::v1::{self as core, Node, Pod},
        storage::v1::{CSIDriver, CSINode, VolumeAttachment},
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use outrigger_common::{
    cluster::{
        Key, Kind, Object,
        api::{ApiError, Encoded},
    },
    controller::Spec,
    migration::{self, PLUGINS, Plugin, TranslationError},
    storage::{PersistentVolume, PersistentVolumeSpec, StorageClass},
    text::sanitize,
};

use crate::{
    removed,
    report::{Finding, Severity, Uses},
};

const MIGRATED_PLUGINS: &str = "storage.alpha.kubernetes.io/migrated-plugins";
pub const CSI_DRIVER: Kind = Kind::of::<CSIDriver>();
pub const CSI_NODE: Kind = Kind::of::<CSINode>();

/// A kind to list, and what the survey takes from each of its objects.
pub struct List {
    pub kind: Kind,
    take: fn(&mut Survey, &Encoded) -> Result<(), ApiError>,
}

/// VolumeAttachments are matched with PVs and Nodes, so they come after them.
pub const LISTS: [List; 8] = [
    List { kind: StorageClass::KIND, take: Survey::class },
    List { kind: PersistentVolume::KIND, take: Survey::volume },
    List { kind: Kind::of::<Pod>(), take: Survey::pod },
    List { kind: CSI_DRIVER, take: Survey::driver },
    List { kind: Kind::of::<Lease>(), take: Survey::lease },
    List { kind: Kind::of::<Node>(), take: Survey::node },
    List { kind: CSI_NODE, take: Survey::csi_node },
    List { kind: Kind::of::<VolumeAttachment>(), take: Survey::attachment },
];

#[derive(Default)]
pub struct Survey {
    /// By the plugin's in-tree name, whether or not it has a migration.
    pub uses: BTreeMap<&'static str, Uses>,
    pub drivers: BTreeSet<String>,
    pub leases: Vec<ElectionLease>,
    pub nodes: BTreeMap<String, NodeState>,
    pub findings: Vec<Finding>,
    pub unread: Vec<Kind>,
    plugin_of_volume: HashMap<String, &'static str>,
}

/// The Lease by which a sidecar of a plugin's driver elects its leader.
pub struct ElectionLease {
    pub plugin: &'static str,
    pub name: String,
    pub holder: String,
    pub expires: Option<Timestamp>,
}

#[derive(Default)]
pub struct NodeState {
    pub drivers: Vec<String>,
    pub migrated_plugins: Vec<String>,
    /// Each with its plugin.
    pub attachments: Vec<(&'static str, String)>,
}

impl Survey {
    pub fn take(&mut self, list: &List, object: &Encoded) {
        if let Err(error) = (list.take)(self, object) {
            let problem = format!("It cannot be read: {error}");
            let subject = format!("{} {}", list.kind.name, object.meta().unwrap_or_default().name);
            self.findings.push(Finding::new(
                Severity::Unknown,
                None,
                subject,
                problem,
                "Check by hand whether it uses an in-tree plugin.",
            ));
        }
    }

    pub fn missed(&mut self, kind: Kind, error: &dyn std::error::Error) {
        let remedy = format!("Run the check with a reachable cluster and permission to list {}.", kind.plural);
        self.findings.push(Finding::new(
            Severity::Unknown,
            None,
            kind.plural.into(),
            format!("They cannot be listed: {error}"),
            &remedy,
        ));
        self.unread.push(kind);
    }

    fn class(&mut self, object: &Encoded) -> Result<(), ApiError> {
        let class: StorageClass = object.decode()?;
        let subject = format!("StorageClass {}", class.metadata.name);
        if let Some(name) = removed::for_provisioner(&class.provisioner) {
            self.removed(name, subject).storage_classes += 1;
        } else if let Some(plugin) = migration::for_in_tree_name(&class.provisioner) {
            self.uses.entry(plugin.in_tree_name()).or_default().storage_classes += 1;
            let remedy = format!("Replace it with a class of the same name whose provisioner is {}.", plugin.driver());
            match dropped_parameters(plugin, &class) {
                Err(error) => self.untranslatable(plugin, subject, &error, &remedy),
                Ok(dropped) if dropped.is_empty() => {}
                Ok(dropped) => {
                    let problem = format!("Translation drops its parameters {}", dropped.join(", "));
                    self.findings.push(Finding::new(
                        Severity::Warning,
                        Some(plugin.in_tree_name()),
                        subject,
                        problem,
                        &remedy,
                    ));
                }
            }
        }
        Ok(())
    }

    fn volume(&mut self, object: &Encoded) -> Result<(), ApiError> {
        // The slim PV, which is what translates, has no fields for the removed plugins.
        let (volume, full): (PersistentVolume, core::PersistentVolume) = (object.decode()?, object.decode()?);
        let subject = format!("PersistentVolume {}", volume.metadata.name);
        if let Some(name) = full.spec.as_ref().and_then(removed::for_volume) {
            self.removed(name, subject).persistent_volumes += 1;
        } else if let Some(plugin) = migration::for_volume(&volume.spec) {
            self.uses.entry(plugin.in_tree_name()).or_default().persistent_volumes += 1;
            self.plugin_of_volume.insert(volume.metadata.name.clone(), plugin.in_tree_name());
            if let Err(error) = migration::resolve(volume) {
                self.untranslatable(
                    plugin,
                    subject,
                    &error,
                    "Set its reclaim policy to Retain, and create it again with that field mended.",
                );
            }
        }
        Ok(())
    }

    fn pod(&mut self, object: &Encoded) -> Result<(), ApiError> {
        let Pod { metadata, spec, status } = object.decode()?;
        if matches!(status.and_then(|status| status.phase).as_deref(), Some("Succeeded" | "Failed")) {
            return Ok(());
        }
        let pod = key_of(metadata);
        for source in spec.and_then(|spec| spec.volumes).unwrap_or_default() {
            // A pod and a PV spell the in-tree sources alike.
            let spec: PersistentVolumeSpec = serde_json::from_value(serde_json::to_value(&source)?)?;
            let subject = format!("Pod {pod}, volume {}", source.name);
            if let Some(name) = removed::for_inline_volume(&source) {
                self.removed(name, subject).inline_volumes += 1;
            } else if let Some(plugin) = migration::for_volume(&spec) {
                self.uses.entry(plugin.in_tree_name()).or_default().inline_volumes += 1;
                if let Err(error) = migration::inline_to_csi(&spec, &source.name, pod.namespace()) {
                    self.untranslatable(
                        plugin,
                        subject,
                        &error,
                        "Mend that field in the pod's template, or use a claim.",
                    );
                }
            }
        }
        Ok(())
    }

    fn driver(&mut self, object: &Encoded) -> Result<(), ApiError> {
        self.drivers.extend(object.decode::<CSIDriver>()?.metadata.name);
        Ok(())
    }

    fn lease(&mut self, object: &Encoded) -> Result<(), ApiError> {
        let Lease { metadata, spec } = object.decode()?;
        let (key, spec) = (key_of(metadata), spec.unwrap_or_default());
        let elects = |plugin: &&dyn Plugin| {
            let driver = plugin.driver();
            let names = [
                csi_provisioner::Options::lease_name(driver),
                csi_attacher::Options::lease_name(driver),
                csi_resizer::Options::lease_name(driver),
            ];
            names.iter().any(|name| key.name() == sanitize(name))
        };
        if let Some(plugin) = PLUGINS.into_iter().find(elects) {
            let duration = SignedDuration::from_secs(spec.lease_duration_seconds.unwrap_or_default().into());
            self.leases.push(ElectionLease {
                plugin: plugin.in_tree_name(),
                name: key.to_string(),
                holder: spec.holder_identity.unwrap_or_default(),
                expires: spec.renew_time.and_then(|renewed| renewed.0.checked_add(duration).ok()),
            });
        }
        Ok(())
    }

    /// What an in-tree plugin attached has no VolumeAttachment, and shows only in the Node's status.
    fn node(&mut self, object: &Encoded) -> Result<(), ApiError> {
        let Node { metadata, status, .. } = object.decode()?;
        let state = self.nodes.entry(metadata.name.unwrap_or_default()).or_default();
        for volume in status.and_then(|status| status.volumes_attached).unwrap_or_default() {
            let mut plugins = PLUGINS.into_iter().map(Plugin::in_tree_name);
            if let Some(plugin) = plugins.find(|plugin| volume.name.starts_with(plugin)) {
                state.attachments.push((plugin, volume.name));
            }
        }
        Ok(())
    }

    fn csi_node(&mut self, object: &Encoded) -> Result<(), ApiError> {
        let CSINode { metadata, spec, .. } = object.decode()?;
        let migrated = metadata.annotations.unwrap_or_default().remove(MIGRATED_PLUGINS).unwrap_or_default();
        let state = self.nodes.entry(metadata.name.unwrap_or_default()).or_default();
        state.drivers = spec.drivers.into_iter().map(|driver| driver.name).collect();
        state.migrated_plugins = migrated.split(',').map(|name| name.trim().into()).collect();
        Ok(())
    }

    fn attachment(&mut self, object: &Encoded) -> Result<(), ApiError> {
        let VolumeAttachment { metadata, spec, .. } = object.decode()?;
        let plugin = match spec.source.persistent_volume_name {
            Some(volume) => self.plugin_of_volume.get(&volume).copied(),
            None => migration::for_driver(&spec.attacher).map(Plugin::in_tree_name),
        };
        if let Some((plugin, node)) = plugin.zip(self.nodes.get_mut(&spec.node_name)) {
            node.attachments.push((plugin, metadata.name.unwrap_or_default()));
        }
        Ok(())
    }

    fn removed(&mut self, plugin: &'static str, subject: String) -> &mut Uses {
        let problem = format!("It uses {plugin}, which has no migration and which Kubernetes has removed");
        let remedy = "Move to a CSI driver for that storage, with new classes and PVs, before the upgrade.";
        self.findings.push(Finding::new(Severity::Blocker, Some(plugin), subject, problem, remedy));
        self.uses.entry(plugin).or_default()
    }

    fn untranslatable(&mut self, plugin: &dyn Plugin, subject: String, error: &dyn std::error::Error, remedy: &str) {
        self.findings.push(Finding::new(
            Severity::Blocker,
            Some(plugin.in_tree_name()),
            subject,
            format!("It will not translate: {error}"),
            remedy,
        ));
    }
}

fn key_of(metadata: ObjectMeta) -> Key {
    Key::new(&metadata.namespace.unwrap_or_default(), &metadata.name.unwrap_or_default())
}

/// The parameters without which the class translates to the same.
fn dropped_parameters(plugin: &dyn Plugin, class: &StorageClass) -> Result<Vec<String>, TranslationError> {
    let translate = |mut class| plugin.class_to_csi(&mut class).map(|()| class);
    let whole = translate(class.clone())?;
    let is_dropped = |key: &&String| {
        let mut without = class.clone();
        without.parameters.remove(*key);
        translate(without).as_ref() == Ok(&whole)
    };
    Ok(class.parameters.keys().filter(is_dropped).cloned().collect())
}
