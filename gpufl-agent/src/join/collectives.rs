//! Joins NCCL's kernels to the calls that launched them.
//!
//! The shim reports each call, or group of calls, with its thread and the time in which it launched. A
//! kernel belongs to the call in which its launch was made, or in which its graph node was captured.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::rc::Rc;

use foldhash::HashMap;
use gpufl_abi::nccl::{self, Operation as Collective};
use gpufl_store::{Process, Stack};

use super::launches::Site;
use super::operation::{Operation, Work};
use super::shared::Shared;
use super::waiting::{Carrier, Kernel};
use crate::clock::SECOND;

/// By this long after a kernel's record, its call has been reported.
const DELAY: u64 = SECOND;
/// A call that connects ranks can take this long to return.
const LONGEST_CALL: u64 = 60 * SECOND;
/// This many calls are kept however old they are. A GPU's queue holds fewer.
const MIN_CALLS: usize = 4096;
/// How many later calls of other threads may lie between a call and its launch.
const SEARCH_DEPTH: usize = 64;
const CALL_BYTES: usize = size_of::<Call>() + 4 * size_of::<usize>();
const NODE_BYTES: usize = 2 * size_of::<(u64, Rc<Launch>)>() + size_of::<Launch>() + CALL_BYTES;

struct Call {
    /// Its thread and times are by our numbering and our clock.
    record: nccl::Collective,
    carrier: Carrier,
}

/// A launch, which may have been captured in a graph.
struct Launch {
    /// Its correlation id, or its first node's id.
    id: u64,
    tid: u32,
    time: u64,
    /// A communicator that does not block launches on a thread of its own, which has no range.
    is_in_range: bool,
    call: OnceCell<Rc<Call>>,
}

struct Waiting {
    launch: Option<Rc<Launch>>,
    is_replayed: bool,
    arrived: u64,
    kernel: Kernel,
}

#[derive(Default)]
pub struct Collectives {
    /// In the order in which they returned.
    calls: VecDeque<Rc<Call>>,
    nodes: HashMap<u64, Rc<Launch>>,
    /// The captured launches whose call has not come yet.
    captures: Vec<Rc<Launch>>,
    waiting: Vec<Waiting>,
}

impl Launch {
    fn new(id: u64, site: &Site) -> Rc<Self> {
        Rc::new(Self {
            id,
            tid: site.tid,
            time: site.time,
            is_in_range: site.ranges.as_ref().is_some_and(|it| it.contains("@NCCL")),
            call: OnceCell::new(),
        })
    }

    /// Looks for its call, and says whether that is known.
    fn resolve(&self, calls: &VecDeque<Rc<Call>>) -> bool {
        if self.call.get().is_none() {
            let returned = calls.partition_point(|call| call.record.end_ns < self.time);
            let call = match self.is_in_range {
                true => (calls.range(returned..).take(SEARCH_DEPTH))
                    .find(|it| it.record.thread == self.tid && it.record.start_ns <= self.time),
                // The program waits for that launch before its next call.
                false => (calls
                    .get(returned)
                    .filter(|it| it.record.start_ns <= self.time))
                .or_else(|| calls.get(returned.checked_sub(1)?))
                .filter(|it| it.carrier.is_free()),
            };
            if let Some(call) = call {
                let _ = self.call.set(call.clone());
            }
        }
        self.call.get().is_some()
    }
}

impl Collectives {
    pub fn add_call(&mut self, record: nccl::Collective) {
        let carrier = Carrier::default();
        // Threads can overtake each other between reading the clock and reporting.
        let later = self.calls.iter().rev().take(SEARCH_DEPTH);
        let later = later.take_while(|it| it.record.end_ns > record.end_ns);
        (self.calls).insert(
            self.calls.len() - later.count(),
            Rc::new(Call { record, carrier }),
        );
    }

    /// A graph node was made at `site`.
    pub fn capture(&mut self, node: u64, site: &Site) {
        let launch = Launch::new(node, site);
        if launch.is_in_range {
            self.captures.push(launch.clone());
            self.nodes.insert(node, launch);
        } else {
            self.nodes.remove(&node);
        }
    }

    pub fn clone_node(&mut self, node: u64, original: u64) {
        match self.nodes.get(&original).cloned() {
            Some(launch) => self.nodes.insert(node, launch),
            None => self.nodes.remove(&node),
        };
    }

    /// Keeps an operation if it is a kernel of NCCL's, and says so. `stack` is the one that it is stored with, and
    /// `is_captured` says that its graph node is still the one whose capture was seen.
    #[inline]
    pub fn add(
        &mut self,
        operation: &Operation,
        span: (u64, u64),
        (site, stack): (&Site, &Stack),
        is_captured: bool,
        now: u64,
    ) -> bool {
        let name = match &operation.work {
            Work::Kernel(_, name) if gpufl_store::is_collective(&name.readable) => name,
            _ => return false,
        };
        let (correlation, node) = (
            operation.execution().correlation,
            operation.execution().graph_node,
        );
        let launch = match node {
            0 => Some(Launch::new(correlation.into(), site)),
            _ => self.nodes.get(&node).filter(|_| is_captured).cloned(),
        };
        self.waiting.push(Waiting {
            launch,
            is_replayed: node != 0,
            arrived: now,
            kernel: Kernel::new(operation, name, span, (site, stack)),
        });
        true
    }

    /// Stores the kernels whose call is known or will not come, given that all events up to `now` have come.
    pub fn flush(&mut self, now: u64, process: &Process, shared: &mut Shared) {
        let (calls, overdue) = (&self.calls, now.saturating_sub(DELAY));
        (self.captures).retain(|it| !it.resolve(calls) && it.time + LONGEST_CALL >= overdue);
        let is_due = |waiting: &mut Waiting| {
            waiting.arrived < overdue
                || (waiting.launch.as_ref()).is_none_or(|it| it.is_in_range && it.resolve(calls))
        };
        let mut due = Vec::from_iter(self.waiting.extract_if(.., is_due));
        due.sort_by_key(|it| it.kernel.span);
        for waiting in due {
            if let Some(launch) = &waiting.launch {
                launch.resolve(&self.calls);
            }
            store(&waiting, process, shared);
        }
        let old = calls.partition_point(|call| call.record.end_ns + DELAY < overdue);
        self.calls
            .drain(..old.min(calls.len().saturating_sub(MIN_CALLS)));
    }

    pub fn bytes(&self) -> usize {
        self.calls.len() * CALL_BYTES
            + (self.nodes.len() + self.captures.len()) * NODE_BYTES
            + self.waiting.len() * (size_of::<Waiting>() + NODE_BYTES)
    }

    /// Stores the waiting kernels as they are, and forgets every call.
    pub fn evict(&mut self, process: &Process, shared: &mut Shared) {
        self.flush(u64::MAX, process, shared);
        *self = Self::default();
    }
}

fn store(waiting: &Waiting, process: &Process, shared: &mut Shared) {
    let kernel = &waiting.kernel;
    let found = (waiting.launch.as_ref()).and_then(|it| Some((it.id, it.call.get()?)));
    let is_carrier = found.is_some_and(|(id, call)| call.carrier.claim(id));
    let call = found.map(|(_, call)| &call.record);
    let own = call.filter(|it| it.communicator != 0);
    shared.writer.push(&gpufl_store::Collective {
        start: shared.epoch.timestamp(kernel.span.0),
        duration_ns: kernel.span.1,
        name: &kernel.name.readable,
        collective: call.and_then(|it| Some(Collective::from_raw(it.operation)?.name())),
        communicator: own.map(|it| format!("{:016x}", it.communicator)).as_deref(),
        sequence: own
            .map(|it| it.sequence)
            .filter(|&it| it != 0 && !waiting.is_replayed),
        calls: call.map(|it| if is_carrier { it.calls } else { 0 }),
        bytes: call.map(|it| if is_carrier { it.bytes } else { 0 }),
        weight: kernel.site.weight.into(),
        correlation_id: kernel.correlation,
        range_path: kernel.site.ranges.as_deref(),
        process,
        stack: &kernel.site.stack,
        device: &kernel.device,
    });
}
