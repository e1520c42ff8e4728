//! The moves of the provisioner's scripts. Each begins with the waiting claim `a`.

use serde_json::json;

use super::{
    books::volume_name,
    people::{self, SECRET_NAME},
};
use crate::{
    api::{Kind, Verb},
    driver::Fate,
    kubernetes,
    network::Message,
    objects::{self, SELECTED_NODE},
    process::Program::Provisioner,
    script::Move::{self, Do, Reconcile, Until},
    storage,
    world::World,
};

pub const OPEN: Move = Reconcile(Fate::LosesReply);
pub const FINAL: Move = Reconcile(Fate::ActsAndFails);
pub const SUCCESS: Move = Reconcile(Fate::Succeeds);
pub const CRASH: Move = Do(|world| world.crash(Provisioner));
pub const KUBERNETES: Move = Do(kubernetes::bind_and_release);
pub const UNTIL_PVS_ARE_SYNCED: Move = Until(|message| is_request(message, Verb::List, Kind::Volume));
pub const UNTIL_ATTACHMENTS_ARE_SYNCED: Move = Until(|message| is_request(message, Verb::List, Kind::Attachment));
pub const UNTIL_PV_IS_READ: Move = Until(|message| is_request(message, Verb::Get, Kind::Volume));
pub const UNTIL_CLAIM_IS_READ: Move = Until(|message| is_request(message, Verb::Get, Kind::Claim));

pub const CREATE_CLAIM: Move = Do(|world| people::create_claim(world, "a"));
pub const DELETE_CLAIM: Move = Do(|world| drop(world.store.delete(Kind::Claim, "a")));
pub const BIND_ELSEWHERE: Move =
    Do(|world| world.store.merge(Kind::Claim, "a", &json!({"spec": {"volumeName": "pv"}})));
pub const MOVE_CLAIM: Move = Do(|world| annotate_claim(world, SELECTED_NODE));
pub const NAME_ANOTHER_SECRET: Move = Do(|world| annotate_claim(world, SECRET_NAME));

pub const DELETE_CLASS: Move = Do(people::delete_class);
pub const CLASS_RETAINS: Move = Do(|world| people::set_class(world, objects::class("Retain", "x")));
pub const CLASS_DELETES: Move = Do(|world| people::set_class(world, objects::class("Delete", "x")));
pub const CLASS_ON_Y: Move = Do(|world| people::set_class(world, objects::class("Delete", "y")));
pub const CLASS_OF_ANOTHER_DRIVER: Move = Do(|world| {
    people::set_class(
        world,
        json!({"provisioner": "another", "reclaimPolicy": "Delete", "parameters": {"server": "x"}}),
    );
});
pub const CLASS_WITH_SECRET: Move = Do(|world| {
    world.provisioner.has_secret = true;
    people::delete_or_create_secrets(world);
    people::set_class(world, objects::class("Delete", "x"));
});

/// Somebody writes a PV with the volume's own name.
pub const OWN_PV_RETAINS: Move = Do(|world| write_own_pv(world, "Retain", "x"));
pub const OWN_PV_DELETES: Move = Do(|world| write_own_pv(world, "Delete", "x"));
pub const OWN_PV_ON_Y: Move = Do(|world| write_own_pv(world, "Delete", "y"));
/// Somebody writes a PV of another name for the volume.
pub const IMPORT_RETAINS: Move = Do(|world| import(world, "Retain"));
pub const IMPORT_DELETES: Move = Do(|world| import(world, "Delete"));
pub const RETAIN_PV: Move = Do(|world| people::set_policy(world, &first_volume(world), "Retain"));
pub const UNRETAIN_PV: Move = Do(|world| people::set_policy(world, &first_volume(world), "Delete"));
pub const REMOVE_PVS: Move =
    Do(|world| world.store.all(Kind::Volume).iter().for_each(|it| people::remove_pv(world, it)));

pub fn is_request(message: &Message, verb: Verb, kind: Kind) -> bool {
    matches!(message, Message::Request(request, _) if request.verb == verb && request.kind == kind)
}

/// The name of the volume of the first claim.
pub fn first_volume(world: &World) -> String {
    volume_name(&world.store.written().find(|object| object.kind == Kind::Claim).unwrap().uid)
}

fn annotate_claim(world: &mut World, key: &str) {
    world.store.merge(Kind::Claim, "a", &json!({"metadata": {"annotations": {key: "another"}}}));
}

fn write_own_pv(world: &mut World, policy: &str, server: &str) {
    let claim = world.store.written().find(|object| object.kind == Kind::Claim).cloned();
    let name = first_volume(world);
    people::write_pv(world, &name, &storage::handle(server, &name), policy, claim.as_deref());
}

fn import(world: &mut World, policy: &str) {
    let handle = storage::handle("x", &first_volume(world));
    people::write_pv(world, "imported", &handle, policy, None);
}
