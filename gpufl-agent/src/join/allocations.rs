//! The size of each allocation, for its free.
//!
//! While the shim is not tracing, an address may be freed and used again with another size. So no
//! size is kept across a time in which calls may have gone unseen.

use foldhash::HashMap;
use gpufl_abi::call::MIN_WINDOW_GAP_NS;

const ENTRY_BYTES: usize = 32;

#[derive(Default)]
pub struct Allocations {
    /// By address.
    sizes: HashMap<u64, u64>,
    /// When the latest allocation or free began, if that was in a window.
    last_in_window: Option<u64>,
}

impl Allocations {
    /// Comes before each allocation and free. These calls do not name their window, so any pause
    /// between them that could hold the gap between two windows counts as one.
    pub fn note_call(&mut self, start: u64, is_in_window: bool) {
        let follows_on = match self.last_in_window {
            Some(last) => is_in_window && start.saturating_sub(last) < MIN_WINDOW_GAP_NS,
            None => !is_in_window,
        };
        if !follows_on {
            self.forget();
        }
        self.last_in_window = is_in_window.then(|| start.max(self.last_in_window.unwrap_or(0)));
    }

    /// The shim says that it does not trace exactly. It also says so during a window.
    pub fn note_break(&mut self) {
        if self.last_in_window.is_none() {
            self.forget();
        }
    }

    pub fn insert(&mut self, address: u64, size: u64) {
        self.sizes.insert(address, size);
    }

    pub fn remove(&mut self, address: u64) -> Option<u64> {
        self.sizes.remove(&address)
    }

    pub fn forget(&mut self) {
        self.sizes = HashMap::default();
    }

    pub fn bytes(&self) -> usize {
        self.sizes.len() * ENTRY_BYTES
    }
}
