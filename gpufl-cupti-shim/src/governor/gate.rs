//! Gives each call a verdict as it begins, which its exit and its records look up by its id.
//!
//! A call takes a lock only at the edge of a window, and never waits for it.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};

use super::balance::{BALANCE, Balance};
use super::period;
use super::plan::{MAX_WEIGHT, Plan};
use super::schedule::{Schedule, scramble};
use crate::{clock, guard, tracer};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It is reported, and stands for this many calls.
    Traced(u8),
    /// Only its record is reported.
    Stackless,
    /// It lies between windows.
    Skipped,
}

impl Verdict {
    pub const EXACT: Self = Self::Traced(1);

    /// Zero is exact, so that untouched memory is.
    #[inline(always)]
    const fn encode(self) -> u8 {
        match self {
            Self::Traced(weight) => weight - 1,
            Self::Stackless => MAX_WEIGHT,
            Self::Skipped => u8::MAX,
        }
    }

    #[inline(always)]
    fn decode(code: u8) -> Self {
        match code {
            ..MAX_WEIGHT => Self::Traced(code + 1),
            MAX_WEIGHT => Self::Stackless,
            _ => Self::Skipped,
        }
    }
}

/// More calls than CUPTI's buffers may hold the records of. Until there is a budget, it takes no memory.
static VERDICTS: [AtomicU8; 1 << 21] = [const { AtomicU8::new(0) }; 1 << 21];
static IS_ENGAGED: AtomicBool = AtomicBool::new(false);
static CALLS: AtomicU64 = AtomicU64::new(0);
/// The verdict for calls now. `Stackless` means for some.
static CURRENT: AtomicU8 = AtomicU8::new(0);
/// The call that must look at the schedule.
static NEXT_CHANGE: AtomicU64 = AtomicU64::new(u64::MAX);
static WINDOW: AtomicU32 = AtomicU32::new(0);
/// How much less than the window's weight its calls have been given.
static SHORTFALL: AtomicU64 = AtomicU64::new(0);
static SEED: AtomicU64 = AtomicU64::new(0);

/// The share of stacks to take, in parts of 2^32.
static STACK_SHARE: AtomicU32 = AtomicU32::new(0);
/// Recent launches of each kernel, by two hashes of its handle. The lower count holds, so a rare kernel
/// seldom passes for a frequent one that shares a slot.
static LAUNCHES: [AtomicU32; 1 << 12] = [const { AtomicU32::new(0) }; 1 << 12];
/// A kernel with no more recent launches than this keeps all its stacks.
const RARE: u64 = 4;
/// How often those counts are halved.
const RECENT_NS: u64 = clock::SECOND;

struct Control {
    schedule: Option<Schedule>,
    is_cupti_on: bool,
    halved_ns: u64,
}

static CONTROL: Mutex<Control> = Mutex::new(Control {
    schedule: None,
    is_cupti_on: true,
    halved_ns: 0,
});

#[inline(always)]
pub fn is_engaged() -> bool {
    IS_ENGAGED.load(Relaxed)
}

#[inline(always)]
fn slot(correlation: u32) -> &'static AtomicU8 {
    &VERDICTS[correlation as usize % VERDICTS.len()]
}

/// Decides about a call that begins. `handle` is that of the kernel or graph that it launches, or zero.
#[inline(always)]
pub fn enter(correlation: u32, handle: u64, is_kernel: bool) {
    let call = CALLS.fetch_add(1, Relaxed);
    period::note(call, handle);
    // A call that is past an edge, and cannot see the schedule, must not draw a window out.
    let is_blind = call >= NEXT_CHANGE.load(Relaxed) && !pass_edge();
    let verdict = match Verdict::decode(CURRENT.load(Relaxed)) {
        _ if is_blind => Verdict::Skipped,
        Verdict::Stackless if !is_kernel || wins_stack(handle, call) => Verdict::EXACT,
        Verdict::Traced(weight @ 2..) => Verdict::Traced(weigh(weight, call)),
        other => other,
    };
    if verdict == Verdict::Skipped {
        BALANCE.with(Balance::skip);
    }
    slot(correlation).store(verdict.encode(), Relaxed);
}

fn weigh(weight: u8, call: u64) -> u8 {
    let own = BALANCE.with(|balance| balance.weigh(window(), weight, call));
    if own < weight {
        SHORTFALL.fetch_add((weight - own).into(), Relaxed);
    }
    own
}

/// Lets through a call that is never thinned.
#[inline(always)]
pub fn exempt(correlation: u32) {
    slot(correlation).store(Verdict::EXACT.encode(), Relaxed);
}

#[inline(always)]
pub fn verdict(correlation: u32) -> Verdict {
    match is_engaged() {
        true => Verdict::decode(slot(correlation).load(Relaxed)),
        false => Verdict::EXACT,
    }
}

/// The number of the latest window.
#[inline(always)]
pub fn window() -> u32 {
    WINDOW.load(Relaxed)
}

/// The draw ignores who launches, so a kernel's stacks are taken in proportion to its callers.
fn wins_stack(kernel: u64, call: u64) -> bool {
    let count = |hash: u64| LAUNCHES[hash as usize % LAUNCHES.len()].fetch_add(1, Relaxed);
    let hash = scramble(kernel);
    let launches = u64::from(count(hash).min(count(hash >> 32))) + 1;
    let draw = scramble(call.wrapping_add(SEED.load(Relaxed))) >> 32;
    draw < STACK_SHARE.load(Relaxed).into() || draw * launches < RARE << 32
}

/// Returns false if the lock is taken. The next call then tries again.
#[cold]
fn pass_edge() -> bool {
    let Ok(mut control) = CONTROL.try_lock() else {
        return false;
    };
    // Other threads may have gone on since this call took its number.
    let (call, is_cupti_on) = (calls() - 1, control.is_cupti_on);
    if let Some(schedule) = &mut control.schedule {
        schedule.make_up(SHORTFALL.swap(0, Relaxed));
        let was_open = schedule.weight().is_some();
        let is_open = schedule.advance(call, is_cupti_on).is_some();
        WINDOW.fetch_add((is_open && !was_open).into(), Relaxed);
        publish(schedule, call);
        let must_switch = schedule.needs_cupti(call) != is_cupti_on;
        drop(control);
        if must_switch {
            tracer::wake();
        }
    }
    true
}

fn publish(schedule: &Schedule, call: u64) {
    let verdict = schedule.weight().map_or(Verdict::Skipped, Verdict::Traced);
    CURRENT.store(verdict.encode(), Relaxed);
    NEXT_CHANGE.store(schedule.next_change(call), Relaxed);
}

pub(super) fn calls() -> u64 {
    CALLS.load(Relaxed)
}

/// From now on calls are counted, and have verdicts.
pub(super) fn engage() {
    if !IS_ENGAGED.swap(true, Relaxed) {
        SEED.store(scramble(clock::wall()), Relaxed);
    }
}

pub(super) fn reset() {
    follow(Plan::Exact);
    if IS_ENGAGED.swap(false, Relaxed) {
        VERDICTS.iter().for_each(|code| code.store(0, Relaxed));
    }
}

/// Unless the plan is one of windows, CUPTI must be on.
pub(super) fn follow(plan: Plan) {
    let (mut control, now) = (guard::lock(&CONTROL), clock::monotonic());
    let verdict = match plan {
        Plan::Exact => Verdict::EXACT,
        Plan::Stacks(share) => {
            STACK_SHARE.store((share * f64::from(u32::MAX)) as u32, Relaxed);
            if now - control.halved_ns >= RECENT_NS {
                control.halved_ns = now;
                let halve = |count: &AtomicU32| count.store(count.load(Relaxed) / 2, Relaxed);
                LAUNCHES.iter().for_each(halve);
            }
            Verdict::Stackless
        }
        Plan::Windows(windows) => {
            let first = || Schedule::new(windows, calls(), scramble(clock::wall()));
            let schedule = control.schedule.get_or_insert_with(first);
            schedule.resize(windows, calls());
            return publish(schedule, calls());
        }
    };
    (control.schedule, control.is_cupti_on) = (None, true);
    NEXT_CHANGE.store(u64::MAX, Relaxed);
    CURRENT.store(verdict.encode(), Relaxed);
}

/// Whether CUPTI must now go on or off. No window opens from here until it is [`switched`] on.
pub(super) fn wanted_switch() -> Option<bool> {
    let mut control = guard::lock(&CONTROL);
    let is_needed = control.schedule.as_ref()?.needs_cupti(calls());
    let must_switch = is_needed != control.is_cupti_on;
    control.is_cupti_on &= is_needed;
    must_switch.then_some(is_needed)
}

pub(super) fn switched(on: bool) {
    guard::lock(&CONTROL).is_cupti_on = on;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_verdict_fits_in_a_byte() {
        let weights = (1..=MAX_WEIGHT).map(Verdict::Traced);
        for verdict in weights.chain([Verdict::Stackless, Verdict::Skipped]) {
            assert_eq!(Verdict::decode(verdict.encode()), verdict);
        }
        assert_eq!(Verdict::decode(0), Verdict::EXACT);
    }
}
