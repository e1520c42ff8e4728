//! Folds the cluster's objects, one at a time, into what the assessment needs.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use jiff::{SignedDuration, Timestamp};
use outrigger_common::{
    cluster::{Kind, Meta, Object, election::LEASE},
    migration::{self, PLUGINS, Plugin},
    storage::{Attachment, CsiNode, Node, StorageClass, Volume, VolumeSpec},
    text::sanitize,
};
use serde::Deserialize;
use serde_json::{Result, Value};

use crate::report::{Finding, Severity, Uses};

const MIGRATED_PLUGINS: &str = "storage.alpha.kubernetes.io/migrated-plugins";
const POD: Kind = Kind::namespaced("v1", "Pod", "pods");
pub const CSI_DRIVER: Kind = Kind::cluster_wide("storage.k8s.io/v1", "CSIDriver", "csidrivers");

/// The plugins that Kubernetes has removed with no migration, each with its source field.
const REMOVED: [(&str, &str); 8] = [
    ("kubernetes.io/cephfs", "cephfs"),
    ("kubernetes.io/flocker", "flocker"),
    ("kubernetes.io/glusterfs", "glusterfs"),
    ("kubernetes.io/photon-pd", "photonPersistentDisk"),
    ("kubernetes.io/quobyte", "quobyte"),
    ("kubernetes.io/rbd", "rbd"),
    ("kubernetes.io/scaleio", "scaleIO"),
    ("kubernetes.io/storageos", "storageos"),
];

pub struct List {
    pub kind: Kind,
    take: fn(&mut Survey, &Value) -> Result<()>,
}

/// Attachments are matched with PVs, so they come after them.
pub const LISTS: [List; 8] = [
    List { kind: StorageClass::KIND, take: Survey::class },
    List { kind: Volume::KIND, take: Survey::volume },
    List { kind: POD, take: Survey::pod },
    List { kind: CSI_DRIVER, take: Survey::driver },
    List { kind: LEASE, take: Survey::lease },
    List { kind: Node::KIND, take: Survey::node },
    List { kind: CsiNode::KIND, take: Survey::csi_node },
    List { kind: Attachment::KIND, take: Survey::attachment },
];

#[derive(Default)]
pub struct Survey {
    /// By the plugin's in-tree name, whether or not it has a migration.
    pub uses: BTreeMap<&'static str, Uses>,
    pub drivers: BTreeSet<String>,
    pub leases: Vec<Lease>,
    pub nodes: BTreeMap<String, NodeState>,
    pub findings: Vec<Finding>,
    pub unread: Vec<Kind>,
    plugin_of_volume: HashMap<String, &'static str>,
}

pub struct Lease {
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
    pub fn take(&mut self, list: &List, json: &[u8]) {
        let object: Value = serde_json::from_slice(json).unwrap_or_default();
        if let Err(error) = (list.take)(self, &object) {
            let problem = format!("It cannot be read: {error}");
            let subject = format!("{} {}", list.kind.name, object["metadata"]["name"].as_str().unwrap_or_default());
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

    fn class(&mut self, object: &Value) -> Result<()> {
        let class = StorageClass::deserialize(object)?;
        let subject = format!("StorageClass {}", class.metadata.name);
        if let Some((name, _)) = REMOVED.into_iter().find(|(name, _)| *name == class.provisioner) {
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

    fn volume(&mut self, object: &Value) -> Result<()> {
        let volume = Volume::deserialize(object)?;
        let subject = format!("PersistentVolume {}", volume.metadata.name);
        if let Some(name) = removed_plugin(&object["spec"]) {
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

    fn pod(&mut self, object: &Value) -> Result<()> {
        let meta = Meta::deserialize(&object["metadata"])?;
        let has_ended = matches!(object["status"]["phase"].as_str(), Some("Succeeded" | "Failed"));
        for source in object["spec"]["volumes"].as_array().into_iter().flatten().filter(|_| !has_ended) {
            let (name, spec) = (source["name"].as_str().unwrap_or_default(), VolumeSpec::deserialize(source)?);
            let subject = format!("Pod {}, volume {name}", meta.key());
            if let Some(name) = removed_plugin(source) {
                self.removed(name, subject).inline_volumes += 1;
            } else if let Some(plugin) = migration::for_volume(&spec) {
                self.uses.entry(plugin.in_tree_name()).or_default().inline_volumes += 1;
                if let Err(error) = migration::inline_to_csi(&spec, name, &meta.namespace) {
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

    fn driver(&mut self, object: &Value) -> Result<()> {
        self.drivers.insert(Meta::deserialize(&object["metadata"])?.name);
        Ok(())
    }

    fn lease(&mut self, object: &Value) -> Result<()> {
        let (meta, spec) = (Meta::deserialize(&object["metadata"])?, &object["spec"]);
        let elects = |plugin: &&dyn Plugin| {
            ["", "external-attacher-leader-", "external-resizer-"]
                .iter()
                .any(|prefix| meta.name == sanitize(&format!("{prefix}{}", plugin.driver())))
        };
        if let Some(plugin) = PLUGINS.into_iter().find(elects) {
            let lasts = SignedDuration::from_secs(spec["leaseDurationSeconds"].as_i64().unwrap_or_default());
            self.leases.push(Lease {
                plugin: plugin.in_tree_name(),
                name: meta.key().to_string(),
                holder: spec["holderIdentity"].as_str().unwrap_or_default().into(),
                expires: Option::<Timestamp>::deserialize(&spec["renewTime"])?
                    .and_then(|renewed| renewed.checked_add(lasts).ok()),
            });
        }
        Ok(())
    }

    /// What an in-tree plugin attached has no VolumeAttachment, and shows only in the Node's status.
    fn node(&mut self, object: &Value) -> Result<()> {
        let state = self.nodes.entry(Meta::deserialize(&object["metadata"])?.name).or_default();
        for name in
            object["status"]["volumesAttached"].as_array().into_iter().flatten().filter_map(|it| it["name"].as_str())
        {
            let plugin = PLUGINS.into_iter().map(Plugin::in_tree_name).find(|plugin| name.starts_with(plugin));
            state.attachments.extend(plugin.map(|plugin| (plugin, name.into())));
        }
        Ok(())
    }

    fn csi_node(&mut self, object: &Value) -> Result<()> {
        let CsiNode { metadata, spec } = CsiNode::deserialize(object)?;
        let migrated_plugins = metadata
            .annotation(MIGRATED_PLUGINS)
            .unwrap_or_default()
            .split(',')
            .map(|name| name.trim().into())
            .collect();
        let state = self.nodes.entry(metadata.name).or_default();
        (state.drivers, state.migrated_plugins) =
            (spec.drivers.into_iter().map(|driver| driver.name).collect(), migrated_plugins);
        Ok(())
    }

    fn attachment(&mut self, object: &Value) -> Result<()> {
        let Attachment { metadata, spec, .. } = Attachment::deserialize(object)?;
        let plugin = match spec.source.persistent_volume_name {
            Some(volume) => self.plugin_of_volume.get(&volume).copied(),
            None => migration::for_driver(&spec.attacher).map(Plugin::in_tree_name),
        };
        if let Some((plugin, node)) = plugin.zip(self.nodes.get_mut(&spec.node_name)) {
            node.attachments.push((plugin, metadata.name));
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

fn removed_plugin(source: &Value) -> Option<&'static str> {
    REMOVED.into_iter().find(|(_, field)| source[field].is_object()).map(|(name, _)| name)
}

/// The parameters without which the class translates to the same.
fn dropped_parameters(
    plugin: &dyn Plugin,
    class: &StorageClass,
) -> std::result::Result<Vec<String>, migration::TranslationError> {
    let translate = |mut class| plugin.class_to_csi(&mut class).map(|()| class);
    let whole = translate(class.clone())?;
    let is_dropped = |key: &&String| {
        let mut without = class.clone();
        without.parameters.remove(*key);
        translate(without).as_ref() == Ok(&whole)
    };
    Ok(class.parameters.keys().filter(is_dropped).cloned().collect())
}
