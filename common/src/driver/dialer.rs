//! Connects to the driver, and waits for it when it is away.

use std::{env, fmt::Display, io, time::Duration};

use anyhow::{Context, ensure};
use tokio::time::{Instant, sleep, timeout};

use super::{Address, CallError, Code, Connection, Meter, Platform, Timeout, transport};
use crate::{
    process::flags::{Flags, Limit},
    retry::{Backoff, LastError},
};

/// It is a variable and not a flag, so that upstream's image still starts in the same container.
const NAME_VARIABLE: &str = "OUTRIGGER_DRIVER_NAME";
const DIAL_INTERVAL: Duration = Duration::from_millis(100);
const DIAL_TIMEOUT: Duration = Duration::from_secs(5);
const REMINDER_INTERVAL: Duration = Duration::from_secs(10);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// For a driver that accepts connections but fails the calls that follow.
const BACKOFF: Backoff = Backoff { start: Duration::from_millis(250), max: Duration::from_secs(5) };

/// The flags that say how to reach the driver.
pub struct Options {
    /// `--csi-address`, as it was given.
    pub address: String,
    /// The deadline of one call.
    pub timeout: Duration,
    /// How many bytes of a reply are logged.
    pub reply_log_limit: Limit,
    timeout_flag: &'static str,
}

impl Options {
    /// Reads `--csi-address`, and the deadline from the flag `timeout_flag`, whose default is `timeout`.
    pub fn read(flags: &mut Flags, timeout_flag: &'static str, timeout: Duration) -> Self {
        flags.group("Driver");
        let help = "The driver's socket: a path, unix://PATH or, on Windows, a named pipe.";
        Self {
            address: flags.get("csi-address", "/run/csi/socket".to_owned(), help),
            timeout: flags.get(timeout_flag, timeout, "Deadline of one call to the driver."),
            reply_log_limit: Limit::default(),
            timeout_flag,
        }
    }
}

/// After a reconnection, a driver of another name answers on the socket.
#[derive(Debug, thiserror::Error)]
#[error("the socket now belongs to the driver {found:?}, not {expected:?}")]
pub struct OtherDriver {
    expected: String,
    found: String,
}

/// Makes connections to one gRPC server.
#[derive(Clone)]
pub struct Dialer {
    /// Where the server listens.
    pub address: Address,
    /// The deadline of each call on a new connection.
    pub timeout: Duration,
    /// Records the calls of all connections.
    pub meter: Meter,
    timeout_flag: Option<&'static str>,
    reply_log_limit: Limit,
    #[cfg(feature = "testing")]
    in_memory: Option<super::in_memory::Driver>,
}

impl Dialer {
    /// Checks the options. It does not connect yet.
    pub fn new(options: &Options) -> anyhow::Result<Self> {
        ensure!(!options.timeout.is_zero(), "the timeout of CSI calls must be positive");
        Ok(Self {
            address: Address::parse(&options.address, Platform::CURRENT)?,
            timeout: options.timeout,
            meter: Meter::default(),
            timeout_flag: Some(options.timeout_flag),
            reply_log_limit: options.reply_log_limit,
            #[cfg(feature = "testing")]
            in_memory: super::in_memory::DRIVER.try_get().ok(),
        })
    }

    /// Makes a dialer for a gRPC server that is not the driver, and whose calls stay out of the metrics.
    pub fn unmetered(address: Address, timeout: Duration) -> Self {
        Self {
            address,
            timeout,
            meter: Meter::off(),
            timeout_flag: None,
            reply_log_limit: Limit::default(),
            #[cfg(feature = "testing")]
            in_memory: None,
        }
    }

    /// The deadline of each call, with the flag that set it.
    pub fn call_timeout(&self) -> Timeout {
        Timeout { duration: self.timeout, flag: self.timeout_flag }
    }

    /// Asks for the driver's name, and fails if the pod was deployed for another.
    pub async fn expected_name(&self, connection: &Connection) -> anyhow::Result<String> {
        let name = connection.driver_name().await?;
        let expected = env::var(NAME_VARIABLE).unwrap_or_default();
        ensure!(
            expected.is_empty() || expected == name,
            "the CSI driver at {} is called {name:?}, but {NAME_VARIABLE} (the charts' outrigger.driverName) is {expected:?}",
            self.address
        );
        Ok(name)
    }

    /// Makes one attempt to connect.
    pub async fn connect(&self) -> io::Result<Connection> {
        #[cfg(feature = "testing")]
        if let Some(driver) = &self.in_memory {
            return Ok(Connection::in_memory(driver.clone(), self.call_timeout(), &self.meter));
        }
        let stream = timeout(DIAL_TIMEOUT, transport::connect(&self.address)).await??;
        Connection::open(stream, self.call_timeout(), &self.meter, self.reply_log_limit).await
    }

    /// Tries to connect until `deadline`, and then gives the last attempt's error.
    pub async fn connect_before(&self, deadline: Instant) -> io::Result<Connection> {
        loop {
            match self.connect().await {
                Err(_) if Instant::now() < deadline => sleep(DIAL_INTERVAL).await,
                outcome => return outcome,
            }
        }
    }

    /// Waits, without a limit, until the socket accepts a connection. The log says what is awaited.
    pub async fn wait(&self) -> Connection {
        const WAITING: &str = "Still connecting to the CSI driver's socket";
        let mut next_reminder = Instant::now();
        let mut reminders = 0_u32;
        loop {
            match self.connect_before(next_reminder).await {
                Ok(connection) => return connection,
                // A pod's containers start in any order, so only a wait that lasts is warned of, and only once.
                Err(error) if reminders == 1 => tracing::warn!(address = %self.address, err = %error, "{WAITING}"),
                Err(error) => tracing::info!(address = %self.address, err = %error, "{WAITING}"),
            }
            reminders = reminders.saturating_add(1);
            next_reminder = Instant::now() + REMINDER_INTERVAL;
        }
    }

    /// Waits, without a limit, until the socket accepts a connection and the driver's `Probe` says that it is ready.
    ///
    /// A driver that is slow, unavailable or restarting is waited for. Only a final error from `Probe` is returned.
    pub async fn wait_until_ready(&self) -> anyhow::Result<Connection> {
        let mut last_reason = LastError::default();
        loop {
            let connection = self.wait().await;
            let reason = match connection.is_ready().await {
                Ok(true) => return Ok(connection),
                Ok(false) => "its Probe says so".into(),
                Err(CallError { code: Code::DEADLINE_EXCEEDED, .. }) => "its Probe timed out".into(),
                Err(error) if error.may_be_running() => error.to_string(),
                Err(error) => return Err(error).context("the CSI driver failed its Probe"),
            };
            if last_reason.is_new(&reason) {
                tracing::info!(reason, "The CSI driver is not ready");
            }
            sleep(PROBE_INTERVAL).await;
        }
    }

    /// Waits, without a limit, until the driver gives its name, whether or not it is ready.
    ///
    /// A driver that is slow, unavailable or restarting is waited for. Only a final error or a wrong name is returned.
    pub async fn wait_for_name(&self) -> anyhow::Result<(Connection, String)> {
        let mut last_error = LastError::default();
        loop {
            let connection = self.wait().await;
            match self.expected_name(&connection).await {
                Ok(name) => return Ok((connection, name)),
                Err(error) if error.downcast_ref().is_some_and(CallError::may_be_running) => {
                    let error = format!("{error:#}");
                    if last_error.is_new(&error) {
                        tracing::warn!(address = %self.address, err = error, "Still waiting for the CSI driver's name");
                    }
                }
                Err(error) => return Err(error),
            }
            sleep(PROBE_INTERVAL).await;
        }
    }

    /// Waits until the driver called `name` is ready again and `inspect` has succeeded on the new connection.
    ///
    /// Every failure is logged once and tried again, unless another driver has taken the socket.
    pub async fn reconnect<T, E: Display>(
        &self,
        name: &str,
        inspect: impl AsyncFn(&Connection) -> Result<T, E>,
    ) -> Result<(Connection, T), OtherDriver> {
        let mut last_error = LastError::default();
        let mut failures = 0_u32;
        loop {
            let error = match self.ready_driver().await {
                Ok((_, found)) if found != name => return Err(OtherDriver { expected: name.into(), found }),
                Ok((connection, _)) => match inspect(&connection).await {
                    Ok(inspected) => return Ok((connection, inspected)),
                    Err(error) => format!("{error:#}"),
                },
                Err(error) => format!("{error:#}"),
            };
            if last_error.is_new(&error) {
                tracing::warn!(err = error, "The CSI driver is not usable yet");
            }
            failures = failures.saturating_add(1);
            sleep(BACKOFF.after(failures)).await;
        }
    }

    async fn ready_driver(&self) -> anyhow::Result<(Connection, String)> {
        let connection = self.wait_until_ready().await?;
        let name = connection.driver_name().await?;
        Ok((connection, name))
    }
}
