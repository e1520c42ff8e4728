//! The permissions that upstream's stock roles give each controller.

use anyhow::Result;
use http::Method;
use serde_json::{Value, json};

use crate::{api::Api, wait};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Provisioner,
    Attacher,
    Resizer,
    Snapshotter,
    SnapshotController,
}

/// Resources, each as `plural` or `plural.group`, and the verbs on them.
type Rules = &'static [(&'static str, &'static str)];

const READ: &str = "get list watch";
const EVENTS: (&str, &str) = ("events", "list watch create update patch");
const LEASES: (&str, &str) = ("leases.coordination.k8s.io", "get list watch create update delete");
const SNAPSHOT_CLASSES: &str =
    "volumesnapshotclasses.snapshot.storage.k8s.io volumegroupsnapshotclasses.groupsnapshot.storage.k8s.io";
const CONTENTS: &str =
    "volumesnapshotcontents.snapshot.storage.k8s.io volumegroupsnapshotcontents.groupsnapshot.storage.k8s.io";
const CONTENT_STATUSES: &str = "volumesnapshotcontents/status.snapshot.storage.k8s.io \
    volumegroupsnapshotcontents/status.groupsnapshot.storage.k8s.io";

impl Role {
    /// The controllers that a volume's life needs.
    pub const ALL: [Self; 3] = [Self::Provisioner, Self::Attacher, Self::Resizer];
    /// Those that a snapshot's life needs as well.
    pub const SNAPSHOTS: [Self; 2] = [Self::SnapshotController, Self::Snapshotter];

    /// Also the name of its service account.
    pub fn program(self) -> &'static str {
        match self {
            Self::Provisioner => "csi-provisioner",
            Self::Attacher => "csi-attacher",
            Self::Resizer => "csi-resizer",
            Self::Snapshotter => "csi-snapshotter",
            Self::SnapshotController => "snapshot-controller",
        }
    }

    /// For the whole cluster, and for the sidecar's own namespace.
    fn stock(self) -> [Rules; 2] {
        match self {
            Self::Provisioner => [
                &[
                    ("persistentvolumes", "get list watch create patch delete"),
                    ("persistentvolumeclaims volumesnapshots.snapshot.storage.k8s.io", "get list watch update"),
                    (
                        "nodes csinodes.storage.k8s.io storageclasses.storage.k8s.io volumeattachments.storage.k8s.io",
                        READ,
                    ),
                    ("volumesnapshotcontents.snapshot.storage.k8s.io", "get list"),
                    EVENTS,
                ],
                &[
                    LEASES,
                    ("csistoragecapacities.storage.k8s.io", "get list watch create update patch delete"),
                    ("pods replicasets.apps", "get"),
                ],
            ],
            Self::Attacher => [
                &[
                    ("persistentvolumes volumeattachments.storage.k8s.io", "get list watch patch"),
                    ("volumeattachments/status.storage.k8s.io", "patch"),
                    ("csinodes.storage.k8s.io", READ),
                ],
                &[LEASES],
            ],
            Self::Resizer => [
                &[
                    ("persistentvolumes", "get list watch patch"),
                    ("persistentvolumeclaims pods volumeattributesclasses.storage.k8s.io", READ),
                    ("persistentvolumeclaims/status", "patch"),
                    EVENTS,
                ],
                &[LEASES],
            ],
            Self::Snapshotter => [
                &[
                    (SNAPSHOT_CLASSES, READ),
                    (CONTENTS, "get list watch update patch"),
                    (CONTENT_STATUSES, "update patch"),
                    EVENTS,
                ],
                &[LEASES],
            ],
            Self::SnapshotController => [
                &[
                    ("persistentvolumes", READ),
                    ("persistentvolumeclaims", "get list watch update"),
                    (SNAPSHOT_CLASSES, READ),
                    (CONTENTS, "get list watch create update patch delete"),
                    (CONTENT_STATUSES, "patch"),
                    ("volumesnapshots.snapshot.storage.k8s.io", "get list watch create update patch delete"),
                    ("volumesnapshots/status.snapshot.storage.k8s.io", "update patch"),
                    ("volumegroupsnapshots.groupsnapshot.storage.k8s.io", "get list watch update patch"),
                    ("volumegroupsnapshots/status.groupsnapshot.storage.k8s.io", "update patch"),
                    EVENTS,
                ],
                &[LEASES],
            ],
        }
    }
}

/// Gives `account` the stock role, less what `withheld` picks by resource and verb.
pub async fn grant_stock(api: &Api, account: &str, role: Role, withheld: impl Fn(&str, &str) -> bool) -> Result<()> {
    for (kind, rules) in ["ClusterRole", "Role"].into_iter().zip(role.stock()) {
        bind(api, kind, account, rules, &withheld).await?;
    }
    Ok(())
}

/// Adds a rule that holds in the whole cluster.
pub async fn grant(api: &Api, account: &str, resources: &str, verbs: &str) -> Result<()> {
    bind(api, "ClusterRole", account, &[(resources, verbs)], &|_, _| false).await
}

async fn bind(
    api: &Api,
    kind: &str,
    account: &str,
    rules: &[(&str, &str)],
    withheld: &dyn Fn(&str, &str) -> bool,
) -> Result<()> {
    let mut granted = Vec::new();
    for (resources, verbs) in rules {
        for (resource, group) in resources.split(' ').map(|resource| resource.split_once('.').unwrap_or((resource, "")))
        {
            granted
                .extend(verbs.split(' ').filter(|verb| !withheld(resource, verb)).map(|verb| (group, resource, verb)));
        }
    }
    let Some((group, resource, verb)) = granted.first() else { return Ok(()) };
    let (namespace, name) = (&api.namespace, format!("{}-{:08x}", api.namespace, fastrand::u32(..)));
    let rules: Value = granted
        .iter()
        .map(|(group, resource, verb)| json!({"apiGroups": [group], "resources": [resource], "verbs": [verb]}))
        .collect();
    api.create(kind, &name, json!({"rules": rules})).await?;
    let subjects = json!([{"kind": "ServiceAccount", "namespace": namespace, "name": account}]);
    api.create(
        &format!("{kind}Binding"),
        &name,
        json!({"roleRef": {"kind": kind, "name": name}, "subjects": subjects}),
    )
    .await?;

    let attributes = json!({"namespace": namespace, "group": group, "resource": resource, "verb": verb});
    let review = json!({"spec": {"user": format!("system:serviceaccount:{namespace}:{account}"), "resourceAttributes": attributes}});
    let path = api.collection("SubjectAccessReview");
    wait::find("the grant", async || {
        Ok((api.call(Method::POST, &path, Some(&review)).await?["status"]["allowed"] == true).then_some(()))
    })
    .await
}
