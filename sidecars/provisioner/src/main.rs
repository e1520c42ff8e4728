//! Creates volumes for claims, and deletes them once they are released.

mod capacity;
mod create;
mod delete;
mod intent;
mod journal;
mod metrics;
mod nodes;
mod options;
mod protection;
mod provisioner;
mod records;

use std::process::ExitCode;

use anyhow::Context;
use outrigger_common::{
    cluster,
    controller::{self, Controller, Term},
    driver::{self, Capabilities, Connection},
    process::{self, Fatal, Program, flags::StrayWord},
};
use outrigger_proto::csi::NodeGetInfoRequest;

use crate::{
    intent::topology::Segment,
    nodes::LocalNode,
    options::{Environment, Options},
};

const PROGRAM: Program = Program {
    name: "csi-provisioner",
    about: "Creates a CSI driver's volumes for PersistentVolumeClaims, and deletes them once they are released.",
    stray_word: StrayWord::IsSkipped,
    log_target: module_path!(),
    metrics: &[driver::METRICS, cluster::METRICS, metrics::METRICS],
};

struct Sidecar {
    options: Options,
    environment: Environment,
    /// The start of `csiProvisionerIdentity`.
    instance: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    capabilities: Capabilities,
    /// With `--node-deployment`.
    local: Option<LocalNode>,
}

impl Controller for Sidecar {
    type Profile = Profile;

    const PROGRAM: &str = PROGRAM.name;
    const STARTUP_EXIT_CODE: u8 = 255;

    fn options(&self) -> &controller::Options {
        &self.options.common
    }

    fn lease_name(driver: &str) -> String {
        driver.into()
    }

    fn event_source(driver: &str, host: &str) -> Option<String> {
        let hex = |digits| (0..digits).map(|_| fastrand::digit(16)).collect::<String>();
        Some(format!("{driver}_{host}_{}", [8, 4, 4, 4, 12].map(hex).join("-")))
    }

    async fn inspect(&self, driver: &Connection) -> Result<Profile, Fatal> {
        let capabilities = Capabilities::ask(driver).await.map_err(Self::startup_failure)?;
        let Some(name) = &self.environment.node else { return Ok(Profile { capabilities, local: None }) };
        let info =
            driver.call(NodeGetInfoRequest {}).await.context("NodeGetInfo failed").map_err(Self::startup_failure)?;
        let segment = info.accessible_topology.map(|topology| Segment::from(topology.segments));
        Ok(Profile { capabilities, local: Some(LocalNode { name: name.clone(), segment }) })
    }

    async fn start(&self, term: &Term, profile: &Profile) -> Result<(), Fatal> {
        provisioner::start(term, self, profile).await.map_err(Self::startup_failure)
    }
}

fn main() -> ExitCode {
    process::run(&PROGRAM, Options::read, async |options, shutdown| {
        let environment = Environment::read(&options).map_err(Sidecar::startup_failure)?;
        let instance = format!("{}-{}", jiff::Timestamp::now().as_millisecond(), fastrand::u32(..10_000));
        controller::run(Sidecar { options, environment, instance }, shutdown).await
    })
}
