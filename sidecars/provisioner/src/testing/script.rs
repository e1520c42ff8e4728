//! A history that is written out move by move, for the table tests of [`create::next`](crate::create::next).

use std::{collections::BTreeSet, sync::Arc};

use outrigger_common::storage::ReclaimPolicy;

pub use super::driver::Fate;
use super::{
    cluster::Cluster,
    creating::{Creator, World},
    fixtures,
    process::Memory,
};
use crate::{intent::work_key, records::SELECTED_NODE};

#[derive(Clone, Copy, Debug)]
pub enum Move {
    /// One reconcile, in which a call of `CreateVolume` has this fate.
    Reconcile(Fate),
    /// A reconcile that goes as far as such a call. The next one finishes it.
    Call(Fate),
    Restart,
    /// From now on the watches deliver nothing.
    StallWatches,
    DeleteClaim,
    /// Replaces the claim by another of its name.
    ReuseName,
    /// One reconcile of that later claim.
    ReconcileLater,
    /// A minute goes by.
    Wait,
    BindToAnotherPv,
    /// Replaces the StorageClass by one with this policy and this server.
    Class(ReclaimPolicy, &'static str),
    /// Replaces it by one that takes its Secret's name from the claim.
    ClassWithSecret,
    /// Replaces it by one with the same parameters, for another driver.
    ClassOfAnotherDriver,
    DeleteClass,
    /// The claim names another Secret.
    NameAnotherSecret,
    /// The claim selects another node.
    SelectAnotherNode,
    /// Someone writes a PV with the volume's own name, for the volume on this server.
    OwnPv(ReclaimPolicy, &'static str),
    /// Someone writes a PV of another name for the volume.
    Import(ReclaimPolicy),
    RemovePvs,
    /// Kubernetes binds and releases.
    Kubernetes,
}

/// Begins with a waiting claim whose StorageClass says `Delete` and the server `x`. Gives the steps of the last
/// reconcile, with `V` for the volume's name and no digits after `V-orphan`.
pub fn play(moves: &[Move]) -> Vec<String> {
    let settings = fixtures::settings();
    let cluster = Cluster::new(settings.scope.clone());
    let mut world = World { cluster, fate: Fate::Succeeds, too_small: BTreeSet::new(), steps: Vec::new() };
    replace_class(&mut world, ReclaimPolicy::Delete, "x");
    let claim = fixtures::claim("a", world.cluster.tick());
    let (meta, name) = (&claim.metadata, format!("pvc-{}", claim.metadata.uid));
    let key = work_key(&meta.key(), &meta.uid);
    world.cluster.put_claim(claim.clone());
    let (mut memory, mut creator, mut is_stalled) = (Memory::new(&mut world.cluster), Creator::new(&settings), false);

    for &next in moves {
        let cluster = &mut world.cluster;
        match next {
            Move::Reconcile(fate) | Move::Call(fate) => {
                world.fate = fate;
                world.steps.clear();
                while creator.step(&key, &mut memory, &mut world) {
                    if matches!(next, Move::Call(_)) && world.steps.iter().any(|step| step == "CreateVolume") {
                        break;
                    }
                }
            }
            Move::Restart => (memory, creator) = (Memory::new(&mut world.cluster), Creator::new(&settings)),
            Move::StallWatches => is_stalled = true,
            Move::DeleteClaim => cluster.change(|objects| objects.claims.clear()),
            Move::ReuseName => cluster.put_claim(fixtures::claim("a", 999)),
            Move::ReconcileLater => {
                world.fate = Fate::Succeeds;
                world.steps.clear();
                let later = fixtures::meta("ns", "a", 999);
                while creator.step(&work_key(&later.key(), &later.uid), &mut memory, &mut world) {}
            }
            Move::Wait => cluster.clock += 60,
            Move::BindToAnotherPv => {
                let mut bound = claim.clone();
                bound.spec.volume_name = "another".into();
                cluster.put_claim(bound);
            }
            Move::Class(policy, server) => replace_class(&mut world, policy, server),
            Move::ClassWithSecret => {
                let class = fixtures::class(cluster.tick(), ReclaimPolicy::Delete, "x", true);
                cluster.change(|objects| objects.class = Some(class));
            }
            Move::ClassOfAnotherDriver => {
                let mut class = fixtures::class(cluster.tick(), ReclaimPolicy::Delete, "x", false);
                Arc::make_mut(&mut class).provisioner = "another".into();
                cluster.change(|objects| objects.class = Some(class));
            }
            Move::NameAnotherSecret => cluster.annotate_claim(&meta.key(), fixtures::SECRET_NAME, "another"),
            Move::SelectAnotherNode => cluster.annotate_claim(&meta.key(), SELECTED_NODE, "another"),
            Move::DeleteClass => cluster.change(|objects| objects.class = None),
            Move::OwnPv(policy, server) => {
                cluster.create_pv(fixtures::volume(&name, &format!("{server}:{name}"), policy, meta));
            }
            Move::Import(policy) => {
                let owner = fixtures::meta("ns", "gone", 0);
                cluster.create_pv(fixtures::volume("imported", &format!("x:{name}"), policy, &owner));
            }
            Move::RemovePvs => cluster.change(|objects| objects.volumes.clear()),
            Move::Kubernetes => cluster.bind_and_release(),
        }
        if !is_stalled {
            memory.catch_up(&world.cluster);
        }
    }
    let step_of = |step: &String| {
        let step = step.replace(&name, "V").replace("-0000-0000-0000-000000000000", "").replace("00000", "");
        let shorten = |word| if str::starts_with(word, "V-orphan-") { "V-orphan" } else { word };
        step.split(' ').map(shorten).collect::<Vec<_>>().join(" ")
    };
    world.steps.iter().map(step_of).collect()
}

fn replace_class(world: &mut World, policy: ReclaimPolicy, server: &str) {
    let class = fixtures::class(world.cluster.tick(), policy, server, false);
    world.cluster.change(|objects| objects.class = Some(class));
}
