//! One object as the API server sent it.

use std::borrow::Cow;

use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};

use crate::cluster::{Key, ObjectMeta, ResourceVersion, api::error::ApiError};

/// The limit on one object in a reply. etcd stores 1.5 MiB by default, and JSON's escapes can take six times as much.
pub const MAX_OBJECT_BYTES: usize = 32 << 20;

/// An object that is not decoded yet. It has no `Debug`, because it may be a Secret.
pub struct Encoded<'a>(Cow<'a, [u8]>);

impl<'a> Encoded<'a> {
    pub(crate) fn json(bytes: impl Into<Cow<'a, [u8]>>) -> Self {
        Self(bytes.into())
    }

    pub(crate) fn to_static(&self) -> Encoded<'static> {
        Encoded(Cow::Owned(self.0.to_vec()))
    }

    /// Decodes the fields that `T` has.
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        Ok(serde_json::from_slice(&self.0)?)
    }

    /// Decodes only the `metadata`, which may succeed where the rest does not.
    pub fn meta(&self) -> Result<ObjectMeta, ApiError> {
        #[derive(Deserialize)]
        struct AnyObject {
            metadata: ObjectMeta,
        }
        Ok(self.decode::<AnyObject>()?.metadata)
    }

    /// Decodes only the namespace, name and version, which may succeed where the other `metadata` does not.
    pub(crate) fn identity(&self) -> Result<(Key, ResourceVersion), ApiError> {
        #[derive(Deserialize)]
        struct AnyObject {
            metadata: Identity,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Identity {
            #[serde(default)]
            namespace: String,
            #[serde(default)]
            name: String,
            resource_version: ResourceVersion,
        }
        let Identity { namespace, name, resource_version } = self.decode::<AnyObject>()?.metadata;
        Ok((Key::new(&namespace, &name), resource_version))
    }

    /// Whether the object is deleted, and neither a finalizer nor a grace period, such as a Pod's, keeps it.
    pub(crate) fn is_finalized(&self) -> bool {
        #[derive(Deserialize)]
        struct AnyObject {
            metadata: Lifecycle,
        }
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Lifecycle {
            deletion_timestamp: Option<IgnoredAny>,
            deletion_grace_period_seconds: i64,
            finalizers: Vec<IgnoredAny>,
        }
        let Ok(AnyObject { metadata }) = self.decode() else { return false };
        metadata.deletion_timestamp.is_some()
            && metadata.deletion_grace_period_seconds == 0
            && metadata.finalizers.is_empty()
    }
}

/// Fails once the bytes that are held for one object pass the limit.
pub fn check_size(bytes: usize) -> Result<(), ApiError> {
    if bytes > MAX_OBJECT_BYTES {
        return Err(ApiError::Undecodable(format!("an object is larger than {} MiB", MAX_OBJECT_BYTES >> 20)));
    }
    Ok(())
}
