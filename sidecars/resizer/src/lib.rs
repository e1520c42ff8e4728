//! Expands volumes and changes their attributes, as claims ask.

mod context;
mod expand;
mod modify;
mod node;
mod options;
mod profile;
mod reconcile;
mod records;
mod resizer;
mod rules;
mod status;
mod step;
#[cfg(test)]
mod testing;
mod unsupported;

use outrigger_common::{
    cluster::{self, api::Rule},
    controller::{self, Driver, Sidecar, Spec, Term},
    driver::{self, Connection},
    environment::Environment,
    process::{Fatal, Program, Shutdown, flags::StrayWord},
    text::sanitize,
};

pub use self::options::Options;
use crate::profile::Profile;

pub const PROGRAM: Program = Program {
    name: "csi-resizer",
    about: "Expands and modifies a CSI driver's volumes, as PersistentVolumeClaims ask.",
    stray_word: StrayWord::EndsFlags,
    log_target: module_path!(),
    metrics: &[driver::METRICS, cluster::METRICS],
};

impl Spec for Options {
    const PROGRAM: &str = PROGRAM.name;

    fn common(&self) -> &controller::Options {
        &self.common
    }

    fn lease_name(driver: &str) -> String {
        format!("external-resizer-{}", sanitize(driver))
    }

    fn own_rules(&self) -> Vec<Rule> {
        rules::rules(self)
    }
}

struct ResizerSidecar {
    options: Options,
    /// `NODE_NAME`, with `--node-deployment`.
    node_name: Option<String>,
}

impl Sidecar for ResizerSidecar {
    type Profile = Profile;
    type Options = Options;

    const NAMES_METRICS_LATE: bool = true;

    fn options(&self) -> &Options {
        &self.options
    }

    fn driver_options(&self) -> &driver::Options {
        &self.options.driver
    }

    /// Each node has a Lease of its own, because a shared one would leave all nodes but one unserved.
    fn lease_name(&self, driver: &str) -> String {
        match &self.node_name {
            Some(node) => format!("{}-{node}", Options::lease_name(driver)),
            None => Options::lease_name(driver),
        }
    }

    fn event_source(&self, driver: &str, _: &str) -> Option<String> {
        Some(format!("external-resizer {driver}"))
    }

    async fn inspect(&self, driver: &Connection) -> Result<Profile, Fatal> {
        Profile::ask(driver, self.node_name.as_deref()).await
    }

    async fn start(&self, term: &Term, driver: &Driver, profile: &Profile) -> Result<(), Fatal> {
        resizer::start(term, driver, &self.options, profile).await;
        Ok(())
    }
}

/// Runs the sidecar until a shutdown.
pub async fn run(options: Options, shutdown: Shutdown) -> Result<(), Fatal> {
    options.check(Environment::PROCESS)?;
    let node_name = Environment::PROCESS.node_name(options.node_deployment)?;
    controller::run_sidecar(ResizerSidecar { options, node_name }, shutdown).await
}
