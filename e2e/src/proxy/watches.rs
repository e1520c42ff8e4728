//! Passes a watch on, one event at a time: late, altered or not at all.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use anyhow::Result;
use bytes::{Bytes, BytesMut};
use futures_util::{FutureExt, Stream, stream};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::watch;

use super::{line::Attributes, verdict::Rewrite};

const FRAME_LENGTH_BYTES: usize = 4;

/// What is done to all watches.
#[derive(Default)]
pub(super) struct Watches {
    /// The resource whose events are held back.
    pub held: watch::Sender<Option<&'static str>>,
    /// Held events pass until one with this text has.
    pub passing_until: watch::Sender<Option<String>>,
    /// For the watches whose request has this text.
    pub delay: Mutex<(&'static str, Duration)>,
    pub drops_bookmarks: Mutex<bool>,
    open: Mutex<Vec<Weak<Watch>>>,
}

pub(super) struct Watch {
    line: String,
    pub is_stalled: watch::Sender<bool>,
}

impl Watches {
    /// The watches on `resource` that are open now.
    pub fn open_on(&self, resource: &str) -> Vec<Arc<Watch>> {
        let open = self.open.lock();
        open.iter().filter_map(Weak::upgrade).filter(|watch| Attributes::of(&watch.line).resource == resource).collect()
    }

    pub fn relay(
        self: Arc<Self>,
        line: String,
        body: kube::client::Body,
        is_json: bool,
        rewrite: Option<Rewrite>,
    ) -> impl Stream<Item = Result<Bytes>> {
        let watch = Arc::new(Watch { line, is_stalled: watch::Sender::new(false) });
        {
            let mut open = self.open.lock();
            open.retain(|watch| watch.strong_count() > 0);
            open.push(Arc::downgrade(&watch));
        }
        let relay = Relay { watches: self, watch, body, is_json, unsent: BytesMut::new(), rewrite };
        stream::try_unfold(relay, |mut relay| async { Ok(relay.next().await?.map(|event| (event, relay))) })
    }

    async fn detain(&self, line: &str, event: &[u8]) {
        let (resource, delay) = *self.delay.lock();
        if line.contains(resource) && !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        let (mut held, mut passing) = (self.held.subscribe(), self.passing_until.subscribe());
        let resource = Attributes::of(line).resource;
        tokio::select! {
            biased;
            () = held.wait_for(|held| *held != Some(resource)).map(drop) => {}
            () = passing.wait_for(Option::is_some).map(drop) => {
                let is_last = |mark: &mut String| String::from_utf8_lossy(event).contains(mark.as_str());
                self.passing_until.send_if_modified(|mark| mark.take_if(is_last).is_some());
            }
        }
    }
}

struct Relay {
    watches: Arc<Watches>,
    watch: Arc<Watch>,
    body: kube::client::Body,
    /// The events are lines of JSON, or else protobuf frames.
    is_json: bool,
    unsent: BytesMut,
    rewrite: Option<Rewrite>,
}

impl Relay {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        loop {
            let read = self.read_event().await;
            // A stalled watch does not show that it has ended or failed, either.
            self.watch.is_stalled.subscribe().wait_for(|is_stalled| !is_stalled).await?;
            let Some(mut event) = read? else { return Ok(None) };
            // In protobuf, the event's type follows one byte each for its key and its length.
            let type_starts_at = if self.is_json { r#"{"type":""#.len() } else { FRAME_LENGTH_BYTES + 2 };
            if *self.watches.drops_bookmarks.lock() && event[type_starts_at..].starts_with(b"BOOKMARK") {
                continue;
            }
            if let Some(rewrite) = &mut self.rewrite {
                let mut value: Value = serde_json::from_slice(&event)?;
                rewrite(&mut value);
                event = format!("{{\"type\":{},\"object\":{}}}\n", value["type"], value["object"]).into();
            }
            self.watches.detain(&self.watch.line, &event).await;
            return Ok(Some(event));
        }
    }

    async fn read_event(&mut self) -> Result<Option<Bytes>> {
        loop {
            let size = if self.is_json {
                self.unsent.iter().position(|byte| *byte == b'\n').map(|end| end + 1)
            } else {
                self.unsent.first_chunk().map(|length| FRAME_LENGTH_BYTES + u32::from_be_bytes(*length) as usize)
            };
            if let Some(size) = size.filter(|size| *size <= self.unsent.len()) {
                return Ok(Some(self.unsent.split_to(size).freeze()));
            }
            let Some(frame) = self.body.frame().await else { return Ok(None) };
            self.unsent.extend_from_slice(&frame?.into_data().unwrap_or_default());
        }
    }
}
