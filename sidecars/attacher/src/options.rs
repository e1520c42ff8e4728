//! The attacher's flags.

use std::time::Duration;

use anyhow::anyhow;
use outrigger_common::{
    controller, driver,
    environment::Environment,
    process::{
        Fatal,
        flags::{Flags, Gate, Limit},
    },
};

pub const ERROR_CODES: Gate =
    Gate::stable("MutableCSINodeAllocatableCount", "Record the gRPC code of a failed attach.");

pub struct Options {
    pub common: controller::Options,
    pub driver: driver::Options,
    pub workers: usize,
    pub resync: Duration,
    pub list_volumes_interval: Duration,
    pub max_entries: i32,
    pub default_fs_type: String,
}

impl Options {
    pub fn read(flags: &mut Flags) -> Self {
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
            workers: flags.get("worker-threads", 10, "How many VolumeAttachments are reconciled at once."),
            resync: flags.get(
                "resync",
                Duration::from_mins(10),
                "How often failed VolumeAttachments are retried, whatever their back-off.",
            ),
            list_volumes_interval: flags.get(
                "reconcile-sync",
                Duration::from_mins(1),
                "Pause between two comparisons of the VolumeAttachments with ListVolumes.",
            ),
            max_entries: flags.get("max-entries", 0, "Volumes in one page of ListVolumes; 0 lets the driver choose."),
            default_fs_type: flags.get("default-fstype", String::new(), "Filesystem type for a volume that has none."),
        }
    }

    /// Fails for a command line on which the program exits.
    pub fn check(&self, environment: Environment) -> Result<(), Fatal> {
        if self.workers == 0 {
            return Err(anyhow!("--worker-threads must be at least 1").into());
        }
        controller::check_driver(&self.driver, environment)?;
        self.common.check(1)
    }
}
