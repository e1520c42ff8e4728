//! `retry`: ends a back-off by changing an annotation, on which each controller wakes.

use anyhow::{Context, ensure};
use jiff::Timestamp;
use outrigger_common::{
    cluster::{
        api::{Api, Patch, Subresource},
        fingerprint,
    },
    storage::{Phase, ReclaimPolicy, annotation::RETRY_REQUESTED},
};
use serde_json::json;

use crate::{
    cluster::{Attachment, Claim, ClaimState, Content, Loader, Snapshot, View, Volume},
    diagnosis,
    name::{Name, Resource},
    terminal::{DOUBTFUL, Terminal, Verdict},
    why,
};

/// Whether a controller has yet to do something for the object, and so may be backing off.
fn has_work(view: &mut View, name: &Name) -> Option<bool> {
    let (key, is_deleted) = (&name.key, diagnosis::meta(view, name)?.deletion.is_some());
    Some(match name.resource {
        Resource::Claim => !is_deleted && !matches!(view.get::<Claim>(key).found()?.state, ClaimState::Bound),
        Resource::Volume => {
            let volume = view.get::<Volume>(key).found()?;
            volume.phase == Phase::Released && volume.policy == ReclaimPolicy::Delete
        }
        Resource::Attachment => is_deleted || !view.get::<Attachment>(key).found()?.is_attached,
        Resource::Snapshot => is_deleted || !view.get::<Snapshot>(key).found()?.is_ready,
        Resource::Content => is_deleted || !view.get::<Content>(key).found()?.is_ready,
        _ => false,
    })
}

fn is_deleted(view: &mut View, name: &Name) -> bool {
    diagnosis::meta(view, name).is_some_and(|meta| meta.deletion.is_some())
}

/// The object and its dependencies, as far as they have work.
fn targets(view: &mut View, name: &Name) -> Vec<Name> {
    let mut found = Vec::from_iter((has_work(view, name) == Some(true)).then(|| name.clone()));
    for dependency in diagnosis::dependencies(view, name) {
        // A new claim or snapshot may name a PV or a content to rescue it, so its retry must not hasten that deletion.
        let would_delete_data = match dependency.resource {
            Resource::Volume => has_work(view, &dependency) == Some(true),
            Resource::Content => is_deleted(view, &dependency) && !is_deleted(view, name),
            _ => false,
        };
        if !would_delete_data {
            found.extend(targets(view, &dependency));
        }
    }
    found
}

pub async fn run(api: &Api, name: &Name, out: &mut Terminal) -> anyhow::Result<Verdict> {
    let mut loader = Loader::new(api.clone());
    why::find(&mut loader, name).await?;
    let (mut targets, unread) = loader.answer(|view| targets(view, name)).await;
    targets.sort();
    targets.dedup();
    for target in &targets {
        let uid = diagnosis::meta(&mut loader.view(), target).map(|meta| meta.uid);
        annotate(api, target, uid).await.with_context(|| format!("cannot ask for a retry of {target}"))?;
        if !out.wants_json {
            out.line(format_args!("Asked for a retry of {target}."));
        }
    }
    let verdict = Verdict::of(false, targets.is_empty() && !unread.is_empty());
    if out.wants_json {
        out.json(&json!({"verdict": verdict, "retried": targets, "unread": unread}));
        return Ok(verdict);
    }
    unread.iter().for_each(|unread| out.styled(DOUBTFUL, unread));
    if targets.is_empty() && unread.is_empty() {
        out.line(format_args!("No controller has work left for {name}, so nothing was changed."));
    }
    Ok(verdict)
}

/// `uid` is the fingerprint of the UID that the object had when it was chosen.
async fn annotate(api: &Api, target: &Name, uid: Option<u64>) -> anyhow::Result<()> {
    let kind = target.resource.kind();
    // An object that has gone meanwhile needs no retry.
    let Some(current) = api.get_raw(kind, &target.key).await? else { return Ok(()) };
    let current = current.meta()?.uid;
    ensure!(uid == Some(fingerprint(&current)), "it has just been replaced");
    let patch = json!({"metadata": {"uid": current, "annotations": {RETRY_REQUESTED: Timestamp::now()}}});
    Ok(api.patch(kind, &target.key, Subresource::None, &Patch::Merge(patch)).await.map(drop)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnosis::tests::fixtures::{NOW, World, deleted};

    #[test]
    fn only_objects_with_work_left_are_written_to() {
        let bigger = json!({"spec": {"resources": {"requests": {"storage": "2Gi"}}}});
        let released = json!({"status": {"phase": "Released"}});
        let retained = json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}});
        let detaching = || World::running().with("VolumeAttachment", "va", deleted(&["f"]));
        let unbound = json!({"status": {"phase": "Pending"}});
        let rescuing = detaching().with("PersistentVolume", "pv", released.clone());
        let content_deleted = || World::snapshotting().with("VolumeSnapshotContent", "content", deleted(&["f"]));
        for (world, subject, expected) in [
            (rescuing.with("PersistentVolumeClaim", "data", unbound), "pod/web", "ns/data"),
            (content_deleted(), "vs/snap", "ns/snap"),
            (content_deleted().with("VolumeSnapshot", "snap", deleted(&["f"])), "vs/snap", "ns/snap content"),
            (World::running(), "pod/web", ""),
            (World::pending(), "pvc/data", "ns/data"),
            (World::pending().with("PersistentVolumeClaim", "data", deleted(&["f"])), "pvc/data", ""),
            (World::running().with("PersistentVolumeClaim", "data", bigger), "pod/web", "ns/data"),
            (detaching(), "pod/web", "va"),
            (detaching().with("PersistentVolume", "pv", released.clone()), "pv/pv", "pv va"),
            (
                World::running().with("PersistentVolume", "pv", released).with("PersistentVolume", "pv", retained),
                "pv/pv",
                "",
            ),
            (World::snapshotting(), "vs/snap", "ns/snap content"),
        ] {
            let targets =
                targets(&mut View::new(&world.cluster(), NOW), &Name::parse(&[subject.into()], "ns").unwrap());
            assert_eq!(targets.iter().map(|it| it.key.as_str()).collect::<Vec<_>>().join(" "), expected, "{subject}");
        }
    }
}
