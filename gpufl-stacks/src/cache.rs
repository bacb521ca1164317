//! A map that stays under a size by forgetting what was not used lately.

use std::hash::Hash;

use foldhash::HashMap;

/// Keeps two generations. An entry that is used moves to the young one, and when that is half the
/// capacity the old one is dropped. This is close to LRU, with no bookkeeping on a hit.
pub(crate) struct Cache<K, V> {
    young: HashMap<K, (V, usize)>,
    old: HashMap<K, (V, usize)>,
    young_bytes: usize,
    capacity: usize,
}

impl<K: Hash + Eq, V: Clone> Cache<K, V> {
    /// A cache of about `capacity` bytes, if no entry is larger than half of that.
    pub fn new(capacity: usize) -> Self {
        Self {
            young: HashMap::default(),
            old: HashMap::default(),
            young_bytes: 0,
            capacity,
        }
    }

    pub fn get(&mut self, key: &K) -> Option<V> {
        if let Some((value, _)) = self.young.get(key) {
            return Some(value.clone());
        }
        let (key, (value, heap_bytes)) = self.old.remove_entry(key)?;
        self.insert(key, value.clone(), heap_bytes);
        Some(value)
    }

    /// Adds an entry that owns `heap_bytes` besides its own size.
    pub fn insert(&mut self, key: K, value: V, heap_bytes: usize) {
        // A hash table is half empty just after it grows.
        let bytes = heap_bytes + 2 * size_of::<(K, V, usize)>();
        if self.young_bytes + bytes > self.capacity / 2 {
            self.old = std::mem::take(&mut self.young);
            self.young_bytes = 0;
        }
        self.young_bytes += bytes;
        self.young.insert(key, (value, heap_bytes));
    }

    /// The cached value, or else the one that `make` returns with its heap size.
    pub fn get_or_insert_with(&mut self, key: K, make: impl FnOnce() -> (V, usize)) -> V {
        self.get(&key).unwrap_or_else(|| {
            let (value, heap_bytes) = make();
            self.insert(key, value.clone(), heap_bytes);
            value
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_what_is_used_and_stays_bounded() {
        let mut cache = Cache::new(100_000);
        cache.insert(0, 0, 1000);
        for key in 1..10_000 {
            cache.insert(key, key, 1000);
            assert_eq!(cache.get(&0), Some(0));
            assert!(cache.young.len() + cache.old.len() <= 100);
        }
        assert_eq!(cache.get(&1), None);
    }
}
