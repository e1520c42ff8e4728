//! Drives the real planner through crashes, changes of the node's ID and a driver that refuses.

use outrigger_common::{driver::Code, testing::seeded};
use proptest::prelude::*;

use super::{
    step::{Progress, Step},
    world::{World, attachment_record, has_finalizer},
};
use crate::memory::Memory;

/// One reconcile that crashes after `length` steps. The VolumeAttachment is deleted before step `deleted_at`.
fn reconcile_and_crash(world: &mut World, length: usize, deleted_at: usize) {
    let mut progress = Progress::default();
    for index in 0..length {
        if index == deleted_at {
            world.delete();
        }
        if world.is_gone() {
            return;
        }
        let (_, goes_on) = world.step(&mut progress);
        let noted = attachment_record(&world.attachment).notes.node_ids.clone().unwrap();
        for (_, node_id) in &world.published {
            assert!(has_finalizer(&world.attachment) && has_finalizer(&world.volume), "a publication is unprotected");
            assert!(noted.contains(node_id), "a publication is not noted");
        }
        if !goes_on {
            return;
        }
    }
}

proptest! {
    #![proptest_config(seeded(512))]

    #[test]
    fn after_any_crashes_and_node_id_changes_nothing_stays_published(
        reconciles in prop::collection::vec(
            (
                0..10_usize,
                0..40_usize,
                prop::sample::select(vec![None, Some("i-1"), Some("i-2"), Some("i-3")]),
                prop::sample::select(vec![None, Some(("i-1", Code::INTERNAL)), Some(("i-2", Code::UNAVAILABLE))]),
                any::<bool>(),
            ),
            0..8,
        ),
    ) {
        let mut world = World::new();
        for (length, deleted_at, node_id, refuses, forced) in reconciles {
            // The crash before it has wiped the memory.
            world.memory = Memory::default();
            (world.node_id, world.refuses, world.memory.forced) = (node_id, refuses, forced);
            reconcile_and_crash(&mut world, length, deleted_at);
        }
        (world.refuses, world.memory.forced) = (None, false);
        if world.attachment["metadata"]["deletionTimestamp"].is_null() {
            world.node_id = Some("i-1");
            reconcile_and_crash(&mut world, 100, usize::MAX);
            prop_assert!(!world.published.is_empty() && world.attachment["status"]["attached"] == true);
            prop_assert_eq!(world.reconcile(), [Step::Stop]);
        }
        world.node_id = None;
        reconcile_and_crash(&mut world, 100, 0);
        prop_assert!(world.is_gone() && world.published.is_empty());
    }
}
