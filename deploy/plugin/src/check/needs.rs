//! The RBAC rules that each of Outrigger's controllers uses, and what the lack of each costs.

use super::{command_line::CommandLine, report::Severity};
use crate::sidecar::{ATTACHER, PROVISIONER, RESIZER, SNAPSHOT_CONTROLLER, SNAPSHOTTER};

pub const JOURNAL_OFF: &str = "the journal is off, so a crash can leak a volume, as with upstream";
const STOPS: &str = "it cannot work";
const POLLS: &str = "it lists that kind every 10 seconds instead";
const LEASES: &str = "leases.coordination.k8s.io";

#[derive(Clone, Copy)]
pub struct Need {
    /// As `plural` or `plural.group`, separated by spaces.
    pub resources: &'static str,
    pub verbs: &'static str,
    pub scope: Scope,
    pub severity: Severity,
    pub cost: &'static str,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Cluster,
    Pod,
    /// The namespace of the Leases. A rule may be limited to the name of the one Lease.
    Election,
    /// The namespace of the Leases, whatever their names.
    Journal,
}

const fn required(resources: &'static str, verbs: &'static str) -> Need {
    Need { resources, verbs, scope: Scope::Cluster, severity: Severity::Blocker, cost: STOPS }
}

const fn optional(resources: &'static str, verbs: &'static str, cost: &'static str) -> Need {
    Need { resources, verbs, scope: Scope::Cluster, severity: Severity::Warning, cost }
}

const EVENTS: Need = optional("events", "create patch", "its events are dropped");

/// `attaches` tells whether the driver has an attacher, which is all that the manifests show of its capabilities.
pub fn of(program: &str, line: &CommandLine, attaches: bool) -> Vec<Need> {
    let mut needs = match program {
        PROVISIONER => of_provisioner(line, attaches),
        ATTACHER => vec![
            required("persistentvolumes", "get list patch"),
            required("volumeattachments.storage.k8s.io", "list patch"),
            required("volumeattachments/status.storage.k8s.io", "patch"),
            required("csinodes.storage.k8s.io", "list"),
            optional("persistentvolumes volumeattachments.storage.k8s.io csinodes.storage.k8s.io", "watch", POLLS),
        ],
        RESIZER => vec![
            required("persistentvolumes", "get list patch"),
            required("persistentvolumeclaims", "get list"),
            required("persistentvolumeclaims/status", "patch"),
            optional("persistentvolumes persistentvolumeclaims", "watch", POLLS),
            EVENTS,
        ],
        SNAPSHOTTER => vec![
            required("volumesnapshotcontents.snapshot.storage.k8s.io", "get list patch"),
            required("volumesnapshotcontents/status.snapshot.storage.k8s.io", "patch"),
            required("volumesnapshotclasses.snapshot.storage.k8s.io", "list"),
            EVENTS,
        ],
        SNAPSHOT_CONTROLLER => vec![
            required("persistentvolumes", "get"),
            required("persistentvolumeclaims", "get list update"),
            required("volumesnapshots.snapshot.storage.k8s.io", "get list patch"),
            required("volumesnapshots/status.snapshot.storage.k8s.io", "patch"),
            required("volumesnapshotcontents.snapshot.storage.k8s.io", "get list create patch delete"),
            required("volumesnapshotclasses.snapshot.storage.k8s.io", "list"),
            EVENTS,
        ],
        _ => return Vec::new(),
    };
    if line.is_on("leader-election") {
        needs.push(Need {
            scope: Scope::Election,
            cost: "no replica can lead",
            ..required(LEASES, "get create update")
        });
    }
    // A rule that two needs share is reported with the first, which must be the worse.
    needs.sort_by_key(|need| need.severity);
    needs
}

fn of_provisioner(line: &CommandLine, attaches: bool) -> Vec<Need> {
    let mut needs = vec![
        required("persistentvolumes", "get list create delete"),
        required("persistentvolumeclaims", "get list"),
        required("storageclasses.storage.k8s.io", "list"),
        optional("persistentvolumes persistentvolumeclaims storageclasses.storage.k8s.io", "watch", POLLS),
        optional(
            "persistentvolumes",
            "patch",
            "PVs get no finalizer, so deleting a PV before its claim leaks the volume",
        ),
        optional("persistentvolumeclaims", "update", "claims cannot be cloned, or handed back to the scheduler"),
        EVENTS,
    ];
    if attaches {
        let attachments = "volumeattachments.storage.k8s.io";
        needs.push(Need { cost: "no volume is deleted, because it may be attached", ..required(attachments, "list") });
        needs.push(optional(attachments, "watch", POLLS));
    }
    if !line.is_on("node-deployment") && !line.is_off("Topology") {
        needs.push(optional(
            "nodes csinodes.storage.k8s.io",
            "list watch",
            "claims wait if the driver reports topology",
        ));
    }
    if line.is_on("enable-capacity") {
        let capacities = required("csistoragecapacities.storage.k8s.io", "list create update delete");
        needs.push(Need { scope: Scope::Pod, cost: "no capacity is published", ..capacities });
    }
    if line.is_on("journal") {
        needs.push(Need { scope: Scope::Journal, ..optional(LEASES, "get list create update", JOURNAL_OFF) });
        needs.push(Need { scope: Scope::Journal, ..optional(LEASES, "watch", POLLS) });
        needs.push(Need { scope: Scope::Journal, ..optional(LEASES, "delete", "empty journal Leases stay") });
    }
    needs
}
