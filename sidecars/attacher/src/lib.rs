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
mod status;
mod volume_finalizer;

use anyhow::anyhow;
use outrigger_common::{
    cluster::{self, Object, api::Access},
    controller::{Driver, Sidecar, Term, run_sidecar},
    driver::{self, Capabilities, Connection, ControllerRpc},
    process::{Fatal, Program, Shutdown, flags::StrayWord},
    storage::{PersistentVolume, VolumeAttachment},
};

pub use self::options::Options;

pub const PROGRAM: Program = Program {
    name: "csi-attacher",
    about: "Attaches and detaches a CSI driver's volumes, as VolumeAttachments ask.",
    stray_word: StrayWord::EndsFlags,
    log_target: module_path!(),
    metrics: &[driver::METRICS, cluster::METRICS],
};

impl Sidecar for Options {
    type Profile = Capabilities;

    const PROGRAM: &str = PROGRAM.name;

    fn options(&self) -> &outrigger_common::controller::Options {
        &self.common
    }

    fn driver_options(&self) -> &driver::Options {
        &self.driver
    }

    fn lease_name(&self, driver: &str) -> String {
        format!("external-attacher-leader-{driver}")
    }

    fn event_source(&self, _: &str, _: &str) -> Option<String> {
        None
    }

    fn needs(&self, capabilities: &Capabilities) -> Vec<Access> {
        let mut needs =
            vec![Access::new("list", VolumeAttachment::KIND), Access::new("patch", VolumeAttachment::KIND).on_status()];
        if capabilities.can(ControllerRpc::PublishUnpublishVolume) {
            needs.extend([Access::new("list", PersistentVolume::KIND), Access::new("patch", VolumeAttachment::KIND)]);
        }
        needs
    }

    async fn inspect(&self, driver: &Connection) -> Result<Capabilities, Fatal> {
        Ok(Capabilities::ask(driver).await?)
    }

    async fn start(&self, term: &Term, driver: &Driver, capabilities: &Capabilities) -> Result<(), Fatal> {
        controller::start(term, driver, self, capabilities).await;
        Ok(())
    }
}

/// Runs the sidecar until a shutdown.
pub async fn run(options: Options, shutdown: Shutdown) -> Result<(), Fatal> {
    if options.workers == 0 {
        return Err(anyhow!("--worker-threads must be at least 1").into());
    }
    run_sidecar(options, shutdown).await
}
