//! When the sidecars restart, crash and hand over. The histories of one batch share their sidecars, and so this.

use fastrand::Rng;

/// How many consecutive seeds share a schedule.
pub const BATCH: u64 = 100;
/// The rounds in which things go wrong. Two more follow, to heal and to clean up.
pub(super) const ROUNDS: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Make {
    Upstream,
    Ours,
}

/// The sidecars stop before a round, and others start after its actions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Restart {
    pub round: usize,
    pub is_crash: bool,
    pub next: Make,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schedule {
    pub first: Make,
    pub restarts: Vec<Restart>,
    /// Our provisioner has `--delete-orphans-after`.
    pub expires_orphans: bool,
}

impl Schedule {
    pub fn of(seed: u64) -> Self {
        use Make::{Ours, Upstream};
        let batch = seed / BATCH;
        let mut random = Rng::with_seed(batch);
        let (first, later, has_crashes): (_, &[Make], _) = match batch % 7 {
            0 => (Ours, &[], false),
            1 => (Ours, &[Ours, Ours], false),
            2 => (Ours, &[Ours, Ours], true),
            3 => (Upstream, &[Ours], random.bool()),
            4 => (Ours, &[Upstream], random.bool()),
            5 => (Ours, &[Upstream, Ours], random.bool()),
            _ => (Upstream, &[Ours, Upstream], random.bool()),
        };
        let mut rounds = random.choose_multiple(2..=ROUNDS, later.len());
        rounds.sort_unstable();
        let restart = |(round, next): (usize, &Make)| Restart { round, is_crash: has_crashes, next: *next };
        Self { first, restarts: rounds.into_iter().zip(later).map(restart).collect(), expires_orphans: batch % 3 == 2 }
    }

    pub fn restart_at(&self, round: usize) -> Option<Restart> {
        self.restarts.iter().copied().find(|restart| restart.round == round)
    }

    /// Whose sidecars run at the end.
    pub fn last(&self) -> Make {
        self.restarts.last().map_or(self.first, |restart| restart.next)
    }

    pub fn has_hand_over(&self) -> bool {
        self.restarts.iter().any(|restart| restart.next != self.first)
    }
}
