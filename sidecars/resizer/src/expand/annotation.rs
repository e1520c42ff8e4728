//! Removes the annotation of `AnnotateFsResize` from a PV once the kubelet has expanded the file system.

use std::sync::Arc;

use outrigger_common::{
    cluster::{
        Key,
        api::{ApiError, Subresource},
    },
    storage::PersistentVolumeClaim,
};
use serde_json::json;

use crate::{
    context::Context,
    records::{ClaimRecord, PRE_RESIZE_CAPACITY, VolumeRecord},
};

/// Makes no request unless a PV of the claim `key` has the annotation.
pub async fn remove_if_obsolete(context: &Context, key: &Key) -> Result<(), ApiError> {
    let Context { term, claims, volumes, .. } = context;
    if !volumes.has_any(key) {
        return Ok(());
    }
    // A stale claim can only show too small a capacity, which keeps the annotation. A settled claim is not cached.
    let claim = match claims.get(key.as_str()) {
        Some(claim) => Some(claim),
        None => term.api.get::<PersistentVolumeClaim>(key).await?.and_then(ClaimRecord::from).map(Arc::new),
    };
    let Some(claim) = claim else { return Ok(()) };
    let remove = |volume: &VolumeRecord| {
        (context.serves(&claim, volume) && is_obsolete(&claim, volume))
            .then(|| json!({"metadata": {"annotations": {PRE_RESIZE_CAPACITY: null}}}))
    };
    volumes.patch_with_retry(&term.api, &claim.volume, Subresource::None, remove).await.map(drop)
}

pub fn is_obsolete(claim: &ClaimRecord, volume: &VolumeRecord) -> bool {
    volume.pre_resize_claim.is_some() && volume.is_bound_to(&claim.uid) && claim.status.capacity >= volume.capacity
}
