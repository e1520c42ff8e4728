//! Each row has a cluster, the object that is asked about, its cause, and a part of what is said of it.

use serde_json::{Value, json};

use super::fixtures::{ATTACHER, World, ago, deleted, rpc};
use crate::diagnosis::finalizer::PROVISIONER;

type Case = (World, &'static str, &'static str, &'static str);

const CLAIM: &str = "PersistentVolumeClaim";
const PV: &str = "PersistentVolume";
const VA: &str = "VolumeAttachment";
const CLASS: &str = "StorageClass";
const SNAPSHOT: &str = "VolumeSnapshot";
const CONTENT: &str = "VolumeSnapshotContent";
const CONTENT_FINALIZER: &str = outrigger_common::snapshot::names::CONTENT.finalizer;

pub fn all() -> Vec<Case> {
    [provisioning(), binding(), deleting(), attaching(), pods(), changing(), snapshots()].concat()
}

fn claim(world: World, spec: Value) -> World {
    world.with(CLAIM, "data", Value::from_iter([("spec", spec)]))
}

fn secret(world: World, field: &str) -> World {
    world.with(PV, "pv", json!({"spec": {"csi": {field: {"namespace": "ns", "name": "login"}}}}))
}

fn unschedulable(world: World, message: &str) -> World {
    let conditions = json!([{"type": "PodScheduled", "status": "False", "message": message}]);
    world.pod("web", None, "Pending").with("Pod", "web", json!({"status": {"conditions": conditions}}))
}

fn provisioning() -> Vec<Case> {
    let pending = World::pending;
    let failed = |message: &str| pending().warning("data", "ProvisioningFailed", message, 1);
    let templated = json!({"parameters": {
        "csi.storage.k8s.io/provisioner-secret-name": "${pvc.name}-key",
        "csi.storage.k8s.io/provisioner-secret-namespace": "${pvc.namespace}",
    }});
    let with_secret = pending().with(CLASS, "fast", templated);
    let on = |world: World, node| {
        world.with(CLAIM, "data", json!({"metadata": {"annotations": {"volume.kubernetes.io/selected-node": node}}}))
    };
    let provisioner = |name: &str| pending().with(CLASS, "fast", json!({"provisioner": name}));
    let source = |kind| json!({"dataSource": {"kind": kind, "name": "snap"}});
    vec![
        (World::running(), "pod/web", "", ""),
        (pending(), "pvc/data", "Unanswered", "create a volume of 1Gi"),
        (claim(pending(), json!({"storageClassName": "fsat"})), "pvc/data", "ClassMissing", "did you mean fast?"),
        (claim(pending(), json!({"storageClassName": "gold"})), "pvc/data", "ClassMissing", "StorageClass gold."),
        (
            claim(pending(), json!({"volumeAttributesClassName": "x"})),
            "pvc/data",
            "ClassMissing",
            "VolumeAttributesClass x",
        ),
        (provisioner("disc.test"), "pvc/data", "DriverNotInstalled", "did you mean disk.test?"),
        (provisioner("kubernetes.io/aws-ebs"), "pvc/data", "DriverNotInstalled", "ebs.csi.aws.com"),
        (provisioner("example.com/local-path"), "pvc/data", "Unanswered", ""),
        (provisioner("kubernetes.io/no-provisioner"), "pvc/data", "NoMatchingVolume", "no provisioner"),
        (pending().without("CSIDriver").without("Lease"), "pvc/data", "Unanswered", ""),
        (with_secret.clone(), "pvc/data", "SecretMissing", "ns/data-key"),
        (with_secret.with("Secret", "data-key", json!({})), "pvc/data", "Unanswered", ""),
        (pending().lease("disk-test", 5), "pvc/data", "NoLeader", "system/disk-test"),
        (pending().with("Lease", "disk-test", json!({"spec": {"holderIdentity": ""}})), "pvc/data", "NoLeader", ""),
        (failed("refused").lease("disk-test", 30), "pvc/data", "ProvisioningFailed", "refused"),
        (failed("new").warning("data", "ProvisioningFailed", "old", 9), "pvc/data", "ProvisioningFailed", "\"new\""),
        (failed("storageclass.storage.k8s.io \"fast\" not found"), "pvc/data", "Unanswered", ""),
        (pending().warning("earlier-claim", "ProvisioningFailed", "no", 1), "pvc/data", "Unanswered", ""),
        (failed(&rpc("Internal")), "pvc/data", "ProvisioningFailed", "kubectl outrigger retry pvc/data -n ns"),
        (failed(&rpc("DeadlineExceeded")), "pvc/data", "Timeout", "--timeout"),
        (failed(&rpc("ResourceExhausted")), "pvc/data", "NoCapacity", "needs 1Gi"),
        (failed("secrets \"a\" is forbidden: User \"b\" cannot get"), "pvc/data", "PermissionMissing", "secrets"),
        (on(pending(), "n9"), "pvc/data", "NodeGone", "n9"),
        (on(failed("no topology"), "n1").without("CSINode"), "pvc/data", "DriverNotOnNode", "n1"),
        (claim(pending(), source(SNAPSHOT)), "pvc/data", "SourceMissing", "VolumeSnapshot ns/snap"),
        (claim(pending(), source(CLAIM)).with(CLAIM, "snap", json!({})), "pvc/data", "SourceNotReady", "why pvc/snap"),
        (claim(pending(), source("Backup")), "pvc/data", "SourceNotReady", "populator"),
    ]
}

fn binding() -> Vec<Case> {
    let late = || World::pending().with(CLASS, "fast", json!({"volumeBindingMode": "WaitForFirstConsumer"}));
    let capacity =
        json!({"storageClassName": "fast", "capacity": "512Mi", "nodeTopology": {"matchLabels": {"zone": "a"}}});
    let full =
        unschedulable(late(), "1 node(s) did not have enough free storage").with("CSIStorageCapacity", "c", capacity);
    let named = || claim(World::pending(), json!({"volumeName": "pv"}));
    let reserved = json!({"spec": {"claimRef": {"namespace": "ns", "name": "other"}}});
    vec![
        (late(), "pvc/data", "WaitsForPod", ""),
        (late().pod("web", Some("n1"), "Pending"), "pod/web", "SchedulerBypassed", "n1"),
        (unschedulable(late(), "Insufficient cpu"), "pvc/data", "Unschedulable", "Insufficient cpu"),
        (full, "pod/web", "NoCapacity", "512Mi at zone=a"),
        (claim(World::pending(), json!({"storageClassName": ""})), "pvc/data", "NoMatchingVolume", "no StorageClass"),
        (named(), "pvc/data", "VolumeMissing", "PV pv"),
        (named(), "pvc/data", "VolumeMissing", "the policy Retain"),
        (named().with(PV, "pv", reserved), "pvc/data", "VolumeTaken", "ns/other"),
    ]
}

fn deleting() -> Vec<Case> {
    let gone = |finalizer| World::running().with(CLAIM, "data", deleted(&[finalizer]));
    let released = || World::running().without(CLAIM).with(PV, "pv", json!({"status": {"phase": "Released"}}));
    let detached = || released().without(VA);
    let failed = |message: &str| detached().warning("pv", "VolumeFailedDelete", message, 1);
    let retained = || detached().with(PV, "pv", json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}}));
    let annotations = json!({"metadata": {"annotations": {
        "volume.kubernetes.io/provisioner-deletion-secret-name": "login",
        "volume.kubernetes.io/provisioner-deletion-secret-namespace": "ns",
    }}});
    let cloning = "provisioner.storage.kubernetes.io/cloning-protection";
    let clone = json!({"spec": {"dataSource": {"kind": CLAIM, "name": "data"}}});
    let orphan = json!({"metadata": {"labels": {"journal.outrigger/orphan": "true"}}});
    vec![
        (gone("kubernetes.io/pvc-protection"), "pvc/data", "HeldByPod", "running pod ns/web"),
        (
            gone("kubernetes.io/pvc-protection").pod("web", Some("n1"), "Succeeded"),
            "pvc/data",
            "HeldByPod",
            "succeeded",
        ),
        (gone("example.com/backup"), "pvc/data", "Finalizer", "example.com/backup"),
        (gone(cloning).with(CLAIM, "copy", clone), "pvc/data", "SourceInUse", "ns/copy"),
        (gone(cloning).warning("data", "SourceInUse", "still filling", 1), "pvc/data", "SourceInUse", "still filling"),
        (gone(cloning), "pvc/data", "Finalizer", "cloning-protection"),
        (
            World::running().with(PV, "pv", deleted(&["kubernetes.io/pv-protection"])),
            "pod/web",
            "HeldByClaim",
            "ns/data",
        ),
        (released(), "pv/pv", "StillAttached", "node n1"),
        (released(), "pv/pv", "StillAttached", "first set the PV's policy to Retain"),
        (detached(), "pv/pv", "Unanswered", "vol-1"),
        (detached().with(PV, "pv", deleted(&[PROVISIONER])).lease("disk-test", 9), "pv/pv", "NoLeader", ""),
        (detached().with(PV, "pv", deleted(&[ATTACHER])), "pv/pv", "Finalizer", ATTACHER),
        (failed(&rpc("Internal")), "pv/pv", "DeleteFailed", "Internal"),
        (failed(&rpc("Internal")).with(PV, "pv", annotations.clone()), "pv/pv", "SecretMissing", "ns/login"),
        (detached().with(PV, "pv", annotations), "pv/pv", "Unanswered", ""),
        (failed("persistentvolume pv is still attached to node n1"), "pv/pv", "Unanswered", ""),
        (failed("the PV twin names the same volume"), "pv/pv", "SharedVolume", "twin"),
        (
            detached().with(PV, "pv", json!({"status": {"phase": "Failed", "message": "no plugin"}})),
            "pv/pv",
            "DeleteFailed",
            "no plugin",
        ),
        (retained(), "pv/pv", "Retained", "any claim may take it"),
        (retained().with(PV, "pv", orphan.clone()).with(CLAIM, "data", json!({})), "pv/pv", "Orphan", "same folder"),
        (retained().with(PV, "pv", orphan), "pv/pv", "Orphan", "kubectl patch pv/pv"),
    ]
}

fn detaching(message: &str) -> World {
    let error = json!({"status": {"detachError": {"message": message, "time": ago(1)}}});
    World::running().with(VA, "va", deleted(&[ATTACHER])).with(VA, "va", error)
}

fn attaching() -> Vec<Case> {
    let waiting = || World::running().attachment("va", "n1", false);
    let failed = |message: &str| {
        waiting().with(VA, "va", json!({"status": {"attachError": {"message": message, "time": ago(1)}}}))
    };
    let former = format!("cannot unpublish the volume \"vol-1\" from the node ID \"old\": {}", rpc("Internal"));
    vec![
        (waiting(), "va/va", "Unanswered", "attach pv to the node n1"),
        (waiting().lease("external-attacher-leader-disk-test", 9), "pvc/data", "NoLeader", "attacher"),
        (failed(&rpc("Internal")), "pv/pv", "AttachFailed", "retry volumeattachment/va"),
        (failed("no ID").without("CSINode"), "va/va", "DriverNotOnNode", "no ID"),
        (secret(waiting(), "controllerPublishSecretRef"), "va/va", "SecretMissing", "ns/login"),
        (waiting().without(PV), "va/va", "VolumeMissing", ""),
        (waiting().with(PV, "pv", deleted(&[ATTACHER])), "va/va", "BeingDeleted", ""),
        (waiting().without("Node"), "va/va", "NodeGone", "n1"),
        (World::running().without("Node"), "va/va", "NodeGone", "n1"),
        (World::running().without("Node"), "va/va", "NodeGone", "the machine itself is gone"),
        (
            failed("busy").with("Node", "n2", json!({})).attachment("other", "n2", true),
            "va/va",
            "AttachedElsewhere",
            "busy",
        ),
        (detaching(&rpc("Internal")), "va/va", "DetachFailed", "from the node n1"),
        (detaching(&rpc("NotFound")), "va/va", "DetachFailed", "retry volumeattachment/va"),
        (detaching(&rpc("Internal")).without("Node"), "va/va", "DetachFailed", "n1, which is gone"),
        (detaching(&rpc("NotFound")).without("Node"), "va/va", "NodeGoneNotFound", "uid-va"),
        (detaching("PersistentVolume \"pv\" not found").without(PV), "va/va", "VolumeMissing", ""),
        (detaching(&rpc("Internal")).without(PV), "va/va", "DetachFailed", ""),
        (detaching(&former), "va/va", "FormerNodeId", "old"),
        (World::running().with(VA, "va", deleted(&["example.com/x"])), "va/va", "Finalizer", ""),
    ]
}

fn pods() -> Vec<Case> {
    let starting = || World::running().pod("web", Some("n1"), "Pending");
    let moved = |world: World| {
        let registered = json!({"spec": {"drivers": [{"name": "disk.test"}]}});
        world.with("Node", "n2", json!({})).with("CSINode", "n2", registered).pod("next", Some("n2"), "Pending")
    };
    let not_ready = |status: &str| {
        let conditions = json!([{"type": "Ready", "status": status, "lastTransitionTime": ago(20)}]);
        moved(World::running()).with("Node", "n1", json!({"status": {"conditions": conditions}}))
    };
    let mounted = json!({"status": {"conditions": [{"type": "PodReadyToStartContainers", "status": "True"}]}});
    let ephemeral = json!({"spec": {"volumes": [{"name": "tmp", "ephemeral": {}}]}});
    let sidecar = |state: Value| {
        let statuses = json!([{"name": "c", "ready": false, "state": state}]);
        let pod = json!({"spec": {"containers": [{"name": "c", "image": "csi-resizer"}]}, "status": {"containerStatuses": statuses}});
        World::default().with("Pod", "controller", pod)
    };
    vec![
        (starting(), "pod/web", "", ""),
        (starting().without(CLAIM), "pod/web", "ClaimMissing", "ns/data"),
        (starting().with("Pod", "web", ephemeral), "pod/web", "ClaimMissing", "ns/web-tmp"),
        (starting().with(CLAIM, "data", deleted(&["f"])), "pod/web", "BeingDeleted", ""),
        (starting().without("CSINode"), "pod/web", "DriverNotOnNode", "n1"),
        (secret(starting(), "nodeStageSecretRef"), "pod/web", "SecretMissing", "kubelet"),
        (starting().warning("web", "FailedMount", "bad superblock", 1), "pod/web", "MountFailed", "bad superblock"),
        (starting().warning("web", "FailedMount", "earlier", 9).with("Pod", "web", mounted), "pod/web", "", ""),
        (
            unschedulable(World::running(), "1 node(s) had volume node affinity conflict"),
            "pod/web",
            "Unschedulable",
            "affinity",
        ),
        (unschedulable(World::running(), "Insufficient cpu"), "pod/web", "", ""),
        (moved(World::running()), "pod/next", "AttachedElsewhere", "pod ns/web uses it"),
        (
            moved(World::running()).with(PV, "pv", json!({"spec": {"accessModes": ["ReadWriteMany"]}})),
            "pod/next",
            "",
            "",
        ),
        (not_ready("Unknown"), "pod/next", "NodeNotReady", "out-of-service"),
        (not_ready("False"), "pod/next", "NodeNotReady", "\"command\":null"),
        (moved(detaching(&rpc("Internal"))), "pod/next", "DetachFailed", "n1"),
        (moved(detaching(&rpc("NotFound")).without("Node")), "pod/next", "NodeGoneNotFound", "vol-1"),
        (
            sidecar(json!({"terminated": {"exitCode": 255}})),
            "pod/controller",
            "SidecarExits",
            "neither grow nor modify",
        ),
        (World::running().warning("lost", "UnfinishedVolume", "by hand", 1), "pv/lost", "UnfinishedVolume", "by hand"),
        (sidecar(json!({"running": {}})), "pod/controller", "SidecarNotReady", "logs pod/controller -n ns -c c"),
    ]
}

fn changing() -> Vec<Case> {
    let growing = || claim(World::running(), json!({"resources": {"requests": {"storage": "2Gi"}}}));
    let with = |world: World, kind: &str, message: &str| {
        let conditions = json!([{"type": kind, "status": "True", "reason": "Internal", "message": message}]);
        world.with(CLAIM, "data", json!({"status": {"conditions": conditions}}))
    };
    let failed = |code| with(growing(), "ControllerResizeError", &rpc(code));
    let infeasible = json!({"status": {"allocatedResourceStatuses": {"storage": "ControllerResizeInfeasible"}}});
    let unclassed = || claim(World::running(), json!({"volumeAttributesClassName": "gold"}));
    let modifying = || unclassed().with("VolumeAttributesClass", "gold", json!({}));
    let unable = "the driver disk.test does not have the capability MODIFY_VOLUME";
    vec![
        (growing(), "pod/web", "Unanswered", "from 1Gi to 2Gi"),
        (growing().lease("external-resizer-disk-test", 9), "pvc/data", "NoLeader", "resizer"),
        (secret(growing(), "controllerExpandSecretRef"), "pvc/data", "SecretMissing", ""),
        (growing().warning("data", "VolumeResizeFailed", &rpc("DeadlineExceeded"), 1), "pvc/data", "Timeout", ""),
        (failed("Internal"), "pvc/data", "ResizeFailed", "Internal"),
        (failed("FailedPrecondition"), "pvc/data", "InUse", ""),
        (failed("OutOfRange").with(CLAIM, "data", infeasible), "pvc/data", "Infeasible", "OutOfRange"),
        (with(growing(), "NodeResizeError", "resize2fs"), "pvc/data", "ResizeFailed", "kubelet"),
        (with(growing(), "FileSystemResizePending", ""), "pvc/data", "NodeExpansion", "ns/web"),
        (with(growing(), "FileSystemResizePending", "").without("Pod"), "pvc/data", "WaitsForPod", "next mounted"),
        (unclassed(), "pvc/data", "ClassMissing", "gold"),
        (unclassed(), "pvc/data", "ClassMissing", "Do not delete a claim that is bound"),
        (with(modifying(), "ModifyVolumeError", "busy"), "pvc/data", "ModifyFailed", "Internal desc = busy"),
        (modifying().warning("data", "VolumeModifyFailed", unable, 1), "pvc/data", "Unsupported", "MODIFY_VOLUME"),
    ]
}

fn snapshots() -> Vec<Case> {
    let taking = World::snapshotting;
    let unbound = || taking().without(CONTENT).with(SNAPSHOT, "snap", json!({"status": null}));
    let failed = || {
        taking().with(CONTENT, "content", json!({"status": {"error": {"message": rpc("Internal"), "time": ago(1)}}}))
    };
    let ready = json!({"status": {"readyToUse": true}});
    let taken = || taking().with(SNAPSHOT, "snap", ready.clone()).with(CONTENT, "content", ready.clone());
    let restore = json!({"spec": {"storageClassName": "fast", "dataSource": {"kind": SNAPSHOT, "name": "snap"}}});
    let gone = |finalizer: &str| {
        taken().with(SNAPSHOT, "snap", deleted(&[&format!("snapshot.storage.kubernetes.io/{finalizer}")]))
    };
    let undeletable = gone("volumesnapshot-bound-protection")
        .with(CONTENT, "content", deleted(&[CONTENT_FINALIZER]))
        .warning("content", "SnapshotDeleteError", "refused", 1);
    let open = |world: World| {
        let annotations = json!({"snapshot.storage.kubernetes.io/volumesnapshot-being-created": "yes"});
        let world = world.with(CONTENT, "content", json!({"metadata": {"annotations": annotations}}));
        world.with(CONTENT, "content", deleted(&[CONTENT_FINALIZER]))
    };
    let source = deleted(&["snapshot.storage.kubernetes.io/pvc-as-source-protection"]);
    vec![
        (taken(), "vs/snap", "", ""),
        (taking(), "vs/snap", "Unanswered", "snapshotter of disk.test"),
        (taking().lease("external-snapshotter-leader-disk-test", 9), "vsc/content", "NoLeader", ""),
        (failed(), "vs/snap", "SnapshotFailed", "Internal"),
        (failed().with(CLAIM, "copy", restore.clone()), "pvc/copy", "SnapshotFailed", "ns/snap"),
        (taking().without(CONTENT), "vs/snap", "SourceMissing", "content"),
        (unbound(), "vs/snap", "Unanswered", "that one is installed"),
        (unbound().lease("snapshot-controller-leader", 9), "vs/snap", "NoLeader", "snapshot controller"),
        (unbound().without(CLAIM), "vs/snap", "SourceMissing", "ns/data"),
        (
            unbound().with(SNAPSHOT, "snap", json!({"spec": {"volumeSnapshotClassName": "x"}})),
            "vs/snap",
            "ClassMissing",
            "Class x",
        ),
        (gone("volumesnapshot-as-source-protection").with(CLAIM, "copy", restore), "vs/snap", "SourceInUse", "ns/copy"),
        (
            gone("volumesnapshot-in-group-protection").warning("snap", "SnapshotDeletePending", "its group exists", 1),
            "vs/snap",
            "Finalizer",
            "its group exists",
        ),
        (failed().with(CONTENT, "content", deleted(&[CONTENT_FINALIZER])), "vsc/content", "DeleteFailed", "Internal"),
        (open(taking()), "vsc/content", "SnapshotCallOpen", "may leave a snapshot"),
        (open(failed()), "vsc/content", "SnapshotCallOpen", "Internal"),
        (open(taking()).lease("external-snapshotter-leader-disk-test", 9), "vsc/content", "NoLeader", ""),
        (undeletable, "vs/snap", "DeleteFailed", "refused"),
        (taking().with(CLAIM, "data", source), "pvc/data", "SourceInUse", "ns/snap"),
    ]
}
