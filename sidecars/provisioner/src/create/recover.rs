//! Takes up a journal entry: one of our own after a failed call, or one that an earlier process left.

use anyhow::{Context, anyhow, ensure};
use jiff::Timestamp;
use outrigger_common::{
    cluster::{Object, Version, events::Subject, queue::Outcome, secrets::Secret},
    storage::{Claim, Volume},
    text,
};

use super::{
    Pass, Setback,
    attempt::Attempt,
    plan::{self, Demand, Opening},
    trust::{self, Objection, Vetted},
};
use crate::{
    intent::{Intent, source::Named, split_work_key},
    journal::{self, Entry, Found},
};

impl Pass<'_> {
    pub(super) async fn recover(&mut self, found: Found) -> Result<Outcome, Setback> {
        let Self { creator, shared, .. } = *self;
        let intent = found.entry.intent.clone();
        self.intent = Some(intent.clone());
        let volume = self.namesake(&intent).await?;
        self.memory.has_had_volume = true;
        let (demand, live) = self.demand(&intent.name).await?;
        self.claim.take_if(|_| demand != Demand::Here);
        let opening =
            plan::open(&found, volume.is_some_and(|volume| shared.scope.is_here(&volume)), demand, Timestamp::now());

        let vetted = if found.is_trusted || opening == Opening::Clear {
            Ok(Vetted { trim: intent.trim(), is_vouched_for: true, has_doubtful_name: false })
        } else {
            let class = shared.classes.get(&intent.class);
            trust::vet(&intent, live.as_ref(), class.as_deref(), &creator.settings.naming, shared.scope.plugin)
        };
        match (opening, vetted) {
            (Opening::Clear, _) => {
                shared.settle_entry(&found);
                self.afresh(None).await
            }
            (_, Err(Objection::Overruled(reason))) => self.overrule(&found, reason).await,
            (Opening::GiveUp, _) => {
                self.alert(&intent, "the driver gives only unclear answers, and the claim is gone; if the volume exists, delete it by hand");
                shared.settle_entry(&found);
                Ok(Outcome::Idle)
            }
            (Opening::Afresh, _) => self.afresh(Some(found)).await,
            (Opening::Repeat, Err(objection)) => Err(Setback::Awaits(objection.into())),
            (Opening::Repeat, Ok(vetted)) => {
                if let (Some(claim), false) = (&live, found.is_trusted)
                    && !self.has_its_source(claim, &intent).await?
                {
                    return self.overrule(&found, "its claim's source has another ID").await;
                }
                self.repeat(found, vetted, demand).await
            }
        }
    }

    async fn repeat(&mut self, found: Found, vetted: Vetted, demand: Demand) -> Result<Outcome, Setback> {
        let intent = &found.entry.intent;
        let read_secret = async {
            let secret = Secret::read(&self.shared.term.api, intent.secrets.provisioner.as_ref()).await?;
            if let Some(reference) = intent.secrets.provisioner.as_ref().filter(|_| !vetted.is_vouched_for) {
                let is_proven = found.entry.proof == Some(journal::proof(intent, secret.uid()));
                ensure!(
                    is_proven,
                    "no StorageClass names the Secret {reference}, and the entry does not prove that its writer could read it"
                );
            }
            Ok(secret)
        };
        let secret = read_secret.await;
        self.shared.set_stuck(intent, secret.is_err());
        let entry = Entry {
            abandoned_at: (demand != Demand::Here).then(|| found.entry.abandoned_at.unwrap_or_else(Timestamp::now)),
            stale: found.entry.stale || vetted.has_doubtful_name,
            ..found.entry.clone()
        };
        let secret = match secret {
            Ok(secret) => secret,
            Err(error) => {
                self.alert(intent, &format!("it may exist, and cannot be reached: {}", text::with_causes(&*error)));
                self.shared.journal.note(entry, found.is_trusted, Some(&found));
                return Err(Setback::Failed(error));
            }
        };
        self.announce();
        self.create(Attempt {
            entry,
            is_trusted: found.is_trusted,
            before: Some(found),
            trim: vetted.trim,
            secret,
            demand,
        })
        .await
    }

    async fn overrule(&mut self, found: &Found, reason: &str) -> Result<Outcome, Setback> {
        self.alert(&found.entry.intent, &format!("its journal entry is dropped, because {reason}"));
        self.shared.settle_entry(found);
        self.afresh(None).await
    }

    /// A claim that will get the data must itself be entitled to it.
    async fn has_its_source(&self, claim: &Claim, intent: &Intent) -> anyhow::Result<bool> {
        let Some(source) = &intent.source else { return Ok(true) };
        let named = Named::by(claim).ok_or_else(|| anyhow!("the claim names no source"))?;
        self.creator.check_reach(claim, &named).await?;
        let target = self.creator.target(claim, intent, &self.creator.author.driver, true);
        Ok(self.creator.source(source.kind, &named, &target).await? == *source)
    }

    /// Reads the PV of the volume's name from the API server.
    pub(super) async fn namesake(&self, intent: &Intent) -> anyhow::Result<Option<Volume>> {
        let reply = self
            .shared
            .term
            .api
            .get_raw(Volume::KIND, &intent.name.as_str().into())
            .await
            .context("cannot read the PV")?;
        Ok(reply.inspect(|reply| self.shared.volumes.absorb(reply)).map(|reply| reply.decode()).transpose()?)
    }

    /// Reads the claim from the API server, and gives it too if it still waits.
    pub(super) async fn demand(&self, volume: &str) -> anyhow::Result<(Demand, Option<Claim>)> {
        let (key, uid) = split_work_key(self.key);
        let claim: Option<Claim> = self.shared.term.api.get(&key).await.context("cannot read the claim")?;
        Ok(match claim.filter(|claim| claim.metadata.uid == uid) {
            Some(claim) if claim.spec.volume_name == volume => (Demand::Served, None),
            Some(claim) if claim.spec.volume_name.is_empty() => {
                let is_here = self.shared.scope.claim(claim.clone()).is_some_and(|record| record.waiting.is_some());
                (if is_here { Demand::Here } else { Demand::Elsewhere }, Some(claim))
            }
            _ => (Demand::Ended, None),
        })
    }

    /// Names a volume that needs a person. The claim may be gone, so the event is on the PV, which need not exist.
    pub(super) fn alert(&self, intent: &Intent, message: &str) {
        tracing::warn!(volume = intent.name, claim = %intent.claim.key(), err = message, "An unfinished volume needs attention");
        let subject =
            Subject { kind: Volume::KIND, key: intent.name.as_str().into(), uid: String::new(), version: Version(0) };
        let message = format!("Volume {} of the claim {}: {message}", intent.name, intent.claim.key());
        self.shared.term.events.warning(&subject, "UnfinishedVolume", &message);
    }
}
