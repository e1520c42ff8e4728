//! Starts the informers and the workers, and enqueues what each change concerns.

use std::sync::Arc;

use outrigger_common::{
    cluster::{
        Key,
        queue::Trigger,
        store::{Change, Status},
    },
    controller::{Driver, Term},
    driver::{Capabilities, ControllerRpc},
};

use crate::{
    attachment,
    context::Context,
    list_volumes,
    memory::Memory,
    options::Options,
    plan,
    records::{AnyAttachment, VolumeRecord, node_index_key},
    volume_finalizer,
};

pub async fn start(term: &Term, driver: &Driver, options: &Options, capabilities: &Capabilities) {
    let context = Arc::new(Context::new(term, driver, options, capabilities));
    term.watch(&context.attachments, &context, attachment_changed);
    // A driver that does not publish may once have done so, and its PVs then still have our finalizer.
    term.watch(&context.volumes, &context, volume_changed);
    if context.settings.publishes {
        term.watch(&context.node_ids, &context, node_changed);
        context.node_ids.ready_or_refused().await;
    }
    // An attach reads its own VolumeAttachment and PV afresh, so most need not wait for the lists of the others.
    term.work(&context.attachment_queue, &context, attachment::reconcile);
    context.attachments.ready().await;
    if context.settings.publishes {
        context.volumes.ready().await;
    }

    term.work(&context.volume_queue, &context, volume_finalizer::reconcile);
    term.retry_on_recovery(&context.attachments, &context.attachment_queue);
    term.retry_on_recovery(&context.attachments, &context.volume_queue);
    let _ = context.first_lists_done.set(());
    let queue = context.attachment_queue.clone();
    term.every(options.resync, move || queue.retry_parked_now());
    let lists_published_nodes =
        capabilities.can(ControllerRpc::ListVolumes) && capabilities.can(ControllerRpc::ListVolumesPublishedNodes);
    if context.settings.publishes && lists_published_nodes {
        term.spawn(list_volumes::run(context, options.list_volumes_interval, options.max_entries));
    }
}

fn attachment_changed(context: &Context, Change { key, old, new }: &Change<AnyAttachment>) {
    let [before, after] = [old, new].map(|record| record.as_ref()?.ours.as_deref());
    match (before, after) {
        (_, Some(after)) => {
            context.memory.update(key, |memory| {
                // What is remembered of an earlier VolumeAttachment of this name does not apply to this one.
                let vanished = memory.vanished.take();
                if before.or(vanished.as_deref()).is_some_and(|earlier| earlier.uid != after.uid) {
                    *memory = Memory::default();
                }
                if before.is_some_and(|before| before.deleting != after.deleting) {
                    memory.extra_failures = 0;
                }
                memory.restore_volumes(after);
            });
            if plan::is_due(after, &context.settings) {
                let is_same_request = before.is_some_and(|before| {
                    (&before.uid, before.deleting, before.user_metadata)
                        == (&after.uid, after.deleting, after.user_metadata)
                });
                context.enqueue(key, after, if is_same_request { Trigger::Enqueue } else { Trigger::ResetBackoff });
            }
        }
        (Some(before), None) => {
            if context.settings.publishes {
                let volume = context.volume_of(before);
                let volume = volume.as_ref().and_then(|volume| volume.csi.as_ref().ok());
                context.attachment_vanished(key, before, volume);
            }
            // This also ends a back-off, which the next VolumeAttachment of this name must not inherit.
            context.enqueue(key, before, Trigger::ResetBackoff);
        }
        (None, None) => {}
    }
    if let Some(volume) = old.as_ref().and_then(|old| old.volume.as_ref())
        && context.volumes.get(volume.as_str()).is_some_and(|volume| plan::awaits_finalizer_removal(&volume))
    {
        context.volume_queue.enqueue(volume);
    }
}

fn volume_changed(context: &Context, Change { key, old, new }: &Change<Arc<VolumeRecord>>) {
    let [old_csi, new_csi] = [old, new].map(|record| record.as_ref()?.csi.as_ref().ok());
    if let Some(old_csi) = old_csi {
        for name in context.attachments.lookup(key) {
            if let Some(attachment) = context.attachment(&name) {
                context.memory.update(&name, |memory| memory.volume_changed(&attachment, old_csi, new_csi));
                if context.memory.get(&name).volumes_to_note(&attachment).is_some() {
                    context.enqueue(&name, &attachment, Trigger::ResetBackoff);
                }
            }
        }
    }
    let Some(new) = new else { return };
    if plan::awaits_finalizer_removal(new) {
        context.volume_queue.enqueue(key);
    }
    let may_unblock = match old {
        Some(old) => old.uid != new.uid || old.csi != new.csi,
        // During the first list a reconcile reads its PV itself, so the PV's arrival is no reason to retry.
        None if context.volumes.status() == Status::Loading => false,
        // Another driver's PV enters the store through the reply to our own finalizer patch, which is no news.
        None => !new.protected || new_csi.is_some_and(|csi| *csi.settings.driver == *context.driver.name),
    };
    if may_unblock {
        retry_attachments(context, key);
    }
}

fn node_changed(context: &Context, change: &Change<Key>) {
    retry_attachments(context, &node_index_key(&change.key));
}

/// Ends the back-off of the unfinished VolumeAttachments of one PV or node.
fn retry_attachments(context: &Context, index_key: &Key) {
    for key in context.attachments.lookup(index_key) {
        if let Some(attachment) = context.attachment(&key)
            && plan::is_due(&attachment, &context.settings)
        {
            context.enqueue(&key, &attachment, Trigger::ResetBackoff);
        }
    }
}
