//! What the checks of a command line need to know beyond the flags.

use anyhow::{Context, ensure};

use crate::driver::{self, Address, Platform};

/// Where a program starts: in this process, or in a container that the plugin reads from a manifest.
#[derive(Clone, Copy)]
pub struct Environment<'a> {
    /// The system whose spelling of addresses applies.
    pub platform: Platform,
    /// Gives the value of a variable that is set.
    pub variables: &'a (dyn Fn(&str) -> Option<String> + Sync),
}

impl Environment<'_> {
    /// The environment of this process.
    pub const PROCESS: Environment<'static> =
        Environment { platform: Platform::CURRENT, variables: &|name| std::env::var(name).ok() };

    /// The value of a variable, unless it is empty.
    pub fn variable(self, name: &str) -> Option<String> {
        (self.variables)(name).filter(|value| !value.is_empty())
    }

    /// The value of a variable without which `flag` cannot work.
    pub fn required_by(self, flag: &str, name: &str) -> anyhow::Result<String> {
        self.variable(name).with_context(|| format!("{flag} needs the environment variable {name}"))
    }

    /// The Node that a sidecar serves, if it `is_node_deployment`.
    pub fn node_name(self, is_node_deployment: bool) -> anyhow::Result<Option<String>> {
        is_node_deployment.then(|| self.required_by("--node-deployment", "NODE_NAME")).transpose()
    }

    /// Checks the flags that say how to reach the driver, and gives its address.
    pub fn driver_address(self, options: &driver::Options) -> anyhow::Result<Address> {
        ensure!(!options.timeout.is_zero(), "the timeout of CSI calls must be positive");
        Ok(Address::parse(&options.address, self.platform)?)
    }
}
