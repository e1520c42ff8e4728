//! What a controller says of itself, for its own start, for the plugin and for the docs.

use super::options::Options;
use crate::cluster::api::Rule;

/// Implemented by each controller's options.
pub trait Spec {
    /// The binary's name.
    const PROGRAM: &str;
    /// Upstream's exit code when credentials, the driver's name or the HTTP port fail.
    const STARTUP_EXIT_CODE: u8 = 1;

    /// The flags that every controller has.
    fn common(&self) -> &Options;

    /// The name of the Lease, before sanitising.
    fn lease_name(driver: &str) -> String;

    /// The RBAC rules that these flags call for, apart from those of the election.
    fn own_rules(&self) -> Vec<Rule>;

    /// All the rules that these flags call for. A permission that two rules have counts for the first.
    fn rules(&self) -> Vec<Rule> {
        let mut rules = self.own_rules();
        rules.extend(self.common().election.rules());
        let watches: Vec<_> = rules.iter_mut().filter_map(Rule::split_off_watches).collect();
        rules.extend(watches);
        rules.sort_by_key(|rule| rule.need);
        rules
    }
}
