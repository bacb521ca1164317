//! Counts the calls on each of NCCL's communicators, with or without an agent.
//!
//! NCCL numbers nothing. Every rank calls a communicator's collectives in the same order, so counts
//! that begin at its creation can be compared between processes and hosts.

use std::sync::{Mutex, MutexGuard};

use gpufl_abi::batch::DropReason;
use gpufl_abi::nccl::{Communicator, MAX_COMMUNICATORS, Operation};

use crate::batch::Batch;
use crate::{Map, guard, losses, new_map, thread, transport};

/// A rank, and the size of its communicator.
pub type Place = (u32, u32);

/// One of the program's threads.
#[derive(Clone, Copy)]
pub struct Caller {
    pub tid: u32,
    pub pthread: u64,
    pub stack: thread::ThreadStack,
}

impl Caller {
    #[inline]
    fn current() -> Self {
        Self {
            tid: thread::id(),
            // SAFETY: the call takes no arguments.
            pthread: unsafe { libc::pthread_self() },
            stack: thread::stack(),
        }
    }
}

pub struct Communicators {
    pub open: Map<u64, Communicator>,
    /// On all of them, the closed ones too.
    pub calls: u64,
    last_caller: Option<Caller>,
    main_thread: Option<Caller>,
    /// How many were made whose hash NCCL did not give, and their place if they all have the same.
    unnamed: (u32, Option<Place>),
    /// Once one has found no room, a new hash may be that one's, whose count would be too low.
    has_overflowed: bool,
}

static COMMUNICATORS: Mutex<Communicators> = Mutex::new(Communicators::new());

pub fn lock() -> MutexGuard<'static, Communicators> {
    guard::lock(&COMMUNICATORS)
}

/// A thread that exits from a signal handler may hold the lock for good.
pub fn lock_with_timeout() -> Option<MutexGuard<'static, Communicators>> {
    guard::lock_with_timeout(&COMMUNICATORS)
}

impl Communicators {
    const fn new() -> Self {
        Self {
            open: new_map(),
            calls: 0,
            last_caller: None,
            main_thread: None,
            unnamed: (0, None),
            has_overflowed: false,
        }
    }

    /// The threads that a snapshot may show.
    pub fn callers(&self) -> [Option<Caller>; 2] {
        [self.last_caller, self.main_thread]
    }

    /// Whether this thread is one of those, and so no longer stands where a snapshot showed it.
    fn went_on(&self) -> u8 {
        // It may be exiting from a signal handler, and so must not look its stack up.
        let mut callers = self.callers().into_iter().flatten();
        callers.any(|it| it.tid == thread::id()).into()
    }

    /// The process has made `local_ranks` ranks of a communicator. Its hash is zero if NCCL is still
    /// working that out, as in a group or without blocking.
    pub fn create(&mut self, id: u64, place: Option<Place>, local_ranks: u32) {
        if thread::id() == std::process::id() {
            self.main_thread = Some(Caller::current());
        }
        if id == 0 {
            let (count, shared) = self.unnamed;
            let place = place.filter(|_| count == 0 || shared == place);
            self.unnamed = (count.saturating_add(1), place);
        } else if let Some(known) = self.open.get_mut(&id) {
            known.local_ranks = known.local_ranks.saturating_add(local_ranks);
            known.rank = place.map_or(known.rank, |(rank, _)| rank.min(known.rank));
        } else {
            self.insert(id, place, local_ranks);
        }
    }

    #[cold]
    fn insert(&mut self, id: u64, place: Option<Place>, local_ranks: u32) {
        if self.open.len() == MAX_COMMUNICATORS {
            self.has_overflowed = true;
            return losses::count(DropReason::NvtxFull, transport::listening().into());
        }
        let (rank, ranks) = place.unwrap_or_default();
        let new = Communicator {
            id,
            rank,
            ranks,
            local_ranks,
            ..Communicator::default()
        };
        self.open.insert(id, new);
    }

    /// Counts a call, and gives the communicator as it then stands.
    #[inline]
    pub fn count(&mut self, id: u64, operation: Operation, bytes: u64) -> Option<&Communicator> {
        if !self.has_overflowed && !self.open.contains_key(&id) {
            let (count, place) = self.unnamed;
            self.unnamed.0 = count.saturating_sub(1);
            self.insert(id, place.filter(|_| count != 0), 1);
        }
        (self.calls, self.last_caller) = (self.calls + 1, Some(Caller::current()));
        let communicator = self.open.get_mut(&id)?;
        *match operation {
            Operation::Send => &mut communicator.sends,
            Operation::Recv => &mut communicator.receives,
            _ => &mut communicator.collectives,
        } += 1;
        (communicator.operation, communicator.bytes) = (operation as u8, bytes);
        Some(communicator)
    }
}

/// Sends a communicator's last counts at once, since the process may end with no warning.
pub fn close(id: u64, (rank, ranks): Place) {
    let mut all = lock();
    let Some(mut closed) = all.open.remove(&id) else {
        return;
    };
    (closed.is_closed, closed.went_on) = (1, all.went_on());
    drop(all);
    if closed.ranks == 0 {
        (closed.rank, closed.ranks) = (rank, ranks);
    }
    if transport::listening() {
        let mut batch = Batch::new();
        batch.add(|batch| batch.event(&closed, b""));
        batch.send();
    }
}

/// The thread that calls `exit` calls this, before the last counts are sent.
pub fn note_exit() {
    if let Some(mut all) = lock_with_timeout() {
        let went_on = all.went_on();
        all.open.values_mut().for_each(|it| it.went_on = went_on);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place_at_first_call(all: &mut Communicators, id: u64) -> Option<Place> {
        let counted = all.count(id, Operation::AllReduce, 4)?;
        Some((counted.rank, counted.ranks))
    }

    #[test]
    fn a_new_hash_takes_the_place_of_an_unnamed_communicator_unless_that_is_in_doubt() {
        let all = &mut Communicators::new();
        all.create(0, Some((3, 8)), 1);
        assert_eq!(place_at_first_call(all, 1), Some((3, 8)));
        assert_eq!(place_at_first_call(all, 2), Some((0, 0)));
        all.create(0, Some((3, 8)), 1);
        all.create(0, Some((1, 2)), 1);
        assert_eq!(place_at_first_call(all, 3), Some((0, 0)));
        assert_eq!(place_at_first_call(all, 4), Some((0, 0)));
    }

    #[test]
    fn a_communicator_that_found_no_room_is_never_counted_from_its_middle() {
        let (all, last) = (&mut Communicators::new(), MAX_COMMUNICATORS as u64 + 1);
        (1..=last).for_each(|id| all.create(id, Some((0, 2)), 1));
        all.open.remove(&1);
        assert_eq!(place_at_first_call(all, last), None);
        all.create(last + 1, Some((1, 2)), 1);
        assert_eq!(place_at_first_call(all, last + 1), Some((1, 2)));
    }
}
