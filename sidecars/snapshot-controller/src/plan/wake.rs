//! Which objects a change concerns. Our own writes end no back-off, unless they change what is asked for.

use outrigger_common::cluster::{Key, queue::Trigger, store::Change};

use crate::{
    family::Family,
    records::{Cache, Claim, Content, Record, Snapshot, Source, index},
    resource::{Resource, Target},
};

const SNAPSHOTS: Resource = Resource::Snapshot(Family::Single);
const GROUPS: Resource = Resource::Snapshot(Family::Group);

/// The objects to reconcile after `change`, which `cache` already shows.
pub fn wake(cache: &dyn Cache, resource: Resource, change: &Change<Record>) -> Vec<(Target, Trigger)> {
    let mut woken = Woken { cache, list: Vec::new() };
    let records = [change.old.clone(), change.new.clone()];
    match resource {
        Resource::Snapshot(_) => {
            let [old, new] = records.map(|record| record?.snapshot());
            let is_same_request = old.as_ref().zip(new.as_ref()).is_some_and(|(old, new)| {
                (&old.meta.uid, old.meta.is_deleting, &old.source, &old.class, old.retry_request)
                    == (&new.meta.uid, new.meta.is_deleting, &new.source, &new.class, new.retry_request)
            });
            woken.add(resource, &change.key, if is_same_request { Trigger::Enqueue } else { Trigger::ResetBackoff });
            for snapshot in old.iter().chain(&new) {
                woken.snapshot_changed(snapshot);
            }
        }
        Resource::Content(_) => {
            woken.add(resource, &change.key, Trigger::ResetBackoff);
            for content in records.into_iter().filter_map(|record| record?.content()) {
                woken.content_changed(&content);
            }
        }
        Resource::Class(family) => {
            for index_key in [index::with_class(change.key.as_str()), index::without_class()] {
                woken.add_by_index(Resource::Snapshot(family), &index_key, Trigger::ResetBackoff);
            }
        }
        Resource::Claim => {
            let [old, new] = records.map(|record| record?.claim());
            woken.claim_changed(&change.key, old.as_deref(), new.as_deref());
        }
        // A group holds a claim whose PV is not cached, in case that is one of its volumes.
        Resource::Volume => {
            if let Some(claim) = change.new.clone().and_then(Record::volume).and_then(|volume| volume.claim.clone()) {
                woken.add_if_held(&claim);
            }
        }
        Resource::Node => {}
    }
    woken.list
}

struct Woken<'a> {
    cache: &'a dyn Cache,
    list: Vec<(Target, Trigger)>,
}

impl Woken<'_> {
    fn snapshot_changed(&mut self, snapshot: &Snapshot) {
        let key = &snapshot.meta.key;
        self.add_by_index(Resource::Content(snapshot.family), &index::deleted_content_of(key), Trigger::Enqueue);
        if let Some(membership) = &snapshot.membership {
            self.add(GROUPS, &membership.group, Trigger::Enqueue);
        }
        if snapshot.family == Family::Group {
            self.add_by_index(SNAPSHOTS, &index::member_of(key), Trigger::Enqueue);
        }
        self.add_source_claims(snapshot);
    }

    fn content_changed(&mut self, content: &Content) {
        let snapshots = Resource::Snapshot(content.family);
        self.add(snapshots, &content.snapshot, Trigger::ResetBackoff);
        self.add_by_index(snapshots, &index::importing(&content.meta.key), Trigger::ResetBackoff);
        if let Some(snapshot) = self.cache.get(snapshots, &content.snapshot).and_then(Record::snapshot) {
            self.add_source_claims(&snapshot);
        }
        if let Some(handle) = content.group_handle().filter(|_| content.family == Family::Group) {
            let contents = Resource::Content(Family::Single);
            for name in self.cache.lookup(contents, &index::handle(&content.driver, handle)) {
                if let Some(member) = self.cache.get(contents, &name).and_then(Record::content) {
                    self.add(SNAPSHOTS, &member.snapshot, Trigger::Enqueue);
                }
            }
        }
    }

    fn claim_changed(&mut self, key: &Key, old: Option<&Claim>, new: Option<&Claim>) {
        if old.into_iter().chain(new).any(Claim::is_held) {
            self.add(Resource::Claim, key, Trigger::Enqueue);
        }
        // A claim that has no record is bound, or does not exist.
        let [before, after] =
            [old, new].map(|claim| claim.map_or((false, None), |claim| (claim.volume.is_none(), claim.labels)));
        if before != after {
            self.add_by_index(SNAPSHOTS, &index::taken_of(key), Trigger::ResetBackoff);
            self.add_by_index(GROUPS, &index::selecting_in(key.namespace()), Trigger::ResetBackoff);
        }
        if let Some(restored) = old.and_then(|claim| claim.restores.as_ref()) {
            self.add(SNAPSHOTS, restored, Trigger::Enqueue);
            let snapshot = self.cache.get(SNAPSHOTS, restored).and_then(Record::snapshot);
            if let Some(membership) = snapshot.as_ref().and_then(|snapshot| snapshot.membership.as_ref()) {
                self.add(GROUPS, &membership.group, Trigger::Enqueue);
            }
        }
    }

    /// The claims that an unready snapshot may have held.
    fn add_source_claims(&mut self, snapshot: &Snapshot) {
        match &snapshot.source {
            _ if snapshot.is_ready() => {}
            Source::Claim(claim) => self.add_if_held(claim),
            Source::Selector(_) => {
                self.add_by_index(Resource::Claim, &index::held_in(snapshot.meta.key.namespace()), Trigger::Enqueue);
            }
            Source::Content(_) | Source::Member | Source::Invalid => {}
        }
    }

    fn add_if_held(&mut self, claim: &Key) {
        if self.cache.get(Resource::Claim, claim).and_then(Record::claim).is_some_and(|claim| claim.is_held()) {
            self.add(Resource::Claim, claim, Trigger::Enqueue);
        }
    }

    fn add_by_index(&mut self, resource: Resource, index_key: &Key, trigger: Trigger) {
        for key in self.cache.lookup(resource, index_key) {
            self.list.push((Target { resource, key }, trigger));
        }
    }

    fn add(&mut self, resource: Resource, key: &Key, trigger: Trigger) {
        self.list.push((resource.object(key), trigger));
    }
}
