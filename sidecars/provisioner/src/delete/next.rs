//! Decides what a PV needs next.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use outrigger_common::{
    cluster::{Key, queue::Outcome, store::Synced},
    storage::PersistentVolume,
};

use super::attachments::Attachment;
use crate::{
    orphan::Orphan,
    records::{Alias, FINALIZER, PvAction},
};

/// The longest wait for something whose change also enqueues the PV.
const RECHECK: Duration = Duration::from_mins(5);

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
    /// Whether the cache has another PV for the same volume.
    pub has_cached_alias: bool,

    pub has_read_secret: bool,
    /// The other PVs that name the same volume.
    pub aliases: Option<Synced<Vec<Alias>>>,
    /// The sync that found those showed this PV as not to be deleted.
    pub was_kept_at_sync: bool,
    /// The attachments of the volume, through any of its PVs.
    pub attachments: Option<Synced<Vec<Attachment>>>,
    /// What the PV needs as the API server has it.
    pub live_action: Option<Option<Arc<PvAction>>>,
    /// Whether a claim has the name that an orphan's claim had.
    pub claim_exists: Option<bool>,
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
}

/// What is remembered of a PV from one reconcile to the next.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    /// The UID of the PV whose volume has been deleted.
    pub deleted_uid: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum Step<'a> {
    AddFinalizer {
        uid: &'a str,
        finalizers: &'a [String],
    },
    /// Guarded by the PV's version, because its policy may be `Delete` again.
    RemoveFinalizerIfRetained,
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
    ReadClaim(&'a Key),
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
    /// The volume is being detached, and will be deleted after that.
    Detaching(String),
    /// The PV could not be updated or deleted.
    WriteFailed(String),
    OrphanExpired,
}

/// The next step for one PV.
pub fn next<'a>(observed: &'a Observed, state: &mut State) -> Step<'a> {
    let Some(action) = observed.action.as_deref() else {
        *state = State::default();
        return Step::Finish(Outcome::Idle, None);
    };
    match (action, &observed.failure) {
        (PvAction::Delete(volume), _) => delete(observed, state, volume),
        (_, Some(cause)) => Step::Finish(Outcome::RetryRateLimited, Some(Report::WriteFailed(cause.clone()))),
        (PvAction::Orphan(orphan), None) => expire_orphan(observed, orphan),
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
        return remove_pv(observed, volume);
    }
    if let Some(cause) = &observed.failure {
        return Step::Finish(Outcome::Retry, Some(Report::NotDeleted(cause.clone())));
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
    if let Some(report) = obstacle(&meta.name, aliases, observed.attachments.as_ref()) {
        return Step::Finish(Outcome::Wait(RECHECK), Some(report));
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

/// Why the volume must stay for now.
fn obstacle(name: &str, aliases: &Synced<Vec<Alias>>, attachments: Option<&Synced<Vec<Attachment>>>) -> Option<Report> {
    let attachments = attachments.map_or(&[][..], |synced| synced.as_slice());
    let still_attached = |to: &Attachment| format!("persistentvolume {name} is still attached to node {}", to.node);
    if let Some(attachment) = attachments.iter().find(|attachment| !attachment.is_deleting) {
        return Some(Report::NotDeleted(still_attached(attachment)));
    }
    if let Some(alias) = aliases.iter().find(|alias| !alias.is_to_be_deleted) {
        return Some(Report::NotDeleted(format!("the PV {} names the same volume", alias.name)));
    }
    attachments.first().map(|attachment| Report::Detaching(still_attached(attachment)))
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

/// An orphan is deleted only by `--delete-orphans-after`, and never once another PV has taken its volume into use.
fn expire_orphan<'a>(observed: &'a Observed, orphan: &'a Orphan) -> Step<'a> {
    let Some(since) = orphan.deletable_since else { return Step::Finish(Outcome::Idle, None) };
    if observed.has_cached_alias || observed.aliases.as_ref().is_some_and(|aliases| !aliases.is_empty()) {
        let may_write = observed.done.is_none() && observed.may_patch;
        return if may_write { Step::DisableOrphanExpiry(orphan) } else { Step::Finish(Outcome::Idle, None) };
    }
    let Some(limit) = observed.delete_orphans_after else { return Step::Finish(Outcome::Idle, None) };
    let age = Duration::try_from(observed.now.duration_since(since)).unwrap_or_default();
    if age < limit {
        return Step::Finish(Outcome::Later(limit.saturating_sub(age)), None);
    }
    match (&observed.aliases, observed.claim_exists, observed.done) {
        (None, ..) => Step::FindHolders { attachments: false },
        (_, None, _) => Step::ReadClaim(&orphan.claim),
        // Some drivers name a volume's folder after its claim, so the new claim may be using it.
        (_, Some(true), _) => Step::Finish(Outcome::Later(limit.clamp(Duration::from_secs(1), RECHECK)), None),
        (_, Some(false), None) => Step::ExpireOrphan(orphan),
        (_, Some(false), Some(_)) => Step::Finish(Outcome::Idle, Some(Report::OrphanExpired)),
    }
}
