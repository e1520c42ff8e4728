//! Chooses which ready item goes next, so that no node and no direction can hold every worker.

use std::collections::{HashMap, VecDeque};

use crate::cluster::Key;

/// Workers that a node with work running must leave free. Two, so that one is left for each direction.
const RESERVE: usize = 2;

/// Work that competes with other work for one pool. Items without a lane are served in order of arrival.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lane {
    /// What the work does to the node.
    pub direction: Direction,
    /// The name of the Node.
    pub node: Key,
}

/// The two kinds of work on a node. Neither may take every worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// A volume is attached.
    Attach,
    /// A volume is detached.
    Detach,
}

/// Items by node; the nodes take turns.
struct Ring<T> {
    turns: VecDeque<Option<Key>>,
    items: HashMap<Option<Key>, VecDeque<T>>,
}

pub struct Lanes<T> {
    workers: usize,
    /// First tries, then retries; each by direction.
    rings: [[Ring<T>; 2]; 2],
    running: usize,
    by_direction: [usize; 2],
    by_node: HashMap<Key, usize>,
}

impl<T> Lanes<T> {
    pub fn new(workers: usize) -> Self {
        let directions = || [(); 2].map(|()| Ring { turns: VecDeque::new(), items: HashMap::new() });
        Self { workers, rings: [directions(), directions()], running: 0, by_direction: [0; 2], by_node: HashMap::new() }
    }

    pub fn push(&mut self, item: T, lane: Option<&Lane>, is_retry: bool) {
        let ring = &mut self.rings[usize::from(is_retry)][lane.map_or(0, |lane| lane.direction as usize)];
        let node = lane.map(|lane| lane.node.clone());
        let waiting = ring.items.entry(node.clone()).or_default();
        if waiting.is_empty() {
            ring.turns.push_back(node);
        }
        waiting.push_back(item);
    }

    /// The next item that may start. The caller says with [`Self::started`] if it does.
    pub fn pop(&mut self) -> Option<T> {
        let free = self.workers.checked_sub(self.running).filter(|free| *free > 0)?;
        let directions = if self.by_direction[1] < self.by_direction[0] { [1, 0] } else { [0, 1] };
        for rings in &mut self.rings {
            for direction in directions {
                if self.workers > 1 && self.by_direction[direction] + 1 >= self.workers {
                    continue;
                }
                let ring = &mut rings[direction];
                let may_start =
                    |node: &Option<Key>| free > RESERVE || node.as_ref().is_none_or(|n| !self.by_node.contains_key(n));
                let Some(turn) = ring.turns.iter().position(may_start) else { continue };
                let node = ring.turns.remove(turn)?;
                let waiting = ring.items.get_mut(&node)?;
                let item = waiting.pop_front();
                if waiting.is_empty() {
                    ring.items.remove(&node);
                } else {
                    ring.turns.push_back(node);
                }
                return item;
            }
        }
        None
    }

    pub fn started(&mut self, lane: Option<&Lane>) {
        self.running += 1;
        if let Some(lane) = lane {
            self.by_direction[lane.direction as usize] += 1;
            *self.by_node.entry(lane.node.clone()).or_default() += 1;
        }
    }

    pub fn finished(&mut self, lane: Option<&Lane>) {
        self.running -= 1;
        let Some(lane) = lane else { return };
        self.by_direction[lane.direction as usize] -= 1;
        match self.by_node.get_mut(&lane.node) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(self.by_node.remove(&lane.node)),
        }
    }
}
