//! A class's secret parameters, and the templates in them.

use anyhow::{Context, bail, ensure};
use outrigger_common::cluster::{Key, StringMap, secrets::SecretRef};
use serde::{Deserialize, Serialize};

/// A stem of the current keys, and of the deprecated ones.
type Stem = (&'static str, Option<&'static str>);

const PROVISIONER: Stem = ("provisioner-secret", Some("csiProvisionerSecret"));
const FALLBACK: Stem = ("secret", None);
/// In the order of the fields of [`Secrets`].
const STEMS: [Stem; 7] = [
    PROVISIONER,
    ("controller-publish-secret", Some("csiControllerPublishSecret")),
    ("controller-expand-secret", None),
    ("controller-modify-secret", None),
    ("node-stage-secret", Some("csiNodeStageSecret")),
    ("node-publish-secret", Some("csiNodePublishSecret")),
    ("node-expand-secret", None),
];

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
        let [
            provisioner,
            controller_publish,
            controller_expand,
            controller_modify,
            node_stage,
            node_publish,
            node_expand,
        ] = STEMS.map(|stem| reference(stem, parameters, names));
        Ok(Self {
            provisioner: provisioner?,
            controller_publish: controller_publish?,
            controller_expand: controller_expand?,
            controller_modify: controller_modify?,
            node_stage: node_stage?,
            node_publish: node_publish?,
            node_expand: node_expand?,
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

pub fn is_parameter(key: &str) -> bool {
    STEMS
        .into_iter()
        .chain([FALLBACK])
        .any(|(stem, _)| ["name", "namespace"].into_iter().any(|half| key == current_key(stem, half)))
}

fn current_key(stem: &str, half: &str) -> String {
    format!("csi.storage.k8s.io/{stem}-{half}")
}

fn reference(stem: Stem, parameters: &StringMap, names: &Names) -> anyhow::Result<Option<SecretRef>> {
    let resolve = || {
        let Some((name, namespace)) = templates(stem, parameters)
            .transpose()
            .or_else(|| templates(FALLBACK, parameters).transpose())
            .transpose()?
        else {
            return Ok(None);
        };
        // A claim's author chooses its name and annotations, so those must not choose the namespace.
        let trusted = |token: &str| match token {
            "pv.name" => Some(names.volume),
            "pvc.namespace" => Some(names.claim.namespace()),
            _ => None,
        };
        let any = |token: &str| match token.strip_prefix("pvc.annotations['").and_then(|rest| rest.strip_suffix("']")) {
            Some(key) => names.annotations.get(key).map(String::as_str),
            None => trusted(token).or((token == "pvc.name").then(|| names.claim.name())),
        };
        let (name, namespace) = (expand(name, any)?, expand(namespace, trusted)?);
        ensure!(namespace.len() <= 63 && is_dns_label(&namespace), "{namespace:?} is not a valid namespace");
        ensure!(name.len() <= 253 && name.split('.').all(is_dns_label), "{name:?} is not a valid Secret name");
        Ok(Some(SecretRef { name, namespace }))
    };
    resolve().with_context(|| format!("bad {} in the class", stem.0))
}

fn templates((stem, deprecated): Stem, parameters: &StringMap) -> anyhow::Result<Option<(&str, &str)>> {
    let half = |current, old| {
        let old = deprecated.and_then(|stem| parameters.get(&format!("{stem}{old}")));
        match (parameters.get(&current_key(stem, current)), old) {
            (Some(_), Some(_)) => bail!("its {current} is given in both the current and the deprecated spelling"),
            (Some(value), None) | (None, Some(value)) if value.is_empty() => bail!("its {current} is empty"),
            (current, old) => Ok(current.or(old).map(String::as_str)),
        }
    };
    let (name, namespace) = (half("name", "Name")?, half("namespace", "Namespace")?);
    ensure!(name.is_some() == namespace.is_some(), "its name and its namespace must be given together");
    Ok(name.zip(namespace))
}

fn expand<'a>(template: &str, value_of: impl Fn(&str) -> Option<&'a str>) -> anyhow::Result<String> {
    let (mut text, mut rest) = (String::new(), template);
    while let Some((plain, after)) = rest.split_once('$') {
        let braced = after.strip_prefix('{').and_then(|inner| inner.split_once('}'));
        let (token, after) =
            braced.with_context(|| format!("{template:?} has a $ that does not start a ${{token}}"))?;
        text.extend([
            plain,
            value_of(token).with_context(|| format!("{template:?} has the invalid or unset token {token:?}"))?,
        ]);
        rest = after;
    }
    Ok(text + rest)
}

fn is_dns_label(text: &str) -> bool {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    !text.is_empty() && text.chars().all(allowed) && !text.starts_with('-') && !text.ends_with('-')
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
