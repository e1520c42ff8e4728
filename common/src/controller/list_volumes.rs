//! Walks through the pages of `ListVolumes`, up to stated bounds.

use std::collections::HashSet;

use outrigger_proto::csi::{ListVolumesRequest, ListVolumesResponse, list_volumes_response::Entry};

use super::driver::Driver;
use crate::{cluster::fingerprint, driver::Origin, text};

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

impl Driver {
    /// Gives each entry to `visit`. Only a round that succeeds shows that a volume is not listed.
    pub async fn list_volumes(&self, max_entries: i32, mut visit: impl FnMut(Entry)) -> anyhow::Result<()> {
        let (mut pages, mut starting_token) = (Pages::default(), String::new());
        loop {
            let page = self.call(Origin::Native, ListVolumesRequest { max_entries, starting_token }).await?;
            let has_more = pages.has_more(&page)?;
            page.entries.into_iter().for_each(&mut visit);
            if !has_more {
                return Ok(());
            }
            starting_token = page.next_token;
        }
    }
}

/// What is remembered of a round's pages, to tell one that will never end.
#[derive(Default)]
struct Pages {
    /// The fingerprints of the tokens and of the volume IDs so far.
    tokens: HashSet<u64>,
    volumes: HashSet<u64>,
    without_new_volume: usize,
}

impl Pages {
    fn has_more(&mut self, page: &ListVolumesResponse) -> Result<bool, EndlessList> {
        self.without_new_volume += 1;
        for volume in page.entries.iter().filter_map(|entry| entry.volume.as_ref()) {
            if self.volumes.insert(fingerprint(&volume.volume_id)) {
                self.without_new_volume = 0;
            }
        }
        if page.next_token.is_empty() {
            Ok(false)
        } else if !self.tokens.insert(fingerprint(&page.next_token)) {
            Err(EndlessList::RepeatedToken(text::prefix(&page.next_token, 200).into()))
        } else if self.without_new_volume >= MAX_PAGES_WITHOUT_NEW_VOLUME {
            Err(EndlessList::NoNewVolume)
        } else if self.tokens.len() >= MAX_PAGES {
            Err(EndlessList::TooManyPages)
        } else if self.volumes.len() >= MAX_VOLUMES {
            Err(EndlessList::TooManyVolumes)
        } else {
            Ok(true)
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use outrigger_proto::csi::Volume;

    use super::*;

    fn entry(volume_id: String) -> Entry {
        Entry { volume: Some(Volume { volume_id, ..Volume::default() }), status: None }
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
            let (mut walk, mut pages) = (Pages::default(), 0);
            let error = loop {
                pages += 1;
                let (volumes, token) = driver(pages);
                let entries = volumes.map(|volume| entry(volume.to_string())).collect();
                let next_token = token.map(|token| token.to_string()).unwrap_or_default();
                match walk.has_more(&ListVolumesResponse { entries, next_token }) {
                    Ok(true) => {}
                    end => break end.err(),
                }
            };
            assert_eq!((pages, error), (expected_pages, expected_error));
        }
    }
}
