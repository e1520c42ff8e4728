//! Deletes the CSIStorageCapacity objects that are no longer wanted.

use outrigger_common::cluster::{
    Key,
    api::Api,
    queue::Outcome,
    store::{SyncError, Versioned},
};

use super::{
    inventory::{Inventory, Survey},
    plan::{self, CleanupStep, Proofs},
};

/// Goes through all obsolete objects at once, so that they share one sync of the Nodes. One that fails stops no other.
pub async fn delete_obsolete(api: &Api, inventory: &Inventory) -> Outcome {
    let Survey { obsolete, .. } = inventory.survey();
    let (mut proofs, mut outcome) = (Proofs::default(), Outcome::Idle);
    for key in obsolete {
        if reconcile(api, inventory, &key, &mut proofs).await == Outcome::Retry {
            outcome = Outcome::Retry;
        }
    }
    outcome
}

async fn reconcile(api: &Api, inventory: &Inventory, key: &Key, proofs: &mut Proofs) -> Outcome {
    while let Some(Versioned { version, record }) = inventory.objects.versioned(key.as_str()) {
        match plan::cleanup(inventory.look_up(key, record.target.as_ref()), proofs) {
            CleanupStep::SyncClass(name) => {
                let proof = inventory.classes.sync(name).await;
                proofs.classes.insert(name.into(), proof.inspect_err(warn_of_sync).ok());
            }
            CleanupStep::SyncNodes => {
                let proof = inventory.nodes.sync_segments().await;
                proofs.segments = Some(proof.inspect_err(warn_of_sync).ok());
            }
            CleanupStep::SyncObjects => {
                let proof = inventory.objects.sync(|_| ()).await;
                proofs.objects = Some(proof.inspect_err(warn_of_sync).ok());
            }
            CleanupStep::Delete => {
                // The version guards an object that has been given another manager's labels.
                if let Err(error) = inventory.objects.delete(api, key, &record.uid, Some(version)).await {
                    tracing::warn!(capacity = %key, err = %error, "Cannot delete an obsolete CSIStorageCapacity");
                    return Outcome::Retry;
                }
                break;
            }
            CleanupStep::Keep => break,
            CleanupStep::Retry => return Outcome::Retry,
        }
    }
    Outcome::Idle
}

fn warn_of_sync(error: &SyncError) {
    tracing::warn!(err = %error, "Keeping the CSIStorageCapacity objects that may be obsolete");
}
