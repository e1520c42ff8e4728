//! Tables of small clusters, each with the cause that must be found in it.

mod cases;
pub mod fixtures;

use std::time::Duration;

use self::fixtures::{NOW, World};
use super::{Blocker, cause, diagnose, finalizer};
use crate::{
    cluster::{Cluster, Read, View},
    name::{Name, Resource},
};

fn blocker(cluster: &Cluster, subject: &str) -> (Option<Blocker>, Vec<Read>) {
    let mut view = View::new(cluster, NOW);
    let blocker = diagnose(&mut view, &Name::parse(&[subject.into()], "ns").unwrap());
    (blocker, view.wanted.into_iter().collect())
}

#[test]
fn each_cluster_gives_its_cause_and_every_cause_has_a_cluster() {
    let cases = cases::all();
    for (row, (world, subject, expected, part)) in cases.iter().enumerate() {
        let (found, wanted) = blocker(&world.cluster(), subject);
        let shown = serde_json::to_string(&found).unwrap();
        assert_eq!(found.map_or("", |blocker| blocker.cause.id), *expected, "row {row}: {shown}");
        assert!(shown.contains(part) && wanted.is_empty(), "row {row} lacks {part:?}: {shown}");
    }
    for cause in cause::ALL {
        assert!(cases.iter().any(|case| case.2 == cause.id), "no row gives {}", cause.id);
        assert!(include_str!("../../../../../docs/plugin.md").contains(&format!("`{}`", cause.id)), "{}", cause.id);
    }
}

/// Advice such as removing a finalizer rests on an absence, so a refused read must never pass for one.
#[test]
fn what_cannot_be_read_is_named_and_is_never_taken_for_missing() {
    let rests_on = |id| match id {
        "NodeGone" | "NodeGoneNotFound" => Some(Resource::Node),
        "SecretMissing" => Some(Resource::Secret),
        "DriverNotInstalled" | "DriverNotOnNode" => Some(Resource::CsiNode),
        "VolumeMissing" => Some(Resource::Volume),
        "ClaimMissing" => Some(Resource::Claim),
        "WaitsForPod" => Some(Resource::Pod),
        "NoLeader" => Some(Resource::Lease),
        _ => None,
    };
    for (row, (world, subject, expected, _)) in cases::all().iter().enumerate() {
        for resource in Resource::ALL {
            let (found, wanted) = blocker(&world.cluster_but(Some(resource)), subject);
            let found = found.map_or("", |blocker| blocker.cause.id);
            assert_ne!(rests_on(found), Some(resource), "row {row} gives {found}");
            let is_named = wanted == [Read::List(resource, String::new())];
            assert!(found == *expected || is_named, "row {row} gives {found:?} without {resource:?}");
        }
    }
}

#[test]
fn a_wait_is_stuck_once_it_has_lasted_and_a_failure_at_once() {
    let late = serde_json::json!({"volumeBindingMode": "WaitForFirstConsumer"});
    for (world, expected) in [
        (World::pending(), [true, true, false]),
        (World::pending().without("StorageClass"), [true; 3]),
        (World::pending().with("StorageClass", "fast", late), [false; 3]),
    ] {
        let blocker = blocker(&world.cluster(), "pvc/data").0.unwrap();
        assert_eq!([0, 60, 61].map(|minutes| blocker.is_stuck(NOW, Duration::from_mins(minutes))), expected);
    }
}

#[test]
fn a_finalizer_has_an_owner_and_a_cost_that_fits_its_object() {
    for (resource, name, owner, cost) in [
        (Resource::Attachment, fixtures::ATTACHER, "attacher", "stay attached"),
        (Resource::Volume, fixtures::ATTACHER, "attacher", "which volume"),
        (Resource::Volume, finalizer::PROVISIONER, "provisioner", "stays in the storage"),
        (Resource::Claim, "kubernetes.io/pvc-protection", "kube-controller-manager", "still writes"),
        (Resource::Claim, "example.com/backup", "unknown", "left behind"),
    ] {
        let described = finalizer::describe(resource, name);
        assert!(described.owner.contains(owner) && described.cost_of_removal.contains(cost), "{name}");
    }
}
