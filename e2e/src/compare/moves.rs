//! The moves that histories are drawn from. Each gives the actions of one round, or nothing if what it needs does not
//! exist.

use fastrand::Rng;

use super::action::{Action, ImportClass, NODES, Name, Node, Origin, Policy, Source};

/// The names that objects of each kind can have. They are few, so that they are used again.
pub(super) const CLAIMS: &str = "abc";
const SNAPSHOTS: &str = "st";
const GROUPS: &str = "g";
const EXPIRIES: &str = "x";

type Drawn = Option<Vec<Action>>;

/// What has been asked for so far. It knows nothing of how that went.
pub(super) struct Cast {
    pub random: Rng,
    pub live: Vec<Name>,
    made: Vec<Name>,
    /// The claims that have a pod.
    pods: Vec<Name>,
    waits_for_pods: bool,
}

#[expect(clippy::unnecessary_wraps, reason = "all moves have one type, so that a theme can list them")]
impl Cast {
    pub fn new(random: Rng, waits_for_pods: bool) -> Self {
        Self { random, live: Vec::new(), made: Vec::new(), pods: Vec::new(), waits_for_pods }
    }

    pub fn chance(&mut self, percent: u8) -> bool {
        self.random.u8(..100) < percent
    }

    pub fn node(&mut self) -> Node {
        NODES[self.random.usize(..NODES.len())]
    }

    fn policy(&mut self) -> Policy {
        if self.random.bool() { Policy::Delete } else { Policy::Retain }
    }

    /// The next use of the first of `letters` that is free.
    fn fresh(&mut self, letters: &str) -> Option<Name> {
        let letter = letters.chars().find(|letter| self.live.iter().all(|name| name.letter != *letter))?;
        let last = self.made.iter().rfind(|name| name.letter == letter);
        let name = Name { letter, number: last.map_or(1, |last| last.number + 1) };
        self.made.push(name);
        self.live.push(name);
        Some(name)
    }

    fn living(&mut self, letters: &str) -> Option<Name> {
        pick(&mut self.random, &self.live, letters)
    }

    fn any(&mut self, letters: &str) -> Option<Name> {
        pick(&mut self.random, &self.made, letters)
    }

    fn retire(&mut self, letters: &str) -> Option<Name> {
        let name = self.living(letters)?;
        self.live.retain(|live| *live != name);
        Some(name)
    }

    fn new_claim(&mut self, letters: &str, source: Source) -> Drawn {
        let claim = self.fresh(letters)?;
        let mut actions = vec![Action::Claim(claim, source)];
        if self.waits_for_pods && self.chance(70) {
            actions.push(Action::Select(claim, self.node()));
        }
        Some(actions)
    }

    pub fn claim(&mut self) -> Drawn {
        self.new_claim(CLAIMS, Source::Empty)
    }

    pub fn two_claims(&mut self) -> Drawn {
        Some([self.claim()?, self.claim()?].concat())
    }

    /// A clone or a restore.
    pub fn copy(&mut self) -> Drawn {
        let source = self.living(&[CLAIMS, SNAPSHOTS, GROUPS].concat())?;
        let source = match source.letter {
            letter if CLAIMS.contains(letter) => Source::Claim(source),
            letter if SNAPSHOTS.contains(letter) => Source::Snapshot(source),
            _ => Source::Member(source),
        };
        self.new_claim(CLAIMS, source)
    }

    pub fn delete_claim(&mut self) -> Drawn {
        Some(vec![Action::DeleteClaim(self.retire(CLAIMS)?)])
    }

    pub fn replace_claim(&mut self) -> Drawn {
        let old = self.retire(CLAIMS)?;
        Some([vec![Action::DeleteClaim(old)], self.new_claim(&old.in_cluster(), Source::Empty)?].concat())
    }

    pub fn select(&mut self) -> Drawn {
        let claim = self.living(CLAIMS).filter(|_| self.waits_for_pods)?;
        Some(vec![Action::Select(claim, self.node())])
    }

    pub fn expand(&mut self) -> Drawn {
        Some(vec![Action::Expand(self.living(CLAIMS)?)])
    }

    pub fn grow_volume(&mut self) -> Drawn {
        Some(vec![Action::GrowVolume(self.living(CLAIMS)?)])
    }

    pub fn change_class(&mut self) -> Drawn {
        let action = if self.chance(30) { Action::DeleteClass } else { Action::Class(self.policy()) };
        Some(vec![action])
    }

    pub fn edit_volume(&mut self) -> Drawn {
        let claim = self.any(CLAIMS)?;
        Some(vec![match self.random.u8(..8) {
            0 => Action::ForceVolume(claim),
            1 | 2 => Action::DeleteVolume(claim),
            _ => Action::VolumePolicy(claim, self.policy()),
        }])
    }

    /// Another claim gets a volume that exists.
    pub fn reuse_volume(&mut self) -> Drawn {
        let of = self.any(CLAIMS)?;
        if self.chance(30) {
            return Some(vec![Action::ImportVolume { claim: self.fresh(CLAIMS)?, of }]);
        }
        if self.live.contains(&of) {
            self.live.retain(|live| *live != of);
            return Some(vec![Action::VolumePolicy(of, Policy::Retain), Action::DeleteClaim(of)]);
        }
        Some(vec![Action::Rebind { claim: self.fresh(CLAIMS)?, of }])
    }

    /// Starts a pod, stops one, or moves one.
    pub fn move_pod(&mut self) -> Drawn {
        let claim = self.any(CLAIMS).filter(|claim| self.live.contains(claim) || self.pods.contains(claim))?;
        if !self.pods.contains(&claim) {
            self.pods.push(claim);
            return Some(vec![Action::StartPod(claim, self.node())]);
        }
        if self.live.contains(&claim) && self.chance(30) {
            return Some(vec![Action::StopPod(claim), Action::StartPod(claim, self.node())]);
        }
        self.pods.retain(|pod| *pod != claim);
        Some(vec![Action::StopPod(claim)])
    }

    pub fn change_node(&mut self) -> Drawn {
        let node = self.node();
        Some(vec![if self.chance(40) { Action::RemoveNode(node) } else { Action::ReplaceNode(node) }])
    }

    pub fn snapshot(&mut self) -> Drawn {
        let of = self.living(CLAIMS)?;
        Some(vec![Action::Snapshot { snapshot: self.fresh(SNAPSHOTS)?, of }])
    }

    pub fn delete_snapshot(&mut self) -> Drawn {
        Some(vec![Action::DeleteSnapshot(self.retire(SNAPSHOTS)?)])
    }

    pub fn change_snapshot_class(&mut self) -> Drawn {
        let action = if self.chance(40) { Action::DeleteSnapshotClass } else { Action::SnapshotClass(self.policy()) };
        Some(vec![action])
    }

    pub fn edit_content(&mut self) -> Drawn {
        let snapshot = self.any(SNAPSHOTS)?;
        let action = if self.chance(40) {
            Action::DeleteContent(snapshot)
        } else {
            Action::ContentPolicy(snapshot, self.policy())
        };
        Some(vec![action])
    }

    fn origin(&mut self) -> Origin {
        match self.any(&[SNAPSHOTS, GROUPS].concat()) {
            Some(group) if GROUPS.contains(group.letter) => Origin::Member(group),
            Some(snapshot) if self.chance(60) => Origin::Snapshot(snapshot),
            _ if self.chance(15) => Origin::Missing,
            _ => Origin::Backup,
        }
    }

    pub fn import(&mut self) -> Drawn {
        let of = self.origin();
        let class =
            self.random.choice([ImportClass::None, ImportClass::Usual, ImportClass::Usual, ImportClass::Absent])?;
        Some(vec![Action::Import { snapshot: self.fresh(SNAPSHOTS)?, of, policy: self.policy(), class }])
    }

    pub fn expire(&mut self) -> Drawn {
        let of = self.origin();
        self.fresh(EXPIRIES)?;
        Some(vec![Action::Expire { content: self.retire(EXPIRIES)?, of }])
    }

    pub fn repoint(&mut self) -> Drawn {
        let of = self.any(SNAPSHOTS).filter(|snapshot| !self.live.contains(snapshot))?;
        Some(vec![Action::Repoint { snapshot: self.fresh(SNAPSHOTS)?, of }])
    }

    pub fn group(&mut self) -> Drawn {
        Some(vec![Action::Group(self.fresh(GROUPS)?)])
    }

    pub fn delete_group(&mut self) -> Drawn {
        Some(vec![Action::DeleteGroup(self.retire(GROUPS)?)])
    }

    pub fn delete_member(&mut self) -> Drawn {
        Some(vec![Action::DeleteMember(self.living(GROUPS)?)])
    }
}

fn pick(random: &mut Rng, names: &[Name], letters: &str) -> Option<Name> {
    let matching: Vec<_> = names.iter().copied().filter(|name| letters.contains(name.letter)).collect();
    random.choice(matching)
}
