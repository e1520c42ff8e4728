//! Tells people how the work on a PV went, in the log, in Events and in metrics.

use metrics::{counter, histogram};
use outrigger_common::{
    cluster::events::{ObjectReference, Recorder},
    migration,
};
use tokio::time::Instant;

use super::next::{Report, State};
use crate::records::PvAction;

pub fn report(events: &Recorder, action: Option<&PvAction>, state: &mut State, report: Report, started: Instant) {
    let volume = match action {
        Some(PvAction::Delete(volume) | PvAction::Unreleased(volume)) => Some(&**volume),
        _ => None,
    };
    let class = [("class", volume.map(|volume| volume.spec.storage_class_name.clone()).unwrap_or_default())];
    let mut warn = |cause: String, what: &str| {
        if let Some(volume) = volume {
            events.warning(&ObjectReference::of(volume), "VolumeFailedDelete", &cause);
        }
        if state.logged.as_ref() != Some(&cause) {
            tracing::warn!(err = cause, "{what}");
            state.logged = Some(cause);
        }
    };
    match report {
        Report::Deleted => {
            tracing::debug!("Deleted the volume");
            counter!("controller_persistentvolume_delete_total", &class).increment(1);
            histogram!("controller_persistentvolume_delete_duration_seconds", &class).record(started.elapsed());
        }
        Report::NotDeleted(cause) | Report::Held(cause) => {
            warn(cause, "Cannot delete the volume");
            counter!("controller_persistentvolume_delete_failed_total", &class).increment(1);
        }
        Report::Detaching(cause) => {
            if let Some(volume) = volume {
                let message = format!("{cause}, and is deleted once it has been detached");
                events.normal(&ObjectReference::of(volume), "VolumeDelete", &message);
            }
        }
        Report::WriteFailed(cause) => warn(cause, "Cannot update the PV"),
        Report::VolumeLeft(volume, cause) => {
            let object = ObjectReference::of(&*volume);
            let handle = migration::resolve(*volume).map(|resolved| resolved.csi.volume_handle).unwrap_or_default();
            tracing::warn!(handle, err = cause, "The volume of a PV stays in the storage");
            events.warning(
                &object,
                "VolumeFailedDelete",
                &format!("The volume {handle} of this PV stays in the storage: {cause}"),
            );
        }
        Report::OrphanExpired => tracing::info!("Gave an orphan PV the policy Delete, by --delete-orphans-after"),
    }
}
