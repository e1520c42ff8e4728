//! The most recently used keys, in one block. A node for each would keep the heap of a past burst from shrinking.

use std::collections::VecDeque;

const REMEMBERED: usize = 4096;

/// The oldest is first. A search takes microseconds, which is little beside writing an event.
pub struct Recent<V>(VecDeque<(u64, V)>);

impl<V> Recent<V> {
    pub fn new() -> Self {
        Self(VecDeque::new())
    }

    pub fn get_or_insert(&mut self, key: u64, fresh: V) -> &mut V {
        let known = self.0.iter().rposition(|(known, _)| *known == key).and_then(|index| self.0.remove(index));
        if self.0.len() == REMEMBERED {
            self.0.pop_front();
        }
        &mut self.0.push_back_mut(known.unwrap_or((key, fresh))).1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_key_goes_first() {
        let mut recent = Recent::new();
        for key in (0..REMEMBERED as u64).chain([0, u64::MAX]) {
            *recent.get_or_insert(key, 0) += 1;
        }
        assert_eq!([0, 2, 1].map(|key| *recent.get_or_insert(key, 0)), [2, 1, 0]);
        assert_eq!(recent.0.capacity(), REMEMBERED);
    }
}
