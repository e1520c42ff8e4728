//! Compares the VolumeAttachments with what `ListVolumes` says is published where.

use std::{collections::HashMap, sync::Arc, time::Duration};

use outrigger_common::{
    cluster::{Key, api::Subresource},
    driver::Origin,
    migration,
    retry::LastError,
};
use outrigger_proto::csi::list_volumes_response::Entry;

use crate::{context::Context, plan::Observed, records::AttachmentRecord, status};

pub async fn run(context: Arc<Context>, pause: Duration, max_entries: i32) {
    let mut last_error = LastError::default();
    loop {
        match compare(&context, max_entries).await {
            Ok(()) => last_error.clear(),
            Err(error) if last_error.is_new(&error) => tracing::warn!(err = %error, "Dropping a ListVolumes round"),
            Err(_) => {}
        }
        tokio::time::sleep(pause.max(Duration::from_millis(10))).await;
    }
}

async fn compare(context: &Context, max_entries: i32) -> anyhow::Result<()> {
    let mut round = Round::new();
    for (key, attachment) in context.attachments.collect(|key, record| Some((key.clone(), record.ours.clone()?))) {
        let (volume, node_id) = (context.volume_of(&attachment), context.node_ids.get(attachment.node.as_str()));
        let observed =
            Observed { node_id: node_id.as_ref().map(Key::as_str), ..Observed::of(&attachment, volume.as_deref()) };
        if let Some((handle, node_id)) = listed_as(observed) {
            round.expect(handle, node_id, (key, attachment));
        }
    }

    context.driver.list_volumes(max_entries, |entry| round.add(entry)).await?;

    for ((key, before), published) in round.results() {
        // A VolumeAttachment that changed during the round may have been listed before or after the change.
        if context.attachment(&key).as_ref() != Some(&before) {
            continue;
        }
        if published != before.attached {
            tracing::info!(object = %key, attached = before.attached, published, "The driver disagrees with an attachment");
            context.force(&key, &before);
        } else if before.is_attached_with_error {
            clear_attach_error(context, &key, &before).await;
        }
    }
    Ok(())
}

/// The publish that failed was not needed after all, so no later one will clear its error. The next round tries again.
async fn clear_attach_error(context: &Context, key: &Key, attachment: &AttachmentRecord) {
    let patch = status::no_attach_error(&attachment.uid);
    match context.attachments.patch(context.api(), key, Subresource::Status, &patch).await {
        Ok(_) => context.reporter.logged.forget(key),
        Err(error) if context.reporter.logged.is_new(key, error.to_string()) => {
            tracing::warn!(object = %key, err = %error, "Cannot clear the attachError");
        }
        Err(_) => {}
    }
}

/// The handle and node ID under which the driver would list a VolumeAttachment, if they are known.
fn listed_as(observed: Observed) -> Option<(String, String)> {
    let (volume, node_id) = (observed.csi_volume().ok()?, observed.latest_node_id()?);
    let handle = match volume.settings.origin {
        Origin::Native => volume.handle.to_string(),
        _ => migration::for_driver(&volume.settings.driver)?.repair_handle(&volume.handle, node_id).ok()?,
    };
    Some((handle, node_id.into()))
}

/// One walk through the pages, which are not kept. `T` identifies a VolumeAttachment.
struct Round<T> {
    /// By volume handle.
    expected: HashMap<String, Vec<Expected<T>>>,
}

struct Expected<T> {
    attachment: T,
    node_id: String,
    is_published: bool,
}

impl<T> Round<T> {
    fn new() -> Self {
        Self { expected: HashMap::new() }
    }

    fn expect(&mut self, handle: String, node_id: String, attachment: T) {
        let expected = Expected { attachment, node_id, is_published: false };
        self.expected.entry(handle).or_insert_with(|| Vec::with_capacity(1)).push(expected);
    }

    fn add(&mut self, entry: Entry) {
        let (Some(volume), Some(status)) = (entry.volume, entry.status) else { return };
        for expected in self.expected.get_mut(&volume.volume_id).into_iter().flatten() {
            expected.is_published = status.published_node_ids.contains(&expected.node_id);
        }
    }

    /// Whether each VolumeAttachment is published.
    fn results(self) -> Vec<(T, bool)> {
        self.expected.into_values().flatten().map(|it| (it.attachment, it.is_published)).collect()
    }
}

#[cfg(test)]
mod tests {
    use outrigger_proto::csi::{Volume, list_volumes_response::VolumeStatus};

    use super::*;

    fn entry(handle: &str, node: Option<&str>) -> Entry {
        Entry {
            volume: Some(Volume { volume_id: handle.into(), ..Volume::default() }),
            status: node.map(|node| VolumeStatus { published_node_ids: vec![node.into()] }),
        }
    }

    #[test]
    fn the_last_complete_entry_of_a_volume_counts_and_an_unlisted_volume_is_unpublished() {
        let mut round = Round::new();
        for handle in ["moved", "kept", "unlisted"] {
            round.expect(handle.into(), "n".into(), handle);
        }
        let first = [entry("moved", Some("n")), entry("kept", Some("n")), Entry::default()];
        let second = [entry("moved", Some("m")), entry("kept", None), entry("stranger", Some("n"))];
        first.into_iter().chain(second).for_each(|entry| round.add(entry));
        let mut results = round.results();
        results.sort_unstable();
        assert_eq!(results, [("kept", true), ("moved", false), ("unlisted", false)]);
    }
}
