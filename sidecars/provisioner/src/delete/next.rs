//! Decides what a PV needs next.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use outrigger_common::{
    cluster::{Key, queue::Outcome, store::Synced},
    storage::{PersistentVolume, PersistentVolumeClaim, Phase},
};

use super::attachments::Attachment;
use crate::{
    orphan::Orphan,
    records::{Alias, FINALIZER, PvAction},
};

/// The longest wait for something whose change also enqueues the PV.
const RECHECK: Duration = Duration::from_mins(5);

/// When a pod and its claim go together, the detach begins only with the kubelet's next status, every 10 seconds.
const DETACH_DELAY: Duration = Duration::from_secs(15);

/// What one reconcile of a PV has learnt so far. A field that is `None` has not been asked for.
#[derive(Default)]
#[expect(clippy::option_option, reason = "a PV can be unread, need nothing, or need something")]
pub struct Observed {
    pub now: Timestamp,
    pub delete_orphans_after: Option<Duration>,
    pub may_patch: bool,
    /// Whether the driver attaches volumes. If not, VolumeAttachments do not count.
    pub driver_attaches: bool,
    /// What the cached PV needs.
    pub action: Option<Arc<PvAction>>,
    /// Whether the cache has no record of the PV.
    pub is_gone: bool,
    /// Whether another PV has been seen to name an orphan's volume, or a PV or a claim to use its claim's name.
    pub is_in_use: bool,

    pub has_read_secret: bool,
    /// The other PVs that name the same volume.
    pub aliases: Option<Synced<Vec<Alias>>>,
    /// The sync that found those showed this PV as not to be deleted.
    pub was_kept_at_sync: bool,
    /// The attachments of the volume, through any of its PVs.
    pub attachments: Option<Synced<Vec<Attachment>>>,
    /// What the PV needs as the API server has it.
    pub live_action: Option<Option<Arc<PvAction>>>,
    /// The claim that has the name in the PV's `claimRef`, from the API server.
    pub claim: Option<Option<PersistentVolumeClaim>>,
    /// The last step that changed something.
    pub done: Option<Done>,
    /// Why a step could not be carried out.
    pub failure: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Done {
    DeletedVolume,
    DeletedPv,
    Patched,
    /// Admission has refused the finalizer.
    RefusedFinalizer,
}

/// What is remembered of a PV from one reconcile to the next.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    /// The UID of the PV whose volume has been deleted.
    pub deleted_uid: Option<String>,
    /// The PV whose volume is still to be deleted.
    pub undeleted: Option<Arc<PvAction>>,
    /// Since when it has been seen attached, with no detach under way.
    pub attached_since: Option<Timestamp>,
    /// The last warning in the log, which is not repeated there.
    pub logged: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum Step<'a> {
    AddFinalizer {
        uid: &'a str,
        finalizers: &'a [String],
    },
    /// Guarded by the PV's version, because its policy may be `Delete` again.
    RemoveFinalizerIfRetained,
    /// Guarded by the PV's version, because Kubernetes may have bound or released it.
    RemoveFinalizerIfUnreleased,
    ReadSecret(&'a PersistentVolume),
    /// Syncs the PVs and, if `attachments` is set, the VolumeAttachments.
    FindHolders {
        attachments: bool,
    },
    ReadPv,
    DeleteVolume(&'a PersistentVolume),
    DeletePv(&'a PersistentVolume),
    RemoveFinalizer {
        uid: &'a str,
    },
    ReadClaim(Key),
    /// Gives an orphan the policy `Delete`, if it is still as it was seen.
    ExpireOrphan(&'a Orphan),
    /// Takes an orphan out of the reach of `--delete-orphans-after` for good.
    DisableOrphanExpiry(&'a Orphan),
    Finish(Outcome, Option<Report>),
}

/// What people are told.
#[derive(Debug, PartialEq)]
pub enum Report {
    Deleted,
    NotDeleted(String),
    /// Another PV or an attachment holds the volume.
    Held(String),
    /// The PV has gone, or is about to, and its volume has not been deleted.
    VolumeLeft(Box<PersistentVolume>, &'static str),
    /// The volume is being detached, and will be deleted after that.
    Detaching(String),
    /// The PV could not be updated or deleted.
    WriteFailed(String),
    OrphanExpired,
}

/// The next step for one PV.
pub fn next<'a>(observed: &'a Observed, state: &mut State) -> Step<'a> {
    let Some(action) = observed.action.as_deref() else {
        let report = match std::mem::take(state).undeleted.as_deref() {
            Some(PvAction::Delete(volume)) if observed.is_gone => {
                Some(Report::VolumeLeft(volume.clone(), "it was removed before its volume could be deleted"))
            }
            _ => None,
        };
        return Step::Finish(Outcome::Idle, report);
    };
    if !matches!(action, PvAction::Delete(_)) {
        state.undeleted = None;
        state.attached_since = None;
    }
    match (action, &observed.failure) {
        (PvAction::Delete(volume), _) => delete(observed, state, volume),
        (_, Some(cause)) => Step::Finish(Outcome::RetryRateLimited, Some(Report::WriteFailed(cause.clone()))),
        (PvAction::Orphan(orphan), None) => expire_orphan(observed, orphan),
        (PvAction::Unreleased(volume), None) => let_go(observed, volume),
        _ if observed.done.is_some() => Step::Finish(Outcome::Idle, None),
        (PvAction::AddFinalizer { .. }, None) if !observed.may_patch => Step::Finish(Outcome::Idle, None),
        (PvAction::AddFinalizer { uid, finalizers }, None) => Step::AddFinalizer { uid, finalizers },
        (PvAction::RemoveFinalizer { .. }, None) => Step::RemoveFinalizerIfRetained,
    }
}

fn delete<'a>(observed: &'a Observed, state: &mut State, volume: &'a PersistentVolume) -> Step<'a> {
    let meta = &volume.metadata;
    if observed.done == Some(Done::DeletedVolume) {
        state.deleted_uid = Some(meta.uid.clone());
    }
    if state.deleted_uid.as_ref() == Some(&meta.uid) {
        state.undeleted = None;
        let step = remove_pv(observed, volume);
        state.deleted_uid.take_if(|_| matches!(step, Step::Finish(Outcome::Done(_), _)));
        return step;
    }
    if let Some(cause) = &observed.failure {
        state.undeleted.clone_from(&observed.action);
        return Step::Finish(Outcome::Retry, Some(Report::NotDeleted(cause.clone())));
    }
    // Without the finalizer, the PV could go while the driver fails, and take the only record of the volume along.
    match observed.done {
        None if observed.may_patch && !meta.has_finalizer(FINALIZER) => {
            return Step::AddFinalizer { uid: &meta.uid, finalizers: &meta.finalizers };
        }
        // The change has enqueued the PV.
        Some(Done::Patched) => return Step::Finish(Outcome::Idle, None),
        _ => {}
    }
    if !observed.has_read_secret {
        return Step::ReadSecret(volume);
    }
    let (Some(aliases), true) = (&observed.aliases, observed.attachments.is_some() || !observed.driver_attaches) else {
        return Step::FindHolders { attachments: observed.driver_attaches };
    };
    // If the PV becomes due again, its holders must be looked for after that. The change enqueues it.
    if observed.was_kept_at_sync {
        return Step::Finish(Outcome::Idle, None);
    }
    if let Some(wait) = wait_for_holders(observed, state, &meta.name, aliases) {
        state.undeleted.clone_from(&observed.action);
        return wait;
    }
    match observed.live_action.as_ref().map(Option::as_deref) {
        None => Step::ReadPv,
        Some(Some(PvAction::Delete(live))) if is_same_request(live, volume) => Step::DeleteVolume(volume),
        // The store has the answer now, and has enqueued the PV for whatever it needs instead.
        Some(_) => Step::Finish(Outcome::Idle, None),
    }
}

/// Whether two versions of a PV name the same volume and the same Secret.
pub fn is_same_request(a: &PersistentVolume, b: &PersistentVolume) -> bool {
    (&a.metadata.uid, &a.metadata.annotations, &a.spec) == (&b.metadata.uid, &b.metadata.annotations, &b.spec)
}

/// Ends the reconcile if the volume must stay for now.
fn wait_for_holders<'a>(
    observed: &Observed,
    state: &mut State,
    name: &str,
    aliases: &Synced<Vec<Alias>>,
) -> Option<Step<'a>> {
    let attachments = observed.attachments.as_ref().map_or(&[][..], |synced| synced.as_slice());
    let still_attached = |to: &Attachment| format!("persistentvolume {name} is still attached to node {}", to.node);
    let held = |cause| Some(Step::Finish(Outcome::Wait(RECHECK), Some(Report::Held(cause))));
    if let Some(attachment) = attachments.iter().find(|attachment| !attachment.is_deleting) {
        let since = *state.attached_since.get_or_insert(observed.now);
        let left = DETACH_DELAY.saturating_sub(observed.now.duration_since(since).unsigned_abs());
        if left.is_zero() {
            return held(still_attached(attachment));
        }
        return Some(Step::Finish(Outcome::InProgress(left), Some(Report::Detaching(still_attached(attachment)))));
    }
    if let Some(alias) = aliases.iter().find(|alias| !alias.is_to_be_deleted) {
        return held(format!("the PV {} names the same volume", alias.name));
    }
    let detaching = attachments.first()?;
    Some(Step::Finish(Outcome::Wait(RECHECK), Some(Report::Detaching(still_attached(detaching)))))
}

/// Only a released PV's volume is deleted, so the finalizer must not hold a PV that Kubernetes will never release.
fn let_go<'a>(observed: &Observed, volume: &PersistentVolume) -> Step<'a> {
    let reference = volume.spec.claim_ref.as_ref().filter(|claim| !claim.uid.is_empty());
    let cause = match (reference, &observed.claim) {
        _ if volume.status.phase == Phase::Failed => "it was deleted in the phase Failed",
        (None, _) => "it was deleted while no claim had it",
        (Some(reference), None) => return Step::ReadClaim(reference.key()),
        // Kubernetes binds no claim to a PV that is being deleted, and a new PV needs this one's name.
        (Some(reference), Some(Some(claim)))
            if claim.metadata.uid == reference.uid
                && claim.spec.volume_name.is_empty()
                && !claim.metadata.is_deleting() =>
        {
            "it was deleted before its claim was bound"
        }
        // Kubernetes is about to bind it or to release it.
        (Some(_), Some(_)) => return Step::Finish(Outcome::Wait(RECHECK), None),
    };
    match observed.done {
        None => Step::RemoveFinalizerIfUnreleased,
        Some(_) => Step::Finish(Outcome::Idle, Some(Report::VolumeLeft(volume.clone().into(), cause))),
    }
}

fn remove_pv<'a>(observed: &Observed, volume: &'a PersistentVolume) -> Step<'a> {
    let meta = &volume.metadata;
    if let Some(cause) = &observed.failure {
        return Step::Finish(Outcome::RetryRateLimited, Some(Report::WriteFailed(cause.clone())));
    }
    match observed.done {
        None | Some(Done::DeletedVolume) if !meta.is_deleting() => Step::DeletePv(volume),
        None | Some(Done::DeletedVolume | Done::DeletedPv) if meta.has_finalizer(FINALIZER) => {
            Step::RemoveFinalizer { uid: &meta.uid }
        }
        _ => Step::Finish(Outcome::Done("delete"), Some(Report::Deleted)),
    }
}

/// An orphan is deleted only by `--delete-orphans-after`, and never once its volume or its claim's name has been used
/// again. Some drivers name a volume's folder after its claim.
fn expire_orphan<'a>(observed: &'a Observed, orphan: &'a Orphan) -> Step<'a> {
    let Some(since) = orphan.deletable_since else { return Step::Finish(Outcome::Idle, None) };
    let has_alias = observed.aliases.as_ref().is_some_and(|aliases| !aliases.is_empty());
    if observed.is_in_use || has_alias || matches!(observed.claim, Some(Some(_))) {
        let may_write = observed.done.is_none() && observed.may_patch;
        return if may_write { Step::DisableOrphanExpiry(orphan) } else { Step::Finish(Outcome::Idle, None) };
    }
    let Some(limit) = observed.delete_orphans_after else { return Step::Finish(Outcome::Idle, None) };
    let age = Duration::try_from(observed.now.duration_since(since)).unwrap_or_default();
    if age < limit {
        return Step::Finish(Outcome::Later(limit.saturating_sub(age)), None);
    }
    match (&observed.aliases, &observed.claim, observed.done) {
        (None, ..) => Step::FindHolders { attachments: false },
        (_, None, _) => Step::ReadClaim(orphan.claim.clone()),
        (_, Some(_), None) => Step::ExpireOrphan(orphan),
        (_, Some(_), Some(_)) => Step::Finish(Outcome::Idle, Some(Report::OrphanExpired)),
    }
}
