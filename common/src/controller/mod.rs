//! The life of a controller sidecar: start-up, the driver, leadership and shutdown.

mod leadership;
mod link;
mod options;
mod term;

use std::{fmt::Debug, future::ready, time::Duration};

use anyhow::ensure;
use http::StatusCode;
use tokio::{sync::watch, time::Instant};

use self::{leadership::Leadership, link::Session};
pub use self::{
    options::Options,
    term::{Driver, Term},
};
use crate::{
    cluster::{
        api::Api,
        election::{Authority, Elector},
        events::Recorder,
    },
    driver::{Address, Connection, Dialer},
    process::{Fatal, Shutdown, http::Routes},
};

/// What a sidecar adds to the engine.
#[expect(async_fn_in_trait, reason = "these futures never leave the main task")]
pub trait Controller {
    /// What the sidecar needs to know of the driver. When it changes, a new term begins.
    type Profile: Clone + Debug + PartialEq + Send + Sync + 'static;

    const PROGRAM: &str;
    /// Upstream's exit code when credentials, the driver's name or the HTTP port fail.
    const STARTUP_EXIT_CODE: u8 = 1;
    /// Whether upstream's metrics show the calls of [`Self::inspect`] under `unknown-driver`.
    const NAMES_METRICS_LATE: bool = false;

    fn options(&self) -> &Options;

    /// Before sanitising.
    fn lease_name(driver: &str) -> String;

    /// The source named in events. None if the stock role allows no events.
    fn event_source(driver: &str, host: &str) -> Option<String>;

    async fn inspect(&self, driver: &Connection) -> Result<Self::Profile, Fatal>;

    /// Starts the watches and queues of one term.
    async fn start(&self, term: &Term, profile: &Self::Profile) -> Result<(), Fatal>;

    fn startup_failure(error: anyhow::Error) -> Fatal {
        Fatal::with_code(Self::STARTUP_EXIT_CODE, error)
    }
}

pub async fn run<C: Controller>(controller: C, shutdown: Shutdown) -> Result<(), Fatal> {
    let options = controller.options();
    let http_address = options.http_address()?;
    if options.election.enabled {
        options.election.timing.check().map_err(|error| Fatal::with_code(2, error))?;
    }
    let dialer = local_dialer(options)?;
    let rate = options.rate().map_err(C::startup_failure)?;
    let api = Api::connect(options.credentials.clone(), C::PROGRAM, rate).await.map_err(C::startup_failure)?;

    let Some(met) = shutdown.run_until_cancelled(link::first_session(&controller, &dialer)).await else {
        return Ok(());
    };
    let (driver_name, session) = met?;
    let (current, sessions) = watch::channel(Some(session));

    let host = gethostname::gethostname().display().to_string();
    let source = C::event_source(&driver_name, &host);
    let events = Recorder::start(&api, source.as_deref().unwrap_or(C::PROGRAM));
    let elector = options.election.enabled.then(|| {
        let (api, events) = (api.with_own_budget(None), source.as_ref().map(|_| &events));
        Elector::new(&api, events, &options.election, &C::lease_name(&driver_name), &host)
    });
    if let Some(address) = http_address {
        routes(options, elector.as_ref().map(Elector::authority), &current)
            .serve(address)
            .map_err(C::startup_failure)?;
    }

    let leadership = Leadership { controller: &controller, api, events, driver_name: &driver_name, sessions, shutdown };
    tokio::select! {
        outcome = Box::pin(leadership.run(elector)) => outcome?,
        other_driver = link::maintain(&controller, &dialer, &driver_name, &current) => return Err(other_driver),
    }
    let _ = tokio::time::timeout(Duration::from_secs(2), leadership.events.flushed()).await;
    Ok(())
}

fn local_dialer(options: &Options) -> anyhow::Result<Dialer> {
    let dialer = Dialer::new(&options.driver)?;
    let address = &dialer.address;
    ensure!(
        !matches!(address, Address::Tcp(_)),
        "--csi-address={address} is TCP; secrets go only to a local socket or pipe"
    );
    Ok(dialer)
}

fn routes<P: Send + Sync + 'static>(
    options: &Options,
    authority: Option<Authority>,
    sessions: &watch::Sender<Option<Session<P>>>,
) -> Routes {
    const STUCK_AFTER: Duration = Duration::from_secs(20);
    let sessions = sessions.subscribe();
    let routes = Routes::default().metrics(&options.metrics_path).check("/healthz", || ready(Ok(()))).check(
        "/readyz",
        move || {
            let away = (StatusCode::SERVICE_UNAVAILABLE, "the CSI driver is not connected".to_owned());
            ready(if sessions.borrow().is_some() { Ok(()) } else { Err(away) })
        },
    );
    let Some(authority) = authority else { return routes };
    routes.check("/healthz/leader-election", move || {
        let stuck = authority.until().is_some_and(|until| Instant::now() > until + STUCK_AFTER);
        let reason = "internal server error: the leader has not renewed its Lease".to_owned();
        ready(if stuck { Err((StatusCode::INTERNAL_SERVER_ERROR, reason)) } else { Ok(()) })
    })
}
