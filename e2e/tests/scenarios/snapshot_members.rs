//! How the snapshot controller serves VolumeGroupSnapshots, and the VolumeSnapshots that are their members.

use crate::{prelude::*, snapshot_fixtures::*};

scenarios! {
    differs: [
        a_dynamic_group_gets_its_members_and_takes_them_along @ Alone,
        the_whole_selector_applies_and_every_source_must_be_the_drivers @ Alone,
        a_group_is_protected_before_its_content_exists_and_can_be_retained @ Alone,
        an_imported_member_is_ready_alone_and_joins_its_group_later @ Alone,
        a_member_of_an_earlier_release_is_still_a_member @ Alone,
    ],
}

const GROUP_BOUND: &str = "groupsnapshot.storage.kubernetes.io/volumegroupsnapshot-bound-protection";
const PENDING: &str = "SnapshotDeletePending";

async fn set_up_groups(w: &World, class: Value) -> Result<(Sidecar, Object)> {
    w.api.define_group_snapshots().await?;
    let class = w.group_class(class).await?;
    Ok((set_up(w, GROUPS).await?.0, class))
}

async fn labelled_claim(w: &World, name: &str, labels: Value, volume: Value) -> Result<Object> {
    let (claim, _) = w.bound_claim(name, volume).await?;
    claim.patch(json!({"metadata": {"labels": labels}})).await?;
    Ok(claim)
}

/// Reports that the driver has taken a snapshot of each of these volumes.
async fn report_group(content: &Object, volumes: &[&str], is_ready: bool) -> Result<()> {
    let entry = |name| {
        json!({
            "volumeHandle": format!("id-{name}"),
            "snapshotHandle": format!("snapshot-of-{name}"),
            "creationTime": CUT_AT_NANOSECONDS,
            "restoreSize": GIB,
            "readyToUse": is_ready,
        })
    };
    let status = json!({
        "volumeGroupSnapshotHandle": "id-group",
        "creationTime": CUT_AT,
        "readyToUse": is_ready,
        "volumeSnapshotInfoList": volumes.iter().map(entry).collect::<Value>(),
    });
    content.patch_status(status).await.map(drop)
}

/// The member whose content has the volume `id-NAME`, and that content.
async fn member(w: &World, name: &str) -> Result<(Object, Object)> {
    let contents = w.api.list("VolumeSnapshotContent").await?;
    let content = contents.iter().find(|it| it["spec"]["source"]["volumeHandle"] == format!("id-{name}")).unwrap();
    Ok((
        w.api.object("VolumeSnapshot", text(&content["spec"]["volumeSnapshotRef"]["name"])),
        w.api.object("VolumeSnapshotContent", text(&content["metadata"]["name"])),
    ))
}

async fn a_dynamic_group_gets_its_members_and_takes_them_along(w: &mut World) -> Result<()> {
    let secret = secret_parameters(w, "group-snapshotter-secret", "for-${volumegroupsnapshot.name}");
    let (controller, class) = set_up_groups(w, json!({"parameters": secret})).await?;
    labelled_claim(w, "b", json!({"group": "db"}), json!({})).await?;
    let claim = labelled_claim(w, "a", json!({"group": "db"}), json!({})).await?;
    w.volume("unclaimed", json!({})).await?;
    let group = w.group_snapshot("db", json!({})).await?;
    let (content, uid) = (w.content_of(&group).await?, group.uid().await?);
    assert_eq!(content.name, format!("groupsnapcontent-{uid}"));
    assert_eq!(content.read().await?["spec"]["source"], json!({"volumeHandles": ["id-a", "id-b"]}));
    assert!(!holds(&claim.read().await?, HELD));

    class.delete().await?;
    claim.patch(json!({"metadata": {"labels": null}})).await?;
    let volumes = ["a", "b", "unclaimed"];
    report_group(&content, &volumes, false).await?;
    group.until_field("/status/creationTime", CUT_AT).await?;
    let (snapshot, its_content) = member(w, "a").await?;
    let stored = snapshot.until_field("/status/volumeGroupSnapshotName", "db").await?;
    let owner = json!({"apiVersion": "groupsnapshot.storage.k8s.io/v1", "kind": "VolumeGroupSnapshot", "name": "db", "uid": uid});
    assert_eq!(stored["metadata"]["ownerReferences"], json!([owner]));
    assert_eq!(stored["metadata"]["finalizers"], json!([IN_GROUP, SOURCE]));
    assert_eq!(stored["spec"], json!({"source": {"persistentVolumeClaimName": "a"}}));
    assert_eq!(snapshot.name.strip_prefix("snapshot-"), its_content.name.strip_prefix("snapcontent-"));
    let annotations = json!({
        "groupsnapshot.storage.k8s.io/volumeGroupSnapshotHandle": "id-group",
        "snapshot.storage.kubernetes.io/deletion-secret-name": "for-db",
        "snapshot.storage.kubernetes.io/deletion-secret-namespace": w.name,
    });
    let reference =
        json!({"kind": "VolumeSnapshot", "namespace": w.name, "name": snapshot.name, "uid": stored["metadata"]["uid"]});
    let spec = json!({
        "driver": w.driver_name(),
        "deletionPolicy": "Delete",
        "source": {"volumeHandle": "id-a"},
        "sourceVolumeMode": "Filesystem",
        "volumeSnapshotRef": reference,
    });
    let stored = its_content.read().await?;
    assert_eq!((&stored["metadata"]["annotations"], &stored["spec"]), (&annotations, &spec));
    assert!(holds(&stored, PROTECTED) && stored["status"]["snapshotHandle"] == "snapshot-of-a", "{stored}");
    let unclaimed = member(w, "unclaimed").await?.0.read().await?;
    assert_eq!(unclaimed["spec"]["source"]["persistentVolumeClaimName"], "");

    // What csi-snapshotter has learnt of one member is not taken back by the list.
    its_content.patch_status(json!({"readyToUse": true})).await?;
    snapshot.until_field("/status/readyToUse", true).await?;
    content.patch_status(json!({"error": {"message": "slow"}})).await?;
    group.until_field("/status/error/message", "slow").await?;
    assert_eq!(its_content.read().await?["status"]["readyToUse"], true);
    report_group(&content, &volumes, true).await?;
    group.event("GroupSnapshotReady", "db").await?;
    member(w, "b").await?.0.until_field("/status/readyToUse", true).await?;

    snapshot.delete().await?;
    snapshot.event(PENDING, "VolumeGroupSnapshot").await?;
    let restored = restore(w, &member(w, "b").await?.0).await?;
    group.delete().await?;
    group.event(PENDING, "restored").await?;
    assert!(!is_marked(&content.read().await?) && !is_deleting(&member(w, "b").await?.0.read().await?));
    restored.delete().await?;
    content.until("its deletion", is_deleting).await?;
    w.until_snapshots_reconciled(&controller).await?;
    assert!(holds(&group.read().await?, GROUP_BOUND) && !is_deleting(&its_content.read().await?));
    release(&content).await?;
    for volume in volumes {
        release(&member(w, volume).await?.1).await?;
    }
    w.api.until_listed("VolumeSnapshot", "the members to go", <[Value]>::is_empty).await?;
    group.until_gone().await?;
    controller.until_metric("snapshot_controller_operations_in_flight", &[], 0).await
}

async fn the_whole_selector_applies_and_every_source_must_be_the_drivers(w: &mut World) -> Result<()> {
    const FAILED: &str = "GroupSnapshotContentCreationFailed";
    let default = json!({"groupsnapshot.storage.kubernetes.io/is-default-class": "true"});
    let (_controller, class) = set_up_groups(w, json!({"metadata": {"annotations": default}})).await?;
    labelled_claim(w, "hot", json!({"tier": "hot"}), json!({})).await?;
    let cold = labelled_claim(w, "cold", json!({"tier": "cold"}), json!({})).await?;
    let selecting = |key: &str, operator: &str, values: &[&str]| {
        let selector =
            json!({"matchLabels": null, "matchExpressions": [{"key": key, "operator": operator, "values": values}]});
        json!({"spec": {"source": {"selector": selector}}})
    };
    let mut classless = selecting("tier", "In", &["hot", "warm"]);
    classless["spec"]["volumeGroupSnapshotClassName"] = Value::Null;
    let group = w.group_snapshot("hot", classless).await?;
    let spec = w.content_of(&group).await?.read().await?["spec"].take();
    assert_eq!(
        (&spec["source"]["volumeHandles"], text(&spec["volumeGroupSnapshotClassName"])),
        (&json!(["id-hot"]), &*class.name)
    );

    for (name, selector, cause) in [
        ("operator", selecting("tier", "Like", &["hot"]), "selector is refused"),
        ("key", selecting("a b", "Exists", &[]), "selector is refused"),
        ("blank", selecting("", "Exists", &[]), "no claim matches"),
    ] {
        until_failed(&w.group_snapshot(name, selector).await?, FAILED, cause).await?;
    }
    let group = w.group_snapshot("late", json!({})).await?;
    assert!(until_failed(&group, FAILED, "no claim matches").await?["metadata"]["finalizers"].is_null());
    let of_another_driver = json!({"spec": {"csi": {"driver": "other.test"}}});
    let foreign = labelled_claim(w, "foreign", json!({"group": "late"}), of_another_driver).await?;
    until_failed(&group, FAILED, "other.test").await?;
    group.event("CreateGroupSnapshotContentFailed", "other.test").await?;
    cold.patch(json!({"metadata": {"labels": {"group": "late"}}})).await?;
    foreign.delete().await?;
    assert_eq!(w.content_of(&group).await?.read().await?["spec"]["source"]["volumeHandles"], json!(["id-cold"]));
    Ok(())
}

async fn a_group_is_protected_before_its_content_exists_and_can_be_retained(w: &mut World) -> Result<()> {
    w.api.define_group_snapshots().await?;
    prepare(w).await?;
    let class = w.group_class(json!({})).await?;
    labelled_claim(w, "a", json!({"group": "db"}), json!({})).await?;
    let (controller, proxy) = w.start_behind_proxy(SnapshotController, &format!("{GROUPS} {NO_RETRIES}")).await?;
    proxy.judge_once(&["POST", "/volumegroupsnapshotcontents"], Verdict::HoldRequest);
    let group = w.group_snapshot("db", json!({})).await?;
    let content = w.api.object("VolumeGroupSnapshotContent", &format!("groupsnapcontent-{}", group.uid().await?));
    proxy.until_holding(1).await?;
    group.delete().await?;
    proxy.release();
    release(&content).await?;
    group.until_gone().await?;
    let cancelled = ["operation_name=\"CreateGroupSnapshot\"", "operation_status=\"cancel\""];
    controller.until_metric("snapshot_controller_operation_total_seconds_count", &cancelled, 1).await?;

    class.delete().await?;
    w.group_class(json!({"deletionPolicy": "Retain"})).await?;
    let group = w.group_snapshot("db", json!({})).await?;
    let content = w.content_of(&group).await?;
    report_group(&content, &["a"], true).await?;
    assert!(holds(&group.until_field("/status/readyToUse", true).await?, GROUP_BOUND));
    let (snapshot, its_content) = member(w, "a").await?;
    group.delete_and_wait().await?;
    snapshot.until_gone().await?;
    for content in [content.read().await?, its_content.read().await?] {
        assert!(is_marked(&content) && !is_deleting(&content), "{content}");
    }
    Ok(())
}

async fn an_imported_member_is_ready_alone_and_joins_its_group_later(w: &mut World) -> Result<()> {
    let (without_groups, _) = set_up(w, "").await?;
    let import = async |name: &str, special: Value| {
        let content = w.imported_content(name, json!({})).await?;
        content.patch_status(json!({"volumeGroupSnapshotHandle": "id-group"})).await?;
        let snapshot = w.imported_snapshot(name, special).await?;
        make_ready(w, &snapshot).await.map(|_| snapshot)
    };
    let backup = json!({"apiVersion": "example.test/v1", "kind": "Backup", "name": "nightly", "uid": "backup"});
    let first = import("first", json!({"metadata": {"ownerReferences": [backup]}})).await?;
    without_groups.ensure_running()?;
    drop(without_groups);

    w.api.define_group_snapshots().await?;
    let _controller = w.start(SnapshotController, &format!("{GROUPS} {NO_RETRIES}")).await?;
    let group_content = async |name: &str, driver: &str, namespace: &str| {
        let handles = json!({"volumeGroupSnapshotHandle": "id-group", "volumeSnapshotHandles": ["id-first"]});
        let spec = json!({
            "driver": driver,
            "deletionPolicy": "Retain",
            "source": {"groupSnapshotHandles": handles},
            "volumeGroupSnapshotRef": {"namespace": namespace, "name": name},
        });
        let content = w.api.create("VolumeGroupSnapshotContent", name, json!({"spec": spec})).await?;
        content
            .patch_status(json!({"volumeGroupSnapshotHandle": "id-group", "readyToUse": true}))
            .await
            .map(|_| content)
    };
    group_content("another-driver", "other.test", &w.name).await?;
    group_content("another-namespace", &w.driver_name(), "default").await?;
    let second = import("second", json!({})).await?;
    assert!(second.read().await?["status"]["volumeGroupSnapshotName"].is_null());

    let content = group_content("db", &w.driver_name(), &w.name).await?;
    let source = json!({"spec": {"source": {"volumeGroupSnapshotContentName": "db"}}});
    let group = w.api.create("VolumeGroupSnapshot", "db", source).await?;
    let uid = group.until_field("/status/readyToUse", true).await?["metadata"]["uid"].take();
    assert_eq!(content.read().await?["spec"]["volumeGroupSnapshotRef"]["uid"], uid);
    second.until_field("/metadata/ownerReferences/0/uid", uid.clone()).await?;
    let joined = first.until_field("/metadata/ownerReferences/1/uid", uid).await?;
    assert_eq!(
        (&joined["metadata"]["ownerReferences"][0], text(&joined["status"]["volumeGroupSnapshotName"])),
        (&backup, "db")
    );
    assert_eq!(joined["metadata"]["finalizers"], json!([SOURCE, BOUND]));
    group.delete_and_wait().await?;
    release(&w.content_of(&first).await?).await?;
    first.until_gone().await
}

async fn a_member_of_an_earlier_release_is_still_a_member(w: &mut World) -> Result<()> {
    // These CRDs serve no `v1` either.
    w.api.define_group_snapshots_at("v1beta2").await?;
    prepare(w).await?;
    let path = format!("/apis/groupsnapshot.storage.k8s.io/v1beta2/namespaces/{}/volumegroupsnapshots", w.name);
    let group = json!({
        "apiVersion": "groupsnapshot.storage.k8s.io/v1beta2",
        "kind": "VolumeGroupSnapshot",
        "metadata": {"name": "db", "finalizers": [GROUP_BOUND]},
        "spec": {"source": {"volumeGroupSnapshotContentName": "gone"}},
    });
    let uid = w.api.call(http::Method::POST, &path, Some(&group)).await?["metadata"]["uid"].take();
    let owner = json!({"apiVersion": "groupsnapshot.storage.k8s.io/v1beta1", "kind": "VolumeGroupSnapshot", "name": "db", "uid": uid});
    let old = json!({
        "metadata": {"ownerReferences": [owner], "finalizers": [IN_GROUP]},
        "spec": {"volumeSnapshotClassName": null},
    });
    let snapshot = w.snapshot("snapshot-old", "data", old).await?;
    let controller = w.start(SnapshotController, &format!("{GROUPS} {NO_RETRIES}")).await?;
    w.until_snapshots_reconciled(&controller).await?;
    assert!(snapshot.read().await?["status"]["error"].is_null());
    assert_eq!(w.api.list("VolumeSnapshotContent").await?, [Value::Null; 0]);

    let group = w.api.object("VolumeGroupSnapshot", "db").at_version("v1beta2");
    until_failed(&group, "GroupSnapshotContentMissing", "gone").await?;
    group.delete_and_wait().await?;
    snapshot.until_gone().await
}
