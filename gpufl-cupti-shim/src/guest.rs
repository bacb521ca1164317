//! What the shim knows of a profiler in the program, such as PyTorch's or JAX's.
//!
//! CUPTI serves one client. The shim ends its session before each of the guest's calls, and comes back
//! once the guest has finished tracing. A guest sets CUPTI up once for all its traces, and a session
//! undoes that. So its settings are kept here, and made again before its next call.

use std::cell::Cell;
use std::sync::{Arc, Mutex};

use cupti_sys::activity::BufferCompleted;
use cupti_sys::cupti::Version;

use crate::{clock, cupti, guard};

/// How long after a guest's last call it is taken to be done. It flushes in this time.
const QUIET_NS: u64 = clock::SECOND;

/// A call to CUPTI that can be made again.
pub type Call = Arc<dyn Fn() -> u32 + Send + Sync>;

/// What a call sets. A later call for the same setting replaces it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setting {
    Subscription,
    /// The callbacks of a domain and id, or of all where one is `None`.
    Callbacks(Option<u32>, Option<u32>),
    Buffers,
    Timestamp,
    Attribute(u32),
    ThreadIds,
    FlushPeriod,
}

pub struct Subscription {
    /// The handle that the guest was given.
    pub handle: usize,
    /// The handle that stands for it now.
    pub live_handle: usize,
    /// `None` if the subscription could not be made again, and so must be left alone.
    pub unsubscribe: Option<Call>,
}

#[derive(Default)]
pub struct Guest {
    /// Its calls that have not returned.
    pub calls: u32,
    pub last_call_ns: Option<u64>,
    pub subscription: Option<Subscription>,
    pub buffer_owner: Option<BufferCompleted>,
    /// Whether it follows every call of the runtime. PyTorch does while it waits to finalize CUPTI.
    pub follows_runtime: bool,
    /// In the order that they were made.
    settings: Vec<(Setting, Call)>,
    pub kinds: Vec<u32>,
    /// Whether it has ever enabled activity. One that has not may be using counters.
    has_traced: bool,
    /// Whether it has traced since CUPTI was last finalized.
    has_left_cupti_attached: bool,
    has_finalized: bool,
    /// Whether a session may have undone its settings.
    is_displaced: bool,
}

pub fn with_guest<T>(change: impl FnOnce(&mut Guest) -> T) -> T {
    static GUEST: Mutex<Option<Guest>> = Mutex::new(None);
    change(guard::lock(&GUEST).get_or_insert_default())
}

impl Guest {
    pub fn remember(&mut self, setting: Setting, call: Call) {
        self.settings.retain(|&(known, _)| known != setting);
        self.settings.push((setting, call));
    }

    /// Has `undo` called before the guest's next call, unless the guest has made that setting itself.
    pub fn remember_default(&mut self, setting: Setting, undo: Call) {
        if self.settings.iter().all(|&(known, _)| known != setting) {
            self.settings.insert(0, (setting, undo));
        }
    }

    pub fn note_kind(&mut self, kind: u32, is_on: bool) {
        self.kinds.retain(|&enabled| enabled != kind);
        self.kinds.extend(is_on.then_some(kind));
        self.has_traced |= is_on;
        self.has_left_cupti_attached |= is_on;
    }

    pub fn note_unsubscribed(&mut self) {
        (self.subscription, self.follows_runtime) = (None, false);
        (self.settings)
            .retain(|it| !matches!(it.0, Setting::Subscription | Setting::Callbacks(..)));
    }

    pub fn note_finalized(&mut self) {
        self.note_unsubscribed();
        (self.buffer_owner, self.has_finalized) = (None, true);
        self.has_left_cupti_attached = false;
        self.settings.clear();
        self.kinds.clear();
    }

    fn needs_cupti(&self, now_ns: u64, version: Option<Version>) -> bool {
        let is_recent = self
            .last_call_ns
            .is_some_and(|last| now_ns < last + QUIET_NS);
        let keeps_subscription = (self.subscription.as_ref())
            .is_some_and(|it| it.unsubscribe.is_none() || !self.has_traced || self.follows_runtime);
        // Starting an older CUPTI again can kill a job that uses graphs.
        let has_spoilt_cupti = self.has_finalized && version.is_some_and(|it| it < Version::V12_6);
        is_recent
            || self.calls != 0
            || !self.kinds.is_empty()
            || keeps_subscription
            || has_spoilt_cupti
    }
}

pub fn needs_cupti() -> bool {
    let version = cupti::client().map(|client| client.version);
    with_guest(|guest| guest.needs_cupti(clock::monotonic(), version))
}

/// If so, it may have traced graphs that `cuptiFinalize` would break, and the shim cannot know which.
pub fn has_left_cupti_attached() -> bool {
    with_guest(|guest| guest.has_left_cupti_attached)
}

/// Whom to give a buffer that is not the shim's.
pub fn buffer_owner() -> Option<BufferCompleted> {
    with_guest(|guest| guest.buffer_owner)
}

/// What CUPTI now calls the subscription that the guest knows as `handle`.
pub fn live_handle(handle: usize) -> usize {
    with_guest(|guest| match &guest.subscription {
        Some(subscription) if subscription.handle == handle => subscription.live_handle,
        _ => handle,
    })
}

/// Makes room for a session. PyTorch's profiler never unsubscribes by itself.
pub fn displace() {
    let unsubscribe = with_guest(|guest| {
        let was_displaced = std::mem::replace(&mut guest.is_displaced, true);
        guest
            .subscription
            .as_ref()?
            .unsubscribe
            .clone()
            .filter(|_| !was_displaced)
    });
    unsubscribe.map(|call| call());
}

/// Makes the guest's settings again, if a session has come between.
pub fn restore() {
    let settings =
        with_guest(|guest| std::mem::take(&mut guest.is_displaced).then(|| guest.settings.clone()));
    settings
        .into_iter()
        .flatten()
        .for_each(|(_, call)| _ = call());
}

pub fn conflict_detail() -> String {
    let title = cupti::client().map_or("CUPTI", |client| &client.title);
    format!(
        "the program's own profiler uses {title}, which serves one tool at a time. Switch that \
         profiler off to record without a gap"
    )
}

thread_local! {
    static BYPASS: Cell<bool> = const { Cell::new(false) };
}

/// Runs `body` with the wrappers only forwarding: the calls are the shim's, or CUPTI's to itself.
pub fn bypass<T>(body: impl FnOnce() -> T) -> Option<T> {
    let before = BYPASS.replace(true);
    let result = guard::catch(body);
    BYPASS.set(before);
    result
}

pub fn is_bypassed() -> bool {
    BYPASS.get()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_needs_cupti_until_it_has_traced_and_gone_quiet() {
        let mut guest = Guest::default();
        assert!(!guest.needs_cupti(0, None));
        guest.last_call_ns = Some(0);
        guest.subscription = Some(Subscription {
            handle: 1,
            live_handle: 1,
            unsubscribe: Some(Arc::new(|| 0)),
        });
        assert!(guest.needs_cupti(QUIET_NS, None));
        guest.note_kind(10, true);
        assert!(guest.needs_cupti(QUIET_NS, None));
        guest.note_kind(10, false);
        assert!(guest.needs_cupti(QUIET_NS - 1, None) && !guest.needs_cupti(QUIET_NS, None));
        guest.note_finalized();
        assert!(guest.needs_cupti(QUIET_NS, Some(Version::V12_0)));
        assert!(!guest.needs_cupti(QUIET_NS, Some(Version::V12_6)));
    }
}
