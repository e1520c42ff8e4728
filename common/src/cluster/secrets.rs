//! Secrets for CSI calls. They are read for each call and never cached or printed.

use std::fmt;

use base64::Engine;
use serde::{Deserialize, Serialize};

use super::{
    Key, Kind, Labels, Meta,
    api::{Api, ApiError},
};

const SECRET: Kind = Kind::namespaced("v1", "Secret", "secrets");

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct SecretRef {
    pub name: String,
    pub namespace: String,
}

impl SecretRef {
    /// A reference only if both halves are there and not empty.
    pub fn from_pair(labels: &Labels, name_key: &str, namespace_key: &str) -> Option<Self> {
        let half = |key| labels.get(key).filter(|value| !value.is_empty()).cloned();
        Some(Self { name: half(name_key)?, namespace: half(namespace_key)? })
    }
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
    data: Labels,
}

#[derive(Debug, thiserror::Error)]
pub enum SecretError {
    #[error("Secret {0} not found")]
    Missing(SecretRef),
    #[error("cannot read Secret {0}: {1}")]
    Unreadable(SecretRef, ApiError),
    #[error("cannot use Secret {0}: {1}")]
    Unusable(SecretRef, String),
}

impl Secret {
    /// No reference gives an empty secret.
    pub async fn read(api: &Api, reference: Option<&SecretRef>) -> Result<Self, SecretError> {
        let Some(reference) = reference else { return Ok(Self::default()) };
        match api.get_raw(SECRET, &Key::new(&reference.namespace, &reference.name)).await {
            Ok(Some(reply)) => Self::decode(&reply.0).map_err(|why| SecretError::Unusable(reference.clone(), why)),
            Ok(None) => Err(SecretError::Missing(reference.clone())),
            Err(error) => Err(SecretError::Unreadable(reference.clone(), error)),
        }
    }

    /// The errors are ours, because the parsers' own quote what they could not read.
    fn decode(json: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Stored {
            metadata: Meta,
            #[serde(default)]
            data: std::collections::BTreeMap<String, Option<String>>,
        }
        let stored: Stored = serde_json::from_slice(json).map_err(|_| "it does not decode")?;
        let data = stored.data.into_iter().map(|(key, encoded)| {
            let bytes = base64::engine::general_purpose::STANDARD.decode(encoded.unwrap_or_default()).ok();
            match bytes.and_then(|bytes| String::from_utf8(bytes).ok()) {
                Some(text) => Ok((key, text)),
                None => Err(format!("the value of {key:?} is not UTF-8 text, which CSI requires")),
            }
        });
        Ok(Self { uid: stored.metadata.uid, data: data.collect::<Result<_, _>>()? })
    }

    /// Known only to those who may read the Secret.
    pub fn uid(&self) -> &str {
        &self.uid
    }

    pub fn into_request_field(self) -> Labels {
        self.data
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(data: &str) -> Result<Labels, String> {
        Secret::decode(format!(r#"{{"metadata": {{}}, "data": {data}}}"#).as_bytes()).map(Secret::into_request_field)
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
