//! How a controller says which permissions it uses, and what the lack of each costs.

use k8s_openapi::api::core::v1::{Event, Secret};

use super::access::Permission;
use crate::cluster::Kind;

/// Permissions that serve one purpose.
#[derive(Clone, Debug)]
pub struct Rule {
    /// The verbs and the resources.
    pub permissions: Vec<Permission>,
    /// How much depends on them.
    pub need: Need,
    /// What follows if the role lacks one of them.
    pub consequence: &'static str,
    /// Which deployments use them.
    pub when: When,
    /// Where they must hold.
    pub scope: Scope,
    /// Whether `update` will do in place of `patch`, as it does on the status of a custom resource.
    pub accepts_update: bool,
}

/// How much depends on a rule. The most comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    /// Without it a replica is not ready, and does not campaign.
    ToStart,
    /// Without it some work fails, which raises an alert.
    ToWork,
    /// The work goes on without it.
    Optional,
    /// Many roles lack it, so the controller asks first, and reports it only if it is taken away.
    Extra,
}

/// Which deployments use a rule, beyond what their flags say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    /// All do.
    Always,
    /// Those whose driver attaches volumes.
    DriverAttaches,
    /// Most do, depending on the driver and on the objects.
    Commonly,
    /// Those whose objects ask for a feature, such as a Secret or a restore.
    OnRequest,
}

/// Where a rule must hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// In all namespaces.
    Cluster,
    /// In the pod's namespace.
    Pod,
    /// In the namespace of the Leases, whatever their names.
    Leases,
    /// On the Lease of the election.
    Election,
}

impl Rule {
    /// The consequence of a role that may list a kind, and may not watch it.
    pub const POLLS: &str = "that kind is listed every 10 seconds instead";

    /// A rule for the whole cluster, which has no permissions yet.
    pub fn new(need: Need, consequence: &'static str) -> Self {
        let permissions = Vec::new();
        Self { permissions, need, consequence, when: When::Always, scope: Scope::Cluster, accepts_update: false }
    }

    /// The rule for recording Events.
    pub fn events(need: Need) -> Self {
        Self::new(need, "events are dropped").on(Kind::of::<Event>(), "create patch")
    }

    /// The rule for the Secrets that go to the driver.
    pub fn secrets() -> Self {
        let rule = Self::new(Need::ToWork, "the calls that need a Secret fail");
        rule.on(Kind::of::<Secret>(), "get").when(When::OnRequest)
    }

    /// The rule for kinds whose single objects are read only through their stores.
    pub fn reads_through_stores(kinds: &[Kind]) -> Self {
        let mut rule = Self::new(Need::Optional, "each object is listed by name instead");
        for kind in kinds {
            rule = rule.on(*kind, "get");
        }
        rule
    }

    /// The rule for patching the status of `kind`.
    pub fn status(need: Need, kind: Kind, consequence: &'static str) -> Self {
        let permissions = vec![Permission::new("patch", kind).on_status()];
        Self { permissions, accepts_update: kind.is_custom, ..Self::new(need, consequence) }
    }

    /// Adds `verbs`, which are separated by spaces, on `kind`.
    #[must_use]
    pub fn on(mut self, kind: Kind, verbs: &'static str) -> Self {
        self.permissions.extend(verbs.split(' ').map(|verb| Permission::new(verb, kind)));
        self
    }

    /// Says which deployments use the rule.
    #[must_use]
    pub fn when(self, when: When) -> Self {
        Self { when, ..self }
    }

    /// Says where the rule must hold.
    #[must_use]
    pub fn within(self, scope: Scope) -> Self {
        Self { scope, ..self }
    }

    /// Takes `watch` out into a rule of its own, because an informer works without it.
    pub(crate) fn split_off_watches(&mut self) -> Option<Self> {
        let permissions: Vec<_> = self.permissions.extract_if(.., |permission| permission.verb == "watch").collect();
        let need = self.need.max(Need::Optional);
        (!permissions.is_empty()).then_some(Self { permissions, need, consequence: Self::POLLS, ..*self })
    }
}
