//! What each CPU thread has recently done: its waits and its CPU samples.

use std::collections::VecDeque;

use crate::math::intervals::Span;
use crate::source::Origin;

/// How many waits, and how many samples, a thread remembers while a GPU stays idle.
const MAX_HISTORY: usize = 32 * 1024;
/// How far the CPU's clock and the GPU's may disagree.
const SKEW_NS: i64 = 20_000;
/// Waits that come closer together than this are one run.
const MAX_RUN_GAP_NS: u64 = 1_000_000;

/// A wait, or a CPU sample and the time that it stands for.
#[derive(Clone, Copy, Debug)]
pub struct Activity {
    pub span: Span,
    pub origin: Origin,
    pub estimated: bool,
}

/// How far ahead of the GPU a thread would be, had it not waited.
#[derive(Clone, Copy, Debug)]
pub struct Lead {
    pub wait: Origin,
    pub left_ns: u64,
    expires: i64,
}

#[derive(Debug, Default)]
pub struct Thread {
    waits: VecDeque<Activity>,
    samples: VecDeque<Activity>,
    lead: Option<Lead>,
    /// Waits that began before this have already been counted in a lead.
    counted_until: i64,
}

fn remember(list: &mut VecDeque<Activity>, activity: Activity) {
    if list.len() == MAX_HISTORY {
        list.pop_front();
    }
    list.push_back(activity);
}

impl Thread {
    pub fn add_wait(&mut self, wait: Activity) {
        remember(&mut self.waits, wait);
    }

    pub fn add_sample(&mut self, sample: Activity) {
        remember(&mut self.samples, sample);
    }

    /// Forgets what ended before `time`, and says whether anything is left.
    pub fn forget_before(&mut self, time: i64) -> bool {
        let time = time.saturating_sub(SKEW_NS);
        for list in [&mut self.waits, &mut self.samples] {
            list.drain(..list.partition_point(|activity| activity.span.end < time));
        }
        !self.waits.is_empty()
            || !self.samples.is_empty()
            || self.lead.is_some_and(|lead| lead.expires > time)
    }

    /// The waits that overlap `span`.
    #[inline]
    pub fn waits_in(&self, span: Span) -> impl Iterator<Item = &Activity> + Clone {
        let from = first_of_recent(&self.waits, |wait| wait.span.end <= span.start);
        self.waits
            .range(from..)
            .take_while(move |wait| wait.span.start < span.end)
    }

    /// The samples in `span`, except those taken while spinning in a wait.
    #[inline]
    pub fn samples_in(&self, span: Span) -> impl Iterator<Item = &Activity> + Clone {
        let from = first_of_recent(&self.samples, |sample| sample.span.start < span.start);
        let inside = self
            .samples
            .range(from..)
            .take_while(move |sample| sample.span.start < span.end);
        inside.filter(|sample| {
            self.waits_in(Span::lasting(sample.span.start, 1))
                .next()
                .is_none()
        })
    }

    /// A thread that had not waited would have queued work ahead of the GPU. This returns that lead for
    /// the gap from `idle_since` to a launch at `launched`, and whether it comes from a new wait.
    pub fn lead(&mut self, idle_since: i64, launched: i64) -> Option<(&mut Lead, bool)> {
        let around = Span::new(idle_since.saturating_sub(SKEW_NS), launched);
        let draining = self
            .waits_in(around)
            .filter(|wait| wait.span.start >= self.counted_until);
        let new = draining
            .clone()
            .max_by_key(|wait| wait.span.ns())
            .map(|longest| {
                // Only the first of a run of waits is long, and any of them would lose its lead.
                let is_run = launched.abs_diff(self.counted_until) < MAX_RUN_GAP_NS;
                let last = self.lead.filter(|last| is_run && last.expires >= launched);
                let left_ns = draining
                    .map(|wait| wait.span.ns())
                    .fold(last.map_or(0, |last| last.left_ns), u64::saturating_add);
                Lead {
                    wait: longest.origin,
                    left_ns,
                    expires: launched.saturating_add_unsigned(left_ns),
                }
            });
        if new.is_some() {
            (self.lead, self.counted_until) = (new, launched);
        }
        self.lead
            .as_mut()
            .filter(|lead| lead.expires >= launched)
            .map(|lead| (lead, new.is_some()))
    }
}

/// Like `partition_point`, and quick when the answer is the end, as it is for most gaps.
#[inline]
fn first_of_recent(list: &VecDeque<Activity>, is_before: impl Fn(&Activity) -> bool) -> usize {
    if list.back().is_none_or(&is_before) {
        list.len()
    } else {
        list.partition_point(is_before)
    }
}
