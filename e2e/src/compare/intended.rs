//! The differences from upstream that we intend. A test checks the list in `docs/comparing.md` against this table.

use super::{
    action::Action,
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
            claim.is_some_and(|claim| claim.standing == Gone && claim.is_unbound)
                && self.upstream.get(Kind::Snapshot, &format!("snapshot-{snapshot}")).is_some()
        })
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
        what: "A volume is kept as an orphan if its claim goes after a call that was open at a restart, or that a \
            final error followed",
        covers: |case| {
            let volume = case.volume().and_then(|volume| case.ours.get(Kind::Volume, volume));
            case.standings().1 == Some(Orphan) && volume.is_some_and(|volume| volume.was_in_doubt)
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
];
