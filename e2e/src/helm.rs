//! Helm and kubectl, as an administrator runs them.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use serde_json::Value;

use crate::{binaries::checkout, cluster::tools, process, world::World};

pub const RELEASE: &str = "disks";

pub fn chart(name: &str) -> PathBuf {
    checkout().join("deploy/charts").join(name)
}

/// One of the application chart's example values.
pub fn example(name: &str) -> Result<Value> {
    let text = fs::read_to_string(chart("outrigger-driver").join(format!("ci/{name}-values.yaml")))?;
    Ok(serde_saphyr::from_str(&text)?)
}

pub fn documents(yaml: &str) -> Result<Vec<Value>> {
    Ok(serde_saphyr::from_multiple(yaml)?)
}

impl World {
    /// `helm` or `kubectl`, in this world's cluster and namespace, and away from the user's own settings.
    pub fn tool(&self, name: &str) -> Result<Command> {
        let mut command = Command::new(tools::find(name)?);
        command.current_dir(&self.folder).env("HOME", &self.folder).env("KUBECONFIG", &self.plane.admin_kubeconfig);
        command.args(["--namespace", &self.name]);
        Ok(command)
    }

    /// `verb` is `template`, `install` or `upgrade`.
    pub fn helm(&self, verb: &str, chart: &Path, values: &Value) -> Result<Command> {
        let file = self.folder.join("values.json");
        fs::write(&file, values.to_string())?;
        let mut command = self.tool("helm")?;
        command.args([verb, RELEASE]).arg(chart).arg("--values").arg(file);
        Ok(command)
    }

    /// The application chart's objects.
    pub fn render(&self, values: &Value) -> Result<Vec<Value>> {
        documents(&process::output(&mut self.helm("template", &chart("outrigger-driver"), values)?)?)
    }
}
