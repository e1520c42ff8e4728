//! Upstream's provisioner, for the terms in which it leads. It knows nothing of the journal.

use outrigger_common::storage::PersistentVolumeClaim;

use super::{
    fixtures::{self, SERVER},
    world::{Reached, World},
};
use crate::records::FINALIZER;

#[derive(Default)]
pub struct Upstream {
    /// The claims whose last call may still be running.
    in_progress: Vec<PersistentVolumeClaim>,
}

impl Upstream {
    /// Looks at every claim and every PV once.
    pub fn work(&mut self, world: &mut World) {
        let objects = world.cluster.now().clone();
        let mut claims = std::mem::take(&mut self.in_progress);
        claims.retain(|claim| objects.claim(&fixtures::claim_ref(&claim.metadata)).is_none());
        let all = objects.claims.values().map(|claim| &claim.object);
        claims.extend(all.filter(|claim| objects.waits(&fixtures::claim_ref(&claim.metadata))).cloned());
        for claim in claims {
            self.provision(claim, world);
        }
        for (name, volume) in &objects.volumes {
            let meta = &volume.object.metadata;
            let is_due = volume.is_released_for_deletion() && (!meta.is_deleting() || meta.has_finalizer(FINALIZER));
            if !is_due || objects.attachments.contains(name) {
                continue;
            }
            world.tell(|| format!("upstream deletes {name}"));
            if !volume.has_consent {
                world.violate(format!("upstream deletes {name}, which only we would have given the policy Delete"));
            }
            if world.call_delete(volume.handle()) {
                world.cluster.change(|objects| drop(objects.volumes.remove(name)));
            }
        }
    }

    fn provision(&mut self, claim: PersistentVolumeClaim, world: &mut World) {
        let (meta, objects) = (&claim.metadata, world.cluster.now());
        let name = format!("pvc-{}", meta.uid);
        let Some(class) = objects.class.clone().filter(|_| !objects.volumes.contains_key(name.as_str())) else {
            return;
        };
        let fate = world.fate();
        let handle = world.driver.create(&class.parameters[SERVER], &name, &meta.name, fate);
        world.tell(|| format!("upstream asks for {handle}: {fate:?}"));
        if fate.is_final_error() {
            return;
        }
        if fate.error().is_some() {
            return self.in_progress.push(claim);
        }
        if world.driver.volumes[&handle].is_too_small {
            world.call_delete(&handle);
            return self.in_progress.push(claim);
        }
        if world.cluster.leases.0.values().any(|entries| entries.keys().any(|key| key.ends_with(&meta.uid))) {
            world.reach(Reached::PvByUpstreamForOurEntry);
        }
        let mut volume = fixtures::volume(&name, &handle, class.reclaim_policy, meta);
        volume.metadata.finalizers.push(FINALIZER.into());
        world.cluster.create_pv(volume, true, false);
    }
}
