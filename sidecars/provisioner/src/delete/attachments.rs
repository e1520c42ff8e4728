//! What is kept of VolumeAttachments, whatever their attacher.

use std::sync::Arc;

use outrigger_common::{
    cluster::{Interner, Key},
    migration::VolumeIdentity,
    storage::{PersistentVolume, VolumeAttachment},
};

use crate::{records::index, scope::Scope};

#[derive(Clone, Debug, PartialEq)]
pub struct Attachment {
    /// The name of its PV or, for a pod's inline volume, the [`index::volume`].
    pub volume: Key,
    pub node: Arc<Key>,
    pub is_deleting: bool,
}

impl Attachment {
    pub fn of(
        VolumeAttachment { metadata, spec, .. }: VolumeAttachment,
        scope: &Scope,
        nodes: &Interner<Key>,
    ) -> Option<Self> {
        let volume = match (spec.source.persistent_volume_name, spec.source.inline_volume_spec) {
            (Some(name), _) => name.as_str().into(),
            (None, Some(inline)) if scope.is_our_name(&spec.attacher) => {
                let volume = PersistentVolume { spec: *inline, ..PersistentVolume::default() };
                index::volume(VolumeIdentity::of(scope.plugin, volume)?)
            }
            (None, _) => return None,
        };
        Some(Self { volume, node: nodes.share(spec.node_name.as_str().into()), is_deleting: metadata.is_deleting() })
    }

    pub fn index_keys(&self) -> Vec<Key> {
        vec![self.volume.clone()]
    }
}
