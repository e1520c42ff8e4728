//! Attaches volumes to nodes and detaches them, as VolumeAttachments ask.

mod attachment;
mod context;
mod controller;
mod error;
mod list_volumes;
mod logged;
mod memory;
mod node_ids;
mod noted_volumes;
mod object;
mod options;
mod plan;
mod records;
mod report;
mod rules;
mod status;
mod volume_finalizer;

use outrigger_common::{
    cluster::{self, api::Rule},
    controller::{Driver, Sidecar, Spec, Term, run_sidecar},
    driver::{self, Capabilities, Connection, ControllerRpc},
    environment::Environment,
    process::{Fatal, Program, Shutdown, flags::StrayWord},
};

pub use self::{node_ids::NODE_ID, options::Options, records::FINALIZER_PREFIX};

pub const PROGRAM: Program = Program {
    name: "csi-attacher",
    about: "Attaches and detaches a CSI driver's volumes, as VolumeAttachments ask.",
    stray_word: StrayWord::EndsFlags,
    log_target: module_path!(),
    metrics: &[driver::METRICS, cluster::METRICS],
};

impl Spec for Options {
    const PROGRAM: &str = PROGRAM.name;

    fn common(&self) -> &outrigger_common::controller::Options {
        &self.common
    }

    fn lease_name(driver: &str) -> String {
        format!("external-attacher-leader-{driver}")
    }

    fn own_rules(&self) -> Vec<Rule> {
        rules::rules()
    }
}

struct Attacher(Options);

impl Sidecar for Attacher {
    type Profile = Capabilities;
    type Options = Options;

    fn options(&self) -> &Options {
        &self.0
    }

    fn driver_options(&self) -> &driver::Options {
        &self.0.driver
    }

    fn event_source(&self, _: &str, _: &str) -> Option<String> {
        None
    }

    fn attaches(capabilities: &Capabilities) -> bool {
        capabilities.can(ControllerRpc::PublishUnpublishVolume)
    }

    async fn inspect(&self, driver: &Connection) -> Result<Capabilities, Fatal> {
        Ok(Capabilities::ask(driver).await?)
    }

    async fn start(&self, term: &Term, driver: &Driver, capabilities: &Capabilities) -> Result<(), Fatal> {
        controller::start(term, driver, &self.0, capabilities).await;
        Ok(())
    }
}

/// Runs the sidecar until a shutdown.
pub async fn run(options: Options, shutdown: Shutdown) -> Result<(), Fatal> {
    options.check(Environment::PROCESS)?;
    run_sidecar(Attacher(options), shutdown).await
}
