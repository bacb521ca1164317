//! The size of each allocation, for its free.
//!
//! While the shim is not tracing, an address may be freed and used again with another size. So no
//! size is kept across a time in which calls may have gone unseen.

use foldhash::HashMap;
use gpufl_abi::call::{Call, Kind, MIN_WINDOW_GAP_NS};
use gpufl_abi::control::Tracing;

use super::launches::Site;

const ENTRY_BYTES: usize = 32;

#[derive(Default)]
pub struct Allocations {
    /// By address.
    sizes: HashMap<u64, u64>,
    /// When the latest allocation or free began, if that was in a window.
    last_in_window: Option<u64>,
}

impl Allocations {
    /// Takes note of an allocation or a free, and returns its size if that is known.
    pub fn apply(&mut self, call: &Call, site: &Site) -> Option<u64> {
        let [address, size, _] = call.args;
        self.forget_after_gap(site.time, site.weight > 1);
        if call.kind == Kind::Free as u8 {
            return self.sizes.remove(&address);
        }
        self.sizes.insert(address, size);
        Some(size)
    }

    /// These calls do not name their window. So any pause between two of them that is long enough
    /// to be the gap between two windows is taken for one.
    fn forget_after_gap(&mut self, start: u64, is_in_window: bool) {
        let follows_on = match self.last_in_window {
            Some(last) => is_in_window && start.saturating_sub(last) < MIN_WINDOW_GAP_NS,
            None => !is_in_window,
        };
        if !follows_on {
            self.forget();
        }
        self.last_in_window = is_in_window.then(|| start.max(self.last_in_window.unwrap_or(0)));
    }

    /// In any state but these, the shim has ended its session of CUPTI or is about to. A shim that
    /// traces in windows reports such a state during a window too, so there only gaps count.
    pub fn note_state(&mut self, state: &str) {
        let unbroken = [Tracing::Traced, Tracing::OutsideCapture, Tracing::Exited];
        if !unbroken.map(Tracing::name).contains(&state) && self.last_in_window.is_none() {
            self.forget();
        }
    }

    pub fn forget(&mut self) {
        self.sizes = HashMap::default();
    }

    pub fn bytes(&self) -> usize {
        self.sizes.len() * ENTRY_BYTES
    }
}
