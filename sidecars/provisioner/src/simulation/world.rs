//! All that outlives a provisioner's process, and the books that a history is judged by.

use std::collections::{BTreeMap, BTreeSet};

use outrigger_common::storage::ClaimRef;

use super::{
    cluster::Cluster,
    driver::{Driver, Fate},
};
use crate::scope::Scope;

macro_rules! endings {
    ($($name:ident,)*) => {
        /// What histories must reach now and then, or else the rules would hold for want of a chance to break them.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Reached { $($name,)* }

        impl Reached {
            pub const ALL: &[Self] = &[$(Self::$name,)*];
        }
    };
}

endings! {
    PvForWaitingClaim,
    PvForDeletedClaim,
    PvRetainedByNewClass,
    PvByUpstreamForOurEntry,
    Orphan,
    OrphanInUsedFolder,
    OrphanOfAnotherName,
    BareOrphan,
    LeftToAnotherPv,
    DroppedAfterFinalErrors,
    GaveUp,
    WarnedOfOldRequest,
    WarnedDespitePv,
    StuckWithoutSecret,
    Superseded,
    Discarded,
    DiscardedForLaterClaim,
    Deleted,
    DeleteHeldByPv,
    DeleteHeldByAttachment,
    DeleteCalledOff,
    OrphanExpired,
    OrphanSpared,
    EndsInPv,
    EndsInWarning,
}

/// What could lead us back to a volume that has no PV. Upstream has only its memory.
#[derive(Default)]
pub struct Traces {
    /// The running process has asked for it.
    pub in_memory: bool,
    /// Its entry was stored, and no restore has undone that.
    pub in_journal: bool,
}

pub struct World {
    pub random: fastrand::Rng,
    pub cluster: Cluster,
    pub driver: Driver,
    /// Out of 100: how often a request to the API server fails, and a call to the driver.
    pub api_faults: u8,
    pub driver_faults: u8,
    /// What can befall `CreateVolume` in this history.
    pub fates: Vec<Fate>,
    /// The volumes that we must keep in sight, by handle: a call of ours made them with no final error, and nobody else
    /// has since taken away a PV of theirs, or their last trace.
    pub accountable: BTreeMap<String, Traces>,
    pub has_restored: bool,
    /// The claims for which the running process has called the driver, in order.
    pub calls: Vec<ClaimRef>,
    /// The names of the volumes that a warning has named.
    pub warned: BTreeSet<String>,
    pub reached: BTreeSet<Reached>,
    pub violation: Option<String>,
    /// What has happened, if it is to be told.
    pub story: Option<Vec<String>>,
}

impl World {
    /// An empty world without faults.
    pub fn new(scope: Scope, random: fastrand::Rng, is_told: bool) -> Self {
        Self {
            random,
            cluster: Cluster::new(scope),
            driver: Driver::default(),
            api_faults: 0,
            driver_faults: 0,
            fates: Vec::new(),
            accountable: BTreeMap::new(),
            has_restored: false,
            calls: Vec::new(),
            warned: BTreeSet::new(),
            reached: BTreeSet::new(),
            violation: None,
            story: is_told.then(Vec::new),
        }
    }

    pub fn tell(&mut self, line: impl FnOnce() -> String) {
        if let Some(story) = &mut self.story {
            story.push(line().replace("-0000-0000-0000-000000000000", "").replace("00000", ""));
        }
    }

    pub fn reach(&mut self, ending: Reached) {
        self.reached.insert(ending);
    }

    pub fn violate(&mut self, violation: String) {
        self.tell(|| format!("VIOLATION: {violation}"));
        self.violation.get_or_insert(violation);
    }

    pub fn api_fails(&mut self) -> bool {
        self.random.u8(..100) < self.api_faults
    }

    pub fn driver_fails(&mut self) -> bool {
        self.random.u8(..100) < self.driver_faults
    }

    pub fn fate(&mut self) -> Fate {
        let fault = if self.driver_fails() { self.random.choice(&self.fates) } else { None };
        fault.copied().unwrap_or(Fate::Succeeds)
    }

    pub fn end_process(&mut self) {
        self.calls.clear();
        self.erase_traces(|_, traces| traces.in_memory = false);
    }

    /// A volume that is left with no trace and no PV is no longer ours to find.
    pub fn erase_traces(&mut self, erase: impl Fn(&str, &mut Traces)) {
        let objects = self.cluster.now();
        self.accountable.retain(|handle, traces| {
            erase(handle, traces);
            traces.in_memory || traces.in_journal || objects.volumes_of(handle).next().is_some()
        });
    }

    pub fn delete_volume(&mut self, handle: &str) {
        self.driver.volumes.remove(handle);
        self.accountable.remove(handle);
    }

    /// A call of `DeleteVolume`, which may fail before or after its work. True if it is answered with success.
    pub fn call_delete(&mut self, handle: &str) -> bool {
        let fails = self.driver_fails();
        if !fails || self.random.bool() {
            self.delete_volume(handle);
        }
        !fails
    }
}
