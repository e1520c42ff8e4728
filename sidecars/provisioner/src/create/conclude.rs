//! What becomes of a volume that the driver has made.

use std::sync::Arc;

use anyhow::{Context, anyhow};
use outrigger_common::{
    cluster::{Key, Object, api::ApiError, events::Subject, queue::Outcome, secrets::Secret},
    driver::{Code, Origin},
    migration,
    storage::Volume,
    text,
};
use outrigger_proto::csi::{self, DeleteVolumeRequest};

use super::{
    Creator, Pass, Setback,
    plan::{self, Closing, Demand, Findings, Namesake},
};
use crate::{
    delete::FINALIZER,
    intent::{Authorship, Intent, Rejection, Trim, manifest},
    journal::Entry,
};

const DISCARD_TRIES: usize = 5;

#[derive(Clone)]
pub struct Made {
    intent: Arc<Intent>,
    handle: String,
    volume: Volume,
    rejection: Option<Rejection>,
    /// Time has passed since the volume may first have existed, so others may have taken it up.
    is_recovered: bool,
}

impl Made {
    pub fn new(intent: &Arc<Intent>, reply: csi::Volume, trim: Trim, author: &Authorship, is_recovered: bool) -> Self {
        let handle = reply.volume_id.clone();
        let (volume, rejection) = intent.volume(reply, trim, author);
        Self { intent: intent.clone(), handle, volume, rejection, is_recovered }
    }
}

impl Creator {
    /// Tries again to write a PV, with no further call to the driver.
    pub(super) async fn save_again(self: Arc<Self>, key: Key) -> Outcome {
        let Some(made) = self.unsaved.lock().get(&key).cloned() else { return Outcome::Idle };
        let pass = self.pass(&key);
        let concluded = async { pass.conclude(&made, pass.demand(&made.intent.name).await?.0).await };
        match concluded.await {
            Ok(closing) => {
                self.unsaved.lock().remove(&key);
                if matches!(closing, Closing::Refuse | Closing::Discard) {
                    self.queue.nudge(&key);
                }
                Outcome::Done("provision")
            }
            Err(error) => {
                pass.warn(&error);
                Outcome::Retry
            }
        }
    }
}

impl Pass<'_> {
    pub(super) async fn finish(&self, made: Made, demand: Demand) -> Result<Outcome, Setback> {
        let concluded = self.conclude(&made, demand).await;
        match (concluded, &made.rejection) {
            (Ok(Closing::Refuse), _) => Err(anyhow!("another PV names the volume {} already", made.handle).into()),
            (Ok(Closing::Discard), Some(rejection)) => Err(anyhow!("{rejection}; it was deleted again").into()),
            (Ok(_), _) => {
                self.count_success();
                Ok(Outcome::Done("provision"))
            }
            (Err(error), Some(rejection)) => Err(error.context(rejection.clone()).into()),
            (Err(error), None) => {
                tracing::warn!(err = text::with_causes(&*error), "The PV is not written yet; trying again");
                self.count_success();
                self.creator.unsaved.lock().insert(self.key.clone(), Made { is_recovered: true, ..made });
                self.creator.unsaved_queue.wake(self.key);
                Ok(Outcome::Idle)
            }
        }
    }

    async fn conclude(&self, made: &Made, demand: Demand) -> anyhow::Result<Closing> {
        let shared = self.shared;
        let found = shared.journal.find(self.key);
        let is_stale = found.as_ref().is_none_or(|found| found.entry.stale);
        let mut findings = Findings {
            namesake: Namesake::None,
            has_alias: false,
            was_imported: found.as_ref().is_some_and(|found| found.entry.imported),
            is_useless: made.rejection.is_some(),
            is_stale,
            demand,
        };
        // Writing a new volume's PV needs no look around: the write itself fails if the name is taken.
        let mut looks = made.is_recovered || findings.is_useless || is_stale;
        let closing = loop {
            if looks {
                self.look_around(made, &mut findings).await?;
            }
            let closing = plan::close(findings);
            match closing {
                Closing::Save | Closing::Retain => match self.save(made, closing == Closing::Retain).await {
                    Err(error) if error.is_conflict() && !looks => looks = true,
                    // The PV of a claim that has gone would only serve to get the volume deleted.
                    Err(error)
                        if error.is_invalid()
                            && closing == Closing::Save
                            && !findings.demand.is_waiting()
                            && is_disposable(made) =>
                    {
                        (findings.is_useless, looks) = (true, true);
                    }
                    outcome => break outcome.map(|()| closing).context("cannot write the PV")?,
                },
                Closing::Discard => break self.discard(made).await.map(|()| closing)?,
                Closing::Refuse => {
                    if let Some(found) = &found {
                        shared.journal.note(
                            Entry { imported: true, ..found.entry.clone() },
                            found.is_trusted,
                            Some(found),
                        );
                    }
                    return Ok(closing);
                }
                Closing::Clear | Closing::Leave => break closing,
            }
        };
        if made.is_recovered && matches!(closing, Closing::Save | Closing::Clear) {
            shared.recovered.lock().insert(made.volume.metadata.key());
        }
        found.inspect(|found| shared.settle_entry(found));
        self.tell(made, closing);
        Ok(closing)
    }

    async fn look_around(&self, made: &Made, findings: &mut Findings) -> anyhow::Result<()> {
        let (shared, scope) = (self.shared, &self.shared.scope);
        if findings.is_stale {
            findings.demand = self.demand(&made.intent.name).await?.0;
        }
        let identities =
            [Some(migration::handle_identity(scope.plugin, &made.handle)), scope.identity(made.volume.clone())];
        let is_same = |identity: Option<u64>| identity.is_some() && identities.contains(&identity);
        findings.namesake = match self.namesake(&made.intent).await? {
            Some(volume) => {
                if is_same(scope.identity(volume)) {
                    Namesake::ThisVolume
                } else {
                    Namesake::AnotherVolume
                }
            }
            None => Namesake::None,
        };
        shared.volumes.explaining(shared.volumes.close_gaps(), |cause| self.warn(&cause)).await;
        let aliases = shared
            .volumes
            .collect(|name, volume| (name.as_str() != made.intent.name && is_same(volume.identity)).then_some(()));
        findings.has_alias = !aliases.is_empty();
        Ok(())
    }

    async fn save(&self, made: &Made, retains: bool) -> Result<(), ApiError> {
        let (shared, mut volume) = (self.shared, made.volume.clone());
        if retains {
            volume.spec.persistent_volume_reclaim_policy = "Retain".into();
        }
        volume.metadata.finalizers.extend(shared.can_patch_volumes().then(|| FINALIZER.into()));
        let reply = shared.term.api.create(Volume::KIND, "", &manifest(&volume)).await?;
        shared.volumes.absorb(&reply);
        Ok(())
    }

    async fn discard(&self, made: &Made) -> anyhow::Result<()> {
        let term = &self.shared.term;
        let secrets = Secret::read(&term.api, made.intent.secrets.provisioner.as_ref()).await?.into_request_field();
        let request = DeleteVolumeRequest { volume_id: made.handle.clone(), secrets };
        let origin = if made.intent.in_tree { Origin::MigratedIndirectly } else { Origin::Native };
        let mut tries = 1..DISCARD_TRIES;
        loop {
            match term.driver.call(origin, request.clone()).await {
                Err(error) if error.code != Code::DEADLINE_EXCEEDED && tries.next().is_some() => {}
                outcome => {
                    return outcome
                        .map(drop)
                        .with_context(|| format!("cannot delete the unused volume {}", made.handle));
                }
            }
        }
    }

    fn tell(&self, made: &Made, closing: Closing) {
        let Made { intent, handle, volume, .. } = made;
        match closing {
            Closing::Save | Closing::Clear => {
                tracing::debug!(volume = intent.name, handle, "Provisioned the volume");
                self.shared.refresh_capacity(&intent.class, volume.spec.affinity());
                if let Some(claim) = &self.claim {
                    self.shared.term.events.normal(
                        &Subject::of(&**claim),
                        "ProvisioningSucceeded",
                        &format!("Created the volume {}", intent.name),
                    );
                }
            }
            Closing::Retain => self.alert(
                intent,
                "it may have been in use, so its PV has the policy Retain; delete it if it is not needed",
            ),
            Closing::Leave => {
                self.alert(intent, &format!("it gets no PV, and is left as {handle}, because it may be in use"));
            }
            Closing::Discard => tracing::info!(volume = intent.name, handle, "Deleted a volume that no PV can use"),
            Closing::Refuse => {}
        }
    }
}

fn is_disposable(made: &Made) -> bool {
    made.volume.spec.persistent_volume_reclaim_policy == "Delete"
}
