//! What the fuzz targets check. No input may make a parser panic, and most functions assert one more property.

#![expect(clippy::missing_panics_doc, reason = "a panic is how a target reports a finding")]

use csi_node_driver_registrar::Repairer;
use csi_provisioner::{Draft, Options, Shard};
use outrigger_common::{
    cluster::{
        Lease,
        api::{Encoded, Format, ListDecoder, WatchDecoder},
    },
    process::flags::parse_line,
    storage::{CsiNode, PersistentVolume, PersistentVolumeClaim, Quantity, StorageClass, VolumeAttachment},
};

/// The first byte is the size of the chunks in which the rest arrives. Those must make no difference.
fn in_any_chunks<T: PartialEq + std::fmt::Debug>(input: &[u8], read: impl Fn(std::slice::Chunks<u8>) -> T) {
    let Some((size, bytes)) = input.split_first() else { return };
    assert_eq!(read(bytes.chunks(usize::from(*size) + 1)), read(bytes.chunks(usize::MAX)));
}

/// A list or a watch from the API server, in either encoding, with the records in it.
pub fn replies(input: &[u8]) {
    for format in [Format::Protobuf, Format::Json] {
        in_any_chunks(input, |chunks| {
            let (mut decoder, mut objects) = (ListDecoder::new(format), Vec::new());
            for chunk in chunks {
                decoder.feed(chunk, &mut |object| objects.push(decodes_as(object))).ok()?;
            }
            Some((decoder.finish().ok()?, objects))
        });
        in_any_chunks(input, |chunks| {
            let (mut decoder, mut events) = (WatchDecoder::new(format), Vec::new());
            for chunk in chunks {
                decoder.feed(chunk);
                while let Some(event) = decoder.next_event().ok()? {
                    events.push((event.r#type, decodes_as(&event.object())));
                }
            }
            Some(events)
        });
    }
}

/// Which of the records the object decodes as.
fn decodes_as(object: &Encoded) -> [bool; 7] {
    [
        object.meta().is_ok(),
        object.object::<PersistentVolume>().is_ok(),
        object.object::<PersistentVolumeClaim>().is_ok(),
        object.object::<VolumeAttachment>().is_ok(),
        object.object::<StorageClass>().is_ok(),
        object.object::<CsiNode>().is_ok(),
        object.object::<Lease>().is_ok(),
    ]
}

/// What a client of the registrar's socket sends after HTTP/2's preface. A repaired stream needs no more repair.
pub fn authority(input: &[u8]) {
    const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
    let repair = |chunks: std::slice::Chunks<u8>| {
        let (mut repairer, mut output) = (Repairer::default(), Vec::new());
        for chunk in [PREFACE].into_iter().chain(chunks) {
            repairer.push(chunk);
            while let Some(piece) = repairer.pop().ok()? {
                output.extend(piece);
            }
        }
        Some(output.split_off(PREFACE.len()))
    };
    in_any_chunks(input, repair);
    if let Some(repaired) = input.get(1..).and_then(|frames| repair(frames.chunks(usize::MAX))) {
        assert_eq!(repair(repaired.chunks(usize::MAX)), Some(repaired));
    }
}

/// A Lease of the journal, as JSON. An entry that was read can be written, and is then read again.
pub fn journal(input: &[u8]) {
    let Ok(lease) = serde_json::from_slice::<Lease>(input) else { return };
    for entry in Shard::from(lease).entries {
        let mut draft = Draft::of(None);
        if draft.put(&entry) {
            let mut lease = Lease::default();
            lease.metadata.annotations = draft.finish().unwrap_or_default();
            assert_eq!(Shard::from(lease).entries, [entry]);
        }
    }
}

/// A quantity. The size that it gives is written so that it reads as the same size.
pub fn quantity(input: &[u8]) {
    if let Ok(size) = Quantity(String::from_utf8_lossy(input).into()).bytes() {
        assert!(size.0 >= 0);
        assert_eq!(Quantity(size.to_string()).bytes(), Ok(size));
    }
}

/// The provisioner's command line, which has the most types of flags.
pub fn flags(input: &[u8]) {
    parse_line(&String::from_utf8_lossy(input), Options::read);
}
