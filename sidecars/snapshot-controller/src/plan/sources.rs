//! Finds and checks the volumes of which a dynamic snapshot is to be taken.

use std::{
    ops::ControlFlow::{Break, Continue},
    sync::Arc,
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};
use outrigger_common::{
    cluster::{Key, ObjectMeta},
    storage::PersistentVolumeSpec,
};

use super::{
    step::{Access, Step},
    view::{Flow, View},
};
use crate::{
    family::Family,
    records::{Claim, Record, Snapshot, Source},
    resource::Resource,
};

/// A claim and the CSI volume that is bound to it.
pub struct SourceVolume {
    pub claim: Arc<Claim>,
    pub driver: Arc<String>,
    pub handle: Box<str>,
    pub spec: Box<PersistentVolumeSpec>,
}

/// Why no snapshot can be taken.
pub struct Unusable {
    pub cause: String,
    /// Whether a volume is not a CSI volume.
    pub is_of_wrong_kind: bool,
}

fn unusable<T>(cause: String) -> Flow<Result<T, Unusable>> {
    Continue(Err(Unusable { cause, is_of_wrong_kind: false }))
}

/// At least one volume, in the order of the claims' names.
pub fn find(view: &View, snapshot: &Snapshot) -> Flow<Result<Vec<SourceVolume>, Unusable>> {
    let claims = match &snapshot.source {
        Source::Claim(claim) => vec![claim.clone()],
        Source::Selector(selector) => match select(view, snapshot.meta.key.namespace(), selector)? {
            Ok(claims) => claims,
            Err(cause) => return unusable(format!("the selector is refused: {cause}")),
        },
        Source::Content(_) | Source::Member | Source::Invalid => Vec::new(),
    };
    if claims.is_empty() {
        return unusable("no claim matches the selector".into());
    }
    let mut volumes = Vec::new();
    for claim in &claims {
        match volume_of(view, claim, snapshot.family)? {
            Ok(volume) => volumes.push(volume),
            Err(unusable) => return Continue(Err(unusable)),
        }
    }
    Continue(Ok(volumes))
}

fn select(view: &View, namespace: &str, selector: &LabelSelector) -> Flow<Result<Vec<Key>, String>> {
    let selector = match Selector::try_from(selector.clone()) {
        Ok(selector) => selector,
        Err(error) => return Continue(Err(error.to_string())),
    };
    match &view.attempt.selected {
        None => Break(Step::ListClaims { namespace: namespace.into(), selector: selector.to_string() }),
        Some(Err(refusal)) => Continue(Err(refusal.clone())),
        Some(Ok(listed)) => {
            // A key or a value that has a comma means something else in the query than in the selector.
            let matching = listed.iter().filter(|claim| selector.matches(&claim.labels));
            let mut claims: Vec<Key> = matching.map(ObjectMeta::key).collect();
            claims.sort();
            Continue(Ok(claims))
        }
    }
}

fn volume_of(view: &View, key: &Key, family: Family) -> Flow<Result<SourceVolume, Unusable>> {
    let is_to_be_held = family == Family::Single;
    if is_to_be_held {
        view.lock(key, Access::Shared)?;
    }
    let Some(claim) = view.fresh(&Resource::Claim.object(key))?.and_then(Record::claim) else {
        return unusable(format!("the claim {key} does not exist"));
    };
    if !claim.is_decoded {
        return unusable(format!("the claim {key} does not decode"));
    }
    // A deleted object takes no new finalizer.
    if is_to_be_held && claim.meta.is_deleting && !claim.is_held() {
        return unusable(format!("the claim {key} is being deleted"));
    }
    let Some(name) = &claim.volume else { return unusable(format!("the claim {key} is not bound")) };
    let Some(volume) = view.fresh(&Resource::Volume.object(name))?.and_then(Record::volume) else {
        return unusable(format!("the PersistentVolume {name} of the claim {key} does not exist"));
    };
    let spec = volume.spec.clone().unwrap_or_default();
    let points_back = spec.claim_ref.as_ref().is_some_and(|reference| {
        reference.key() == *key && (reference.uid.is_empty() || *reference.uid == *claim.meta.uid)
    });
    if !points_back {
        return unusable(format!("the PersistentVolume {name} is not bound to the claim {key}"));
    }
    let Some((driver, handle)) = volume.csi.clone() else {
        let cause = format!("the PersistentVolume {name} of the claim {key} is not a CSI volume");
        return Continue(Err(Unusable { cause, is_of_wrong_kind: true }));
    };
    Continue(Ok(SourceVolume { claim, driver, handle, spec }))
}
