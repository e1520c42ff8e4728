//! A StorageClass's secret parameters, and the templates in them.

use anyhow::{Context, bail, ensure};
use outrigger_common::{
    cluster::{Key, StringMap, secrets::SecretRef},
    storage::RESERVED_PREFIX,
};
use serde::{Deserialize, Serialize};

/// The start of the two parameters that give one Secret's name and namespace.
#[derive(Clone, Copy)]
struct Prefix {
    /// As in `csi.storage.k8s.io/<current>-name`.
    current: &'static str,
    /// As in `<deprecated>Name`.
    deprecated: Option<&'static str>,
}

const PROVISIONER: Prefix = Prefix { current: "provisioner-secret", deprecated: Some("csiProvisionerSecret") };
const CONTROLLER_PUBLISH: Prefix =
    Prefix { current: "controller-publish-secret", deprecated: Some("csiControllerPublishSecret") };
const CONTROLLER_EXPAND: Prefix = Prefix { current: "controller-expand-secret", deprecated: None };
const CONTROLLER_MODIFY: Prefix = Prefix { current: "controller-modify-secret", deprecated: None };
const NODE_STAGE: Prefix = Prefix { current: "node-stage-secret", deprecated: Some("csiNodeStageSecret") };
const NODE_PUBLISH: Prefix = Prefix { current: "node-publish-secret", deprecated: Some("csiNodePublishSecret") };
const NODE_EXPAND: Prefix = Prefix { current: "node-expand-secret", deprecated: None };
/// It serves each call that has no Secret of its own.
const FALLBACK: Prefix = Prefix { current: "secret", deprecated: None };
const ALL: [Prefix; 8] = [
    PROVISIONER,
    CONTROLLER_PUBLISH,
    CONTROLLER_EXPAND,
    CONTROLLER_MODIFY,
    NODE_STAGE,
    NODE_PUBLISH,
    NODE_EXPAND,
    FALLBACK,
];

/// The Secret for each CSI call that takes one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Secrets {
    pub provisioner: Option<SecretRef>,
    pub controller_publish: Option<SecretRef>,
    pub controller_expand: Option<SecretRef>,
    pub controller_modify: Option<SecretRef>,
    pub node_stage: Option<SecretRef>,
    pub node_publish: Option<SecretRef>,
    pub node_expand: Option<SecretRef>,
}

/// What templates may refer to.
pub struct Names<'a> {
    pub volume: &'a str,
    pub claim: &'a Key,
    pub annotations: &'a StringMap,
}

impl Secrets {
    pub fn resolve(parameters: &StringMap, names: &Names) -> anyhow::Result<Self> {
        Ok(Self {
            provisioner: reference(PROVISIONER, parameters, names)?,
            controller_publish: reference(CONTROLLER_PUBLISH, parameters, names)?,
            controller_expand: reference(CONTROLLER_EXPAND, parameters, names)?,
            controller_modify: reference(CONTROLLER_MODIFY, parameters, names)?,
            node_stage: reference(NODE_STAGE, parameters, names)?,
            node_publish: reference(NODE_PUBLISH, parameters, names)?,
            node_expand: reference(NODE_EXPAND, parameters, names)?,
        })
    }

    #[must_use]
    pub fn provisioner_only(&self) -> Self {
        Self { provisioner: self.provisioner.clone(), ..Self::default() }
    }
}

pub fn for_provisioner(parameters: &StringMap, names: &Names) -> anyhow::Result<Option<SecretRef>> {
    reference(PROVISIONER, parameters, names)
}

/// The templates of the name and the namespace of the provisioner's Secret.
pub fn provisioner_secret_templates(parameters: &StringMap) -> anyhow::Result<Option<(&str, &str)>> {
    templates_or_fallback(PROVISIONER, parameters)
}

/// Whether `key` is one of the reserved parameters that name a Secret.
pub fn is_parameter(key: &str) -> bool {
    ALL.into_iter().any(|prefix| key == current_key(prefix, "name") || key == current_key(prefix, "namespace"))
}

fn current_key(prefix: Prefix, field: &str) -> String {
    format!("{RESERVED_PREFIX}{}-{field}", prefix.current)
}

fn reference(prefix: Prefix, parameters: &StringMap, names: &Names) -> anyhow::Result<Option<SecretRef>> {
    let resolve = || {
        let Some((name, namespace)) = templates_or_fallback(prefix, parameters)? else { return Ok(None) };
        // A claim's author chooses its name and annotations, so those must not choose the namespace.
        let trusted = |token: &str| match token {
            "pv.name" => Some(names.volume),
            "pvc.namespace" => Some(names.claim.namespace()),
            _ => None,
        };
        let any = |token: &str| match token.strip_prefix("pvc.annotations['").and_then(|rest| rest.strip_suffix("']")) {
            Some(key) => names.annotations.get(key).map(String::as_str),
            None if token == "pvc.name" => Some(names.claim.name()),
            None => trusted(token),
        };
        SecretRef::from_templates(name, any, namespace, trusted).map(Some)
    };
    resolve().with_context(|| format!("bad {} in the class", prefix.current))
}

fn templates_or_fallback(prefix: Prefix, parameters: &StringMap) -> anyhow::Result<Option<(&str, &str)>> {
    match templates(prefix, parameters)? {
        Some(own) => Ok(Some(own)),
        None => templates(FALLBACK, parameters),
    }
}

/// The templates of a Secret's name and namespace.
fn templates(prefix: Prefix, parameters: &StringMap) -> anyhow::Result<Option<(&str, &str)>> {
    let field = |current, old| {
        let old = prefix.deprecated.and_then(|start| parameters.get(&format!("{start}{old}")));
        match (parameters.get(&current_key(prefix, current)), old) {
            (Some(_), Some(_)) => bail!("its {current} is given in both the current and the deprecated spelling"),
            (Some(value), None) | (None, Some(value)) if value.is_empty() => bail!("its {current} is empty"),
            (current, old) => Ok(current.or(old).map(String::as_str)),
        }
    };
    let (name, namespace) = (field("name", "Name")?, field("namespace", "Namespace")?);
    ensure!(name.is_some() == namespace.is_some(), "its name and its namespace must be given together");
    Ok(name.zip(namespace))
}

#[cfg(test)]
mod tests {
    use outrigger_common::text::with_causes;

    use super::*;

    fn resolve(parameters: &[(&str, &str)]) -> Result<Secrets, String> {
        let key = |key: &str| if key.starts_with("csi") { key.into() } else { format!("csi.storage.k8s.io/{key}") };
        let parameters = parameters.iter().map(|(name, value)| (key(name), (*value).into())).collect();
        let annotations = [("team".into(), "blue".into()), ("trick".into(), "${pv.name}".into())].into();
        let names = Names { volume: "pv", claim: &"ns/data".into(), annotations: &annotations };
        Secrets::resolve(&parameters, &names).map_err(|error| with_causes(&*error))
    }

    #[test]
    fn each_use_takes_its_own_pair_or_the_fallback() {
        let secrets = resolve(&[
            ("secret-name", "all"),
            ("secret-namespace", "${pvc.namespace}"),
            ("csiNodeStageSecretName", "${pvc.name}.${pvc.annotations['team']}-${pv.name}"),
            ("node-stage-secret-namespace", "x-${pv.name}"),
        ])
        .unwrap();
        let shown = [secrets.node_stage, secrets.provisioner, secrets.controller_modify]
            .map(|secret| secret.unwrap().to_string());
        assert_eq!(shown, ["x-pv/data.blue-pv", "ns/all", "ns/all"]);
        assert_eq!(resolve(&[]), Ok(Secrets::default()));
    }

    #[test]
    fn a_bad_pair_is_refused_with_its_cause() {
        for (name, namespace, cause) in [
            ("", "ns", "its name is empty"),
            ("s", "${pvc.name}", "token \"pvc.name\""),
            ("s", "${pvc.annotations['team']}", "invalid or unset token"),
            ("${pvc.annotations['absent']}", "ns", "invalid or unset token"),
            ("${pvc.annotations['trick']}", "ns", "not a valid Secret name"),
            ("$word", "ns", "does not start a ${token}"),
            ("${pv.name", "ns", "does not start a ${token}"),
            ("Upper", "ns", "not a valid Secret name"),
            ("s", "a.b", "not a valid namespace"),
        ] {
            let error =
                resolve(&[("node-expand-secret-name", name), ("node-expand-secret-namespace", namespace)]).unwrap_err();
            assert!(error.starts_with("bad node-expand-secret") && error.contains(cause), "{error}");
        }
        assert!(resolve(&[("secret-name", "s")]).unwrap_err().contains("together"));
        assert!(
            resolve(&[("provisioner-secret-name", "s"), ("csiProvisionerSecretName", "s")])
                .unwrap_err()
                .contains("both")
        );
    }
}
