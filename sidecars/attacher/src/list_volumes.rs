//! Compares the VolumeAttachments with what `ListVolumes` says is published where.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use outrigger_common::{
    cluster::{Key, fingerprint},
    driver::Origin,
    migration, text,
};
use outrigger_proto::csi::{ListVolumesRequest, ListVolumesResponse};

use crate::{context::Context, plan::Observed};

/// Twice what 100,000 volumes need with `--max-entries=1`.
const MAX_PAGES: usize = 200_000;
const MAX_VOLUMES: usize = 1_000_000;
/// A driver that filters its pages may send empty ones, but not this many in a row.
const MAX_PAGES_WITHOUT_NEW_VOLUME: usize = 1_000;

/// Why a round is given up although the driver offers another page.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
enum EndlessList {
    #[error("the driver repeats the token {0:?}")]
    RepeatedToken(String),
    #[error("the driver still gives a next token after {MAX_PAGES_WITHOUT_NEW_VOLUME} pages without a new volume")]
    NoNewVolume,
    #[error("the driver still gives a next token after {MAX_PAGES} pages")]
    TooManyPages,
    #[error("the driver still gives a next token after {MAX_VOLUMES} volumes")]
    TooManyVolumes,
}

pub async fn run(context: Arc<Context>, pause: Duration, max_entries: i32) {
    loop {
        if let Err(error) = compare(&context, max_entries).await {
            tracing::warn!(err = %error, "Dropping a ListVolumes round");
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

    let mut starting_token = String::new();
    let results = loop {
        let page = context.driver.call(Origin::Native, ListVolumesRequest { max_entries, starting_token }).await?;
        match round.add_page(page)? {
            Next::Page(token) => starting_token = token,
            Next::Results(results) => break results,
        }
    };

    for ((key, before), published) in results {
        // A VolumeAttachment that changed during the round may have been listed before or after the change.
        if published != before.attached && context.attachment(&key).as_ref() == Some(&before) {
            tracing::info!(object = %key, attached = before.attached, published, "The driver disagrees with an attachment");
            context.force(&key, &before);
        }
    }
    Ok(())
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
    /// The fingerprints of the tokens and of the volume IDs so far.
    tokens: HashSet<u64>,
    volumes: HashSet<u64>,
    pages_without_new_volume: usize,
}

struct Expected<T> {
    attachment: T,
    node_id: String,
    is_published: bool,
}

#[derive(Debug, PartialEq)]
enum Next<T> {
    /// Ask for the page with this token.
    Page(String),
    /// Whether each VolumeAttachment is published. Only the last page can show that a volume is not listed.
    Results(Vec<(T, bool)>),
}

impl<T> Round<T> {
    fn new() -> Self {
        Self { expected: HashMap::new(), tokens: HashSet::new(), volumes: HashSet::new(), pages_without_new_volume: 0 }
    }

    fn expect(&mut self, handle: String, node_id: String, attachment: T) {
        let expected = Expected { attachment, node_id, is_published: false };
        self.expected.entry(handle).or_insert_with(|| Vec::with_capacity(1)).push(expected);
    }

    fn add_page(&mut self, page: ListVolumesResponse) -> Result<Next<T>, EndlessList> {
        self.pages_without_new_volume += 1;
        for entry in page.entries {
            let Some(volume) = entry.volume else { continue };
            if self.volumes.insert(fingerprint(&volume.volume_id)) {
                self.pages_without_new_volume = 0;
            }
            let Some(status) = entry.status else { continue };
            for expected in self.expected.get_mut(&volume.volume_id).into_iter().flatten() {
                expected.is_published = status.published_node_ids.contains(&expected.node_id);
            }
        }
        if page.next_token.is_empty() {
            let expected = std::mem::take(&mut self.expected).into_values().flatten();
            Ok(Next::Results(expected.map(|it| (it.attachment, it.is_published)).collect()))
        } else if !self.tokens.insert(fingerprint(&page.next_token)) {
            Err(EndlessList::RepeatedToken(text::prefix(&page.next_token, 200).into()))
        } else if self.pages_without_new_volume >= MAX_PAGES_WITHOUT_NEW_VOLUME {
            Err(EndlessList::NoNewVolume)
        } else if self.tokens.len() >= MAX_PAGES {
            Err(EndlessList::TooManyPages)
        } else if self.volumes.len() >= MAX_VOLUMES {
            Err(EndlessList::TooManyVolumes)
        } else {
            Ok(Next::Page(page.next_token))
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use outrigger_proto::csi::{
        Volume,
        list_volumes_response::{Entry, VolumeStatus},
    };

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
        let entries = vec![entry("moved", Some("n")), entry("kept", Some("n")), Entry::default()];
        assert_eq!(round.add_page(ListVolumesResponse { entries, next_token: "t".into() }), Ok(Next::Page("t".into())));
        let entries = vec![entry("moved", Some("m")), entry("kept", None), entry("stranger", Some("n"))];
        let Ok(Next::Results(mut results)) = round.add_page(ListVolumesResponse { entries, next_token: String::new() })
        else {
            panic!("the last page must end the round")
        };
        results.sort_unstable();
        assert_eq!(results, [("kept", true), ("moved", false), ("unlisted", false)]);
    }

    #[test]
    fn a_round_fits_100_000_pages_of_one_volume_and_ends_at_each_bound() {
        /// The volumes and the next token of each page, by its number from 1.
        type Driver = fn(usize) -> (Range<usize>, Option<usize>);
        let cases: [(Driver, usize, Option<EndlessList>); 7] = [
            (|page| (page..page + 1, (page < 100_000).then_some(page)), 100_000, None),
            (|page| (page / 999..page / 999 + 1, (page < 5_000).then_some(page)), 5_000, None),
            (|page| (page..page + 1, Some(page % 3)), 4, Some(EndlessList::RepeatedToken("1".into()))),
            (|page| (0..0, Some(page)), 1_000, Some(EndlessList::NoNewVolume)),
            (|page| (0..2, Some(page)), 1_001, Some(EndlessList::NoNewVolume)),
            (|page| (page..page + 1, Some(page)), 200_000, Some(EndlessList::TooManyPages)),
            (|page| (page * 10_000..(page + 1) * 10_000, Some(page)), 100, Some(EndlessList::TooManyVolumes)),
        ];
        for (driver, expected_pages, expected_error) in cases {
            let (mut round, mut pages) = (Round::<()>::new(), 0);
            let error = loop {
                pages += 1;
                let (volumes, token) = driver(pages);
                let entries = volumes.map(|volume| entry(&volume.to_string(), None)).collect();
                let next_token = token.map(|token| token.to_string()).unwrap_or_default();
                match round.add_page(ListVolumesResponse { entries, next_token }) {
                    Ok(Next::Page(_)) => {}
                    end => break end.err(),
                }
            };
            assert_eq!((pages, error), (expected_pages, expected_error));
        }
    }
}
