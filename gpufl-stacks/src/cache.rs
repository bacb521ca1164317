//! A [`quick_cache`] whose capacity is in bytes.

use std::hash::Hash;

use quick_cache::{Weighter, unsync};

/// Sets how many evicted keys the cache remembers, to see which of them come back.
const TYPICAL_ENTRY_BYTES: usize = 4096;

/// Each value is stored with the size of what it owns on the heap.
pub(crate) struct Cache<K, V>(unsync::Cache<K, (V, usize), ByBytes>);

struct ByBytes;

impl<K, V> Weighter<K, (V, usize)> for ByBytes {
    fn weight(&self, _: &K, (_, heap_bytes): &(V, usize)) -> u64 {
        // The cache's own storage is half empty just after it grows.
        (heap_bytes + 2 * size_of::<(K, V, usize)>()) as u64
    }
}

impl<K: Hash + Eq, V: Clone> Cache<K, V> {
    /// A cache of about `bytes`. It does not keep an entry that is nearly as large as that.
    pub fn new(bytes: usize) -> Self {
        Self(unsync::Cache::with_weighter(
            bytes / TYPICAL_ENTRY_BYTES,
            bytes as u64,
            ByBytes,
        ))
    }

    pub fn get(&self, key: &K) -> Option<V> {
        self.0.get(key).map(|(value, _)| value.clone())
    }

    pub fn insert(&mut self, key: K, value: V, heap_bytes: usize) {
        self.0.insert(key, (value, heap_bytes));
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
