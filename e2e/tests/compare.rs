//! The pure parts of the comparison with upstream: making histories, and judging their ends.

use std::collections::BTreeSet;

use outrigger_e2e::compare::{
    Action, BATCH, Clause, End, History, INTENDED,
    Kind::{self, Data, PersistentVolume, PersistentVolumeClaim, Snapshot, Volume, VolumeSnapshotContent},
    Make, Schedule,
    Standing::{self, Gone, Leaked, Orphan, Retained, Stuck, Wanted, Warned},
    Thing, differences,
};

fn thousand() -> impl Iterator<Item = History> {
    (0..1000).map(History::of)
}

#[test]
fn a_seed_makes_one_history_and_most_seeds_make_another() {
    assert!(thousand().eq(thousand()));
    let distinct: BTreeSet<_> = thousand().map(|history| format!("{:?}", history.rounds)).collect();
    assert!(distinct.len() > 990, "{}", distinct.len());
}

#[test]
fn a_batch_shares_its_schedule() {
    for history in thousand() {
        assert_eq!(history.schedule, Schedule::of(history.seed / BATCH * BATCH));
    }
}

#[test]
fn the_first_thousand_have_every_kind_of_restart() {
    let mut seen = BTreeSet::new();
    for schedule in (0..10).map(|batch| Schedule::of(batch * BATCH)) {
        let mut make = schedule.first;
        for restart in schedule.restarts {
            seen.insert(format!("{make:?} to {:?}", restart.next));
            seen.insert(format!("crash: {}", restart.is_crash));
            make = restart.next;
        }
    }
    let all = ["Ours to Ours", "Ours to Upstream", "Upstream to Ours", "crash: false", "crash: true"];
    assert_eq!(Vec::from_iter(seen), all);
}

#[test]
fn the_first_thousand_have_every_action() {
    let actions: Vec<_> = thousand().flat_map(|history| history.rounds).flatten().collect();
    let kinds: std::collections::HashSet<_> = actions.iter().map(std::mem::discriminant).collect();
    assert_eq!(kinds.len(), 33);
}

#[test]
fn the_driver_heals_after_its_last_fault() {
    for history in thousand() {
        let last = history.actions().filter(|action| matches!(action, Action::Fault(..) | Action::Heal)).last();
        assert_eq!(last, Some(Action::Heal), "{history}");
    }
}

#[test]
fn a_claim_is_deleted_before_its_name_is_used_again() {
    let mut reuses = 0;
    for history in thousand() {
        let mut taken = BTreeSet::new();
        for action in history.actions() {
            match action {
                Action::Claim(claim, _) | Action::Rebind { claim, .. } | Action::ImportVolume { claim, .. } => {
                    assert!(taken.insert(claim.letter), "{history}");
                    reuses += usize::from(claim.number > 1);
                }
                Action::DeleteClaim(claim) => assert!(taken.remove(&claim.letter), "{history}"),
                _ => {}
            }
        }
    }
    assert!(reuses > 100);
}

fn end(things: &[(Kind, &str, Thing)]) -> End {
    let mut end = End::default();
    things.iter().for_each(|(kind, name, thing)| end.insert(*kind, name, thing.clone()));
    end
}

fn alone(kind: Kind, standing: Option<Standing>) -> End {
    end(&Vec::from_iter(standing.map(|standing| (kind, "x", standing.into()))))
}

/// The clauses that are broken, and not on purpose.
fn broken(history: &History, upstream: &End, ours: &End) -> Vec<Clause> {
    let differences = differences(history, upstream, ours);
    differences.iter().filter(|difference| difference.intended.is_none()).map(|difference| difference.clause).collect()
}

#[test]
fn only_a_worse_standing_breaks_a_clause() {
    use Clause::{Finishes, Keeps, LeavesClean};
    let table = [
        (Data, Some(Wanted), Some(Gone), Some(Keeps)),
        (Data, Some(Leaked), Some(Gone), Some(Keeps)),
        (Snapshot, Some(Retained), Some(Gone), Some(Keeps)),
        (Snapshot, Some(Leaked), Some(Gone), Some(Keeps)),
        (Volume, Some(Retained), Some(Leaked), Some(Keeps)),
        (PersistentVolumeClaim, Some(Wanted), Some(Gone), Some(Keeps)),
        (PersistentVolumeClaim, Some(Gone), Some(Stuck), Some(Finishes)),
        (PersistentVolume, None, Some(Stuck), Some(Finishes)),
        (Volume, None, Some(Orphan), Some(LeavesClean)),
        (Volume, Some(Gone), Some(Retained), Some(LeavesClean)),
        (Snapshot, Some(Gone), Some(Warned), Some(LeavesClean)),
        (Snapshot, None, Some(Leaked), Some(LeavesClean)),
        (Snapshot, Some(Leaked), Some(Warned), None),
        (Snapshot, Some(Leaked), None, None),
        (Volume, None, Some(Gone), None),
        (Volume, None, Some(Wanted), None),
        (Data, Some(Gone), Some(Wanted), None),
        (VolumeSnapshotContent, Some(Stuck), Some(Gone), None),
        (VolumeSnapshotContent, Some(Stuck), Some(Stuck), None),
    ];
    for (kind, upstream, ours, clause) in table {
        let found = broken(&History::of(0), &alone(kind, upstream), &alone(kind, ours));
        assert_eq!(found, Vec::from_iter(clause), "{kind}: {upstream:?} and {ours:?}");
    }
}

#[test]
fn what_upstream_reaches_we_must_reach() {
    let claim = |goals: &[&str]| {
        let reached = goals.iter().map(ToString::to_string).collect();
        end(&[(PersistentVolumeClaim, "a1", Thing { reached, ..Wanted.into() })])
    };
    let history = History::of(0);
    assert_eq!(broken(&history, &claim(&["bound", "large"]), &claim(&["bound"])), [Clause::Finishes]);
    assert_eq!(broken(&history, &claim(&["bound"]), &End::default()), [Clause::Finishes]);
    assert_eq!(broken(&history, &claim(&["bound"]), &claim(&["bound", "large"])), []);
}

#[test]
fn what_upstream_cannot_finish_after_us_breaks_the_fourth_clause() {
    let history = thousand().find(|history| history.schedule.last() == Make::Upstream).unwrap();
    let claim = |standing| alone(PersistentVolumeClaim, Some(standing));
    assert_eq!(broken(&history, &claim(Gone), &claim(Stuck)), [Clause::TakesOver]);
}

fn pv_of(volume: &str, standing: Standing) -> Thing {
    Thing { handle: Some(volume.into()), ..standing.into() }
}

#[test]
fn an_orphan_is_intended_only_after_a_doubt_or_in_place_of_a_leak() {
    let orphan = |was_in_doubt| {
        end(&[(PersistentVolume, "x", pv_of("x", Orphan)), (Volume, "x", Thing { was_in_doubt, ..Orphan.into() })])
    };
    let history = History::of(0);
    assert_eq!(broken(&history, &alone(Volume, Some(Gone)), &orphan(false)), [Clause::LeavesClean; 2]);
    assert_eq!(broken(&history, &alone(Volume, Some(Gone)), &orphan(true)), []);
    assert_eq!(broken(&history, &alone(Volume, Some(Leaked)), &orphan(false)), []);
}

#[test]
fn a_volume_that_upstream_leaks_may_go_only_if_no_pv_had_it() {
    let after_a_pv = end(&[(PersistentVolume, "x", Gone.into()), (Volume, "x", Leaked.into())]);
    let history = History::of(0);
    assert_eq!(broken(&history, &alone(Volume, Some(Leaked)), &alone(Volume, Some(Gone))), []);
    assert_eq!(broken(&history, &after_a_pv, &alone(Volume, Some(Gone))), [Clause::Keeps]);
}

#[test]
fn a_released_pv_may_wait_only_for_a_pv_of_the_same_volume() {
    let beside =
        |volume| end(&[(PersistentVolume, "x", pv_of("x", Stuck)), (PersistentVolume, "y", pv_of(volume, Wanted))]);
    let upstream = alone(PersistentVolume, Some(Gone));
    assert_eq!(broken(&History::of(0), &upstream, &beside("x")), []);
    assert_eq!(broken(&History::of(0), &upstream, &beside("y")), [Clause::Finishes]);
}

#[test]
fn the_docs_list_the_intended_differences() {
    let page = include_str!("../../docs/comparing.md");
    let section = page.split("\n## ").find(|section| section.starts_with("Intended differences")).unwrap();
    let rows = section.lines().filter_map(|line| line.strip_prefix("| ")?.split(" | ").next());
    let listed: Vec<_> = rows.skip(1).collect();
    assert_eq!(listed, INTENDED.iter().map(|row| row.what).collect::<Vec<_>>());
}
