//! What blocks a VolumeSnapshot or its content.

use jiff::Timestamp;
use outrigger_common::cluster::Key;

use super::{
    blocker::{Blocker, suggestion},
    cause,
    controller::{Role, Work},
    finalizer,
};
use crate::{
    cluster::{Claim, Content, Deletion, Lookup, Meta, Snapshot, View},
    name::{Name, Resource},
};

pub fn diagnose(view: &mut View, key: &Key, snapshot: &Snapshot) -> Option<Blocker> {
    let (name, since) = (Resource::Snapshot.named(key), snapshot.meta.created);
    if snapshot.is_ready && snapshot.meta.deletion.is_none() {
        return None;
    }
    let content = snapshot.content.as_ref().map(|key| (key, view.get::<Content>(key)));
    if let Some(deletion) = &snapshot.meta.deletion {
        let of_content = |view: &mut View| content.and_then(|(key, it)| diagnose_content(view, key, it.found()?));
        return source_in_use(view, &name, &snapshot.meta, deletion).or_else(|| of_content(view)).or_else(|| {
            let reason = view.warning(&name, &snapshot.meta, &["SnapshotDeletePending"]);
            Some(finalizer::blocker(&name, deletion)?.with_error(reason))
        });
    }
    let failure = snapshot.failure.as_ref();
    let own = match content {
        Some((key, Lookup::Found(content))) => diagnose_content(view, key, content),
        Some((key, Lookup::Absent)) => {
            Some(cause::SOURCE_MISSING.at(&name, since, format!("There is no VolumeSnapshotContent {key}.")))
        }
        Some((_, Lookup::Unknown)) => None,
        None => before_content(view, &name, snapshot).map(|blocker| blocker.with_error(failure)),
    };
    let work = Work {
        object: &name,
        since: Some(since),
        role: Role::SnapshotController,
        driver: "",
        task: "bind the snapshot to a content that is ready".into(),
        secret: None,
        failure,
        failed: cause::SNAPSHOT_FAILED,
    };
    own.or_else(|| Some(work.blocker(view)))
}

fn before_content(view: &mut View, name: &Name, snapshot: &Snapshot) -> Option<Blocker> {
    let since = snapshot.meta.created;
    if let Some(blocker) =
        snapshot.class.as_ref().and_then(|it| class_missing(view, name, since, &Resource::SnapshotClass.named(it)))
    {
        return Some(blocker);
    }
    let claim = snapshot.claim.as_ref()?;
    match view.get::<Claim>(claim) {
        Lookup::Absent => Some(cause::SOURCE_MISSING.at(name, since, format!("There is no claim {claim}."))),
        Lookup::Found(found) if found.request().is_some() => {
            let blocker = cause::SOURCE_NOT_READY.at(name, since, format!("The claim {claim} is not bound."));
            Some(blocker.with_command(Resource::Claim.named(claim).kubectl("outrigger why", &[])))
        }
        Lookup::Found(_) | Lookup::Unknown => None,
    }
}

pub fn diagnose_content(view: &mut View, key: &Key, content: &Content) -> Option<Blocker> {
    let name = Resource::Content.named(key);
    let (since, task, failure, failed) = match &content.meta.deletion {
        Some(deletion) if !deletion.finalizers.iter().any(|it| it.ends_with("content-bound-protection")) => {
            return finalizer::blocker(&name, deletion);
        }
        Some(deletion) if content.has_open_call => {
            (deletion.since, "learn the outcome of", content.failure.as_ref(), cause::SNAPSHOT_CALL_OPEN)
        }
        Some(deletion) => {
            let failure = view.warning(&name, &content.meta, &["SnapshotDeleteError"]).or(content.failure.as_ref());
            (deletion.since, "delete", failure, cause::DELETE_FAILED)
        }
        None if content.is_ready => return None,
        None => (content.meta.created, "finish", content.failure.as_ref(), cause::SNAPSHOT_FAILED),
    };
    let work = Work {
        object: &name,
        since: Some(since),
        role: Role::Snapshotter,
        driver: &content.driver,
        task: format!("{task} the snapshot {}", content.snapshot),
        secret: content.secret.as_ref(),
        failure,
        failed,
    };
    let blocker = work.blocker(view);
    // A timeout and silence are how an open call shows, so neither says more.
    if failed == cause::SNAPSHOT_CALL_OPEN && [cause::TIMEOUT, cause::UNANSWERED].contains(&blocker.cause) {
        return Some(Blocker { cause: failed, ..blocker });
    }
    Some(blocker)
}

/// The blocker for a VolumeSnapshotClass or a VolumeAttributesClass that does not exist.
pub fn class_missing(
    view: &mut View,
    object: &Name,
    since: impl Into<Option<Timestamp>>,
    class: &Name,
) -> Option<Blocker> {
    if !view.has_listed(class.resource, "") || view.cluster.has(class) {
        return None;
    }
    let ending = suggestion(class.key.as_str(), view.cluster.names(class.resource).map(Key::as_str));
    Some(cause::CLASS_MISSING.at(object, since, format!("There is no {class}{ending}")))
}

/// The blocker for a deleted claim or snapshot that is kept because a volume is filled from it.
pub fn source_in_use(view: &mut View, name: &Name, meta: &Meta, deletion: &Deletion) -> Option<Blocker> {
    let protects =
        |it: &String| it.ends_with("/cloning-protection") || it.ends_with("/volumesnapshot-as-source-protection");
    if !deletion.finalizers.iter().any(protects) {
        return None;
    }
    let claims = view.referring::<Claim>(&name.key, name.key.namespace()).unwrap_or_default();
    if let Some((copy, _)) = claims.into_iter().find(|(_, claim)| claim.source() == Some(name)) {
        let blocker =
            cause::SOURCE_IN_USE.at(name, deletion.since, format!("The pending claim {copy} is to be filled from it."));
        return Some(blocker.with_command(Resource::Claim.named(copy).kubectl("outrigger why", &[])));
    }
    let warning = view.warning(name, meta, &["SourceInUse"])?;
    let detail = "The provisioner keeps it for a volume that is filled from it.".into();
    Some(cause::SOURCE_IN_USE.at(name, deletion.since, detail).with_error(Some(warning)))
}
