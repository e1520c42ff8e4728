//! What the contents of members need to know of their groups' contents.

use std::{collections::VecDeque, sync::Arc};

use parking_lot::Mutex;

use crate::{content::Content, plan::GroupState, stores::Stores};

/// Members go soon after their group, so only this many of the groups that have gone are remembered.
const MAX_DEPARTED: usize = 1024;

#[derive(Default)]
pub struct Groups {
    /// None while groups are not served.
    stores: Mutex<Option<Arc<Stores>>>,
    /// The handles of the groups whose contents have gone, newest first.
    departed: Mutex<VecDeque<(String, GroupState)>>,
}

impl Groups {
    pub fn use_stores(&self, stores: Option<Arc<Stores>>) {
        *self.stores.lock() = stores;
    }

    /// Takes note of a group's content that has gone, or has lost its handle.
    pub fn note_departure(&self, content: &Content) {
        let Some(handle) = content.handle() else { return };
        let state = if content.is_deleting_snapshot() { GroupState::Deleted } else { GroupState::Dropped };
        let mut departed = self.departed.lock();
        departed.push_front((handle.into(), state));
        departed.truncate(MAX_DEPARTED);
    }

    pub fn state_of(&self, handle: &str) -> GroupState {
        let stores = self.stores.lock().clone();
        let contents = stores.map(|stores| stores.groups_with(handle)).unwrap_or_default();
        if contents.iter().any(|content| content.is_deleting_snapshot()) {
            return GroupState::Deleted;
        }
        if !contents.is_empty() {
            return GroupState::Named;
        }
        let departed = self.departed.lock();
        departed.iter().find(|(gone, _)| gone == handle).map_or(GroupState::Unknown, |(_, state)| *state)
    }
}
