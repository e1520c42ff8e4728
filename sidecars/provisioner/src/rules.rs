//! The permissions that the provisioner uses.

use k8s_openapi::api::{apps::v1::ReplicaSet, core::v1::Pod, storage::v1::CSIStorageCapacity};
use outrigger_common::{
    cluster::{
        Kind, Lease, Object,
        api::{Need, Rule, Scope, When},
    },
    snapshot::kind,
    storage::{
        CsiNode, Node, PersistentVolume, PersistentVolumeClaim, StorageClass, VolumeAttachment, VolumeAttributesClass,
    },
};

use crate::{
    intent::source::GRANT,
    journal::JOURNAL_OFF,
    options::{ATTRIBUTES, CROSS_NAMESPACE, Capacity, Options, TOPOLOGY},
};

pub fn rules(options: &Options) -> Vec<Rule> {
    let gates = &options.common.gates;
    let mut rules = for_volumes();
    if !options.node_deployment && (gates.is_on(TOPOLOGY) || options.capacity.is_some()) {
        let rule = Rule::new(Need::ToWork, "claims wait if the driver reports topology");
        rules.push(rule.on(Node::KIND, "list watch").on(CsiNode::KIND, "list watch").when(When::Commonly));
    }
    if gates.is_on(ATTRIBUTES) {
        let rule = Rule::new(Need::ToWork, "claims that name a VolumeAttributesClass wait");
        rules.push(rule.on(VolumeAttributesClass::KIND, "get").when(When::OnRequest));
    }
    rules.extend(for_sources(options));
    if let Some(capacity) = &options.capacity {
        rules.extend(for_capacity(capacity));
    }
    if options.journal {
        let rule = |consequence, verbs| Rule::new(Need::Optional, consequence).on(Lease::KIND, verbs);
        rules.push(rule(JOURNAL_OFF, "get list watch create update").within(Scope::Leases));
        rules.push(rule("empty journal Leases stay", "delete").within(Scope::Leases));
    }
    rules
}

fn for_volumes() -> Vec<Rule> {
    vec![
        Rule::new(Need::ToStart, "no claim is provisioned")
            .on(PersistentVolumeClaim::KIND, "list watch")
            .on(PersistentVolume::KIND, "list watch create")
            .on(StorageClass::KIND, "list watch"),
        Rule::new(Need::ToWork, "clones and some deletes fail")
            .on(PersistentVolumeClaim::KIND, "get")
            .on(PersistentVolume::KIND, "get"),
        Rule::new(Need::ToWork, "a PV stays after its volume is deleted").on(PersistentVolume::KIND, "delete"),
        Rule::new(Need::ToWork, "if the driver attaches, no volume is deleted, because it may be attached")
            .on(VolumeAttachment::KIND, "list watch")
            .when(When::DriverAttaches),
        Rule::new(Need::ToWork, "claims cannot be cloned, or handed back to the scheduler")
            .on(PersistentVolumeClaim::KIND, "update")
            .when(When::Commonly),
        Rule::secrets(),
        Rule::new(Need::Optional, "PVs get no finalizer, so deleting a PV before its claim leaks the volume")
            .on(PersistentVolume::KIND, "patch"),
        Rule::reads_through_stores(&[StorageClass::KIND]),
        Rule::events(Need::Optional),
    ]
}

fn for_sources(options: &Options) -> Vec<Rule> {
    let on_snapshots =
        |need, verbs, consequence| Rule::new(need, consequence).on(kind::SNAPSHOT, verbs).when(When::OnRequest);
    let mut rules = vec![
        on_snapshots(Need::ToWork, "get", "no snapshot is restored").on(kind::CONTENT, "get"),
        on_snapshots(Need::Optional, "update", "snapshots are not protected from deletion while they are restored"),
    ];
    if !options.sweep_interval.is_zero() {
        rules.push(on_snapshots(Need::Optional, "list", "finalizers that are left on snapshots are not swept up"));
    }
    if options.common.gates.is_on(CROSS_NAMESPACE) {
        let rule = Rule::new(Need::ToWork, "claims with a source in another namespace wait");
        rules.push(rule.on(GRANT, "list").when(When::Commonly));
    }
    rules
}

fn for_capacity(capacity: &Capacity) -> Vec<Rule> {
    let rule = |kind, verbs, consequence| Rule::new(Need::ToWork, consequence).on(kind, verbs).within(Scope::Pod);
    let objects = Kind::of::<CSIStorageCapacity>();
    let mut rules = vec![rule(objects, "get list watch create update delete", "no capacity is published")];
    if capacity.owner_level >= 0 {
        rules.push(rule(Kind::of::<Pod>(), "get", "no capacity is published, because its owner cannot be found"));
    }
    if capacity.owner_level >= 2 {
        let consequence = "no capacity is published, if a Deployment is to own it";
        rules.push(rule(Kind::of::<ReplicaSet>(), "get", consequence).when(When::Commonly));
    }
    rules
}
