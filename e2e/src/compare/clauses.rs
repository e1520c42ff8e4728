//! Compares two ends by the four clauses of "never worse than upstream". To be better is no difference.

use std::{
    collections::BTreeSet,
    fmt::{self, Display, Formatter},
};

use super::{
    end::{End, Kind, Standing, Thing},
    history::History,
    intended::{Case, INTENDED},
    schedule::Make,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clause {
    /// What upstream keeps, we keep.
    Keeps,
    /// What it finishes, we finish.
    Finishes,
    /// What it leaves clean, we leave clean.
    LeavesClean,
    /// It can take over from us at any moment.
    TakesOver,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Difference {
    pub clause: Clause,
    pub kind: Kind,
    pub name: String,
    /// None if it never existed.
    pub upstream: Option<Thing>,
    pub ours: Option<Thing>,
    /// The row of [`INTENDED`] that covers it.
    pub intended: Option<&'static str>,
}

impl Display for Difference {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let show = |thing: &Option<Thing>| thing.as_ref().map_or("never made".into(), Thing::to_string);
        let Self { clause, kind, name, .. } = self;
        write!(f, "{clause:?}: {kind} {name}. Upstream: {}. Ours: {}", show(&self.upstream), show(&self.ours))
    }
}

pub fn differences(history: &History, upstream: &End, ours: &End) -> Vec<Difference> {
    let names: BTreeSet<_> = upstream.things().chain(ours.things()).map(|(kind, name, _)| (kind, name)).collect();
    let mut differences = Vec::new();
    for (kind, name) in names {
        let Some(mut clause) = broken(kind, upstream.get(kind, name), ours.get(kind, name)) else { continue };
        if clause != Clause::Keeps && history.schedule.last() == Make::Upstream {
            clause = Clause::TakesOver;
        }
        let case = Case { history, kind, name, upstream, ours };
        differences.push(Difference {
            clause,
            kind,
            name: name.into(),
            upstream: upstream.get(kind, name).cloned(),
            ours: ours.get(kind, name).cloned(),
            intended: INTENDED.iter().find(|row| (row.covers)(&case)).map(|row| row.what),
        });
    }
    differences
}

fn broken(kind: Kind, upstream: Option<&Thing>, ours: Option<&Thing>) -> Option<Clause> {
    use Standing::{Gone, Leaked, Orphan, Retained, Stuck, Wanted, Warned};
    let mut goals = upstream.iter().flat_map(|thing| &thing.reached);
    if goals.any(|goal| ours.is_none_or(|ours| !ours.reached.contains(goal))) {
        return Some(Clause::Finishes);
    }
    match (upstream.map(|thing| thing.standing), ours?.standing) {
        (None | Some(Gone), Gone) => None,
        (Some(Wanted), Gone) => Some(Clause::Keeps),
        (Some(_), Gone) if !kind.is_object() => Some(Clause::Keeps),
        // Whether data should have gone is a question about its volume.
        _ if kind == Kind::Data => None,
        (Some(Wanted | Retained), Warned | Leaked) => Some(Clause::Keeps),
        (None | Some(Gone), Stuck) => Some(Clause::Finishes),
        (None | Some(Gone), Orphan | Warned | Leaked) | (Some(Gone), Retained) => Some(Clause::LeavesClean),
        _ => None,
    }
}
