//! Deletes the CSIStorageCapacity objects that are no longer wanted.

use outrigger_common::cluster::{Key, api::Api, queue::Outcome, store::SyncError};

use super::{
    inventory::Inventory,
    plan::{self, CleanupStep, Proofs},
};

/// Goes through all obsolete objects at once, so that they share one sync of the Nodes. One that fails stops no other.
pub async fn delete_obsolete(api: &Api, inventory: &Inventory) -> Outcome {
    let (_, obsolete) = inventory.survey();
    let (mut proofs, mut outcome) = (Proofs::default(), Outcome::Idle);
    for key in obsolete {
        if reconcile(api, inventory, &key, &mut proofs).await == Outcome::Retry {
            outcome = Outcome::Retry;
        }
    }
    outcome
}

async fn reconcile(api: &Api, inventory: &Inventory, key: &Key, proofs: &mut Proofs) -> Outcome {
    while let Some(record) = inventory.objects.get(key.as_str()) {
        match plan::cleanup(inventory.look_up(key, record.target.as_ref()), proofs) {
            CleanupStep::SyncClass(name) => {
                let proof = inventory.classes.sync(name).await;
                proofs.classes.insert(name.into(), proof.inspect_err(warn_of_sync).ok());
            }
            CleanupStep::SyncNodes => {
                let proof = inventory.nodes.sync_segments().await;
                proofs.segments = Some(proof.inspect_err(warn_of_sync).ok());
            }
            CleanupStep::Delete => {
                if let Err(error) = inventory.objects.delete(api, key, &record.uid, None).await {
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
