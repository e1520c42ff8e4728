//! Creates volumes for claims, and deletes them once they are released.

mod audit;
mod capacity;
mod context;
mod create;
mod delete;
mod digest;
mod intent;
mod journal;
mod metrics;
mod nodes;
mod options;
mod orphan;
mod protection;
mod provisioner;
mod records;
mod rules;
mod scope;
mod segment_index;
#[cfg(test)]
mod testing;

use std::sync::Arc;

use anyhow::Context;
use outrigger_common::{
    cluster::{self, api::Rule},
    controller::{self, Driver, Sidecar, Spec, Term},
    driver::{self, Capabilities, Connection, ControllerRpc},
    environment::Environment,
    process::{Fatal, Program, Shutdown, flags::StrayWord},
};
use outrigger_proto::csi::NodeGetInfoRequest;

/// The names that the provisioner writes and reads on objects, for the plugin.
pub mod names {
    pub use crate::{
        intent::{DELETION_SECRET, secrets::provisioner_secret_templates, source::CLONING_FINALIZER},
        journal::{ENTRY_PREFIX, ID_LABEL as JOURNAL_LABEL, VERSION as JOURNAL_VERSION, VERSION_KEY},
        orphan::LABEL as ORPHAN_LABEL,
        records::FINALIZER,
    };
}

pub use self::{
    journal::{Draft, JOURNAL_OFF, Shard},
    options::Options,
};
use crate::{
    intent::topology::Segment,
    nodes::LocalNode,
    options::Variables,
    provisioner::{Config, Profile},
};

pub const PROGRAM: Program = Program {
    name: "csi-provisioner",
    about: "Creates a CSI driver's volumes for PersistentVolumeClaims, and deletes them once they are released.",
    stray_word: StrayWord::IsSkipped,
    log_target: module_path!(),
    metrics: &[driver::METRICS, cluster::METRICS, metrics::METRICS],
};

impl Spec for Options {
    const PROGRAM: &str = PROGRAM.name;
    const STARTUP_EXIT_CODE: u8 = options::EXIT_CODE;

    fn common(&self) -> &controller::Options {
        &self.common
    }

    fn lease_name(driver: &str) -> String {
        driver.into()
    }

    fn own_rules(&self) -> Vec<Rule> {
        rules::rules(self)
    }
}

impl Sidecar for Config {
    type Profile = Profile;
    type Options = Options;

    fn options(&self) -> &Options {
        &self.options
    }

    fn driver_options(&self) -> &driver::Options {
        &self.options.driver
    }

    fn event_source(&self, driver: &str, host: &str) -> Option<String> {
        let hex = |digits| (0..digits).map(|_| fastrand::digit(16)).collect::<String>();
        Some(format!("{driver}_{host}_{}", [8, 4, 4, 4, 12].map(hex).join("-")))
    }

    fn attaches(profile: &Profile) -> bool {
        profile.capabilities.can(ControllerRpc::PublishUnpublishVolume)
    }

    async fn inspect(&self, driver: &Connection) -> Result<Profile, Fatal> {
        let capabilities = Capabilities::ask(driver).await.map_err(Self::startup_failure)?;
        let Some(name) = &self.variables.node else { return Ok(Profile { capabilities, local: None }) };
        let info =
            driver.call(NodeGetInfoRequest {}).await.context("NodeGetInfo failed").map_err(Self::startup_failure)?;
        let segment = info.accessible_topology.map(|topology| Segment::from(topology.segments));
        Ok(Profile { capabilities, local: Some(LocalNode { name: name.clone(), segment }) })
    }

    async fn start(&self, term: &Term, driver: &Driver, profile: &Profile) -> Result<(), Fatal> {
        provisioner::start(term, driver, self, profile).await.map_err(Self::startup_failure)
    }
}

/// Runs the sidecar until a shutdown.
pub async fn run(options: Options, shutdown: Shutdown) -> Result<(), Fatal> {
    options.check(Environment::PROCESS)?;
    let variables = Variables::read(&options, Environment::PROCESS)?;
    let instance = format!("{}-{}", jiff::Timestamp::now().as_millisecond(), fastrand::u32(..10_000));
    controller::run_sidecar(Config { options, variables, instance, journal_turn: Arc::default() }, shutdown).await
}
