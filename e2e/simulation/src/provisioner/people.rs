//! What users and administrators do to claims, PVs, StorageClasses and etcd.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{
    FINALIZER, books,
    moves::{
        CRASH, CREATE_CLAIM, DELETE_CLAIM, FINAL, KUBERNETES, MOVE_CLAIM, OPEN, SUCCESS, UNTIL_ATTACHMENTS_ARE_SYNCED,
        UNTIL_PV_IS_READ,
    },
    rules, upstream,
};
use crate::{
    api::{Kind, NAMESPACE, Object, State},
    driver::Fate,
    endings::Ending,
    history::{Calm, Theme},
    kubernetes,
    objects::{self, CLASS, NODE, SELECTED_NODE},
    process::Program,
    script::Move::{Call, Do},
    world::World,
};

/// The claim's annotation from which a StorageClass takes the Secret's name.
pub const SECRET_NAME: &str = "secret-name";
const SECRETS: [&str; 2] = ["secret", "another"];

pub static THEME: Theme = Theme {
    name: "provisioning",
    prepare,
    openings: &[
        &[],
        &[],
        &[],
        &[OPEN],
        &[OPEN],
        &[OPEN, MOVE_CLAIM],
        &[OPEN, CRASH, DELETE_CLAIM, Call(Fate::Succeeds)],
        &[OPEN, Do(back_up), CRASH, OPEN],
        &[OPEN, Do(upstream::take_over_or_hand_back), Do(upstream::work)],
        &[OPEN, DELETE_CLAIM, CREATE_CLAIM, Call(Fate::Succeeds)],
        &[OPEN, FINAL, DELETE_CLAIM, FINAL, FINAL],
        &[SUCCESS, KUBERNETES, DELETE_CLAIM, KUBERNETES],
        &[SUCCESS, KUBERNETES, DELETE_CLAIM, KUBERNETES, UNTIL_PV_IS_READ, Do(change_policy)],
        &[SUCCESS, KUBERNETES, DELETE_CLAIM, KUBERNETES, UNTIL_ATTACHMENTS_ARE_SYNCED],
    ],
    deeds: &[
        (create_some_claim, 1..3),
        (delete_some_claim, 1..4),
        (back_up, 1..2),
        (reuse_name, -2..3),
        (move_claim, -2..3),
        (name_another_secret, -2..3),
        (change_policy, -2..3),
        (delete_pv, -2..3),
        (strip_finalizer, -2..3),
        (retain_and_remove, -2..3),
        (import, -2..3),
        (rebind, -2..3),
        (replace_class, -2..3),
        (delete_class, -3..2),
        (attach_or_detach, -2..3),
        (delete_or_create_secrets, -2..3),
        (restore_leases, -3..3),
        (restore_etcd, -3..3),
        (upstream::take_over_or_hand_back, -3..3),
    ],
    controllers: &[
        kubernetes::bind_and_release,
        kubernetes::bind_and_release,
        kubernetes::lift_protection,
        upstream::work,
    ],
    length: 5..60,
    calms: &[
        Calm::new(lead_and_detach, rules::due),
        Calm::new(repair, rules::due_once_repaired),
        Calm::new(delete_all_claims, rules::due_at_the_end),
    ],
};

fn prepare(world: &mut World) {
    world.storage.shares_folders = world.chance(50);
    world.provisioner.has_secret = world.chance(25);
    let age = world.pick(&[0, 0, 1, 5]);
    deploy(world, age);
    repair(world);
    create_claim(world, "a");
}

/// Orphans expire after `orphan_seconds`, unless that is zero.
pub fn deploy(world: &mut World, orphan_seconds: u8) {
    let expiry = format!("--delete-orphans-after={orphan_seconds}s");
    let flags = ["--extra-create-metadata", "--node-deployment", "--node-deployment-immediate-binding=false", &expiry];
    world.deploy(Program::Provisioner, &flags);
}

fn lead_and_detach(world: &mut World) {
    upstream::hand_back(world);
    for attachment in world.store.all(Kind::Attachment) {
        world.store.delete(Kind::Attachment, &attachment.name);
    }
}

fn repair(world: &mut World) {
    if world.store.get(Kind::Class, CLASS).is_none() {
        replace_class(world);
    }
    if world.store.get(Kind::Secret, SECRETS[0]).is_none() {
        delete_or_create_secrets(world);
    }
}

fn delete_all_claims(world: &mut World) {
    for claim in world.store.all(Kind::Claim) {
        world.store.delete(Kind::Claim, &claim.name);
    }
}

fn some_name(world: &mut World) -> &'static str {
    world.pick(&["a", "a", "a", "b"])
}

fn some_policy(world: &mut World) -> &'static str {
    world.pick(&["Delete", "Delete", "Retain"])
}

pub fn create_claim(world: &mut World, name: &str) {
    let mut claim = objects::claim();
    claim["metadata"]["annotations"][SECRET_NAME] = SECRETS[0].into();
    world.store.create(Kind::Claim, name, claim);
}

fn create_some_claim(world: &mut World) {
    let name = some_name(world);
    create_claim(world, name);
}

fn delete_some_claim(world: &mut World) {
    let name = some_name(world);
    world.store.delete(Kind::Claim, name);
}

fn reuse_name(world: &mut World) {
    let name = some_name(world);
    world.store.delete(Kind::Claim, name);
    create_claim(world, name);
}

fn annotate_claim(world: &mut World, key: &str, values: &[&str]) {
    let name = some_name(world);
    let patch = json!({"metadata": {"annotations": {key: world.pick(values)}}});
    world.store.merge(Kind::Claim, name, &patch);
}

fn move_claim(world: &mut World) {
    annotate_claim(world, SELECTED_NODE, &[NODE, "another"]);
}

fn name_another_secret(world: &mut World) {
    annotate_claim(world, SECRET_NAME, &SECRETS);
}

pub fn delete_or_create_secrets(world: &mut World) {
    for name in SECRETS {
        if world.provisioner.has_secret && world.store.create(Kind::Secret, name, json!({})).is_none() {
            world.store.delete(Kind::Secret, name);
        }
    }
}

fn replace_class(world: &mut World) {
    let class = objects::class(some_policy(world), world.pick(&["x", "x", "y"]));
    set_class(world, class);
}

pub fn set_class(world: &mut World, mut class: Value) {
    if world.provisioner.has_secret {
        let parameters = &mut class["parameters"];
        parameters["csi.storage.k8s.io/provisioner-secret-name"] =
            format!("${{pvc.annotations['{SECRET_NAME}']}}").into();
        parameters["csi.storage.k8s.io/provisioner-secret-namespace"] = NAMESPACE.into();
    }
    delete_class(world);
    world.store.create(Kind::Class, CLASS, class);
}

pub fn delete_class(world: &mut World) {
    world.store.delete(Kind::Class, CLASS);
}

pub fn set_policy(world: &mut World, volume: &str, policy: &str) {
    world.store.merge(Kind::Volume, volume, &json!({"spec": {"persistentVolumeReclaimPolicy": policy}}));
}

fn change_policy(world: &mut World) {
    let Some(volume) = world.some(&[Kind::Volume]) else { return };
    set_policy(world, &volume.name, if volume.policy() == "Delete" { "Retain" } else { "Delete" });
}

fn delete_pv(world: &mut World) {
    let Some(volume) = world.some(&[Kind::Volume]) else { return };
    world.provisioner.accountable.remove(volume.handle());
    world.provisioner.deleted_by_people.insert(volume.uid.clone());
    world.store.delete(Kind::Volume, &volume.name);
}

fn strip_finalizer(world: &mut World) {
    let Some(volume) = world.some(&[Kind::Volume]) else { return };
    world.store.set_finalizer(Kind::Volume, &volume.name, FINALIZER, false);
}

/// Sets a PV to `Retain`, and removes it and its claim by force.
fn retain_and_remove(world: &mut World) {
    let Some(volume) = world.some(&[Kind::Volume]) else { return };
    set_policy(world, &volume.name, "Retain");
    if let Some(claim) = world.store.now().claim_of(&volume).cloned() {
        world.store.delete(Kind::Claim, &claim.name);
    }
    remove_pv(world, &volume);
}

pub fn remove_pv(world: &mut World, volume: &Object) {
    world.provisioner.accountable.remove(volume.handle());
    world.store.force_away(Kind::Volume, &volume.name);
}

fn some_unbound_claim(world: &mut World) -> Option<Arc<Object>> {
    world.some(&[Kind::Claim]).filter(|claim| claim.text("spec.volumeName").is_empty())
}

/// Makes a PV for a volume that the driver has.
fn import(world: &mut World) {
    let Some(handle) = world.random.choice(world.storage.volumes.keys()).cloned() else { return };
    let claim = some_unbound_claim(world);
    let own_name = world.storage.volumes[&handle].name.clone();
    let name = if world.chance(30) { own_name } else { format!("imported-{}", world.store.position()) };
    let policy = some_policy(world);
    write_pv(world, &name, &handle, policy, claim.as_deref());
}

/// Without a claim, the PV names one that has gone.
pub fn write_pv(world: &mut World, name: &str, handle: &str, policy: &str, claim: Option<&Object>) {
    let claim =
        claim.map_or_else(|| objects::claim_ref("gone", "0"), |claim| objects::claim_ref(&claim.name, &claim.uid));
    // The provisioner takes a PV of a volume's name on trust, even if a person has put another volume in it.
    world.provisioner.accountable.retain(|other, _| other == handle || !other.ends_with(name));
    world.store.create(Kind::Volume, name, objects::volume(handle, policy, &claim));
}

/// Points a released PV at a waiting claim.
fn rebind(world: &mut World) {
    let Some(volume) = world.some(&[Kind::Volume]).filter(|it| it.phase() == "Released" && !it.is_deleting()) else {
        return;
    };
    let Some(claim) = some_unbound_claim(world) else { return };
    let patch =
        json!({"spec": {"claimRef": objects::claim_ref(&claim.name, &claim.uid)}, "status": {"phase": "Bound"}});
    world.store.merge(Kind::Volume, &volume.name, &patch);
    kubernetes::bind_and_release(world);
}

fn attach_or_detach(world: &mut World) {
    let Some(volume) = world.some(&[Kind::Volume]) else { return };
    if world.store.create(Kind::Attachment, &volume.name, objects::attachment(&volume.name, NODE)).is_none() {
        world.store.delete(Kind::Attachment, &volume.name);
    }
}

pub fn back_up(world: &mut World) {
    let version = world.store.version();
    world.tell(|| format!("a backup is made at version {version}"));
    world.provisioner.backups.push(world.store.position());
}

pub fn restore_leases(world: &mut World) {
    let Some(&position) = world.random.choice(&world.provisioner.backups) else { return };
    let backup = world.store.log[position].state.clone();
    let before = world.store.now().clone();
    for lease in before.all(Kind::Lease) {
        world.store.delete(Kind::Lease, &lease.name);
    }
    for lease in backup.all(Kind::Lease) {
        world.store.create(Kind::Lease, &lease.name, lease.value.clone());
    }
    note_restored_entries(world, &before);
}

/// A restore can take away the only record of a volume, and nothing could make up for that.
fn restore_etcd(world: &mut World) {
    let Some(&position) = world.random.choice(&world.provisioner.backups) else { return };
    let before = world.store.now().clone();
    let backup = &world.store.log[position].state;
    let mut lost = Vec::new();
    for handle in world.provisioner.accountable.keys() {
        let is_kept = backup.volumes_of(handle).any(|volume| !world.provisioner.is_removed_by_person(volume));
        let had_pv = world.store.ever_since(position, |state| state.volumes_of(handle).next().is_some());
        if !is_kept && (had_pv || books::is_squatted(backup, handle)) {
            lost.push(handle.clone());
        }
    }
    world.provisioner.accountable.retain(|handle, _| !lost.contains(handle));
    let bumps_version = world.chance(50);
    world.restore(position, bumps_version);
    note_restored_entries(world, &before);
}

fn note_restored_entries(world: &mut World, before: &State) {
    world.provisioner.has_restored = true;
    books::assume_open_calls(world);
    let restored = books::entries(world.store.now());
    for lost in books::entries(before).iter().filter(|entry| !restored.contains(entry)) {
        if restored.iter().any(|entry| entry.claim_uid == lost.claim_uid && entry.owner != lost.owner) {
            world.reach(Ending::EntrySuperseded);
        }
        books::erase_traces(world, |handle, traces| traces.in_journal &= !handle.ends_with(&lost.claim_uid));
    }
}
