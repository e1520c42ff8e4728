//! Lists and watches. Both are decoded as they arrive, so that only one object is held at a time.

use std::{collections::HashSet, time::Duration};

use kube::{client::Body, core::params::ListParams};
use tokio::time::{Instant, timeout_at};

use super::{
    client::{Api, Reply, next_chunk},
    error::ApiError,
    request::{Request, Selector},
    share::Share,
    wire::{Encoded, Event, EventType, ListDecoder, WatchDecoder},
};
use crate::cluster::{Kind, ResourceVersion, fingerprint};

/// Pages are large, because for each page etcd counts all the objects that are left. We never hold a whole page.
const PAGE_SIZE: u32 = 10_000;
/// The API server ends a watch at its timeout. One that outlasts it by this much is on a dead connection.
const WATCH_OVERRUN: Duration = Duration::from_secs(5);

/// How new a list must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Consistency {
    /// It shows every write that finished before it began.
    MostRecent,
    /// It comes from the API server's cache, which may be of any age.
    Any,
}

/// What a list, or one page of it, said in its `metadata`, and how long it took.
pub struct Page {
    pub version: ResourceVersion,
    /// Empty on the last page.
    pub continue_token: String,
    /// How many objects there are from this page's start on, if the API server says.
    pub total: Option<usize>,
    /// How long the API server took, without any wait for the rate limit.
    pub duration: Duration,
}

type Each<'a> = &'a mut (dyn FnMut(&Encoded) + Send);

impl Api {
    /// Gives `each` the objects of a consistent list as they arrive.
    pub async fn list(
        &self,
        kind: Kind,
        selector: &Selector,
        mut each: impl FnMut(&Encoded) + Send,
    ) -> Result<(), ApiError> {
        self.list_all(kind, selector, Consistency::MostRecent, &mut each).await.map(drop)
    }

    /// Reads every page, and describes them as one.
    pub(crate) async fn list_all(
        &self,
        kind: Kind,
        selector: &Selector,
        consistency: Consistency,
        each: Each<'_>,
    ) -> Result<Page, ApiError> {
        let first = match consistency {
            Consistency::MostRecent => ListParams::default().limit(PAGE_SIZE),
            Consistency::Any => ListParams::default().at("0"),
        };
        let mut count = 0;
        let mut counting = |object: &Encoded| {
            count += 1;
            each(object);
        };
        let mut list = self.list_page(kind, selector, first, &mut counting).await?;
        let mut tokens = HashSet::new();
        while !list.continue_token.is_empty() {
            if !tokens.insert(fingerprint(&list.continue_token)) {
                return Err(ApiError::Undecodable("the list repeats a continue token".into()));
            }
            let next = ListParams::default().limit(PAGE_SIZE).continue_token(&list.continue_token);
            let page = self.list_page(kind, selector, next, &mut counting).await?;
            list.continue_token = page.continue_token;
            list.duration += page.duration;
        }
        Ok(Page { total: Some(count), ..list })
    }

    pub(crate) async fn list_page(
        &self,
        kind: Kind,
        selector: &Selector,
        params: ListParams,
        each: Each<'_>,
    ) -> Result<Page, ApiError> {
        let request = Request::list(kind, selector, params)?;
        let share = self.share(&request);
        tokio::select! {
            biased;
            page = self.read_page(&request, &share, each) => page,
            error = share.until_displaced() => Err(error),
        }
    }

    async fn read_page(&self, request: &Request, share: &Share, each: Each<'_>) -> Result<Page, ApiError> {
        let mut reply = self.open(request, share).await?;
        let (mut decoder, mut count, mut bytes) = (ListDecoder::new(reply.format), 0, 0);
        while let Some(chunk) = reply.next_chunk().await? {
            bytes += chunk.len();
            decoder.feed(&chunk, &mut |object| {
                count += 1;
                each(object);
            })?;
        }
        reply.meter.record_response(bytes);
        let meta = decoder.finish()?;
        let remaining = if meta.r#continue.is_empty() { Some(0) } else { meta.remaining_item_count };
        Ok(Page {
            version: meta.resource_version,
            continue_token: meta.r#continue,
            total: remaining.and_then(|remaining| usize::try_from(remaining).ok()?.checked_add(count)),
            duration: reply.sent.elapsed(),
        })
    }

    /// Opens a watch on the changes after `since`, which the API server ends after `seconds`.
    pub(crate) async fn watch(
        &self,
        kind: Kind,
        selector: &Selector,
        since: ResourceVersion,
        seconds: u32,
    ) -> Result<Watch, ApiError> {
        let request = Request::watch(kind, selector, since, seconds)?;
        let share = self.share(&request);
        let Reply { body, format, .. } = self.open(&request, &share).await?;
        let deadline = Instant::now() + Duration::from_secs(seconds.into()) + WATCH_OVERRUN;
        Ok(Watch { body, decoder: WatchDecoder::new(format), deadline })
    }
}

/// An open watch.
pub struct Watch {
    body: Body,
    decoder: WatchDecoder,
    deadline: Instant,
}

impl Watch {
    /// Whether a part of an event has come. At the watch's end, that means that the event was cut off.
    pub fn is_inside_event(&self) -> bool {
        self.decoder.is_inside_event()
    }

    /// The next change or bookmark, or `None` at the watch's end. Nothing is lost if this is cancelled.
    ///
    /// Silence is no error until the watch's timeout has passed, because the API server promises no bookmarks.
    pub async fn next(&mut self) -> Result<Option<Event>, ApiError> {
        loop {
            match self.decoder.next_event()? {
                Some(event) if event.r#type == EventType::Error => {
                    return Err(ApiError::Status(event.object().status()?.into()));
                }
                Some(event) => return Ok(Some(event)),
                None => {}
            }
            let Ok(chunk) = timeout_at(self.deadline, next_chunk(&mut self.body)).await else {
                return Err(ApiError::Unreachable("the watch has outlasted its timeout".into()));
            };
            match chunk? {
                Some(chunk) => self.decoder.feed(&chunk),
                None => return Ok(None),
            }
        }
    }
}
