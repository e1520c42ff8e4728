//! Start-up: the driver's capabilities, the Lease, and a controller for each family.

use std::sync::Arc;

use anyhow::anyhow;
use outrigger_common::{
    cluster::{self, api::Rule},
    controller::{self, Driver, Sidecar, Spec, Term},
    driver::{self, Capabilities, Connection, ControllerRpc},
    environment::Environment,
    process::{Fatal, Program, Shutdown, flags::StrayWord},
    snapshot::GroupSwitch,
};
use outrigger_proto::csi::{
    self,
    group_controller_service_capability::{Type, rpc::Type::CreateDeleteGetVolumeGroupSnapshot},
};

use crate::{
    controller::Controller,
    executor::Executor,
    family::Family,
    groups::Groups,
    objects::Scope,
    options::Options,
    plan::{Naming, Settings},
    rules::rules,
};

pub const PROGRAM: Program = Program {
    name: "csi-snapshotter",
    about: "Takes and deletes a CSI driver's snapshots, as VolumeSnapshotContents ask.",
    stray_word: StrayWord::EndsFlags,
    log_target: env!("CARGO_CRATE_NAME"),
    metrics: &[driver::METRICS, cluster::METRICS],
};

impl Spec for Options {
    const PROGRAM: &str = PROGRAM.name;

    fn common(&self) -> &controller::Options {
        &self.common
    }

    fn lease_name(driver: &str) -> String {
        format!("external-snapshotter-leader-{driver}")
    }

    fn own_rules(&self) -> Vec<Rule> {
        rules(self)
    }
}

struct Snapshotter {
    options: Options,
    /// `NODE_NAME`, with `--node-deployment`.
    node: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
struct Profile {
    lists_snapshots: bool,
}

/// Runs the sidecar until a shutdown.
pub async fn run(options: Options, shutdown: Shutdown) -> Result<(), Fatal> {
    options.check(Environment::PROCESS)?;
    let node = Environment::PROCESS.node_name(options.node_deployment)?;
    controller::run_sidecar(Snapshotter { options, node }, shutdown).await
}

impl Sidecar for Snapshotter {
    type Profile = Profile;
    type Options = Options;

    const ASKS_NAME_FIRST: bool = true;

    fn options(&self) -> &Options {
        &self.options
    }

    fn driver_options(&self) -> &driver::Options {
        &self.options.driver
    }

    fn event_source(&self, driver: &str, _: &str) -> Option<String> {
        Some(format!("csi-snapshotter {driver}"))
    }

    async fn inspect(&self, driver: &Connection) -> Result<Profile, Fatal> {
        let capabilities = Capabilities::ask_controller(driver).await?;
        if !capabilities.contains(&ControllerRpc::CreateDeleteSnapshot) {
            return Err(anyhow!("the CSI driver lacks the capability CREATE_DELETE_SNAPSHOT").into());
        }
        if self.options.groups.is_on()
            && let Err(error) = check_group_support(driver).await
        {
            if self.options.groups == GroupSwitch::On {
                tracing::warn!(err = %error, "The CSI driver may refuse group snapshots");
            } else {
                tracing::debug!(err = %error, "The CSI driver may refuse group snapshots");
            }
        }
        Ok(Profile { lists_snapshots: capabilities.contains(&ControllerRpc::ListSnapshots) })
    }

    async fn start(&self, term: &Term, driver: &Driver, profile: &Profile) -> Result<(), Fatal> {
        let options = &self.options;
        let groups = Arc::<Groups>::default();
        let start = |family, naming: &Naming| {
            let settings = Settings {
                naming: naming.clone(),
                extra_create_metadata: options.extra_create_metadata,
                lists_snapshots: profile.lists_snapshots,
                backoff: options.common.backoff,
            };
            let scope = Scope { driver: driver.name.clone(), node: self.node.clone() };
            Controller::start(family, scope, Executor::new(term, driver, settings), groups.clone(), options);
        };
        start(Family::Snapshot, &options.snapshot_naming);
        if options.groups.is_on() {
            start(Family::Group, &options.group_naming);
        }
        Ok(())
    }
}

async fn check_group_support(driver: &Connection) -> anyhow::Result<()> {
    let reply = driver.call(csi::GroupControllerGetCapabilitiesRequest {}).await?;
    let mut kinds = reply.capabilities.into_iter().filter_map(|capability| capability.r#type);
    let is_supported = kinds.any(|Type::Rpc(rpc)| rpc.r#type() == CreateDeleteGetVolumeGroupSnapshot);
    anyhow::ensure!(is_supported, "it lacks the capability CREATE_DELETE_GET_VOLUME_GROUP_SNAPSHOT");
    Ok(())
}
