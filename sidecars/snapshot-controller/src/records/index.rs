//! The index keys of each record. A ready snapshot outside a group has none, and its content has one.

use outrigger_common::cluster::{Key, fingerprint};

use super::{Record, Restores, Source};

pub fn keys_of(record: &Record) -> Vec<Key> {
    let mut keys = Vec::new();
    match record {
        Record::Snapshot(snapshot) => {
            keys.extend(snapshot.membership.as_ref().map(|membership| member_of(&membership.group)));
            keys.extend(snapshot.meta.is_deleting.then(deleting));
            if !snapshot.is_ready() {
                keys.push(snapshot.class.as_deref().map_or_else(without_class, |name| with_class(name)));
                keys.extend(match &snapshot.source {
                    Source::Claim(claim) => Some(taken_of(claim)),
                    Source::Selector(_) => Some(selecting_in(snapshot.meta.key.namespace())),
                    Source::Content(content) => Some(importing(content)),
                    Source::Member | Source::Invalid => None,
                });
            }
        }
        Record::Content(content) => {
            keys.extend(content.group_handle().map(|group| handle(&content.driver, group)));
            keys.extend(content.snapshot_handles().into_iter().map(|id| with_snapshot(&content.driver, id)));
            keys.extend(content.meta.is_deleting.then(|| deleted_content_of(&content.snapshot)));
        }
        Record::Claim(claim) => match &claim.restores {
            Restores::Nothing => {}
            Restores::Snapshot(snapshot) => keys.push(restoring(snapshot)),
            Restores::Unknown => keys.push(undecodable_in(claim.meta.key.namespace())),
        },
        Record::Volume(volume) => keys.extend(volume.csi.as_ref().map(|(driver, id)| handle(driver, id))),
        Record::Class(_) | Record::Node(_) => keys.push(all()),
    }
    keys
}

/// Every class, or every Node.
pub fn all() -> Key {
    key("all", "")
}

/// The VolumeSnapshots whose owner or status names this group.
pub fn member_of(group: &Key) -> Key {
    key("member", group.as_str())
}

/// The unready snapshots that name this class.
pub fn with_class(class: &str) -> Key {
    key("class", class)
}

/// The unready snapshots that name no class.
pub fn without_class() -> Key {
    key("classless", "")
}

/// The unready VolumeSnapshots of this claim.
pub fn taken_of(claim: &Key) -> Key {
    key("claim", claim.as_str())
}

/// The unready dynamic groups of a namespace.
pub fn selecting_in(namespace: &str) -> Key {
    key("selecting", namespace)
}

/// The unready snapshots that import this content.
pub fn importing(content: &Key) -> Key {
    key("importing", content.as_str())
}

/// The contents that have this group handle, or the PVs that have this volume handle.
pub fn handle(driver: &str, handle: &str) -> Key {
    key("handle", &format!("{driver}/{handle}"))
}

/// The contents that are being deleted, and refer to a snapshot of this name.
pub fn deleted_content_of(snapshot: &Key) -> Key {
    key("deleted", snapshot.as_str())
}

/// The pending claims that are to be filled from this VolumeSnapshot.
pub fn restoring(snapshot: &Key) -> Key {
    key("restoring", snapshot.as_str())
}

/// The claims of a namespace that do not show whether they are to be filled from a snapshot.
pub fn undecodable_in(namespace: &str) -> Key {
    key("undecodable", namespace)
}

/// The snapshots that are being deleted.
pub fn deleting() -> Key {
    key("deleting", "")
}

/// The contents that have this snapshot, or list it as a member. Every content has such a key, so it is kept short.
pub fn with_snapshot(driver: &str, handle: &str) -> Key {
    key("id", &format!("{:x}", fingerprint((driver, handle))))
}

fn key(index: &str, value: &str) -> Key {
    format!("{index}:{value}").as_str().into()
}
