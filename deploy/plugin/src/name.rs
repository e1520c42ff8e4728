//! The kinds that the plugin reads, and how an object of one is named.

use std::fmt;

use anyhow::{Context, ensure};
use k8s_openapi::api::{coordination::v1::Lease, core::v1 as core, storage::v1 as storage};
use outrigger_common::{
    cluster::{Key, Kind, Object},
    snapshot,
    storage::VolumeAttributesClass,
};
use serde::{Serialize, ser::SerializeMap};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Resource {
    Pod,
    Claim,
    Volume,
    Attachment,
    Snapshot,
    Content,
    SnapshotClass,
    Class,
    AttributesClass,
    Capacity,
    Node,
    CsiNode,
    Driver,
    Lease,
    Secret,
    Event,
}

/// The kinds that a command takes, each with its short names.
const SUBJECTS: [(Resource, &[&str]); 6] = [
    (Resource::Pod, &["po"]),
    (Resource::Claim, &["pvc", "claim"]),
    (Resource::Volume, &["pv"]),
    (Resource::Attachment, &["va", "attachment"]),
    (Resource::Snapshot, &["vs", "snapshot"]),
    (Resource::Content, &["vsc"]),
];

impl Resource {
    pub const ALL: [Self; 16] = [
        Self::Pod,
        Self::Claim,
        Self::Volume,
        Self::Attachment,
        Self::Snapshot,
        Self::Content,
        Self::SnapshotClass,
        Self::Class,
        Self::AttributesClass,
        Self::Capacity,
        Self::Node,
        Self::CsiNode,
        Self::Driver,
        Self::Lease,
        Self::Secret,
        Self::Event,
    ];

    pub const fn kind(self) -> Kind {
        match self {
            Self::Pod => Kind::of::<core::Pod>(),
            Self::Claim => Kind::of::<core::PersistentVolumeClaim>(),
            Self::Volume => Kind::of::<core::PersistentVolume>(),
            Self::Attachment => Kind::of::<storage::VolumeAttachment>(),
            Self::Snapshot => snapshot::kind::SNAPSHOT,
            Self::Content => snapshot::kind::CONTENT,
            Self::SnapshotClass => snapshot::kind::CLASS,
            Self::Class => Kind::of::<storage::StorageClass>(),
            Self::AttributesClass => VolumeAttributesClass::KIND,
            Self::Capacity => Kind::of::<storage::CSIStorageCapacity>(),
            Self::Node => Kind::of::<core::Node>(),
            Self::CsiNode => Kind::of::<storage::CSINode>(),
            Self::Driver => Kind::of::<storage::CSIDriver>(),
            Self::Lease => Kind::of::<Lease>(),
            Self::Secret => Kind::of::<core::Secret>(),
            Self::Event => Kind::of::<core::Event>(),
        }
    }

    /// The shortest spelling that kubectl itself takes.
    pub fn word(self) -> String {
        match self {
            Self::Claim => "pvc".into(),
            Self::Volume => "pv".into(),
            _ => self.kind().name.to_lowercase(),
        }
    }

    pub fn named(self, key: &Key) -> Name {
        Name { resource: self, key: key.clone() }
    }

    /// Takes a kind as kubectl does: in any case, short, singular or plural, and with or without its group.
    fn parse(word: &str) -> anyhow::Result<Self> {
        let word = word.to_lowercase();
        let (name, group) = word.split_once('.').unwrap_or((&word, ""));
        let matches = |(resource, short): &(Self, &[&str])| {
            let kind = resource.kind();
            (short.contains(&name) || name == kind.plural || name.eq_ignore_ascii_case(kind.name))
                && (group.is_empty() || group == kind.group())
        };
        let known = || SUBJECTS.map(|(resource, _)| resource.word()).join(", ");
        Ok(SUBJECTS
            .into_iter()
            .find(matches)
            .with_context(|| format!("the kind {word:?} is not one of {}", known()))?
            .0)
    }
}

/// One object.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    pub resource: Resource,
    pub key: Key,
}

impl Name {
    /// Reads `KIND/NAME` or `KIND NAME`. A namespaced object is given `namespace`.
    pub fn parse(words: &[String], namespace: &str) -> anyhow::Result<Self> {
        let text = words.join("/");
        let (kind, name) = text.split_once('/').context("name the object as KIND/NAME, such as pvc/data")?;
        let resource = Resource::parse(kind)?;
        ensure!(!name.contains('/'), "{name:?} is not a name; give a namespace with -n");
        ensure!(!name.is_empty(), "the name after {kind}/ is missing");
        Ok(Self { resource, key: Key::new(if resource.kind().namespaced { namespace } else { "" }, name) })
    }

    /// A kubectl command for this object, safe to paste into a shell.
    pub fn kubectl(&self, verb: &str, more: &[&str]) -> String {
        let object = format!("{}/{}", self.resource.word(), self.key.name());
        let mut words = vec![object.as_str()];
        if !self.key.namespace().is_empty() {
            words.extend(["-n", self.key.namespace()]);
        }
        words.extend(more);
        format!("kubectl {verb} {}", shlex::try_join(words).unwrap_or_default())
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.resource.kind().name, self.key)
    }
}

impl Serialize for Name {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("kind", self.resource.kind().name)?;
        if !self.key.namespace().is_empty() {
            map.serialize_entry("namespace", self.key.namespace())?;
        }
        map.serialize_entry("name", self.key.name())?;
        map.end()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_is_named_as_for_kubectl() {
        for (line, expected) in [
            ("pvc/data", "PersistentVolumeClaim ns/data"),
            ("PersistentVolumeClaims data", "PersistentVolumeClaim ns/data"),
            ("po/web-0", "Pod ns/web-0"),
            ("pv/a.b", "PersistentVolume a.b"),
            ("volumeattachment.storage.k8s.io/csi-1", "VolumeAttachment csi-1"),
            ("vs/nightly", "VolumeSnapshot ns/nightly"),
            ("data", "as KIND/NAME"),
            ("pvc/", "is missing"),
            ("pvc/ns/data", "with -n"),
            ("pods.metrics.k8s.io/a", "is not one of pod, pvc, pv"),
        ] {
            let words: Vec<_> = line.split(' ').map(String::from).collect();
            let outcome = Name::parse(&words, "ns").map_or_else(|error| error.to_string(), |name| name.to_string());
            assert!(outcome.contains(expected), "{line}: {outcome}");
        }
    }

    #[test]
    fn a_command_keeps_each_name_one_word() {
        let command = Resource::Claim.named(&Key::new("ns", "a'; rm $HOME")).kubectl("get", &["-o", "{}"]);
        assert_eq!(shlex::split(&command).unwrap(), ["kubectl", "get", "pvc/a'; rm $HOME", "-n", "ns", "-o", "{}"]);
    }
}
