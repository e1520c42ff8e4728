//! One claim and its PV with a lagging cache, for the table tests of both planners.

use jiff::Timestamp;
use outrigger_common::cluster::secrets::SecretRef;
use tokio::time::Instant;

use crate::{
    records::{ClaimRecord, VolumeRecord},
    status::Status,
    step::{Observed, Patched, SecretRead},
};

/// What becomes of one request to the API server or the driver.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Succeeds,
    Fails,
}

impl Fate {
    pub fn result(self) -> Result<(), String> {
        if self == Self::Succeeds { Ok(()) } else { Err("scripted failure".into()) }
    }

    pub fn of_secret(self, reference: Option<SecretRef>) -> SecretRead {
        SecretRead { reference, result: self.result() }
    }
}

/// Every version of an object, and the one that the cache holds.
pub struct History<R> {
    versions: Vec<R>,
    cached: usize,
}

impl<R: Clone> History<R> {
    fn new(first: R) -> Self {
        Self { versions: vec![first], cached: 0 }
    }

    pub fn live(&self) -> &R {
        self.versions.last().unwrap()
    }

    /// A write by somebody else, which the cache does not show yet.
    pub fn edit(&mut self, change: impl FnOnce(&mut R)) {
        let mut next = self.live().clone();
        change(&mut next);
        self.versions.push(next);
    }

    pub fn get(&mut self, fate: Fate) -> Result<(), String> {
        fate.result()?;
        self.catch_up();
        Ok(())
    }

    /// A patch that is guarded by the cached version.
    pub fn patch(&mut self, fate: Fate, change: impl FnOnce(&mut R)) -> Patched {
        let is_current = self.cached + 1 == self.versions.len();
        if is_current && fate != Fate::Fails {
            self.edit(change);
        }
        match self.get(fate) {
            Ok(()) if is_current => Patched::Applied,
            Ok(()) => Patched::Outdated,
            Err(error) => Patched::Failed(error),
        }
    }

    fn catch_up(&mut self) {
        self.cached = self.versions.len() - 1;
    }
}

pub struct Cluster {
    pub claim: History<ClaimRecord>,
    pub volume: History<VolumeRecord>,
}

impl Cluster {
    pub fn new(claim: ClaimRecord, volume: VolumeRecord) -> Self {
        Self { claim: History::new(claim), volume: History::new(volume) }
    }

    pub fn observe(&self) -> Observed<'_> {
        Observed {
            claim: Some(&self.claim.versions[self.claim.cached]).filter(|claim| claim.is_unsettled()),
            volume: Some(&self.volume.versions[self.volume.cached]),
            now: Instant::now(),
            timestamp: Timestamp::UNIX_EPOCH,
        }
    }

    pub fn patch_claim(&mut self, fate: Fate, status: &Status) -> Patched {
        self.claim.patch(fate, |claim| claim.status = status.clone())
    }
}
