//! The part of a session that CUPTI's callbacks use, from any thread.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock};

use super::buffers::Buffers;
use super::correlation::Correlations;
use super::finalizer::Finalizer;
use super::window::Window;
use crate::cupti::Client;
use crate::engines::Engines;
use crate::gate::Gate;

/// CUPTI's buffer callbacks take no argument of ours, so they find their session here.
static CURRENT: RwLock<Option<Arc<Shared>>> = RwLock::new(None);

#[inline]
pub fn current() -> Option<Arc<Shared>> {
    (CURRENT.read().unwrap_or_else(PoisonError::into_inner)).clone()
}

pub fn set_current(shared: Option<Arc<Shared>>) {
    let mut current = CURRENT.write().unwrap_or_else(PoisonError::into_inner);
    let _dropped_after_the_lock = std::mem::replace(&mut *current, shared);
    drop(current);
}

pub struct Shared {
    /// It tells this session's calls from those of an earlier one, whose exits never came.
    pub number: u64,
    pub client: &'static Client,
    pub gate: Gate,
    /// A session with none is exact.
    pub window: Option<Window>,
    /// Whether CUPTI makes records. Until then, no call is reported.
    pub has_activity: AtomicBool,
    pub correlations: Correlations,
    pub buffers: Buffers,
    pub engines: Engines,
    /// See [`crate::governor::Usage`].
    pub call_ns: AtomicU64,
    pub records: AtomicU64,
    /// A job's thread holds it for reading while it flushes. Taking it for writing waits those out.
    pub flushers: RwLock<()>,
    /// The live contexts in which calls were made.
    pub contexts: Mutex<Vec<usize>>,
    /// How many were destroyed. A new one may have the same address.
    pub destroyed_contexts: AtomicU64,
    pub has_seen_graphs: AtomicBool,
    /// Whether the job has made no call that shows it to be outside a capture. One may have begun before
    /// the session, and the driver cannot be asked without breaking it.
    pub is_silent: AtomicBool,
    /// Whether work may be running that has no record to wait for.
    pub has_lost_track: AtomicBool,
    /// What CUPTI said as it shut itself down, if it has.
    pub fatal_error: OnceLock<String>,
    pub finalizer: Finalizer,
}

impl Shared {
    pub fn new(client: &'static Client, window: Option<Window>) -> Self {
        static LAST_NUMBER: AtomicU64 = AtomicU64::new(0);
        Self {
            number: LAST_NUMBER.fetch_add(1, SeqCst) + 1,
            client,
            gate: Gate::default(),
            window,
            has_activity: AtomicBool::new(false),
            correlations: Correlations::default(),
            buffers: Buffers::new(client.version),
            engines: Engines::default(),
            call_ns: AtomicU64::new(0),
            records: AtomicU64::new(0),
            flushers: RwLock::new(()),
            destroyed_contexts: AtomicU64::new(0),
            contexts: Mutex::default(),
            has_seen_graphs: AtomicBool::new(false),
            is_silent: AtomicBool::new(true),
            has_lost_track: AtomicBool::new(false),
            fatal_error: OnceLock::new(),
            finalizer: Finalizer::default(),
        }
    }
}
