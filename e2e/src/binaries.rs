//! The programs under test, and the harness's own.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::process;

/// Names a folder of sidecars to test instead of this checkout's.
const FOLDER_VARIABLE: &str = "OUTRIGGER_BINARIES";

const UPSTREAM_VARIABLE: &str = "OUTRIGGER_UPSTREAM";

/// Packed relocations are a twentieth of each binary, and a static one brings the loader that reads them.
const STATIC: &str = "-C target-feature=+crt-static -C link-arg=-Wl,-z,pack-relative-relocs";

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
        build(
            cargo()
                .args(["--workspace", "--bins"])
                .args(also)
                .args(binaries.own.ends_with("release").then_some("--release")),
        )?;
        Ok(binaries)
    }

    /// Builds the sidecars as they are shipped: optimised and static.
    pub fn build_to_ship() -> Result<Self> {
        let binaries = Self::locate()?;
        if env::var_os(FOLDER_VARIABLE).is_some() {
            return Ok(binaries);
        }
        // Naming the target keeps the flag away from build scripts and macros, which cannot be static.
        let target = process::output(Command::new("rustc").args(["--print", "host-tuple"]))?;
        let controllers =
            "--workspace --exclude=outrigger-e2e --bin=csi-provisioner --bin=csi-attacher --bin=csi-resizer";
        // Built apart, these two get none of the features that the Kubernetes client turns on in shared crates.
        for selection in [controllers, "--package=csi-node-driver-registrar --package=livenessprobe"] {
            build(
                cargo()
                    .args(["--release", "--target", target.trim()])
                    .args(selection.split(' '))
                    .env("RUSTFLAGS", STATIC),
            )?;
        }
        Ok(Self { sidecars: binaries.own.with_file_name(target.trim()).join("release"), ..binaries })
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

fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(env!("CARGO_MANIFEST_DIR")).arg("build");
    // Build scripts that read these would run again.
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_str().is_some_and(describes_package)) {
        cargo.env_remove(name);
    }
    cargo
}

fn build(cargo: &mut Command) -> Result<()> {
    ensure!(cargo.status()?.success(), "the build failed");
    Ok(())
}

fn describes_package(variable: &str) -> bool {
    ["CARGO_PKG_", "CARGO_MANIFEST_", "CARGO_BIN_", "CARGO_CRATE_", "OUT_DIR"]
        .iter()
        .any(|prefix| variable.starts_with(prefix))
}
