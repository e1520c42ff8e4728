//! Upstream's metrics: how long a snapshot takes to be cut, to become ready, and to go.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use metrics::{gauge, histogram};
use outrigger_common::process::metrics::Family as Metric;
use tokio::time::Instant;

use crate::{
    family::Family,
    records::{Cache, Record, Snapshot},
    resource::{Resource, Target},
};

const DURATION: &str = "snapshot_controller_operation_total_seconds";
const IN_FLIGHT: &str = "snapshot_controller_operations_in_flight";
const BUCKETS: &[f64] = &[0.1, 0.25, 0.5, 1., 2.5, 5., 10., 15., 30., 60., 120., 300., 600.];

pub const METRICS: &[Metric] = &[
    Metric::histogram(DURATION, "Time from this process's first sight of a request to its end.", BUCKETS),
    Metric::gauge(IN_FLIGHT, "Operations that have begun and not ended. A new snapshot has two."),
];

/// The operations of one snapshot, in the order of [`Open::since`].
const NAMES: [&str; 3] = ["CreateSnapshot", "CreateSnapshotAndReady", "DeleteSnapshot"];
const GROUP_NAMES: [&str; 3] = ["CreateGroupSnapshot", "CreateGroupSnapshotAndReady", "DeleteGroupSnapshot"];

/// The operations that have begun and not ended. A settled snapshot takes no room.
#[derive(Default)]
pub struct Operations {
    open: BTreeMap<Target, Open>,
    in_flight: u32,
}

struct Open {
    uid: Box<str>,
    names: [&'static str; 3],
    /// It is noted early, because the content is gone when a deletion ends.
    driver: Option<Arc<String>>,
    is_imported: bool,
    since: [Option<Instant>; 3],
}

#[derive(Debug, PartialEq)]
pub struct Finished {
    name: &'static str,
    status: &'static str,
    driver: String,
    is_imported: bool,
    duration: Duration,
}

pub fn show_in_flight(count: u32) {
    gauge!(IN_FLIGHT).set(count);
}

impl Operations {
    /// Takes note of a snapshot as it now stands, or of its absence, and gives the operations that this ends.
    pub fn observe(
        &mut self,
        cache: &dyn Cache,
        target: &Target,
        snapshot: Option<&Snapshot>,
        now: Instant,
    ) -> Vec<Finished> {
        let (mut open, mut finished) = (self.open.remove(target), Vec::new());
        if let Some(mut gone) = open.take_if(|open| snapshot.is_none_or(|snapshot| snapshot.meta.uid != open.uid)) {
            for (operation, status) in ["cancel", "cancel", "success"].into_iter().enumerate() {
                finished.extend(self.end(&mut gone, operation, status, now));
            }
        }
        let Some(snapshot) = snapshot else { return finished };
        let mut open = open.unwrap_or_else(|| Open {
            uid: snapshot.meta.uid.clone(),
            names: if snapshot.family == Family::Group { GROUP_NAMES } else { NAMES },
            driver: None,
            is_imported: snapshot.is_imported(),
            since: [None; 3],
        });
        open.driver = driver_of(cache, snapshot).or(open.driver);
        let is_deleting = snapshot.meta.is_deleting;
        for (operation, is_done) in [snapshot.is_cut(), snapshot.is_ready()].into_iter().enumerate() {
            if is_done {
                finished.extend(self.end(&mut open, operation, "success", now));
            } else if !is_deleting {
                self.begin(&mut open.since[operation], now);
            }
        }
        if is_deleting {
            self.begin(&mut open.since[2], now);
        }
        if open.since.iter().any(Option::is_some) {
            self.open.insert(target.clone(), open);
        }
        finished
    }

    pub fn publish(&self, finished: &[Finished]) {
        show_in_flight(self.in_flight);
        for Finished { name, status, driver, is_imported, duration } in finished {
            histogram!(
                DURATION,
                "driver_name" => driver.clone(),
                "operation_name" => *name,
                "operation_status" => *status,
                "snapshot_type" => if *is_imported { "pre-provisioned" } else { "dynamic" },
            )
            .record(*duration);
        }
    }

    fn begin(&mut self, since: &mut Option<Instant>, now: Instant) {
        self.in_flight += u32::from(since.is_none());
        since.get_or_insert(now);
    }

    fn end(&mut self, open: &mut Open, operation: usize, status: &'static str, now: Instant) -> Option<Finished> {
        let duration = now - open.since[operation].take()?;
        self.in_flight -= 1;
        let driver = open.driver.as_deref().map_or("unknown", String::as_str).into();
        Some(Finished { name: open.names[operation], status, driver, is_imported: open.is_imported, duration })
    }
}

/// A replica that has lost the Lease has no operations.
impl Drop for Operations {
    fn drop(&mut self) {
        gauge!(IN_FLIGHT).decrement(self.in_flight);
    }
}

fn driver_of(cache: &dyn Cache, snapshot: &Snapshot) -> Option<Arc<String>> {
    let target = snapshot.content_target();
    if let Some(content) = cache.get(target.resource, &target.key).and_then(Record::content) {
        return Some(content.driver.clone());
    }
    let class = cache.get(Resource::Class(snapshot.family), &snapshot.class.as_deref()?.as_str().into())?.class()?;
    Some(Arc::new(class.driver.clone()))
}

#[cfg(test)]
mod tests {
    use outrigger_common::{cluster::Key, snapshot::VolumeGroupSnapshot};
    use serde_json::{Value, from_value, json};

    use super::*;

    struct Empty;

    impl Cache for Empty {
        fn get(&self, _: Resource, _: &Key) -> Option<Record> {
            None
        }

        fn lookup(&self, _: Resource, _: &Key) -> Vec<Key> {
            Vec::new()
        }
    }

    #[test]
    fn a_cancelled_create_has_its_own_duration_and_leaves_nothing_in_flight() {
        let (mut operations, start) = (Operations::default(), Instant::now());
        let mut observe = |second: u64, object: Option<Value>| {
            let group = object.map(|object| Snapshot::from(from_value::<VolumeGroupSnapshot>(object).unwrap()));
            let (target, now) =
                (Resource::Snapshot(Family::Group).object(&"g".into()), start + Duration::from_secs(second));
            let finished = operations.observe(&Empty, &target, group.as_ref(), now);
            let finished: Vec<_> = finished.iter().map(|it| (it.name, it.status, it.duration.as_secs())).collect();
            (finished, operations.in_flight)
        };
        let cut = json!({"creationTime": "2026-01-01T00:00:00Z"});
        let deleted = json!({"deletionTimestamp": "2026-01-01T00:00:00Z"});
        assert_eq!(observe(0, Some(json!({}))), (vec![], 2));
        assert_eq!(observe(2, Some(json!({"status": cut}))), (vec![("CreateGroupSnapshot", "success", 2)], 1));
        assert_eq!(observe(7, Some(json!({"metadata": deleted, "status": cut}))), (vec![], 2));
        let ends = vec![("CreateGroupSnapshotAndReady", "cancel", 10), ("DeleteGroupSnapshot", "success", 3)];
        assert_eq!(observe(10, None), (ends, 0));
    }
}
