//! What every controller has, with or without a driver: an API client, health checks, Events and an election.

use tokio::{sync::watch, time::timeout_at};

use super::{gate::ReadinessGate, health, leadership::Leadership, options::Options, spec::Spec, term::Term};
use crate::{
    cluster::{
        Key,
        api::{Access, Api, Need, PermissionOwner, Rule, Scope},
        election::{Elector, LeaseValidity},
        events::Recorder,
    },
    process::{Fatal, Shutdown},
};

/// The names under which a controller appears in the cluster.
pub struct Identity {
    /// The name of its Lease, before sanitising.
    pub lease: String,
    /// The source that its Events name. None if the stock role allows no Events.
    pub event_source: Option<String>,
    /// This replica's name.
    pub host: String,
}

/// A controller that has its credentials and serves HTTP, and has not begun to reconcile.
pub struct Runtime<'a, P> {
    options: &'a Options,
    program: &'static str,
    api: Api,
    gate: ReadinessGate<P>,
    validity: Option<LeaseValidity>,
    is_permitted: watch::Sender<bool>,
}

impl<'a, P: Clone + PartialEq + Send + Sync + 'static> Runtime<'a, P> {
    /// Loads the credentials and opens the HTTP port.
    pub async fn start<S: Spec>(spec: &'a S, gate: ReadinessGate<P>) -> Result<Self, Fatal> {
        let options = spec.common();
        let program = S::PROGRAM;
        let fatal = |error| Fatal::with_code(S::STARTUP_EXIT_CODE, error);
        let rate = options.rate().map_err(fatal)?;
        let api = Api::connect(options.credentials.clone(), program, rate).await.map_err(fatal)?;
        let validity = options.election.enabled.then(LeaseValidity::default);
        let is_permitted = watch::Sender::new(false);
        if let Some(address) = options.http_address() {
            let routes =
                health::routes(&options.metrics_path, gate.clone(), is_permitted.subscribe(), validity.clone());
            routes.serve(address).map_err(fatal)?;
        }
        Ok(Self { options, program, api, gate, validity, is_permitted })
    }

    /// The API client, for checks that every replica makes before the election.
    pub fn api(&self) -> &Api {
        &self.api
    }

    /// Calls `start` for each term in which this replica leads and the gate is open. Returns after a shutdown.
    ///
    /// Until the role has those of `rules` that are needed to start, the replica is not ready and does not campaign.
    pub async fn run(
        self,
        identity: Identity,
        rules: Vec<Rule>,
        shutdown: Shutdown,
        start: impl AsyncFn(&Term, &P) -> Result<(), Fatal>,
    ) -> Result<(), Fatal> {
        let Self { options, program, api, gate, validity, is_permitted } = self;
        let lease = options.election.lease_key(&identity.lease);
        let needs = needed_to_start(&rules, &lease);
        let (api, permission_owner) = PermissionOwner::new(&api, rules, lease.name());
        let events = Recorder::start(&api, identity.event_source.as_deref().unwrap_or(program));
        let elector = validity.clone().map(|validity| {
            let events = identity.event_source.is_some().then_some(&events);
            Elector::new(&api, events, &options.election, &identity.lease, &identity.host, validity)
        });
        let leadership = Leadership { api, events, gate, validity, shutdown, start };
        let work = async {
            let permitted = Box::pin(leadership.api.until_permitted(&needs));
            if leadership.shutdown.run_until_cancelled(permitted).await.is_none() {
                return Ok(());
            }
            is_permitted.send_replace(true);
            let deadline = Box::pin(leadership.run(elector, options.election.timing.lease)).await?;
            let _ = timeout_at(deadline, leadership.events.flushed()).await;
            Ok(())
        };
        tokio::select! {
            biased;
            outcome = work => outcome,
            never = Box::pin(permission_owner.run()) => match never {},
        }
    }
}

fn needed_to_start(rules: &[Rule], lease: &Key) -> Vec<Access> {
    let mut needs = Vec::new();
    for rule in rules.iter().filter(|rule| rule.need == Need::ToStart) {
        for permission in &rule.permissions {
            let access = Access::from(permission.clone());
            needs.push(if rule.scope == Scope::Election { access.on_object(lease) } else { access });
        }
    }
    needs
}
