//! Runs the planners and the journal's book against a model of one claim, with crashes between any two steps, lost
//! replies, a stale cache, and people who change things meanwhile.

use jiff::{SignedDuration, Timestamp};
use outrigger_common::{
    driver::{CallError, Code},
    storage::Volume,
};

use super::plan::{self, Aftermath, Closing, Demand, Findings, Namesake, Opening};
use crate::{
    delete::{Chore, FINALIZER},
    journal::{
        Entry, Found,
        testing::{Book, Leases, entry},
    },
};

struct Run {
    random: fastrand::Rng,
    is_calm: bool,
    has_journal: bool,
    now: Timestamp,

    disk_exists: bool,
    /// Someone chose to keep the volume and removed its PV.
    is_retained: bool,
    is_imported: bool,
    claim: Demand,
    volume: Option<Volume>,
    leases: Leases,

    book: Book,
    cached_claim_waits: bool,
    has_had_volume: bool,
}

/// `None` from a step is a crash.
impl Run {
    fn new(seed: u64, has_journal: bool) -> Self {
        Self {
            random: fastrand::Rng::with_seed(seed),
            is_calm: false,
            has_journal,
            now: Timestamp::UNIX_EPOCH,
            disk_exists: false,
            is_retained: false,
            is_imported: false,
            claim: Demand::Here,
            volume: None,
            leases: Leases::default(),
            book: Book::default(),
            cached_claim_waits: true,
            has_had_volume: false,
        }
    }

    fn chance(&mut self, one_in: u8) -> bool {
        !self.is_calm && self.random.u8(..one_in) == 0
    }

    /// What the control plane and people do while the provisioner is between two steps, or down.
    fn meanwhile(&mut self) {
        let [ends, retains, removes] = [12, 10, 8].map(|one_in| self.chance(one_in));
        if ends {
            self.claim = Demand::Ended;
        }
        let Some(volume) = &mut self.volume else { return };
        if self.claim == Demand::Here {
            self.claim = Demand::Served;
        }
        let was_released = volume.status.phase == "Released";
        volume.status.phase = if self.claim == Demand::Served { "Bound" } else { "Released" }.into();
        if retains && !was_released {
            volume.spec.persistent_volume_reclaim_policy = "Retain".into();
        }
        if removes {
            volume.metadata.deletion_timestamp = Some(self.now);
        }
        if volume.metadata.is_deleting() && volume.metadata.finalizers.is_empty() && self.claim != Demand::Served {
            self.is_retained |= volume.spec.persistent_volume_reclaim_policy == "Retain";
            self.volume = None;
        }
    }

    fn step(&mut self) -> Option<()> {
        self.meanwhile();
        if self.is_calm || self.chance(6) {
            self.cached_claim_waits = self.claim == Demand::Here;
        }
        if self.is_calm || self.chance(4) {
            self.leases.commit(&mut self.book, self.now);
        }
        (!self.chance(10)).then_some(())
    }

    fn restart(&mut self) {
        // For a long while another provisioner serves the cluster, and knows nothing of the journal.
        let is_rolled_back = self.chance(6);
        if is_rolled_back {
            self.now += SignedDuration::from_mins(20);
        }
        for _ in 0..6 {
            self.meanwhile();
            if let Some(volume) =
                self.volume.as_mut().filter(|it| is_rolled_back && it.spec.persistent_volume_reclaim_policy == "Retain")
            {
                volume.metadata.finalizers.clear();
            }
        }
        self.is_imported |= self.disk_exists && self.volume.is_none() && self.claim == Demand::Ended && self.chance(6);
        self.book = self.leases.open(&self.random.u64(..).to_string());
        (self.cached_claim_waits, self.has_had_volume) = (self.claim == Demand::Here, false);
    }

    fn delete_disk(&mut self) {
        let is_held = self
            .volume
            .as_ref()
            .is_some_and(|it| it.status.phase != "Released" || it.spec.persistent_volume_reclaim_policy != "Delete");
        assert!(!is_held && !self.is_imported && !self.is_retained, "a volume that is wanted was deleted");
        self.disk_exists = false;
    }

    fn create_disk(&mut self) -> Result<(), CallError> {
        let [is_lost, is_unclear, is_refused, works_anyway] = [4, 8, 8, 2].map(|one_in| self.chance(one_in));
        // CSI lets a driver refuse only what it has not made.
        if is_refused && !self.disk_exists {
            return Err(CallError::answer(Code::OUT_OF_RANGE, ""));
        }
        self.disk_exists |= works_anyway || !(is_lost || is_unclear);
        match () {
            () if is_lost => Err(CallError::unanswered(Code::DEADLINE_EXCEEDED, "")),
            () if is_unclear => Err(CallError::answer(Code::INTERNAL, "")),
            () => Ok(()),
        }
    }

    fn find(&mut self) -> Option<Found> {
        self.book.find(&entry("a", 1).intent.key(), self.now)
    }

    fn clear(&mut self, found: &Found) {
        self.book.clear(&found.entry.intent.key(), Some(&found.entry.owner));
    }

    fn provision(&mut self) -> Option<()> {
        let before = self.find();
        let (mut next, mut demand) = (entry("a", 1), Demand::Here);
        if let Some(found) = &before {
            let has_volume = self.volume.is_some();
            self.step()?;
            demand = self.claim;
            match plan::open(found, has_volume, demand, self.now) {
                Opening::Clear | Opening::GiveUp => {
                    self.clear(found);
                    return Some(());
                }
                Opening::Afresh => next.stale = found.entry.stale,
                Opening::Repeat => next = found.entry.clone(),
            }
        } else if !self.cached_claim_waits
            || self.volume.is_some()
            || (self.has_had_volume && self.claim != Demand::Here)
        {
            self.has_had_volume |= self.volume.is_some();
            return Some(());
        }
        self.step()?;
        self.book.put(next, true, before.as_ref().map(|found| &*found.entry.owner), self.has_journal);
        self.leases.commit(&mut self.book, self.now);
        self.step()?;
        let answer = self.create_disk();
        self.step()?;
        let found = self.find().unwrap();
        match answer.map_err(|error| plan::aftermath(&error, before.is_some(), demand)) {
            Ok(()) => return self.conclude(&found, demand),
            Err(Aftermath::Absent) => self.clear(&found),
            Err(aftermath) => self.book.put(
                Entry { unclear: aftermath == Aftermath::Unclear, ..found.entry },
                true,
                None,
                self.has_journal,
            ),
        }
        Some(())
    }

    fn conclude(&mut self, found: &Found, demand: Demand) -> Option<()> {
        self.has_had_volume = true;
        let namesake = if self.volume.is_some() { Namesake::ThisVolume } else { Namesake::None };
        let findings = Findings {
            namesake,
            has_alias: self.is_imported,
            was_imported: false,
            is_useless: self.chance(8),
            is_stale: found.entry.stale,
            demand,
        };
        match plan::close(findings) {
            closing @ (Closing::Save | Closing::Retain) => {
                let mut volume = Volume::default();
                volume.spec.persistent_volume_reclaim_policy =
                    if closing == Closing::Save { "Delete" } else { "Retain" }.into();
                volume.metadata.finalizers.push(FINALIZER.into());
                self.volume = Some(volume);
            }
            Closing::Discard => self.delete_disk(),
            Closing::Refuse => return Some(()),
            Closing::Clear | Closing::Leave => {}
        }
        self.step()?;
        self.clear(found);
        Some(())
    }

    fn reclaim(&mut self) -> Option<()> {
        self.has_had_volume |= self.volume.is_some();
        let chore = self.volume.as_ref().and_then(|volume| Chore::of(volume, true));
        let Some(chore) = chore.filter(|_| self.book.holder("pvc-1", self.now).is_none()) else { return Some(()) };
        if matches!(chore, Chore::Delete(_)) {
            self.delete_disk();
            self.step()?;
            self.volume.iter_mut().for_each(|volume| volume.metadata.deletion_timestamp = Some(self.now));
        }
        self.step()?;
        self.volume.iter_mut().for_each(|volume| volume.metadata.finalizers.clear());
        Some(())
    }

    /// Tells whether the volume is leaked in the end.
    fn play(mut self) -> bool {
        self.restart();
        let stormy_rounds = self.random.u8(1..12);
        for round in 0..stormy_rounds + 6 {
            self.is_calm = round >= stormy_rounds;
            if self
                .step()
                .and_then(|()| self.provision())
                .and_then(|()| self.step())
                .and_then(|()| self.reclaim())
                .is_none()
            {
                self.restart();
            }
        }
        assert!(self.leases.0.is_empty(), "an entry remains");
        assert!(self.claim != Demand::Here, "the claim still waits");
        self.disk_exists && self.volume.is_none() && !self.is_imported && !self.is_retained
    }
}

#[test]
fn every_volume_ends_up_named_or_deleted_and_none_that_is_held_is_deleted() {
    let leaks: Vec<_> = (0..1000).filter(|seed| Run::new(*seed, true).play()).collect();
    assert_eq!(leaks, [0_u64; 0]);
}

#[test]
fn without_the_journal_the_same_runs_leak() {
    assert!((0..500).any(|seed| Run::new(seed, false).play()));
}
