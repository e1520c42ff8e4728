//! What all API objects have.

use std::{
    collections::BTreeMap,
    fmt,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    sync::Arc,
};

use jiff::Timestamp;
use k8s_openapi::{ClusterResourceScope, NamespaceResourceScope, Resource, apimachinery::pkg::apis::meta::v1 as meta};
use serde::{Deserialize, Deserializer, Serialize, de::DeserializeOwned};

use super::protobuf::{self, Decode, Value};

/// Labels, annotations, parameters and the like.
pub type StringMap = BTreeMap<String, String>;

/// Where the API server serves one kind of object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind {
    /// The group and version, such as `storage.k8s.io/v1`.
    pub api_version: &'static str,
    /// The name in an object's `kind`.
    pub name: &'static str,
    /// The resource, as URLs and RBAC rules name it.
    pub plural: &'static str,
    /// Whether its objects live in namespaces.
    pub namespaced: bool,
    /// Whether a `CustomResourceDefinition` defines it. Such a kind takes no strategic merge patch.
    pub is_custom: bool,
}

/// Tells a k8s-openapi scope's meaning at compile time.
pub trait Scope {
    /// Whether the objects live in namespaces.
    const NAMESPACED: bool;
}

impl Scope for NamespaceResourceScope {
    const NAMESPACED: bool = true;
}

impl Scope for ClusterResourceScope {
    const NAMESPACED: bool = false;
}

impl Kind {
    /// The built-in kind of a k8s-openapi type.
    pub const fn of<K: Resource<Scope: Scope>>() -> Self {
        Self {
            api_version: K::API_VERSION,
            name: K::KIND,
            plural: K::URL_PATH_SEGMENT,
            namespaced: K::Scope::NAMESPACED,
            is_custom: false,
        }
    }

    /// A namespaced custom resource.
    pub const fn namespaced(api_version: &'static str, name: &'static str, plural: &'static str) -> Self {
        Self { api_version, name, plural, namespaced: true, is_custom: true }
    }

    /// A cluster-scoped custom resource.
    pub const fn cluster_scoped(api_version: &'static str, name: &'static str, plural: &'static str) -> Self {
        Self { api_version, name, plural, namespaced: false, is_custom: true }
    }

    /// The API group, which is empty for the core kinds.
    pub fn group(&self) -> &'static str {
        self.api_version.rsplit_once('/').map_or("", |(group, _)| group)
    }
}

/// The form in which a client asks for objects. Each of them allows JSON as the answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accept {
    /// Whole objects as JSON, which is the only form that can be edited and written back.
    Json,
    /// Whole objects as protobuf, which costs both sides less. Only built-in kinds have it.
    Protobuf,
    /// Only the `metadata` of each object, as protobuf. Every kind has it.
    Metadata,
}

/// Decodes an object from protobuf.
pub type FromProtobuf<O> = fn(Value) -> Result<O, protobuf::Error>;

/// The fields of one kind that a reader needs. The rest are skipped while parsing.
pub trait Object: DeserializeOwned {
    /// Where such objects are served.
    const KIND: Kind;
    /// The cheapest form that has these fields.
    const ACCEPT: Accept = Accept::Json;
    /// Needed unless [`Self::ACCEPT`] is JSON.
    const FROM_PROTOBUF: Option<FromProtobuf<Self>> = None;

    /// The object's `metadata`.
    fn meta(&self) -> &ObjectMeta;
}

/// Implements [`Object`] for a struct with a `metadata` field.
///
/// If an [`Accept`] is given, the struct must also have [`tags!`](crate::tags).
#[macro_export]
macro_rules! object {
    ($type:ty, $kind:expr $(, Accept::$accept:ident)?) => {
        impl $crate::cluster::Object for $type {
            const KIND: $crate::cluster::Kind = $kind;
            $(
                const ACCEPT: $crate::cluster::Accept = $crate::cluster::Accept::$accept;
                const FROM_PROTOBUF: Option<$crate::cluster::FromProtobuf<Self>> =
                    Some(<Self as $crate::cluster::protobuf::Decode>::decode);
            )?
            fn meta(&self) -> &$crate::cluster::ObjectMeta {
                &self.metadata
            }
        }
    };
}

/// The part of an object's `metadata` that is in use.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct ObjectMeta {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub resource_version: ResourceVersion,
    pub creation_timestamp: Option<Timestamp>,
    pub deletion_timestamp: Option<Timestamp>,
    pub finalizers: Vec<String>,
    pub labels: StringMap,
    pub annotations: StringMap,
    pub owner_references: Vec<meta::OwnerReference>,
}

crate::tags!(ObjectMeta {
    name: 1,
    namespace: 3,
    uid: 5,
    resource_version: 6,
    creation_timestamp: 8,
    deletion_timestamp: 9,
    labels: 11,
    annotations: 12,
    owner_references: 13,
    finalizers: 14
});
crate::tags!(meta::OwnerReference { kind: 1, name: 3, uid: 4, api_version: 5, controller: 6, block_owner_deletion: 7 });

impl ObjectMeta {
    /// The object's key in a store.
    pub fn key(&self) -> Key {
        Key::new(&self.namespace, &self.name)
    }

    /// Whether the object has been deleted, and only waits for its finalizers.
    pub fn is_deleting(&self) -> bool {
        self.deletion_timestamp.is_some()
    }

    /// Whether the object has the finalizer `name`.
    pub fn has_finalizer(&self, name: &str) -> bool {
        self.finalizers.iter().any(|finalizer| finalizer == name)
    }

    /// The value of the annotation `key`.
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(String::as_str)
    }
}

/// A `resourceVersion`. Within one kind a larger one is newer; versions of two kinds cannot be compared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ResourceVersion(pub u64);

impl ResourceVersion {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse().map(Self).map_err(|_| format!("resourceVersion {text:?} is not a number"))
    }
}

impl fmt::Display for ResourceVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Serialize for ResourceVersion {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for ResourceVersion {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::parse(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

impl Decode for ResourceVersion {
    fn decode(value: Value) -> Result<Self, protobuf::Error> {
        Self::parse(&String::decode(value)?).map_err(protobuf::Error::Value)
    }
}

/// `namespace/name`, or the bare name of a cluster-scoped object. Clones share the text.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(Arc<str>);

impl Key {
    /// An empty `namespace` stands for a cluster-scoped object.
    pub fn new(namespace: &str, name: &str) -> Self {
        if namespace.is_empty() { name.into() } else { Self(format!("{namespace}/{name}").into()) }
    }

    /// The key as it is printed.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Empty for a cluster-scoped object.
    pub fn namespace(&self) -> &str {
        self.0.split_once('/').map_or("", |(namespace, _)| namespace)
    }

    /// The part after the namespace.
    pub fn name(&self) -> &str {
        self.0.split_once('/').map_or(&self.0, |(_, name)| name)
    }
}

impl From<&str> for Key {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl std::borrow::Borrow<str> for Key {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Stands in for a value that is only ever compared. It is not stable between releases, so it is never stored.
pub fn fingerprint(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

/// For lists that Go writes as `null` when they are empty.
pub fn null_as_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(from: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

/// For the optional fields of k8s-openapi's types, so that an empty value is left out as Go leaves it out.
pub fn non_empty<T: Default + PartialEq>(value: T) -> Option<T> {
    (value != T::default()).then_some(value)
}
