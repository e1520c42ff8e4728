use outrigger_common::testing::seeded;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::records::{NODE_ID_ANNOTATION, Reducer};

const FINALIZER: &str = "external-attacher/ebs-csi-aws-com";
const DELETED: &str = "2026-01-01T00:00:00Z";

/// The objects as the API server holds them.
#[derive(Clone)]
struct World {
    attachment: Value,
    volume: Value,
    node_id: Option<&'static str>,
    forced: bool,
    settings: Settings,
}

impl World {
    fn new() -> Self {
        let source = json!({"persistentVolumeName": "pv"});
        Self {
            attachment: json!({"spec": {"attacher": "ebs.csi.aws.com", "nodeName": "n", "source": source}}),
            volume: json!({"spec": {"accessModes": ["ReadWriteOnce"], "csi": {"volumeHandle": "vol"}}}),
            node_id: Some("i-1"),
            forced: false,
            settings: Settings { publishes: true, ..Settings::default() },
        }
    }

    fn detaching() -> Self {
        let mut world = Self::new();
        world.attachment["metadata"] = json!({"deletionTimestamp": DELETED, "finalizers": [FINALIZER], "annotations": {NODE_ID_ANNOTATION: "i-0"}});
        world
    }

    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn volume_record(&self) -> Option<std::sync::Arc<VolumeRecord>> {
        let volume = serde_json::from_value::<Option<_>>(self.volume.clone()).unwrap();
        volume.map(|volume| Reducer::new("ebs.csi.aws.com".into()).volume(volume))
    }

    fn steps(&self) -> Vec<Step> {
        let record =
            Reducer::new("ebs.csi.aws.com".into()).attachment(serde_json::from_value(self.attachment.clone()).unwrap());
        let (attachment, volume) = (record.unwrap().ours.unwrap(), self.volume_record());
        let observed =
            Observed { attachment: &attachment, volume: volume.as_deref(), node_id: self.node_id, forced: self.forced };
        steps(observed, &self.settings)
    }

    fn outline(&self) -> String {
        let name = |step: &Step| match step {
            Step::Publish(_, request) => format!("Publish@{}", request.node_id),
            Step::Unpublish(_, request) => format!("Unpublish@{}", request.node_id),
            Step::Fail(problem) => format!("!{problem:?}").split('(').next().unwrap().to_owned(),
            other => format!("{other:?}").split(['(', ' ']).next().unwrap().to_owned(),
        };
        self.steps().iter().map(name).collect::<Vec<_>>().join(" ")
    }

    fn publish_request(&self) -> (Origin, Value) {
        let found = self.steps().into_iter().find_map(|step| match step {
            Step::Publish(origin, request) => Some((origin, serde_json::from_str(&format!("{request:?}")).unwrap())),
            _ => None,
        });
        found.unwrap()
    }
}

type Case = (fn(&mut World), &'static str);

fn check(start: &World, cases: &[Case]) {
    for (row, (change, expected)) in cases.iter().enumerate() {
        assert_eq!(start.clone().with(change).outline(), *expected, "row {row}");
    }
}

#[test]
fn attaching_protects_both_objects_first_and_a_local_failure_leaves_the_attachment_free() {
    let cases: &[Case] = &[
        (|_| {}, "ProtectVolume ProtectAttachment Publish@i-1 RecordAttached"),
        (|w| w.attachment["status"]["attached"] = json!(true), ""),
        (|w| w.volume["metadata"]["finalizers"] = json!([FINALIZER]), "ProtectAttachment Publish@i-1 RecordAttached"),
        (
            |w| {
                w.attachment["metadata"] =
                    json!({"finalizers": [FINALIZER], "annotations": {NODE_ID_ANNOTATION: "i-1"}});
            },
            "ProtectVolume Publish@i-1 RecordAttached",
        ),
        (
            |w| {
                w.attachment["metadata"] =
                    json!({"finalizers": [FINALIZER], "annotations": {NODE_ID_ANNOTATION: "i-0"}});
            },
            "ProtectVolume ProtectAttachment Publish@i-1 RecordAttached",
        ),
        (
            |w| w.volume["spec"]["csi"]["controllerPublishSecretRef"] = json!({"name": "s", "namespace": "ns"}),
            "ProtectVolume ReadSecret ProtectAttachment Publish@i-1 RecordAttached",
        ),
        (
            |w| w.attachment["spec"]["source"] = json!({"inlineVolumeSpec": w.volume["spec"]}),
            "ProtectAttachment Publish@i-1 RecordAttached",
        ),
        (
            |w| (w.attachment["status"]["attached"], w.forced) = (json!(true), true),
            "ProtectVolume ProtectAttachment Publish@i-1 RecordAttached",
        ),
        (|w| w.attachment["spec"]["source"] = json!({}), "!AmbiguousSource"),
        (|w| w.attachment["spec"]["source"]["inlineVolumeSpec"] = json!({}), "!AmbiguousSource"),
        (|w| w.attachment["spec"]["source"] = json!({"inlineVolumeSpec": {"cinder": {"volumeID": "x"}}}), "!Source"),
        (|w| w.volume = Value::Null, "!NoVolume"),
        (|w| w.volume["metadata"]["deletionTimestamp"] = json!(DELETED), "!VolumeDeleting"),
        (|w| w.volume["spec"]["csi"] = Value::Null, "ProtectVolume !Source"),
        (|w| w.volume["spec"] = json!({"awsElasticBlockStore": {"volumeID": "aws://z/x"}}), "ProtectVolume !Source"),
        (|w| w.volume["spec"]["accessModes"] = json!([]), "ProtectVolume !Access"),
        (
            |w| (w.node_id, w.attachment["metadata"]["annotations"][NODE_ID_ANNOTATION]) = (None, json!("i-0")),
            "ProtectVolume !NoNodeId",
        ),
    ];
    check(&World::new(), cases);
}

#[test]
fn detaching_never_assumes_and_falls_back_on_the_noted_node_id() {
    let cases: &[Case] = &[
        (|_| {}, "Unpublish@i-1 ReleaseAttachment RecordDetached"),
        (|w| w.node_id = None, "Unpublish@i-0 ReleaseAttachment RecordDetached"),
        (
            |w| w.volume["metadata"]["deletionTimestamp"] = json!(DELETED),
            "Unpublish@i-1 ReleaseAttachment RecordDetached",
        ),
        (|w| w.volume["spec"]["accessModes"] = json!([]), "Unpublish@i-1 ReleaseAttachment RecordDetached"),
        (|w| w.attachment["metadata"]["finalizers"] = json!(["other"]), ""),
        (
            |w| (w.attachment["metadata"]["finalizers"], w.forced) = (json!(["other"]), true),
            "Unpublish@i-1 RecordDetached",
        ),
        (|w| w.volume = Value::Null, "!NoVolume"),
        (|w| (w.node_id, w.attachment["metadata"]["annotations"]) = (None, json!({})), "!NoNodeId"),
    ];
    check(&World::detaching(), cases);
}

#[test]
fn a_driver_that_does_not_publish_only_has_its_attachments_marked() {
    let cases: &[Case] =
        &[(|w| w.volume = Value::Null, "RecordAttached"), (|w| w.attachment["status"]["attached"] = json!(true), "")];
    for world in [World::new(), World::detaching()] {
        check(&world.with(|w| w.settings.publishes = false), cases);
    }
}

#[test]
fn the_request_follows_the_volume_the_flags_and_the_capabilities() {
    let world = World::new().with(|w| {
        w.volume["spec"]["csi"] = json!({"volumeHandle": "vol", "readOnly": true, "volumeAttributes": {"a": "b"}});
        w.settings.default_fs_type = "xfs".into();
    });
    let capability = json!({"access_mode": {"mode": "SINGLE_NODE_WRITER"}, "mount": {"fs_type": "xfs"}});
    let expected =
        json!({"volume_id": "vol", "node_id": "i-1", "volume_context": {"a": "b"}, "volume_capability": capability});
    assert_eq!(world.publish_request(), (Origin::Native, expected));

    let (_, request) = world
        .with(|w| {
            (w.settings.honours_read_only, w.settings.single_node_multi_writer) = (true, true);
            w.volume["spec"]["volumeMode"] = json!("Block");
        })
        .publish_request();
    assert_eq!(request["readonly"], true);
    assert_eq!(request["volume_capability"], json!({"access_mode": {"mode": "SINGLE_NODE_MULTI_WRITER"}, "block": {}}));
}

#[test]
fn a_volume_keeps_its_finalizer_until_it_is_deleted_or_rolled_back() {
    let (csi, in_tree) = (json!({"csi": {"volumeHandle": "v"}}), json!({"awsElasticBlockStore": {"volumeID": "v"}}));
    let migrated_to = |driver| json!({"annotations": {"pv.kubernetes.io/migrated-to": driver}});
    for (spec, mut metadata, expected) in [
        (&csi, json!({}), false),
        (&csi, json!({"deletionTimestamp": DELETED}), true),
        (&in_tree, migrated_to("ebs.csi.aws.com"), false),
        (&in_tree, migrated_to("other"), true),
        (&in_tree, json!({}), true),
    ] {
        metadata["finalizers"] = json!([FINALIZER]);
        let world = World::new().with(|w| w.volume = json!({"metadata": metadata, "spec": spec}));
        assert_eq!(outlives_finalizer(&world.volume_record().unwrap()), expected, "{}", world.volume);
    }
}

/// A world, with what the driver has really done.
struct Run {
    world: World,
    published: bool,
}

impl Run {
    fn holds(object: &Value) -> bool {
        object["metadata"]["finalizers"] == json!([FINALIZER])
    }

    fn is_gone(&self) -> bool {
        self.world.attachment["metadata"]["deletionTimestamp"].is_string() && !Self::holds(&self.world.attachment)
    }

    fn delete(&mut self) {
        self.world.attachment["metadata"]["deletionTimestamp"] = json!(DELETED);
    }

    /// One pass that crashes after `length` steps. The attachment is deleted before step `deleted_at`.
    fn pass(&mut self, length: usize, deleted_at: usize) {
        for (index, step) in self.world.steps().into_iter().take(length).enumerate() {
            if index == deleted_at {
                self.delete();
            }
            let gone = self.is_gone();
            let attachment = &mut self.world.attachment;
            match step {
                Step::ProtectVolume => self.world.volume["metadata"]["finalizers"] = json!([FINALIZER]),
                Step::Publish(..) => self.published = true,
                Step::Unpublish(..) => self.published = false,
                Step::ReadSecret(_) => {}
                Step::Fail(_) => return,
                _ if gone => return,
                Step::ProtectAttachment { node_id } => {
                    attachment["metadata"]["finalizers"] = json!([FINALIZER]);
                    attachment["metadata"]["annotations"][NODE_ID_ANNOTATION] = json!(node_id);
                }
                Step::RecordAttached => attachment["status"]["attached"] = json!(true),
                Step::ReleaseAttachment => attachment["metadata"]["finalizers"] = json!([]),
                Step::RecordDetached => attachment["status"]["attached"] = json!(false),
            }
            let protected = Self::holds(&self.world.attachment) && Self::holds(&self.world.volume);
            assert!(protected || !self.published, "a published volume is unprotected");
        }
    }
}

proptest! {
    #![proptest_config(seeded(512))]

    #[test]
    fn after_any_crashes_the_status_is_true_and_nothing_stays_published(
        passes in prop::collection::vec((0..5_usize, 0..12_usize, any::<bool>()), 0..8),
    ) {
        let mut run = Run { world: World::new(), published: false };
        for (length, deleted_at, node_exists) in passes {
            run.world.node_id = node_exists.then_some("i-1");
            run.pass(length, deleted_at);
        }
        if run.world.attachment["metadata"]["deletionTimestamp"].is_null() {
            run.world.node_id = Some("i-1");
            run.pass(usize::MAX, usize::MAX);
            prop_assert!(run.published && run.world.attachment["status"]["attached"] == true && run.world.steps().is_empty());
        }
        run.delete();
        run.world.node_id = None;
        run.pass(usize::MAX, usize::MAX);
        prop_assert!(run.is_gone() && !run.published);
    }
}
