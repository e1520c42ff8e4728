//! Where a VolumeAttachment's volumes may be published, and which of those publications may hold up its work.
//!
//! Upstream unpublishes one: the PV's volume, on the latest node ID. That one is tried for as long as it fails. Any
//! other is *extra*, and gets a few tries and then a warning.

use super::{
    observed::Observed,
    step::{Problem, Progress, Publication, Step},
};

/// With the default back-off, these take half a minute.
pub const EXTRA_TRIES: u32 = 6;

/// The publications to undo, oldest first.
pub struct Publications {
    pub due: Vec<Publication>,
    /// The extra ones, once their tries are used up.
    pub given_up: Vec<Publication>,
}

impl Publications {
    /// Each volume that may have been published, on each noted node ID and on `node_id`, which is the latest.
    pub fn of(observed: Observed, node_id: &str) -> Result<Self, Problem> {
        let mut node_ids: Vec<_> =
            observed.noted_node_ids()?.iter().map(String::as_str).filter(|id| *id != node_id).collect();
        node_ids.push(node_id);
        let mut publications = Self { due: Vec::new(), given_up: Vec::new() };
        for volume in observed.published_volumes()? {
            for id in &node_ids {
                let publication = Publication { volume: volume.clone(), node_id: (*id).into() };
                if observed.extra_failures < EXTRA_TRIES || is_essential(observed, &publication) {
                    publications.due.push(publication);
                } else {
                    publications.given_up.push(publication);
                }
            }
        }
        Ok(publications)
    }

    #[must_use]
    pub fn except_on(mut self, node_id: &str) -> Self {
        self.due.retain(|publication| publication.node_id != node_id);
        self.given_up.retain(|publication| publication.node_id != node_id);
        self
    }

    /// Leaves out what another VolumeAttachment needs. None if the VolumeAttachments must be synced first, which is so
    /// for any unpublish that upstream would not make.
    pub fn unless_in_use(mut self, observed: Observed, progress: &Progress) -> Option<Self> {
        if progress.attachments_synced.is_none() && !self.due.iter().all(|it| is_upstreams(observed, it)) {
            return None;
        }
        self.due.retain(|publication| {
            let is_certainly_ours = is_upstreams(observed, publication) && observed.node_id.is_some();
            is_certainly_ours || !observed.used_by_others.iter().any(|in_use| in_use.is(publication))
        });
        Some(self)
    }
}

/// Whether upstream would unpublish this one.
fn is_upstreams(observed: Observed, Publication { volume, node_id }: &Publication) -> bool {
    !observed.is_undo
        && observed.latest_node_id() == Some(node_id)
        && observed.csi_volume().is_ok_and(|current| current.handle == volume.handle)
}

/// Whether a detach waits for this one without a bound. With no PV upstream waits too, so the latest volume stands in.
pub fn is_essential(observed: Observed, Publication { volume, node_id }: &Publication) -> bool {
    let current = observed.csi_volume().ok().filter(|_| !observed.is_undo);
    observed.latest_node_id() == Some(node_id)
        && current.or(observed.remembered.last()).is_some_and(|essential| essential.handle == volume.handle)
}

/// What a failed step leaves of the [`EXTRA_TRIES`].
pub struct AfterFailure {
    pub extra_failures: u32,
    /// That was the last try, so the reconcile goes on without what is extra.
    pub goes_on: bool,
}

/// `is_refusal` says that the driver has answered with an error, and is not still at work.
pub fn after_failure(step: &Step, observed: Observed, is_refusal: bool) -> AfterFailure {
    if is_extra(step, observed) {
        let extra_failures = observed.extra_failures.saturating_add(1);
        return AfterFailure { extra_failures, goes_on: extra_failures == EXTRA_TRIES };
    }
    // The driver may refuse to publish because the volume is still on the former machine, so that gets one more try.
    let limit = if is_refusal && matches!(step, Step::Publish(..)) { EXTRA_TRIES - 1 } else { u32::MAX };
    AfterFailure { extra_failures: observed.extra_failures.min(limit), goes_on: false }
}

fn is_extra(step: &Step, observed: Observed) -> bool {
    match step {
        Step::SyncAttachments | Step::Fail(Problem::UnpublishFormer(..)) => true,
        Step::ReadSecret(reference) => {
            observed.csi_volume().is_ok_and(|current| current.settings.publish_secret.as_ref() != Some(reference))
        }
        _ => false,
    }
}
