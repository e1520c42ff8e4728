use serde_json::{from_value, json};

use super::*;
use crate::{cluster::Key, text::with_causes};

#[test]
fn a_field_may_be_null_and_an_unknown_policy_keeps_the_snapshot() {
    let spec = json!({"driver": null, "source": null, "volumeSnapshotRef": {"uid": null}, "deletionPolicy": "Newer"});
    let content: VolumeSnapshotContent = from_value(json!({"spec": spec, "status": null})).unwrap();
    assert_eq!((content.spec.deletion_policy, content.status), (DeletionPolicy::Retain, None));
    let snapshot: VolumeSnapshot = from_value(json!({"spec": null, "status": {"restoreSize": 7}})).unwrap();
    assert_eq!(snapshot.status.restore_size.unwrap().0, "7");
    let group = json!({"spec": {"source": {"volumeHandles": null}}, "status": {"volumeSnapshotInfoList": null}});
    assert_eq!(from_value::<VolumeGroupSnapshotContent>(group).unwrap().status, Some(GroupContentStatus::default()));
}

#[test]
fn a_secret_template_knows_only_the_tokens_of_its_use() {
    let key = Key::from("ns/snap");
    for (used_for, stem, name, namespace, snapshot, expected) in [
        (SecretUse::Snapshot, "snapshotter", "${volumesnapshot.name}", "${volumesnapshot.namespace}", true, "ns/snap"),
        (SecretUse::Snapshot, "snapshotter", "s", "${volumesnapshot.name}", true, "invalid or unset token"),
        (SecretUse::Snapshot, "snapshotter", "", "ns", true, "not a valid Secret name"),
        (SecretUse::Snapshot, "snapshotter-list", "s", "ns", true, "none"),
        (SecretUse::List, "snapshotter-list", "s", "${volumesnapshotcontent.name}", false, "content/s"),
        (SecretUse::List, "snapshotter-list", "${volumesnapshot.name}", "ns", false, "invalid or unset token"),
        (SecretUse::Group, "group-snapshotter", "${volumegroupsnapshot.name}", "ns", true, "ns/snap"),
        (SecretUse::GetGroup, "group-snapshotter-get", "${volumesnapshotcontent.name}", "ns", true, "bad group-"),
    ] {
        let keys = ["name", "namespace"].map(|half| format!("csi.storage.k8s.io/{stem}-secret-{half}"));
        assert!(keys.iter().all(|key| SecretUse::is_parameter(key)));
        let parameters = keys.into_iter().zip([name.into(), namespace.into()]).collect();
        let outcome = match used_for.resolve(&parameters, "content", snapshot.then_some(&key)) {
            Ok(secret) => secret.map_or("none".into(), |secret| secret.to_string()),
            Err(error) => with_causes(&*error),
        };
        assert!(outcome.contains(expected), "{outcome:?} lacks {expected:?}");
    }
    let half = [("csi.storage.k8s.io/snapshotter-secret-name".into(), "s".into())].into();
    assert!(with_causes(&*SecretUse::Snapshot.resolve(&half, "c", None).unwrap_err()).contains("together"));
}
