//! Carries out the planner's steps.

use std::sync::Arc;

use jiff::Timestamp;
use outrigger_common::{
    cluster::{
        Accept, Key,
        api::{ApiError, Encoded, Patch, Selector, Subresource},
        events::{ObjectReference, Severity},
        queue::{Outcome, PerKey},
    },
    controller::Term,
    snapshot::LoggedWarnings,
};
use serde_json::value::RawValue;
use tokio::sync::watch;

use crate::{
    locks::ClaimLocks,
    plan::{self, Attempt, Event, Memory, Reply, Request, Settings, Step},
    records::Record,
    resource::{Resource, Target},
    stores::Stores,
};

/// Bad Request, Forbidden, Content Too Large and Unprocessable Entity.
const REFUSALS: [u16; 4] = [400, 403, 413, 422];

type Answer = Result<Option<Encoded<'static>>, ApiError>;

pub struct Executor {
    pub term: Term,
    stores: watch::Sender<Arc<Stores>>,
    locks: ClaimLocks,
    logged: LoggedWarnings,
    memories: PerKey<Memory>,
}

/// One reconcile. It keeps the stores with which it began.
struct Run<'a> {
    executor: &'a Executor,
    term: &'a Term,
    settings: Settings,
    stores: Arc<Stores>,
    subject: Target,
}

impl Executor {
    pub fn new(term: &Term, settings: Settings) -> Self {
        let stores = watch::Sender::new(Arc::new(Stores::new(settings)));
        Self {
            term: term.clone(),
            stores,
            locks: ClaimLocks::default(),
            logged: LoggedWarnings::default(),
            memories: PerKey::default(),
        }
    }

    pub fn stores(&self) -> Arc<Stores> {
        self.stores.borrow().clone()
    }

    pub fn use_stores(&self, stores: Arc<Stores>) {
        self.stores.send_replace(stores);
    }

    /// Takes steps until the planner ends the reconcile.
    pub async fn reconcile(&self, subject: Target) -> Outcome {
        let stores = self.stores();
        Run { executor: self, term: &self.term, settings: stores.settings, stores, subject }.take_steps().await
    }
}

impl Run<'_> {
    async fn take_steps(&self) -> Outcome {
        let mut attempt = Attempt::resume(self.subject.clone(), self.executor.memories.get(&self.key()));
        let mut guards = Vec::new();
        loop {
            let step = plan::next(&self.settings, &*self.stores, &attempt, Timestamp::now());
            let record = attempt.latest(&*self.stores, &self.subject);
            let reply = match &step {
                Step::Get(target) => self.exchange(target, self.get(target)).await,
                Step::ListClaims { namespace, selector } => self.list_claims(namespace, selector).await,
                Step::Sync(resource, _) => self.sync(*resource).await,
                Step::Lock(claim, access) => {
                    guards.push(self.executor.locks.take(claim, *access).await);
                    Reply::Locked
                }
                Step::Write(write) => {
                    let reply = self.exchange(&write.target, self.write(&write.target, &write.request)).await;
                    if matches!(reply, Reply::Object(Some(_))) {
                        self.record_events(record.as_ref(), &write.events);
                    }
                    reply
                }
                Step::End(outcome, event) => {
                    self.record_events(record.as_ref(), event.as_slice());
                    if event.is_none() {
                        self.executor.logged.forget_if_well(&self.key(), *outcome);
                    }
                    self.executor.memories.set(&self.key(), attempt.into_memory(&*self.stores));
                    return *outcome;
                }
            };
            attempt.record(step, reply);
        }
    }

    /// Objects of two kinds may have one name.
    fn key(&self) -> Key {
        format!("{:?} {}", self.subject.resource, self.subject.key).as_str().into()
    }

    fn is_news(&self, warning: &str) -> bool {
        self.executor.logged.is_new(&self.key(), warning)
    }

    /// The answer also goes into the kind's store, so that a lagging watch repeats no work.
    async fn exchange(&self, target: &Target, request: impl Future<Output = Answer>) -> Reply {
        let answer = match self.stores.of(target.resource) {
            Some(store) => store.send(&target.key, request).await,
            None => request.await,
        };
        let decode = |object: Encoded| Ok(Record::decode(target.resource, &object.decode::<Box<RawValue>>()?)?);
        match answer.and_then(|object| object.map(decode).transpose()) {
            Ok(record) => Reply::Object(record),
            Err(error) => self.failure(target.resource, target.key.as_str(), &error),
        }
    }

    async fn get(&self, target: &Target) -> Answer {
        match self.term.api.get_raw(self.settings.kind(target.resource), &target.key).await {
            // No object can have such a name.
            Err(ApiError::BadRequest(_)) => Ok(None),
            answer => answer,
        }
    }

    async fn write(&self, Target { resource, key }: &Target, request: &Request) -> Answer {
        let (api, kind) = (&self.term.api, self.settings.kind(*resource));
        match request {
            Request::Create(object) => api.create_as(kind, key.namespace(), object).await.map(Some),
            Request::Update(object) => match api.update(kind, key, Subresource::None, object).await {
                Err(error) if error.is_not_found() => Ok(None),
                answer => answer.map(Some),
            },
            Request::Patch(patch) => api.patch(kind, key, Subresource::None, &Patch::Merge(patch.clone())).await,
            Request::PatchStatus(patch) => {
                api.patch(kind, key, Subresource::Status, &Patch::Merge(patch.clone())).await
            }
            Request::Delete { uid, version } => {
                tracing::debug!(kind = kind.name, name = %key, "Deleting");
                api.begin_deletion(kind, key, uid, Some(*version)).await
            }
        }
    }

    async fn list_claims(&self, namespace: &str, labels: &str) -> Reply {
        let selector = Selector { namespace: namespace.into(), labels: Some(labels.into()), fields: None };
        let mut claims = Vec::new();
        let keep = |claim: &Encoded| claims.push(claim.meta());
        let api = self.term.api.accepting(Accept::Metadata);
        let listed = api.list(self.settings.kind(Resource::Claim), &selector, keep).await;
        match listed.and_then(|()| claims.into_iter().collect()) {
            Ok(claims) => Reply::Claims(claims),
            Err(error) => self.failure(Resource::Claim, namespace, &error),
        }
    }

    async fn sync(&self, resource: Resource) -> Reply {
        let Some(store) = self.stores.of(resource) else { return Reply::Failed };
        let mut replacements = self.executor.stores.subscribe();
        let is_dropped = |stores: &Arc<Stores>| !stores.of(resource).is_some_and(|kept| Arc::ptr_eq(kept, store));
        let sync = async {
            // An object that does not decode must not stop the rest. A claim, which may be a restore, always decodes.
            tokio::select! {
                outcome = store.sync_object("", |_| ()) => Some(outcome),
                _ = replacements.wait_for(is_dropped) => None,
            }
        };
        match self.term.unless_closing(sync).await.flatten() {
            Some(Ok(proof)) => Reply::Synced(proof),
            Some(Err(error)) => {
                if self.is_news(&error.to_string()) {
                    tracing::warn!(err = %error, "Cannot bring the cache up to date; trying again");
                }
                Reply::Failed
            }
            None => Reply::Failed,
        }
    }

    fn failure(&self, resource: Resource, name: &str, error: &ApiError) -> Reply {
        if error.is_conflict() {
            return Reply::Conflict;
        }
        let kind = self.settings.kind(resource).name;
        if self.is_news(&error.to_string()) {
            tracing::warn!(kind, name, err = %error, "A request to the API server has failed; trying again");
        }
        if error.code().is_some_and(|code| REFUSALS.contains(&code.as_u16())) {
            return Reply::Refused(format!("The API server refuses a request for the {kind} {name}: {error}"));
        }
        Reply::Failed
    }

    fn record_events(&self, record: Option<&Record>, events: &[Event]) {
        let Some(meta) = record.and_then(Record::meta) else { return };
        for Event { severity, reason, message } in events {
            match severity {
                Severity::Warning if self.is_news(message) => tracing::warn!(reason, "{message}"),
                Severity::Warning | Severity::Normal => tracing::debug!(reason, "{message}"),
            }
            let (kind, key) = (self.settings.kind(self.subject.resource), self.subject.key.clone());
            let object = ObjectReference { kind, key, uid: meta.uid.to_string(), version: meta.version };
            self.term.events.record(&object, *severity, reason, message);
        }
    }
}
