//! One object as the API server sent it.

use std::borrow::Cow;

use http::{HeaderMap, header};
use serde::{Deserialize, de::DeserializeOwned};

use crate::cluster::{
    Key, Object, ObjectMeta, ResourceVersion,
    api::error::ApiError,
    decode_json,
    protobuf::{Decode, Value},
};

/// The limit on one object in a reply. etcd stores 1.5 MiB by default, and JSON's escapes can take six times as much.
pub const MAX_OBJECT_BYTES: usize = 32 << 20;
/// A protobuf body starts with this. An envelope follows, which names the kind and holds the object.
pub const PREFIX: &[u8] = b"k8s\0";
/// The tag of the object in the envelope.
pub const ENVELOPE_RAW: u32 = 2;
/// The tag of `metadata` in every kind.
const METADATA: u32 = 1;

/// The encoding that a reply has, whichever was asked for. Custom resources and some proxies give only JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Also stands for any content type that is not protobuf.
    Json,
    /// Kubernetes' own framing around protobuf messages.
    Protobuf,
}

impl Format {
    pub(crate) fn of(headers: &HeaderMap) -> Self {
        let content_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let media_type = content_type.split(';').next().unwrap_or_default().trim();
        if media_type.eq_ignore_ascii_case("application/vnd.kubernetes.protobuf") { Self::Protobuf } else { Self::Json }
    }
}

/// An object that is not decoded yet. It has no `Debug`, because it may be a Secret.
pub struct Encoded<'a> {
    format: Format,
    bytes: Cow<'a, [u8]>,
}

impl<'a> Encoded<'a> {
    pub(crate) fn json(bytes: impl Into<Cow<'a, [u8]>>) -> Self {
        Self::bare(Format::Json, bytes)
    }

    /// An object without an envelope, as a list holds it.
    pub(super) fn bare(format: Format, bytes: impl Into<Cow<'a, [u8]>>) -> Self {
        Self { format, bytes: bytes.into() }
    }

    /// The object in a whole reply, or in a watch event.
    pub(crate) fn from_body(format: Format, body: &'a [u8]) -> Result<Self, ApiError> {
        let bytes = match (format, body.strip_prefix(PREFIX)) {
            (Format::Json, _) => body,
            (Format::Protobuf, Some(envelope)) => Value::Bytes(envelope).field(ENVELOPE_RAW)?.bytes()?,
            (Format::Protobuf, None) => return Err(ApiError::Undecodable("the protobuf lacks its prefix".into())),
        };
        Ok(Self::bare(format, bytes))
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn to_static(&self) -> Encoded<'static> {
        Encoded::bare(self.format, self.bytes.to_vec())
    }

    /// Decodes the fields that `T` has, from the reply to a request for JSON.
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        match self.format {
            Format::Json => Ok(decode_json(&self.bytes)?),
            Format::Protobuf => Err(ApiError::Undecodable("it is protobuf, where JSON was asked for".into())),
        }
    }

    /// Decodes the fields that `O` has, from the reply to a request for JSON or for [`Object::ACCEPT`].
    pub fn object<O: Object>(&self) -> Result<O, ApiError> {
        match (self.format, O::FROM_PROTOBUF) {
            (Format::Protobuf, Some(decode)) => Ok(decode(Value::Bytes(&self.bytes))?),
            _ => self.decode(),
        }
    }

    /// Decodes only the `metadata`, which may succeed where the rest does not.
    pub fn meta(&self) -> Result<ObjectMeta, ApiError> {
        self.metadata()
    }

    /// Decodes only the namespace, name and version, which may succeed where the other `metadata` does not.
    pub(crate) fn identity(&self) -> Result<(Key, ResourceVersion), ApiError> {
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Identity {
            namespace: String,
            name: String,
            resource_version: ResourceVersion,
        }
        crate::tags!(Identity { name: 1, namespace: 3, resource_version: 6 });
        let Identity { namespace, name, resource_version } = self.metadata()?;
        if resource_version == ResourceVersion::default() {
            return Err(ApiError::Undecodable("an object has no resourceVersion".into()));
        }
        Ok((Key::new(&namespace, &name), resource_version))
    }

    /// Whether the object is deleted, and neither a finalizer nor a grace period, such as a Pod's, keeps it.
    pub(crate) fn is_fully_deleted(&self) -> bool {
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Lifecycle {
            deletion_timestamp: Option<jiff::Timestamp>,
            deletion_grace_period_seconds: i64,
            finalizers: Vec<String>,
        }
        crate::tags!(Lifecycle { deletion_timestamp: 9, deletion_grace_period_seconds: 10, finalizers: 14 });
        self.metadata().is_ok_and(|it: Lifecycle| {
            it.deletion_timestamp.is_some() && it.deletion_grace_period_seconds == 0 && it.finalizers.is_empty()
        })
    }

    /// Decodes the object as a `Status`.
    pub(crate) fn status(&self) -> Result<kube::core::Status, ApiError> {
        match self.format {
            Format::Json => self.decode(),
            Format::Protobuf => Ok(Decode::decode(Value::Bytes(&self.bytes))?),
        }
    }

    fn metadata<M: DeserializeOwned + Decode>(&self) -> Result<M, ApiError> {
        #[derive(Deserialize)]
        struct AnyObject<M> {
            metadata: M,
        }
        match self.format {
            Format::Json => Ok(self.decode::<AnyObject<M>>()?.metadata),
            Format::Protobuf => Ok(M::decode(Value::Bytes(&self.bytes).field(METADATA)?)?),
        }
    }
}

/// Fails once the bytes that are held for one object pass the limit.
pub fn check_size(bytes: usize) -> Result<(), ApiError> {
    if bytes > MAX_OBJECT_BYTES {
        return Err(ApiError::Undecodable(format!("an object is larger than {} MiB", MAX_OBJECT_BYTES >> 20)));
    }
    Ok(())
}
