//! What users do to the size and the VolumeAttributesClass of a claim.

use serde_json::json;

use super::rules;
use crate::{
    api::Kind,
    driver::CLASS_NAME,
    history::{Calm, Theme},
    kubernetes,
    objects::{self, DRIVER},
    process::Program,
    script::Move::Do,
    world::World,
};

const CLAIM: &str = "a";
const CLASSES: [&str; 3] = ["slow", "quick", "quickest"];

pub static THEME: Theme = Theme {
    name: "resizing",
    prepare,
    openings: &[&[Do(request_more)], &[Do(name_class)]],
    deeds: &[(request_more, -1..4), (name_class, -1..5), (replace_claim, -2..2)],
    controllers: &[kubernetes::expand_file_systems],
    length: 10..60,
    calms: &[Calm::new(|_| {}, rules::due)],
};

fn prepare(world: &mut World) {
    world.storage.has_file_systems = world.chance(50);
    world.resizer.is_recovery_off = world.chance(30);
    let recovers = !world.resizer.is_recovery_off;
    let gates =
        format!("--feature-gates=RecoverVolumeExpansionFailure={recovers},AnnotateFsResize={}", world.chance(50));
    world.deploy(Program::Resizer, &[&gates]);
    create_classes(world);
    objects::create_bound_claim(world, CLAIM, &json!({}));
}

pub fn create_classes(world: &mut World) {
    for name in CLASSES {
        world.store.create(
            Kind::AttributesClass,
            name,
            json!({"driverName": DRIVER, "parameters": {CLASS_NAME: name}}),
        );
    }
}

/// The API server lets only a bound claim grow.
pub fn request_more(world: &mut World) {
    let Some(claim) = world.some(&[Kind::Claim]).filter(|claim| claim.phase() == "Bound") else { return };
    let size = claim.bytes("spec.resources.requests.storage") + world.random.i64(1..9);
    world.store.merge(
        Kind::Claim,
        &claim.name,
        &json!({"spec": {"resources": {"requests": {"storage": size.to_string()}}}}),
    );
}

pub fn name_class(world: &mut World) {
    let Some(claim) = world.some(&[Kind::Claim]).filter(|claim| claim.phase() == "Bound") else { return };
    let patch = json!({"spec": {"volumeAttributesClassName": world.pick(&CLASSES)}});
    world.store.merge(Kind::Claim, &claim.name, &patch);
}

/// A new claim takes over the PV. Of an expansion, its status has nothing but the size.
fn replace_claim(world: &mut World) {
    let old = world.store.delete(Kind::Claim, CLAIM).unwrap();
    let mut patch = json!({"spec": old.at("spec"), "status": old.at("status")});
    for field in ["allocatedResources", "allocatedResourceStatuses", "conditions"] {
        patch["status"][field].take();
    }
    objects::create_bound_claim(world, CLAIM, &patch);
}
