//! What the attacher caches of VolumeAttachments and PersistentVolumes.

use std::sync::Arc;

use outrigger_common::{
    cluster::{Interner, Key, fingerprint},
    driver::Origin,
    migration::{self, Resolved, SourceError},
    storage::{CsiVolume, PersistentVolume, VolumeSettings, annotation::MIGRATED_TO},
    text::sanitize,
};

use crate::{
    node_ids::{self, NodeIds},
    noted_volumes::{self, NotedVolume},
    object::Attachment,
};

/// The attacher's finalizer is this and the driver's name.
pub const FINALIZER_PREFIX: &str = "external-attacher/";

/// A VolumeAttachment of any attacher. One of another attacher also keeps our finalizer on the PV that it names.
#[derive(Clone, Debug, PartialEq)]
pub struct AnyAttachment {
    pub volume: Option<Key>,
    pub ours: Option<Arc<AttachmentRecord>>,
}

/// A VolumeAttachment that names our driver as its attacher.
#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::struct_excessive_bools, reason = "each is a fact of its own about the object")]
pub struct AttachmentRecord {
    pub uid: Box<str>,
    pub node: Arc<Key>,
    pub source: Source,
    pub notes: Arc<Notes>,
    pub finalizers: Arc<Vec<String>>,
    /// A fingerprint of the labels and of others' annotations. A person changes one to ask for a retry.
    pub user_metadata: u64,
    pub deleting: bool,
    /// It has our finalizer.
    pub protected: bool,
    pub attached: bool,
    /// It is attached and has an `attachError`, as a repeated publish that failed leaves it.
    pub is_attached_with_error: bool,
}

/// What our annotations on a VolumeAttachment say.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Notes {
    pub node_ids: NodeIds,
    pub volumes: Vec<NotedVolume>,
}

/// A VolumeAttachment's `spec.source`.
#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Volume(Key),
    Inline(Box<Result<CsiVolume, SourceError>>),
    /// It has both fields, or neither.
    Ambiguous,
}

#[derive(Clone, Debug, PartialEq)]
pub struct VolumeRecord {
    pub uid: Box<str>,
    pub csi: Result<CsiVolume, Box<SourceError>>,
    pub finalizers: Arc<Vec<String>>,
    pub deleting: bool,
    /// It has our finalizer.
    pub protected: bool,
    /// It is an in-tree PV that is not marked as migrated to this driver.
    pub rolled_back: bool,
}

impl AnyAttachment {
    /// A VolumeAttachment is indexed by its PV, and while it has work to do also by its node.
    pub fn index_keys(&self) -> Vec<Key> {
        let unfinished = self.ours.iter().filter(|ours| ours.deleting || !ours.attached);
        self.volume.iter().cloned().chain(unfinished.map(|ours| node_index_key(&ours.node))).collect()
    }
}

/// A PV's name has no slash, so nodes and PVs can share one index.
pub fn node_index_key(node: &Key) -> Key {
    Key::new("node", node.as_str())
}

/// Makes records of objects.
pub struct Reducer {
    driver: Arc<str>,
    pub finalizer: String,
    settings: Interner<VolumeSettings>,
    finalizers: Interner<Vec<String>>,
    nodes: Interner<Key>,
    notes: Interner<Notes>,
}

impl Reducer {
    pub fn new(driver: Arc<str>) -> Self {
        Self {
            finalizer: format!("{FINALIZER_PREFIX}{}", sanitize(&driver)),
            driver,
            settings: Interner::default(),
            finalizers: Interner::default(),
            nodes: Interner::default(),
            notes: Interner::default(),
        }
    }

    pub fn attachment(&self, attachment: Attachment) -> Option<AnyAttachment> {
        let Attachment { metadata: mut meta, spec, status } = attachment;
        let volume = spec.source.persistent_volume_name.as_deref().map(Key::from);
        if spec.attacher != *self.driver {
            return volume.is_some().then_some(AnyAttachment { volume, ours: None });
        }
        let source = match (volume.clone(), spec.source.inline_volume_spec) {
            (Some(name), None) => Source::Volume(name),
            (None, Some(spec)) if spec.csi.is_none() => Source::Inline(Err(SourceError::NotCsi).into()),
            (None, Some(spec)) => {
                let resolved = migration::resolve(PersistentVolume { spec: *spec, ..PersistentVolume::default() });
                let inline = |resolved| self.csi_volume(Resolved { origin: Origin::MigratedIndirectly, ..resolved });
                Source::Inline(resolved.map(inline).into())
            }
            _ => Source::Ambiguous,
        };
        let notes = Notes {
            node_ids: node_ids::take(&mut meta.annotations),
            volumes: noted_volumes::take(&mut meta.annotations),
        };
        let ours = AttachmentRecord {
            node: self.nodes.share(spec.node_name.as_str().into()),
            source,
            notes: self.notes.share(notes),
            user_metadata: fingerprint((&meta.labels, &meta.annotations)),
            deleting: meta.is_deleting(),
            protected: meta.has_finalizer(&self.finalizer),
            attached: status.attached,
            is_attached_with_error: status.attached && status.attach_error.is_some(),
            uid: meta.uid.into(),
            finalizers: self.finalizers.share(meta.finalizers),
        };
        Some(AnyAttachment { volume, ours: Some(ours.into()) })
    }

    pub fn volume(&self, volume: PersistentVolume) -> Arc<VolumeRecord> {
        let meta = &volume.metadata;
        Arc::new(VolumeRecord {
            uid: meta.uid.as_str().into(),
            finalizers: self.finalizers.share(meta.finalizers.clone()),
            deleting: meta.is_deleting(),
            protected: meta.has_finalizer(&self.finalizer),
            rolled_back: migration::for_volume(&volume.spec).is_some()
                && meta.annotation(MIGRATED_TO) != Some(&self.driver),
            csi: migration::resolve(volume).map(|resolved| self.csi_volume(resolved)).map_err(Box::new),
        })
    }

    fn csi_volume(&self, Resolved { csi, usage, origin }: Resolved) -> CsiVolume {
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
const _: () = assert!(size_of::<AttachmentRecord>() <= 80 && size_of::<VolumeRecord>() <= 56);
