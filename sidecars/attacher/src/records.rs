//! What the attacher keeps of attachments and volumes.

use std::sync::Arc;

use outrigger_common::{
    cluster::{Interner, Key, fingerprint},
    driver::Origin,
    migration::{self, Resolved, SourceError},
    storage::{self, CsiVolume, VolumeSettings, annotation::MIGRATED_TO},
    text::sanitize,
};

pub const NODE_ID_ANNOTATION: &str = "csi.alpha.kubernetes.io/node-id";

/// Any attacher's attachment, because each holds its PV.
#[derive(Clone, Debug, PartialEq)]
pub struct AnyAttachment {
    pub volume: Option<Key>,
    pub ours: Option<Arc<AttachmentRecord>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AttachmentRecord {
    pub uid: Box<str>,
    pub node: Key,
    pub source: Source,
    /// The node ID of the last attach, for when the node has gone.
    pub noted_node_id: Option<Box<str>>,
    pub finalizers: Arc<Vec<String>>,
    /// Changes when someone else labels or annotates it, which is how a person asks for another try.
    pub touch: u64,
    pub deleting: bool,
    pub protected: bool,
    pub attached: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Volume(Key),
    Inline(Box<Result<CsiVolume, SourceError>>),
    /// Both kinds, or neither.
    Ambiguous,
}

#[derive(Clone, Debug, PartialEq)]
pub struct VolumeRecord {
    pub uid: Box<str>,
    pub target: Result<CsiVolume, Box<SourceError>>,
    pub finalizers: Arc<Vec<String>>,
    pub deleting: bool,
    pub protected: bool,
    /// In-tree, and not marked as migrated to this driver.
    pub rolled_back: bool,
}

impl AnyAttachment {
    pub fn terms(&self) -> Vec<Key> {
        let waits_on = self.ours.iter().filter(|ours| ours.deleting || !ours.attached);
        self.volume.iter().cloned().chain(waits_on.map(|ours| node_term(&ours.node))).collect()
    }
}

/// A PV's name has no slash, so both kinds of term fit in one index.
pub fn node_term(node: &Key) -> Key {
    Key::new("node", node.as_str())
}

pub struct Reducer {
    driver: Arc<str>,
    pub finalizer: String,
    settings: Interner<VolumeSettings>,
    finalizers: Interner<Vec<String>>,
}

impl Reducer {
    pub fn new(driver: Arc<str>) -> Self {
        let finalizer = format!("external-attacher/{}", sanitize(&driver));
        Self { driver, finalizer, settings: Interner::default(), finalizers: Interner::default() }
    }

    pub fn attachment(&self, attachment: storage::VolumeAttachment) -> Option<AnyAttachment> {
        let storage::VolumeAttachment { metadata: mut meta, spec, status } = attachment;
        let volume = spec.source.persistent_volume_name.as_deref().map(Key::from);
        if spec.attacher != *self.driver {
            return volume.is_some().then_some(AnyAttachment { volume, ours: None });
        }
        let source = match (volume.clone(), spec.source.inline_volume_spec) {
            (Some(name), None) => Source::Volume(name),
            (None, Some(spec)) if spec.csi.is_none() => Source::Inline(Err(SourceError::NotCsi).into()),
            (None, Some(spec)) => {
                let resolved = migration::resolve(storage::PersistentVolume {
                    spec: *spec,
                    ..storage::PersistentVolume::default()
                });
                let inline = |resolved| self.target(Resolved { origin: Origin::MigratedIndirectly, ..resolved });
                Source::Inline(resolved.map(inline).into())
            }
            _ => Source::Ambiguous,
        };
        let ours = AttachmentRecord {
            node: spec.node_name.as_str().into(),
            source,
            noted_node_id: meta.annotations.remove(NODE_ID_ANNOTATION).map(Box::from),
            touch: fingerprint((&meta.labels, &meta.annotations)),
            deleting: meta.is_deleting(),
            protected: meta.has_finalizer(&self.finalizer),
            attached: status.attached,
            uid: meta.uid.into(),
            finalizers: self.finalizers.share(meta.finalizers),
        };
        Some(AnyAttachment { volume, ours: Some(ours.into()) })
    }

    pub fn volume(&self, volume: storage::PersistentVolume) -> Arc<VolumeRecord> {
        let meta = &volume.metadata;
        Arc::new(VolumeRecord {
            uid: meta.uid.as_str().into(),
            finalizers: self.finalizers.share(meta.finalizers.clone()),
            deleting: meta.is_deleting(),
            protected: meta.has_finalizer(&self.finalizer),
            rolled_back: migration::for_volume(&volume.spec).is_some()
                && meta.annotation(MIGRATED_TO) != Some(&self.driver),
            target: migration::resolve(volume).map(|resolved| self.target(resolved)).map_err(Box::new),
        })
    }

    fn target(&self, Resolved { csi, usage, origin }: Resolved) -> CsiVolume {
        let settings = VolumeSettings {
            driver: csi.driver,
            origin,
            usage,
            read_only: csi.read_only,
            attributes: csi.volume_attributes,
            publish_secret: csi.controller_publish_secret_ref,
            ..VolumeSettings::default()
        };
        CsiVolume::new(&csi.volume_handle, settings, &self.settings)
    }
}

// One of each is kept for every volume of the driver.
const _: () = assert!(size_of::<AttachmentRecord>() <= 96 && size_of::<VolumeRecord>() <= 56);
