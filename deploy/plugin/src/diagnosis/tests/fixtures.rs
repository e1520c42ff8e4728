//! Small clusters, as the API server would send them.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::{
    cluster::{Cluster, Read},
    name::Resource,
};

pub const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);
pub const ATTACHER: &str = "external-attacher/disk-test";

pub fn ago(minutes: i64) -> Timestamp {
    NOW - SignedDuration::from_mins(minutes)
}

pub fn deleted(finalizers: &[&str]) -> Value {
    json!({"metadata": {"deletionTimestamp": ago(10), "finalizers": finalizers}})
}

pub fn rpc(code: &str) -> String {
    format!("rpc error: code = {code} desc = no")
}

#[derive(Clone, Default)]
pub struct World(Vec<(Resource, Value)>);

fn resource(kind: &str) -> Resource {
    Resource::ALL.into_iter().find(|resource| resource.kind().name == kind).unwrap()
}

impl World {
    /// A driver that is installed and leads, and a claim that it has not answered.
    pub fn pending() -> Self {
        let claim = json!({"spec": {"storageClassName": "fast", "resources": {"requests": {"storage": "1Gi"}}}});
        Self::default()
            .with("StorageClass", "fast", json!({"provisioner": "disk.test"}))
            .with("CSIDriver", "disk.test", json!({}))
            .with("Node", "n1", json!({"metadata": {"labels": {"zone": "a"}}}))
            .with("CSINode", "n1", json!({"spec": {"drivers": [{"name": "disk.test"}]}}))
            .lease("disk-test", 0)
            .with("PersistentVolumeClaim", "data", claim)
    }

    /// The claim is bound and attached, and a pod runs with it.
    pub fn running() -> Self {
        let volume = json!({
            "accessModes": ["ReadWriteOnce"],
            "claimRef": {"namespace": "ns", "name": "data"},
            "persistentVolumeReclaimPolicy": "Delete",
            "csi": {"driver": "disk.test", "volumeHandle": "vol-1"},
        });
        let bound = json!({"spec": {"volumeName": "pv"}, "status": {"phase": "Bound", "capacity": {"storage": "1Gi"}}});
        Self::pending()
            .with("PersistentVolumeClaim", "data", bound)
            .with("PersistentVolume", "pv", json!({"spec": volume, "status": {"phase": "Bound"}}))
            .attachment("va", "n1", true)
            .pod("web", Some("n1"), "Running")
    }

    /// A snapshot of the claim has its content, and is not ready.
    pub fn snapshotting() -> Self {
        let snapshot = json!({
            "spec": {"source": {"persistentVolumeClaimName": "data"}},
            "status": {"boundVolumeSnapshotContentName": "content"},
        });
        let content =
            json!({"spec": {"driver": "disk.test", "volumeSnapshotRef": {"namespace": "ns", "name": "snap"}}});
        Self::running().with("VolumeSnapshot", "snap", snapshot).with("VolumeSnapshotContent", "content", content)
    }

    /// Merges `patch` into an object, which is made an hour old if it is new.
    pub fn with(mut self, kind: &str, name: &str, patch: Value) -> Self {
        let resource = resource(kind);
        let known = self.0.iter().position(|(it, object)| *it == resource && object["metadata"]["name"] == name);
        let at = known.unwrap_or_else(|| {
            let namespace = if resource.kind().namespaced { "ns" } else { "" };
            let metadata = json!({"name": name, "namespace": namespace, "uid": format!("uid-{name}"), "creationTimestamp": ago(60)});
            self.0.push((resource, json!({"metadata": metadata})));
            self.0.len() - 1
        });
        merge(&mut self.0[at].1, patch);
        self
    }

    pub fn without(mut self, kind: &str) -> Self {
        self.0.retain(|(it, _)| *it != resource(kind));
        self
    }

    pub fn pod(self, name: &str, node: Option<&str>, phase: &str) -> Self {
        let spec = json!({"nodeName": node, "volumes": [{"persistentVolumeClaim": {"claimName": "data"}}]});
        self.with("Pod", name, json!({"spec": spec, "status": {"phase": phase}}))
    }

    pub fn attachment(self, name: &str, node: &str, attached: bool) -> Self {
        let spec = json!({"attacher": "disk.test", "nodeName": node, "source": {"persistentVolumeName": "pv"}});
        self.with("VolumeAttachment", name, json!({"spec": spec, "status": {"attached": attached}}))
    }

    pub fn lease(self, name: &str, minutes_ago: i64) -> Self {
        let spec = json!({"holderIdentity": "controller-0", "leaseDurationSeconds": 15, "renewTime": ago(minutes_ago)});
        self.with("Lease", name, json!({"metadata": {"namespace": "system"}, "spec": spec}))
    }

    pub fn warning(self, object: &str, reason: &str, message: &str, minutes_ago: i64) -> Self {
        let about = json!({"name": object, "uid": format!("uid-{object}")});
        let event =
            json!({"involvedObject": about, "reason": reason, "message": message, "lastTimestamp": ago(minutes_ago)});
        self.with("Event", &format!("{object}.{reason}.{minutes_ago}"), event)
    }

    pub fn cluster(&self) -> Cluster {
        self.cluster_but(None)
    }

    /// A cluster of which everything has been listed, apart from a kind that is `forbidden`.
    pub fn cluster_but(&self, forbidden: Option<Resource>) -> Cluster {
        let mut cluster = Cluster::default();
        for (resource, object) in self.0.iter().filter(|(resource, _)| Some(*resource) != forbidden) {
            cluster.insert(*resource, object);
        }
        assert_eq!(cluster.failed_objects().next().and_then(|read| cluster.outcome(read)), None);
        for resource in Resource::ALL {
            cluster
                .record(Read::List(resource, String::new()), (Some(resource) == forbidden).then(|| "forbidden".into()));
        }
        cluster
    }
}

fn merge(object: &mut Value, patch: Value) {
    let (Value::Object(fields), Value::Object(patch)) = (&mut *object, &patch) else { return *object = patch };
    for (key, value) in patch {
        if value.is_null() {
            fields.remove(key);
        } else {
            merge(fields.entry(key).or_insert(json!({})), value.clone());
        }
    }
}
