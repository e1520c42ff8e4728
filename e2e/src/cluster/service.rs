//! A program of the control plane, which can be stopped and started again.

use std::{path::Path, process::Command};

use anyhow::Result;
use parking_lot::Mutex;

use crate::process::{Process, Signal};

pub(super) struct Service {
    command: Mutex<Command>,
    process: Mutex<Process>,
}

impl Service {
    /// Runs `command` in `folder`, where its log is named after its program.
    pub fn start(mut command: Command, folder: &Path) -> Result<Self> {
        let log_file = folder.join(Path::new(command.get_program()).file_name().unwrap_or_default());
        let process = Process::spawn(command.current_dir(folder), &log_file.with_extension("log"))?;
        Ok(Self { command: command.into(), process: process.into() })
    }

    /// Runs the same program again beside this one, with more flags.
    pub fn start_twin(&self, flags: &[String]) -> Result<Process> {
        let command = self.command.lock();
        let mut twin = Command::new(command.get_program());
        twin.args(command.get_args()).args(flags).current_dir(command.get_current_dir().unwrap_or(".".as_ref()));
        Process::spawn(&mut twin, &self.process.lock().log_file.with_extension("twin.log"))
    }

    pub fn id(&self) -> u32 {
        self.process.lock().id()
    }

    pub fn ensure_running(&self) -> Result<()> {
        self.process.lock().ensure_running()
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        self.process.lock().signal(signal)
    }

    pub fn stop(&self) {
        self.process.lock().kill();
    }

    pub fn restart(&self) -> Result<()> {
        let mut process = self.process.lock();
        process.kill();
        *process = Process::spawn(&mut self.command.lock(), &process.log_file)?;
        Ok(())
    }
}
