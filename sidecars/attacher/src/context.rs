//! The stores and queues that the attacher's parts share during one term.

use std::sync::Arc;

use outrigger_common::{
    cluster::{
        Key,
        api::{Api, ApiError, Patch, Subresource},
        queue::{Direction, Lane, PerKey, Queue, Trigger},
        store::Store,
    },
    controller::{Driver, Term},
    driver::{Capabilities, ControllerRpc},
    storage::{CsiNode, CsiVolume, PersistentVolume},
};
use serde_json::json;
use tokio::sync::SetOnce;

use crate::{
    logged::Logged,
    memory::Memory,
    noted_volumes,
    options::{ERROR_CODES, Options},
    plan::{self, InUse, Observed, Settings},
    records::{AnyAttachment, AttachmentRecord, Reducer, Source, VolumeRecord},
    report::Reporter,
};

/// A PV's worker calls no driver and mostly waits for a sync of the VolumeAttachments, which all who wait share.
const PV_WORKERS: usize = 100;

pub struct Context {
    pub term: Term,
    pub driver: Driver,
    pub settings: Settings,
    pub records_error_codes: bool,
    pub reporter: Reporter,
    /// By the PV's name.
    pub volume_warnings: Logged,
    pub reducer: Arc<Reducer>,
    pub attachments: Arc<Store<AnyAttachment>>,
    pub volumes: Arc<Store<Arc<VolumeRecord>>>,
    /// The driver's ID for each node, from its CSINode.
    pub node_ids: Arc<Store<Key>>,
    /// Set once the first lists of VolumeAttachments and PVs have ended.
    pub first_lists_done: SetOnce<()>,
    pub attachment_queue: Arc<Queue>,
    pub volume_queue: Arc<Queue>,
    /// By the VolumeAttachment's name.
    pub memory: PerKey<Memory>,
}

impl Context {
    pub fn new(term: &Term, driver: &Driver, options: &Options, capabilities: &Capabilities) -> Self {
        let reducer = Arc::new(Reducer::new(driver.name.clone()));
        let attachments = Store::new({
            let reducer = reducer.clone();
            move |attachment| reducer.attachment(attachment)
        });
        let publishes = capabilities.can(ControllerRpc::PublishUnpublishVolume);
        let volumes = Store::new({
            let (reducer, driver) = (reducer.clone(), driver.clone());
            move |volume: PersistentVolume| {
                let is_ours =
                    (publishes && driver.serves(&volume.spec)) || volume.metadata.has_finalizer(&reducer.finalizer);
                is_ours.then(|| reducer.volume(volume))
            }
        });
        let name = driver.name.clone();
        let node_ids = Store::new(move |node: CsiNode| Some(node.into_driver(&name)?.node_id.as_str().into()));
        let queue = |name, operation, workers| Queue::new(name, operation, workers, options.common.backoff);
        Self {
            term: term.clone(),
            driver: driver.clone(),
            settings: Settings {
                publishes,
                honours_read_only: capabilities.can(ControllerRpc::PublishReadonly),
                single_node_multi_writer: capabilities.can(ControllerRpc::SingleNodeMultiWriter),
                default_fs_type: options.default_fs_type.clone(),
            },
            records_error_codes: options.common.gates.is_on(ERROR_CODES),
            reporter: Reporter::new(term),
            volume_warnings: Logged::default(),
            reducer,
            attachments: attachments.indexed(AnyAttachment::index_keys).into(),
            volumes: volumes.into(),
            node_ids: node_ids.into(),
            first_lists_done: SetOnce::new(),
            attachment_queue: queue("csi-attacher-va", "attachment", options.workers),
            volume_queue: queue("csi-attacher-pv", "release-volume", options.workers.max(PV_WORKERS)),
            memory: PerKey::default(),
        }
    }

    pub fn api(&self) -> &Api {
        &self.term.api
    }

    /// The cached VolumeAttachment, if it is our driver's.
    pub fn attachment(&self, key: &Key) -> Option<Arc<AttachmentRecord>> {
        self.attachments.get(key.as_str())?.ours
    }

    /// The cached PV that `attachment` names.
    pub fn volume_of(&self, attachment: &AttachmentRecord) -> Option<Arc<VolumeRecord>> {
        match &attachment.source {
            Source::Volume(name) => self.volumes.get(name.as_str()),
            Source::Inline(_) | Source::Ambiguous => None,
        }
    }

    /// What the other cached VolumeAttachments need on the node IDs that the `observed` one may have to leave alone.
    ///
    /// Our own patch notes an ID before each publish, and its reply is cached, so this shows a publish that is under way.
    pub fn used_by_others(&self, observed: Observed) -> Vec<InUse> {
        let node_ids = observed.shareable_node_ids();
        if node_ids.is_empty() {
            return Vec::new();
        }
        let others = self.attachments.collect(|key, other| {
            let other = other.ours.as_ref().filter(|other| other.uid != observed.attachment.uid)?;
            let shares_id = other.notes.node_ids.as_ref().ok()?.iter().any(|id| node_ids.contains(&id.as_str()));
            shares_id.then(|| (key.clone(), other.clone()))
        });
        let mut in_use = Vec::new();
        for (key, other) in others {
            let (volume, memory) = (self.volume_of(&other), self.memory.get(&key));
            in_use.extend(Observed { remembered: &memory.volumes, ..Observed::of(&other, volume.as_deref()) }.in_use());
        }
        in_use
    }

    pub fn enqueue(&self, key: &Key, attachment: &AttachmentRecord, trigger: Trigger) {
        let direction = if attachment.deleting { Direction::Detach } else { Direction::Attach };
        let lane = self.settings.publishes.then(|| Lane { direction, node: (*attachment.node).clone() });
        self.attachment_queue.trigger(key, trigger, lane);
    }

    /// Notes that `attachment` has left the cache. If it has done so in spite of our finalizer, the log names what may be
    /// published, because an undo is lost in a restart and an attach that was reported gets none.
    pub fn attachment_vanished(&self, key: &Key, attachment: &AttachmentRecord, volume: Option<&CsiVolume>) {
        let is_undone = self.memory.update(key, |memory| {
            memory.attachment_vanished(attachment, volume);
            memory.vanished.is_some()
        });
        if attachment.protected
            && !attachment.deleting
            && self.attachments.check_decodes(key.as_str()).is_ok()
            && self.reporter.logged.is_new(key, &attachment.uid)
        {
            let volume = volume.map(|volume| &*volume.handle);
            let outcome = if is_undone { "will be unpublished" } else { "stays published" };
            tracing::warn!(object = %key, node = %attachment.node, volume, "A VolumeAttachment has gone without a detach; its volume {outcome}");
        }
    }

    /// Stores the remembered volumes on the VolumeAttachment, so that a later leader can unpublish them too.
    pub async fn note_volumes(&self, key: &Key) -> Result<(), ApiError> {
        let Some(attachment) = self.attachment(key) else { return Ok(()) };
        let Some(volumes) = self.memory.get(key).volumes_to_note(&attachment) else { return Ok(()) };
        let patch = json!({"metadata": {"uid": attachment.uid, "annotations": noted_volumes::patch(&volumes)}});
        self.attachments.patch(self.api(), key, Subresource::None, &Patch::Strategic(patch)).await.map(drop)
    }

    /// Has the driver called for `attachment` once, whatever its status says.
    pub fn force(&self, key: &Key, attachment: &AttachmentRecord) {
        // A VolumeAttachment that is due gets its call anyway, and may be getting it now.
        if !plan::is_due(attachment, &self.settings) {
            self.memory.update(key, |memory| memory.forced = true);
        }
        self.enqueue(key, attachment, Trigger::ResetBackoff);
    }
}
