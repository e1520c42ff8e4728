//! Decides what becomes of a volume that the driver has returned.
//!
//! By itself the provisioner deletes only what upstream would have deleted in the same sequence. Any other volume that
//! no claim wants becomes an orphan PV.

use std::sync::Arc;

use outrigger_common::{
    cluster::{api::ApiError, queue::Outcome},
    driver::Code,
    migration::VolumeIdentity,
    storage::{PersistentVolume, ReclaimPolicy},
    text,
};

use super::{
    namesakes::is_gone_without_successor,
    observed::{ClaimState, Failure, Live, Observed, PvForm},
    state::{Created, State},
    step::{ReconcileResult, Report, Step},
};
use crate::{
    digest::digest,
    intent::{Intent, Rejection, class::ResolvedClass},
    orphan,
    records::Alias,
};

const DISCARD_TRIES: usize = 5;
/// The warning for a volume whose `DeleteVolume` may have come before our `CreateVolume`.
pub const MAY_BE_MADE_AGAIN: &str = "it was asked for while its PV was being deleted, so it may have been made again; \
                                     if it outlasts that PV, delete it by hand";

pub fn conclude(observed: &Observed, state: &mut State, created: &Arc<Created>) -> Step {
    let intent = &created.intent;
    if let Some(failure) = &observed.failure {
        let cause = if let Failure::Error(cause) = failure { cause.clone() } else { format!("{failure:?}") };
        return save_later(state, cause);
    }
    if let Some(step) = after_write(observed, state, created) {
        return step;
    }
    if matches!(observed.delete_results.last(), Some(Ok(()))) {
        return discarded(created).into();
    }

    // Upstream too writes this PV from its cache. Any longer history leaves time for others to have acted.
    let may_trust_cache = state.history.is_single_call()
        && created.rejection.is_none()
        && observed.cache.claim.is_some()
        && observed.written.is_empty();
    let may_be_discarded = created.rejection.is_some() || observed.cache.claim.is_none();
    if let (true, Some(reference), None) = (may_be_discarded, &intent.secrets.provisioner, &observed.secret) {
        return Step::ReadSecret(reference.clone());
    }
    if !may_trust_cache && observed.live.is_none() {
        return Step::ReadClassThenClaim(intent.class.clone());
    }
    let claim_waits = observed.waiting_claim().is_some();
    if claim_waits && created.rejection.is_none() && observed.written.is_empty() {
        let mut volume = usual_pv(observed, created);
        // A StorageClass is replaced by a delete and a create, so one that is missing may come back with `Retain`.
        if observed.own_class().is_none() && !state.history.had_its_class {
            volume.spec.persistent_volume_reclaim_policy = ReclaimPolicy::Retain;
        }
        return Step::WritePv(PvForm::Usual, volume.into());
    }

    let Some(aliases) = &observed.aliases else {
        return Step::FindAliases { ids: identities(observed, created), name: intent.name.clone() };
    };
    let Some(existing) = &observed.existing_pv else { return Step::ReadPv(intent.name.clone()) };
    let may_be_made_again = Report::VolumeMayBeLeaked(intent.clone(), MAY_BE_MADE_AGAIN.into());
    if let Some(existing) = existing.as_ref().filter(|existing| is_same_volume(observed, created, existing)) {
        let record = observed.settings.scope.volume(existing.clone());
        let is_orphan = existing.metadata.labels.contains_key(orphan::LABEL);
        let result = if is_orphan { orphaned(created, intent.name.clone()) } else { provisioned(created) };
        let is_released_for_deletion = record.is_some_and(|record| record.is_released_for_deletion);
        return if is_released_for_deletion { result.reporting(may_be_made_again) } else { result }.into();
    }
    if let Some(Alias { name: alias, .. }) = aliases.first() {
        tracing::info!(volume = intent.name, pv = %alias, "Another PV records the volume");
        let mut result =
            ReconcileResult::new(if claim_waits { Outcome::Retry } else { Outcome::Idle }).clearing(intent);
        if aliases.iter().all(|alias| alias.is_to_be_deleted) {
            result = result.reporting(may_be_made_again);
        }
        let cause = format!("another PV names the volume {} already: {alias}", created.handle);
        return if claim_waits { result.reporting(Report::Failed(cause)) } else { result }.into();
    }
    // Another node has won the race for the PV's name.
    if existing.is_some() {
        return write_orphan(observed, created);
    }

    let upstream_would_act = claim_waits || upstream_would_have_finished(observed, state, intent);
    let is_replaced = matches!(observed.live, Some(Live { claim: ClaimState::Replaced(_), .. }));
    // With no claim to use the volume, a class that was replaced after the call began has no say, as with upstream.
    let upstreams_pv = if state.history.had_its_class { created.volume.clone() } else { usual_pv(observed, created) };
    let says_delete = upstreams_pv.spec.persistent_volume_reclaim_policy == ReclaimPolicy::Delete;
    match &created.rejection {
        Some(rejection) if upstream_would_act && may_discard(created, rejection) => discard(observed, state, created),
        Some(rejection) if claim_waits => call_again(state, rejection.to_string()),
        None if claim_waits => save_later(state, "a PV of its name has just been deleted".into()),
        // A PV could not be called back once the new claim stops waiting, so the entry stays until the volume is gone.
        None if upstream_would_act && is_replaced && says_delete => discard(observed, state, created),
        None if upstream_would_act && observed.written.is_empty() => Step::WritePv(PvForm::Usual, upstreams_pv.into()),
        Some(_) | None => write_orphan(observed, created),
    }
}

/// Whether upstream, in our place, would still be at work on the volume of a claim that has been deleted.
///
/// It builds each call from the StorageClass as it is then. Unlike upstream, we also stop once a later claim of the
/// same name has had a call or a volume, because that may share the folder.
fn upstream_would_have_finished(observed: &Observed, state: &State, intent: &Intent) -> bool {
    let class = observed.own_class().and_then(|class| ResolvedClass::of(class, observed.settings.scope.plugin).ok());
    let is_same_request = class.is_some_and(|class| class.parameters().is_ok_and(|it| it == intent.parameters));
    observed.live.as_ref().is_some_and(|live| is_gone_without_successor(observed, &live.claim))
        && state.history.is_in_progress
        && !observed.is_name_reused
        && (state.history.had_its_class || is_same_request)
}

/// Ends the reconcile if the last write of a PV succeeded, or failed in a way that leaves nothing else to try.
fn after_write(observed: &Observed, state: &mut State, created: &Arc<Created>) -> Option<Step> {
    let (form, outcome) = observed.written.last()?;
    let error = match (form, outcome) {
        (PvForm::Usual, Ok(())) => return Some(provisioned(created).into()),
        (_, Ok(())) => return Some(orphaned(created, orphan_name(observed, created)).into()),
        (_, Err(error)) => error,
    };
    let has_alternative = match form {
        PvForm::Usual => error.is_conflict() || (error.is_invalid() && observed.waiting_claim().is_none()),
        PvForm::Orphan => error.is_invalid(),
        PvForm::BareOrphan => false,
    };
    if has_alternative {
        return None;
    }
    state.history.has_unseen_activity |= may_have_succeeded(error);
    Some(save_later(state, format!("cannot write the PV: {error}")))
}

fn may_have_succeeded(error: &ApiError) -> bool {
    error.code().is_none_or(|code| code.is_server_error())
}

fn write_orphan(observed: &Observed, created: &Created) -> Step {
    let was_invalid = observed.written.iter().any(|(form, _)| *form == PvForm::Orphan);
    write(observed, created, if was_invalid { PvForm::BareOrphan } else { PvForm::Orphan })
}

/// If the StorageClass's policy has changed since the request was built, `Retain` wins.
fn usual_pv(observed: &Observed, created: &Created) -> PersistentVolume {
    let mut volume = created.volume.clone();
    if observed.class().is_some_and(|class| class.reclaim_policy != ReclaimPolicy::Delete) {
        volume.spec.persistent_volume_reclaim_policy = ReclaimPolicy::Retain;
    }
    volume
}

fn write(observed: &Observed, created: &Created, form: PvForm) -> Step {
    let mut volume = usual_pv(observed, created);
    if form != PvForm::Usual {
        let is_replaced = matches!(observed.live, Some(Live { claim: ClaimState::Replaced(_), .. }));
        let is_deleted = is_replaced || matches!(observed.live, Some(Live { claim: ClaimState::Deleted, .. }));
        // An orphan that would have had the policy `Retain` never expires.
        if is_replaced || observed.is_name_reused {
            volume.spec.persistent_volume_reclaim_policy = ReclaimPolicy::Retain;
        }
        orphan::mark(&mut volume, !is_deleted);
        volume.metadata.name = orphan_name(observed, created);
    }
    if form == PvForm::BareOrphan {
        (volume.spec.node_affinity, volume.spec.mount_options) = (None, Vec::new());
        volume.metadata.labels.retain(|key, _| key == orphan::LABEL);
        if let Some(csi) = &mut volume.spec.csi {
            csi.volume_attributes.clear();
        }
    }
    Step::WritePv(form, volume.into())
}

/// The volume's own name, unless another volume's PV has it, or another provisioner will need it for the claim.
fn orphan_name(observed: &Observed, created: &Created) -> String {
    let name = &created.intent.name;
    if !matches!(observed.existing_pv, Some(Some(_))) && observed.unbound_claim().is_none() {
        return name.clone();
    }
    // Two nodes' drivers may give their volumes the same handle.
    let node = observed.settings.scope.local.as_ref().map_or("", |local| &local.name);
    let suffix = digest(format!("{node}/{}", created.handle).as_bytes());
    format!("{}-orphan-{}", text::prefix(name, 230), text::prefix(&suffix, 8))
}

/// The in-tree form of a PV can lose a part of the handle, so both spellings count.
fn identities(observed: &Observed, created: &Created) -> Vec<VolumeIdentity> {
    let plugin = observed.settings.scope.plugin;
    let stored = VolumeIdentity::of(plugin, created.volume.clone());
    stored.into_iter().chain([VolumeIdentity::of_handle(plugin, &created.handle)]).collect()
}

fn is_same_volume(observed: &Observed, created: &Created, existing: &PersistentVolume) -> bool {
    let scope = &observed.settings.scope;
    let is_same_place = scope.is_on_this_node(existing) || existing.spec.affinity() == created.volume.spec.affinity();
    let is_ours = |id: VolumeIdentity| identities(observed, created).into_iter().any(|own| own.may_equal(id));
    is_same_place && VolumeIdentity::of(scope.plugin, existing.clone()).is_some_and(is_ours)
}

/// Upstream deletes a volume that is too small or was not filled, and keeps one that has no in-tree form. If the policy
/// was forced to `Retain`, an earlier request may have made the volume, so it may hold data.
fn may_discard(created: &Created, rejection: &Rejection) -> bool {
    !matches!(rejection, Rejection::Untranslatable(_))
        && created.volume.spec.persistent_volume_reclaim_policy == created.intent.policy
}

fn discard(observed: &Observed, state: &mut State, created: &Arc<Created>) -> Step {
    let reason = created.rejection.as_ref().map_or_else(|| "its claim has been replaced".into(), Rejection::to_string);
    match (&created.intent.secrets.provisioner, &observed.secret) {
        (Some(reference), None) => return Step::ReadSecret(reference.clone()),
        (_, Some(Err(problem))) => return call_again(state, format!("{reason}: {problem}")),
        _ => {}
    }
    match observed.delete_results.last() {
        Some(Err(error)) if observed.delete_results.len() >= DISCARD_TRIES || error.code == Code::DEADLINE_EXCEEDED => {
            call_again(state, format!("{reason}: cannot delete the unused volume {}: {error}", created.handle))
        }
        _ => Step::DeleteVolume(created.clone()),
    }
}

fn discarded(created: &Arc<Created>) -> ReconcileResult {
    let (outcome, report) = match &created.rejection {
        Some(rejection) => (Outcome::Retry, Report::Failed(format!("{rejection}; it was deleted again"))),
        None => (Outcome::Idle, Report::Discarded(created.clone())),
    };
    ReconcileResult::new(outcome).clearing(&created.intent).reporting(report)
}

fn provisioned(created: &Arc<Created>) -> ReconcileResult {
    ReconcileResult::new(Outcome::Done("provision"))
        .clearing(&created.intent)
        .reporting(Report::Provisioned(created.clone()))
}

fn orphaned(created: &Arc<Created>, name: String) -> ReconcileResult {
    ReconcileResult::new(Outcome::Idle).clearing(&created.intent).reporting(Report::Orphaned(created.clone(), name))
}

/// Keeps the volume for another attempt to write its PV, with no further call. Each cause is reported once.
fn save_later(state: &mut State, cause: String) -> Step {
    let result = ReconcileResult::new(Outcome::RetryRateLimited);
    if state.save_error.as_ref() == Some(&cause) {
        return result.into();
    }
    state.save_error = Some(cause.clone());
    result.reporting(Report::NotSaved(cause)).into()
}

/// Leaves the call open, so that it is repeated and the volume stays in the journal.
fn call_again(state: &mut State, cause: String) -> Step {
    state.created = None;
    ReconcileResult::new(Outcome::Retry).reporting(Report::Failed(cause)).into()
}
