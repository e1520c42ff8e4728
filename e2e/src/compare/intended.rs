//! The differences from upstream that we intend. A test checks the list in `docs/comparing.md` against this table.

use super::{
    action::{Action, Call, Policy, Source},
    end::{
        End, Kind,
        Standing::{self, Gone, Leaked, Orphan, Retained, Stuck, Wanted, Warned},
    },
    history::History,
};

/// One thing whose ends differ.
pub struct Case<'a> {
    pub history: &'a History,
    pub kind: Kind,
    pub name: &'a str,
    pub upstream: &'a End,
    pub ours: &'a End,
}

impl Case<'_> {
    fn standings(&self) -> (Option<Standing>, Option<Standing>) {
        (self.upstream.standing(self.kind, self.name), self.ours.standing(self.kind, self.name))
    }

    /// The volume that it is, or that it is a PV of.
    fn volume(&self) -> Option<&str> {
        match self.kind {
            Kind::Volume => Some(self.name),
            Kind::PersistentVolume => self.ours.get(self.kind, self.name)?.handle.as_deref(),
            _ => None,
        }
    }

    /// How our PVs of that volume stand.
    fn our_pvs(&self) -> Vec<Standing> {
        let pvs = self.ours.things().filter(|(kind, ..)| *kind == Kind::PersistentVolume);
        pvs.filter(|(.., pv)| pv.handle.is_some() && pv.handle.as_deref() == self.volume())
            .map(|(.., pv)| pv.standing)
            .collect()
    }

    /// Whether upstream has taken a snapshot of a claim that we let go before it was bound.
    fn upstream_holds_an_unbound_claim(&self) -> bool {
        self.history.actions().any(|action| {
            let Action::Snapshot { snapshot, of } = action else { return false };
            let claim = self.ours.get(Kind::PersistentVolumeClaim, &of.to_string());
            claim.is_some_and(|claim| claim.standing == Gone && claim.never_worked)
                && self.upstream.get(Kind::Snapshot, &format!("snapshot-{snapshot}")).is_some()
        })
    }

    /// Whether it is a snapshot whose import was let go without having worked.
    fn had_a_failed_import(&self) -> bool {
        self.ours.things().any(|(kind, _, content)| {
            let is_its_import = kind == Kind::VolumeSnapshotContent && content.handle.as_deref() == Some(self.name);
            is_its_import && content.standing == Gone && content.never_worked
        })
    }

    /// Whether the history has an import, and a living claim still waits to be filled from a snapshot.
    fn has_a_pending_restore_and_an_import(&self) -> bool {
        let is_pending_restore = |action| {
            let Action::Claim(name, Source::Snapshot(_) | Source::Member(_)) = action else { return false };
            let claim = self.ours.get(Kind::PersistentVolumeClaim, &name.to_string());
            claim.is_some_and(|claim| claim.standing == Wanted && claim.never_worked)
        };
        self.history.actions().any(is_pending_restore)
            && self.history.actions().any(|action| matches!(action, Action::Import { .. }))
    }

    /// Whether it is the volume of a claim whose name was used before, in a history that can delay the earlier
    /// volume's end and that replaces the class with one that retains.
    fn may_have_waited_into_a_retaining_class(&self) -> bool {
        let delays = |action| matches!(action, Action::Fault(Call::CreateVolume | Call::DeleteVolume, _));
        self.volume().is_some_and(|volume| !volume.ends_with('1'))
            && self.history.actions().any(delays)
            && self.history.actions().any(|action| action == Action::Class(Policy::Retain))
    }

    fn upstream_leaks_the_volume(&self) -> bool {
        self.volume()
            .is_some_and(|volume| matches!(self.upstream.standing(Kind::Volume, volume), Some(Leaked | Warned)))
    }
}

pub struct Intended {
    pub what: &'static str,
    pub covers: fn(&Case) -> bool,
}

pub const INTENDED: &[Intended] = &[
    Intended {
        what: "A volume that upstream leaks is kept as an orphan",
        covers: |case| case.standings().1 == Some(Orphan) && case.upstream_leaks_the_volume(),
    },
    Intended {
        what: "A volume that upstream leaks before any PV has named it is deleted",
        covers: |case| {
            case.standings().1 == Some(Gone)
                && case.upstream_leaks_the_volume()
                && case.upstream.get(Kind::PersistentVolume, case.name).is_none()
        },
    },
    Intended {
        what: "A volume is kept as an orphan, or named in a warning, if its claim goes after a call that was open at a \
            restart or that a final error followed",
        covers: |case| {
            let volume = case.volume().and_then(|volume| case.ours.get(Kind::Volume, volume));
            matches!(case.standings().1, Some(Orphan | Warned)) && volume.is_some_and(|volume| volume.was_in_doubt)
        },
    },
    Intended {
        what: "A released PV and its volume stay while another PV holds that volume",
        covers: |case| {
            let pvs = case.our_pvs();
            matches!(case.standings(), (Some(Gone), Some(Stuck | Retained)))
                && pvs.contains(&Stuck)
                && (pvs.contains(&Wanted) || pvs.contains(&Retained))
        },
    },
    Intended {
        what: "A deletion that a person has asked for, and that upstream never finishes, is finished",
        covers: |case| case.standings() == (Some(Stuck), Some(Gone)),
    },
    Intended {
        what: "A claim that is deleted before it is bound is not held for a snapshot, so that is never taken",
        covers: |case| case.standings().1 != Some(Gone) && case.upstream_holds_an_unbound_claim(),
    },
    Intended {
        what: "The snapshot of a bound import that never worked is kept, although upstream's look-up ended after its \
            deletion",
        covers: |case| matches!(case.standings(), (Some(Gone), Some(Retained | Warned))) && case.had_a_failed_import(),
    },
    Intended {
        what: "A snapshot's deletion waits while a claim is to be filled from an import of the same data",
        covers: |case| {
            let is_for_snapshots = case.kind.to_string().contains("Snapshot");
            is_for_snapshots
                && case.standings() == (Some(Gone), Some(Stuck))
                && case.has_a_pending_restore_and_an_import()
        },
    },
    Intended {
        what: "A claim that waits for an earlier volume of its name gets the class as it is after that wait",
        covers: |case| {
            case.standings() == (Some(Gone), Some(Retained)) && case.may_have_waited_into_a_retaining_class()
        },
    },
];
