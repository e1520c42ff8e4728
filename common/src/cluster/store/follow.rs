//! Keeps a store current: list, then watch, whatever the connection does.

use std::{convert::Infallible, mem::replace, sync::Arc, time::Duration};

use http::StatusCode;
use http_body_util::BodyExt;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep, timeout};

use super::{Access, Change, Progress, Sighting, Store};
use crate::cluster::{
    Meta, Version,
    api::{Api, ApiError, Freshness},
};

/// The API server sends a bookmark every minute. HTTP/2 pings notice silence sooner; this is for HTTP/1.1.
const SILENCE_LIMIT: Duration = Duration::from_secs(90);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// How often a missing permission or API is tried again. A role that may list but not watch is polled at this rate.
const RECHECK_INTERVAL: Duration = Duration::from_secs(10);
/// A watch that ends in good order and is back within this time leaves no gap.
const PROMPT_OPENING: Duration = Duration::from_secs(1);
/// A watch that lasted this long counts as a success, however it ended.
const HEALTHY_AFTER: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
struct Event<'a> {
    r#type: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

#[derive(Deserialize)]
struct Bookmark {
    metadata: Meta,
}

/// A listener usually holds what holds the store, so it must go when the watch does.
struct Listening<'a, R>(&'a Store<R>);

impl<R> Drop for Listening<'_, R> {
    fn drop(&mut self) {
        self.0.listener.lock().take();
    }
}

impl<R: Clone + PartialEq + Send + 'static> Store<R> {
    /// Runs until dropped, telling `listener` of each record that comes, changes or goes.
    pub async fn follow(&self, api: &Api, listener: impl Fn(&Change<R>) + Send + Sync + 'static) -> Infallible {
        *self.listener.lock() = Some(Arc::new(listener));
        let _listening = Listening(self);
        let api = &api.if_forbidden(self.consequence);
        let mut position = None;
        let mut pause = FIRST_PAUSE;
        let mut reported = false;
        let mut freshness = if self.lags() { Freshness::Cached } else { Freshness::Current };
        loop {
            let started = Instant::now();
            let outcome = match &mut position {
                Some(at) => tokio::select! {
                    outcome = self.watch(api, at) => outcome,
                    () = self.list_is_wanted() => {
                        position = None;
                        continue;
                    }
                },
                // Only once: later, a cache could take the store back in time, or be too large to send in one piece.
                None => match self.noted(self.list(api, replace(&mut freshness, Freshness::Current)).await) {
                    Ok(snapshot) => {
                        position = Some(snapshot);
                        continue;
                    }
                    Err(error) => Err(error),
                },
            };
            self.note_progress(|progress| progress.is_watching = false);
            if started.elapsed() >= HEALTHY_AFTER && position.is_some() {
                (pause, reported) = (FIRST_PAUSE, false);
            }
            if outcome.is_err() || pause > FIRST_PAUSE {
                self.has_gap.send_replace(true);
            }
            let wait = match outcome {
                Err(error) if error.is_forbidden() || error.is_not_found() => {
                    if position.take().is_none() {
                        self.access.send_replace(if error.is_forbidden() { Access::Forbidden } else { Access::Absent });
                    }
                    // A role or an API is often installed moments after the sidecar.
                    if pause < LONGEST_PAUSE { pause } else { RECHECK_INTERVAL }
                }
                Err(error) => {
                    if position.take_if(|_| needs_list(&error)).is_some() {
                        tracing::debug!(kind = self.kind.name, err = %error, "Listing again");
                    } else if !replace(&mut reported, true) {
                        tracing::warn!(kind = self.kind.name, err = %error, "Cannot watch; trying again");
                    }
                    pause
                }
                Ok(()) => pause,
            };
            sleep(wait.mul_f64(1. - fastrand::f64() / 2.)).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    async fn list_is_wanted(&self) {
        loop {
            self.wants_list.notified().await;
            if self.lags() || *self.has_gap.borrow() {
                return;
            }
        }
    }

    async fn list(&self, api: &Api, freshness: Freshness) -> Result<Version, ApiError> {
        let horizon = match freshness {
            Freshness::Cached => Some(api.current_version(self.kind, &self.selection).await?),
            Freshness::Current => None,
        };
        self.table.lock().begin_list();
        let mut each = |json: &[u8]| {
            let change = self.decode(json).and_then(|(sighting, _)| self.table.lock().listed(sighting));
            self.announce(change);
        };
        let snapshot = api.snapshot(self.kind, &self.selection, freshness, &mut each).await?;
        let gone = self.table.lock().end_list(snapshot);
        self.horizon.send_replace(horizon.filter(|horizon| snapshot < *horizon));
        self.note_progress(|progress| *progress = Progress { known: snapshot, is_watching: false });
        self.has_gap.send_replace(false);
        self.access.send_replace(Access::Ready);
        self.announce(gone);
        Ok(snapshot)
    }

    async fn watch(&self, api: &Api, position: &mut Version) -> Result<(), ApiError> {
        let mut opening = Box::pin(api.watch(self.kind, &self.selection, *position));
        let mut stream = if let Ok(opened) = timeout(PROMPT_OPENING, &mut opening).await {
            opened?
        } else {
            self.has_gap.send_replace(true);
            opening.await?
        };
        self.note_progress(|progress| progress.is_watching = true);
        let mut partial = Vec::new();
        while let Ok(frame) = timeout(SILENCE_LIMIT, stream.frame()).await {
            let Some(frame) = frame else { return Ok(()) };
            let chunk = frame?.into_data().unwrap_or_default();
            let mut start = 0;
            for end in memchr::memchr_iter(b'\n', &chunk) {
                let line = &chunk[replace(&mut start, end + 1)..end];
                if partial.is_empty() {
                    self.take_event(line, position)?;
                } else {
                    partial.extend_from_slice(line);
                    self.take_event(&std::mem::take(&mut partial), position)?;
                }
            }
            partial.extend_from_slice(&chunk[start..]);
        }
        self.has_gap.send_replace(true);
        Ok(())
    }

    fn take_event(&self, line: &[u8], position: &mut Version) -> Result<(), ApiError> {
        if let Some((kind, json)) = usual_event(line)
            && let Ok((sighting, _)) = (self.reduce)(json)
        {
            self.take_change(kind, sighting, position);
            return Ok(());
        }
        let event: Event = serde_json::from_slice(line)?;
        let json = event.object.get().as_bytes();
        match event.r#type {
            "ERROR" => return Err(ApiError::from_status(None, json)),
            "BOOKMARK" => {
                *position = serde_json::from_slice::<Bookmark>(json)?.metadata.resource_version;
                self.table.lock().advance(*position);
                self.reach(*position);
            }
            kind => self.decode(json).into_iter().for_each(|(sighting, _)| self.take_change(kind, sighting, position)),
        }
        Ok(())
    }

    fn take_change(&self, kind: &str, mut sighting: Sighting<R>, position: &mut Version) {
        sighting.record.take_if(|_| kind == "DELETED");
        *position = sighting.version;
        let change = self.table.lock().watched(sighting);
        self.reach(*position);
        self.announce(change);
    }

    fn reach(&self, position: Version) {
        self.note_progress(|progress| progress.known = progress.known.max(position));
        self.horizon.send_if_modified(|horizon| horizon.take_if(|horizon| position >= *horizon).is_some());
    }
}

/// The type and the object of a change that is spelt as the API server spells it, found without parsing the line.
fn usual_event(line: &[u8]) -> Option<(&'static str, &[u8])> {
    let rest = line.strip_prefix(br#"{"type":""#)?.strip_suffix(b"}")?;
    let object =
        |kind: &'static str| Some((kind, rest.strip_prefix(kind.as_bytes())?.strip_prefix(br#"","object":"#)?));
    ["MODIFIED", "ADDED", "DELETED"].into_iter().find_map(object)
}

/// Whether watching again from the same version cannot help: it has expired, or the server has never reached it.
fn needs_list(error: &ApiError) -> bool {
    matches!(error, ApiError::Undecodable(_))
        || matches!(
            error.code(),
            Some(StatusCode::GONE | StatusCode::GATEWAY_TIMEOUT | StatusCode::INTERNAL_SERVER_ERROR)
        )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cluster::Kind;

    #[derive(Deserialize)]
    struct Sized {
        metadata: Meta,
        size: u8,
    }
    crate::object!(Sized, Kind::cluster_wide("v1", "Node", "nodes"));

    #[test]
    fn one_bad_object_neither_stops_the_stream_nor_leaves_a_stale_record() {
        let store = Store::new(|object: Sized| Some(object.size));
        let mut position = Version(0);
        for (version, name, size) in [(1, "a", json!(1)), (2, "a", json!("huge")), (3, "b", json!(2))] {
            let object = json!({"metadata": {"name": name, "resourceVersion": version.to_string()}, "size": size});
            let line = json!({"type": "MODIFIED", "object": object}).to_string();
            store.take_event(line.as_bytes(), &mut position).unwrap();
        }
        assert_eq!((store.get("a"), store.get("b"), position), (None, Some(2), Version(3)));
    }

    #[test]
    fn an_event_means_the_same_however_it_is_spelt() {
        let object = r#"{"metadata":{"name":"a","resourceVersion":"4"},"size":1}"#;
        for spelling in
            [r#"{"type":"T","object":O}"#, r#"{"type":"T","object":O,"more":{}}"#, r#" {"object":O,"type":"T"}"#]
        {
            let (store, mut position) = (Store::new(|object: Sized| Some(object.size)), Version(0));
            for (kind, expected) in [("ADDED", Some(1)), ("DELETED", None)] {
                store.take_event(spelling.replace('O', object).replace('T', kind).as_bytes(), &mut position).unwrap();
                assert_eq!((store.get("a"), position), (expected, Version(4)), "{spelling}");
            }
        }
    }

    #[test]
    fn an_expired_version_or_a_garbled_line_leads_to_a_list() {
        let store = Store::new(|object: Sized| Some(object.size));
        for line in [r#"{"type":"ERROR","object":{"code":410,"message":"too old"}}"#, "{]"] {
            assert!(needs_list(&store.take_event(line.as_bytes(), &mut Version(1)).unwrap_err()));
        }
        assert!(!needs_list(&ApiError::Unreachable("reset".into())));
    }
}
