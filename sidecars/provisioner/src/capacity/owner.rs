//! Finds the object that is to own the CSIStorageCapacity objects, so that they go when the driver does.

use k8s_openapi::{Resource, api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::OwnerReference};
use outrigger_common::cluster::{
    Key, ObjectMeta,
    api::{Api, ApiError},
};
use serde::Deserialize;

#[derive(Debug, thiserror::Error)]
pub enum OwnerError {
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error("the {kind} {name:?} does not exist")]
    NotFound { kind: String, name: String },
    #[error("the {kind} {name:?} has no controller")]
    NoController { kind: String, name: String },
}

impl OwnerError {
    /// Whether the error can go away with no change to the flags or the pod: the API server is away, or forbids.
    pub fn is_temporary(&self) -> bool {
        match self {
            Self::Api(ApiError::BadRequest(_)) | Self::NotFound { .. } | Self::NoController { .. } => false,
            Self::Api(_) => true,
        }
    }
}

#[derive(Deserialize)]
struct PartialObjectMetadata {
    metadata: ObjectMeta,
}

/// Follows `level` controller references up from the pod. The last owner is not read, so it needs no permission.
pub async fn find(api: &Api, pod: &Key, level: i32) -> Result<OwnerReference, OwnerError> {
    let mut owner = OwnerReference {
        api_version: Pod::API_VERSION.into(),
        kind: Pod::KIND.into(),
        name: pod.name().into(),
        ..OwnerReference::default()
    };
    if level == 0 {
        owner.uid = read(api, pod.namespace(), &owner).await?.uid;
    }
    for _ in 0..level {
        let references = read(api, pod.namespace(), &owner).await?.owner_references;
        match references.into_iter().find(|reference| reference.controller == Some(true)) {
            Some(controller) => owner = controller,
            None => return Err(OwnerError::NoController { kind: owner.kind, name: owner.name }),
        }
    }
    // To set `blockOwnerDeletion` can need a permission on the owner, which the stock role lacks.
    Ok(OwnerReference { controller: Some(true), block_owner_deletion: None, ..owner })
}

async fn read(api: &Api, namespace: &str, reference: &OwnerReference) -> Result<ObjectMeta, OwnerError> {
    let OwnerReference { api_version, kind, name, .. } = reference;
    match api.get_by_reference(api_version, kind, &Key::new(namespace, name)).await? {
        Some(object) => Ok(object.decode::<PartialObjectMetadata>()?.metadata),
        None => Err(OwnerError::NotFound { kind: kind.clone(), name: name.clone() }),
    }
}
