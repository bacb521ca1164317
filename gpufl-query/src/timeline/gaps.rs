//! Charges a GPU's idle gaps to the code that should have been feeding it.

use foldhash::HashMap;
use gpufl_store::ProcessId;

use super::model::{Event, LongGaps, Occurrences, Symptom};
use super::recorder::{GapPart, Recorder};
use super::threads::{Activity, Thread};
use crate::launches::{GapLog, IdlePart};
use crate::math::intervals::Span;
use crate::source::{Name, Origin};
use crate::totals::Tally;

/// A launch takes some microseconds to reach the GPU. One that began this long before the GPU fell
/// idle was in the queue.
const IN_TIME_NS: i64 = 50_000;
/// A gap this long is more than the cost of launching.
pub const LONG_GAP_NS: u64 = 1_000_000;

/// Why a GPU was idle. It is the leaf of each stack in the `gpu-idle` profile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cause {
    /// The feeding thread was blocked in a wait.
    Waiting,
    /// The feeding thread was sampled on a CPU.
    OnCpu,
    /// Nothing more is known than which launch ended the gap.
    BeforeLaunch,
    /// The work was launched in time, so it was held up on the GPU's side.
    Queued,
    /// No launch ended the gap.
    NoLaterLaunch,
}

impl Cause {
    pub const fn label(self) -> &'static str {
        match self {
            Self::Waiting => "[idle: in a wait]",
            Self::OnCpu => "[idle: on CPU]",
            Self::BeforeLaunch => "[idle: before launch]",
            Self::Queued => "[idle: work queued]",
            Self::NoLaterLaunch => "[idle: no later launch]",
        }
    }
}

/// Each cause of idle time as profiles name it, with what it means.
pub const IDLE_CAUSES: [(&str, &str); 5] = [
    (
        Cause::OnCpu.label(),
        "The thread that feeds the GPU was running this code on a CPU, and had queued no more work. Make the code faster, or move it to another thread or process.",
    ),
    (
        Cause::Waiting.label(),
        "The GPU had finished, but the thread that feeds it was still blocked in a wait, and so could not launch. Wait less often.",
    ),
    (
        Cause::BeforeLaunch.label(),
        "The next work came too late, from this line. No CPU sample says why: the thread slept, waited for input or for a lock, or ran only briefly. Many short gaps are the cost of launching, which larger kernels or a CUDA graph would save.",
    ),
    (
        Cause::Queued.label(),
        "The next work had been launched in time, and the GPU had not begun it. A microsecond or two between operations is usual. A longer gap is a wait for another stream or GPU, or for another program on this GPU.",
    ),
    (
        Cause::NoLaterLaunch.label(),
        "No more work came before the process or the selected time ended.",
    ),
];

/// A call site of GPU work. It holds the sums that nearly every operation adds to, which saves a
/// hash lookup for each.
#[derive(Debug)]
pub struct LaunchSite {
    pub origin: Origin,
    pub estimated: bool,
    pub is_upload: bool,
    pub before_launch: Occurrences,
    pub queued: Occurrences,
    pub short_gaps: Occurrences,
    pub unused_sms: Occurrences,
}

/// The idle time that has been charged so far, and the threads that may explain later gaps.
#[derive(Default)]
pub struct IdleAccount {
    pub threads: HashMap<(ProcessId, u32), Thread>,
    pub by_range: bool,
    pub log: Option<GapLog>,
    pub recorder: Option<Recorder>,
    pub charges: HashMap<(Origin, Cause), Tally>,
    pub idle_by_range: HashMap<Name, u64>,
    pub long_gaps: HashMap<(Symptom, Origin), LongGaps>,
    pub symptoms: HashMap<(Symptom, Origin), Occurrences>,
}

#[inline]
fn log(log: &mut Option<GapLog>, gap: Span, origin: Origin, sampled: Span, ns: u64) {
    if let Some(log) = log.as_mut().filter(|_| gap.ns() >= LONG_GAP_NS) {
        log.add(IdlePart {
            process: origin.process,
            gap,
            stack: origin.stack,
            sampled,
            cpu_ns: sampled.ns(),
            ns,
        });
    }
}

#[inline]
fn record(recorder: &mut Option<Recorder>, gap: Span, origin: Origin, cause: Cause, ns: u64) {
    if let Some(recorder) = recorder {
        recorder.add_part(GapPart {
            gap,
            origin,
            cause: cause.label(),
            ns,
        });
    }
}

impl IdleAccount {
    /// Charges a gap that `event` ended. Its process has run `operations` others before it. A gap
    /// before the first one is start-up, so it does not count as a symptom.
    #[inline]
    pub fn charge_before(
        &mut self,
        gap: Span,
        event: &Event,
        launcher: &mut LaunchSite,
        operations: u64,
    ) {
        let known = event.launched != Event::UNKNOWN;
        let (cause, rest) = if known && event.launched < gap.start.saturating_sub(IN_TIME_NS) {
            launcher.queued.add(gap.ns());
            (Cause::Queued, gap.ns())
        } else {
            let launched = known.then_some(event.launched);
            let rest = self.explain(gap, launcher.origin, event.tid, launched, true);
            launcher.before_launch.add(rest);
            log(&mut self.log, gap, launcher.origin, Span::default(), rest);
            if known && operations > 0 {
                self.diagnose(gap, event, launcher, operations);
            }
            (Cause::BeforeLaunch, rest)
        };
        record(&mut self.recorder, gap, launcher.origin, cause, rest);
        if let Some(path) = event.range {
            *self.idle_by_range.entry(path).or_default() += rest;
        }
    }

    /// Logs what a process did in a gap that `event` ended, and charges nothing.
    pub fn log_before(&mut self, gap: Span, event: &Event, origin: Origin) {
        let launched = (event.launched != Event::UNKNOWN).then_some(event.launched);
        if launched.is_none_or(|time| time >= gap.start) {
            let rest = self.explain(gap, origin, event.tid, launched, false);
            log(&mut self.log, gap, origin, Span::default(), rest);
        }
    }

    /// Charges a gap after the last operation of a process, which the thread `tid` launched.
    pub fn charge_after(&mut self, gap: Span, last: Origin, tid: u32) {
        let value = self.explain(gap, last, tid, None, true);
        let origin = Origin {
            device: last.device,
            ..Origin::of_process(last.process)
        };
        record(&mut self.recorder, gap, origin, Cause::NoLaterLaunch, value);
        let key = (origin, Cause::NoLaterLaunch);
        *self.charges.entry(key).or_default() += Tally::new(1, value, false);
    }

    /// Charges what the thread's waits and samples explain, and returns the rest. A wait that began
    /// after the launch has delayed nothing. Unless the GPU `is_idle`, they are only logged.
    #[inline]
    fn explain(
        &mut self,
        gap: Span,
        feeder: Origin,
        tid: u32,
        launched: Option<i64>,
        is_idle: bool,
    ) -> u64 {
        let mut rest = gap.ns();
        let Some(thread) = self.threads.get(&(feeder.process, tid)) else {
            return rest;
        };
        let mut charge = |activity: &Activity, cause, value: u64| {
            let sampled = if cause == Cause::OnCpu {
                activity.span
            } else {
                Span::default()
            };
            log(&mut self.log, gap, activity.origin, sampled, value);
            if !is_idle {
                return value;
            }
            if let Some(path) = activity.origin.range {
                *self.idle_by_range.entry(path).or_default() += value;
            }
            let range = activity.origin.range.filter(|_| self.by_range);
            let origin = Origin {
                device: feeder.device,
                range,
                ..activity.origin
            };
            record(&mut self.recorder, gap, origin, cause, value);
            let tally = Tally::new(1, value, activity.estimated);
            *self.charges.entry((origin, cause)).or_default() += tally;
            value
        };
        for wait in thread
            .waits_in(gap)
            .take_while(|wait| launched.is_none_or(|time| wait.span.start <= time))
        {
            rest -= charge(
                wait,
                Cause::Waiting,
                wait.span.intersect(gap).ns().min(rest),
            );
        }
        let samples = thread.samples_in(gap);
        let mut left = samples.clone().count() as u64;
        for sample in samples {
            rest -= charge(sample, Cause::OnCpu, sample.span.ns().min(rest / left));
            left -= 1;
        }
        rest
    }

    /// Files a gap under its symptom, for the findings.
    #[inline]
    fn diagnose(&mut self, gap: Span, event: &Event, launcher: &mut LaunchSite, operations: u64) {
        let mut rest = gap.ns();
        let is_long = rest >= LONG_GAP_NS;
        let site = launcher.origin.without_range();
        if is_long && launcher.is_upload {
            let key = (Symptom::GapBeforeUpload, site);
            return self.long_gap(key, gap, rest, event.tid, operations);
        }
        let thread = self.threads.get_mut(&(launcher.origin.process, event.tid));
        if let Some((lead, is_new)) =
            thread.and_then(|thread| thread.lead(gap.start, event.launched))
            && lead.left_ns > 0
        {
            let ns = rest.min(lead.left_ns);
            (rest, lead.left_ns) = (rest - ns, lead.left_ns - ns);
            let origin = lead.wait.without_range();
            let occurrences = Occurrences {
                count: is_new.into(),
                ns,
                longest_ns: ns,
            };
            self.symptom(Symptom::GapAfterWait, origin)
                .merge(occurrences);
            if is_long {
                self.long_gap(
                    (Symptom::LongGapAfterWait, origin),
                    gap,
                    ns,
                    event.tid,
                    operations,
                );
            }
        }
        if rest > 0 && is_long {
            self.long_gap((Symptom::LongGap, site), gap, rest, event.tid, operations);
        } else if rest > 0 {
            launcher.short_gaps.add(rest);
        }
    }

    #[cold]
    fn long_gap(&mut self, key: (Symptom, Origin), gap: Span, ns: u64, tid: u32, operations: u64) {
        self.symptoms.entry(key).or_default().add(ns);
        let gaps = self.long_gaps.entry(key).or_default();
        gaps.operations = gaps.operations.hull(Span::lasting(operations as i64, 0));
        let thread = self.threads.get(&(key.1.process, tid));
        for sample in thread.into_iter().flat_map(|thread| thread.samples_in(gap)) {
            let origin = sample.origin.without_range();
            let share = sample.span.ns() as f64 / gap.ns() as f64;
            *gaps.sampled.entry(origin).or_default() += share;
            gaps.on_cpu_ns += share * ns as f64;
        }
    }

    fn symptom(&mut self, symptom: Symptom, origin: Origin) -> &mut Occurrences {
        self.symptoms.entry((symptom, origin)).or_default()
    }

    /// Adds the sums that a call site has kept for itself.
    pub fn merge(&mut self, launcher: &LaunchSite) {
        let origin = launcher.origin;
        let caller = Origin {
            operation: None,
            ..origin
        };
        for (cause, gaps) in [
            (Cause::BeforeLaunch, launcher.before_launch),
            (Cause::Queued, launcher.queued),
        ] {
            let tally = Tally::new(gaps.count, gaps.ns, launcher.estimated);
            *self.charges.entry((caller, cause)).or_default() += tally;
        }
        for (symptom, occurrences) in [
            (Symptom::ShortGap, launcher.short_gaps),
            (Symptom::UnusedSms, launcher.unused_sms),
        ] {
            if occurrences.count > 0 {
                self.symptom(symptom, origin).merge(occurrences);
            }
        }
    }
}
