use outrigger_common::{
    cluster::store::Synced,
    driver::{Code, Origin},
};
use serde_json::{Value, json};

use super::{
    publications::EXTRA_TRIES,
    step::{Progress, Step},
    volume_finalizer::may_remove_finalizer,
    world::{DELETED, DRIVER, FINALIZER, World, attachment_record},
};
use crate::node_ids::{LATER_NODE_IDS, MAX_NODE_IDS};

/// A change to the world, and the steps of the reconcile that follows.
type Case = (fn(&mut World), &'static str);

fn check(start: &World, cases: &[Case]) {
    for (row, (change, expected)) in cases.iter().enumerate() {
        let steps: Vec<_> = start.clone().with(change).reconcile().iter().map(describe).collect();
        assert_eq!(steps.join(" "), *expected, "row {row}");
    }
}

fn describe(step: &Step) -> String {
    let variant = |debug: String| debug.split('(').next().unwrap().to_owned();
    match step {
        Step::Publish(_, request) => format!("Publish({}@{})", request.volume_id, request.node_id),
        Step::Unpublish(it) => format!("Unpublish({}@{})", it.volume.handle, it.node_id),
        Step::ProtectAttachment(ids) => format!("Note({})", ids.join(",")),
        Step::ReadSecret(reference) => format!("Secret({})", reference.name),
        Step::GiveUp(all) => {
            let all: Vec<_> = all.iter().map(|it| format!("{}@{}", it.volume.handle, it.node_id)).collect();
            format!("GiveUp({})", all.join(","))
        }
        Step::FetchAttachment => "Get".into(),
        Step::SyncAttachments => "Sync".into(),
        Step::Fail(problem) => variant(format!("!{problem:?}")),
        other => variant(format!("{other:?}")),
    }
}

fn use_secret(w: &mut World, name: &str) {
    w.volume["spec"]["csi"]["controllerPublishSecretRef"] = json!({"name": name, "namespace": "ns"});
}

fn mark_attached(w: &mut World) {
    w.attachment["status"]["attached"] = json!(true);
}

/// Adds a VolumeAttachment on another node, which has taken over the ID `i-0`. It has its own PV, with this handle.
fn hand_over_id(w: &mut World, handle: &str) {
    let World { mut attachment, mut volume, .. } = World::noted("i-0");
    attachment["spec"]["source"]["persistentVolumeName"] = json!("other");
    volume["spec"]["csi"]["volumeHandle"] = json!(handle);
    w.other = Some((attachment, volume));
}

#[test]
fn attaching_protects_both_objects_first_and_a_local_failure_leaves_the_attachment_free() {
    let cases: &[Case] = &[
        (|_| {}, "ProtectVolume Note(i-1) Publish(vol@i-1) RecordAttached"),
        (mark_attached, "Stop"),
        (|w| use_secret(w, "s"), "ProtectVolume Secret(s) Note(i-1) Publish(vol@i-1) RecordAttached"),
        (
            |w| w.attachment["spec"]["source"] = json!({"inlineVolumeSpec": w.volume["spec"]}),
            "Note(i-1) Publish(vol@i-1) RecordAttached",
        ),
        (|w| w.attachment["spec"]["source"] = json!({}), "!AmbiguousSource"),
        (|w| w.attachment["spec"]["source"]["inlineVolumeSpec"] = json!({}), "!AmbiguousSource"),
        (|w| w.attachment["spec"]["source"] = json!({"inlineVolumeSpec": {"cinder": {"volumeID": "x"}}}), "!Source"),
        (|w| w.volume = Value::Null, "FetchVolume !NoVolume"),
        (|w| w.volume["metadata"]["deletionTimestamp"] = json!(DELETED), "!VolumeDeleting"),
        (|w| w.volume["spec"]["csi"] = Value::Null, "ProtectVolume !Source"),
        (|w| w.volume["spec"] = json!({"awsElasticBlockStore": {"volumeID": "aws://z/x"}}), "ProtectVolume !Source"),
        (|w| w.volume["spec"]["accessModes"] = json!([]), "ProtectVolume !Access"),
        (|w| w.node_id = None, "ProtectVolume !NoNodeId"),
    ];
    check(&World::new(), cases);
}

#[test]
fn a_publish_without_a_guarded_write_rests_on_fresh_reads() {
    let cases: &[Case] = &[
        (|_| {}, "FetchVolume Get Publish(vol@i-1) RecordAttached"),
        (|w| use_secret(w, "s"), "FetchVolume Secret(s) Get Publish(vol@i-1) RecordAttached"),
        (|w| w.on_fetch = mark_attached, "FetchVolume Stop"),
        (
            |w| w.on_fetch = |w| w.volume["metadata"]["deletionTimestamp"] = json!(DELETED),
            "FetchVolume !VolumeDeleting",
        ),
        (
            |w| w.on_fetch = |w| w.volume["metadata"]["finalizers"] = json!([]),
            "FetchVolume ProtectVolume Get Publish(vol@i-1) RecordAttached",
        ),
        (
            |w| (w.attachment["status"]["attached"], w.memory.forced) = (json!(true), true),
            "FetchVolume Get Publish(vol@i-1) RecordAttached",
        ),
        (|w| w.node_id = None, "FetchVolume !NoNodeId"),
    ];
    check(&World::noted("i-1"), cases);
}

#[test]
fn a_noted_node_id_is_overwritten_only_once_nothing_can_be_published_on_it() {
    const REPLACED: &str = "FetchVolume Sync Get Unpublish(vol@i-0) Note(i-1) Publish(vol@i-1) RecordAttached";
    let cases: &[Case] = &[
        (|_| {}, REPLACED),
        (|w| w.refuses = Some(("i-0", Code::NOT_FOUND)), REPLACED),
        (
            |w| w.refuses = Some(("i-0", Code::INTERNAL)),
            "FetchVolume Sync Get Unpublish(vol@i-0) Note(i-0,i-1) Publish(vol@i-1) RecordAttached",
        ),
        (|w| w.refuses = Some(("i-0", Code::ABORTED)), "FetchVolume Sync Get Unpublish(vol@i-0) !UnpublishFormer"),
        (|w| w.protect(&["i-0".into(), "i-1".into()]), REPLACED),
        (
            |w| (w.attachment["status"]["attached"], w.memory.forced) = (json!(true), true),
            "FetchVolume Note(i-0,i-1) Publish(vol@i-1) RecordAttached",
        ),
        (|w| hand_over_id(w, "vol"), "FetchVolume Sync Note(i-1) Publish(vol@i-1) RecordAttached"),
        (|w| hand_over_id(w, "another"), REPLACED),
        (|w| w.attachment["metadata"]["annotations"][LATER_NODE_IDS] = json!("{"), "FetchVolume !UnreadableNodeIds"),
        (
            |w| {
                w.protect(&(0..MAX_NODE_IDS).map(|id| id.to_string()).collect::<Vec<_>>());
                (w.attachment["status"]["attached"], w.memory.forced) = (json!(true), true);
            },
            "FetchVolume !TooManyNodeIds",
        ),
    ];
    check(&World::noted("i-0"), cases);
}

#[test]
fn a_reconcile_ends_although_its_finalizer_is_never_stored() {
    let (mut world, mut progress) = (World::new(), Progress::default());
    let last = (0..100).find_map(|_| {
        world.attachment = World::new().attachment;
        let (step, goes_on) = world.step(&mut progress);
        (!goes_on).then(|| describe(&step))
    });
    assert_eq!((last.as_deref(), world.published.len()), (Some("!Contended"), 0));
}

#[test]
fn a_detach_reads_the_attachment_last_and_never_assumes_success() {
    const DETACHED: &str = "Get Unpublish(vol@i-1) RemoveFinalizer RecordDetached";
    let cases: &[Case] = &[
        (|_| {}, DETACHED),
        (|w| use_secret(w, "s"), "Secret(s) Get Unpublish(vol@i-1) RemoveFinalizer RecordDetached"),
        (|w| w.on_fetch = |w| w.attachment["metadata"]["finalizers"] = json!(["other"]), "Get Stop"),
        (|w| w.node_id = None, DETACHED),
        (|w| w.volume["metadata"]["deletionTimestamp"] = json!(DELETED), DETACHED),
        (|w| w.volume["spec"]["accessModes"] = json!([]), DETACHED),
        (|w| w.attachment["metadata"]["finalizers"] = json!(["other"]), "Stop"),
        (
            |w| (w.attachment["metadata"]["finalizers"], w.memory.forced) = (json!(["other"]), true),
            "Get Unpublish(vol@i-1) RecordDetached",
        ),
        (|w| w.refuses = Some(("i-1", Code::NOT_FOUND)), "Get Unpublish(vol@i-1) !Unpublish"),
        (|w| w.volume = Value::Null, "FetchVolume !NoVolume"),
        (|w| (w.node_id, w.attachment["metadata"]["annotations"]) = (None, json!({})), "!NoNodeId"),
    ];
    check(&World::noted("i-1").with(World::delete), cases);
}

#[test]
fn a_detach_unpublishes_from_every_noted_node_id_that_no_other_attachment_uses() {
    const BOTH: &str = "Sync Get Unpublish(vol@i-0) Get Unpublish(vol@i-1) RemoveFinalizer RecordDetached";
    let cases: &[Case] = &[
        (|_| {}, BOTH),
        (|w| w.node_id = None, "Get Unpublish(vol@i-0) RemoveFinalizer RecordDetached"),
        (
            |w| {
                w.node_id = None;
                w.protect(&["i-0".into(), "i-1".into()]);
            },
            BOTH,
        ),
        (|w| w.refuses = Some(("i-0", Code::NOT_FOUND)), BOTH),
        (|w| w.refuses = Some(("i-0", Code::INVALID_ARGUMENT)), BOTH),
        (
            |w| w.refuses = Some(("i-0", Code::INTERNAL)),
            "Sync Get Unpublish(vol@i-0) Get Unpublish(vol@i-1) !UnpublishFormer",
        ),
        (|w| hand_over_id(w, "vol"), "Sync Get Unpublish(vol@i-1) RemoveFinalizer RecordDetached"),
        (|w| hand_over_id(w, "another"), BOTH),
        (
            |w| {
                hand_over_id(w, "vol");
                w.other.as_mut().unwrap().0["metadata"]["deletionTimestamp"] = json!(DELETED);
            },
            BOTH,
        ),
        (|w| w.attachment["metadata"]["annotations"][LATER_NODE_IDS] = json!("{"), "!UnreadableNodeIds"),
    ];
    check(&World::noted("i-0").with(World::delete), cases);
}

#[test]
fn a_former_node_id_is_left_to_any_attachment_that_has_the_same_volume_there() {
    const LEFT: &str = "Sync Get Unpublish(vol@i-1) RemoveFinalizer RecordDetached";
    let cases: &[Case] = &[
        (|_| {}, LEFT),
        (
            |w| {
                w.node_id = None;
                w.other.as_mut().unwrap().1 = Value::Null;
            },
            "Get Unpublish(vol@i-0) RemoveFinalizer RecordDetached",
        ),
        (|w| w.other.as_mut().unwrap().0["spec"]["source"] = json!({"inlineVolumeSpec": w.volume["spec"]}), LEFT),
        (|w| w.node_id = None, "Get RemoveFinalizer RecordDetached"),
        // The CSINode's own ID is unpublished, as upstream does.
        (|w| w.node_id = Some("i-0"), "Get Unpublish(vol@i-0) RemoveFinalizer RecordDetached"),
    ];
    check(&World::noted("i-0").with(World::delete).with(|w| hand_over_id(w, "vol")), cases);
}

#[test]
fn a_detach_unpublishes_the_remembered_volume_if_its_pv_was_forced_away() {
    const REMEMBERED: &str = "Sync Secret(old) Get Unpublish(vol@i-1) RemoveFinalizer RecordDetached";
    let cases: &[Case] = &[
        (
            |w| w.replace_volume(None),
            "FetchVolume Sync Secret(old) Get Unpublish(vol@i-1) RemoveFinalizer RecordDetached",
        ),
        (|w| w.replace_volume(Some(json!({"volumeHandle": "stranger"}))), REMEMBERED),
        (
            |w| {
                w.replace_volume(Some(json!({"volumeHandle": "stranger"})));
                w.replace_volume(Some(json!({"volumeHandle": "third"})));
            },
            REMEMBERED,
        ),
        (
            |w| {
                w.replace_volume(None);
                w.replace_volume(Some(json!({"volumeHandle": "vol"})));
                use_secret(w, "new");
            },
            "Secret(new) Get Unpublish(vol@i-1) RemoveFinalizer RecordDetached",
        ),
        (
            |w| {
                w.replace_volume(Some(json!({"volumeHandle": "published-too"})));
                let published = w.csi_volume().unwrap();
                w.memory.remember(&published);
            },
            "Sync Secret(old) Get Unpublish(vol@i-1) Get Unpublish(published-too@i-1) RemoveFinalizer RecordDetached",
        ),
        (
            |w| {
                w.replace_volume(None);
                let World { attachment, volume, .. } = World::noted("i-1");
                w.other = Some((attachment, volume));
            },
            "FetchVolume Sync Get RemoveFinalizer RecordDetached",
        ),
    ];
    check(&World::noted("i-1").with(World::delete).with(|w| use_secret(w, "old")), cases);
}

#[test]
fn only_what_upstream_would_wait_for_is_tried_without_a_bound() {
    let used_up = World::noted("i-0").with(|w| w.memory.extra_failures = EXTRA_TRIES);
    check(&used_up, &[(|_| {}, "FetchVolume GiveUp(vol@i-0) Note(i-0,i-1) Publish(vol@i-1) RecordAttached")]);
    let cases: &[Case] = &[
        (|_| {}, "Get Unpublish(vol@i-1) GiveUp(vol@i-0) RemoveFinalizer RecordDetached"),
        (|w| w.refuses = Some(("i-1", Code::INTERNAL)), "Get Unpublish(vol@i-1) !Unpublish"),
        (
            |w| {
                w.node_id = None;
                w.refuses = Some(("i-0", Code::INTERNAL));
            },
            "Get Unpublish(vol@i-0) !Unpublish",
        ),
        (
            |w| {
                w.replace_volume(None);
                w.refuses = Some(("i-1", Code::INTERNAL));
            },
            "FetchVolume Sync Get Unpublish(vol@i-1) !Unpublish",
        ),
        (
            |w| w.replace_volume(Some(json!({"volumeHandle": "stranger"}))),
            "GiveUp(vol@i-0,vol@i-1) Get RemoveFinalizer RecordDetached",
        ),
    ];
    check(&used_up.with(World::delete), cases);
}

#[test]
fn a_former_node_id_holds_up_an_attach_and_a_detach_for_all_tries_but_the_last() {
    for mut world in [World::noted("i-0"), World::noted("i-0").with(World::delete)] {
        world.refuses = Some(("i-0", Code::ABORTED));
        for _ in 1..EXTRA_TRIES {
            assert!(matches!(world.reconcile().last(), Some(Step::Fail(_))));
        }
        assert!(matches!(world.reconcile().last(), Some(Step::RecordAttached(_) | Step::RecordDetached)));
    }
}

#[test]
fn only_an_attach_that_began_and_was_not_reported_is_undone_when_its_attachment_vanishes() {
    for (mut world, is_undone) in [
        (World::noted("i-1"), true),
        (World::new(), false),
        (World::noted("i-1").with(mark_attached), false),
        (World::noted("i-1").with(|w| w.memory.attach_may_be_reported()), false),
        (World::noted("i-1").with(World::delete), false),
    ] {
        let volume = world.csi_volume();
        world.memory.attachment_vanished(&attachment_record(&world.attachment), volume.as_ref());
        assert_eq!((world.memory.vanished.is_some(), world.memory.volumes.len()), (is_undone, is_undone.into()));
    }
}

#[test]
fn a_driver_that_does_not_publish_only_has_its_attachments_marked() {
    let cases: &[Case] = &[(|w| w.volume = Value::Null, "RecordAttached"), (mark_attached, "Stop")];
    for world in [World::new(), World::noted("i-1"), World::new().with(World::delete)] {
        check(&world.with(|w| w.settings.publishes = false), cases);
    }
}

#[test]
fn a_driver_that_no_longer_publishes_lets_a_deleted_attachment_go_with_a_warning() {
    const RELEASED: &str = "SkipUnpublish RemoveFinalizer RecordDetached";
    let world = World::noted("i-1").with(World::delete).with(|w| w.settings.publishes = false);
    check(&world, &[(|w| w.volume = Value::Null, RELEASED), (mark_attached, RELEASED)]);
}

fn publish_request(mut world: World) -> (Origin, Value) {
    let found = world.reconcile().into_iter().find_map(|step| match step {
        Step::Publish(volume, request) => Some((volume.settings.origin, format!("{request:?}"))),
        _ => None,
    });
    found.map(|(origin, request)| (origin, serde_json::from_str(&request).unwrap())).unwrap()
}

#[test]
fn the_publish_request_follows_the_volume_the_flags_and_the_capabilities() {
    let world = World::new().with(|w| {
        w.volume["spec"]["csi"] = json!({"volumeHandle": "vol", "readOnly": true, "volumeAttributes": {"a": "b"}});
        w.settings.default_fs_type = "xfs".into();
    });
    let capability = json!({"access_mode": {"mode": "SINGLE_NODE_WRITER"}, "mount": {"fs_type": "xfs"}});
    let expected =
        json!({"volume_id": "vol", "node_id": "i-1", "volume_context": {"a": "b"}, "volume_capability": capability});
    assert_eq!(publish_request(world.clone()), (Origin::Native, expected));

    let (_, request) = publish_request(world.with(|w| {
        (w.settings.honours_read_only, w.settings.single_node_multi_writer) = (true, true);
        w.volume["spec"]["volumeMode"] = json!("Block");
    }));
    assert_eq!(request["readonly"], true);
    assert_eq!(request["volume_capability"], json!({"access_mode": {"mode": "SINGLE_NODE_MULTI_WRITER"}, "block": {}}));
}

#[test]
fn a_pv_keeps_its_finalizer_until_it_is_deleted_or_rolled_back_and_no_attachment_names_it() {
    let (csi, in_tree) = (json!({"csi": {"volumeHandle": "v"}}), json!({"awsElasticBlockStore": {"volumeID": "v"}}));
    let migrated_to = |driver| json!({"annotations": {"pv.kubernetes.io/migrated-to": driver}});
    for (spec, mut metadata, expected) in [
        (&csi, json!({}), false),
        (&csi, json!({"deletionTimestamp": DELETED}), true),
        (&in_tree, migrated_to(DRIVER), false),
        (&in_tree, migrated_to("other"), true),
        (&in_tree, json!({}), true),
    ] {
        metadata["finalizers"] = json!([FINALIZER]);
        let world = World::new().with(|w| w.volume = json!({"metadata": metadata, "spec": spec}));
        let volume = world.volume_record().unwrap();
        assert_eq!(may_remove_finalizer(&volume, &Synced::assume(false)), expected, "{}", world.volume);
        assert!(!may_remove_finalizer(&volume, &Synced::assume(true)), "{}", world.volume);
    }
}
