//! Secrets for CSI calls. They are read for each call and never cached or printed.

use std::fmt;

use anyhow::{Context, ensure};
use k8s_openapi::api::core::v1 as core;
use serde::{Deserialize, Serialize};

use super::{
    Key, Kind, StringMap,
    api::{Api, ApiError, Encoded},
    non_empty,
};

/// Names a Secret.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct SecretRef {
    pub name: String,
    pub namespace: String,
}

crate::tags!(SecretRef { name: 1, namespace: 2 });

impl From<SecretRef> for core::SecretReference {
    fn from(SecretRef { name, namespace }: SecretRef) -> Self {
        Self { name: non_empty(name), namespace: non_empty(namespace) }
    }
}

impl SecretRef {
    /// A reference only if both halves are there and not empty.
    pub fn from_pair(map: &StringMap, name_key: &str, namespace_key: &str) -> Option<Self> {
        let half = |key| map.get(key).filter(|value| !value.is_empty()).cloned();
        Some(Self { name: half(name_key)?, namespace: half(namespace_key)? })
    }

    /// Replaces each `${token}` in a class's templates, by what that half's function gives for the token.
    pub fn from_templates<'a>(
        name: &str,
        name_tokens: impl Fn(&str) -> Option<&'a str>,
        namespace: &str,
        namespace_tokens: impl Fn(&str) -> Option<&'a str>,
    ) -> anyhow::Result<Self> {
        let (name, namespace) = (expand(name, name_tokens)?, expand(namespace, namespace_tokens)?);
        ensure!(namespace.len() <= 63 && is_dns_label(&namespace), "{namespace:?} is not a valid namespace");
        ensure!(name.len() <= 253 && name.split('.').all(is_dns_label), "{name:?} is not a valid Secret name");
        Ok(Self { name, namespace })
    }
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

impl fmt::Display for SecretRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// A Secret's content. It has neither `Debug` nor `Display`, and can only move into a request.
#[derive(Clone, Default)]
pub struct Secret {
    uid: String,
    data: StringMap,
}

/// Why a Secret cannot go into a request.
#[derive(Clone, Debug, thiserror::Error)]
pub enum SecretError {
    /// It does not exist.
    #[error("Secret {0} not found")]
    Missing(SecretRef),
    /// The request for it failed.
    #[error("cannot read Secret {0}: {1}")]
    Unreadable(SecretRef, ApiError),
    /// Its content is not text.
    #[error("cannot use Secret {0}: {1}")]
    Unusable(SecretRef, String),
}

impl SecretError {
    /// Whether the Secret is missing or forbidden, as opposed to a failure that says nothing about it.
    pub fn is_out_of_reach(&self) -> bool {
        match self {
            Self::Missing(_) | Self::Unreadable(_, ApiError::BadRequest(_)) => true,
            Self::Unreadable(_, error) => error.is_forbidden(),
            Self::Unusable(..) => false,
        }
    }
}

impl Secret {
    /// No reference gives an empty secret.
    pub async fn read(api: &Api, reference: Option<&SecretRef>) -> Result<Self, SecretError> {
        let Some(reference) = reference else { return Ok(Self::default()) };
        match api.get_raw(Kind::of::<core::Secret>(), &Key::new(&reference.namespace, &reference.name)).await {
            Ok(Some(reply)) => Self::decode(&reply).map_err(|why| SecretError::Unusable(reference.clone(), why)),
            Ok(None) => Err(SecretError::Missing(reference.clone())),
            Err(error) => Err(SecretError::Unreadable(reference.clone(), error)),
        }
    }

    /// The errors are ours, because the parser's own quote what they could not read.
    fn decode(reply: &Encoded) -> Result<Self, String> {
        let stored: core::Secret = reply.decode().map_err(|_| "it does not decode")?;
        let mut data = StringMap::new();
        for (key, value) in stored.data.unwrap_or_default() {
            let Ok(text) = String::from_utf8(value.0) else {
                return Err(format!("the value of {key:?} is not UTF-8 text, which CSI requires"));
            };
            data.insert(key, text);
        }
        Ok(Self { uid: stored.metadata.uid.unwrap_or_default(), data })
    }

    /// The Secret's UID, which only those who may read it can know.
    pub fn uid(&self) -> &str {
        &self.uid
    }

    /// The content, as the `secrets` of a CSI request.
    pub fn into_request_field(self) -> StringMap {
        self.data
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(data: &str) -> Result<StringMap, String> {
        let json = format!(r#"{{"metadata": {{}}, "data": {data}}}"#);
        Secret::decode(&Encoded::json(json.as_bytes())).map(Secret::into_request_field)
    }

    #[test]
    fn values_are_decoded_and_errors_do_not_quote_them() {
        assert_eq!(
            decode(r#"{"a": "aGk=", "b": null}"#).unwrap(),
            [("a".into(), "hi".into()), ("b".into(), String::new())].into()
        );
        assert_eq!(decode(r#""canary""#).unwrap_err(), "it does not decode");
        assert_eq!(
            decode(r#"{"a": "/w=="}"#).unwrap_err(),
            r#"the value of "a" is not UTF-8 text, which CSI requires"#
        );
    }
}
