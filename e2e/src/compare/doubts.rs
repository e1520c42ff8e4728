//! Which volumes a provisioner cannot be sure about, from the answers that the driver gave it.

use std::collections::{BTreeMap, BTreeSet};

use tonic::Code;

/// How the calls to create one volume stand, until one succeeds.
#[derive(Clone, Copy, PartialEq)]
enum Asked {
    /// Only final answers.
    Refused,
    /// A call may still be running.
    Open,
    /// The answer is on its way, and is a success.
    Slow,
}

#[derive(Default)]
pub(super) struct Doubts {
    asked: BTreeMap<String, Asked>,
    /// The volumes whose open call outlived its process, or was followed by a final answer.
    pub volumes: BTreeSet<String>,
}

impl Doubts {
    pub fn answered(&mut self, id: &str, code: Code, is_slow: bool) {
        match code {
            Code::Ok if is_slow => drop(self.asked.insert(id.into(), Asked::Slow)),
            Code::Ok => drop(self.asked.remove(id)),
            Code::DeadlineExceeded | Code::Unavailable => drop(self.asked.insert(id.into(), Asked::Open)),
            _ => {
                if self.asked.insert(id.into(), Asked::Refused) == Some(Asked::Open) {
                    self.volumes.insert(id.into());
                }
            }
        }
    }

    pub fn slow_calls_end(&mut self) {
        self.asked.retain(|_, asked| *asked != Asked::Slow);
    }

    /// After a crash, nothing tells a call that was refused from one that is open.
    pub fn sidecars_stop(&mut self, is_crash: bool) {
        let unsure = self.asked.iter().filter(|(_, asked)| is_crash || **asked == Asked::Open);
        self.volumes.extend(unsure.map(|(id, _)| id.clone()));
    }
}
