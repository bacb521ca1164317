//! Which processes are in which communicator, and how far each has come. Hashes join them across hosts.

use std::cmp::max_by_key;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;
use gpufl_store::communicator_state::{CLOSED, ENDED, SILENT};
use gpufl_store::{CommunicatorColumns, ProcessId, Stack, StackId, Table};

use crate::Error;
use crate::math::intervals::Span;
use crate::source::{LOOK_BACK_NS, Source};

/// How many of a member's stacks are kept. Rows come every 5 s.
const MAX_STACKS: usize = 256;
/// A shorter wait is not reported.
pub const WAIT_NS: u64 = 10_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Open,
    Silent,
    Ended,
    Closed,
}

/// One process in one communicator, as of its last row.
#[derive(Debug)]
pub struct Member {
    pub time: i64,
    pub state: State,
    /// Its rank, and the communicator's size.
    pub place: Option<(u32, u32)>,
    pub local_ranks: u32,
    pub collectives: u64,
    pub sends: u64,
    pub receives: u64,
    pub last_call: Option<(Arc<str>, u64)>,
    pub quiet_ns: u64,
    pub asleep_ns: u64,
    pub in_graphs: bool,
    /// Whether it had left the wait that its last stack shows.
    pub went_on: bool,
    /// The first and the last of its stacks since its last call, by time.
    pub stacks: BTreeMap<i64, StackId>,
}

impl Member {
    pub fn is_gone(&self) -> bool {
        self.state >= State::Ended
    }

    /// A server waits for its next request in a broadcast.
    pub fn is_in_broadcast(&self) -> bool {
        (self.last_call.as_ref()).is_some_and(|it| &*it.0 == "Broadcast")
    }

    /// The time from its last call to its last row.
    fn quiet_time(&self) -> Span {
        Span::new(self.time.saturating_sub_unsigned(self.quiet_ns), self.time)
    }

    /// Takes in another row. Rows come in no order.
    fn merge(&mut self, mut other: Self) {
        if (other.state >= State::Ended, other.time) > (self.is_gone(), self.time) {
            std::mem::swap(self, &mut other);
        }
        self.place = self.place.or(other.place);
        self.in_graphs |= other.in_graphs;
        // A rank that is told to end wakes up to do so.
        let called = self.quiet_time().start;
        if self.is_gone() && other.time >= called {
            self.asleep_ns = self.asleep_ns.max(other.asleep_ns);
        }
        self.stacks.extend(other.stacks);
        self.stacks = self.stacks.split_off(&called);
        while self.stacks.len() > MAX_STACKS
            && let Some(&middle) = self.stacks.keys().nth(MAX_STACKS / 2)
        {
            self.stacks.remove(&middle);
        }
    }
}

pub type Communicator = BTreeMap<ProcessId, Member>;

/// The longest times for which members stood at one count of collectives.
#[derive(Default)]
struct Pause {
    of_any: Span,
    /// Of one that may have waited for others: it was neither stopped nor an idle server.
    of_waiter: Span,
}

/// Every process counts, whether it is selected or not.
#[derive(Default)]
pub struct Members {
    pub communicators: BTreeMap<Arc<str>, Communicator>,
    /// For each process: its largest communicator of known size, with that size and its rank there.
    worlds: HashMap<ProcessId, (u32, u32, Arc<str>)>,
    /// The communicators in which two members have one `rank` label, since they inherited it.
    mislabelled: BTreeSet<Arc<str>>,
    /// By communicator and count of collectives.
    pauses: BTreeMap<(Arc<str>, u64), Pause>,
}

impl Members {
    /// As they were at `end`.
    pub fn read(source: &Source, end: i64) -> Result<Self, Error> {
        let (mut all, no_stack) = (Self::default(), Stack::new([]).id());
        let start = source.time_range.start;
        let time_range = Span::new(start.saturating_sub(LOOK_BACK_NS), end);
        source.each_batch(Table::Communicators, time_range, |batch| {
            let columns = CommunicatorColumns::new(batch);
            for row in (0..batch.num_rows()).filter(|&row| columns.time.get(row).0 < end) {
                let (time, stack) = (columns.time.get(row).0, columns.stack_id.get(row));
                let last_call = columns.last_call.get(row);
                let member = Member {
                    time,
                    state: match columns.state.get(row) {
                        CLOSED => State::Closed,
                        ENDED => State::Ended,
                        SILENT => State::Silent,
                        _ => State::Open,
                    },
                    place: columns.rank.get(row).zip(columns.ranks.get(row)),
                    local_ranks: columns.local_ranks.get(row),
                    collectives: columns.collectives.get(row),
                    sends: columns.sends.get(row),
                    receives: columns.receives.get(row),
                    last_call: last_call.map(|call| (call.into(), columns.last_bytes.get(row))),
                    quiet_ns: columns.quiet_ns.get(row),
                    asleep_ns: columns.asleep_ns.get(row),
                    in_graphs: columns.in_graphs.get(row),
                    went_on: columns.went_on.get(row) == Some(true),
                    stacks: BTreeMap::from_iter((stack != no_stack).then_some((time, stack))),
                };
                let id = columns.communicator.get(row).into();
                all.add(id, columns.process_id.get(row), member);
            }
            Ok::<_, Error>(())
        })?;
        for (id, members) in &all.communicators {
            let label = |&process| source.catalog.process_label(process, "rank");
            let mut seen = BTreeSet::new();
            if !members.keys().filter_map(label).all(|it| seen.insert(it)) {
                all.mislabelled.insert(id.clone());
            }
        }
        Ok(all)
    }

    fn add(&mut self, id: Arc<str>, process: ProcessId, member: Member) {
        if member.quiet_ns >= WAIT_NS {
            let pause = self.pauses.entry((id.clone(), member.collectives));
            let pause = pause.or_default();
            let longer = |known: Span| max_by_key(member.quiet_time(), known, |it| it.ns());
            pause.of_any = longer(pause.of_any);
            if member.state != State::Silent && !member.is_in_broadcast() {
                pause.of_waiter = longer(pause.of_waiter);
            }
        }
        if let Some((rank, size)) = member.place {
            let world = self
                .worlds
                .entry(process)
                .or_insert((size, rank, id.clone()));
            if size > world.0 {
                *world = (size, rank, id.clone());
            }
        }
        let members = self.communicators.entry(id).or_default();
        match members.get_mut(&process) {
            Some(known) => known.merge(member),
            None => _ = members.insert(process, member),
        }
    }

    /// The times in which some members stood still behind others, and caught up later.
    pub fn past_waits(&self) -> impl Iterator<Item = (&Arc<str>, Span)> {
        let pairs = self.pauses.iter().zip(self.pauses.iter().skip(1));
        pairs.filter_map(|(((id, _), behind), ((same, count), ahead))| {
            let mut members = self.communicators[id].values();
            (id == same && members.all(|it| it.collectives >= *count))
                .then(|| (id, behind.of_any.intersect(ahead.of_waiter)))
        })
    }

    /// A process's `rank` label, or its rank in its largest communicator if the labels do not tell the
    /// members of that apart.
    pub fn rank(&self, source: &Source, process: ProcessId) -> Option<String> {
        let world = self.worlds.get(&process);
        (source.catalog.process_label(process, "rank"))
            .filter(|_| world.is_none_or(|(.., id)| !self.mislabelled.contains(id)))
            .or_else(|| Some(world?.1.to_string()))
    }

    /// How many of a communicator's ranks the stores have.
    pub fn seen(&self, id: &str) -> u32 {
        let members = self.communicators.get(id).into_iter().flatten();
        members.fold(0, |sum: u32, (_, it)| sum.saturating_add(it.local_ranks))
    }

    /// How many ranks of a process's job the stores lack, if that is known.
    pub fn unseen(&self, process: ProcessId) -> Option<u32> {
        let (size, _, world) = self.worlds.get(&process)?;
        Some(size.saturating_sub(self.seen(world)))
    }

    /// NCCL does not tell the size of a split. Its members can be counted if the whole job is there.
    pub fn size(&self, id: &str) -> Option<u32> {
        let members = self.communicators.get(id)?;
        let told = members.values().find_map(|it| Some(it.place?.1));
        let is_whole = || members.keys().all(|&it| self.unseen(it) == Some(0));
        told.or_else(|| is_whole().then(|| self.seen(id)))
    }

    /// The processes that communicators link to `process`, and so its job.
    pub fn job_of(&self, process: ProcessId) -> BTreeSet<ProcessId> {
        let mut job = BTreeSet::from([process]);
        let mut apart = Vec::from_iter(self.communicators.values());
        while let Some(at) = (apart.iter()).position(|it| it.keys().any(|it| job.contains(it))) {
            job.extend(apart.swap_remove(at).keys());
        }
        job
    }
}
