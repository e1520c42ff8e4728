//! What every controller has, with or without a driver: an API client, health checks, Events and an election.

use std::time::Duration;

use tokio::sync::watch;

use super::{gate::ReadinessGate, health, leadership::Leadership, options::Options, term::Term};
use crate::{
    cluster::{
        api::{Access, Api},
        election::{Elector, LeaseValidity},
        events::Recorder,
    },
    process::{Fatal, Shutdown},
};

const EVENT_FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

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
    /// Checks the options, loads the credentials and opens the HTTP port. `exit_code` is for the last two.
    pub async fn start(
        options: &'a Options,
        program: &'static str,
        exit_code: u8,
        gate: ReadinessGate<P>,
    ) -> Result<Self, Fatal> {
        let fatal = |error| Fatal::with_code(exit_code, error);
        let http_address = options.http_address()?;
        if options.election.enabled {
            options.election.timing.check().map_err(|error| Fatal::with_code(2, error))?;
        }
        let rate = options.rate().map_err(fatal)?;
        let api = Api::connect(options.credentials.clone(), program, rate).await.map_err(fatal)?;
        let validity = options.election.enabled.then(LeaseValidity::default);
        let is_permitted = watch::Sender::new(false);
        if let Some(address) = http_address {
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
    /// Until the role allows all of `needs`, the replica is not ready and does not campaign.
    pub async fn run(
        self,
        identity: Identity,
        mut needs: Vec<Access>,
        shutdown: Shutdown,
        start: impl AsyncFn(&Term, &P) -> Result<(), Fatal>,
    ) -> Result<(), Fatal> {
        let Self { options, program, api, gate, validity, is_permitted } = self;
        let events = Recorder::start(&api, identity.event_source.as_deref().unwrap_or(program));
        let elector = validity.clone().map(|validity| {
            let events = identity.event_source.is_some().then_some(&events);
            Elector::new(&api, events, &options.election, &identity.lease, &identity.host, validity)
        });
        needs.extend(elector.iter().flat_map(Elector::needs));
        if shutdown.run_until_cancelled(Box::pin(api.until_permitted(&needs))).await.is_none() {
            return Ok(());
        }
        is_permitted.send_replace(true);
        let leadership = Leadership { api, events, gate, validity, shutdown, start };
        tokio::select! {
            outcome = Box::pin(leadership.run(elector, options.election.timing.lease)) => outcome?,
            never = Box::pin(leadership.api.recheck_missing_rules()) => match never {},
        }
        let _ = tokio::time::timeout(EVENT_FLUSH_TIMEOUT, leadership.events.flushed()).await;
        Ok(())
    }
}
