//! Tells people how provisioning went, in the log, in Events and in metrics.

use metrics::{Label, counter, histogram};
use outrigger_common::{
    cluster::{
        Object, ResourceVersion,
        events::{ObjectReference, Severity},
        fingerprint,
    },
    storage::{PersistentVolume, PersistentVolumeClaim},
};
use tokio::time::Instant;

use super::{state::Created, step::Report};
use crate::{context::Context, intent::Intent, records::class_name};

/// Tells the warnings of one reconcile from those of another.
pub fn fingerprint_of(reports: &[Report]) -> u64 {
    let mut causes = Vec::new();
    for report in reports {
        if let Report::Failed(cause)
        | Report::NotSaved(cause)
        | Report::VolumeMayBeLeaked(_, cause)
        | Report::SecretUnavailable(_, cause) = report
        {
            causes.push(cause);
        }
    }
    fingerprint(causes)
}

/// Reports on one reconcile.
pub struct Reporter<'a> {
    pub context: &'a Context,
    /// The claim, if it was waiting when the reconcile began.
    pub claim: Option<&'a PersistentVolumeClaim>,
    /// The intent of the journal entry that the reconcile found.
    pub intent: Option<&'a Intent>,
    pub started: Instant,
    /// The last reconcile gave the same warnings, so they go only into Events, which count their repeats.
    pub is_repeat: bool,
}

impl Reporter<'_> {
    pub fn announce(&self) {
        if let Some(claim) = self.claim {
            let message = format!("Creating a volume for the claim \"{}\"", claim.metadata.key());
            self.on_claim(Severity::Normal, "Provisioning", &message);
        }
    }

    /// `written_uid` is that of the PV which the reconcile wrote, or else empty.
    pub fn report(&self, report: &Report, written_uid: &str) {
        match report {
            Report::Provisioned(created) => self.provisioned(created),
            Report::Failed(cause) => {
                self.count_failure();
                self.warn(cause);
            }
            Report::NotSaved(cause) => self.warn(cause),
            Report::Skipped(reason) => {
                self.count_failure();
                tracing::info!(reason, "Not provisioning the claim");
            }
            Report::LeftToPopulator(kind) => {
                self.count_failure();
                if let Some(claim) = self.claim {
                    let message = format!("Leaving the claim to a populator that can fill it from a {kind}");
                    let events = self.context.term.events.as_component("external-provisioner");
                    events.normal(&ObjectReference::of(claim), "Provisioning", &message);
                }
            }
            Report::VolumeMayBeLeaked(intent, message) | Report::SecretUnavailable(intent, message) => {
                self.on_volume(intent, &intent.name, "", message);
            }
            Report::UnclearAnswers(intent) => tracing::warn!(
                volume = intent.name,
                claim = %intent.claim.key(),
                "No longer asking for this volume; the driver's errors do not show whether it made one"
            ),
            Report::AwaitingNamesake(volume) => {
                let message = format!("Waiting until the volume {volume} of an earlier claim of this name is deleted");
                self.on_claim(Severity::Normal, "Provisioning", &message);
            }
            Report::NamesakeRemains(volume) => tracing::warn!(
                volume,
                "No longer waiting for the delete of this volume of an earlier claim of the same name"
            ),
            Report::Discarded(created) => {
                tracing::info!(volume = created.intent.name, "Deleted the volume of a claim that was replaced");
                self.context.refresh_capacity(&created.intent.class, created.volume.spec.affinity());
            }
            Report::Orphaned(created, name) => {
                let message = format!(
                    "no claim wants it, so it is kept as the orphan PV {name} with the policy Retain; to delete the \
                     volume {}, set that policy to Delete",
                    created.handle
                );
                self.on_volume(&created.intent, name, written_uid, &message);
            }
        }
    }

    fn provisioned(&self, Created { intent, handle, volume, .. }: &Created) {
        tracing::debug!(volume = intent.name, handle, "Provisioned the volume");
        self.context.refresh_capacity(&intent.class, volume.spec.affinity());
        self.on_claim(Severity::Normal, "ProvisioningSucceeded", &format!("Created the volume {}", intent.name));
        counter!("controller_persistentvolumeclaim_provision_total", self.labels()).increment(1);
        histogram!("controller_persistentvolumeclaim_provision_duration_seconds", self.labels())
            .record(self.started.elapsed());
    }

    fn warn(&self, cause: &str) {
        if !self.is_repeat {
            tracing::warn!(err = cause, "Cannot provision");
        }
        if let Some(claim) = self.claim {
            let message = format!("cannot provision a volume of the StorageClass {:?}: {cause}", class_name(claim));
            self.on_claim(Severity::Warning, "ProvisioningFailed", &message);
        }
    }

    fn on_claim(&self, severity: Severity, reason: &'static str, message: &str) {
        if let Some(claim) = self.claim {
            self.context.term.events.record(&ObjectReference::of(claim), severity, reason, message);
        }
    }

    /// The claim may be gone, so the Event is on the PV, which need not exist.
    fn on_volume(&self, intent: &Intent, pv: &str, uid: &str, message: &str) {
        let claim = intent.claim.key();
        if !self.is_repeat {
            tracing::warn!(volume = intent.name, %claim, err = message, "An unfinished volume needs attention");
        }
        let (kind, version) = (PersistentVolume::KIND, ResourceVersion::default());
        let object = ObjectReference { kind, key: pv.into(), uid: uid.into(), version };
        let message = format!("Volume {} of the claim {claim}: {message}", intent.name);
        self.context.term.events.warning(&object, "UnfinishedVolume", &message);
    }

    fn count_failure(&self) {
        counter!("controller_persistentvolumeclaim_provision_failed_total", self.labels()).increment(1);
    }

    fn labels(&self) -> Vec<Label> {
        let (class, source) = match (self.claim, self.intent) {
            (Some(claim), _) => {
                (claim.spec.storage_class_name.clone(), claim.spec.data_source.as_ref().map(|it| it.kind.clone()))
            }
            (None, Some(intent)) => {
                (Some(intent.class.clone()), intent.source.as_ref().map(|it| it.kind.object().name.into()))
            }
            (None, None) => (None, None),
        };
        vec![Label::new("class", class.unwrap_or_default()), Label::new("source", source.unwrap_or_default())]
    }
}
