//! Sums over every file: the profiles, and the details that only raw events have.

use std::iter::Sum;
use std::ops::AddAssign;

use foldhash::{HashMap, HashSet};
use gpufl_store::{
    Attribution, GRAPH_REPLAY, MEMSET, ProcessId, ProfileType, StackId, transfer_operation,
};

use crate::key::{Detail, Key, MemoryCall, Shape};
use crate::math::intervals::Span;
use crate::math::sketch::Sketch;
use crate::source::{Name, Names, Origin};

/// The weighted sums of one file's events that share a [`Key`].
#[derive(Clone, Debug, Default)]
pub struct Sums {
    pub count: f64,
    /// The part of `count` that has no valid duration.
    pub untimed: f64,
    pub ns: u64,
    /// Bytes, or an aggregate's value.
    pub amount: u64,
    /// From the first start to the last.
    pub starts: Span,
    pub end: Option<i64>,
    pub durations: Sketch,
}

/// How many events there were, and their sum.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub count: f64,
    pub value: u64,
    /// Whether any was weighted, or has an inferred stack.
    pub estimated: bool,
    /// From the first start to the last.
    pub starts: Span,
}

impl Tally {
    /// `count` gaps or other events whose start times do not matter.
    pub fn new(count: u64, value: u64, estimated: bool) -> Self {
        Self {
            count: count as f64,
            value,
            estimated,
            starts: Span::default(),
        }
    }

    /// The count, which weights can leave between whole numbers.
    pub fn events(&self) -> u64 {
        self.count.round() as u64
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.count += other.count;
        self.value = self.value.saturating_add(other.value);
        self.estimated |= other.estimated;
        self.starts = self.starts.hull(other.starts);
    }
}

impl Sum for Tally {
    fn sum<I: Iterator<Item = Self>>(tallies: I) -> Self {
        let mut sum = Self::default();
        tallies.for_each(|tally| sum += tally);
        sum
    }
}

#[derive(Clone, Debug, Default)]
pub struct KernelTotals {
    /// Only a weight makes this an estimate, since it does not depend on stacks.
    pub time: Tally,
    pub untimed: f64,
    pub durations: Sketch,
    /// By device too, since occupancy depends on it.
    pub shapes: HashMap<(Option<Name>, Shape), Tally>,
}

/// Where a copy came from, and the kinds of memory at its two ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Route {
    pub origin: Origin,
    pub source: Option<Name>,
    pub destination: Option<Name>,
}

/// The time and the bytes of some calls.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub time: Tally,
    pub bytes: u64,
}

impl AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        self.time += other.time;
        self.bytes = self.bytes.saturating_add(other.bytes);
    }
}

#[derive(Debug, Default)]
pub struct Totals {
    pub profiles: HashMap<(ProfileType, Origin), Tally>,
    pub kernels: HashMap<Name, KernelTotals>,
    pub transfers: HashMap<Route, Traffic>,
    pub allocations: HashMap<(Origin, MemoryCall), Traffic>,
    /// GPU time by range path.
    pub range_paths: HashMap<Name, Tally>,
    /// The ranges themselves, by name and domain.
    pub ranges: HashMap<(ProcessId, Name, Option<Name>), Tally>,
    pub untimed_launches: Tally,
    /// GPU time that has no stack.
    pub unattributed_ns: u64,
    /// GPU time that was weighted, or has an inferred stack.
    pub estimated_ns: u64,
    /// The intervals that were read from aggregates.
    pub aggregated: Span,
    /// From each process's first start to its last end.
    pub process_spans: HashMap<ProcessId, Span>,
}

fn is_transfer(operation: &str) -> bool {
    operation.starts_with("[copy ") || operation == transfer_operation(MEMSET)
}

impl Totals {
    pub fn add(&mut self, key: &Key, sums: &Sums, by_range: bool, names: &Names) {
        let Some(end) = sums.end else { return };
        let span = Span::new(sums.starts.start, end);
        let active = self.process_spans.entry(key.origin.process).or_default();
        *active = active.hull(span);
        let origin = Origin {
            range: key.origin.range.filter(|_| by_range),
            ..key.origin
        };
        let estimated = key.is_estimated();
        let tally = |value| Tally {
            count: sums.count,
            value,
            estimated,
            starts: sums.starts,
        };
        let (time, launches) = (tally(sums.ns), tally(sums.count.round() as u64));
        let traffic = Traffic {
            time,
            bytes: sums.amount,
        };
        let operation = || {
            origin
                .operation
                .map(|name| names.text(name))
                .unwrap_or_default()
        };
        let route = |source, destination| Route {
            origin,
            source,
            destination,
        };

        match key.detail {
            Detail::Kernel(shape) => {
                self.add_gpu_time(key, origin, time);
                self.charge(ProfileType::Launches, origin, launches);
                self.add_kernel(key, time, sums, shape);
            }
            Detail::GraphReplay => {
                self.add_gpu_time(key, origin, time);
                self.charge(ProfileType::Launches, origin, launches);
            }
            Detail::Transfer {
                source,
                destination,
            } => {
                self.add_gpu_time(key, origin, time);
                *self
                    .transfers
                    .entry(route(source, destination))
                    .or_default() += traffic;
                if *operation() != transfer_operation(MEMSET) {
                    self.charge(ProfileType::TransferBytes, origin, tally(sums.amount));
                }
            }
            Detail::UntimedLaunch => {
                self.charge(ProfileType::Launches, origin, launches);
                self.untimed_launches += launches;
            }
            Detail::Wait => self.charge(ProfileType::SyncWait, origin, time),
            Detail::CpuSample => self.charge(ProfileType::CpuTime, origin, time),
            Detail::Stall => self.charge(ProfileType::Stalls, origin, launches),
            Detail::Allocation(call) => {
                *self.allocations.entry((origin, call)).or_default() += traffic;
                if !call.freed {
                    self.charge(ProfileType::AllocBytes, origin, tally(sums.amount));
                }
            }
            Detail::Range {
                name: Some(name),
                domain,
            } => {
                *self
                    .ranges
                    .entry((origin.process, name, domain))
                    .or_default() += time;
            }
            Detail::Aggregate(Some(ProfileType::GpuTime)) => {
                let time = tally(sums.amount);
                self.aggregated = self.aggregated.hull(span);
                self.add_gpu_time(key, origin, time);
                if is_transfer(&operation()) {
                    *self.transfers.entry(route(None, None)).or_default() +=
                        Traffic { time, bytes: 0 };
                } else if *operation() != *GRAPH_REPLAY {
                    self.add_kernel(key, time, sums, None);
                }
            }
            Detail::Aggregate(Some(profile_type)) => {
                self.aggregated = self.aggregated.hull(span);
                self.charge(profile_type, origin, tally(sums.amount));
                let bytes = |time| Traffic {
                    time,
                    bytes: sums.amount,
                };
                match profile_type {
                    ProfileType::TransferBytes => {
                        *self.transfers.entry(route(None, None)).or_default() +=
                            bytes(Tally::default());
                    }
                    ProfileType::AllocBytes => {
                        let call = MemoryCall {
                            memory: None,
                            freed: false,
                            size_known: true,
                        };
                        *self.allocations.entry((origin, call)).or_default() += bytes(tally(0));
                    }
                    _ => {}
                }
            }
            Detail::Range { name: None, .. } | Detail::Aggregate(None) => {}
        }
    }

    pub fn charge(&mut self, profile_type: ProfileType, origin: Origin, tally: Tally) {
        *self.profiles.entry((profile_type, origin)).or_default() += tally;
    }

    fn add_gpu_time(&mut self, key: &Key, origin: Origin, time: Tally) {
        self.charge(ProfileType::GpuTime, origin, time);
        if let Some(path) = key.origin.range {
            *self.range_paths.entry(path).or_default() += time;
        }
        if key.attribution == Attribution::None {
            self.unattributed_ns = self.unattributed_ns.saturating_add(time.value);
        }
        if time.estimated {
            self.estimated_ns = self.estimated_ns.saturating_add(time.value);
        }
    }

    fn add_kernel(&mut self, key: &Key, time: Tally, sums: &Sums, shape: Option<Shape>) {
        let Some(name) = key.origin.operation else {
            return;
        };
        let time = Tally {
            estimated: key.weighted,
            ..time
        };
        let kernel = self.kernels.entry(name).or_default();
        kernel.time += time;
        kernel.untimed += sums.untimed;
        kernel.durations.merge(&sums.durations);
        if let Some(shape) = shape {
            *kernel.shapes.entry((key.origin.device, shape)).or_default() += time;
        }
    }

    /// The entries of one profile.
    pub fn profile(&self, wanted: ProfileType) -> impl Iterator<Item = (&Origin, Tally)> + Clone {
        let entries = self
            .profiles
            .iter()
            .filter(move |((kind, _), _)| *kind == wanted);
        entries.map(|((_, origin), tally)| (origin, *tally))
    }

    /// The sum of one profile.
    pub fn sum(&self, wanted: ProfileType) -> Tally {
        self.profile(wanted).map(|(_, tally)| tally).sum()
    }

    /// The stacks that these totals refer to.
    pub fn stack_ids(&self) -> HashSet<StackId> {
        let origins = self.profiles.keys().map(|(_, origin)| origin);
        let origins = origins.chain(self.allocations.keys().map(|(origin, ..)| origin));
        origins.filter_map(|origin| origin.stack).collect()
    }

    /// Waits and allocations have no kernel or GPU to filter by, so they follow their process.
    pub fn keep_processes_with_gpu_work(&mut self) {
        let launched = self
            .profile(ProfileType::Launches)
            .chain(self.profile(ProfileType::GpuTime));
        let kept: HashSet<_> = launched.map(|(origin, _)| origin.process).collect();
        self.profiles
            .retain(|(_, origin), _| kept.contains(&origin.process));
        self.allocations
            .retain(|(origin, ..), _| kept.contains(&origin.process));
        self.ranges
            .retain(|(process, ..), _| kept.contains(process));
    }
}
