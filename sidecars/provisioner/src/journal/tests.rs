use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use outrigger_common::cluster::Labels;
use serde_json::{from_value, json};

use super::{
    Entry, Recorded, STALE_AFTER,
    book::{MAX_ENTRIES, MAX_PER_NAMESPACE},
    proof,
    testing::{Leases, entry},
};
use crate::intent::topology::{Placement, Segments};

const NOW: Timestamp = Timestamp::UNIX_EPOCH;
const FIRST: &str = "ns/journal-0";

fn with_one_entry() -> (Leases, super::book::Book, Entry) {
    let (mut leases, entry) = (Leases::default(), entry("a", 1));
    let mut book = leases.open("first");
    book.put(entry.clone(), true, None, true);
    assert_eq!((book.recorded(&entry.intent.key()), leases.commit(&mut book, NOW)), (None, 1));
    assert_eq!(book.recorded(&entry.intent.key()), Some(Recorded::Durably));
    (leases, book, entry)
}

/// Every later release must pass this with the text unchanged.
#[test]
fn version_1_is_read_whole_and_written_back_the_same() {
    let text = json!({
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
    let annotations: Labels = from_value(json!({
        "journal.outrigger/version": "1",
        "entry.journal.outrigger/u": text.to_string(),
        "topology.journal.outrigger/f6052742bd9e48415c424019d689344e": "H4sIAAAAAAACA4uOjlaqys9LVdJRSlSKjdVBcJOA3FgApJef5B8AAAA=",
    }))
    .unwrap();
    let mut leases = Leases([(FIRST.into(), (annotations.clone(), NOW))].into());
    let read = leases.shard(&FIRST.into()).unwrap().entries.remove(0);
    assert_eq!(Some(proof(&read.intent, "secret-uid")), read.proof);
    let request =
        format!("{:?}", read.intent.request(Labels::new()).unwrap().accessibility_requirements.unwrap().preferred);
    assert_eq!(request, r#"[{"segments":{"zone":"b"}}, {"segments":{"zone":"a"}}]"#);

    let mut book = Leases::default().open("first");
    book.put(read, true, None, true);
    leases.commit(&mut book, NOW);
    assert_eq!(leases.0[FIRST].0["entry.journal.outrigger/u"], annotations["entry.journal.outrigger/u"]);
}

#[test]
fn what_cannot_be_read_is_reported_and_kept() {
    let (mut leases, _, first) = with_one_entry();
    leases.0.get_mut(FIRST).unwrap().0.insert("entry.journal.outrigger/junk".into(), "{]".into());
    let newer: Labels =
        from_value(json!({"journal.outrigger/version": "2", "entry.journal.outrigger/x": "?"})).unwrap();
    leases.0.insert("ns/journal-1".into(), (newer.clone(), NOW));
    assert!(leases.0.keys().all(|name| leases.shard(name).unwrap().problems.len() == 1));

    let mut book = leases.open("second");
    book.clear(&first.intent.key(), Some("first"));
    (0..400).for_each(|number| book.put(entry("b", number), true, None, true));
    leases.commit(&mut book, NOW + STALE_AFTER);
    assert_eq!((&*leases.0[FIRST].0["entry.journal.outrigger/junk"], &leases.0["ns/journal-1"].0), ("{]", &newer));
    assert_eq!(leases.open("third").unsettled().count(), 400);
}

#[test]
fn a_pv_is_held_until_the_clearing_is_committed() {
    let (mut leases, mut book, entry) = with_one_entry();
    book.clear(&entry.intent.key(), None);
    assert_eq!((book.find(&entry.intent.key(), NOW), book.holder("pvc-1", NOW)), (None, Some(entry.intent.key())));
    leases.commit(&mut book, NOW);
    assert_eq!((book.holder("pvc-1", NOW), leases.0.len()), (None, 0));
}

#[test]
fn an_entry_goes_stale_only_when_nobody_renews_it_and_then_stays_so() {
    let (mut leases, mut book, entry) = with_one_entry();
    let (key, minutes) = (entry.intent.key(), |count| NOW + SignedDuration::from_mins(count));
    assert_eq!([4, 10, 20].map(|at| leases.commit(&mut book, minutes(at))), [0, 1, 1]);
    let is_stale = |leases: &Leases, at| leases.open("next").find(&key, minutes(at)).unwrap().entry.stale;
    assert_eq!([34, 35, 5].map(|at| is_stale(&leases, at)), [false, true, true]);
    leases.commit(&mut leases.open("second"), minutes(35));
    assert!(is_stale(&leases, 35) && leases.open("third").holder("pvc-1", minutes(35)).is_none());
}

#[test]
fn an_entry_is_doubted_after_blind_work_or_without_a_finalizer_or_once_another_has_cleared_it() {
    let (mut leases, mut first, entry) = with_one_entry();
    let key = entry.intent.key();
    let mut blind = Leases::default().open("blind");
    blind.is_blind = true;
    leases.show(&FIRST.into(), &mut blind);
    assert!(blind.find(&key, NOW).unwrap().entry.stale);

    first.put(Entry { unguarded: true, ..entry }, true, None, true);
    leases.commit(&mut first, NOW);
    let mut second = leases.open("second");
    assert!(!first.find(&key, NOW).unwrap().entry.stale && second.find(&key, NOW).unwrap().entry.stale);

    second.clear(&key, Some("first"));
    leases.commit(&mut second, NOW);
    leases.show(&FIRST.into(), &mut first);
    assert!(first.find(&key, NOW).unwrap().entry.stale && leases.commit(&mut first, NOW) == 0);
}

#[test]
fn an_entry_changes_only_for_the_owner_that_was_seen() {
    let (mut leases, mut first, entry) = with_one_entry();
    let (key, mut second, mut third) = (entry.intent.key(), leases.open("second"), leases.open("third"));
    for book in [&mut second, &mut third] {
        book.put(entry.clone(), false, Some("first"), true);
    }
    leases.commit(&mut second, NOW);
    first.clear(&key, Some("first"));
    for loser in [&mut first, &mut third] {
        leases.show(&FIRST.into(), loser);
        assert_eq!((loser.recorded(&key), leases.commit(loser, NOW)), (Some(Recorded::Superseded), 0));
    }
    assert!(!second.find(&key, NOW).unwrap().is_trusted);
}

#[test]
fn the_journal_is_bounded_in_all_and_for_each_namespace() {
    let (mut leases, mut book, _) = with_one_entry();
    let mut fill = |namespace: &str| {
        (0..600).for_each(|number| book.put(entry(namespace, number), true, None, true));
        leases.commit(&mut book, NOW);
        leases.open("reader").unsettled().count()
    };
    assert_eq!(
        ["a", "b", "c", "d", "e"].map(&mut fill),
        [1, 2, 3, 4, 5].map(|count| MAX_ENTRIES.min(count * MAX_PER_NAMESPACE))
    );
    assert!(book.is_full && book.recorded(&entry("e", 0).intent.key()) == Some(Recorded::InMemory));
}

#[test]
fn a_list_of_thousands_of_nodes_is_stored_once_and_no_lease_outgrows_its_limit() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut cluster = |nodes| {
        Segments::new(
            (0..nodes).map(|_| Labels::from([("host".into(), format!("n-{:x}", random.u64(..)))]).into()).collect(),
        )
    };
    let (lists, mut leases) = ([5000, 5000, 5000, 5000, 40_000].map(&mut cluster), Leases::default());
    let mut book = leases.open("first");
    for (number, segments) in lists.iter().flat_map(|list| [list; 2]).enumerate() {
        let mut entry = entry("a", number);
        Arc::make_mut(&mut entry.intent).placement =
            Some(Placement { requisite: segments.digest.clone(), first: 0, segments: segments.clone() });
        book.put(entry, true, None, true);
    }
    leases.commit(&mut book, NOW);
    let size = |annotations: &Labels| annotations.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>();
    assert!(leases.0.len() == 2 && leases.0.values().all(|(annotations, _)| size(annotations) < 256 * 1024));
    let lengths: Vec<_> = leases
        .open("reader")
        .unsettled()
        .map(|intent| intent.placement.as_ref().unwrap().segments.list.len())
        .collect();
    assert_eq!((lengths, book.recorded(&entry("a", 9).intent.key())), (vec![5000; 8], Some(Recorded::InMemory)));
}

#[test]
fn an_entry_that_returns_while_its_clearing_is_in_flight_is_stored_again() {
    let (mut leases, mut book, entry) = with_one_entry();
    let key = entry.intent.key();
    book.clear(&key, None);
    assert!(book.writes(NOW).remove(0).annotations.is_none());
    book.put(entry, true, None, true);
    assert_eq!(book.recorded(&key), None);
    leases.0.clear();
    leases.show(&FIRST.into(), &mut book);
    assert_eq!((book.recorded(&key), leases.commit(&mut book, NOW)), (None, 1));
    assert!(book.recorded(&key) == Some(Recorded::Durably) && !book.find(&key, NOW).unwrap().entry.stale);
}
