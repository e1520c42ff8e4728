//! Compares the driver's volumes with the PVs. It only reports, because other clusters may share the storage.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use metrics::gauge;
use outrigger_common::{cluster::Key, driver::ControllerRpc, migration::VolumeIdentity, text};

use crate::{context::Context, records::VolumeRecord};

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

/// A value for each volume, which is also found by a handle that gives fewer parts or more.
#[derive(Default)]
struct ByName<T>(HashMap<u64, Vec<(VolumeIdentity, T)>>);

impl<T> ByName<T> {
    fn insert(&mut self, id: VolumeIdentity, value: T) {
        self.0.entry(id.name_hash()).or_insert_with(|| Vec::with_capacity(1)).push((id, value));
    }

    fn matching(&mut self, id: VolumeIdentity) -> impl Iterator<Item = &mut T> {
        let same_name = self.0.get_mut(&id.name_hash()).into_iter().flatten();
        same_name.filter(move |(known, _)| known.may_equal(id)).map(|(_, value)| value)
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
        let mut expected = ByName::default();
        for id in context.volumes.collect(|_, volume| volume.id) {
            expected.insert(id, false);
        }
        let mut unexpected = ByName::default();
        let listing = context.driver.list_volumes(0, |entry| {
            let Some(handle) = entry.volume.map(|volume| volume.volume_id).filter(|id| !id.is_empty()) else { return };
            let id = VolumeIdentity::of_handle(context.scope.plugin, &handle);
            let mut has_pv = false;
            for is_listed in expected.matching(id) {
                *is_listed = true;
                has_pv = true;
            }
            if !has_pv {
                unexpected.insert(id, Some(text::prefix(&handle, MAX_HANDLE_BYTES).to_owned()));
            }
        });
        listing.await?;

        let describe = |name: &Key, volume: &VolumeRecord| Some((name.clone(), volume.id?, volume.is_to_be_deleted()));
        let mut unlisted = BTreeSet::new();
        for (name, id, is_to_be_deleted) in &*context.volumes.sync(|volumes| volumes.collect(describe)).await? {
            unexpected.matching(*id).for_each(|handle| *handle = None);
            if !is_to_be_deleted && expected.matching(*id).map(|is_listed| *is_listed).max() == Some(false) {
                unlisted.insert(name.to_string());
            }
        }

        let without_pv = unexpected.0.into_values().flatten().filter_map(|(_, handle)| handle);
        let (volumes, handles) = self.volumes_without_pv.add_round(without_pv.collect());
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
