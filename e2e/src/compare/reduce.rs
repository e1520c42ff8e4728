//! Reduces a history's objects and storage to its [`End`].

use std::fmt::Write;

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::Value;

use super::{
    end::{End, Kind, Standing, Thing},
    kubernetes::SELECTED_NODE,
    mirror::is_deleted,
    player::Player,
    snapshot_actions::snapshot_handle,
    storage::{GIB, Storage},
    volume_actions::{gibibytes, handle_of, is_orphan},
};
use crate::api::text;

impl Player {
    /// `warnings` has the text of every warning of the play.
    pub fn end(&self, warnings: &str) -> End {
        let storage = self.storage.lock();
        let mut end = End::default();
        for (kind, object) in &self.view.removed {
            end.insert(*kind, &self.name_of(*kind, object), self.thing(object, Standing::Gone));
        }
        for kind in Kind::OBJECTS {
            for object in self.view.all(kind) {
                let mut thing = self.thing(object, self.standing(kind, object));
                if thing.standing == Standing::Wanted {
                    thing.reached.extend(self.reached(kind, object, &storage));
                }
                end.insert(kind, &self.name_of(kind, object), thing);
            }
        }
        for (kind, id) in &storage.destroyed {
            end.insert(*kind, &self.stable(id), Standing::Gone);
        }
        self.add_volumes(&mut end, &storage, warnings);
        self.add_snapshots(&mut end, &storage, warnings);
        end
    }

    /// Replaces the UIDs in a text, and the digests that name a group's members, and drops the namespace.
    pub fn stable(&self, raw: &str) -> String {
        let mut stable = raw.to_owned();
        for (group, group_uid) in self.uids.iter().filter(|(name, _)| name.letter == 'g') {
            for (claim, claim_uid) in &self.uids {
                let member = format!("{group_uid}{}", self.qualified(format!("pvc-{claim_uid}")));
                let mut hex = String::new();
                for byte in digest(&SHA256, member.as_bytes()).as_ref() {
                    let _ = write!(hex, "{byte:02x}");
                }
                stable = stable.replace(&hex, &format!("{group}-{claim}"));
            }
        }
        for (name, uid) in &self.uids {
            stable = stable.replace(uid, &name.to_string());
        }
        stable.replace(&self.qualified(""), "")
    }

    fn thing(&self, object: &Value, standing: Standing) -> Thing {
        let handle = object["spec"]["csi"]["volumeHandle"].as_str().or_else(|| snapshot_handle(object));
        let lacks_handle = object["kind"] == "VolumeSnapshotContent" && object["status"]["snapshotHandle"].is_null();
        let never_worked = lacks_handle || object["status"]["phase"] == "Pending";
        Thing { handle: handle.map(|handle| self.stable(handle)), never_worked, ..standing.into() }
    }

    fn name_of(&self, kind: Kind, object: &Value) -> String {
        let name = text(&object["metadata"]["name"]);
        let uid = text(&object["metadata"]["uid"]);
        if self.uids.values().any(|known| known == uid) {
            return self.stable(uid);
        }
        match name.split_once("-orphan-") {
            Some((volume, _)) if kind == Kind::PersistentVolume => self.stable(&format!("{volume}-orphan")),
            _ => self.stable(name),
        }
    }

    fn standing(&self, kind: Kind, object: &Value) -> Standing {
        let spec = &object["spec"];
        let (owner, reference) = match kind {
            Kind::PersistentVolume => (Kind::PersistentVolumeClaim, &spec["claimRef"]),
            Kind::VolumeSnapshotContent => (Kind::VolumeSnapshot, &spec["volumeSnapshotRef"]),
            Kind::VolumeGroupSnapshotContent => (Kind::VolumeGroupSnapshot, &spec["volumeGroupSnapshotRef"]),
            _ if is_deleted(object) => return Standing::Stuck,
            _ => return Standing::Wanted,
        };
        let is_released = spec["persistentVolumeReclaimPolicy"] == "Delete" && reference["uid"].is_string();
        match self.view.with_uid(owner, text(&reference["uid"])) {
            Some(owner) if !is_deleted(owner) => Standing::Wanted,
            Some(claim) if kind == Kind::PersistentVolume && self.has_pod(claim) => Standing::Wanted,
            Some(_) if spec["deletionPolicy"] == "Delete" => Standing::Stuck,
            _ if is_deleted(object) || is_released => Standing::Stuck,
            _ if is_orphan(object) => Standing::Orphan,
            _ => Standing::Retained,
        }
    }

    fn has_pod(&self, claim: &Value) -> bool {
        self.pods.keys().any(|name| self.uids.get(name).is_some_and(|uid| claim["metadata"]["uid"] == *uid))
    }

    fn reached(&self, kind: Kind, object: &Value, storage: &Storage) -> Vec<String> {
        let status = &object["status"];
        match kind {
            Kind::PersistentVolumeClaim if status["phase"] == "Bound" => self.reached_by_claim(object, storage),
            Kind::VolumeAttachment if status["attached"] == true => vec!["attached".into()],
            Kind::VolumeGroupSnapshot if status["readyToUse"] == true => vec!["ready".into()],
            Kind::VolumeSnapshot => {
                // A snapshot that says so and does not exist is not ready, and that it does not say so is a success.
                let content =
                    self.view.get(Kind::VolumeSnapshotContent, text(&status["boundVolumeSnapshotContentName"]));
                let exists = content.and_then(snapshot_handle).is_some_and(|id| storage.snapshots.contains_key(id));
                (status["readyToUse"] == true && exists).then(|| "ready".into()).into_iter().collect()
            }
            _ => Vec::new(),
        }
    }

    fn reached_by_claim(&self, claim: &Value, storage: &Storage) -> Vec<String> {
        let volume = self.view.get(Kind::PersistentVolume, text(&claim["spec"]["volumeName"]));
        let Some(stored) = volume.and_then(|volume| storage.volumes.get(handle_of(volume))) else { return Vec::new() };
        let requested = gibibytes(&claim["spec"]["resources"]["requests"]["storage"]);
        let shown = gibibytes(&claim["status"]["capacity"]["storage"]);
        let node = text(&claim["metadata"]["annotations"][SELECTED_NODE]);
        let goals = [
            (true, "bound"),
            (stored.zone.as_ref().is_some_and(|zone| self.qualified(zone) == node), "in its node's zone"),
            (
                stored.zone.is_some() && self.machines.keys().any(|it| self.qualified(it) == node),
                "on a node that exists",
            ),
            (stored.bytes >= requested * GIB, "as large as requested"),
            (stored.file_system_bytes >= shown * GIB, "as large as it says"),
        ];
        goals.into_iter().filter(|(holds, _)| *holds).map(|(_, goal)| goal.into()).collect()
    }

    /// How something in the storage stands, given the objects that name it. One that is on its way out and retains
    /// it counts as gone already.
    fn custody(&self, kind: Kind, names: impl Fn(&Value) -> bool) -> Option<Standing> {
        let standing = |object: &Value| {
            let spec = &object["spec"];
            let retains = spec["deletionPolicy"] == "Retain" || spec["persistentVolumeReclaimPolicy"] == "Retain";
            Some(self.standing(kind, object)).filter(|standing| *standing != Standing::Stuck || !retains)
        };
        self.view.all(kind).filter(|object| names(object)).filter_map(standing).min()
    }

    fn add_volumes(&self, end: &mut End, storage: &Storage, warnings: &str) {
        for (id, volume) in &storage.volumes {
            let waiting_claim =
                |claim: &Value| id.ends_with(text(&claim["metadata"]["uid"])) && claim["status"]["phase"] == "Pending";
            let standing = self
                .custody(Kind::PersistentVolume, |it| handle_of(it) == id)
                .or_else(|| self.custody(Kind::PersistentVolumeClaim, waiting_claim))
                .unwrap_or_else(|| unnamed(id, warnings));
            let was_in_doubt = storage.doubts.volumes.contains(id);
            end.insert(Kind::Volume, &self.stable(id), Thing { was_in_doubt, ..standing.into() });
            for writer in storage.folders.get(&volume.folder).into_iter().flatten().map(ToString::to_string) {
                // Data that was destroyed stays so, although its pod has written again.
                match end.standing(Kind::Data, &writer) {
                    Some(other) if other == Standing::Gone || other < standing => {}
                    _ => end.insert(Kind::Data, &writer, standing),
                }
            }
            for machine in &volume.published_on {
                let attaches = |attachment: &Value| {
                    let name = text(&attachment["spec"]["source"]["persistentVolumeName"]);
                    machine.starts_with(text(&attachment["spec"]["nodeName"]))
                        && self.view.get(Kind::PersistentVolume, name).is_none_or(|volume| handle_of(volume) == id)
                };
                let standing = self.custody(Kind::VolumeAttachment, attaches);
                let standing = standing.unwrap_or_else(|| unnamed(machine, warnings));
                end.insert(Kind::Publication, &self.stable(&format!("{id} on {machine}")), standing);
            }
        }
    }

    fn add_snapshots(&self, end: &mut End, storage: &Storage, warnings: &str) {
        for (id, snapshot) in &storage.snapshots {
            // A content that has no handle yet still leads to its snapshot, through the UID in both names.
            let leads_to_it = |content: &Value| {
                let uid = text(&content["metadata"]["name"]).split_once("snapcontent-").map(|(_, uid)| uid);
                snapshot_handle(content) == Some(id) || uid.is_some_and(|uid| id.contains(&format!("snapshot-{uid}")))
            };
            let kinds = [Kind::VolumeSnapshotContent, Kind::VolumeGroupSnapshotContent];
            let standing = kinds.into_iter().filter_map(|kind| self.custody(kind, leads_to_it)).min();
            let known_as = if snapshot.group.is_empty() { id } else { &snapshot.group };
            end.insert(Kind::Snapshot, &self.stable(id), standing.unwrap_or_else(|| unnamed(known_as, warnings)));
        }
    }
}

/// A sidecar that never learnt an ID knows the name in it, which is unique if it has a UID.
fn unnamed(id: &str, warnings: &str) -> Standing {
    let name = id.split_once('.').map(|(_, name)| name).filter(|name| name.contains('-')).unwrap_or(id);
    if warnings.contains(name) { Standing::Warned } else { Standing::Leaked }
}
