//! Works out what a service account may do, and writes the roles that it lacks.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::rbac::v1::PolicyRule;
use kube::core::{Selector, SelectorExt};
use outrigger_common::cluster::api::{Access, Permission, Rule, Scope};
use serde_json::{Value, json};

use super::manifests::{Binding, Manifests, Reference, Role};

const GROUP: &str = "rbac.authorization.k8s.io";

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Account {
    pub namespace: String,
    pub name: String,
}

pub struct Grants<'a> {
    /// Each with the namespace in which it holds, which is empty for all.
    rules: Vec<(&'a str, &'a PolicyRule)>,
    is_admin: bool,
    /// Why the account may have more rights than the manifests show.
    pub doubt: Option<String>,
}

impl<'a> Grants<'a> {
    pub fn of(manifests: &'a Manifests, account: &Account) -> Self {
        let mut grants = Self { rules: Vec::new(), is_admin: false, doubt: None };
        let mut is_bound = false;
        for binding in &manifests.bindings {
            let namespace = if binding.kind == "RoleBinding" { manifests.namespace_of(&binding.metadata) } else { "" };
            if !binding.subjects.iter().any(|subject| account.is(subject, namespace)) {
                continue;
            }
            is_bound = true;
            let Reference { kind, name, .. } = &binding.role_ref;
            match role_of(manifests, binding, namespace) {
                Some(role) => grants.rules.extend(rules_of(manifests, role).map(|rule| (namespace, rule))),
                None if name == "cluster-admin" && namespace.is_empty() => grants.is_admin = true,
                None if manifests.has_all_roles => {}
                None => grants.doubt = Some(format!("is bound to the {kind} {name}, which is not in the input")),
            }
        }
        if !is_bound && !manifests.has_all_roles {
            grants.doubt = Some("has no binding in the input".into());
        }
        grants
    }

    /// Whether the account has `access`, which `needed` calls for.
    pub fn allow(&self, access: &Access, needed: &Rule) -> bool {
        let permission = &access.permission;
        // A rule that is limited to some names will do only for the election, which uses one.
        let uses_one_name = needed.scope == Scope::Election;
        let has = |list: &[String], item: &str| list.iter().any(|it| it == "*" || it == item);
        let any_subresource = permission.resource.split_once('/').map(|(_, subresource)| format!("*/{subresource}"));
        let allows = |rule: &PolicyRule| {
            let resources = rule.resources.as_deref().unwrap_or_default();
            let is_unlimited = rule.resource_names.as_ref().is_none_or(Vec::is_empty);
            let may_update_instead = needed.accepts_update && has(&rule.verbs, "update");
            (has(&rule.verbs, permission.verb) || may_update_instead)
                && has(rule.api_groups.as_deref().unwrap_or_default(), &permission.group)
                && (has(resources, &permission.resource)
                    || any_subresource.as_ref().is_some_and(|it| resources.contains(it)))
                && (is_unlimited || uses_one_name && permission.verb != "create")
        };
        let applies = |namespace: &str| namespace.is_empty() || namespace == access.namespace;
        self.is_admin || self.rules.iter().any(|(namespace, rule)| applies(namespace) && allows(rule))
    }
}

impl Account {
    fn is(&self, subject: &Reference, binding_namespace: &str) -> bool {
        let Self { namespace, name } = self;
        match subject.kind.as_str() {
            "ServiceAccount" => {
                subject.name == *name
                    && namespace == if subject.namespace.is_empty() { binding_namespace } else { &subject.namespace }
            }
            "User" => subject.name == format!("system:serviceaccount:{namespace}:{name}"),
            "Group" => {
                ["system:authenticated", "system:serviceaccounts", &format!("system:serviceaccounts:{namespace}")]
                    .contains(&subject.name.as_str())
            }
            _ => false,
        }
    }

    /// The roles and bindings that grant `missing`.
    pub fn objects_for(&self, missing: &BTreeSet<Access>) -> Vec<Value> {
        let mut verbs = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
        for Access { permission: Permission { verb, group, resource }, namespace, .. } in missing {
            verbs.entry(namespace.as_str()).or_default().entry((group, resource)).or_default().push(verb);
        }
        let mut objects = Vec::new();
        for (namespace, rules) in verbs {
            let rule =
                |((group, resource), verbs)| json!({"apiGroups": [group], "resources": [resource], "verbs": verbs});
            let rules: Value = rules.into_iter().map(rule).collect();
            // Applying a role replaces one of the same name, which may hold the rules that an earlier run added.
            let name = format!("{}-{}-outrigger-{:08x}", self.namespace, self.name, checksum(&rules.to_string()));
            let (kind, metadata) = match namespace {
                "" => ("ClusterRole", json!({"name": name})),
                _ => ("Role", json!({"name": name, "namespace": namespace})),
            };
            let version = format!("{GROUP}/v1");
            objects.push(json!({"apiVersion": version, "kind": kind, "metadata": metadata, "rules": rules}));
            objects.push(json!({
                "apiVersion": version,
                "kind": format!("{kind}Binding"),
                "metadata": metadata,
                "roleRef": {"apiGroup": GROUP, "kind": kind, "name": name},
                "subjects": [{"kind": "ServiceAccount", "name": self.name, "namespace": self.namespace}],
            }));
        }
        objects
    }
}

fn checksum(text: &str) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(text.as_bytes());
    crc.sum()
}

/// Of two roles with one name, the later one is what applying them leaves.
fn role_of<'a>(manifests: &'a Manifests, binding: &Binding, namespace: &str) -> Option<&'a Role> {
    manifests.roles.iter().rev().find(|role| {
        (&role.kind, &role.metadata.name) == (&binding.role_ref.kind, &binding.role_ref.name)
            && (role.kind == "ClusterRole" || manifests.namespace_of(&role.metadata) == namespace)
    })
}

/// A role's own rules, and those of each `ClusterRole` that it aggregates.
fn rules_of<'a>(manifests: &'a Manifests, role: &'a Role) -> impl Iterator<Item = &'a PolicyRule> {
    let selectors = role.aggregation_rule.iter().flat_map(|it| it.cluster_role_selectors.iter().flatten());
    let selectors: Vec<_> = selectors.filter_map(|selector| Selector::try_from(selector.clone()).ok()).collect();
    let is_aggregated = move |other: &&Role| {
        let labels = || other.metadata.labels.iter().map(|(key, value)| (key.clone(), value.0.clone())).collect();
        other.kind == "ClusterRole" && selectors.iter().any(|selector| selector.matches(&labels()))
    };
    std::iter::once(role).chain(manifests.roles.iter().filter(is_aggregated)).flat_map(|role| &role.rules)
}
