//! Which calls of a window's session are traced, and with what weight.

use std::ops::Range;
use std::sync::Mutex;

use gpufl_abi::batch::Execution;

use crate::governor::{Calls, Factors};
use crate::{Map, guard, new_map, thread};

/// More calls than CUPTI's buffers may hold the records of.
const ID_BITS: usize = 1 << 21;
/// Further threads are counted as one.
const MAX_THREADS: usize = 1024;
/// A weight of one would say that the call lies in no window.
const LEAST_WEIGHT: u16 = 2;

pub struct Window {
    pub number: u32,
    factors: Factors,
    state: Mutex<State>,
}

/// Its times are by the monotonic clock.
struct State {
    counted: Range<u64>,
    traced: Range<u64>,
    weight: f64,
    /// From this time on, every call is traced with no weight.
    exact_from_ns: u64,
    /// Whether the latest record of a graph that named its launch was kept.
    keeps_graph: bool,
    /// By thread: its calls, and the part of a weight that rounding has left over.
    threads: Map<u64, (Calls, f64)>,
    /// A bit for each correlation id, which says whether the call was traced.
    traced_ids: Vec<u64>,
}

fn bit_of(correlation: u32) -> (usize, u64) {
    (correlation as usize % ID_BITS / 64, 1 << (correlation % 64))
}

impl Window {
    pub fn new(number: u32, factors: Factors) -> Self {
        let state = Mutex::new(State {
            counted: 0..0,
            traced: 0..0,
            weight: 0.0,
            exact_from_ns: u64::MAX,
            keeps_graph: false,
            threads: new_map(),
            traced_ids: vec![0; ID_BITS / 64],
        });
        Self {
            number,
            factors,
            state,
        }
    }

    /// Calls that begin in `span` are only counted.
    pub fn count_in(&self, span: Range<u64>) {
        guard::lock(&self.state).counted = span;
    }

    /// Calls that begin in `span` are traced, and together stand for `stands_for_ns` of the job.
    pub fn trace_in(&self, span: Range<u64>, stands_for_ns: u64) {
        let mut state = guard::lock(&self.state);
        state.weight = stands_for_ns as f64 / (span.end - span.start) as f64;
        state.traced = span;
    }

    /// Traces every call from `now_ns` on, for a session that cannot end.
    pub fn become_exact(&self, now_ns: u64) {
        let mut state = guard::lock(&self.state);
        state.exact_from_ns = state.exact_from_ns.min(now_ns);
    }

    /// The weight of a call of this thread's that begins at `now_ns`, if it is traced. Zero is exact.
    pub fn admit(&self, correlation: u32, now_ns: u64) -> Option<u16> {
        let (state, thread) = (&mut *guard::lock(&self.state), thread::serial());
        let is_exact = now_ns >= state.exact_from_ns;
        let is_traced = is_exact || state.traced.contains(&now_ns);
        let (word, bit) = bit_of(correlation);
        state.traced_ids[word] = state.traced_ids[word] & !bit | (bit * u64::from(is_traced));
        if is_exact || !(is_traced || state.counted.contains(&now_ns)) {
            return is_exact.then_some(0);
        }
        let has_room = state.threads.len() < MAX_THREADS || state.threads.contains_key(&thread);
        let thread = if has_room { thread } else { 0 };
        let (calls, remainder) = (state.threads.entry(thread)).or_insert((Calls::default(), 0.5));
        if !is_traced {
            calls.untraced += 1;
            return None;
        }
        calls.traced += 1;
        let weight = state.weight * self.factors.of(thread) + *remainder;
        *remainder = weight.fract();
        Some((weight as u16).max(LEAST_WEIGHT))
    }

    /// Whether a record's call was traced. The body of a conditional node names no call, so it goes with
    /// the graph before it.
    pub fn keeps(&self, record: &Execution) -> bool {
        let (mut state, (word, bit)) = (guard::lock(&self.state), bit_of(record.correlation));
        if record.correlation == 0 {
            return state.keeps_graph;
        }
        let is_traced = state.traced_ids[word] & bit != 0;
        if record.graph != 0 {
            state.keeps_graph = is_traced;
        }
        is_traced
    }

    pub fn calls(&self) -> Map<u64, Calls> {
        let state = guard::lock(&self.state);
        (state.threads.iter().map(|(&thread, it)| (thread, it.0))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::governor::Governor;

    #[test]
    fn calls_are_counted_then_traced_and_whole_weights_add_up_to_the_true_one() {
        let window = Window::new(1, Governor::new(1).next_window(0, 0.01).factors);
        window.count_in(100..250);
        window.trace_in(300..400, 1025);
        let weights = (0..500).filter_map(|time| window.admit(time, time.into()));
        assert_eq!(weights.sum::<u16>(), 1025);
        let keeps = |correlation| {
            window.keeps(&Execution {
                correlation,
                graph: 1,
                ..Execution::default()
            })
        };
        assert!((1..600).all(|id| keeps(id) == (300..400).contains(&id) && keeps(0) == keeps(id)));
        window.become_exact(700);
        assert_eq!(
            (window.admit(699, 699), window.admit(700, 700)),
            (None, Some(0))
        );
        assert!(!keeps(699) && keeps(700));
        let calls = window.calls()[&thread::serial()];
        assert_eq!((calls.untraced, calls.traced), (150, 100));
    }
}
