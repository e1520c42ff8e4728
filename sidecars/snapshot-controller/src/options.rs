//! The snapshot controller's flags.

use std::time::Duration;

use anyhow::anyhow;
use outrigger_common::{
    controller,
    environment::Environment,
    process::{Fatal, flags::Flags},
    snapshot::{GROUPS, GroupSwitch},
};

pub struct Options {
    pub(crate) common: controller::Options,
    pub(crate) workers: usize,
    pub(crate) resync_period: Duration,
    pub(crate) crd_deadline: Duration,
    pub(crate) records_volume_mode: bool,
    pub(crate) is_distributed: bool,
    pub(crate) groups: GroupSwitch,
}

impl Options {
    pub fn read(flags: &mut Flags) -> Self {
        flags.group("Retries");
        let common = controller::Options::read(flags, &[GROUPS]);
        flags.group("Snapshots");
        Self {
            workers: flags.get("worker-threads", 10, "How many objects of each kind are reconciled at once."),
            resync_period: flags.get(
                "resync-period",
                Duration::from_mins(15),
                "How often unfinished objects are looked at again, whatever their back-off. 0: never.",
            ),
            crd_deadline: flags.get(
                "retry-crd-interval-max",
                Duration::from_secs(30),
                "How long to wait for the CRDs of single snapshots at start, in all, before exiting. At least 1s.",
            ),
            records_volume_mode: flags.get(
                "prevent-volume-mode-conversion",
                true,
                "Record the volume's mode on a new content, so that the provisioner can refuse another.",
            ),
            is_distributed: flags.get(
                "enable-distributed-snapshotting",
                false,
                "Label a new content with the Node of its volume, for a csi-snapshotter on each node.",
            ),
            groups: GroupSwitch::read(flags, &common.gates),
            common,
        }
    }

    /// Fails for a command line on which the program exits.
    pub fn check(&self, _: Environment) -> Result<(), Fatal> {
        if self.workers == 0 {
            return Err(anyhow!("--worker-threads must be at least 1").into());
        }
        self.common.check(1)
    }
}
