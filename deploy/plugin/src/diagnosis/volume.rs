//! What blocks a PersistentVolume.

use outrigger_common::{
    cluster::Key,
    storage::{Phase, ReclaimPolicy},
};

use super::{
    attachment,
    blocker::Blocker,
    cause,
    controller::{Role, Work},
    finalizer, orphan,
};
use crate::{
    cluster::{Attachment, Failure, View, Volume},
    name::{Name, Resource},
};

pub fn diagnose(view: &mut View, key: &Key, volume: &Volume) -> Option<Blocker> {
    let (name, deletion) = (Resource::Volume.named(key), volume.meta.deletion.as_deref());
    let claim = volume.claim.as_ref().map_or("", Key::as_str);
    let is_released = volume.phase == Phase::Released;
    // Once a deleted PV has lost the provisioner's finalizer, the provisioner has nothing left to do.
    let awaits_provisioner = deletion.is_none_or(|it| it.finalizers.iter().any(|it| it == finalizer::PROVISIONER));
    if is_released && volume.policy == ReclaimPolicy::Delete && awaits_provisioner {
        return Some(still_attached(view, &name, volume).unwrap_or_else(|| deleting(view, &name, volume)));
    }
    if let Some(deletion) = deletion {
        if volume.phase == Phase::Bound {
            let detail = format!("The PV is deleted, and the claim {claim} is still bound to it.");
            return Some(cause::HELD_BY_CLAIM.at(&name, deletion.since, detail));
        }
        return still_attached(view, &name, volume).or_else(|| finalizer::blocker(&name, deletion));
    }
    if let Some(message) = &volume.failure {
        let detail = format!("Kubernetes has failed to reclaim the PV of the claim {claim}.");
        let failure = Failure { message: message.clone(), time: None };
        return Some(cause::DELETE_FAILED.at(&name, volume.phase_since, detail).with_error(Some(&failure)));
    }
    if volume.orphan.is_some() {
        let detail =
            format!("The volume {:?} was made for the claim {claim}, and is kept as an orphan.", volume.handle);
        return Some(match orphan::delete_command(view, &name) {
            Ok(command) => cause::ORPHAN.at(&name, volume.meta.created, detail).with_command(command),
            Err(caution) => cause::ORPHAN.at(&name, volume.meta.created, format!("{detail} {caution}")),
        });
    }
    let detail = || format!("Its claim {claim} is gone, and its policy keeps the volume.");
    is_released.then(|| cause::RETAINED.at(&name, volume.phase_since, detail()))
}

/// The provisioner reports a volume that it cannot account for on the PV that the volume would have had.
pub fn unfinished(view: &mut View, key: &Key) -> Option<Blocker> {
    view.has_listed(Resource::Event, "default");
    let warning = view.cluster.unfinished_volumes().get(key)?;
    let detail = "The provisioner has asked the driver for this volume, and there is no PV for it.".into();
    Some(cause::UNFINISHED_VOLUME.at(&Resource::Volume.named(key), warning.time, detail).with_error(Some(warning)))
}

fn still_attached(view: &mut View, name: &Name, volume: &Volume) -> Option<Blocker> {
    let (key, attachment) = view.referring::<Attachment>(&name.key, "")?.into_iter().next()?;
    let holder = Resource::Attachment.named(key);
    let since = volume.meta.deletion.as_ref().map_or(volume.phase_since, |deletion| deletion.since);
    let detail = format!("{} cannot go while it is attached to the node {}.", name.key, attachment.node);
    attachment::diagnose_holder(view, &holder, attachment).or(Some(cause::STILL_ATTACHED.at(&holder, since, detail)))
}

fn deleting(view: &mut View, name: &Name, volume: &Volume) -> Blocker {
    // No VolumeAttachment names the PV any longer, so a warning that one does is out of date.
    let is_outdated = |failure: &&Failure| failure.message.contains("is still attached to node");
    let failure = view.warning(name, &volume.meta, &["VolumeFailedDelete"]).filter(|it| !is_outdated(it));
    let Some(driver) = &volume.driver else {
        let cause = if failure.is_some() { cause::DELETE_FAILED } else { cause::UNANSWERED };
        let detail = "The PV is released, and its provisioner is not a CSI driver.".into();
        return cause.at(name, volume.phase_since, detail).with_error(failure);
    };
    let is_shared = failure.is_some_and(|failure| failure.message.contains("names the same volume"));
    Work {
        object: name,
        since: Some(volume.phase_since),
        role: Role::Provisioner,
        driver,
        task: format!("delete the volume {:?}", volume.handle),
        // The provisioner calls the driver without a Secret that it cannot read, so that matters only after a failure.
        secret: volume.secrets.delete.as_ref().filter(|_| failure.is_some() && !is_shared),
        failure,
        failed: if is_shared { cause::SHARED_VOLUME } else { cause::DELETE_FAILED },
    }
    .blocker(view)
}
