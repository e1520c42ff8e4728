//! Compares the driver's volumes with the PVs. It only reports, because other clusters may share the storage.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use metrics::gauge;
use outrigger_common::{cluster::Key, driver::ControllerRpc, text};

use crate::{
    context::Context,
    records::{HandleHash, VolumeRecord},
};

/// The rest are named in later rounds, so that a shared storage does not flood the log.
const MAX_NAMED_IN_A_ROUND: usize = 1000;
/// CSI allows a volume ID 128 bytes, and real ones reach a few hundred.
const MAX_HANDLE_BYTES: usize = 1024;

/// The names that the last round found, of one kind of mismatch.
#[derive(Default)]
struct Mismatches {
    /// Whether each has been logged.
    last_round: BTreeMap<String, bool>,
}

impl Mismatches {
    /// A volume that is being made or deleted can mismatch once, so a name counts from its second round in a row. Gives
    /// how many count, and those to log now.
    fn add_round(&mut self, names: BTreeSet<String>) -> (usize, Vec<String>) {
        let (earlier, mut count, mut to_log) = (std::mem::take(&mut self.last_round), 0, Vec::new());
        for name in names {
            let was_logged = earlier.get(&name).copied();
            count += usize::from(was_logged.is_some());
            let logs_now = was_logged == Some(false) && to_log.len() < MAX_NAMED_IN_A_ROUND;
            if logs_now {
                to_log.push(name.clone());
            }
            self.last_round.insert(name, logs_now || was_logged == Some(true));
        }
        (count, to_log)
    }
}

#[derive(Default)]
struct Audit {
    volumes_without_pv: Mismatches,
    pvs_without_volume: Mismatches,
}

pub async fn run(context: Arc<Context>, interval: Duration) {
    if let Err(error) = context.require(ControllerRpc::ListVolumes) {
        return tracing::warn!(err = %error, "--audit-volumes-interval has no effect");
    }
    let mut audit = Audit::default();
    loop {
        if let Err(error) = audit.round(&context).await {
            tracing::warn!(err = text::with_causes(&*error), "Dropping a round of the audit");
        }
        tokio::time::sleep(interval).await;
    }
}

impl Audit {
    async fn round(&mut self, context: &Context) -> anyhow::Result<()> {
        // Each PV's volume, and whether the driver has listed it.
        let mut expected: HashMap<HandleHash, bool> =
            context.volumes.collect(|_, volume| Some((volume.id?, false))).into_iter().collect();
        let mut unexpected = HashMap::new();
        let listing = context.driver.list_volumes(0, |entry| {
            let Some(handle) = entry.volume.map(|volume| volume.volume_id).filter(|id| !id.is_empty()) else { return };
            let id = HandleHash::of_handle(context.scope.plugin, &handle);
            match expected.get_mut(&id) {
                Some(is_listed) => *is_listed = true,
                None => drop(unexpected.insert(id, text::prefix(&handle, MAX_HANDLE_BYTES).to_owned())),
            }
        });
        listing.await?;

        let describe = |name: &Key, volume: &VolumeRecord| Some((name.clone(), volume.id?, volume.is_to_be_deleted()));
        let mut unlisted = BTreeSet::new();
        for (name, id, is_to_be_deleted) in &*context.volumes.sync(|volumes| volumes.collect(describe)).await? {
            unexpected.remove(id);
            if expected.get(id) == Some(&false) && !is_to_be_deleted {
                unlisted.insert(name.to_string());
            }
        }

        let (volumes, handles) = self.volumes_without_pv.add_round(unexpected.into_values().collect());
        for handle in handles {
            tracing::warn!(volume = handle, "The driver lists a volume that no PV names; another cluster may use it");
        }
        let (pvs, names) = self.pvs_without_volume.add_round(unlisted);
        for name in names {
            tracing::warn!(pv = name, "The driver does not list the volume of a PV");
        }
        show(volumes, pvs);
        Ok(())
    }
}

/// A replica that no longer leads reports no mismatches.
impl Drop for Audit {
    fn drop(&mut self) {
        show(0, 0);
    }
}

fn show(volumes_without_pv: usize, pvs_without_volume: usize) {
    let value = |count| u32::try_from(count).unwrap_or(u32::MAX);
    gauge!("csi_sidecar_audit_volumes_without_pv").set(value(volumes_without_pv));
    gauge!("csi_sidecar_audit_pvs_without_volume").set(value(pvs_without_volume));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mismatch_counts_from_its_second_round_in_a_row_and_is_logged_once() {
        let mut mismatches = Mismatches::default();
        for (round, count, logged) in
            [("a b", 0, ""), ("a c", 1, "a"), ("a b c", 2, "c"), ("b", 1, "b"), ("a", 0, ""), ("a", 1, "a")]
        {
            let (counted, to_log) = mismatches.add_round(round.split(' ').map(String::from).collect());
            assert_eq!((counted, &*to_log.join(" ")), (count, logged), "{round}");
        }
    }

    #[test]
    fn the_names_past_one_rounds_limit_are_logged_in_the_next() {
        let (mut mismatches, count) = (Mismatches::default(), MAX_NAMED_IN_A_ROUND + 5);
        let logged = [(); 4].map(|()| mismatches.add_round((0..count).map(|it| it.to_string()).collect()).1.len());
        assert_eq!(logged, [0, MAX_NAMED_IN_A_ROUND, 5, 0]);
    }
}
