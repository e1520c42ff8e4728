//! What users and administrators do, with no regard for the work in progress.

use outrigger_common::{
    cluster::{Key, ObjectMeta},
    storage::{Phase, ReclaimPolicy},
};

use super::{cluster::Objects, fixtures, world::World};
use crate::{journal::testing::Leases, records::SELECTED_NODE};

#[derive(Clone, Copy, Debug)]
pub enum Deed {
    CreateClaim,
    DeleteClaim,
    /// Deletes a claim and makes it again under its name.
    ReuseName,
    /// Selects another node for a claim, or ours again.
    MoveClaim,
    /// Changes the annotation that names a claim's Secret.
    NameAnotherSecret,
    ChangePolicy,
    DeletePv,
    StripFinalizers,
    /// Sets a PV to `Retain`, and removes it and its claim by force.
    RetainAndRemove,
    /// Makes a PV for a volume that the driver has.
    Import,
    /// Points a released PV at a waiting claim.
    Rebind,
    ReplaceClass,
    DeleteClass,
    AttachOrDetach,
    DeleteOrCreateSecret,
    BackUp,
    RestoreLeases,
    RestoreEtcd,
}

impl Deed {
    /// Those that only some histories have. Every history has claims, and backups.
    pub const OPTIONAL: [Self; 15] = [
        Self::ReuseName,
        Self::MoveClaim,
        Self::NameAnotherSecret,
        Self::ChangePolicy,
        Self::DeletePv,
        Self::StripFinalizers,
        Self::RetainAndRemove,
        Self::Import,
        Self::Rebind,
        Self::ReplaceClass,
        Self::DeleteClass,
        Self::AttachOrDetach,
        Self::DeleteOrCreateSecret,
        Self::RestoreLeases,
        Self::RestoreEtcd,
    ];
}

pub struct People {
    /// Whether their StorageClasses name a Secret.
    has_secret: bool,
    /// The cluster's position at each backup, and the Leases.
    backups: Vec<(usize, Leases)>,
}

impl People {
    pub fn new(has_secret: bool) -> Self {
        Self { has_secret, backups: Vec::new() }
    }

    pub fn act(&mut self, deed: Deed, world: &mut World) {
        let name = if world.random.u8(..4) == 0 { "b" } else { "a" };
        let volume = world.random.choice(world.cluster.now().volumes.keys()).cloned();
        match (deed, volume) {
            (Deed::CreateClaim, _) => create_claim(name, world),
            (Deed::DeleteClaim, _) => delete_claim(&Key::new("ns", name), world),
            (Deed::ReuseName, _) => {
                delete_claim(&Key::new("ns", name), world);
                create_claim(name, world);
            }
            (Deed::MoveClaim, _) => annotate_claim(name, SELECTED_NODE, [fixtures::NODE, "another"], world),
            (Deed::NameAnotherSecret, _) => annotate_claim(name, fixtures::SECRET_NAME, ["secret", "another"], world),
            (Deed::Import, _) => import(world),
            (Deed::ReplaceClass, _) => self.replace_class(world),
            (Deed::DeleteClass, _) => {
                world.tell(|| "the class is deleted".into());
                world.cluster.change(|objects| objects.class = None);
            }
            (Deed::DeleteOrCreateSecret, _) => {
                let uid = world.cluster.tick().to_string();
                world.cluster.secret = world.cluster.secret.is_none().then_some(uid);
                world.tell(|| "the Secret is deleted or made again".into());
            }
            (Deed::BackUp, _) => {
                world.tell(|| format!("backup {}", self.backups.len()));
                self.backups.push((world.cluster.position(), world.cluster.leases.clone()));
            }
            (Deed::RestoreLeases | Deed::RestoreEtcd, _) => self.restore(deed, world),
            (_, Some(volume)) => change_pv(deed, &volume, world),
            (_, None) => {}
        }
    }

    pub fn replace_class(&self, world: &mut World) {
        let (policy, server) = (policy(world), if world.random.u8(..4) == 0 { "y" } else { "x" });
        world.tell(|| format!("the class is now {policy:?} on {server}"));
        let class = fixtures::class(world.cluster.tick(), policy, server, self.has_secret);
        world.cluster.change(|objects| objects.class = Some(class));
    }

    /// A restore can take away the only record of a volume, and nothing could make up for that.
    fn restore(&self, deed: Deed, world: &mut World) {
        let Some(number) = world.random.choice(0..self.backups.len()) else { return };
        world.tell(|| format!("{deed:?} from backup {number}"));
        world.has_restored = true;
        let (position, leases) = &self.backups[number];
        let lost = std::mem::replace(&mut world.cluster.leases, leases.clone());
        if matches!(deed, Deed::RestoreEtcd) {
            let old = world.cluster.at(*position).clone();
            let loses_pv = |handle: &str| {
                let has_pv = |objects: &Objects| objects.volumes_of(handle).next().is_some();
                let is_kept = old.volumes_of(handle).any(|(_, volume)| !volume.is_removed_by_person);
                let is_squatted = old.volumes.keys().any(|name| handle.ends_with(name.as_str()));
                !is_kept && (is_squatted || world.cluster.ever_since(*position, has_pv))
            };
            world.accountable.retain(|handle, _| !loses_pv(handle));
            world.cluster.change(|objects| *objects = old);
        }
        for (shard, annotations) in &lost.0 {
            let is_lost =
                |(key, entry): &(&String, &String)| leases.0.get(shard).and_then(|it| it.get(*key)) != Some(entry);
            for uid in annotations.iter().filter(is_lost).filter_map(|(key, _)| key.rsplit('/').next()) {
                world.erase_traces(|handle, traces| traces.in_journal &= !handle.ends_with(uid));
            }
        }
    }
}

fn policy(world: &mut World) -> ReclaimPolicy {
    if world.random.u8(..3) == 0 { ReclaimPolicy::Retain } else { ReclaimPolicy::Delete }
}

fn create_claim(name: &str, world: &mut World) {
    if !world.cluster.now().claims.contains_key(&Key::new("ns", name)) {
        let claim = fixtures::claim(name, world.cluster.tick());
        world.tell(|| format!("the claim {name} is made as {}", claim.metadata.uid));
        world.cluster.put_claim(claim);
    }
}

fn delete_claim(key: &Key, world: &mut World) {
    if world.cluster.now().claims.contains_key(key) {
        world.tell(|| format!("the claim {key} is deleted"));
        world.cluster.change(|objects| drop(objects.claims.remove(key)));
    }
}

fn annotate_claim(name: &str, annotation: &str, values: [&str; 2], world: &mut World) {
    let value = values[world.random.usize(..2)];
    world.tell(|| format!("the claim {name}, if it exists, gets {annotation}={value}"));
    world.cluster.annotate_claim(&Key::new("ns", name), annotation, value);
}

fn some_waiting_claim(world: &mut World) -> Option<ObjectMeta> {
    let claim = world.random.choice(world.cluster.now().claims.values())?;
    claim.object.spec.volume_name.is_empty().then(|| claim.object.metadata.clone())
}

fn import(world: &mut World) {
    let Some(handle) = world.random.choice(world.driver.volumes.keys()).cloned() else { return };
    let claim = some_waiting_claim(world).unwrap_or_else(|| fixtures::meta("ns", "gone", 0));
    let own_name = world.driver.volumes[&handle].name.clone();
    let name = if world.random.u8(..4) == 0 { own_name } else { format!("imported-{}", world.cluster.tick()) };
    // The provisioner takes a PV of a volume's name on trust, even if a person has put another volume in it.
    world.accountable.retain(|other, _| *other == handle || !other.ends_with(&name));
    let policy = policy(world);
    world.tell(|| format!("{handle} is imported as {name}, with {policy:?}, for the claim {}", claim.uid));
    world.cluster.create_pv(fixtures::volume(&name, &handle, policy, &claim), true, false);
}

fn change_pv(deed: Deed, name: &Key, world: &mut World) {
    let volume = world.cluster.now().volumes[name].clone();
    world.tell(|| format!("{deed:?} {name}, which has {:?}", volume.policy()));
    if matches!(deed, Deed::DeletePv | Deed::RetainAndRemove) {
        world.accountable.remove(volume.handle());
    }
    match deed {
        Deed::ChangePolicy => world.cluster.edit_pv(name, |volume| {
            let is_retained = volume.policy() == ReclaimPolicy::Retain;
            volume.object.spec.persistent_volume_reclaim_policy =
                if is_retained { ReclaimPolicy::Delete } else { ReclaimPolicy::Retain };
            volume.has_consent = true;
        }),
        Deed::DeletePv => {
            world.cluster.edit_pv(name, |volume| volume.is_removed_by_person = true);
            world.cluster.delete_pv(name);
        }
        Deed::StripFinalizers => world.cluster.edit_pv(name, |volume| volume.object.metadata.finalizers.clear()),
        Deed::RetainAndRemove => {
            world.cluster.edit_pv(name, |it| it.object.spec.persistent_volume_reclaim_policy = ReclaimPolicy::Retain);
            if let Some(claim) =
                volume.object.spec.claim_ref.as_ref().filter(|it| world.cluster.now().claim(it).is_some())
            {
                delete_claim(&claim.key(), world);
            }
            world.cluster.change(|objects| drop(objects.volumes.remove(name)));
        }
        Deed::Rebind => {
            let Some(claim) = some_waiting_claim(world).filter(|_| volume.object.status.phase == Phase::Released)
            else {
                return;
            };
            world.cluster.edit_pv(name, |volume| volume.object.spec.claim_ref = Some(fixtures::claim_ref(&claim)));
            world.cluster.bind_and_release();
        }
        _ => world.cluster.change(|objects| {
            if !objects.attachments.remove(name) {
                objects.attachments.insert(name.clone());
            }
        }),
    }
}
