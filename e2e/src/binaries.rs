//! The programs under test, and the harness's own.

use std::{
    env,
    ffi::OsStr,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

use crate::process;

/// Names a folder of sidecars to test instead of this checkout's.
const FOLDER_VARIABLE: &str = "OUTRIGGER_BINARIES";

const UPSTREAM_VARIABLE: &str = "OUTRIGGER_UPSTREAM";

/// Runs the life cycle against a driver that is not ours: kubernetes-csi's `hostpathplugin`, then the programs that
/// it calls (`mount`, `umount`, `tar` and `gzip`), separated as in `PATH`.
const DRIVER_VARIABLE: &str = "OUTRIGGER_HOSTPATH_DRIVER";

pub const SIDECARS: [&str; 7] = [
    "csi-provisioner",
    "csi-attacher",
    "csi-resizer",
    "csi-node-driver-registrar",
    "livenessprobe",
    "csi-snapshotter",
    "snapshot-controller",
];

#[derive(Clone)]
pub struct Binaries {
    sidecars: PathBuf,
    own: PathBuf,
}

impl Binaries {
    /// Finds what [`Self::build`] has built, beside the running program.
    pub fn locate() -> Result<Self> {
        let program = env::current_exe()?;
        let own = program.ancestors().skip(1).find(|folder| !folder.ends_with("deps")).context("no folder")?.to_owned();
        let sidecars = env::var_os(FOLDER_VARIABLE).map_or(Ok(own.clone()), std::path::absolute)?;
        Ok(Self { sidecars, own })
    }

    /// Cargo builds only the package that it runs. `also` should name the running target, so that nothing is built twice.
    pub fn build(also: &[&str]) -> Result<Self> {
        let binaries = Self::locate()?;
        let mut cargo = in_checkout(env::var_os("CARGO").unwrap_or("cargo".into()));
        cargo.args(["build", "--workspace", "--bins"]).args(also);
        ensure!(
            cargo.args(binaries.own.ends_with("release").then_some("--release")).status()?.success(),
            "the build failed"
        );
        Ok(binaries)
    }

    /// Builds this checkout's sidecars, unless a folder of others is named.
    pub fn build_unless_given() -> Result<Self> {
        if env::var_os(FOLDER_VARIABLE).is_some() { Self::locate() } else { Self::build(&[]) }
    }

    /// Builds the sidecars as they are shipped: optimised and static.
    pub fn build_to_ship() -> Result<Self> {
        let binaries = Self::locate()?;
        if env::var_os(FOLDER_VARIABLE).is_some() {
            return Ok(binaries);
        }
        let folder = process::output(in_checkout(checkout().join("deploy/images/compile")).stderr(Stdio::inherit()))?;
        Ok(Self { sidecars: folder.trim().into(), ..binaries })
    }

    pub fn sidecar(&self, name: &str) -> PathBuf {
        self.sidecars.join(name)
    }

    pub fn own(&self, name: &str) -> PathBuf {
        self.own.join(name)
    }

    /// Upstream's binaries, to run beside those under test.
    pub fn upstreams(&self) -> Option<Self> {
        Some(Self { sidecars: std::path::absolute(env::var_os(UPSTREAM_VARIABLE)?).ok()?, own: self.own.clone() })
    }

    pub fn are_upstreams(&self) -> Result<bool> {
        let program: &Path = &self.sidecar("csi-provisioner");
        let help = Command::new(program)
            .arg("--help")
            .output()
            .with_context(|| format!("cannot run {}", program.display()))?;
        Ok(!String::from_utf8_lossy(&help.stderr).contains("--journal"))
    }
}

pub(crate) fn hostpath_programs() -> Vec<PathBuf> {
    env::var_os(DRIVER_VARIABLE).iter().flat_map(env::split_paths).collect()
}

pub fn checkout() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

/// For a program that runs cargo.
fn in_checkout(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir(checkout());
    // Build scripts that read these would run again.
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_str().is_some_and(describes_package)) {
        command.env_remove(name);
    }
    command
}

fn describes_package(variable: &str) -> bool {
    ["CARGO_PKG_", "CARGO_MANIFEST_", "CARGO_BIN_", "CARGO_CRATE_", "OUT_DIR"]
        .iter()
        .any(|prefix| variable.starts_with(prefix))
}
