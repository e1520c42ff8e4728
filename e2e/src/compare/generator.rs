//! Makes the history of a seed. Each has a theme, so that its few actions concern each other.

use fastrand::Rng;
use tonic::Code;

use super::{
    action::{Action, Call, Fault, NODES, Policy},
    history::{History, Setting},
    moves::{CLAIMS, Cast},
    schedule::{ROUNDS, Schedule},
};

/// Draws the actions of one round, or nothing if what they need does not exist.
type Move = fn(&mut Cast) -> Option<Vec<Action>>;

struct Theme {
    /// One move for each of the first rounds.
    opening: &'static [Move],
    /// With their weights.
    moves: &'static [(usize, Move)],
    /// The calls that can go wrong.
    calls: &'static [Call],
    /// The share of histories, in percent, whose claims wait for a pod.
    waits_for_pods: u8,
}

#[rustfmt::skip]
const THEMES: [Theme; 8] = {
    use Call::{CreateSnapshot, CreateVolume, CreateVolumeIn, DeleteSnapshot, DeleteVolume, Expand, ListSnapshots, Publish, Unpublish};
    [
        // Claims come and go.
        Theme {
            opening: &[Cast::claim],
            moves: &[(4, Cast::claim), (5, Cast::delete_claim), (4, Cast::replace_claim), (2, Cast::change_class), (3, Cast::edit_volume), (2, Cast::reuse_volume)],
            calls: &[CreateVolume, CreateVolume, CreateVolume, DeleteVolume],
            waits_for_pods: 0,
        },
        // Zones.
        Theme {
            opening: &[Cast::claim],
            moves: &[(2, Cast::claim), (6, Cast::select), (2, Cast::delete_claim), (1, Cast::replace_claim), (3, Cast::change_node), (1, Cast::change_class)],
            calls: &[CreateVolume, CreateVolumeIn(NODES[0]), CreateVolumeIn(NODES[1])],
            waits_for_pods: 100,
        },
        // Pods and their nodes.
        Theme {
            opening: &[Cast::claim, Cast::move_pod],
            moves: &[(1, Cast::claim), (7, Cast::move_pod), (4, Cast::change_node), (2, Cast::delete_claim), (2, Cast::edit_volume), (1, Cast::reuse_volume)],
            calls: &[Publish, Unpublish, Unpublish, DeleteVolume],
            waits_for_pods: 0,
        },
        // Expansion.
        Theme {
            opening: &[Cast::claim],
            moves: &[(6, Cast::expand), (3, Cast::move_pod), (2, Cast::delete_claim), (5, Cast::reuse_volume), (1, Cast::grow_volume), (1, Cast::claim)],
            calls: &[Expand],
            waits_for_pods: 0,
        },
        // Snapshots.
        Theme {
            opening: &[Cast::claim, Cast::snapshot],
            moves: &[(4, Cast::snapshot), (5, Cast::delete_snapshot), (2, Cast::delete_claim), (1, Cast::replace_claim), (3, Cast::edit_content), (2, Cast::change_snapshot_class), (2, Cast::repoint), (1, Cast::import)],
            calls: &[CreateSnapshot, CreateSnapshot, DeleteSnapshot],
            waits_for_pods: 0,
        },
        // Clones and restores.
        Theme {
            opening: &[Cast::claim, Cast::snapshot],
            moves: &[(6, Cast::copy), (5, Cast::delete_claim), (3, Cast::delete_snapshot), (1, Cast::snapshot), (1, Cast::change_class), (2, Cast::select)],
            calls: &[CreateVolume, CreateVolume, CreateVolume, CreateSnapshot],
            waits_for_pods: 30,
        },
        // Backup tools.
        Theme {
            opening: &[Cast::import],
            moves: &[(4, Cast::import), (5, Cast::delete_snapshot), (3, Cast::edit_content), (4, Cast::repoint), (2, Cast::copy), (1, Cast::expire), (1, Cast::change_snapshot_class), (1, Cast::delete_claim)],
            calls: &[ListSnapshots, ListSnapshots, DeleteSnapshot, CreateVolume],
            waits_for_pods: 0,
        },
        // Groups.
        Theme {
            opening: &[Cast::two_claims],
            moves: &[(7, Cast::group), (4, Cast::delete_group), (2, Cast::delete_claim), (2, Cast::move_pod), (2, Cast::copy), (2, Cast::import), (1, Cast::delete_member), (1, Cast::expire), (1, Cast::change_snapshot_class)],
            calls: &[CreateSnapshot, CreateSnapshot, DeleteSnapshot, CreateVolume],
            waits_for_pods: 0,
        },
    ]
};

impl History {
    pub fn of(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let theme = &THEMES[random.usize(..THEMES.len())];
        let mut generator = Generator::new(random, theme);
        let schedule = Schedule::of(seed);
        let mut rounds = Vec::new();
        for round in 0..ROUNDS {
            let is_idle = schedule.restart_at(round).is_some() && generator.cast.chance(50);
            rounds.push(if is_idle { Vec::new() } else { generator.round(theme, round) });
        }
        rounds.push(vec![Action::Heal]);
        rounds.push(generator.last_round());
        Self { seed, schedule, setting: generator.setting, rounds }
    }
}

struct Generator {
    cast: Cast,
    setting: Setting,
    has_fault: bool,
    has_namespace: bool,
}

impl Generator {
    fn new(mut random: Rng, theme: &Theme) -> Self {
        let mut chance = |percent| random.u8(..100) < percent;
        let setting = Setting {
            volume_policy: if chance(25) { Policy::Retain } else { Policy::Delete },
            snapshot_policy: if chance(30) { Policy::Retain } else { Policy::Delete },
            waits_for_pods: chance(theme.waits_for_pods),
            has_secret: chance(20),
            names_folders_after_claims: chance(30),
            refuses_old_machines: theme.calls.contains(&Call::Unpublish) && chance(40),
            ignores_list_filter: theme.calls.contains(&Call::ListSnapshots) && chance(20),
        };
        Self { cast: Cast::new(random, setting.waits_for_pods), setting, has_fault: false, has_namespace: true }
    }

    fn round(&mut self, theme: &Theme, round: usize) -> Vec<Action> {
        let opening = theme.opening.get(round);
        if opening.is_none() && self.has_fault && self.cast.chance(22) {
            self.has_fault = false;
            return vec![Action::Heal];
        }
        let mut actions = Vec::new();
        if self.cast.chance(if self.has_fault { 12 } else { 35 }) {
            actions.extend(self.fault(theme));
        }
        if !self.has_namespace {
            return actions;
        }
        if round > 2 && self.cast.random.u8(..80) == 0 {
            self.has_namespace = false;
            actions.push(Action::DeleteNamespace);
            return actions;
        }
        if round > 2 && self.setting.has_secret && self.cast.chance(5) {
            actions.push(Action::DeleteSecret);
            return actions;
        }
        let moves: Vec<_> = theme.moves.iter().flat_map(|(weight, it)| std::iter::repeat_n(*it, *weight)).collect();
        for _ in 0..20 {
            let next = opening.copied().unwrap_or(moves[self.cast.random.usize(..moves.len())]);
            if let Some(drawn) = next(&mut self.cast) {
                actions.extend(drawn);
                break;
            }
        }
        actions
    }

    /// Either everything is cleaned up, or each claim that waits gets its chance.
    fn last_round(&mut self) -> Vec<Action> {
        if !self.has_namespace {
            return Vec::new();
        }
        if self.cast.chance(50) {
            return vec![Action::DeleteEverything];
        }
        let node = self.cast.node();
        let waiting = self.cast.live.iter().filter(|name| self.setting.waits_for_pods && CLAIMS.contains(name.letter));
        waiting.map(|claim| Action::Select(*claim, node)).collect()
    }

    fn fault(&mut self, theme: &Theme) -> Option<Action> {
        let call = *self.cast.random.choice(theme.calls)?;
        let mut faults = vec![
            Fault::Slow,
            Fault::Slow,
            Fault::Spoilt(Code::DeadlineExceeded),
            Fault::Spoilt(Code::Internal),
            Fault::Refused(Code::DeadlineExceeded),
            Fault::Refused(Code::Unavailable),
            Fault::Refused(Code::Internal),
            Fault::Refused(Code::PermissionDenied),
        ];
        match call {
            Call::CreateVolume | Call::CreateVolumeIn(_) => faults.extend([Fault::Refused(Code::ResourceExhausted); 3]),
            Call::CreateSnapshot => {
                faults.extend([Fault::Uploading, Fault::Uploading, Fault::Refused(Code::ResourceExhausted)]);
            }
            _ => {}
        }
        self.has_fault = true;
        Some(Action::Fault(call, self.cast.random.choice(faults)?))
    }
}
