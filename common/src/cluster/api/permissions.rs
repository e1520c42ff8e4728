//! Reports a missing RBAC rule once, and notices when it is granted.

use std::collections::BTreeMap;

use metrics::gauge;
use parking_lot::Mutex;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rule {
    pub verb: &'static str,
    pub group: String,
    pub resource: String,
}

/// For each rule that has been put to the test, whether it is missing.
#[derive(Default)]
pub struct Permissions(Mutex<BTreeMap<Rule, bool>>);

impl Permissions {
    pub fn refused(&self, rule: &Rule, consequence: &str) {
        if !self.note(rule, true) {
            let Rule { verb, group, resource } = rule;
            tracing::warn!(verb, resource, apiGroup = group, consequence, "The role lacks a permission");
        }
    }

    pub fn allowed(&self, rule: &Rule) {
        if self.note(rule, false) {
            tracing::info!(verb = rule.verb, resource = rule.resource, "The permission has been granted");
        }
    }

    /// `None` if the rule has not been put to the test.
    pub fn is_missing(&self, rule: &Rule) -> Option<bool> {
        self.0.lock().get(rule).copied()
    }

    /// Gives whether it was missing before.
    fn note(&self, rule: &Rule, is_missing: bool) -> bool {
        let mut known = self.0.lock();
        let before = known.get(rule).copied();
        if before != Some(is_missing) {
            known.insert(rule.clone(), is_missing);
            gauge!("csi_sidecar_permission_missing", "resource" => rule.resource.clone(), "verb" => rule.verb)
                .set(u8::from(is_missing));
        }
        before == Some(true)
    }
}
