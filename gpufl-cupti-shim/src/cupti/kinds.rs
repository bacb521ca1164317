//! The kinds of activity that the shim has asked CUPTI for.

use cupti_sys::activity;
use cupti_sys::cupti::SUCCESS;

use super::{Client, switches};
use crate::traffic::TRANSFERS;
use crate::{clock, status};

/// The kinds that tracing goes on without, and what is then missing.
pub const TRANSFER_KINDS: [(u32, &str); 3] = [
    (activity::KIND_MEMCPY, "copies"),
    (activity::KIND_PEER_COPY, "copies between GPUs"),
    (activity::KIND_MEMSET, "memsets"),
];

/// How long to wait for a moment between transfers, where a later poll can try again.
const BRIEFLY_NS: u64 = 40 * clock::MILLISECOND;
/// The same, where none can.
const PATIENTLY_NS: u64 = clock::SECOND;

/// What to do if no moment between transfers comes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfBusy {
    /// Change nothing.
    Wait,
    /// Disable them all the same. A call that takes so long is waiting for the GPU, and a switch under
    /// such a call has not been seen to do harm.
    Force,
}

struct Kind {
    id: u32,
    /// It is off between windows.
    is_on: bool,
}

impl Kind {
    fn is_transfer(&self) -> bool {
        TRANSFER_KINDS.iter().any(|&(id, _)| id == self.id)
    }
}

pub struct Kinds {
    client: &'static Client,
    kinds: Vec<Kind>,
}

impl Kinds {
    pub fn new(client: &'static Client) -> Self {
        let kinds = Vec::new();
        Self { client, kinds }
    }

    pub fn is_empty(&self) -> bool {
        self.kinds.is_empty()
    }

    pub fn are_all_on(&self) -> bool {
        self.kinds.iter().all(|kind| kind.is_on)
    }

    pub fn are_kernels_on(&self) -> bool {
        (self.kinds.iter()).all(|kind| kind.is_on || kind.is_transfer())
    }

    /// Returns CUPTI's result.
    pub fn add(&mut self, id: u32) -> u32 {
        let result = self.client.api.set_activity(id, true);
        if result == SUCCESS {
            self.kinds.retain(|kind| kind.id != id);
            self.kinds.push(Kind { id, is_on: true });
        }
        result
    }

    /// Returns how long that may have held the job up. While the job is busy with transfers, theirs
    /// stay on until the next window has ended.
    pub fn switch(&mut self, on: bool) -> u64 {
        let hold = (!on).then(|| TRANSFERS.hold(BRIEFLY_NS)).flatten();
        let started = clock::monotonic();
        self.set(on, |kind| on || hold.is_some() || !kind.is_transfer());
        clock::monotonic() - started
    }

    /// Disables all but `kept`, and says whether there were any. `None` means that the job is busy.
    pub fn remove(&mut self, kept: Option<u32>, if_busy: IfBusy) -> Option<bool> {
        let has_transfers = (self.kinds.iter()).any(|kind| kind.is_on && kind.is_transfer());
        let _hold = match if_busy {
            _ if !has_transfers => None,
            IfBusy::Wait => Some(TRANSFERS.hold(BRIEFLY_NS)?),
            IfBusy::Force => TRANSFERS.insist(PATIENTLY_NS),
        };
        let before = self.kinds.len();
        self.set(false, |kind| Some(kind.id) != kept);
        self.kinds.retain(|kind| Some(kind.id) == kept);
        Some(self.kinds.len() != before)
    }

    fn set(&mut self, on: bool, is_chosen: impl Fn(&Kind) -> bool) {
        let api = &self.client.api;
        let is_due = |kind: &Kind| kind.is_on != on && is_chosen(kind);
        let is_switch_off = !on && self.kinds.iter().any(is_due);
        let mut set = || {
            for kind in self.kinds.iter_mut().filter(|kind| is_due(kind)) {
                let result = api.set_activity(kind.id, on);
                kind.is_on = on && result == SUCCESS;
                if result != SUCCESS {
                    let error = api.describe(result);
                    status::lock().note(&format!("switching CUPTI on or off gave {error}"));
                }
            }
        };
        match is_switch_off {
            true => switches::note(switches::To::Nothing, set),
            false => set(),
        }
    }
}
