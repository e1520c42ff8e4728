//! What blocks a claim that is not bound.

use kube::core::{Selector, SelectorExt};
use outrigger_common::{
    cluster::{Key, secrets::SecretRef},
    migration,
    storage::{Bytes, StorageClass},
};

use super::{
    blocker::{Blocker, suggestion, worst},
    cause,
    controller::{Role, Work, is_unregistered, not_installed},
    snapshot,
};
use crate::{
    cluster::{Capacity, Claim, Failure, Lookup, Node, Pod, Request, Snapshot, Source, View, Volume},
    name::{Name, Resource},
};

/// The scheduler's words for a node whose CSIStorageCapacity is too small.
pub const NO_FREE_STORAGE: &str = "did not have enough free storage";

pub fn driver_of(class: &StorageClass) -> &str {
    migration::for_in_tree_name(&class.provisioner).map_or(&class.provisioner, |plugin| plugin.driver())
}

pub fn diagnose(view: &mut View, name: &Name, claim: &Claim, request: &Request) -> Option<Blocker> {
    let since = claim.meta.created;
    if let Some(volume) = &claim.volume {
        return named_volume(view, name, claim, volume);
    }
    let Some(class_name) = &request.class else {
        return Some(cause::NO_MATCHING_VOLUME.at(name, since, "The claim has no StorageClass.".into()));
    };
    view.has_listed(Resource::Class, "").then_some(())?;
    let class = match view.get::<StorageClass>(&class_name.as_str().into()) {
        Lookup::Found(class) => class,
        Lookup::Unknown => return None,
        Lookup::Absent => {
            let ending = suggestion(class_name, view.cluster.all::<StorageClass>().keys().map(Key::as_str));
            return Some(cause::CLASS_MISSING.at(
                name,
                since,
                format!("There is no StorageClass {class_name}{ending}"),
            ));
        }
    };
    // The StorageClass exists now, so a warning from Kubernetes that it does not is out of date.
    let failure = view.warning(name, &claim.meta, &["ProvisioningFailed"]);
    let failure = failure.filter(|failure| !failure.message.starts_with("storageclass.storage.k8s.io"));
    let pending = Pending { name, claim, request, class, failure };
    pending.blocker(view)
}

fn named_volume(view: &mut View, name: &Name, claim: &Claim, key: &Key) -> Option<Blocker> {
    let failure = view.warning(name, &claim.meta, &["VolumeMismatch", "FailedBinding", "ClaimLost", "ClaimMisbound"]);
    let (cause, detail) = match view.get::<Volume>(key) {
        Lookup::Unknown => return None,
        Lookup::Absent => (cause::VOLUME_MISSING, format!("The claim names the PV {key}.")),
        Lookup::Found(Volume { claim: Some(other), phase, .. })
            if *other != name.key || *phase == outrigger_common::storage::Phase::Released =>
        {
            (cause::VOLUME_TAKEN, format!("The claimRef of the PV {key} names another claim, {other}."))
        }
        Lookup::Found(_) => (cause::NO_MATCHING_VOLUME, format!("Kubernetes has not bound the claim to the PV {key}.")),
    };
    Some(cause.at(name, claim.meta.created, detail).with_error(failure))
}

/// A claim whose StorageClass exists.
struct Pending<'a> {
    name: &'a Name,
    claim: &'a Claim,
    request: &'a Request,
    class: &'a StorageClass,
    failure: Option<&'a Failure>,
}

impl Pending<'_> {
    fn blocker(&self, view: &mut View) -> Option<Blocker> {
        let Self { name, request, class, failure, .. } = *self;
        let (since, driver) = (self.claim.meta.created, driver_of(class));
        if failure.is_none()
            && let Some(detail) = not_installed(view, driver)
        {
            return Some(cause::DRIVER_NOT_INSTALLED.at(name, since, detail));
        }
        // After this answer the provisioner takes the selected node off the claim, which would hide the cause.
        if failure.is_some_and(|failure| failure.has_code("ResourceExhausted")) {
            return Some(self.no_capacity(view, failure));
        }
        if class.waits_for_consumer() && request.selected_node.is_none() {
            return self.waiting_for_pod(view);
        }
        if driver == "kubernetes.io/no-provisioner" {
            let detail = format!("The StorageClass {} has no provisioner.", class.metadata.name);
            return Some(cause::NO_MATCHING_VOLUME.at(name, since, detail));
        }
        let attributes_class =
            request.attributes_class.as_ref().map(|it| Resource::AttributesClass.named(&it.as_str().into()));
        let unmet = attributes_class
            .and_then(|class| snapshot::class_missing(view, name, since, &class))
            .or_else(|| self.source(view))
            .or_else(|| self.selected_node(view));
        if let Some(blocker) = unmet {
            return Some(if blocker.last_error.is_some() { blocker } else { blocker.with_error(failure) });
        }
        let secret = self.secret();
        let work = Work {
            object: name,
            since: Some(since),
            role: Role::Provisioner,
            driver,
            task: format!("create a volume of {}", self.claim.requested),
            secret: secret.as_ref(),
            failure,
            failed: cause::PROVISIONING_FAILED,
        };
        Some(work.blocker(view))
    }

    fn waiting_for_pod(&self, view: &mut View) -> Option<Blocker> {
        let pods = view.referring::<Pod>(&self.name.key, self.name.key.namespace())?;
        let of_pod = |(key, pod): (&Key, &Pod)| {
            let (since, verdict) = (pod.meta.created, pod.unschedulable.as_deref());
            if let Some(node) = &pod.node {
                let detail = format!("The pod {key} was put on {node} directly, so no node is selected for the claim.");
                cause::SCHEDULER_BYPASSED.at(self.name, since, detail)
            } else if verdict.is_some_and(|verdict| verdict.message.contains(NO_FREE_STORAGE)) {
                self.no_capacity(view, verdict)
            } else {
                let detail = format!("The claim gets its volume once the scheduler has a node for the pod {key}.");
                cause::UNSCHEDULABLE.at(self.name, since, detail).with_error(verdict.or(self.failure))
            }
        };
        let detail = format!("The StorageClass {} binds at the first consumer.", self.class.metadata.name);
        worst(pods.into_iter().filter(|(_, pod)| !pod.has_ended()).map(of_pod)).or(Some(cause::WAITS_FOR_POD.at(
            self.name,
            self.claim.meta.created,
            detail,
        )))
    }

    fn no_capacity(&self, view: &mut View, failure: Option<&Failure>) -> Blocker {
        let capacities = view.referring::<Capacity>(&self.class.metadata.key(), "").unwrap_or_default();
        let node = self.request.selected_node.as_ref().and_then(|node| view.get::<Node>(&node.as_str().into()).found());
        let labels = node.map(Node::labels);
        let mut zones: Vec<(Bytes, Selector)> = capacities
            .into_iter()
            .filter_map(|(_, it)| Some((it.largest_volume, Selector::try_from(it.nodes.clone()?).ok()?)))
            .filter(|(_, zone)| labels.as_ref().is_none_or(|labels| zone.matches(labels)))
            .collect();
        zones.sort_by_key(|(size, _)| std::cmp::Reverse(*size));
        let zones: Vec<_> = zones.iter().take(5).map(|(size, zone)| format!("{size} at {zone}")).collect();
        let offers =
            if zones.is_empty() { String::new() } else { format!(" The most on offer is {}.", zones.join("; ")) };
        let detail =
            format!("The claim needs {} of the class {}.{offers}", self.claim.requested, self.class.metadata.name);
        cause::NO_CAPACITY.at(self.name, self.claim.meta.created, detail).with_error(failure)
    }

    fn source(&self, view: &mut View) -> Option<Blocker> {
        let blocker = |cause: &'static cause::Cause, detail| cause.at(self.name, self.claim.meta.created, detail);
        let source = match self.request.source.as_ref()? {
            Source::Object(source) => source,
            Source::Populator(kind) => {
                return Some(blocker(
                    cause::SOURCE_NOT_READY,
                    format!("A populator for the kind {kind} is to fill it."),
                ));
            }
        };
        let missing = || blocker(cause::SOURCE_MISSING, format!("There is no {source} to fill the claim from."));
        if source.resource == Resource::Snapshot {
            return match view.get::<Snapshot>(&source.key) {
                Lookup::Absent => Some(missing()),
                Lookup::Found(found) if !found.is_ready => snapshot::diagnose(view, &source.key, found),
                Lookup::Found(_) | Lookup::Unknown => None,
            };
        }
        match view.get::<Claim>(&source.key) {
            Lookup::Absent => Some(missing()),
            Lookup::Found(found) if found.request().is_some() => {
                let blocker = blocker(cause::SOURCE_NOT_READY, format!("The {source} is not bound."));
                Some(blocker.with_command(source.kubectl("outrigger why", &[])))
            }
            Lookup::Found(_) | Lookup::Unknown => None,
        }
    }

    fn selected_node(&self, view: &mut View) -> Option<Blocker> {
        let (node, driver) = (self.request.selected_node.as_ref()?, driver_of(self.class));
        let (cause, detail) = if view.get::<Node>(&node.as_str().into()).is_absent() {
            (cause::NODE_GONE, format!("The claim's selected node {node} has no Node."))
        // An answer from the driver shows that the node's topology was not in the way.
        } else if self.failure.is_some_and(|it| !it.is_from_driver())
            && !driver.contains('/')
            && is_unregistered(view, driver, node)
        {
            (cause::DRIVER_NOT_ON_NODE, format!("The CSINode of the selected node {node} does not list {driver}."))
        } else {
            return None;
        };
        Some(cause.at(self.name, self.claim.meta.created, detail))
    }

    /// The class's provisioner Secret. None if its template needs more than the claim's name and namespace.
    fn secret(&self) -> Option<SecretRef> {
        let (name, namespace) = csi_provisioner::names::provisioner_secret_templates(&self.class.parameters).ok()??;
        let token = |token: &str| match token {
            "pvc.name" => Some(self.name.key.name()),
            "pvc.namespace" => Some(self.name.key.namespace()),
            _ => None,
        };
        SecretRef::from_templates(name, token, namespace, token).ok()
    }
}
