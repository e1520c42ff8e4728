//! The attacher's watches and queues, and what wakes what.

mod act;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use outrigger_common::{
    cluster::{
        Key,
        queue::{Direction, Lane, Queue, Trigger},
        store::{Change, Store},
    },
    controller::{Driver, Term},
    driver::{Capabilities, ControllerRpc},
    storage::{self, CsiNode},
};
use parking_lot::Mutex;

use crate::{
    ERROR_CODES, Options,
    plan::{self, Settings},
    reconcile,
    records::{AnyAttachment, AttachmentRecord, Reducer, VolumeRecord, node_term},
};

pub struct Attacher {
    pub term: Term,
    pub driver: Driver,
    pub attachments: Arc<Store<AnyAttachment>>,
    pub volumes: Arc<Store<Arc<VolumeRecord>>>,
    pub node_ids: Arc<Store<Key>>,
    settings: Settings,
    records_error_codes: bool,
    reducer: Arc<Reducer>,
    attachment_queue: Arc<Queue>,
    volume_queue: Arc<Queue>,
    forced: Mutex<HashSet<Key>>,
    /// See [`plan::undo`].
    vanished: Mutex<HashMap<Key, Arc<AttachmentRecord>>>,
}

pub async fn start(term: &Term, driver: &Driver, options: &Options, capabilities: &Capabilities) {
    let this = Arc::new(Attacher::new(term, driver, options, capabilities));
    term.watch(&this.attachments, &this, Attacher::attachment_changed);
    if this.settings.publishes {
        term.watch(&this.volumes, &this, Attacher::volume_changed);
        term.watch(&this.node_ids, &this, Attacher::node_changed);
        this.volumes.ready().await;
        this.node_ids.ready_or_refused().await;
    }
    this.attachments.ready().await;

    term.work(&this.attachment_queue, &this, Attacher::settle_attachment);
    term.work(&this.volume_queue, &this, Attacher::release_volume);
    let queue = this.attachment_queue.clone();
    term.every(options.resync, move || queue.retry_parked_now());
    let lists = [ControllerRpc::ListVolumes, ControllerRpc::ListVolumesPublishedNodes];
    if this.settings.publishes && lists.into_iter().all(|rpc| capabilities.can(rpc)) {
        term.spawn(reconcile::run(this, options.reconcile_interval, options.max_entries));
    }
}

impl Attacher {
    fn new(term: &Term, driver: &Driver, options: &Options, capabilities: &Capabilities) -> Self {
        let reducer = Arc::new(Reducer::new(driver.name.clone()));
        let attachments = Store::new({
            let reducer = reducer.clone();
            move |attachment| reducer.attachment(attachment)
        });
        let volumes = Store::new({
            let (reducer, driver) = (reducer.clone(), driver.clone());
            move |volume: storage::PersistentVolume| {
                (driver.serves(&volume.spec) || volume.metadata.has_finalizer(&reducer.finalizer))
                    .then(|| reducer.volume(volume))
            }
        });
        let name = driver.name.clone();
        let node_ids = Store::new(move |node: CsiNode| Some(node.into_driver(&name)?.node_id.as_str().into()));
        let queue = |name, operation| Queue::new(name, operation, options.workers, options.common.backoff);
        Self {
            term: term.clone(),
            driver: driver.clone(),
            attachments: attachments.indexed(AnyAttachment::terms).into(),
            volumes: volumes.into(),
            node_ids: node_ids.into(),
            settings: Settings {
                publishes: capabilities.can(ControllerRpc::PublishUnpublishVolume),
                honours_read_only: capabilities.can(ControllerRpc::PublishReadonly),
                single_node_multi_writer: capabilities.can(ControllerRpc::SingleNodeMultiWriter),
                default_fs_type: options.default_fs_type.clone(),
            },
            records_error_codes: options.common.gates.is_on(ERROR_CODES),
            reducer,
            attachment_queue: queue("csi-attacher-va", "attachment"),
            volume_queue: queue("csi-attacher-pv", "release-volume"),
            forced: Mutex::default(),
            vanished: Mutex::default(),
        }
    }

    pub fn attachment(&self, key: &Key) -> Option<Arc<AttachmentRecord>> {
        self.attachments.get(key.as_str())?.ours
    }

    /// Has the driver called for `attachment` once, whatever its status says.
    pub fn force(&self, key: &Key, attachment: &AttachmentRecord) {
        // One that is due gets its call anyway, and may be getting it now.
        if !plan::is_due(attachment, &self.settings) {
            self.forced.lock().insert(key.clone());
        }
        self.enqueue(key, attachment, Trigger::ResetBackoff);
    }

    fn enqueue(&self, key: &Key, attachment: &AttachmentRecord, trigger: Trigger) {
        let direction = if attachment.deleting { Direction::Detach } else { Direction::Attach };
        let lane = self.settings.publishes.then(|| Lane { direction, node: attachment.node.clone() });
        self.attachment_queue.trigger(key, trigger, lane);
    }

    fn attachment_changed(&self, Change { key, old, new }: &Change<AnyAttachment>) {
        let [before, after] = [old, new].map(|record| record.as_ref()?.ours.as_deref());
        match (before, after) {
            (_, Some(after)) if plan::is_due(after, &self.settings) => {
                let same_request =
                    before.is_some_and(|b| (&b.uid, b.deleting, b.touch) == (&after.uid, after.deleting, after.touch));
                self.enqueue(key, after, if same_request { Trigger::Enqueue } else { Trigger::ResetBackoff });
            }
            (Some(before), None) => {
                self.vanished.lock().extend(plan::undo(before).map(|undo| (key.clone(), undo.into())));
                // This also ends a pause, which the next attachment of this name must not inherit.
                self.enqueue(key, before, Trigger::ResetBackoff);
            }
            _ => {}
        }
        if let Some(volume) = old.as_ref().and_then(|old| old.volume.as_ref())
            && self.volumes.get(volume.as_str()).is_some_and(|volume| plan::outlives_finalizer(&volume))
        {
            self.volume_queue.enqueue(volume);
        }
    }

    fn volume_changed(&self, Change { key, old, new }: &Change<Arc<VolumeRecord>>) {
        let Some(new) = new else { return };
        if plan::outlives_finalizer(new) {
            self.volume_queue.enqueue(key);
        }
        // A PV that first shows with our finalizer is the reply to our own write.
        if old.as_ref().map_or(!new.protected, |old| old.target != new.target) {
            self.wake_waiting(key);
        }
    }

    fn node_changed(&self, change: &Change<Key>) {
        self.wake_waiting(&node_term(&change.key));
    }

    fn wake_waiting(&self, term: &Key) {
        for key in self.attachments.lookup(term) {
            if let Some(attachment) =
                self.attachment(&key).filter(|attachment| plan::is_due(attachment, &self.settings))
            {
                self.enqueue(&key, &attachment, Trigger::ResetBackoff);
            }
        }
    }
}
