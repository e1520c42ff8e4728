//! Which objects a change concerns. Our own writes end no back-off, unless they change what is asked for.

use std::sync::Arc;

use outrigger_common::cluster::{Key, queue::Trigger, store::Change};

use crate::{
    family::Family,
    records::{Cache, Claim, Content, Record, Restores, Snapshot, Source, index},
    resource::{Resource, Target},
};

const SNAPSHOTS: Resource = Resource::Snapshot(Family::Single);
const GROUPS: Resource = Resource::Snapshot(Family::Group);
const CONTENTS: Resource = Resource::Content(Family::Single);
const GROUP_CONTENTS: Resource = Resource::Content(Family::Group);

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
            if let Some(gone) = old.as_ref().filter(|old| new.as_ref().is_none_or(|new| new.meta.uid != old.meta.uid)) {
                woken.list.push((gone.content_target(), Trigger::Enqueue));
            }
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
        Resource::Volume | Resource::Node => {}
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
        self.add_source_claim(snapshot);
        self.restore_changed(snapshot);
    }

    fn content_changed(&mut self, content: &Content) {
        let snapshots = Resource::Snapshot(content.family);
        self.add(snapshots, &content.snapshot, Trigger::ResetBackoff);
        self.add_by_index(snapshots, &index::importing(&content.meta.key), Trigger::ResetBackoff);
        if let Some(snapshot) = self.cache.get(snapshots, &content.snapshot).and_then(Record::snapshot) {
            self.add_source_claim(&snapshot);
            if let Some(membership) = &snapshot.membership {
                self.add(GROUPS, &membership.group, Trigger::Enqueue);
            }
        }
        if let Some(handle) = content.group_handle().filter(|_| content.family == Family::Group) {
            for member in self.contents(CONTENTS, &index::handle(&content.driver, handle)) {
                self.add(SNAPSHOTS, &member.snapshot, Trigger::Enqueue);
            }
        }
        self.add_deletions_of_the_same_data(content);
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
        match old.map(|claim| &claim.restores) {
            None | Some(Restores::Nothing) => {}
            Some(Restores::Snapshot(restored)) => {
                self.add(SNAPSHOTS, restored, Trigger::Enqueue);
                let Some(snapshot) = self.cache.get(SNAPSHOTS, restored).and_then(Record::snapshot) else { return };
                if let Some(membership) = &snapshot.membership {
                    self.add(GROUPS, &membership.group, Trigger::Enqueue);
                }
                self.restore_changed(&snapshot);
            }
            Some(Restores::Unknown) => {
                self.add_by_index(SNAPSHOTS, &index::deleting(), Trigger::Enqueue);
                self.add_by_index(GROUPS, &index::deleting(), Trigger::Enqueue);
            }
        }
    }

    /// A restore from `snapshot` may have ended.
    fn restore_changed(&mut self, snapshot: &Snapshot) {
        let Target { resource, key } = snapshot.content_target();
        if let Some(content) = self.cache.get(resource, &key).and_then(Record::content) {
            self.add_deletions_of_the_same_data(&content);
        }
    }

    /// The other snapshots and the groups whose deletion may wait for a restore from this content's snapshot.
    fn add_deletions_of_the_same_data(&mut self, content: &Content) {
        let Some(handle) = content.handle.as_deref().filter(|_| content.family == Family::Single) else { return };
        let index_key = index::with_snapshot(&content.driver, handle);
        let singles = self.contents(CONTENTS, &index_key);
        let mut holders = self.contents(GROUP_CONTENTS, &index_key);
        for group in singles.iter().filter_map(|single| single.group_handle()).chain(content.group_handle()) {
            holders.extend(self.contents(GROUP_CONTENTS, &index::handle(&content.driver, group)));
        }
        holders.extend(singles.into_iter().filter(|single| single.meta.key != content.meta.key));
        for holder in holders {
            let resource = Resource::Snapshot(holder.family);
            let snapshot = self.cache.get(resource, &holder.snapshot).and_then(Record::snapshot);
            if snapshot.is_some_and(|snapshot| snapshot.meta.is_deleting) {
                self.add(resource, &holder.snapshot, Trigger::Enqueue);
            }
        }
    }

    /// The claim that an unready snapshot may have held.
    fn add_source_claim(&mut self, snapshot: &Snapshot) {
        if let Source::Claim(claim) = &snapshot.source
            && !snapshot.is_ready()
            && self.cache.get(Resource::Claim, claim).and_then(Record::claim).is_some_and(|claim| claim.is_held())
        {
            self.add(Resource::Claim, claim, Trigger::Enqueue);
        }
    }

    fn contents(&self, resource: Resource, index_key: &Key) -> Vec<Arc<Content>> {
        let keys = self.cache.lookup(resource, index_key);
        keys.iter().filter_map(|key| self.cache.get(resource, key)?.content()).collect()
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
