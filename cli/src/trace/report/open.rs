//! What has begun and not yet ended, in bounded memory.

use std::collections::HashMap;
use std::hash::Hash;

/// Ends go missing when events are lost. Beyond this many entries, the older half is forgotten.
pub(super) const LIMIT: usize = 200_000;

pub(super) struct Open<K, V> {
    entries: HashMap<K, (i64, V)>,
    pub(super) forgotten: usize,
}

impl<K, V> Default for Open<K, V> {
    fn default() -> Self {
        Self { entries: HashMap::new(), forgotten: 0 }
    }
}

impl<K: Hash + Eq, V> Open<K, V> {
    /// Returns the value whose end was lost, if the key had one.
    pub(super) fn begin(&mut self, key: K, time: i64, value: V) -> Option<V> {
        if self.entries.len() >= LIMIT {
            let mut times: Vec<_> = self.entries.values().map(|(time, _)| *time).collect();
            let median = *times.select_nth_unstable(LIMIT / 2).1;
            self.entries.retain(|_, (time, _)| *time > median);
            self.forgotten += LIMIT - self.entries.len();
        }
        self.entries.insert(key, (time, value)).map(|(_, value)| value)
    }

    pub(super) fn get(&self, key: &K) -> Option<&(i64, V)> {
        self.entries.get(key)
    }

    pub(super) fn end(&mut self, key: &K) -> Option<(i64, V)> {
        self.entries.remove(key)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&K, &(i64, V))> {
        self.entries.iter()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_are_forgotten_and_counted() {
        let mut open = Open::default();
        for key in 0..2 * LIMIT {
            open.begin(key, key as i64, ());
        }
        assert!(open.iter().count() <= LIMIT);
        assert_eq!(open.iter().count() + open.forgotten, 2 * LIMIT);
        assert!(open.get(&0).is_none() && open.get(&(2 * LIMIT - LIMIT / 3)).is_some());
    }
}
