//! A sidecar as a process: how it is started, and what can be seen of it from outside.

use std::{
    io::{Read, Write},
    net::TcpStream,
    ops::Deref,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    binaries::Binaries,
    process::{self, Process},
    wait,
};

pub struct Launch {
    pub(crate) program: PathBuf,
    pub(crate) folder: PathBuf,
    pub(crate) arguments: Vec<String>,
    pub(crate) environment: Vec<(String, String)>,
    pub(crate) host: Option<String>,
}

impl Launch {
    /// Adds flags, separated by spaces. A later flag overrides an earlier one.
    #[must_use]
    pub fn flags(mut self, flags: &str) -> Self {
        self.arguments.extend(flags.split_whitespace().map(String::from));
        self
    }

    #[must_use]
    pub fn path(mut self, flag: &str, path: &Path) -> Self {
        self.arguments.push(format!("{flag}={}", path.display()));
        self
    }

    #[must_use]
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.environment.push((name.into(), value.into()));
        self
    }

    /// Replicas are told apart by their host names. See [`can_name_hosts`].
    #[must_use]
    pub fn on_host(self, host: &str) -> Self {
        Self { host: Some(host.into()), ..self }
    }

    /// Runs the program of the same name from `binaries`, such as upstream's.
    #[must_use]
    pub fn instead(self, binaries: &Binaries) -> Self {
        Self { program: binaries.sidecar(&self.program.file_name().unwrap_or_default().to_string_lossy()), ..self }
    }

    /// Runs a Windows build under Wine instead, with its state in `prefix`.
    #[must_use]
    pub fn under_wine(self, builds: &Path, prefix: &Path) -> Self {
        let program = builds.join(self.program.file_name().unwrap_or_default()).with_extension("exe");
        Self { program, ..self }.env("WINEPREFIX", &prefix.to_string_lossy()).env("WINEDEBUG", "-all")
    }

    /// Starts the sidecar without waiting for it, for a scenario in which it may exit.
    pub fn spawn(&self) -> Result<Sidecar> {
        let (port, name) = (process::free_port()?, self.program.file_name().unwrap_or_default().display());
        let mut command = self.host.as_deref().map_or_else(|| Command::new("env"), with_host_name);
        command.args(self.program.extension().map(|_| "wine"));
        command.arg(&self.program).arg(format!("--http-endpoint=127.0.0.1:{port}")).args(&self.arguments);
        command.env_remove("KUBECONFIG").envs(self.environment.iter().cloned());
        Ok(Sidecar { process: Process::spawn(&mut command, &self.folder.join(format!("{name}-{port}.log")))?, port })
    }

    /// Starts the sidecar and waits until the driver has answered it. Upstream's opens its HTTP port only then.
    pub async fn start(&self) -> Result<Sidecar> {
        let sidecar = self.spawn()?;
        let is_connected = || sidecar.get("/metrics").is_ok_and(|(_, text)| !text.contains("driver_connected 0"));
        wait::find("the driver to answer", async || sidecar.ensure_running().map(|()| is_connected().then_some(())))
            .await?;
        Ok(sidecar)
    }
}

fn with_host_name(host: &str) -> Command {
    let mut command = Command::new("unshare");
    command.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
    command.args(["--uts", "sh", "-c", r#"hostname "$0" && exec "$@""#, host]);
    command
}

/// Says why replicas cannot have host names of their own on this machine, if they cannot.
pub fn can_name_hosts() -> Result<()> {
    process::output(with_host_name("test").arg("true")).context("replicas need UTS namespaces").map(drop)
}

pub struct Sidecar {
    process: Process,
    pub port: u16,
}

impl Deref for Sidecar {
    type Target = Process;
    fn deref(&self) -> &Process {
        &self.process
    }
}

impl Sidecar {
    /// Gives the status and the body.
    pub fn get(&self, path: &str) -> Result<(u16, String)> {
        http_get(self.port, path)
    }

    pub async fn until_status(&self, path: &str, status: u16) -> Result<()> {
        wait::until(&format!("{path} to answer {status}"), || self.get(path).is_ok_and(|(got, _)| got == status)).await
    }

    /// The sum of the series of `name` whose labels have every one of `parts`. None if there is no such series.
    pub fn metric(&self, name: &str, parts: &[&str]) -> Option<f64> {
        sum_of_series(&self.get("/metrics").ok()?.1, name, parts)
    }

    pub async fn until_metric(&self, name: &str, parts: &[&str], value: u32) -> Result<()> {
        let reached =
            wait::until(&format!("{name} {parts:?} to be {value}"), || self.metric(name, parts) == Some(value.into()))
                .await;
        reached.with_context(|| format!("it is {:?}", self.metric(name, parts)))
    }

    /// Waits until the workqueue named `queue` has no item that is ready or being reconciled. Items that wait for a
    /// retry do not count. This says nothing of a change that a watch has yet to deliver: for that, see
    /// [`World::until_claims_reconciled`](crate::world::World::until_claims_reconciled) and its like.
    pub async fn until_idle(&self, queue: &str) -> Result<()> {
        let label = format!("name=\"{queue}\"");
        let probe = async || {
            let (_, scraped) = self.get("/metrics")?;
            let [depth, started, finished] =
                ["workqueue_depth", "workqueue_queue_duration_seconds_count", "workqueue_work_duration_seconds_count"]
                    .map(|name| sum_of_series(&scraped, name, &[&label]));
            Ok((depth == Some(0.) && started == finished).then_some(()))
        };
        wait::find(&format!("the workqueue {queue} to be idle"), probe).await
    }

    /// A line of `/proc/PID/status`, such as `VmRSS`, in MiB.
    pub fn mebibytes(&self, field: &str) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id()))?;
        let line = status.lines().find(|line| line.starts_with(field)).context("no such field")?;
        Ok(line.split_whitespace().nth(1).unwrap_or_default().parse::<f64>()? / 1024.)
    }
}

fn sum_of_series(scraped: &str, name: &str, parts: &[&str]) -> Option<f64> {
    let series = scraped
        .lines()
        .filter(|line| line.split(['{', ' ']).next() == Some(name) && parts.iter().all(|part| line.contains(part)));
    series.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).reduce(|sum, value| sum + value)
}

pub fn http_get(port: u16, path: &str) -> Result<(u16, String)> {
    let (mut stream, mut reply) = (TcpStream::connect(("127.0.0.1", port))?, String::new());
    stream.set_read_timeout(Some(std::time::Duration::from_secs(40)))?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
    stream.read_to_string(&mut reply)?;
    let (head, body) = reply.split_once("\r\n\r\n").context("not an HTTP reply")?;
    Ok((head.split(' ').nth(1).unwrap_or_default().parse()?, body.into()))
}
