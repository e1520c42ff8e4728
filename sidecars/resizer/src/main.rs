//! Grows volumes and changes their attributes, as claims ask.

mod expand;
mod modify;
mod records;
mod resizer;
mod status;
mod users;

use std::{process::ExitCode, time::Duration};

use anyhow::anyhow;
use outrigger_common::{
    cluster,
    controller::{self, Driver, Sidecar, Term},
    driver::{self, Capabilities, Connection, ControllerRpc, NodeRpc, PluginService},
    process::{
        self, Fatal, Program,
        flags::{Flags, Gate, StrayWord},
    },
    text::sanitize,
};

const PROGRAM: Program = Program {
    name: "csi-resizer",
    about: "Expands and modifies a CSI driver's volumes, as PersistentVolumeClaims ask.",
    stray_word: StrayWord::EndsFlags,
    log_target: module_path!(),
    metrics: &[driver::METRICS, cluster::METRICS],
};

const RECOVERY: Gate =
    Gate::stable("RecoverVolumeExpansionFailure", "Let a failed expansion be retried with a smaller size.");
const ATTRIBUTES: Gate = Gate::stable("VolumeAttributesClass", "Modify volumes whose claim names another class.");
const ANNOTATE: Gate = Gate::alpha("AnnotateFsResize", "Keep the earlier size on the PV while node expansion is due.");

pub struct Options {
    common: controller::Options,
    driver: driver::Options,
    workers: usize,
    resync: Duration,
    handles_in_use: bool,
    extra_metadata: bool,
}

impl Options {
    fn read(flags: &mut Flags) -> Self {
        let driver = driver::Options::read(flags, "timeout", Duration::from_secs(10));
        let common = controller::Options::read(flags, &[RECOVERY, ATTRIBUTES, ANNOTATE]);
        flags.group("Resizing");
        let in_use = "After the driver refuses a volume as in use, wait until no pod uses it.";
        Self {
            common,
            driver,
            workers: flags.get("workers", 10, "Claims in work at once, for expansion and again for modification."),
            resync: flags.get("resync-period", Duration::from_mins(10), "How often failed claims skip their pause."),
            handles_in_use: flags.get("handle-volume-inuse-error", true, in_use),
            extra_metadata: flags.get(
                "extra-modify-metadata",
                false,
                "Add the claim's and the PV's names to modify calls.",
            ),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    expansion: Option<Expansion>,
    modifies: bool,
    single_node_multi_writer: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Expansion {
    Controller,
    NodeOnly,
}

impl Sidecar for Options {
    type Profile = Profile;

    const PROGRAM: &str = PROGRAM.name;
    const NAMES_METRICS_LATE: bool = true;

    fn options(&self) -> &controller::Options {
        &self.common
    }

    fn driver_options(&self) -> &driver::Options {
        &self.driver
    }

    fn lease_name(&self, driver: &str) -> String {
        format!("external-resizer-{}", sanitize(driver))
    }

    fn event_source(&self, driver: &str, _: &str) -> Option<String> {
        Some(format!("external-resizer {driver}"))
    }

    async fn inspect(&self, driver: &Connection) -> Result<Profile, Fatal> {
        let capabilities = Capabilities::ask(driver).await?;
        if !capabilities.serves(PluginService::ControllerService) {
            return Err(anyhow!("the CSI driver has no CONTROLLER_SERVICE").into());
        }
        let expansion = if capabilities.can(ControllerRpc::ExpandVolume) {
            Some(Expansion::Controller)
        } else {
            Capabilities::ask_node(driver).await?.contains(&NodeRpc::ExpandVolume).then_some(Expansion::NodeOnly)
        };
        let modifies = capabilities.can(ControllerRpc::ModifyVolume);
        if expansion.is_none() && !modifies {
            return Err(Fatal::with_code(255, anyhow!("the CSI driver can neither expand nor modify volumes")));
        }
        Ok(Profile {
            expansion,
            modifies,
            single_node_multi_writer: capabilities.can(ControllerRpc::SingleNodeMultiWriter),
        })
    }

    async fn start(&self, term: &Term, driver: &Driver, profile: &Profile) -> Result<(), Fatal> {
        resizer::start(term, driver, self, profile).await;
        Ok(())
    }
}

fn main() -> ExitCode {
    process::run(&PROGRAM, Options::read, async |options, shutdown| {
        if options.workers == 0 {
            tracing::warn!("--workers is 0, so no claim will be served");
        }
        controller::run_sidecar(options, shutdown).await
    })
}
