//! What is known of a controller's role. A missing permission is logged once, and shown in a gauge until it is granted.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use metrics::gauge;
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, sleep},
};

use super::{
    access::{Access, Permission},
    rule::{Need, Rule, Scope},
};

/// How long a request waits before it is sent again, after a refusal that was not confirmed.
const REFUSAL_PAUSE: Duration = Duration::from_millis(500);
/// A permission that is refused again within this time has been missing all along, and is not logged again.
const WARNING_MEMORY: Duration = Duration::from_mins(10);

/// A refusal that waits to be confirmed.
pub struct Refusal {
    pub access: Access,
    /// When its request was first refused.
    pub since: Instant,
    pub is_confirmed: oneshot::Sender<bool>,
}

struct Lack {
    /// The latest request that was refused.
    access: Access,
    need: Need,
}

#[derive(Default)]
struct History {
    /// None while the permission is granted.
    lack: Option<Lack>,
    /// Where it is missing. A role may grant it in some namespaces only, so a refusal in one says nothing of another.
    namespaces: BTreeSet<String>,
    was_granted: bool,
    last_refused: Option<Instant>,
    /// The consequence that the latest warning gave.
    warned_of: &'static str,
}

pub struct Permissions {
    /// The most needed comes first.
    rules: Vec<Rule>,
    /// The name of the election's Lease.
    lease: String,
    known: watch::Sender<BTreeMap<Permission, History>>,
    refusals: mpsc::UnboundedSender<Refusal>,
}

impl Permissions {
    pub fn new(rules: Vec<Rule>, lease: &str, refusals: mpsc::UnboundedSender<Refusal>) -> Self {
        Self { rules, lease: lease.into(), known: watch::Sender::default(), refusals }
    }

    /// Whether the role really lacks `access`, which has been refused `since` then. If not, it is time to ask again.
    pub async fn confirm(&self, access: Access, since: Instant) -> bool {
        if self.is_known_to_lack(&access) {
            self.note_missing(&access);
            return true;
        }
        let (is_confirmed, answer) = oneshot::channel();
        let _ = self.refusals.send(Refusal { access, since, is_confirmed });
        // The owner ends only with the controller, and then no request is worth repeating.
        let is_confirmed = answer.await.unwrap_or(true);
        if !is_confirmed {
            sleep(REFUSAL_PAUSE).await;
        }
        is_confirmed
    }

    pub fn note_missing(&self, access: &Access) {
        let permission = &access.permission;
        let (mut need, consequence) = self.cost_of(access);
        self.known.send_modify(|known| {
            let history = known.entry(permission.clone()).or_default();
            history.namespaces.insert(access.namespace.clone());
            if need == Need::Extra && history.was_granted {
                need = Need::Optional;
            }
            if history.last_refused.replace(Instant::now()).is_some_and(|last| last.elapsed() > WARNING_MEMORY) {
                history.warned_of = "";
            }
            let before = history.lack.as_ref().map(|lack| lack.need);
            // The election and the journal share their verbs, and the greater need is the one to show.
            if before.is_some_and(|before| before < need) {
                return;
            }
            history.lack = Some(Lack { access: access.clone(), need });
            if before == Some(need) || need == Need::Extra {
                return;
            }
            if let Some(before) = before {
                show(permission, before, 0);
            }
            show(permission, need, 1);
            if std::mem::replace(&mut history.warned_of, consequence) != consequence {
                let Permission { verb, group, resource } = permission;
                tracing::warn!(verb, resource, apiGroup = group, consequence, "The role lacks a permission");
            }
        });
    }

    pub fn note_granted(&self, permission: &Permission) {
        if self.is_granted(permission) == Some(true) {
            return;
        }
        self.known.send_modify(|known| {
            let history = known.entry(permission.clone()).or_default();
            history.was_granted = true;
            history.namespaces.clear();
            let Some(lack) = history.lack.take() else { return show(permission, Need::ToWork, 0) };
            show(permission, lack.need, 0);
            tracing::info!(verb = permission.verb, resource = permission.resource, "The permission has been granted");
        });
    }

    /// None if no request and no review has shown that yet.
    pub fn is_granted(&self, permission: &Permission) -> Option<bool> {
        Some(self.known.borrow().get(permission)?.lack.is_none())
    }

    /// The latest refusal of each permission that is missing.
    pub fn missing(&self) -> Vec<Access> {
        self.known.borrow().values().filter_map(|history| Some(history.lack.as_ref()?.access.clone())).collect()
    }

    /// Waits until `holds` does. It is asked again after each change.
    pub async fn until(&self, holds: impl Fn(&Self) -> bool) {
        let mut changes = self.known.subscribe();
        while !holds(self) {
            let _ = changes.changed().await;
        }
    }

    fn is_known_to_lack(&self, access: &Access) -> bool {
        let known = self.known.borrow();
        known.get(&access.permission).is_some_and(|history| history.namespaces.contains(&access.namespace))
    }

    fn cost_of(&self, access: &Access) -> (Need, &'static str) {
        let is_on_other_object = !access.name.is_empty() && access.name != self.lease;
        let covers = |rule: &&Rule| {
            rule.permissions.contains(&access.permission) && !(rule.scope == Scope::Election && is_on_other_object)
        };
        match self.rules.iter().find(covers) {
            Some(rule) if rule.accepts_update => (Need::Optional, "each status is read and then updated instead"),
            Some(rule) => (rule.need, rule.consequence),
            None => (Need::ToWork, "the operations that need it fail and are tried again"),
        }
    }
}

fn show(permission: &Permission, need: Need, value: u8) {
    let mut labels = vec![("resource", permission.resource.clone()), ("verb", permission.verb.into())];
    labels.extend((need >= Need::Optional).then(|| ("optional", "true".into())));
    gauge!("csi_sidecar_permission_missing", &labels).set(value);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::{Lease, Object};

    #[test]
    fn a_refusal_has_the_cost_of_the_rule_that_covers_its_object() {
        let election = Rule::new(Need::ToStart, "no leader").on(Lease::KIND, "update").within(Scope::Election);
        let journal = Rule::new(Need::Optional, "no journal").on(Lease::KIND, "update").within(Scope::Leases);
        let permissions = Permissions::new(vec![election, journal], "leader", mpsc::unbounded_channel().0);
        for (verb, lease, need) in [
            ("update", "ns/leader", Need::ToStart),
            ("update", "ns/journal-0", Need::Optional),
            ("delete", "ns/journal-0", Need::ToWork),
        ] {
            let access = Access::new(verb, Lease::KIND).on_object(&lease.into());
            assert_eq!(permissions.cost_of(&access).0, need, "{verb} {lease}");
        }
    }
}
