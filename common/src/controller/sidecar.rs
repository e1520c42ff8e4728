//! A controller with a driver. Its gate is open while the driver is connected.

use std::{fmt::Debug, sync::Arc, time::Duration};

use anyhow::ensure;
use metrics::gauge;
use tokio::sync::watch;

use super::{
    driver::Driver,
    gate::ReadinessGate,
    runtime::{Identity, Runtime},
    spec::Spec,
    term::Term,
};
use crate::{
    cluster::api::When,
    driver::{self, Address, CallError, Connection, Dialer, OtherDriver},
    environment::Environment,
    migration,
    process::{Fatal, Shutdown},
    retry::LastError,
};

const IDENTIFY_RETRY_PAUSE: Duration = Duration::from_secs(1);

/// What a sidecar adds to the engine.
#[expect(async_fn_in_trait, reason = "these futures never leave the main task")]
pub trait Sidecar {
    /// What the sidecar needs to know of the driver. When it changes, a new term begins.
    type Profile: Clone + Debug + PartialEq + Send + Sync + 'static;

    /// The sidecar's flags.
    type Options: Spec;

    /// Whether upstream's metrics show the calls of [`Self::inspect`] under `unknown-driver`.
    const NAMES_METRICS_LATE: bool = false;
    /// Whether upstream asks for the driver's name before any `Probe`. Its metrics then have no label `migrated`.
    const ASKS_NAME_FIRST: bool = false;

    /// The flags that the sidecar was given.
    fn options(&self) -> &Self::Options;

    /// The flags that say how to reach the driver.
    fn driver_options(&self) -> &driver::Options;

    /// The name of this process's Lease, before sanitising.
    fn lease_name(&self, driver: &str) -> String {
        Self::Options::lease_name(driver)
    }

    /// The source that Events name. None if the stock role allows no Events.
    fn event_source(&self, driver: &str, host: &str) -> Option<String>;

    /// Whether the rules for a driver that attaches volumes apply.
    fn attaches(_: &Self::Profile) -> bool {
        false
    }

    /// Asks a newly connected driver for its profile.
    async fn inspect(&self, driver: &Connection) -> Result<Self::Profile, Fatal>;

    /// Starts the informers and queues of one term.
    async fn start(&self, term: &Term, driver: &Driver, profile: &Self::Profile) -> Result<(), Fatal>;

    /// An error with upstream's exit code for a failed start.
    fn startup_failure(error: anyhow::Error) -> Fatal {
        Fatal::with_code(Self::Options::STARTUP_EXIT_CODE, error)
    }
}

/// A connection, and what the driver said of itself on it.
type Session<S> = (Connection, <S as Sidecar>::Profile);

/// Runs a sidecar until a shutdown.
pub async fn run_sidecar<S: Sidecar>(sidecar: S, shutdown: Shutdown) -> Result<(), Fatal> {
    let dialer = Dialer::new(sidecar.driver_options())?;
    let (set_gate, gate) = ReadinessGate::closed();
    let runtime = Runtime::start(sidecar.options(), gate).await?;
    gauge!("csi_sidecar_driver_connected").set(0);
    let Some(identified) = shutdown.run_until_cancelled(wait_for_driver(&sidecar, &dialer)).await else {
        return Ok(());
    };
    let (name, first) = identified?;
    let mut rules = sidecar.options().rules();
    rules.retain(|rule| rule.when != When::DriverAttaches || S::attaches(&first.1));

    let session = watch::Sender::new(None::<Session<S>>);
    let publish = |current: Option<Session<S>>| {
        gauge!("csi_sidecar_driver_connected").set(u8::from(current.is_some()));
        set_gate.send_replace(current.as_ref().map(|(_, profile)| profile.clone()));
        session.send_replace(current);
    };
    let start = async |term: &Term, profile: &S::Profile| {
        // A term's workers must not reach a driver that has come back with other capabilities.
        let (session, expected) = (session.subscribe(), profile.clone());
        let connection = move || match &*session.borrow() {
            Some((connection, profile)) if *profile == expected => Some(connection.clone()),
            _ => None,
        };
        let driver = Driver {
            name: name.as_str().into(),
            replaces: migration::for_driver(&name),
            connection: Arc::new(connection),
            timeout: dialer.call_timeout(),
            validity: term.validity.clone(),
        };
        sidecar.start(term, &driver, profile).await
    };
    let host = gethostname::gethostname().display().to_string();
    let identity =
        Identity { lease: sidecar.lease_name(&name), event_source: sidecar.event_source(&name, &host), host };
    tokio::select! {
        other_driver = stay_connected(&sidecar, &dialer, &name, first, publish) => Err(other_driver.into()),
        outcome = runtime.run(identity, rules, shutdown, start) => outcome,
    }
}

/// Fails for the flags with which a controller cannot reach its driver.
pub fn check_driver(options: &driver::Options, environment: Environment) -> anyhow::Result<()> {
    let address = environment.driver_address(options)?;
    ensure!(
        !matches!(address, Address::Tcp(_)),
        "--csi-address={address} is TCP; secrets go only to a local socket or pipe"
    );
    Ok(())
}

/// Learns the driver's name and profile. It waits for a driver that is unreachable or busy; only a final error is fatal.
async fn wait_for_driver<S: Sidecar>(sidecar: &S, dialer: &Dialer) -> Result<(String, Session<S>), Fatal> {
    let mut last_error = LastError::default();
    loop {
        match identify(sidecar, dialer).await {
            Err(fatal) if fatal.cause().is_some_and(CallError::may_be_running) => {
                if last_error.is_new(&fatal) {
                    tracing::warn!(err = %fatal, "The CSI driver is not usable yet");
                }
            }
            outcome => return outcome,
        }
        tokio::time::sleep(IDENTIFY_RETRY_PAUSE).await;
    }
}

async fn identify<S: Sidecar>(sidecar: &S, dialer: &Dialer) -> Result<(String, Session<S>), Fatal> {
    if S::ASKS_NAME_FIRST {
        let (_, name) = dialer.wait_for_name().await.map_err(S::startup_failure)?;
        dialer.meter.name(&name, false);
    }
    let connection = dialer.wait_until_ready().await?;
    let name = dialer.expected_name(&connection).await.map_err(S::startup_failure)?;
    let migrates = migration::for_driver(&name).is_some();
    if !S::NAMES_METRICS_LATE {
        dialer.meter.name(&name, migrates);
    }
    let profile = sidecar.inspect(&connection).await?;
    dialer.meter.name(&name, migrates);
    tracing::info!(driver = name, ?profile, "Connected to the CSI driver");
    Ok((name, (connection, profile)))
}

/// Publishes each session, and its loss. Returns only if another driver answers on the socket.
async fn stay_connected<S: Sidecar>(
    sidecar: &S,
    dialer: &Dialer,
    name: &str,
    mut session: Session<S>,
    publish: impl Fn(Option<Session<S>>),
) -> OtherDriver {
    loop {
        publish(Some(session.clone()));
        session.0.closed().await;
        publish(None);
        // The driver stops with the rest of its pod, too. The dialer warns if it stays away.
        tracing::info!("Lost the connection to the CSI driver; waiting for it to return");
        session = match dialer.reconnect(name, async |connection| sidecar.inspect(connection).await).await {
            Ok(session) => session,
            Err(other_driver) => return other_driver,
        };
        tracing::info!(profile = ?session.1, "Connected to the CSI driver again");
    }
}
