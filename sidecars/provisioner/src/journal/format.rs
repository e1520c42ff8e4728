//! How entries are stored in a Lease's annotations. Every later release must read this.

use std::{
    collections::HashMap,
    io::{Read, Write},
    sync::Arc,
};

use anyhow::{Context, ensure};
use aws_lc_rs::hmac;
use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use outrigger_common::{
    cluster::{Lease, ObjectMeta, StringMap},
    text,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::intent::{Intent, topology::Segments};

pub const ID_LABEL: &str = "journal.outrigger/id";
pub const VERSION_KEY: &str = "journal.outrigger/version";
pub const VERSION: &str = "1";
pub const ENTRY_PREFIX: &str = "entry.journal.outrigger/";
const LIST_PREFIX: &str = "topology.journal.outrigger/";

/// Small shards keep each write cheap.
const ENTRY_BYTES: usize = 48 * 1024;
/// The API server takes 256 KiB of annotations.
const TOTAL_BYTES: usize = 240 * 1024;
const UNPACKED_BYTES: u64 = 16 * 1024 * 1024;

/// A volume that may exist, and that no PV records yet.
///
/// A stored entry may also have `stale`, `unclear`, `abandonedAt` and `unguarded`. They are skipped, because an entry of
/// another process counts as open whatever they say.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Entry {
    pub intent: Arc<Intent>,
    /// The process that looks after it.
    pub owner: String,
    /// The PV must get the policy `Retain`, whatever the intent says.
    #[serde(rename = "imported")]
    pub force_retain: bool,
    /// Another claim or a PV has used the claim's name since, so the volume may share its data with a wanted one.
    #[serde(rename = "nameReused")]
    pub is_name_reused: bool,
    /// See [`proof`].
    pub proof: Option<String>,
}

impl Entry {
    /// Whether a successor that found `self` in the place of `other` would ask for the same volume.
    pub fn stands_in_for(&self, other: &Self) -> bool {
        let rest = Self { intent: other.intent.clone(), proof: other.proof.clone(), ..self.clone() };
        rest == *other && self.intent.is_equivalent_but_for_placement(&other.intent)
    }
}

/// One Lease of the journal.
#[derive(Debug, Default, PartialEq)]
pub struct Shard {
    pub meta: ObjectMeta,
    pub entries: Vec<Entry>,
    /// What could not be read, and is left as it is.
    pub problems: Vec<String>,
    /// False for a format that only a later release knows.
    pub is_writable: bool,
}

impl From<Lease> for Shard {
    fn from(Lease { metadata: meta, .. }: Lease) -> Self {
        let version = meta.annotation(VERSION_KEY).unwrap_or(VERSION).to_owned();
        let mut shard = Self { meta, is_writable: version == VERSION, ..Self::default() };
        if !shard.is_writable {
            shard.problems.push(format!("its format version {version:?} is not {VERSION}"));
            return shard;
        }
        let (annotations, mut lists) = (&shard.meta.annotations, HashMap::new());
        for (uid, json) in annotations.iter().filter_map(|(key, json)| Some((key.strip_prefix(ENTRY_PREFIX)?, json))) {
            match decode(uid, json, annotations, &mut lists) {
                Ok(entry) => shard.entries.push(entry),
                Err(error) => shard.problems.push(format!("the entry {uid}: {}", text::with_causes(&*error))),
            }
        }
        shard
    }
}

fn decode(
    uid: &str,
    json: &str,
    annotations: &StringMap,
    lists: &mut HashMap<String, Arc<Segments>>,
) -> anyhow::Result<Entry> {
    let mut entry: Entry = serde_json::from_str(json)?;
    let intent = Arc::make_mut(&mut entry.intent);
    ensure!(intent.claim.uid == uid, "it is for another claim");
    if let Some(placement) = &mut intent.placement {
        let digest = &placement.requisite;
        placement.segments = if let Some(known) = lists.get(digest) {
            known.clone()
        } else {
            unpack(annotations.get(&format!("{LIST_PREFIX}{digest}")).context("its topology list is missing")?)?
        };
        ensure!(placement.segments.digest == *digest, "its topology list has been changed");
        lists.insert(digest.clone(), placement.segments.clone());
    }
    Ok(entry)
}

/// The annotations of a shard that is being rewritten.
pub struct Draft(StringMap);

impl Draft {
    pub fn of(shard: Option<&Shard>) -> Self {
        let mut annotations = shard.map(|shard| shard.meta.annotations.clone()).unwrap_or_default();
        annotations.insert(VERSION_KEY.into(), VERSION.into());
        Self(annotations)
    }

    /// False if there is no room. An entry that is there already may grow past the usual size.
    pub fn put(&mut self, entry: &Entry) -> bool {
        let key = format!("{ENTRY_PREFIX}{}", entry.intent.claim.uid);
        let held = self.bytes(ENTRY_PREFIX);
        if held >= ENTRY_BYTES && !self.0.contains_key(&key) {
            return false;
        }
        let list = entry.intent.placement.as_ref().map(|it| (format!("{LIST_PREFIX}{}", it.requisite), &it.segments));
        let list = list
            .filter(|(key, _)| !self.0.contains_key(key))
            .map(|(key, segments)| (key, segments.packed.get_or_init(|| pack(segments)).clone()));
        let additions: StringMap = list.into_iter().chain([(key, canonical(entry))]).collect();
        let replaced: usize = additions.keys().filter_map(|key| Some(key.len() + self.0.get(key)?.len())).sum();
        let fits = self.bytes("") - replaced + Self(additions.clone()).bytes("") <= TOTAL_BYTES;
        if fits {
            self.0.extend(additions);
        }
        fits
    }

    pub fn remove(&mut self, entry: &Entry) {
        self.0.remove(&format!("{ENTRY_PREFIX}{}", entry.intent.claim.uid));
    }

    pub fn into_annotations(self) -> StringMap {
        self.0
    }

    /// None if no entry is left.
    pub fn finish(mut self) -> Option<StringMap> {
        let entries: String =
            self.0.iter().filter(|(key, _)| key.starts_with(ENTRY_PREFIX)).map(|(_, json)| &**json).collect();
        self.0.retain(|key, _| key.strip_prefix(LIST_PREFIX).is_none_or(|digest| entries.contains(digest)));
        (!entries.is_empty()).then_some(self.0)
    }

    fn bytes(&self, prefix: &str) -> usize {
        self.0.iter().filter(|(key, _)| key.starts_with(prefix)).map(|(key, value)| key.len() + value.len()).sum()
    }
}

/// Shows that the intent's writer could read the provisioner Secret, whose UID only its readers know.
pub fn proof(intent: &Intent, secret_uid: &str) -> String {
    BASE64.encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret_uid.as_bytes()), canonical(intent).as_bytes()))
}

/// JSON with sorted keys and without unset fields, so that a field added later changes no earlier proof.
fn canonical(value: &impl Serialize) -> String {
    fn prune(value: &mut Value) {
        let Value::Object(fields) = value else { return };
        fields.values_mut().for_each(prune);
        fields.retain(|_, field| match field {
            Value::Null | Value::Bool(false) => false,
            Value::Array(items) => !items.is_empty(),
            Value::Object(inner) => !inner.is_empty(),
            _ => true,
        });
    }
    let mut value = serde_json::to_value(value).unwrap_or_default();
    prune(&mut value);
    value.to_string()
}

fn pack(segments: &Segments) -> String {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    // Writing to memory cannot fail.
    let _ = encoder.write_all(&serde_json::to_vec(&segments.list).unwrap_or_default());
    BASE64.encode(encoder.finish().unwrap_or_default())
}

fn unpack(packed: &str) -> anyhow::Result<Arc<Segments>> {
    let mut json = Vec::new();
    flate2::read::GzDecoder::new(&*BASE64.decode(packed)?).take(UNPACKED_BYTES).read_to_end(&mut json)?;
    Ok(Segments::new(serde_json::from_slice(&json)?))
}
