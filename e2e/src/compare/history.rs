//! One history: its setting, and what happens in each round.

use std::fmt::{self, Display, Formatter};

use super::{
    action::{Action, Policy},
    schedule::{Make, Schedule},
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct History {
    pub seed: u64,
    pub schedule: Schedule,
    pub setting: Setting,
    pub rounds: Vec<Vec<Action>>,
}

/// The classes at the start, and the habits of the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Setting {
    pub volume_policy: Policy,
    pub snapshot_policy: Policy,
    pub waits_for_pods: bool,
    pub has_secret: bool,
    pub names_folders_after_claims: bool,
    /// An unpublish from a machine that has been replaced fails for good.
    pub refuses_old_machines: bool,
    /// `ListSnapshots` answers with every snapshot, whichever it is asked for.
    pub ignores_list_filter: bool,
}

impl History {
    pub fn actions(&self) -> impl Iterator<Item = Action> {
        self.rounds.iter().flatten().copied()
    }
}

impl Display for History {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let setting = self.setting;
        write!(f, "seed {}: volumes {}, snapshots {}", self.seed, setting.volume_policy, setting.snapshot_policy)?;
        let traits = [
            (setting.waits_for_pods, "WaitForFirstConsumer"),
            (setting.has_secret, "a Secret"),
            (setting.names_folders_after_claims, "folders named after claims"),
            (setting.refuses_old_machines, "no unpublish from replaced machines"),
            (setting.ignores_list_filter, "ListSnapshots ignores the ID"),
            (self.schedule.expires_orphans, "orphans expire"),
            (self.schedule.first == Make::Upstream, "upstream begins"),
        ];
        for (_, words) in traits.iter().filter(|(holds, _)| *holds) {
            write!(f, ", {words}")?;
        }
        for (round, actions) in self.rounds.iter().enumerate() {
            let mut parts: Vec<_> = actions.iter().map(Action::to_string).collect();
            if let Some(restart) = self.schedule.restart_at(round) {
                parts.insert(0, if restart.is_crash { "CRASH" } else { "STOP" }.into());
                parts.push(format!("START {:?}", restart.next));
            }
            if !parts.is_empty() {
                write!(f, "\n{round:4}. {}", parts.join("; "))?;
            }
        }
        Ok(())
    }
}
