//! The sums that outlive raw events, and what says how far to trust them.

use crate::{Device, Process, ProcessId, ProfileType, Stack, StackId, Timestamp};

table! {
    /// A part of one profile's total, for one interval. Several rows may share every key, so always
    /// sum.
    Aggregates: pub(crate) struct AggregateRow<'a>, AggregateColumns {
        /// The start of the interval in which the events began, or that they stand for.
        start: Timestamp,
        /// The interval's length.
        duration_ns: u64,
        /// The profile type, such as `gpu-time`.
        profile_type: ProfileType,
        /// The kernel's name, `[copy DIRECTION]`, `[memset]` or `[graph replay]`.
        operation: Option<&'a str>,
        /// The NVTX ranges that were open.
        range_path: Option<&'a str>,
        /// How many events, weighted.
        count: u64,
        /// Their weighted sum, in the profile type's unit.
        value: u64,
        /// In `gpu-time`, time that another operation of the process on that GPU counts too. The sum of `value` less the sum of this is its busy time.
        overlap_ns: Option<u64>,
        /// Whether the events were weighted, or their stack was inferred.
        estimated: bool,
        /// The function of the stack's source line, as a report picks it. Only the agent stores this and the next two.
        source_function: Option<&'a str>,
        /// Its file.
        source_file: Option<&'a str>,
        /// Its line.
        source_line: Option<u32>,
        /// The process, in `processes`.
        process_id: ProcessId,
        /// Its pid.
        pid: u32,
        /// The CPU stack, in `stacks`.
        stack_id: StackId,
        /// The GPU, in `devices`.
        device_uuid: Option<&'a str>,
    }
}

table! {
    /// A sum of other tables' rows within five minutes, for `gpufl fleet`. Files may overlap, and the newest rows are in none.
    Rollups: pub struct Rollup<'a>, RollupColumns {
        /// When the first of those rows began.
        start: Timestamp,
        /// The time from then to the end of the last.
        duration_ns: u64,
        /// What is summed: a profile type, the `overlap` in GPU time, `traced`, `sampled`, `window` or `untraced` time, `lost` GPU work, the readings that `listed` the process, or the most `strangers` on the GPU.
        measure: &'a str,
        /// The sum.
        value: u64,
        /// As in `aggregates`.
        estimated: bool,
        /// As in `aggregates`.
        source_function: Option<&'a str>,
        /// As in `aggregates`.
        source_file: Option<&'a str>,
        /// As in `aggregates`.
        source_line: Option<u32>,
        /// The process, in `processes`.
        process_id: Option<ProcessId>,
        /// One of the line's stacks, in `stacks`. Where the line is null, the only one.
        stack_id: Option<StackId>,
        /// The GPU, in `devices`.
        device_uuid: Option<&'a str>,
    }
}

/// A part of a profile that the writer cannot derive from rows, for [`crate::Writer::aggregate`].
#[derive(Clone, Copy, Debug)]
pub struct Contribution<'a> {
    /// When it happened.
    pub time: Timestamp,
    /// [`ProfileType::GpuIdle`] or [`ProfileType::Stalls`].
    pub profile_type: ProfileType,
    /// The GPU operation.
    pub operation: Option<&'a str>,
    /// The NVTX ranges that were open.
    pub range_path: Option<&'a str>,
    /// How many events.
    pub count: u64,
    /// Their sum, in the profile type's unit.
    pub value: u64,
    /// Whether that is an estimate.
    pub estimated: bool,
    /// The process.
    pub process: &'a Process,
    /// The CPU stack.
    pub stack: &'a Stack,
    /// The GPU.
    pub device: Option<&'a Device>,
}

table! {
    /// A stretch of time in which a process was in one state. A long one takes several rows.
    Coverage: pub struct Coverage<'a>, CoverageColumns by start {
        /// When it began.
        start: Timestamp,
        /// How long it lasted.
        duration_ns: u64,
        /// `traced`, or another of the states that the troubleshooting page lists.
        state: &'a str,
        /// For people: the CUPTI library, or the cause and the fix.
        detail: Option<&'a str>,
    }
    process: &'a Process;
}

table! {
    /// A part of the time that a window's events stand for. A window has several, and one that lasts no time
    /// announces it.
    Extrapolations: pub struct Extrapolation<'a>, ExtrapolationColumns by start {
        /// When that time began. It lies within one interval of `aggregates`.
        start: Timestamp,
        /// How long it lasted.
        duration_ns: u64,
        /// When the window began. Its events are those with a weight above 1 that were launched in it.
        window_start: Timestamp,
        /// How long the window lasted.
        window_duration_ns: u64,
        /// What to multiply their weights by, for an estimate of that time.
        factor: f64,
        /// Whether the process then ended, or was no longer traced in windows.
        is_last: bool,
    }
    process: &'a Process;
}

table! {
    /// Events that were lost.
    Losses: pub struct Loss<'a>, LossColumns by time {
        /// When they were counted.
        time: Timestamp,
        /// Why, such as `cupti_dropped`.
        reason: &'a str,
        /// How many, since the last such row.
        count: u64,
        /// What was lost, where the reason does not say.
        detail: Option<&'a str>,
    }
    process: Option<&'a Process>;
}
