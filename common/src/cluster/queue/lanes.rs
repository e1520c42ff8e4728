//! Chooses which ready item goes next, so that no node and no direction can hold every worker.

use std::collections::{HashMap, VecDeque};

use crate::cluster::Key;

/// A Node that has a reconcile running gets no more of the last free workers. They are two, one for each direction.
const RESERVED_WORKERS: usize = 2;

/// The Node and the direction of a VolumeAttachment's work, by which the workers are shared out fairly. Items without
/// a lane are served in order of arrival.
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

/// The ready items of each Node. The Nodes take turns, and `None` stands for the items without a lane.
struct RoundRobin<T> {
    turns: VecDeque<Option<Key>>,
    items: HashMap<Option<Key>, VecDeque<T>>,
}

pub struct Lanes<T> {
    workers: usize,
    /// Indexed by priority, with first tries before retries and resyncs, and then by direction.
    queues: [[RoundRobin<T>; 2]; 2],
    running: usize,
    running_by_direction: [usize; 2],
    running_by_node: HashMap<Key, usize>,
}

impl<T> Lanes<T> {
    pub fn new(workers: usize) -> Self {
        let directions = || [(); 2].map(|()| RoundRobin { turns: VecDeque::new(), items: HashMap::new() });
        Self {
            workers,
            queues: [directions(), directions()],
            running: 0,
            running_by_direction: [0; 2],
            running_by_node: HashMap::new(),
        }
    }

    pub fn push(&mut self, item: T, lane: Option<&Lane>, is_retry: bool) {
        let queue = &mut self.queues[usize::from(is_retry)][lane.map_or(0, |lane| lane.direction as usize)];
        let node = lane.map(|lane| lane.node.clone());
        let waiting = queue.items.entry(node.clone()).or_default();
        if waiting.is_empty() {
            queue.turns.push_back(node);
        }
        waiting.push_back(item);
    }

    /// The next item that may start. The caller says with [`Self::started`] if it does.
    pub fn pop(&mut self) -> Option<T> {
        let free = self.workers.checked_sub(self.running).filter(|free| *free > 0)?;
        let directions = if self.running_by_direction[1] < self.running_by_direction[0] { [1, 0] } else { [0, 1] };
        for by_direction in &mut self.queues {
            for direction in directions {
                if self.workers > 1 && self.running_by_direction[direction] + 1 >= self.workers {
                    continue;
                }
                let queue = &mut by_direction[direction];
                let may_start = |node: &Option<Key>| {
                    free > RESERVED_WORKERS || node.as_ref().is_none_or(|n| !self.running_by_node.contains_key(n))
                };
                let Some(turn) = queue.turns.iter().position(may_start) else { continue };
                let node = queue.turns.remove(turn)?;
                let waiting = queue.items.get_mut(&node)?;
                let item = waiting.pop_front();
                if waiting.is_empty() {
                    queue.items.remove(&node);
                } else {
                    queue.turns.push_back(node);
                }
                return item;
            }
        }
        None
    }

    pub fn is_empty(&self) -> bool {
        self.queues.iter().flatten().all(|queue| queue.turns.is_empty())
    }

    pub fn started(&mut self, lane: Option<&Lane>) {
        self.running += 1;
        if let Some(lane) = lane {
            self.running_by_direction[lane.direction as usize] += 1;
            *self.running_by_node.entry(lane.node.clone()).or_default() += 1;
        }
    }

    pub fn finished(&mut self, lane: Option<&Lane>) {
        self.running -= 1;
        let Some(lane) = lane else { return };
        self.running_by_direction[lane.direction as usize] -= 1;
        match self.running_by_node.get_mut(&lane.node) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(self.running_by_node.remove(&lane.node)),
        }
    }
}
