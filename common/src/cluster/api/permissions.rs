//! Reports a missing RBAC rule once, and notices when it is granted.

use std::collections::BTreeSet;

use metrics::gauge;
use parking_lot::Mutex;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rule {
    pub verb: &'static str,
    pub group: String,
    pub resource: String,
}

#[derive(Default)]
pub struct Permissions {
    missing: Mutex<BTreeSet<Rule>>,
}

impl Permissions {
    pub fn refused(&self, rule: &Rule, consequence: &str) {
        if self.missing.lock().insert(rule.clone()) {
            let Rule { verb, group, resource } = rule;
            tracing::warn!(verb, resource, apiGroup = group, consequence, "The role lacks a permission");
            rule.show(true);
        }
    }

    pub fn allowed(&self, rule: &Rule) {
        if self.missing.lock().remove(rule) {
            tracing::info!(verb = rule.verb, resource = rule.resource, "The permission has been granted");
            rule.show(false);
        }
    }
}

impl Rule {
    fn show(&self, missing: bool) {
        gauge!("csi_sidecar_permission_missing", "resource" => self.resource.clone(), "verb" => self.verb)
            .set(u8::from(missing));
    }
}
