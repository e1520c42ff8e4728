//! Compares the attachments with the driver's own list of what is published where.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use anyhow::ensure;
use outrigger_common::{
    cluster::{Key, fingerprint},
    driver::Origin,
    migration,
};
use outrigger_proto::csi::{ListVolumesRequest, list_volumes_response::Entry};

use crate::{
    attacher::Attacher,
    plan::Observed,
    records::{AttachmentRecord, Source},
};

pub async fn run(attacher: Arc<Attacher>, pause: Duration, max_entries: i32) {
    loop {
        if let Err(error) = round(&attacher, max_entries).await {
            tracing::warn!(err = %error, "Dropping a ListVolumes round");
        }
        tokio::time::sleep(pause.max(Duration::from_millis(10))).await;
    }
}

async fn round(attacher: &Attacher, max_entries: i32) -> anyhow::Result<()> {
    let mut tally = Tally::default();
    for (key, attachment) in attacher.attachments.collect(|key, record| Some((key.clone(), record.ours.clone()?))) {
        let volume = match &attachment.source {
            Source::Volume(name) => attacher.volumes.get(name.as_str()),
            Source::Inline(_) | Source::Ambiguous => None,
        };
        let node_id = attacher.node_ids.get(attachment.node.as_str());
        let node_id = node_id.as_ref().map(Key::as_str);
        if let Some((handle, node_id)) =
            listed_as(Observed { attachment: &attachment, volume: volume.as_deref(), node_id, forced: false })
        {
            tally.expect(handle, node_id, (key, attachment.clone()));
        }
    }

    let (mut starting_token, mut tokens) = (String::new(), HashSet::new());
    loop {
        let page = attacher.driver.call(Origin::Native, ListVolumesRequest { max_entries, starting_token }).await?;
        tally.count(page.entries);
        if page.next_token.is_empty() {
            break;
        }
        ensure!(tokens.insert(fingerprint(&page.next_token)), "the driver repeats the token {:?}", page.next_token);
        starting_token = page.next_token;
    }

    for ((key, noted), published) in tally.results() {
        // One that changed during the round may have been listed before or after.
        if published != noted.attached && attacher.attachment(&key).as_ref() == Some(&noted) {
            tracing::info!(object = %key, attached = noted.attached, published, "The driver disagrees with an attachment");
            attacher.force(&key, &noted);
        }
    }
    Ok(())
}

/// The handle and node ID under which the driver would list an attachment, if they can be told.
fn listed_as(observed: Observed) -> Option<(String, String)> {
    let (target, node_id) = (observed.target().ok()?, observed.last_node_id()?);
    let handle = match target.settings.origin {
        Origin::Native => target.handle.to_string(),
        _ => migration::for_driver(&target.settings.driver)?.repair_handle(&target.handle, node_id).ok()?,
    };
    Some((handle, node_id.into()))
}

/// For each handle of interest, the nodes expected and whether the driver lists them. The pages are not kept.
struct Tally<T = (Key, Arc<AttachmentRecord>)>(HashMap<String, Vec<(String, T, bool)>>);

impl<T> Default for Tally<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T> Tally<T> {
    fn expect(&mut self, handle: String, node_id: String, subject: T) {
        self.0.entry(handle).or_insert_with(|| Vec::with_capacity(1)).push((node_id, subject, false));
    }

    fn count(&mut self, entries: Vec<Entry>) {
        for (volume, status) in entries.into_iter().filter_map(|entry| entry.volume.zip(entry.status)) {
            for (node_id, _, published) in self.0.get_mut(&volume.volume_id).into_iter().flatten() {
                *published = status.published_node_ids.contains(node_id);
            }
        }
    }

    fn results(self) -> impl Iterator<Item = (T, bool)> {
        self.0.into_values().flatten().map(|(_, subject, published)| (subject, published))
    }
}

#[cfg(test)]
mod tests {
    use outrigger_proto::csi::{Volume, list_volumes_response::VolumeStatus};

    use super::*;

    #[test]
    fn the_last_complete_entry_of_a_volume_counts_and_an_unlisted_one_is_unpublished() {
        let entry = |handle: &str, node: Option<&str>| Entry {
            volume: Some(Volume { volume_id: handle.into(), ..Volume::default() }),
            status: node.map(|node| VolumeStatus { published_node_ids: vec![node.into()] }),
        };
        let mut tally = Tally::default();
        for handle in ["moved", "kept", "unlisted"] {
            tally.expect(handle.into(), "n".into(), handle);
        }
        tally.count(vec![entry("moved", Some("n")), entry("kept", Some("n")), Entry::default()]);
        tally.count(vec![entry("moved", Some("m")), entry("kept", None), entry("stranger", Some("n"))]);
        let mut results: Vec<_> = tally.results().collect();
        results.sort_unstable();
        assert_eq!(results, [("kept", true), ("moved", false), ("unlisted", false)]);
    }
}
