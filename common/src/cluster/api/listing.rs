//! Lists and watches.

use http_body_util::BodyExt;

use super::{Api, ApiError, Body, Selection, in_time, items::Items, readiness::Doubt, request::Request};
use crate::cluster::{Kind, Version};

/// Pages are read as they come, so their size costs only the API server's memory.
const PAGE_SIZE: &str = "2000";
/// A start waits for these, and for each page etcd counts all that is left.
const SNAPSHOT_PAGE_SIZE: &str = "10000";

/// How new a list must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freshness {
    Current,
    /// From the API server's cache, which is several times cheaper and may be behind.
    Cached,
}

impl Api {
    /// Hands over each object's JSON as it arrives.
    pub async fn list(
        &self,
        kind: Kind,
        selection: &Selection,
        mut each: impl FnMut(&[u8]) + Send,
    ) -> Result<(), ApiError> {
        self.pages(kind, selection, PAGE_SIZE, Freshness::Current, &mut each).await.map(drop)
    }

    /// A list that gives its version.
    pub(crate) async fn snapshot(
        &self,
        kind: Kind,
        selection: &Selection,
        freshness: Freshness,
        each: &mut (dyn FnMut(&[u8]) + Send),
    ) -> Result<Version, ApiError> {
        self.pages(kind, selection, SNAPSHOT_PAGE_SIZE, freshness, each).await
    }

    async fn pages(
        &self,
        kind: Kind,
        selection: &Selection,
        size: &str,
        freshness: Freshness,
        each: &mut (dyn FnMut(&[u8]) + Send),
    ) -> Result<Version, ApiError> {
        let mut start = ("resourceVersion", if freshness == Freshness::Cached { "0" } else { "" }.to_owned());
        loop {
            let request = Request::collection("list", kind, selection, &[("limit", size), (start.0, &start.1)])?;
            let (mut body, _permit) = self.open(&request).await?;
            let mut items = Items::default();
            while let Some(frame) = in_time(async { body.frame().await.transpose().map_err(ApiError::from) }).await? {
                items.feed(&frame.into_data().unwrap_or_default(), each);
            }
            let page = items.finish()?;
            if page.r#continue.is_empty() {
                return Ok(page.resource_version);
            }
            start = ("continue", page.r#continue);
        }
    }

    /// The version that a list which began now would have.
    pub(crate) async fn current_version(&self, kind: Kind, selection: &Selection) -> Result<Version, ApiError> {
        let mut items = Items::default();
        items.feed(
            &self.exchange(&Request::collection("list", kind, selection, &[("limit", "1")])?).await?.0,
            &mut |_| {},
        );
        Ok(items.finish()?.resource_version)
    }

    /// Opens a stream of the changes after `since`, one JSON event a line.
    pub(crate) async fn watch(&self, kind: Kind, selection: &Selection, since: Version) -> Result<Body, ApiError> {
        // Spread out, so that the watches do not all start again together.
        let (since, seconds) = (since.0.to_string(), fastrand::u32(300..600).to_string());
        let query = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", &since),
            ("timeoutSeconds", &seconds),
        ];
        let (request, mut doubt) = (Request::collection("watch", kind, selection, &query)?, Doubt::default());
        loop {
            self.pacer.unpaused().await;
            match in_time(self.send(&request)).await.map_err(|failure| failure.error) {
                Err(error) if error.lacks_permission() && !self.believes_refusal(&request.rule, &mut doubt).await => {}
                outcome => return outcome,
            }
        }
    }
}
