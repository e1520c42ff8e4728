//! The framing of replies, against k8s-pb's encoder.

use http::{HeaderMap, header};
use k8s_pb::{
    api::core::v1 as core,
    apimachinery::pkg::{apis::meta::v1 as meta, runtime},
};
use proptest::prelude::*;
use prost::Message;
use serde_json::json;

use super::{Encoded, EventType, Format, ListDecoder, WatchDecoder, list_meta::ListMeta};
use crate::{
    cluster::{ResourceVersion, api::ApiError},
    storage::PersistentVolume,
};

fn body(kind: &str, message: &impl Message) -> Vec<u8> {
    let envelope = runtime::Unknown {
        type_meta: Some(runtime::TypeMeta { api_version: Some("v1".into()), kind: Some(kind.into()) }),
        raw: Some(message.encode_to_vec()),
        content_encoding: Some(String::new()),
        content_type: Some(String::new()),
    };
    [b"k8s\0", &*envelope.encode_to_vec()].concat()
}

fn frame(r#type: &str, body: Vec<u8>) -> Vec<u8> {
    let event =
        meta::WatchEvent { r#type: Some(r#type.into()), object: Some(runtime::RawExtension { raw: Some(body) }) };
    [&u32::try_from(event.encoded_len()).unwrap().to_be_bytes()[..], &event.encode_to_vec()].concat()
}

fn volume(name: &str) -> core::PersistentVolume {
    let metadata =
        meta::ObjectMeta { name: Some(name.into()), resource_version: Some("5".into()), ..Default::default() };
    core::PersistentVolume { metadata: Some(metadata), ..Default::default() }
}

fn list_of(names: &[String]) -> Vec<u8> {
    let metadata = Some(meta::ListMeta {
        resource_version: Some("7".into()),
        r#continue: Some("more".into()),
        remaining_item_count: Some(300),
        ..Default::default()
    });
    let items = names.iter().map(|name| volume(name)).collect();
    body("PersistentVolumeList", &core::PersistentVolumeList { metadata, items })
}

fn read_list(bytes: &[u8], chunk: usize) -> Result<(Vec<String>, ListMeta), ApiError> {
    let (mut decoder, mut names) = (ListDecoder::new(Format::Protobuf), Vec::new());
    for chunk in bytes.chunks(chunk) {
        decoder.feed(chunk, &mut |item| names.extend(item.object::<PersistentVolume>().map(|it| it.metadata.name)))?;
    }
    Ok((names, decoder.finish()?))
}

fn read_watch(format: Format, bytes: &[u8], chunk: usize) -> Result<Vec<(EventType, String)>, ApiError> {
    let (mut decoder, mut events) = (WatchDecoder::new(format), Vec::new());
    for chunk in bytes.chunks(chunk) {
        decoder.feed(chunk);
        while let Some(event) = decoder.next_event()? {
            events.push((event.r#type, event.object().meta()?.name));
        }
    }
    Ok(events)
}

proptest! {
    #![proptest_config(crate::testing::seeded(256))]

    #[test]
    fn a_protobuf_list_in_any_chunks_gives_its_items_and_a_cut_one_loses_none_unnoticed(
        names in prop::collection::vec(".{0,200}", 0..5),
        chunk in 1..300_usize,
    ) {
        let list = list_of(&names);
        let meta = ListMeta { resource_version: ResourceVersion(7), r#continue: "more".into(), remaining_item_count: Some(300) };
        prop_assert_eq!(read_list(&list, chunk).unwrap(), (names, meta));
        // Only the envelope's two empty strings follow the last item.
        for cut in (0..list.len() - 4).step_by(chunk.min(7)) {
            prop_assert!(read_list(&list[..cut], chunk).is_err(), "cut at {}", cut);
        }
    }

    #[test]
    fn a_damaged_protobuf_list_reads_the_same_in_any_chunks(
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
        chunk in 1..30_usize,
    ) {
        let mut list = list_of(&["a".into(), "b".into()]);
        for (at, byte) in damage {
            *at.get_mut(&mut list) = byte;
        }
        prop_assert_eq!(read_list(&list, chunk).ok(), read_list(&list, list.len()).ok());
    }
}

#[test]
fn a_reply_that_is_no_list_does_not_pass_for_an_empty_one() {
    let metadata = Some(meta::ListMeta { resource_version: Some("7".into()), ..Default::default() });
    for reply in [
        body("Status", &meta::Status { metadata, ..Default::default() }),
        body("PersistentVolumeList", &core::PersistentVolumeList::default()),
        br#"{"metadata":{"resourceVersion":"7"},"items":[]}"#.into(),
        b"k8s\0".into(),
    ] {
        assert!(read_list(&reply, 5).is_err(), "{reply:?}");
    }
}

#[test]
fn a_length_past_the_limit_is_refused_before_its_bytes_arrive() {
    let gibibyte = [0x80, 0x80, 0x80, 0x80, 0x04];
    let list = [&b"k8s\0\x12\xff\xff\xff\xff\x0f\x12"[..], &gibibyte].concat();
    let errors = [read_list(&list, 3).unwrap_err(), read_watch(Format::Protobuf, &[0x40, 0, 0, 0], 3).unwrap_err()];
    for error in errors {
        assert!(error.to_string().contains("larger than 32 MiB"), "{error}");
    }
}

#[test]
fn events_come_out_the_same_in_any_chunks_and_any_encoding() {
    let [a, b] = ["a", "b"].map(|name| json!({"metadata": {"name": name}}));
    let json =
        format!("{{\"type\":\"ADDED\",\"object\":{a}}}\n {{\"object\":{b},\"more\":{{}},\"type\":\"DELETED\"}}\r\n");
    let [a, b] = ["a", "b"].map(|name| body("PersistentVolume", &volume(name)));
    let protobuf = [frame("ADDED", a), frame("DELETED", b)].concat();
    for (format, bytes) in [(Format::Json, json.into_bytes()), (Format::Protobuf, protobuf)] {
        for chunk in 1..=bytes.len() {
            let events = read_watch(format, &bytes, chunk).unwrap();
            assert_eq!(events, [(EventType::Added, "a".into()), (EventType::Deleted, "b".into())]);
        }
    }
}

#[test]
fn a_protobuf_status_says_what_its_json_says() {
    let text = |text: &str| Some(text.to_owned());
    let details =
        Some(meta::StatusDetails { name: text("a"), group: text("g"), kind: text("k"), ..Default::default() });
    let status =
        meta::Status { message: text("m"), reason: text("NotFound"), code: Some(404), details, ..Default::default() };
    let json =
        json!({"message": "m", "reason": "NotFound", "code": 404, "details": {"name": "a", "group": "g", "kind": "k"}});
    let status = Encoded::from_body(Format::Protobuf, &body("Status", &status)).unwrap().status().unwrap();
    assert_eq!(status, serde_json::from_value(json).unwrap());
}

#[test]
fn a_deleted_object_is_gone_unless_a_finalizer_or_a_grace_period_keeps_it() {
    for (finalizers, grace, is_gone) in [(vec![], 0, true), (vec!["f".to_owned()], 0, false), (vec![], 30, false)] {
        let metadata = Some(meta::ObjectMeta {
            deletion_timestamp: Some(meta::Time { seconds: Some(1), nanos: Some(0) }),
            deletion_grace_period_seconds: Some(grace),
            finalizers,
            ..Default::default()
        });
        let reply = body("Pod", &core::Pod { metadata, ..Default::default() });
        assert_eq!(Encoded::from_body(Format::Protobuf, &reply).unwrap().is_fully_deleted(), is_gone);
    }
    let reply = body("PersistentVolume", &volume("a"));
    assert!(!Encoded::from_body(Format::Protobuf, &reply).unwrap().is_fully_deleted());
}

#[test]
fn an_object_that_does_not_decode_still_has_a_name_and_bad_utf8_is_no_obstacle() {
    // The spec is field 2. It is a message, and here a number follows under its tag.
    let mut message = volume("a").encode_to_vec();
    message.extend([2 << 3, 7]);
    let object = Encoded::bare(Format::Protobuf, message);
    assert!(object.object::<PersistentVolume>().is_err());
    assert_eq!(object.identity().unwrap(), ("a".into(), ResourceVersion(5)));

    let reply: Vec<_> =
        body("PersistentVolume", &volume("a~")).iter().map(|&it| if it == b'~' { 0xff } else { it }).collect();
    assert_eq!(Encoded::from_body(Format::Protobuf, &reply).unwrap().meta().unwrap().name, "a\u{fffd}");
}

#[test]
fn the_content_type_alone_chooses_the_decoder() {
    for (content_type, expected) in [
        ("application/vnd.kubernetes.protobuf", Format::Protobuf),
        ("Application/vnd.kubernetes.protobuf ; stream=watch", Format::Protobuf),
        ("application/json;as=PartialObjectMetadata", Format::Json),
        ("text/plain", Format::Json),
    ] {
        assert_eq!(
            Format::of(&HeaderMap::from_iter([(header::CONTENT_TYPE, content_type.parse().unwrap())])),
            expected
        );
    }
}
