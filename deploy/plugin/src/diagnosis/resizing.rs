//! What blocks a bound claim that asks for another size or VolumeAttributesClass.

use super::{
    blocker::{Blocker, worst},
    cause::{self, Cause},
    controller::{Role, Work},
    snapshot::class_missing,
};
use crate::{
    cluster::{Change, Claim, Failure, Pod, View, Volume},
    name::{Name, Resource},
};

/// The words with which the resizer and Kubernetes say that a request can never be served.
const UNSUPPORTED: [&str; 5] =
    ["does not have the capability", "feature gate", "in-tree PV cannot", "no node affinity", "didn't find a plugin"];

pub fn diagnose(view: &mut View, name: &Name, claim: &Claim, change: &Change) -> Option<Blocker> {
    let volume = view.get::<Volume>(claim.volume.as_ref()?).found()?;
    let changing = Changing { name, claim, change, volume };
    let expansion = if claim.requested > change.capacity { changing.expansion(view) } else { None };
    worst(expansion.into_iter().chain(changing.modification(view)))
}

struct Changing<'a> {
    name: &'a Name,
    claim: &'a Claim,
    change: &'a Change,
    volume: &'a Volume,
}

impl Changing<'_> {
    fn condition(&self, name: &str) -> Option<&Failure> {
        self.change.conditions.iter().find(|(known, _)| known == name).map(|(_, condition)| condition)
    }

    fn expansion(&self, view: &mut View) -> Option<Blocker> {
        let Self { name, claim, .. } = *self;
        if let Some(error) = self.condition("NodeResizeError") {
            let detail = format!("The kubelet fails to grow the file system to {}.", claim.requested);
            return Some(cause::RESIZE_FAILED.at(name, error.time, detail).with_error(Some(error)));
        }
        if let Some(pending) = self.condition("FileSystemResizePending") {
            let pods = view.referring::<Pod>(&name.key, name.key.namespace())?;
            return Some(match pods.into_iter().find(|(_, pod)| pod.is_mounted && !pod.has_ended()) {
                Some((pod, _)) => cause::NODE_EXPANSION.at(
                    name,
                    pending.time,
                    format!("The volume has grown, and the pod {pod} has it mounted."),
                ),
                None => {
                    cause::WAITS_FOR_POD.at(name, pending.time, "The file system grows when it is next mounted.".into())
                }
            });
        }
        let failure = self
            .condition("ControllerResizeError")
            .or_else(|| view.warning(name, &claim.meta, &["VolumeResizeFailed"]));
        let is_in_use =
            failure.is_some_and(|it| it.has_code("FailedPrecondition") || it.message.contains("offline expansion"));
        let work = Work {
            object: name,
            since: self.condition("Resizing").and_then(|condition| condition.time),
            role: Role::Resizer,
            driver: self.volume.driver.as_deref().map_or("", String::as_str),
            task: format!("expand the volume from {} to {}", self.change.capacity, claim.requested),
            secret: self.volume.secrets.expand.as_ref(),
            failure,
            failed: self.failed(failure, if is_in_use { cause::IN_USE } else { cause::RESIZE_FAILED }),
        };
        if self.volume.driver.is_none() {
            let detail = format!("The claim asks for {}, and its PV has no CSI driver.", claim.requested);
            return Some(cause::UNSUPPORTED.at(name, work.since, detail).with_error(failure));
        }
        Some(work.blocker(view))
    }

    fn modification(&self, view: &mut View) -> Option<Blocker> {
        let (name, class) = (self.name, Resource::AttributesClass.named(self.change.wanted_class.as_ref()?));
        let since = self.condition("ModifyingVolume").and_then(|condition| condition.time);
        if let Some(blocker) = class_missing(view, name, since, &class) {
            return Some(blocker);
        }
        let failure = self
            .condition("ModifyVolumeError")
            .or_else(|| view.warning(name, &self.claim.meta, &["VolumeModifyFailed"]));
        let work = Work {
            object: name,
            since,
            role: Role::Resizer,
            driver: self.volume.driver.as_ref()?,
            task: format!("change the volume to the {class}"),
            secret: self.volume.secrets.modify.as_ref(),
            failure,
            failed: self.failed(failure, cause::MODIFY_FAILED),
        };
        Some(work.blocker(view))
    }

    fn failed(&self, failure: Option<&Failure>, otherwise: &'static Cause) -> &'static Cause {
        if self.change.is_infeasible {
            cause::INFEASIBLE
        } else if failure
            .is_some_and(|it| !it.is_from_driver() && UNSUPPORTED.iter().any(|words| it.message.contains(words)))
        {
            cause::UNSUPPORTED
        } else {
            otherwise
        }
    }
}
