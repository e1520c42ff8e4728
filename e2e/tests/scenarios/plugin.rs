//! Runs `kubectl outrigger` for its scenarios.

use std::{
    env,
    path::Path,
    process::{Command, Stdio},
};

use outrigger_e2e::{cluster::tools, process};

use crate::prelude::*;

pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("not JSON: {}{}", self.stdout, self.stderr))
    }
}

/// The plugin as the cluster's administrator, in the scenario's namespace unless `line` has `-A`.
pub fn command(w: &World, line: &str) -> Command {
    let mut command = Command::new(w.binaries.own("kubectl-outrigger"));
    command.env("KUBECONFIG", &w.plane.admin_kubeconfig).current_dir(&w.folder).stdin(Stdio::null());
    command.args(line.split_whitespace()).args(["-n", &w.name]);
    command
}

pub async fn output(mut command: Command) -> Result<Output> {
    let output = tokio::task::spawn_blocking(move || command.output()).await??;
    let (stdout, stderr) = (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?);
    Ok(Output { code: output.status.code().unwrap(), stdout, stderr })
}

pub async fn run(w: &World, line: &str) -> Result<Output> {
    output(command(w, line)).await
}

/// Waits until `why` finds the object stuck for `cause`, and gives its report.
pub async fn until_stuck(w: &World, object: &str, cause: &str) -> Result<Value> {
    let mut last = Value::Null;
    let found = wait::find(cause, async || {
        let output = run(w, &format!("why {object} --after=0 -o json")).await?;
        last = output.json();
        Ok((output.code == 1 && last["blocker"]["cause"] == cause).then(|| last.clone()))
    });
    found.await.map_err(|error| error.context(last))
}

/// Runs a command that the plugin has printed, as a person would who pastes it into a shell.
pub fn paste(w: &World, line: &Value) -> Result<String> {
    let programs = [tools::find("kubectl")?, w.binaries.own("kubectl-outrigger")];
    let path = env::join_paths(programs.iter().filter_map(|program| program.parent()).chain([Path::new("/bin")]))?;
    let mut shell = Command::new("/bin/sh");
    shell.env("PATH", path).env("HOME", &w.folder).env("KUBECONFIG", &w.plane.admin_kubeconfig);
    process::output(shell.args(["-c", text(line)]))
}
