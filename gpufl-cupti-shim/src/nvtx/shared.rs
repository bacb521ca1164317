//! The NVTX state that threads share, and the batch that their events go to.
//!
//! A thread that fills the batch sends it, so nothing queues and nothing is dropped for room.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use gpufl_abi::batch::{Body, DropReason, Range, RangeKind, Resource, ResourceName};

use super::event::Event;
use super::names::{Handle, Names};
use crate::batch::{Batch, FLUSH_NS};
use crate::{Map, capture_range, clock, guard, losses, new_map, status, thread, transport};

/// The most entries in each of the tables below.
const MAX_ENTRIES: usize = 1 << 14;

pub struct Shared {
    pub names: Names,
    categories: Map<(Handle, u32), Handle>,
    resources: Map<(Resource, u64), (Handle, Handle)>,
    /// Ranges that any thread may end, with their names.
    started: Map<u64, (Opened, Vec<u8>)>,
    last_id: u64,
    batch: Batch,
    last_flush_ns: u64,
    had_agent: bool,
    is_exiting: bool,
}

static SHARED: Mutex<Shared> = Mutex::new(Shared {
    names: Names::new(),
    categories: new_map(),
    resources: new_map(),
    started: new_map(),
    last_id: 0,
    batch: Batch::new(),
    last_flush_ns: 0,
    had_agent: false,
    is_exiting: false,
});

static ABANDONED: AtomicBool = AtomicBool::new(false);

static ENDED_ELSEWHERE: AtomicU64 = AtomicU64::new(0);

/// How many started ranges were ended by a thread that did not have them in its path.
#[inline(always)]
pub fn ended_elsewhere() -> u64 {
    ENDED_ELSEWHERE.load(Relaxed)
}

/// Counts a range that there is no room for.
pub fn count_lost_range() {
    losses::count(DropReason::NvtxFull, transport::listening().into());
}

/// Switches NVTX off, since its lock will never be free. That is so in a child that was forked meanwhile.
pub fn abandon() {
    ABANDONED.store(true, Relaxed);
}

pub fn is_usable() -> bool {
    !ABANDONED.load(Relaxed)
}

pub fn lock() -> MutexGuard<'static, Shared> {
    guard::lock(&SHARED)
}

pub fn lock_with_timeout() -> Option<MutexGuard<'static, Shared>> {
    is_usable().then(|| guard::lock_with_timeout(&SHARED))?
}

/// Sends what is left as the process exits, and from now on each event as it comes.
pub fn finish() {
    if let Some(mut shared) = lock_with_timeout() {
        shared.is_exiting = true;
        shared.flush();
    }
}

/// Adds a record to the next batch. The range that it came from is about to close, and sees to the flush.
pub fn add_record(record: &impl Body) {
    lock().batch.add(|batch| batch.event(record, b""));
}

/// A range that has opened.
pub struct Opened {
    pub range: Range,
    pub domain: Handle,
    is_capture_range: bool,
    opened_outside_capture: bool,
}

impl Opened {
    pub fn new(kind: RangeKind, domain: Handle, event: &Event) -> Self {
        let is_capture_range =
            kind != RangeKind::Mark && capture_range::open(domain.text(), &event.name);
        if is_capture_range {
            status::lock().follow_capture();
        }
        Self {
            range: Range {
                kind: kind as u8,
                start_thread: thread::id(),
                start_ns: clock::now(),
                ..event.looks
            },
            domain,
            is_capture_range,
            opened_outside_capture: capture_range::is_outside(),
        }
    }

    pub fn close(mut self, name: &[u8]) {
        let is_mark = self.range.kind == RangeKind::Mark as u8;
        self.range.end_ns = if is_mark {
            self.range.start_ns
        } else {
            clock::now()
        };
        self.range.end_thread = thread::id();
        if transport::listening() && !(self.opened_outside_capture && capture_range::is_outside()) {
            // A thread that exits from a signal handler ends its ranges, and may hold the lock itself.
            match lock_with_timeout() {
                Some(mut shared) => shared.add_range(&self, name),
                None => abandon(),
            }
        }
        if self.is_capture_range {
            capture_range::close();
            status::lock().follow_capture();
        }
    }
}

/// Starts a range that any thread may end, and gives its id.
pub fn start(domain: Handle, event: &Event) -> Option<u64> {
    let mut shared = lock();
    if shared.started.len() == MAX_ENTRIES {
        count_lost_range();
        return None;
    }
    shared.last_id += 1;
    let (id, opened) = (
        shared.last_id,
        Opened::new(RangeKind::StartEnd, domain, event),
    );
    shared.started.insert(id, (opened, event.name.to_vec()));
    Some(id)
}

/// `has_left_path` says that the range was in this thread's path, and so is in no other's.
pub fn end(id: u64, has_left_path: bool) {
    let started = lock().started.remove(&id);
    if let Some((opened, name)) = started {
        if !has_left_path {
            ENDED_ELSEWHERE.fetch_add(1, Relaxed);
        }
        opened.close(&name);
    }
}

impl Shared {
    pub fn is_open(&self, id: u64) -> bool {
        self.started.contains_key(&id)
    }

    fn add_range(&mut self, opened: &Opened, name: &[u8]) {
        let category = self.categories.get(&(opened.domain, opened.range.category));
        self.batch.add(|batch| {
            let range = Range {
                name: batch.name_of(name)?,
                domain: batch.name_of(opened.domain.text())?,
                category_name: batch.name_of(category.map_or(&[], |name| name.text()))?,
                ..opened.range
            };
            batch.event(&range, b"")
        });
        // A process that never starts CUDA has no thread of ours to do this.
        if self.is_exiting || opened.range.end_ns >= self.last_flush_ns + FLUSH_NS {
            self.flush();
        }
    }

    pub fn name_category(&mut self, domain: Handle, category: u32, name: &[u8]) {
        let key = (domain, category);
        if self.categories.len() < MAX_ENTRIES || self.categories.contains_key(&key) {
            self.categories.insert(key, self.names.register(name));
        }
    }

    pub fn name_resource(&mut self, key: (Resource, u64), domain: Handle, name: &[u8]) {
        self.follow_agent();
        if self.resources.len() < MAX_ENTRIES || self.resources.contains_key(&key) {
            self.resources
                .insert(key, (domain, self.names.register(name)));
        }
        if self.had_agent {
            add_resource(&mut self.batch, key, domain, name);
        }
    }

    /// Repeats the resources' names to an agent that has just come.
    fn follow_agent(&mut self) {
        let had_agent = std::mem::replace(&mut self.had_agent, transport::listening());
        match (had_agent, self.had_agent) {
            (false, true) => {
                for (&key, &(domain, name)) in &self.resources {
                    add_resource(&mut self.batch, key, domain, name.text());
                }
            }
            (true, false) => self.batch.clear(),
            _ => {}
        }
    }

    pub fn flush(&mut self) {
        self.follow_agent();
        self.last_flush_ns = clock::now();
        losses::drain_into(&mut self.batch);
        self.batch.send();
    }

    /// Leaves to the parent all but the names, after a fork.
    pub fn disown(&mut self) {
        self.batch.clear();
        self.started.clear();
        self.resources.clear();
        capture_range::reset();
    }
}

fn add_resource(batch: &mut Batch, (resource, id): (Resource, u64), domain: Handle, name: &[u8]) {
    batch.add(|batch| {
        let record = ResourceName {
            id,
            resource: resource as u32,
            domain: batch.name_of(domain.text())?,
        };
        batch.event(&record, name)
    });
}
