//! Every cause that can block an object, with its remedy.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Nature {
    /// Something has gone wrong, so the object is stuck however young it is.
    Failure,
    /// It should pass by itself, so the object is stuck only once it has lasted.
    Wait,
    /// It is how Kubernetes is meant to work, so the object is never stuck.
    Intended,
}

#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Cause {
    /// It stays the same in later releases, for the sake of scripts.
    #[serde(rename = "cause")]
    pub id: &'static str,
    #[serde(skip)]
    pub nature: Nature,
    pub title: &'static str,
    pub remedy: &'static str,
}

macro_rules! causes {
    ($($name:ident, $id:literal, $nature:ident, $title:literal, $remedy:literal;)*) => {
        $(pub const $name: &Cause = &Cause { id: $id, nature: Nature::$nature, title: $title, remedy: $remedy };)*
        #[cfg(test)]
        pub const ALL: &[&Cause] = &[$($name),*];
    };
}

causes! {
    SECRET_MISSING, "SecretMissing", Failure, "A Secret is missing",
    "Create the Secret, and then retry.";

    NO_LEADER, "NoLeader", Failure, "No replica of the controller leads",
    "See why the controller's pods are not running, cannot reach their driver, or may not write Leases.";

    DRIVER_NOT_INSTALLED, "DriverNotInstalled", Failure, "The driver is not installed",
    "Install the driver. If its name is misspelt in a class, create the class again with the right one.";

    DRIVER_NOT_ON_NODE, "DriverNotOnNode", Wait, "The driver has not registered on the node",
    "See whether the driver's node pod runs there, and whether its registrar has the kubelet's real folder.";

    PERMISSION_MISSING, "PermissionMissing", Failure, "The controller's role lacks a rule",
    "Grant the rule that the error names. `kubectl outrigger check`, in the driver's namespace, prints the RBAC \
     to add.";

    TIMEOUT, "Timeout", Failure, "The driver does not answer in time",
    "See the driver's log and the storage. If the call is merely slow, raise the flag that the error names, or else \
     the sidecar's --timeout.";

    UNANSWERED, "Unanswered", Wait, "The controller has reported nothing",
    "It may be at work or have a backlog, or its events may have expired. See the leader's log.";

    CLASS_MISSING, "ClassMissing", Failure, "A class does not exist",
    "Create the class, or name another. A pending claim must be created again to change its StorageClass. \
     Do not delete a claim that is bound: its volume may be deleted with it.";

    NO_MATCHING_VOLUME, "NoMatchingVolume", Wait, "No PV matches the claim, and nothing will make one",
    "Create a PV with the claim's class, size and modes, or give the claim a class that has a provisioner.";

    WAITS_FOR_POD, "WaitsForPod", Intended, "The claim waits for a pod",
    "Start a pod that uses the claim.";

    SCHEDULER_BYPASSED, "SchedulerBypassed", Failure, "The pod's nodeName bypasses the scheduler",
    "Choose the node with a nodeSelector instead, so that the scheduler selects it for the claim.";

    UNSCHEDULABLE, "Unschedulable", Wait, "No node suits the pod and its volumes",
    "Compare the pod's constraints with each PV's node affinity and each node's limit on volumes, or add a node.";

    NO_CAPACITY, "NoCapacity", Failure, "The storage has no room",
    "Free or add capacity or quota there, allow another zone, or create the pending claim again with a smaller size.";

    SOURCE_MISSING, "SourceMissing", Failure, "The source does not exist",
    "Create the source, or create this object again with another.";

    SOURCE_NOT_READY, "SourceNotReady", Wait, "The source is not ready",
    "See what the source waits for.";

    PROVISIONING_FAILED, "ProvisioningFailed", Failure, "The volume cannot be created",
    "Mend what the error names, and then retry.";

    VOLUME_MISSING, "VolumeMissing", Failure, "The PV does not exist",
    "Create the PV again with the same name and volume handle, and the policy Retain: with Delete, a PV whose claim \
     is gone deletes the volume. Removing a finalizer instead leaves the volume attached.";

    VOLUME_TAKEN, "VolumeTaken", Failure, "The PV is reserved for another claim",
    "Name another PV. If this one is released and its data is meant for this claim, first set its policy to Retain. \
     Then put this claim's namespace and name in its claimRef, with no uid.";

    CLAIM_MISSING, "ClaimMissing", Wait, "The pod's claim does not exist",
    "Create the claim, or correct its name in the pod's template.";

    BEING_DELETED, "BeingDeleted", Failure, "It needs an object that is being deleted",
    "A deletion cannot be withdrawn. To keep the data, set the PV's policy to Retain before the object goes.";

    HELD_BY_POD, "HeldByPod", Wait, "A pod still uses the claim",
    "To keep the data, first set the PV's policy to Retain. Then delete the pod, or scale down what owns it.";

    HELD_BY_CLAIM, "HeldByClaim", Wait, "The PV is still bound",
    "The PV works for as long as its claim exists. To keep the data, first set the PV's policy to Retain. \
     Deleting the claim then lets the PV go, and with the policy Delete its volume too.";

    SOURCE_IN_USE, "SourceInUse", Wait, "It is still being copied",
    "Let the copy finish. Deleting the claim or snapshot that is made from it lets the source go too, and may leave \
     no copy of the data.";

    FINALIZER, "Finalizer", Wait, "A finalizer has not been removed",
    "See whether the finalizer's owner is running. Remove the finalizer only if you accept what that costs.";

    STILL_ATTACHED, "StillAttached", Wait, "The volume is still attached",
    "To keep the data, first set the PV's policy to Retain. Then stop the pods that use it on that node.";

    ATTACHED_ELSEWHERE, "AttachedElsewhere", Wait, "The volume is still attached to another node",
    "Stop the pods that use it there, or run this one on that node. A Deployment needs the strategy Recreate.";

    NODE_NOT_READY, "NodeNotReady", Wait, "The node that has the volume is not ready",
    "Bring the node back. Only if the machine is powered off for certain, taint it as out of service: \
     otherwise two nodes may write to the volume.";

    NODE_GONE, "NodeGone", Wait, "The node is gone",
    "Make sure that the machine itself is gone: one that still runs may go on writing to its volumes. Then delete \
     the pods that are still assigned to it, so that Kubernetes detaches their volumes.";

    NODE_GONE_NOT_FOUND, "NodeGoneNotFound", Failure, "The node is gone, and the driver answers NotFound",
    "Retries will not end this. Make sure that the machine itself is gone, and not only its Node. Make sure in the \
     storage that the volume is detached from it, and detach it there if not. Only then remove the finalizer.";

    ATTACH_FAILED, "AttachFailed", Failure, "The volume cannot be attached",
    "Mend what the error names, and then retry.";

    DETACH_FAILED, "DetachFailed", Failure, "The volume cannot be detached",
    "Mend what the error names, and then retry. Removing the finalizer leaves the volume attached.";

    FORMER_NODE_ID, "FormerNodeId", Failure, "The volume cannot be detached from the node's former ID",
    "Mend the driver's error. Or detach the volume by hand, and remove that ID from the attachment's annotations.";

    MOUNT_FAILED, "MountFailed", Failure, "The kubelet cannot mount a volume",
    "Mend what the error names. The log of the driver's pod on that node has more.";

    DELETE_FAILED, "DeleteFailed", Failure, "It cannot be deleted from the storage",
    "To keep the data, set the policy to Retain. Otherwise mend what the error names, and then retry. \
     Removing the object by force leaves its data in the storage.";

    SHARED_VOLUME, "SharedVolume", Failure, "Another PV names the same volume",
    "If the volume is still wanted, set this PV's policy to Retain, and only then delete this PV. Otherwise the \
     volume is deleted once the other PV is released with the policy Delete too.";

    RETAINED, "Retained", Intended, "The PV is released and retained",
    "To use it again, put the new claim's namespace and name in its claimRef, with no uid: without a claimRef, any \
     claim may take it. To delete its data for good, make sure that no other PV has its handle, and set its policy \
     to Delete.";

    ORPHAN, "Orphan", Failure, "A volume was made for a claim that no longer wants it",
    "Look at its data, which may have been used. Only if no other PV or claim uses the volume, delete it for good by \
     setting the PV's policy to Delete.";

    UNFINISHED_VOLUME, "UnfinishedVolume", Failure, "A volume may exist that no PV names",
    "Look for a volume of that name in the storage, and do what the error says. Before you delete one, make sure \
     that no PV has its handle. `kubectl outrigger orphans -A` shows any journal entry that is left.";

    RESIZE_FAILED, "ResizeFailed", Failure, "The volume cannot be expanded",
    "Mend what the error names, and then retry.";

    MODIFY_FAILED, "ModifyFailed", Failure, "The volume cannot be modified",
    "Mend what the error names, and then retry.";

    INFEASIBLE, "Infeasible", Failure, "The driver calls the change infeasible",
    "Ask for a smaller size, or name another VolumeAttributesClass.";

    UNSUPPORTED, "Unsupported", Failure, "The driver or the resizer cannot make such a change",
    "Withdraw the request, or provide what the error names.";

    IN_USE, "InUse", Failure, "The driver does not expand a volume that is in use",
    "Stop the pods that use the claim, and start them again once it has grown.";

    NODE_EXPANSION, "NodeExpansion", Wait, "The kubelet has yet to grow the file system",
    "See the pod's events. If the driver cannot grow a mounted file system, restart the pod.";

    SNAPSHOT_FAILED, "SnapshotFailed", Failure, "The snapshot cannot be taken",
    "Mend what the error names, and then retry.";

    SNAPSHOT_CALL_OPEN, "SnapshotCallOpen", Wait, "The call that takes the snapshot has had no clear answer",
    "The snapshotter repeats the call, and deletes the snapshot once it knows the outcome. Mend what the error \
     names, such as a class that is gone. Removing the annotation volumesnapshot-being-created lets the content go, \
     and may leave a snapshot in the storage.";

    SIDECAR_EXITS, "SidecarExits", Failure, "A sidecar keeps exiting",
    "The last lines of its log name the cause.";

    SIDECAR_NOT_READY, "SidecarNotReady", Wait, "A sidecar is not ready",
    "See its log and the driver's. Both must mount the same socket, and the sidecar's user must be allowed to use it. \
     A controller also waits for any RBAC rule that its log names.";
}
