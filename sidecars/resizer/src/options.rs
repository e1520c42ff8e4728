//! The resizer's flags and feature gates.

use std::time::Duration;

use anyhow::ensure;
use outrigger_common::{
    controller,
    driver::{self, Timeout},
    environment::Environment,
    process::{
        Fatal,
        flags::{Flags, Gate},
    },
};

pub const RECOVER_EXPANSION_FAILURE: Gate =
    Gate::stable("RecoverVolumeExpansionFailure", "Let a failed expansion be retried with a smaller size.");
pub const VOLUME_ATTRIBUTES_CLASS: Gate =
    Gate::stable("VolumeAttributesClass", "Modify a volume when its claim names another VolumeAttributesClass.");
pub const ANNOTATE_FS_RESIZE: Gate =
    Gate::beta("AnnotateFsResize", "Note the earlier size on the PV until the kubelet has expanded the file system.");

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Options {
    pub common: controller::Options,
    pub driver: driver::Options,
    pub resize_timeout: Timeout,
    pub modify_timeout: Timeout,
    pub workers: usize,
    pub resync_period: Duration,
    pub handle_in_use_error: bool,
    pub extra_modify_metadata: bool,
    pub node_deployment: bool,
}

impl Options {
    pub fn read(flags: &mut Flags) -> Self {
        let driver = driver::Options::read(flags, "timeout", DEFAULT_TIMEOUT);
        let resize_timeout = call_timeout(flags, "resize-timeout", "ControllerExpandVolume", driver.timeout);
        let modify_timeout = call_timeout(flags, "modify-timeout", "ControllerModifyVolume", driver.timeout);
        let gates = [RECOVER_EXPANSION_FAILURE, VOLUME_ATTRIBUTES_CLASS, ANNOTATE_FS_RESIZE];
        let common = controller::Options::read(flags, &gates);
        flags.group("Resizing");
        let workers = flags.get("workers", 10, "How many claims are expanded at once, and how many are modified.");
        if workers == 0 {
            flags.warn("--workers is 0, so no claim will be served".into());
        }
        Self {
            common,
            driver,
            resize_timeout,
            modify_timeout,
            workers,
            resync_period: flags.get(
                "resync-period",
                Duration::from_mins(10),
                "How often failed claims are retried, whatever their back-off.",
            ),
            handle_in_use_error: flags.get(
                "handle-volume-inuse-error",
                true,
                "After the driver refuses to expand a volume that is in use, wait until no pod uses it.",
            ),
            extra_modify_metadata: flags.get(
                "extra-modify-metadata",
                false,
                "Add the names of the claim and the PV to the parameters of ControllerModifyVolume.",
            ),
            node_deployment: flags.get("node-deployment", false, "Serve only the volumes of the node $NODE_NAME."),
        }
    }

    /// Fails for a command line on which the program exits.
    pub fn check(&self, environment: Environment) -> Result<(), Fatal> {
        controller::check_driver(&self.driver, environment)?;
        self.check_timeouts()?;
        environment.node_name(self.node_deployment)?;
        self.common.check(1)
    }

    fn check_timeouts(&self) -> anyhow::Result<()> {
        ensure!(!self.resize_timeout.duration.is_zero(), "--resize-timeout must be positive");
        ensure!(!self.modify_timeout.duration.is_zero(), "--modify-timeout must be positive");
        Ok(())
    }
}

/// Reads the deadline of one kind of call. `general` is the value of `--timeout`, which wins if it was given.
fn call_timeout(flags: &mut Flags, name: &'static str, call: &str, general: Duration) -> Timeout {
    let own = flags.get(name, DEFAULT_TIMEOUT, &format!("Deadline of {call}, unless --timeout is given."));
    if !flags.was_given("timeout") {
        return Timeout { duration: own, flag: Some(name) };
    }
    if flags.was_given(name) {
        flags.warn(format!("--{name} has no effect, because --timeout overrides it"));
    }
    Timeout { duration: general, flag: Some("timeout") }
}

#[cfg(test)]
mod tests {
    use outrigger_common::process::flags::parse_line;

    use super::*;

    fn read(line: &str) -> (Options, Vec<String>) {
        parse_line(line, Options::read).unwrap()
    }

    #[test]
    fn an_explicit_timeout_overrides_both_call_timeouts() {
        for (line, seconds, warning_count) in [
            ("", [10, 10], 0),
            ("--resize-timeout=1m", [60, 10], 0),
            ("--modify-timeout=2s", [10, 2], 0),
            ("--timeout=30s", [30, 30], 0),
            ("--timeout=10s --resize-timeout=1m --modify-timeout=2s", [10, 10], 2),
        ] {
            let (options, warnings) = read(line);
            let found = [options.resize_timeout.duration.as_secs(), options.modify_timeout.duration.as_secs()];
            assert_eq!((found, warnings.len()), (seconds, warning_count), "{line}");
        }
    }

    #[test]
    fn a_zero_call_timeout_is_refused_by_name() {
        for flag in ["--resize-timeout", "--modify-timeout"] {
            assert!(read(&format!("{flag}=0s")).0.check(Environment::PROCESS).unwrap_err().to_string().contains(flag));
        }
    }

    #[test]
    fn the_generic_gates_of_kubernetes_1_37_are_accepted() {
        for gate in [
            "APIServerWebhookAuthenticationToken",
            "ConsistentListFromCacheSkipTimeoutFallback",
            "EtcdRangeStream",
            "ExcludeAdmissionWebhookVirtualResources",
            "WatchListCompression",
            "WebhookRoundTripLoadBalancing",
        ] {
            assert!(parse_line(&format!("--feature-gates={gate}=true"), Options::read).is_some(), "{gate}");
        }
    }

    #[test]
    fn annotate_fs_resize_is_a_beta_gate() {
        for (gates, is_on) in [
            ("AllAlpha=false", true),
            ("AnnotateFsResize=false", false),
            ("AllBeta=false", false),
            ("AllBeta=false,AnnotateFsResize=true", true),
        ] {
            let (options, _) = read(&format!("--feature-gates={gates}"));
            assert_eq!(options.common.gates.is_on(ANNOTATE_FS_RESIZE), is_on, "{gates}");
        }
    }
}
