//! `orphans`: the volumes that no claim wants, and those that only the provisioner's journal records. It only reads.

use csi_provisioner::names::{ENTRY_PREFIX, JOURNAL_LABEL, JOURNAL_VERSION, ORPHAN_LABEL, VERSION_KEY};
use jiff::Timestamp;
use outrigger_common::{
    cluster::{
        Key, Lease, Object,
        api::{Api, Selector},
        fingerprint,
    },
    migration,
    storage::{Bytes, ClaimRef, PersistentVolume, Phase, ReclaimPolicy},
};
use serde::{Deserialize, Serialize};

use crate::{
    cluster::{Claim, Loader, Lookup, Unread, View, Volume, size},
    diagnosis::delete_command,
    name::{Name, Resource},
    terminal::{BAD, BOLD, DOUBTFUL, GOOD, Progress, Terminal, Verdict, age},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Orphan {
    name: String,
    created: Timestamp,
    bytes: i64,
    former_claim: String,
    driver: String,
    volume_handle: String,
    command: Option<String>,
    /// Why there is no command.
    caution: Option<String>,
}

impl Orphan {
    /// None for one that a person has bound or given another policy.
    fn of(volume: PersistentVolume) -> Option<Self> {
        let PersistentVolume { metadata, spec, status } = volume.clone();
        let csi = migration::resolve(volume).map(|resolved| resolved.csi).unwrap_or_default();
        (spec.persistent_volume_reclaim_policy == ReclaimPolicy::Retain && status.phase != Phase::Bound).then(|| Self {
            command: None,
            caution: None,
            name: metadata.name,
            created: metadata.creation_timestamp.unwrap_or_default(),
            bytes: size(&spec.capacity).0,
            former_claim: spec.claim_ref.unwrap_or_default().key().to_string(),
            driver: csi.driver,
            volume_handle: csi.volume_handle,
        })
    }
}

/// The fields of an entry in the journal's format 1 that a person needs.
#[derive(Deserialize)]
struct Stored {
    intent: Intent,
}

#[derive(Deserialize)]
struct Intent {
    name: String,
    claim: ClaimRef,
    #[serde(default)]
    bytes: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
enum State {
    /// The claim is gone or has another PV.
    Abandoned,
    Unknown,
    /// The claim still waits for this volume, or has just got it.
    InProgress,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    volume: String,
    state: State,
    /// An entry records no time, but was written at or before this last write of its Lease.
    lease_written: Timestamp,
    bytes: i64,
    claim: String,
    #[serde(skip)]
    claim_uid: String,
    lease: Name,
    /// Only an abandoned entry has one.
    command: Option<String>,
}

impl Entry {
    fn all_of(Lease { metadata, spec }: &Lease, unread: &mut Vec<Unread>) -> Vec<Self> {
        let lease = Resource::Lease.named(&metadata.key());
        if let Some(version) = metadata.annotation(VERSION_KEY).filter(|version| *version != JOURNAL_VERSION) {
            unread.push(Unread {
                what: lease.to_string(),
                error: format!("its format version {version:?} is not {JOURNAL_VERSION}"),
            });
            return Vec::new();
        }
        let mut entries = Vec::new();
        for (key, json) in &metadata.annotations {
            let Some(uid) = key.strip_prefix(ENTRY_PREFIX) else { continue };
            match serde_json::from_str(json) {
                Ok(Stored { intent }) => entries.push(Self {
                    volume: intent.name,
                    state: State::Unknown,
                    lease_written: spec
                        .renew_time
                        .as_ref()
                        .map(|time| time.0)
                        .or(metadata.creation_timestamp)
                        .unwrap_or_default(),
                    bytes: intent.bytes,
                    claim: intent.claim.key().to_string(),
                    claim_uid: uid.into(),
                    lease: lease.clone(),
                    command: None,
                }),
                Err(error) => {
                    unread.push(Unread { what: format!("the entry {uid} of {lease}"), error: error.to_string() });
                }
            }
        }
        entries
    }

    fn state(&self, view: &mut View) -> State {
        let volume = Key::from(self.volume.as_str());
        let is_wanted = |claim: &Claim| {
            claim.meta.uid == fingerprint(&self.claim_uid) && claim.volume.as_ref().is_none_or(|bound| *bound == volume)
        };
        match view.get::<Claim>(&self.claim.as_str().into()) {
            Lookup::Found(claim) if is_wanted(claim) => State::InProgress,
            Lookup::Unknown => State::Unknown,
            // With a PV the volume is in sight, and the provisioner only has to drop the entry.
            Lookup::Found(_) | Lookup::Absent => match view.get::<Volume>(&volume) {
                Lookup::Found(_) => State::InProgress,
                Lookup::Absent => State::Abandoned,
                Lookup::Unknown => State::Unknown,
            },
        }
    }
}

#[derive(Serialize)]
struct Report {
    verdict: Verdict,
    orphans: Vec<Orphan>,
    entries: Vec<Entry>,
    unread: Vec<Unread>,
}

async fn labelled<O: Object + Send>(api: &Api, label: String, unread: &mut Vec<Unread>) -> Vec<O> {
    let (mut objects, mut progress) = (Vec::new(), Progress::new(O::KIND.plural));
    let selector = Selector { labels: Some(label), ..Selector::default() };
    let listed = api.list(O::KIND, &selector, |object| {
        progress.advance();
        match object.decode() {
            Ok(object) => objects.push(object),
            Err(error) => {
                let what = format!("{} {}", O::KIND.name, object.meta().unwrap_or_default().key());
                unread.push(Unread { what, error: error.to_string() });
            }
        }
    });
    if let Err(error) = listed.await {
        unread.push(Unread { what: O::KIND.plural.into(), error: error.to_string() });
    }
    objects
}

pub async fn run(api: &Api, namespace: &str, out: &mut Terminal) -> Verdict {
    let is_in_scope = |claim: &str| namespace.is_empty() || Key::from(claim).namespace() == namespace;
    let mut unread = Vec::new();
    // An entry turns into an orphan, so in this order a volume is never missed between the two lists.
    let leases = labelled::<Lease>(api, JOURNAL_LABEL.into(), &mut unread).await;
    let volumes = labelled(api, format!("{ORPHAN_LABEL}=true"), &mut unread).await;
    let mut orphans: Vec<_> =
        volumes.into_iter().filter_map(Orphan::of).filter(|it| is_in_scope(&it.former_claim)).collect();
    let mut entries: Vec<_> = leases.iter().flat_map(|lease| Entry::all_of(lease, &mut unread)).collect();
    entries.retain(|entry| is_in_scope(&entry.claim));

    let mut loader = Loader::new(api.clone());
    let judge = |view: &mut View| {
        let states: Vec<_> = entries.iter().map(|entry| entry.state(view)).collect();
        let names = orphans.iter().map(|orphan| Resource::Volume.named(&orphan.name.as_str().into()));
        let deletions: Vec<_> = names.map(|name| delete_command(view, &name)).collect();
        (states, deletions)
    };
    let ((states, deletions), more) = loader.answer(judge).await;
    unread.extend(more);
    for (orphan, deletion) in orphans.iter_mut().zip(deletions) {
        match deletion {
            Ok(command) => orphan.command = Some(command + &out.cluster_flags),
            Err(caution) => orphan.caution = Some(caution),
        }
    }
    for (entry, state) in entries.iter_mut().zip(states) {
        let removal = format!("{ENTRY_PREFIX}{}-", entry.claim_uid);
        entry.state = state;
        if state == State::Abandoned {
            entry.command = Some(entry.lease.kubectl("annotate", &[&removal]) + &out.cluster_flags);
        }
    }
    orphans.sort_by_key(|orphan| orphan.created);
    entries.sort_by_key(|entry| (entry.state, entry.lease_written));

    let has_problem = !orphans.is_empty() || entries.iter().any(|entry| entry.state == State::Abandoned);
    let report = Report { verdict: Verdict::of(has_problem, !unread.is_empty()), orphans, entries, unread };
    if out.wants_json {
        out.json(&report);
    } else {
        report.print(namespace, loader.now, out);
    }
    report.verdict
}

impl Report {
    fn print(&self, namespace: &str, now: Timestamp, out: &mut Terminal) {
        if !self.orphans.is_empty() {
            out.styled(BAD, format_args!("Orphan PVs ({})", self.orphans.len()));
            let row = |it: &Orphan| {
                [
                    it.name.clone(),
                    age(it.created, now),
                    Bytes(it.bytes).to_string(),
                    it.former_claim.clone(),
                    it.volume_handle.clone(),
                ]
            };
            let heads = ["NAME", "AGE", "SIZE", "FORMER CLAIM", "HANDLE"].map(String::from);
            out.table("  ", || [heads.clone()].into_iter().chain(self.orphans.iter().map(row)));
            out.line(
                "  Look at the data first, because a volume may have been used. Each command deletes one for good:",
            );
            for Orphan { name, command, caution, .. } in &self.orphans {
                command.iter().for_each(|command| out.line(format_args!("    {command}")));
                caution.iter().for_each(|caution| out.line(format_args!("  No command for {name}. {caution}")));
            }
            out.line("");
        }
        if !self.entries.is_empty() {
            out.styled(BOLD, format_args!("Unfinished journal entries ({})", self.entries.len()));
            let row = |it: &Entry| {
                let state = format!("{:?}", it.state);
                [it.volume.clone(), age(it.lease_written, now), Bytes(it.bytes).to_string(), it.claim.clone(), state]
            };
            let heads = ["VOLUME", "AGE AT LEAST", "SIZE", "CLAIM", "STATE"].map(String::from);
            out.table("  ", || [heads.clone()].into_iter().chain(self.entries.iter().map(row)));
            if self.entries.iter().any(|entry| entry.command.is_some()) {
                out.line("  Outrigger's provisioner settles an abandoned entry once it has the driver and the Secret.");
                out.line("  Otherwise find the volume in the storage. It may have been used, and a PV of another name");
                out.line("  may have its handle, so check both before you delete it there.");
                out.line("  Then stop the provisioner, and drop the entry:");
                self.entries
                    .iter()
                    .flat_map(|it| &it.command)
                    .for_each(|command| out.line(format_args!("    {command}")));
            }
            out.line("");
        }
        self.unread.iter().for_each(|unread| out.styled(DOUBTFUL, unread));
        let scope = if namespace.is_empty() { "the cluster".into() } else { format!("the namespace {namespace}") };
        match self.verdict {
            Verdict::Ok => out.styled(GOOD, format_args!("No orphan and no abandoned entry in {scope}.")),
            Verdict::Problem => out.line("Nothing has been deleted."),
            Verdict::Unknown => out.styled(DOUBTFUL, format_args!("Cannot tell whether {scope} has orphans.")),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::{
        cluster::Cluster,
        diagnosis::tests::fixtures::{NOW, World},
    };

    fn entries(uid: &str, volume: &str, version: &str) -> (Vec<Entry>, Vec<Unread>) {
        let entry = json!({"intent": {"name": volume, "claim": {"namespace": "ns", "name": "data"}}}).to_string();
        let annotations =
            json!({format!("{ENTRY_PREFIX}{uid}"): entry, format!("{ENTRY_PREFIX}x"): "{", VERSION_KEY: version});
        let mut unread = Vec::new();
        (Entry::all_of(&from_value(json!({"metadata": {"annotations": annotations}})).unwrap(), &mut unread), unread)
    }

    #[test]
    fn an_entry_is_abandoned_only_if_neither_its_claim_nor_a_pv_is_known_to_want_it() {
        for (cluster, uid, volume, expected) in [
            (World::pending().cluster(), "uid-data", "new", State::InProgress),
            (World::pending().cluster(), "earlier", "new", State::Abandoned),
            (World::running().cluster(), "uid-data", "pv", State::InProgress),
            (World::running().cluster(), "uid-data", "new", State::Abandoned),
            (World::running().without("PersistentVolumeClaim").cluster(), "uid-data", "pv", State::InProgress),
            (Cluster::default(), "uid-data", "new", State::Unknown),
        ] {
            assert_eq!(entries(uid, volume, "1").0[0].state(&mut View::new(&cluster, NOW)), expected, "{uid} {volume}");
        }
    }

    #[test]
    fn a_broken_entry_and_a_later_format_are_named() {
        let (found, unread) = entries("u", "v", "1");
        assert!(found.len() == 1 && unread[0].what.starts_with("the entry x"));
        let (found, unread) = entries("u", "v", "2");
        assert!(found.is_empty() && unread[0].error.contains("version"));
    }
}
