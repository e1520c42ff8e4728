//! The records by which the provisioner is judged, and how its objects are read.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{shadow::Shadow, upstream::Upstream};
use crate::{
    api::{Kind, Object, State},
    objects::{NODE, SELECTED_NODE, SERVER},
    storage,
    world::World,
};

const ENTRY_PREFIX: &str = "entry.journal.outrigger/";

/// What could lead us back to a volume that has no PV. Upstream has only its memory.
#[derive(Default)]
pub struct Traces {
    /// The running process has asked for it.
    pub in_memory: bool,
    /// Its entry was stored, and no restore has undone that.
    pub in_journal: bool,
}

#[derive(Default)]
pub struct Books {
    /// The volumes that we must keep in sight, by handle: a call of ours made them with no final error, and nobody else
    /// has since taken away a PV of theirs, or their last trace.
    pub(super) accountable: BTreeMap<String, Traces>,
    /// The names of the volumes that a warning has named.
    pub(super) warned: BTreeSet<String>,
    /// For the running process, by the claim's UID.
    pub(super) shadows: BTreeMap<String, Shadow>,
    /// The name and the UID of each claim for which the running process has called the driver, in order.
    pub(super) calls: Vec<(String, String)>,
    /// For each handle, the position at which its latest `DeleteVolume` was answered.
    pub(super) delete_answered: BTreeMap<String, usize>,
    /// The UIDs of the PVs that a person has deleted.
    pub(super) deleted_by_people: BTreeSet<String>,
    /// How many requests for Leases have failed in the running process.
    pub(super) journal_failures: u32,
    pub(super) has_restored: bool,
    /// The position of each backup.
    pub(super) backups: Vec<usize>,
    /// Whether the StorageClasses name a Secret.
    pub(super) has_secret: bool,
    /// Only while it leads.
    pub(super) upstream: Option<Upstream>,
}

/// What the rules need of a journal entry.
#[derive(PartialEq)]
pub struct Entry {
    pub claim_uid: String,
    pub handle: String,
    pub owner: String,
}

pub fn entries(state: &State) -> Vec<Entry> {
    state.all(Kind::Lease).flat_map(|lease| entries_in(lease)).collect()
}

pub fn entries_in(lease: &Object) -> impl Iterator<Item = Entry> {
    lease.at("metadata.annotations").as_object().into_iter().flatten().filter_map(|(key, text)| {
        let claim_uid = key.strip_prefix(ENTRY_PREFIX)?.to_owned();
        let entry: Value = serde_json::from_str(text.as_str()?).unwrap();
        let server = entry["intent"]["parameters"][SERVER].as_str().unwrap();
        let handle = storage::handle(server, &volume_name(&claim_uid));
        Some(Entry { claim_uid, handle, owner: entry["owner"].to_string() })
    })
}

pub fn volume_name(claim_uid: &str) -> String {
    format!("pvc-{claim_uid}")
}

/// The UID of the claim that a volume was made for, from its name or its handle.
pub fn claim_uid(volume: &str) -> &str {
    volume.split_once("pvc-").map_or("", |(_, uid)| uid)
}

/// Whether the claim is unbound, and selects our node.
pub fn waits(state: &State, claim_uid: &str) -> bool {
    let claim = state.with_uid(Kind::Claim, claim_uid);
    claim.is_some_and(|it| it.text("spec.volumeName").is_empty() && it.annotation(SELECTED_NODE) == Some(NODE))
}

pub fn is_released_for_deletion(volume: &Object) -> bool {
    volume.policy() == "Delete" && volume.phase() == "Released"
}

/// Whether a PV has the volume's name, but records another volume. The provisioner takes that name on trust.
pub fn is_squatted(state: &State, handle: &str) -> bool {
    state.get(Kind::Volume, &volume_name(claim_uid(handle))).is_some_and(|volume| volume.handle() != handle)
}

impl Books {
    pub(super) fn has_warned_of(&self, handle: &str) -> bool {
        self.warned.contains(&volume_name(claim_uid(handle)))
    }

    /// A person who deletes a PV takes its volume out of our hands.
    pub(super) fn is_removed_by_person(&self, volume: &Object) -> bool {
        volume.is_deleting() && self.deleted_by_people.contains(&volume.uid)
    }
}

/// A volume that is left with no trace and no PV is no longer ours to find.
pub fn erase_traces(world: &mut World, erase: impl Fn(&str, &mut Traces)) {
    let state = world.store.now();
    world.provisioner.accountable.retain(|handle, traces| {
        erase(handle, traces);
        traces.in_memory || traces.in_journal || state.volumes_of(handle).next().is_some()
    });
}

/// Another process may have left a call open for each entry that the Leases have now.
pub fn assume_open_calls(world: &mut World) {
    for entry in entries(world.store.now()) {
        world.provisioner.shadows.entry(entry.claim_uid).or_default().may_be_open = true;
    }
}
