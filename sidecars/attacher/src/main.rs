//! Attaches volumes to nodes and detaches them, as VolumeAttachments ask.

mod attacher;
mod plan;
mod reconcile;
mod records;

use std::{process::ExitCode, time::Duration};

use anyhow::anyhow;
use outrigger_common::{
    cluster,
    controller::{self, Driver, Sidecar, Term},
    driver::{self, Capabilities, Connection},
    process::{
        self, Fatal, Program,
        flags::{Flags, Gate, Limit, StrayWord},
    },
};

const PROGRAM: Program = Program {
    name: "csi-attacher",
    about: "Attaches and detaches a CSI driver's volumes, as VolumeAttachments ask.",
    stray_word: StrayWord::EndsFlags,
    log_target: module_path!(),
    metrics: &[driver::METRICS, cluster::METRICS],
};

const ERROR_CODES: Gate = Gate::stable("MutableCSINodeAllocatableCount", "Record the gRPC code of a failed attach.");

pub struct Options {
    common: controller::Options,
    driver: driver::Options,
    workers: usize,
    resync: Duration,
    reconcile_interval: Duration,
    max_entries: i32,
    default_fs_type: String,
}

impl Options {
    fn read(flags: &mut Flags) -> Self {
        let mut driver = driver::Options::read(flags, "timeout", Duration::from_secs(15));
        let common = controller::Options::read(flags, &[ERROR_CODES]);
        flags.group("Attaching");
        driver.reply_log_limit = flags.get(
            "max-grpc-log-length",
            Limit::default(),
            "If above 0, logged replies are cut to this many bytes.",
        );
        Self {
            common,
            driver,
            workers: flags.get("worker-threads", 10, "Attachments in work at once."),
            resync: flags.get("resync", Duration::from_mins(10), "How often failed attachments skip their pause."),
            reconcile_interval: flags.get(
                "reconcile-sync",
                Duration::from_mins(1),
                "Pause between ListVolumes rounds.",
            ),
            max_entries: flags.get("max-entries", 0, "Volumes in one page of ListVolumes; 0 lets the driver choose."),
            default_fs_type: flags.get("default-fstype", String::new(), "Filesystem of volumes that name none."),
        }
    }
}

impl Sidecar for Options {
    type Profile = Capabilities;

    const PROGRAM: &str = PROGRAM.name;

    fn options(&self) -> &controller::Options {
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

    async fn inspect(&self, driver: &Connection) -> Result<Capabilities, Fatal> {
        Ok(Capabilities::ask(driver).await?)
    }

    async fn start(&self, term: &Term, driver: &Driver, capabilities: &Capabilities) -> Result<(), Fatal> {
        attacher::start(term, driver, self, capabilities).await;
        Ok(())
    }
}

fn main() -> ExitCode {
    process::run(&PROGRAM, Options::read, async |options, shutdown| {
        if options.workers == 0 {
            return Err(anyhow!("--worker-threads must be at least 1").into());
        }
        controller::run_sidecar(options, shutdown).await
    })
}
