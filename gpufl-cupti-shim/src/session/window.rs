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
/// A launch that takes longer waits for room in the GPU's queue, or has a whole graph to submit.
const LONGEST_LAUNCH_NS: u64 = 8_000;
/// A weight of one would say that the call lies in no window.
pub const LEAST_WEIGHT: u16 = 2;

pub struct Window {
    pub number: u32,
    state: Mutex<State>,
}

/// Its times are by the monotonic clock.
struct State {
    counted: Range<u64>,
    traced: Range<u64>,
    /// The part of `traced` in which the pace is measured, and weights rise and fall.
    measured: Range<u64>,
    /// With none, every call has the least weight.
    weights: Option<Weights>,
    /// From this time on, every call is traced with no weight.
    exact_from_ns: u64,
    /// Whether the latest record of a graph that named its launch was kept.
    keeps_graph: bool,
    /// By thread: its calls, and the part of a weight that rounding has left over.
    threads: Map<u64, (Calls, f64)>,
    /// A bit for each correlation id, which says whether the call was traced.
    traced_ids: Vec<u64>,
}

/// What the calls of the measured span stand for, in lengths of that span.
struct Weights {
    /// Time in which the job is not traced, and so is faster by `factors`.
    untraced: f64,
    traced: f64,
    factors: Factors,
}

fn bit_of(correlation: u32) -> (usize, u64) {
    (correlation as usize % ID_BITS / 64, 1 << (correlation % 64))
}

impl Window {
    pub fn new(number: u32) -> Self {
        let state = Mutex::new(State {
            counted: 0..0,
            traced: 0..0,
            measured: 0..0,
            weights: None,
            exact_from_ns: u64::MAX,
            keeps_graph: false,
            threads: new_map(),
            traced_ids: vec![0; ID_BITS / 64],
        });
        Self { number, state }
    }

    /// Calls that begin in `span` are only counted.
    pub fn count_in(&self, span: Range<u64>) {
        guard::lock(&self.state).counted = span;
    }

    /// Begins a trial: calls are traced from the start of `span` on, and their pace is measured in it.
    /// They have the least weight, since how much tracing slows them is not known yet.
    pub fn try_in(&self, span: Range<u64>) {
        let mut state = guard::lock(&self.state);
        (state.traced, state.measured) = (span.start..u64::MAX, span);
    }

    /// Calls that begin in `span` are traced. With those of a trial, they stand for `stands_for_ns`.
    pub fn trace_in(&self, span: Range<u64>, stands_for_ns: u64, factors: Factors) {
        let mut state = guard::lock(&self.state);
        let from_ns = match state.traced.is_empty() {
            true => span.start,
            false => state.traced.start,
        };
        let lengths = |ns| ns as f64 / (span.end - span.start) as f64;
        let trial = lengths(span.start - from_ns);
        state.weights = Some(Weights {
            untraced: lengths(stands_for_ns) - 1.0 - trial,
            traced: 1.0 + trial - trial * f64::from(LEAST_WEIGHT),
            factors,
        });
        (state.threads.values_mut()).for_each(|(calls, _)| calls.traced = Default::default());
        (state.traced, state.measured) = (from_ns..span.end, span);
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
            calls.counted.count(&state.counted, now_ns);
            return None;
        }
        if !state.measured.contains(&now_ns) {
            return Some(LEAST_WEIGHT);
        }
        let taper = calls.traced.count(&state.measured, now_ns);
        let mean = |it: &Weights| it.untraced * it.factors.of(thread) + it.traced;
        let least = f64::from(LEAST_WEIGHT);
        let extra = (state.weights.as_ref()).map_or(0.0, |it| (mean(it) - least).max(0.0));
        let weight = least + extra * taper + *remainder;
        *remainder = weight - f64::from(weight as u16);
        Some(weight as u16)
    }

    /// Takes note of the time that a call of this thread's spent in the driver, if it was counted.
    pub fn time_call(&self, call: Range<u64>) {
        let state = &mut *guard::lock(&self.state);
        if state.counted.contains(&call.start)
            && let Some((calls, _)) = state.threads.get_mut(&thread::serial())
        {
            let ns = (call.end - call.start).min(LONGEST_LAUNCH_NS);
            calls.in_driver += ns as f64 / (state.counted.end - state.counted.start) as f64;
        }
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
mod tests;
