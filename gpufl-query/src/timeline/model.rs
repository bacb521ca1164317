//! What the sweep takes, and what it gives.

use foldhash::HashMap;
use gpufl_store::ProcessId;

use super::exposure::Exposure;
use super::recorder::Recorder;
use crate::math::intervals::{Buckets, Span, UnionLength};
use crate::math::sketch::Sketch;
use crate::source::{Name, Origin};

/// A GPU operation, a wait or a CPU sample.
#[derive(Clone, Copy, Debug)]
pub struct Event {
    pub span: Span,
    /// When its launch began, or [`Event::UNKNOWN`].
    pub launched: i64,
    pub site: u32,
    pub tid: u32,
    /// A kernel's blocks, or zero.
    pub blocks: u32,
    pub range: Option<Name>,
}

impl Event {
    /// An `Option` would make the many events a fifth larger.
    pub const UNKNOWN: i64 = i64::MIN;
}

#[derive(Debug, Default)]
pub struct Timeline {
    pub devices: Vec<DeviceTime>,
    pub usages: Vec<ProcessUsage>,
    /// The time that each call site lost in each way.
    pub symptoms: HashMap<(Symptom, Origin), Occurrences>,
    /// More on the long gaps before each call site.
    pub long_gaps: HashMap<(Symptom, Origin), LongGaps>,
    /// Idle nanoseconds, by the range path that they are charged to.
    pub idle_by_range: HashMap<Name, u64>,
    /// The recorder of the plan, with what it has kept.
    pub recorder: Option<Recorder>,
}

/// One GPU's time. All its work counts, whether it is selected or not.
#[derive(Debug)]
pub struct DeviceTime {
    pub uuid: Name,
    pub busy: Buckets,
    pub idle: Buckets,
    /// The part of `busy` in which a process on it was not traced.
    pub blind_busy: Buckets,
    /// The traced processes' gaps in such time.
    pub blind_gaps_ns: u64,
    /// The selected operations alone.
    pub selected: UnionLength,
    pub queue_delay: Sketch,
    /// Whether weighted events or aggregates went into it.
    pub estimated: bool,
}

impl DeviceTime {
    /// For each bucket: the busy time and all the time in which every process on the GPU was traced.
    pub fn watched(&self) -> impl Iterator<Item = (u64, u64)> {
        let busy = self
            .busy
            .ns
            .iter()
            .zip(&self.blind_busy.ns)
            .map(|(all, blind)| all - blind);
        busy.zip(&self.idle.ns)
            .map(|(busy, idle)| (busy, busy + idle))
    }
}

/// The busy share of the time in which every process on a GPU was traced, if there is any.
pub fn busy_share<'a>(devices: impl IntoIterator<Item = &'a DeviceTime>) -> Option<f64> {
    let buckets = devices.into_iter().flat_map(DeviceTime::watched);
    let (busy, all) = buckets.fold((0.0, 0.0), |sum, it| {
        (sum.0 + it.0 as f64, sum.1 + it.1 as f64)
    });
    (all > 0.0).then(|| busy / all)
}

/// One process's selected work on one GPU.
#[derive(Debug)]
pub struct ProcessUsage {
    pub process: ProcessId,
    pub device: Name,
    /// From its first operation to its last.
    pub span: Span,
    /// Kernels and graphs, other than collectives.
    pub compute: UnionLength,
    pub collective: UnionLength,
    /// Both of those together.
    pub kernels: UnionLength,
    pub collectives: u64,
    pub exposure: Exposure,
    pub operations: u64,
    /// Its operations, and the gaps between them that are not long.
    pub running_ns: u64,
}

/// A way to lose time, from which findings are drawn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Symptom {
    /// A short gap before a launch that came too late.
    ShortGap,
    /// A long gap that a copy to the GPU ended.
    GapBeforeUpload,
    /// Any other long gap.
    LongGap,
    /// Gaps that queued work would have filled, had the thread not waited. It counts the waits.
    GapAfterWait,
    /// The long ones among those.
    LongGapAfterWait,
    /// The SM time that a kernel left unused while it ran alone.
    UnusedSms,
}

/// Where a call site's long gaps fell, and what its thread did in them.
#[derive(Debug, Default)]
pub struct LongGaps {
    /// How many operations its process had run at the first gap, and at the last.
    pub operations: Span,
    /// The shares of each gap that CPU samples found in each stack, added up. Every gap weighs the
    /// same, so that one long start-up does not outweigh the loop.
    pub sampled: HashMap<Origin, f64>,
    /// The time that those samples stand for.
    pub on_cpu_ns: f64,
}

/// Something that happened a number of times.
#[derive(Clone, Copy, Debug, Default)]
pub struct Occurrences {
    pub count: u64,
    pub ns: u64,
    pub longest_ns: u64,
}

impl Occurrences {
    #[inline]
    pub fn add(&mut self, ns: u64) {
        self.merge(Self {
            count: 1,
            ns,
            longest_ns: ns,
        });
    }

    /// The same without the longest, if that is the only one or over four times the others' mean.
    /// Such an outlier is usually start-up.
    pub fn without_outlier(self) -> Self {
        let (count, ns) = (self.count.saturating_sub(1), self.ns - self.longest_ns);
        match ns.checked_div(count) {
            Some(mean_ns) if self.longest_ns / 4 <= mean_ns => self,
            Some(mean_ns) => Self {
                count,
                ns,
                longest_ns: mean_ns,
            },
            None => Self::default(),
        }
    }

    #[inline]
    pub fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.ns = self.ns.saturating_add(other.ns);
        self.longest_ns = self.longest_ns.max(other.longest_ns);
    }
}
