//! Reads every time that the API server can store.
//!
//! jiff's times end on 30 December 9999, a day before the date that people write for "never". Go's go on, in both
//! directions. A time out of range is read as the nearest one, so that it does not make its whole object unreadable.

use std::{borrow::Cow, ops::Range};

use jiff::Timestamp;
use serde::de::DeserializeOwned;

/// The start of the year 0 and of 30 December 9999. The API server takes both back in a write.
const EARLIEST: Timestamp = Timestamp::constant(-62_167_219_200, 0);
const LATEST: Timestamp = Timestamp::constant(253_402_128_000, 0);
/// Each time that is replaced costs another pass over the object.
const MAX_REPLACED: usize = 256;

/// The time nearest to the one that protobuf gives.
pub(super) fn from_seconds(seconds: i64, nanos: i32) -> Timestamp {
    let seconds = seconds.clamp(EARLIEST.as_second(), LATEST.as_second());
    Timestamp::new(seconds, nanos.clamp(0, 999_999_999)).unwrap_or(LATEST)
}

/// Decodes an API object, or a part of one, from JSON.
///
/// k8s-openapi's types read their times themselves, so this replaces each time at which the parser stops. A user's text
/// that looks like a time never stops it, and stays as it is.
pub fn decode_json<T: DeserializeOwned>(json: &[u8]) -> serde_json::Result<T> {
    let mut json = Cow::Borrowed(json);
    for _ in 0..MAX_REPLACED {
        match serde_json::from_slice(&json) {
            Err(error) if replace_refused_time(&mut json, &error).is_some() => {}
            outcome => return outcome,
        }
    }
    serde_json::from_slice(&json)
}

/// `None` if `error` is about something else.
fn replace_refused_time(json: &mut Cow<[u8]>, error: &serde_json::Error) -> Option<()> {
    let place = refused_string(json, error)?;
    let time = nearest(str::from_utf8(json.get(place.clone())?).ok()?)?;
    json.to_mut().splice(place, time.to_string().into_bytes());
    Some(())
}

/// The parser reports the end of a string that its type has refused.
fn refused_string(json: &[u8], error: &serde_json::Error) -> Option<Range<usize>> {
    let earlier_lines = json.split_inclusive(|byte| *byte == b'\n').take(error.line().checked_sub(1)?);
    let offset = earlier_lines.map(<[u8]>::len).sum::<usize>() + error.column();
    let before = json.get(..offset)?.strip_suffix(b"\"")?;
    Some(memchr::memrchr(b'"', before)? + 1..before.len())
}

/// A custom resource's schema lets odd fractions and offsets through, and of such a time the date is kept.
fn nearest(text: &str) -> Option<Timestamp> {
    let (date, _) = text.split_once(['T', 't']).filter(|_| text.parse::<Timestamp>().is_err())?;
    let (year_and_month, _) = date.rsplit_once('-')?;
    let (year, _) = year_and_month.rsplit_once('-')?;
    match year.parse::<i64>().ok()? {
        ..0 => Some(EARLIEST),
        0..9999 => format!("{date}T00:00:00Z").parse().ok(),
        9999.. => Some(LATEST),
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1 as core;
    use serde_json::json;

    use super::*;
    use crate::storage::PersistentVolumeClaim;

    #[test]
    fn every_time_field_takes_every_time_and_a_users_text_stays() {
        for (stored, read) in [
            ("9999-12-31T23:59:59Z", "9999-12-30T00:00:00Z"),
            ("10000-01-01T23:58:59Z", "9999-12-30T00:00:00Z"),
            ("292277026596-12-04T15:30:07Z", "9999-12-30T00:00:00Z"),
            ("-0001-12-31T00:01:00Z", "0000-01-01T00:00:00Z"),
            ("0000-01-01T00:00:00Z", "0000-01-01T00:00:00Z"),
            ("0001-01-01T00:00:00Z", "0001-01-01T00:00:00Z"),
            ("1969-12-31T23:59:59Z", "1969-12-31T23:59:59Z"),
            ("2026-05-06T07:08:09.0123456789012Z", "2026-05-06T00:00:00Z"),
            ("2026-05-06t07:08:09+99:99", "2026-05-06T00:00:00Z"),
        ] {
            let metadata = json!({"annotations": {"a": stored}, "creationTimestamp": stored});
            let condition = json!({"type": stored, "lastProbeTime": stored, "lastTransitionTime": stored});
            let object = json!({"metadata": metadata, "status": {"conditions": [condition]}});
            for text in [format!("{object}"), format!("{object:#}")] {
                let slim: PersistentVolumeClaim = decode_json(text.as_bytes()).unwrap();
                let condition = &slim.status.conditions[0];
                assert_eq!(slim.metadata.creation_timestamp.unwrap().to_string(), read);
                assert_eq!(json!([condition.last_probe_time, condition.last_transition_time]), json!([read, read]));
                assert_eq!([slim.metadata.annotation("a").unwrap(), &condition.type_], [stored; 2]);
                let full: core::PersistentVolumeClaim = decode_json(text.as_bytes()).unwrap();
                assert_eq!(json!(full.metadata.creation_timestamp), read);
            }
        }
    }

    #[test]
    fn what_is_no_time_is_still_an_error() {
        let never = "9999-12-31T23:59:59Z";
        for metadata in [json!({"creationTimestamp": "soon"}), json!({"finalizers": never}), json!({"labels": 7})] {
            let text = json!({"metadata": metadata}).to_string();
            assert!(decode_json::<PersistentVolumeClaim>(text.as_bytes()).is_err(), "{text}");
        }
    }

    #[test]
    fn any_number_of_seconds_is_a_time() {
        let read = [i64::MIN, -1, 253_402_300_799, i64::MAX].map(|seconds| from_seconds(seconds, -1).to_string());
        assert_eq!(
            read,
            ["0000-01-01T00:00:00Z", "1969-12-31T23:59:59Z", "9999-12-30T00:00:00Z", "9999-12-30T00:00:00Z"]
        );
    }
}
