//! The snapshotter's flags.

use std::time::Duration;

use anyhow::ensure;
use outrigger_common::{
    controller, driver,
    environment::Environment,
    process::{Fatal, flags::Flags},
    snapshot::{GROUPS, GroupSwitch},
};

use crate::plan::Naming;

pub struct Options {
    pub common: controller::Options,
    pub driver: driver::Options,
    pub workers: usize,
    pub resync_period: Duration,
    pub snapshot_naming: Naming,
    pub group_naming: Naming,
    pub extra_create_metadata: bool,
    pub node_deployment: bool,
    pub groups: GroupSwitch,
}

impl Options {
    pub fn read(flags: &mut Flags) -> Self {
        let driver = driver::Options::read(flags, "timeout", Duration::from_mins(1));
        let common = controller::Options::read(flags, &[GROUPS]);
        flags.group("Snapshots");
        let workers = flags.get("worker-threads", 10, "How many contents of each kind are reconciled at once.");
        if workers == 0 {
            flags.warn("--worker-threads is 0, so no content will be served".into());
        }
        Self {
            driver,
            workers,
            resync_period: flags.get(
                "resync-period",
                Duration::from_mins(15),
                "How often failed contents are retried, whatever their back-off.",
            ),
            snapshot_naming: read_naming(flags, "snapshot", "snapshot-name-prefix", "snapshot-name-uuid-length"),
            group_naming: read_naming(
                flags,
                "groupsnapshot",
                "groupsnapshot-name-prefix",
                "groupsnapshot-name-uuid-length",
            ),
            extra_create_metadata: flags.get(
                "extra-create-metadata",
                false,
                "Add the names of the snapshot's objects to the parameters of create calls.",
            ),
            node_deployment: flags.get(
                "node-deployment",
                false,
                "Serve only the contents that are labelled for the node $NODE_NAME.",
            ),
            groups: GroupSwitch::read(flags, &common.gates),
            common,
        }
    }

    /// Fails for a command line on which the program exits.
    pub fn check(&self, environment: Environment) -> Result<(), Fatal> {
        self.check_own_flags()?;
        environment.node_name(self.node_deployment).map_err(|error| Fatal::with_code(255, error))?;
        controller::check_driver(&self.driver, environment)?;
        self.common.check(1)
    }

    fn check_own_flags(&self) -> anyhow::Result<()> {
        check_naming(&self.snapshot_naming, "snapshot")?;
        if self.groups.is_on() {
            check_naming(&self.group_naming, "groupsnapshot")?;
        }
        let is_elected_on_node = self.node_deployment && self.common.election.enabled;
        ensure!(!is_elected_on_node, "give only one of --node-deployment and --leader-election");
        Ok(())
    }
}

fn read_naming(flags: &mut Flags, prefix: &str, prefix_flag: &'static str, length_flag: &'static str) -> Naming {
    Naming {
        prefix: flags.get(prefix_flag, prefix.to_owned(), "Start of the name that the driver is given."),
        length: flags.get(length_flag, -1, "Digits of the UID in that name; -1 is all of it."),
    }
}

fn check_naming(Naming { prefix, length }: &Naming, stem: &str) -> anyhow::Result<()> {
    ensure!(!prefix.is_empty(), "--{stem}-name-prefix is empty");
    ensure!((-1..=32).contains(length), "--{stem}-name-uuid-length must be from -1 to 32, not {length}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use outrigger_common::process::flags::parse_line;

    use super::*;

    #[test]
    fn a_name_that_cannot_be_built_is_refused_by_its_flag() {
        for (line, cause) in [
            ("--snapshot-name-uuid-length=32", ""),
            ("--feature-gates=CSIVolumeGroupSnapshot=false --groupsnapshot-name-prefix=", ""),
            ("--snapshot-name-prefix=", "--snapshot-name-prefix"),
            ("--snapshot-name-uuid-length=33", "--snapshot-name-uuid-length"),
            ("--snapshot-name-uuid-length=-2", "--snapshot-name-uuid-length"),
            ("--feature-gates=AllBeta=false --groupsnapshot-name-prefix=", "--groupsnapshot-name-prefix"),
            ("--enable-volume-group-snapshots --groupsnapshot-name-uuid-length=40", "--groupsnapshot-name-uuid-length"),
        ] {
            let error = parse_line(line, Options::read)
                .unwrap()
                .0
                .check(Environment::PROCESS)
                .err()
                .map(|error| error.to_string());
            assert_eq!(error.unwrap_or_default().split(' ').next(), Some(cause), "{line}");
        }
    }
}
