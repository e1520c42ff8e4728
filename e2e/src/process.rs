//! Child processes and a scratch folder that do not outlive this process, however it ends.

use std::{
    fs::{self, File},
    net::TcpListener,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering},
    },
};

use anyhow::{Context, Result, anyhow, ensure};
use parking_lot::Mutex;
pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};

use crate::wait;

/// A shell that waits for its input to close, which the kernel does even after a panic, Ctrl-C or kill -9.
struct Janitor {
    scratch: PathBuf,
    group: i32,
    _shell: Child,
}

static JANITOR: LazyLock<Result<Janitor>> = LazyLock::new(|| {
    // etcd is much faster on storage that is memory.
    let has_room =
        rustix::fs::statvfs("/dev/shm").is_ok_and(|free| free.f_bavail.saturating_mul(free.f_frsize) > 2 << 30);
    let parent = if has_room { "/dev/shm".into() } else { std::env::temp_dir() };
    let scratch = tempfile::Builder::new().prefix("outrigger-").tempdir_in(parent)?.keep();
    // The anchor keeps the group's ID from being given to strangers.
    let anchor =
        Command::new("sleep").arg("1000000").process_group(0).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    let shell = Command::new("sh")
        .args(["-c", r#"read -r _; kill -s KILL -- "-$0"; sleep 0.3; rm -rf "$1""#, &anchor.id().to_string()])
        .arg(&scratch)
        .process_group(0)
        .stdin(Stdio::piped())
        .spawn()?;
    Ok(Janitor { scratch, group: anchor.id().try_into()?, _shell: shell })
});

fn janitor() -> Result<&'static Janitor> {
    JANITOR.as_ref().map_err(|error| anyhow!("cannot set up the clean-up: {error}"))
}

/// A new, empty folder.
pub fn scratch() -> Result<PathBuf> {
    Ok(tempfile::Builder::new().prefix("").tempdir_in(&janitor()?.scratch)?.keep())
}

/// Ports come from below the ephemeral range, where outgoing connections cannot take them first.
pub fn free_port() -> Result<u16> {
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| fastrand::u32(..20_000).into());
    let candidates =
        (0..1000).filter_map(|_| u16::try_from(10_000 + NEXT.fetch_add(1, Ordering::Relaxed) % 20_000).ok());
    candidates.into_iter().find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).context("no free port")
}

/// Runs a command to its end, and gives its output.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {}", command.get_program().display()))?;
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

pub fn spawn_tended(command: &mut Command) -> Result<Child> {
    let child = command.process_group(janitor()?.group).stdin(Stdio::null()).spawn();
    child.with_context(|| format!("cannot start {}", command.get_program().display()))
}

/// Killed when dropped.
pub struct Process {
    child: Mutex<Child>,
    pub log_file: PathBuf,
}

impl Process {
    pub fn spawn(command: &mut Command, log_file: &Path) -> Result<Self> {
        let log = File::options().create(true).append(true).open(log_file)?;
        Ok(Self {
            child: spawn_tended(command.stdout(log.try_clone()?).stderr(log))?.into(),
            log_file: log_file.into(),
        })
    }

    pub fn id(&self) -> u32 {
        self.child.lock().id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log_file).unwrap_or_default()).into()
    }

    pub async fn until_logged(&self, text: &str) -> Result<()> {
        wait::until(&format!("{text:?} in the log"), || self.log().contains(text)).await
    }

    pub fn status(&self) -> Option<ExitStatus> {
        self.child.lock().try_wait().ok().flatten()
    }

    pub fn ensure_running(&self) -> Result<()> {
        self.status().map_or(Ok(()), |status| Err(anyhow!("a process ended with {status}:\n{}", tail(&self.log_file))))
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        self.ensure_running()?;
        Ok(kill_process(Pid::from_child(&self.child.lock()), signal)?)
    }

    /// None if a signal ended it.
    pub async fn exit_code(&self) -> Result<Option<i32>> {
        Ok(wait::find("the exit", async || Ok(self.status())).await?.code())
    }

    pub async fn terminate(&self) -> Result<Option<i32>> {
        self.signal(Signal::TERM)?;
        self.exit_code().await
    }

    pub fn kill(&self) {
        let mut child = self.child.lock();
        let _ = child.kill();
        let _ = child.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// The end of a log, for a failure's report.
pub fn tail(log_file: &Path) -> String {
    let log = String::from_utf8_lossy(&fs::read(log_file).unwrap_or_default()).into_owned();
    let lines: Vec<String> = log.lines().map(|line| line.chars().take(400).collect()).collect();
    format!(
        "--- {}\n{}",
        log_file.file_name().unwrap_or_default().display(),
        lines[lines.len().saturating_sub(25)..].join("\n")
    )
}

/// User and system time so far, in steps of 10 ms.
pub fn cpu_seconds(process_id: u32) -> Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{process_id}/stat"))?;
    let ticks = stat.rsplit(')').next().unwrap_or_default().split_whitespace().skip(11).take(2);
    Ok(ticks.map(str::parse::<f64>).sum::<Result<f64, _>>()? / 100.)
}
