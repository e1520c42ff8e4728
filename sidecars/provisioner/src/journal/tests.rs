use std::sync::Arc;

use outrigger_common::cluster::StringMap;
use serde_json::{from_value, json};

use super::{
    Entry, Recorded, Standing, proof,
    state::{MAX_ENTRIES, MAX_PER_NAMESPACE},
    testing::{JournalState, Leases, entry},
};
use crate::intent::topology::{Placement, Segments};

const FIRST: &str = "ns/journal-0";

fn with_one_entry() -> (Leases, JournalState, Entry) {
    let (mut leases, entry) = (Leases::default(), entry("a", 1));
    let mut state = leases.open("first");
    state.put(entry.clone(), true, None, true);
    assert_eq!((state.recorded(&entry.intent.key()), leases.commit(&mut state)), (None, 1));
    assert_eq!(state.recorded(&entry.intent.key()), Some(Recorded::Durably));
    (leases, state, entry)
}

/// Every later release must read this text, which has every field that release 0.1 wrote.
#[test]
fn version_1_is_read_whole_and_its_intent_is_written_back_the_same() {
    let mut text = json!({
        "abandonedAt": "2026-01-01T00:00:00Z",
        "intent": {
            "attributesClass": "fast", "bytes": 1024, "class": "c", "classUid": "cu", "countsWriters": true, "extraMetadata": true,
            "claim": {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "name": "data", "namespace": "a", "resourceVersion": "7", "uid": "u"},
            "inTree": true, "mutableParameters": {"iops": "9"}, "name": "pvc-u", "parameters": {"tier": ""}, "policy": "Delete",
            "placement": {"first": 1, "requisite": "f6052742bd9e48415c424019d689344e"},
            "secrets": {"nodeStage": {"name": "n", "namespace": "a"}, "provisioner": {"name": "p", "namespace": "a"}},
            "source": {"id": "snap", "kind": "Snapshot", "object": "a/s"},
            "usage": {"accessModes": ["ReadWriteOnce"], "fsType": "xfs", "mountOptions": ["ro"], "volumeMode": "Filesystem"},
        },
        "imported": true, "owner": "first", "proof": "h3H85S73dx0hxjobZw5rak5+GHbK7aUXrP/GmU5Lbhs=", "stale": true, "unclear": true, "unguarded": true,
    });
    let annotations: StringMap = from_value(json!({
        "journal.outrigger/version": "1",
        "entry.journal.outrigger/u": text.to_string(),
        "topology.journal.outrigger/f6052742bd9e48415c424019d689344e": "H4sIAAAAAAACA4uOjlaqys9LVdJRSlSKjdVBcJOA3FgApJef5B8AAAA=",
    }))
    .unwrap();
    let mut leases = Leases([(FIRST.into(), annotations)].into());
    let read = leases.shard(&FIRST.into()).unwrap().entries.remove(0);
    assert_eq!(Some(proof(&read.intent, "secret-uid")), read.proof);
    let request =
        format!("{:?}", read.intent.request(StringMap::new()).unwrap().accessibility_requirements.unwrap().preferred);
    assert_eq!(request, r#"[{"segments":{"zone":"b"}}, {"segments":{"zone":"a"}}]"#);

    let mut state = Leases::default().open("first");
    state.put(read, true, None, true);
    leases.commit(&mut state);
    for unused in ["abandonedAt", "stale", "unclear", "unguarded"] {
        text.as_object_mut().unwrap().remove(unused);
    }
    assert_eq!(leases.0[FIRST]["entry.journal.outrigger/u"], text.to_string());
}

#[test]
fn what_cannot_be_read_is_reported_and_kept() {
    let (mut leases, _, first) = with_one_entry();
    leases.0.get_mut(FIRST).unwrap().insert("entry.journal.outrigger/junk".into(), "{]".into());
    let newer: StringMap =
        from_value(json!({"journal.outrigger/version": "2", "entry.journal.outrigger/x": "?"})).unwrap();
    leases.0.insert("ns/journal-1".into(), newer.clone());
    assert!(leases.0.keys().all(|name| leases.shard(name).unwrap().problems.len() == 1));

    let mut state = leases.open("second");
    state.clear(&first.intent.key(), Some("first"));
    (0..400).for_each(|number| state.put(entry("b", number), true, None, true));
    leases.commit(&mut state);
    assert_eq!((&*leases.0[FIRST]["entry.journal.outrigger/junk"], &leases.0["ns/journal-1"]), ("{]", &newer));
    assert_eq!(leases.open("third").unsettled().count(), 400);
}

#[test]
fn an_unchanged_entry_costs_no_write_and_a_cleared_one_takes_its_lease_along() {
    let (mut leases, mut state, entry) = with_one_entry();
    let key = entry.intent.key();
    state.put(entry, true, Some("first"), true);
    assert_eq!((state.recorded(&key), leases.commit(&mut state)), (Some(Recorded::Durably), 0));
    state.clear(&key, None);
    assert_eq!((state.find(&key), leases.commit(&mut state), leases.0.len()), (None, 1, 0));
}

#[test]
fn an_own_entry_that_another_process_has_cleared_is_stored_again() {
    let (mut leases, mut first, entry) = with_one_entry();
    let (key, mut second) = (entry.intent.key(), leases.open("second"));
    second.clear(&key, Some("first"));
    leases.commit(&mut second);
    leases.show(&FIRST.into(), &mut first);
    leases.commit(&mut first);
    assert!(leases.open("third").find(&key).is_some_and(|found| found.is_foreign && !found.is_trusted));
}

#[test]
fn an_entry_changes_only_for_the_owner_that_was_seen() {
    let (mut leases, mut first, entry) = with_one_entry();
    let (key, mut second, mut third) = (entry.intent.key(), leases.open("second"), leases.open("third"));
    for state in [&mut second, &mut third] {
        state.put(entry.clone(), false, Some("first"), true);
    }
    leases.commit(&mut second);
    first.clear(&key, Some("first"));
    for loser in [&mut first, &mut third] {
        leases.show(&FIRST.into(), loser);
        assert_eq!((loser.recorded(&key), leases.commit(loser)), (Some(Recorded::Superseded), 0));
    }
    assert!(!second.find(&key).unwrap().is_trusted);
}

#[test]
fn the_journal_is_bounded_in_all_and_for_each_namespace() {
    let (mut leases, mut state, _) = with_one_entry();
    let mut fill = |namespace: &str| {
        (0..600).for_each(|number| state.put(entry(namespace, number), true, None, true));
        leases.commit(&mut state);
        leases.open("reader").unsettled().count()
    };
    assert_eq!(
        ["a", "b", "c", "d", "e"].map(&mut fill),
        [1, 2, 3, 4, 5].map(|count| MAX_ENTRIES.min(count * MAX_PER_NAMESPACE))
    );
    assert!(state.is_full() && state.recorded(&entry("e", 0).intent.key()) == Some(Recorded::InMemory));
}

#[test]
fn a_list_of_thousands_of_nodes_is_stored_once_and_no_lease_outgrows_its_limit() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut cluster = |nodes| {
        Segments::new(
            (0..nodes).map(|_| StringMap::from([("host".into(), format!("n-{:x}", random.u64(..)))]).into()).collect(),
        )
    };
    let (lists, mut leases) = ([5000, 5000, 5000, 5000, 40_000].map(&mut cluster), Leases::default());
    let mut state = leases.open("first");
    for (number, segments) in lists.iter().flat_map(|list| [list; 2]).enumerate() {
        let mut entry = entry("a", number);
        Arc::make_mut(&mut entry.intent).placement =
            Some(Placement { requisite: segments.digest.clone(), first: 0, segments: segments.clone() });
        state.put(entry, true, None, true);
    }
    leases.commit(&mut state);
    let size = |annotations: &StringMap| annotations.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>();
    assert!(leases.0.len() == 2 && leases.0.values().all(|annotations| size(annotations) < 256 * 1024));
    let lengths: Vec<_> = leases
        .open("reader")
        .unsettled()
        .map(|intent| intent.placement.as_ref().unwrap().segments.list.len())
        .collect();
    assert_eq!((lengths, state.recorded(&entry("a", 9).intent.key())), (vec![5000; 8], Some(Recorded::InMemory)));
}

#[test]
fn an_entry_that_returns_while_its_clearing_is_in_flight_is_stored_again() {
    let (mut leases, mut state, entry) = with_one_entry();
    let key = entry.intent.key();
    state.clear(&key, None);
    assert!(state.writes().remove(0).annotations.is_none());
    state.put(entry, true, None, true);
    assert_eq!(state.recorded(&key), None);
    leases.0.clear();
    leases.show(&FIRST.into(), &mut state);
    assert_eq!((state.recorded(&key), leases.commit(&mut state)), (None, 1));
    assert_eq!(state.recorded(&key), Some(Recorded::Durably));
}

/// Fills the namespace `a` with entries whose reconciles have ended with `standing`.
fn filled(standing: Standing) -> (Leases, JournalState) {
    let mut leases = Leases::default();
    let mut state = leases.open("first");
    for number in 0..MAX_PER_NAMESPACE {
        state.put(entry("a", number), true, None, true);
        state.set_standing(&entry("a", number).intent.key(), standing, true);
    }
    leases.commit(&mut state);
    (leases, state)
}

#[test]
fn refused_and_reported_entries_give_way_to_a_first_call() {
    for (standing, expected) in [
        (Standing::Refused, Recorded::Durably),
        (Standing::Reported, Recorded::Durably),
        (Standing::Open, Recorded::InMemory),
    ] {
        let (mut leases, mut state) = filled(standing);
        state.put(entry("a", 999), true, None, true);
        leases.commit(&mut state);
        assert_eq!(state.recorded(&entry("a", 999).intent.key()), Some(expected), "{standing:?}");
        assert_eq!(state.is_full(), expected == Recorded::InMemory);
        assert_eq!(leases.open("second").unsettled().count(), MAX_PER_NAMESPACE);
    }
}

#[test]
fn a_retry_displaces_nothing_until_its_call_is_open() {
    let (mut leases, mut state) = filled(Standing::Refused);
    state.put(entry("a", 999), true, None, true);
    leases.commit(&mut state);
    let stored = leases.open("second");
    let mut all = (0..MAX_PER_NAMESPACE).map(|number| entry("a", number));
    let displaced = all.find(|entry| stored.find(&entry.intent.key()).is_none()).unwrap();
    let key = displaced.intent.key();

    state.put(displaced, true, Some("first"), true);
    assert_eq!(leases.commit(&mut state), 0);
    assert!(state.set_standing(&key, Standing::Open, true));
    leases.commit(&mut state);
    assert_eq!(state.recorded(&key), Some(Recorded::Durably));
}

#[test]
fn only_refused_entries_leave_the_leases_when_the_term_ends() {
    for (standing, left) in [(Standing::Refused, 0), (Standing::Open, 1), (Standing::Reported, 1)] {
        let (mut leases, mut state, entry) = with_one_entry();
        state.set_standing(&entry.intent.key(), standing, true);
        state.close();
        leases.commit(&mut state);
        assert_eq!(leases.open("second").unsettled().count(), left, "{standing:?}");
        assert_eq!(state.take_unstored().len(), 1 - left);
    }
}

#[test]
fn a_refused_entry_follows_the_topology_only_for_another_node_or_an_open_call() {
    let placed = |zone: &str, node: &str| {
        let segments = Segments::new(vec![StringMap::from([("zone".into(), zone.into())]).into()]);
        let mut entry = entry("a", 1);
        let intent = Arc::make_mut(&mut entry.intent);
        intent.placement = Some(Placement { requisite: segments.digest.clone(), first: 0, segments });
        intent.node = Some(node.into());
        entry
    };
    let key = entry("a", 1).intent.key();
    let mut leases = Leases::default();
    let mut state = leases.open("first");
    for (zone, node, standing, writes) in [
        ("a", "n1", Standing::Refused, [1, 0]),
        ("b", "n1", Standing::Refused, [0, 0]),
        ("b", "n2", Standing::Refused, [1, 0]),
        ("c", "n2", Standing::Open, [0, 1]),
    ] {
        state.put(placed(zone, node), true, Some("first"), true);
        let before_call = leases.commit(&mut state);
        state.set_standing(&key, standing, true);
        assert_eq!([before_call, leases.commit(&mut state)], writes, "{zone} {node}");
    }
}

#[test]
fn a_new_entry_marks_that_of_an_earlier_claim_of_its_name_for_good() {
    let (mut leases, _, earlier) = with_one_entry();
    let key = earlier.intent.key();
    let mut second = leases.open("second");
    second.put(entry("b", 2), true, None, true);
    assert!(!second.is_name_reused(&key));

    let mut later = entry("a", 2);
    Arc::make_mut(&mut later.intent).claim.name.clone_from(&earlier.intent.claim.name);
    second.put(later.clone(), true, None, true);
    leases.commit(&mut second);
    assert!(second.find(&key).unwrap().is_foreign, "it still counts as open");
    second.put(earlier, false, Some("first"), true);
    leases.commit(&mut second);
    let third = leases.open("third");
    assert!(third.is_name_reused(&key) && !third.is_name_reused(&later.intent.key()));
}
