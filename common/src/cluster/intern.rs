//! Shares one copy among equal values.

use std::{collections::HashSet, hash::Hash, sync::Arc};

use parking_lot::Mutex;

/// Thousands of volumes have the same class, attributes and finalizers; their records point to one copy.
pub struct Interner<T>(Mutex<HashSet<Arc<T>>>);

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Eq + Hash> Interner<T> {
    /// The shared copy of `value`.
    pub fn share(&self, value: T) -> Arc<T> {
        let mut known = self.0.lock();
        if let Some(shared) = known.get(&value) {
            return shared.clone();
        }
        // Sweeping only when the table is full keeps the cost per value constant.
        if known.len() == known.capacity() {
            known.retain(|shared| Arc::strong_count(shared) > 1);
            let in_use = known.len();
            known.shrink_to(2 * in_use);
            known.reserve(in_use);
        }
        let shared = Arc::new(value);
        known.insert(shared.clone());
        shared
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_values_are_shared_and_unused_ones_do_not_pile_up() {
        let interner = Interner::default();
        let kept = interner.share(-1);
        (0..10_000).for_each(|value| drop(interner.share(value)));
        assert!(Arc::ptr_eq(&kept, &interner.share(-1)));
        assert!(interner.0.lock().len() < 10);
    }
}
