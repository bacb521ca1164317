//! Merges sorted runs of events without copying them.

use std::cmp::{Ordering, Reverse};
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::rc::Rc;
use std::vec;

use super::model::Event;

struct Run {
    /// The start of its next event, then its number, so that ties fall the same way every time.
    rank: (i64, usize),
    events: vec::IntoIter<Event>,
    /// Maps the site numbers of its file to those of the sweep.
    sites: Rc<[u32]>,
}

impl Ord for Run {
    fn cmp(&self, other: &Self) -> Ordering {
        self.rank.cmp(&other.rank)
    }
}

impl PartialOrd for Run {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Run {
    fn eq(&self, other: &Self) -> bool {
        self.rank == other.rank
    }
}

impl Eq for Run {}

#[derive(Default)]
pub struct Queue {
    runs: BinaryHeap<Reverse<Run>>,
    added: usize,
}

impl Queue {
    /// Takes events that are in order of start.
    pub fn add(&mut self, events: Vec<Event>, sites: Rc<[u32]>) {
        let Some(first) = events.first() else { return };
        self.added += 1;
        let rank = (first.span.start, self.added);
        self.runs.push(Reverse(Run {
            rank,
            events: events.into_iter(),
            sites,
        }));
    }

    /// The earliest event, unless it starts at or after `limit`.
    #[inline]
    pub fn pop(&mut self, limit: Option<i64>) -> Option<Event> {
        let mut first = self.runs.peek_mut()?;
        if limit.is_some_and(|limit| first.0.rank.0 >= limit) {
            return None;
        }
        let mut event = first.0.events.next()?;
        event.site = first.0.sites[event.site as usize];
        match first.0.events.as_slice().first() {
            Some(next) => first.0.rank.0 = next.span.start,
            None => drop(PeekMut::pop(first)),
        }
        Some(event)
    }
}
