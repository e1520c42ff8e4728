//! Tables of what a reconcile does, from a cache that is current unless a case says otherwise.

use std::collections::BTreeMap;

use jiff::Timestamp;
use outrigger_common::{
    cluster::{Key, queue::Outcome, store::Synced},
    snapshot::{
        kind,
        names::{self, finalizer},
    },
};
use serde_json::{Value, json};

use super::*;
use crate::{
    family::Family,
    records::{Cache, Record, index},
    resource::Resource,
};

const SETTINGS: Settings =
    Settings { records_volume_mode: true, is_distributed: false, groups: GroupApi::Served(kind::GROUP.api_version) };
const SNAPSHOT: Resource = Resource::Snapshot(Family::Single);
const CONTENT: Resource = Resource::Content(Family::Single);
const CLASS: Resource = Resource::Class(Family::Single);
const TIME: &str = "2026-01-01T00:00:00Z";

/// At most one object of each kind.
#[derive(Clone)]
struct Objects(BTreeMap<Resource, Value>);

impl Objects {
    fn record(&self, resource: Resource) -> Option<Record> {
        self.0.get(&resource).map(|object| Record::decode(resource, object).unwrap())
    }

    fn key(&self, resource: Resource) -> Option<Key> {
        let meta = &self.0.get(&resource)?["metadata"];
        Some(Key::new(meta["namespace"].as_str().unwrap_or_default(), meta["name"].as_str()?))
    }

    /// Applies a merge patch. Null removes the object.
    fn with(mut self, resource: Resource, patch: &Value) -> Self {
        json_patch::merge(self.0.entry(resource).or_default(), patch);
        self.0.retain(|_, object| !object.is_null());
        self
    }

    fn without(self, resource: Resource) -> Self {
        self.with(resource, &Value::Null)
    }

    fn deleted(self, resource: Resource) -> Self {
        self.with(resource, &json!({"metadata": {"deletionTimestamp": TIME}}))
    }
}

impl Cache for Objects {
    fn get(&self, resource: Resource, key: &Key) -> Option<Record> {
        self.record(resource).filter(|_| self.key(resource).as_ref() == Some(key))
    }

    fn lookup(&self, resource: Resource, index_key: &Key) -> Vec<Key> {
        let has_key = self.record(resource).is_some_and(|record| index::keys_of(&record).contains(index_key));
        self.key(resource).filter(|_| has_key).into_iter().collect()
    }
}

/// A new snapshot, with its class, its claim and its PV.
fn requested() -> Objects {
    let named = |name, uid| json!({"namespace": "ns", "name": name, "uid": uid, "resourceVersion": "1"});
    let spec = json!({"source": {"persistentVolumeClaimName": "data"}, "volumeSnapshotClassName": "class"});
    let claim = json!({"metadata": named("data", "c"), "spec": {"volumeName": "pv"}, "status": {"phase": "Bound"}});
    let volume = json!({"claimRef": named("data", "c"), "csi": {"driver": "d", "volumeHandle": "id"}});
    Objects(BTreeMap::from([
        (SNAPSHOT, json!({"metadata": named("snap", "u"), "spec": spec})),
        (CLASS, json!({"metadata": {"name": "class"}, "driver": "d", "deletionPolicy": "Delete"})),
        (Resource::Claim, claim),
        (Resource::Volume, json!({"metadata": {"name": "pv"}, "spec": volume})),
    ]))
}

fn bound() -> Objects {
    let mut objects = requested();
    reconcile(&mut objects, None, SNAPSHOT);
    objects
}

fn ready() -> Objects {
    let mut objects = bound().with(CONTENT, &json!({"status": {"readyToUse": true, "creationTime": 1}}));
    reconcile(&mut objects, None, SNAPSHOT);
    reconcile(&mut objects, None, Resource::Claim);
    objects
}

/// A new snapshot, and the unbound content that it imports.
fn importing() -> Objects {
    let source = json!({"persistentVolumeClaimName": null, "volumeSnapshotContentName": "kept"});
    let spec = json!({
        "driver": "d",
        "deletionPolicy": "Delete",
        "source": {"snapshotHandle": "id"},
        "volumeSnapshotRef": {"namespace": "ns", "name": "snap"},
    });
    requested()
        .with(SNAPSHOT, &json!({"spec": {"source": source, "volumeSnapshotClassName": null}}))
        .with(CONTENT, &json!({"metadata": {"name": "kept", "uid": "k", "resourceVersion": "1"}, "spec": spec}))
}

/// Runs one reconcile against `api`, and lists its steps and the reasons of its Events. A `stale` cache never changes.
fn reconcile(api: &mut Objects, stale: Option<&Objects>, resource: Resource) -> String {
    let mut attempt = Attempt::new(resource.object(&stale.unwrap_or(api).key(resource).unwrap()));
    let mut trace = Vec::new();
    let name = |resource| format!("{resource:?}").replace("(Single)", "").to_lowercase();
    loop {
        let step = next(&SETTINGS, stale.unwrap_or(api), &attempt, Timestamp::UNIX_EPOCH);
        let reply = match &step {
            Step::Get(target) => {
                trace.push(format!("get {}", name(target.resource)));
                Reply::Object(api.get(target.resource, &target.key))
            }
            Step::Sync(resource, _) => {
                trace.push(format!("sync {}", name(*resource)));
                Reply::Synced(Synced::assume(()))
            }
            Step::Lock(..) => Reply::Locked,
            Step::ListClaims { .. } => panic!("no case makes a group"),
            Step::Write(Write { target, request, events, .. }) => {
                let deletion = json!({"metadata": {"deletionTimestamp": TIME}});
                let (verb, patch) = match request {
                    Request::Create(body) => ("create", body),
                    Request::Update(body) => ("update", body),
                    Request::Patch(body) => ("patch", body),
                    Request::PatchStatus(body) => ("status", body),
                    Request::Delete { .. } => ("delete", &deletion),
                };
                trace.push(format!("{verb} {}", name(target.resource)));
                if verb == "create" && api.0.contains_key(&target.resource) {
                    Reply::Conflict
                } else {
                    trace.extend(events.iter().map(|event| event.reason.to_owned()));
                    *api = api.clone().with(target.resource, patch);
                    Reply::Object(api.record(target.resource))
                }
            }
            Step::End(outcome, event) => {
                trace.extend(event.iter().map(|event| event.reason.to_owned()));
                let end = match outcome {
                    Outcome::Idle | Outcome::Done(_) => "end",
                    Outcome::Wait(_) | Outcome::InProgress(_) | Outcome::Later(_) => "wait",
                    Outcome::Retry | Outcome::RetryRateLimited => "retry",
                };
                return [&trace[..], &[end.to_owned()]].concat().join(", ");
            }
        };
        attempt.record(step, reply);
    }
}

#[track_caller]
fn check<const N: usize>(resource: Resource, cases: [(Objects, &str); N]) {
    for (number, (mut objects, expected)) in cases.into_iter().enumerate() {
        assert_eq!(reconcile(&mut objects, None, resource), expected, "case {number}");
    }
}

#[test]
fn a_content_is_created_after_everything_that_protects_it() {
    let default = json!({"metadata": {"annotations": {names::DEFAULT_CLASS: "true"}}});
    let classless = || requested().with(SNAPSHOT, &json!({"spec": {"volumeSnapshotClassName": null}}));
    let failure = "patch snapshot, get content, status snapshot, SnapshotContentCreationFailed, retry";
    let success = "patch snapshot, update claim, create content, CreatingSnapshot, status snapshot, wait";
    check(
        SNAPSHOT,
        [
            (requested(), &format!("get class, get claim, get volume, {success}")),
            (classless().with(CLASS, &default), &format!("get claim, get volume, sync class, {success}")),
            (
                classless(),
                "get claim, get volume, sync class, get content, status snapshot, SetDefaultSnapshotClassFailed, retry",
            ),
            (requested().without(CLASS), "get class, get content, status snapshot, GetSnapshotClassFailed, retry"),
            (requested().without(Resource::Claim), &format!("get class, get claim, {failure}")),
            (requested().deleted(Resource::Claim), &format!("get class, get claim, {failure}")),
            (requested().without(Resource::Volume), &format!("get class, get claim, get volume, {failure}")),
            (
                bound().without(CONTENT).deleted(Resource::Claim),
                "get class, get claim, get volume, get snapshot, create content, CreatingSnapshot, wait",
            ),
            (ready().without(CONTENT), "get content, status snapshot, SnapshotContentMissing, retry"),
            (ready().without(CLASS).without(Resource::Claim), "end"),
        ],
    );
}

#[test]
fn a_stale_cache_makes_no_second_content_and_reports_no_missing_one() {
    let mut api = ready().without(CONTENT);
    let trace = reconcile(&mut api, Some(&bound().without(CONTENT)), SNAPSHOT);
    assert!(trace.contains("SnapshotContentMissing") && !trace.contains("create"), "{trace}");
    assert_eq!(reconcile(&mut ready(), Some(&ready().without(CONTENT)), SNAPSHOT), "get content, end");
}

#[test]
fn a_time_and_a_size_are_copied_once() {
    let mut objects = bound();
    for (reported, size, time) in [
        (json!({"restoreSize": -1}), Value::Null, Value::Null),
        (json!({"restoreSize": 0, "creationTime": 1_999_999_999}), json!("0"), json!("1970-01-01T00:00:01Z")),
        (json!({"restoreSize": 1025, "creationTime": 5_000_000_000_u64}), json!("1025"), json!("1970-01-01T00:00:01Z")),
        (json!({"restoreSize": 2048}), json!("1025"), json!("1970-01-01T00:00:01Z")),
    ] {
        objects = objects.with(CONTENT, &json!({"status": reported}));
        reconcile(&mut objects, None, SNAPSHOT);
        let status = &objects.0[&SNAPSHOT]["status"];
        assert_eq!((&status["restoreSize"], &status["creationTime"]), (&size, &time));
    }
}

#[test]
fn a_content_is_deleted_after_its_mark_and_a_sync_of_the_claims() {
    let deleted = || ready().deleted(SNAPSHOT);
    let source = json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "snap"});
    let restoring = |phase| json!({"spec": {"dataSource": source}, "status": {"phase": phase}});
    let late = json!({"metadata": {"creationTimestamp": "2026-01-01T00:00:01Z"}});
    let deletion = "patch content, sync claim, patch snapshot, delete content, wait";
    check(
        SNAPSHOT,
        [
            (deleted().without(CLASS), deletion),
            (deleted().with(Resource::Claim, &restoring("Lost")), deletion),
            (
                deleted().with(Resource::Claim, &restoring("Pending")),
                "patch content, sync claim, SnapshotDeletePending, wait",
            ),
            (
                deleted().deleted(CONTENT).with(Resource::Claim, &restoring("Pending")),
                "sync claim, SnapshotDeletePending, wait",
            ),
            (deleted().with(Resource::Claim, &restoring("Pending")).with(Resource::Claim, &late), deletion),
            (deleted().deleted(CONTENT), "sync claim, get snapshot, patch content, patch snapshot, wait"),
            (
                deleted().with(CONTENT, &json!({"spec": {"deletionPolicy": "Retain"}})),
                "patch content, sync claim, get snapshot, patch snapshot, end",
            ),
            (
                deleted().with(CONTENT, &json!({"spec": {"volumeSnapshotRef": {"uid": "another"}}})),
                "get content, patch snapshot, end",
            ),
            (bound().deleted(SNAPSHOT).without(CONTENT), "get content, update claim, patch snapshot, end"),
            (deleted().without(CONTENT), "get content, patch snapshot, end"),
            (deleted().with(SNAPSHOT, &json!({"metadata": {"finalizers": ["theirs"]}})), "end"),
        ],
    );
}

#[test]
fn a_group_looks_for_restores_again_once_its_members_are_deleted() {
    let (group, content) = (Resource::Snapshot(Family::Group), Resource::Content(Family::Group));
    let meta = json!({"namespace": "ns", "name": "db", "uid": "g", "finalizers": [finalizer::GROUP]});
    let spec = json!({"deletionPolicy": "Delete", "volumeGroupSnapshotRef": meta});
    let with_owner = |uid| {
        let owner = json!({"apiVersion": kind::GROUP.api_version, "kind": kind::GROUP.name, "name": "db", "uid": uid});
        ready()
            .with(SNAPSHOT, &json!({"metadata": {"ownerReferences": [owner]}}))
            .with(content, &json!({"metadata": {"name": "groupsnapcontent-g"}, "spec": spec}))
            .with(group, &json!({"metadata": meta}))
            .deleted(group)
    };
    let (start, end) =
        ("sync snapshot, sync claim, get snapshot(group)", "patch content(group), delete content(group), wait");
    check(
        group,
        [
            (with_owner("g"), &format!("{start}, delete snapshot, sync claim, {end}")),
            (with_owner("of-an-earlier-group"), &format!("{start}, {end}")),
        ],
    );
}

#[test]
fn a_deleted_content_is_marked_only_if_it_is_retained_and_its_snapshot_is_gone() {
    let retained = || ready().with(CONTENT, &json!({"spec": {"deletionPolicy": "Retain"}}));
    let bare = || ready().with(CONTENT, &json!({"metadata": {"finalizers": null}}));
    check(
        CONTENT,
        [
            (bare(), "patch content, end"),
            (bare().with(CONTENT, &json!({"spec": {"volumeSnapshotRef": {"uid": null}}})), "end"),
            (retained().deleted(CONTENT), "end"),
            (retained().without(SNAPSHOT), "end"),
            (ready().without(SNAPSHOT), "get snapshot, SnapshotContentLeftBehind, end"),
            (retained().deleted(CONTENT).without(SNAPSHOT), "get snapshot, patch content, end"),
            (ready().deleted(CONTENT).without(SNAPSHOT), "get snapshot, SnapshotDeletePending, end"),
        ],
    );
}

#[test]
fn a_deletion_adds_no_finalizer_to_a_content_with_an_invalid_source() {
    for (source, finalizers) in [
        (json!({}), json!([names::CONTENT.finalizer])),
        (json!({"volumeHandle": null}), Value::Null),
        (json!({"snapshotHandle": "id"}), Value::Null),
    ] {
        let unprotected = json!({"metadata": {"finalizers": null}, "spec": {"source": source}});
        let mut objects = ready().with(CONTENT, &unprotected).deleted(SNAPSHOT);
        assert!(reconcile(&mut objects, None, SNAPSHOT).contains("delete content"));
        assert_eq!(objects.0[&CONTENT]["metadata"]["finalizers"], finalizers, "{source}");
    }
}

#[test]
fn binding_an_import_keeps_no_mark_and_no_readiness_from_an_earlier_binding() {
    let marked = json!({"metadata": {"annotations": {names::CONTENT.being_deleted: "yes"}}});
    let was_ready = json!({"status": {"boundVolumeSnapshotContentName": "kept", "readyToUse": true}});
    for (mut objects, warns) in [
        (importing(), false),
        (importing().with(CONTENT, &marked), false),
        (importing().with(SNAPSHOT, &was_ready), true),
    ] {
        let trace = reconcile(&mut objects, None, SNAPSHOT);
        let content = objects.record(CONTENT).and_then(Record::content).unwrap();
        let snapshot = objects.record(SNAPSHOT).and_then(Record::snapshot).unwrap();
        assert!(content.names(&snapshot) && !content.is_marked, "{trace}");
        assert!(!snapshot.is_ready() && snapshot.error.is_none(), "{trace}");
        assert_eq!(trace.contains("SnapshotContentMisbound"), warns, "{trace}");
    }
}

#[test]
fn an_imported_member_does_not_join_a_deleted_group_whose_content_was_retained() {
    let (group, content) = (Resource::Snapshot(Family::Group), Resource::Content(Family::Group));
    let meta = json!({"namespace": "ns", "name": "db", "uid": "g"});
    let status = json!({"volumeGroupSnapshotHandle": "group", "readyToUse": true});
    let spec = json!({"driver": "d", "volumeGroupSnapshotRef": meta});
    let unmarked = importing()
        .with(CONTENT, &json!({"status": status}))
        .with(content, &json!({"metadata": {"name": "old"}, "spec": spec, "status": status}));
    let mark = json!({"metadata": {"annotations": {names::GROUP_CONTENT.being_deleted: "yes"}}});
    let marked = unmarked.clone().with(content, &mark);
    for (mut objects, expected) in [
        (unmarked, json!("db")),
        (marked.clone().with(group, &json!({"metadata": meta})), json!("db")),
        (marked, Value::Null),
    ] {
        let trace = reconcile(&mut objects, None, SNAPSHOT);
        let status = &objects.0[&SNAPSHOT]["status"];
        assert_eq!((&status["readyToUse"], &status["volumeGroupSnapshotName"]), (&json!(true), &expected), "{trace}");
    }
}

#[test]
fn a_claim_is_held_only_for_a_snapshot_that_has_a_content_or_is_about_to() {
    let held = |objects: Objects| {
        objects.with(Resource::Claim, &json!({"metadata": {"finalizers": [finalizer::CLAIM]}, "newer": "field"}))
    };
    let failed = json!({"status": {"error": {"message": "no"}}});
    check(
        Resource::Claim,
        [
            (held(requested()), "end"),
            (bound().with(SNAPSHOT, &failed), "end"),
            (held(requested().with(SNAPSHOT, &failed)), "get content, update claim, end"),
            (bound().deleted(SNAPSHOT), "update claim, end"),
            (held(ready()), "update claim, end"),
        ],
    );
    let attempt = &mut Attempt::new(Resource::Claim.object(&"ns/data".into()));
    attempt.record(Step::Lock("ns/data".into(), Access::Exclusive), Reply::Locked);
    let step = next(&SETTINGS, &held(ready()), attempt, Timestamp::UNIX_EPOCH);
    let Step::Write(Write { request: Request::Update(claim), .. }) = step else { panic!("{step:?}") };
    assert_eq!((&claim["newer"], &claim["metadata"]["finalizers"]), (&json!("field"), &json!([])));
}

#[test]
fn a_write_that_never_sticks_ends_in_a_back_off() {
    let (cache, mut attempt) = (requested().without(CLASS), Attempt::new(SNAPSHOT.object(&"ns/snap".into())));
    for _ in 0..100 {
        let step = next(&SETTINGS, &cache, &attempt, Timestamp::UNIX_EPOCH);
        let target = match &step {
            Step::Get(target) | Step::Write(Write { target, .. }) => target.clone(),
            end => return assert_eq!(*end, Step::End(Outcome::RetryRateLimited, None)),
        };
        attempt.record(step, Reply::Object(cache.get(target.resource, &target.key)));
    }
    panic!("the reconcile does not end");
}
