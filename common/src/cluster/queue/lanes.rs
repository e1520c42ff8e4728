//! Chooses which ready item goes next, so that no node and no side can hold every worker.

use std::collections::{HashMap, VecDeque};

use crate::cluster::Key;

/// Workers that a node with work running must leave free. Two, so that one is left for each side.
const RESERVE: usize = 2;

/// Work that competes with other work for one pool. Items without a lane are served in order of arrival.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lane {
    pub side: Side,
    pub node: Key,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    SetUp,
    TearDown,
}

/// Items by node; the nodes take turns.
struct Ring<T> {
    turns: VecDeque<Option<Key>>,
    items: HashMap<Option<Key>, VecDeque<T>>,
}

pub struct Lanes<T> {
    workers: usize,
    /// First tries, then retries; each by side.
    rings: [[Ring<T>; 2]; 2],
    running: usize,
    by_side: [usize; 2],
    by_node: HashMap<Key, usize>,
}

impl<T> Lanes<T> {
    pub fn new(workers: usize) -> Self {
        let sides = || [(); 2].map(|()| Ring { turns: VecDeque::new(), items: HashMap::new() });
        Self { workers, rings: [sides(), sides()], running: 0, by_side: [0; 2], by_node: HashMap::new() }
    }

    pub fn push(&mut self, item: T, lane: Option<&Lane>, is_retry: bool) {
        let ring = &mut self.rings[usize::from(is_retry)][lane.map_or(0, |lane| lane.side as usize)];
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
        let sides = if self.by_side[1] < self.by_side[0] { [1, 0] } else { [0, 1] };
        for rings in &mut self.rings {
            for side in sides {
                if self.workers > 1 && self.by_side[side] + 1 >= self.workers {
                    continue;
                }
                let ring = &mut rings[side];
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
            self.by_side[lane.side as usize] += 1;
            *self.by_node.entry(lane.node.clone()).or_default() += 1;
        }
    }

    pub fn finished(&mut self, lane: Option<&Lane>) {
        self.running -= 1;
        let Some(lane) = lane else { return };
        self.by_side[lane.side as usize] -= 1;
        if let Some((node, count @ 2..)) = self.by_node.remove_entry(&lane.node) {
            self.by_node.insert(node, count - 1);
        }
    }
}
