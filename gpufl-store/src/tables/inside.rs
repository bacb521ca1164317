//! What happened inside kernels.

use crate::{Attribution, Bits, Device, Process, Stack, Timestamp};

table! {
    /// Samples of the warps that were at one instruction for one reason, in a stretch of time.
    PcSamples: pub struct PcSample<'a>, PcSampleColumns by start {
        /// When the stretch began.
        start: Timestamp,
        /// How long it lasted.
        duration_ns: u64,
        /// The demangled name of the kernel, or of a device function that was not inlined.
        kernel: &'a str,
        /// CUPTI's checksum of the cubin.
        cubin: Bits,
        /// The instruction's offset in the kernel.
        pc_offset: u32,
        /// The innermost function that was inlined there, else the kernel.
        function: &'a str,
        /// Its source file, where the cubin has a line table.
        file: Option<&'a str>,
        /// The line in it.
        line: Option<u32>,
        /// CUPTI's name of the stall reason, such as `long_scoreboard`. A warp that issued is `selected`.
        reason: &'a str,
        /// How many samples.
        samples: u64,
    }
    process: &'a Process; device: &'a Device;
}

table! {
    /// The same samples by stack. The stack goes on into the GPU, and ends in the stall reason.
    Stalls: pub struct Stall<'a>, StallColumns by start {
        /// When the stretch of samples began.
        start: Timestamp,
        /// The kernel's demangled name.
        kernel: &'a str,
        /// The stall reason.
        reason: &'a str,
        /// How many samples.
        samples: u64,
        /// `exact` if one stack launched the kernel in that time, `inferred` if several share its
        /// samples by their GPU time, else `none`.
        attribution: Attribution,
        /// The NVTX ranges that were open at the launch.
        range_path: Option<&'a str>,
    }
    process: &'a Process; stack: &'a Stack; device: &'a Device;
}

table! {
    /// What one instruction did in a stretch of time. Its kernel ran patched, and so more slowly.
    SassMetrics: pub struct SassMetric<'a>, SassMetricColumns by start {
        /// When the stretch began.
        start: Timestamp,
        /// How long it lasted.
        duration_ns: u64,
        /// The demangled name of the kernel, or of a device function that was not inlined.
        kernel: &'a str,
        /// CUPTI's checksum of the cubin.
        cubin: Bits,
        /// The instruction's offset in the kernel.
        pc_offset: u32,
        /// The innermost function that was inlined there, else the kernel.
        function: &'a str,
        /// Its source file, where the cubin has a line table.
        file: Option<&'a str>,
        /// The line in it.
        line: Option<u32>,
        /// How often a warp executed it.
        instructions: u64,
        /// How often a thread did: 32 times as often when no lane is idle.
        thread_instructions: u64,
        /// The 32-byte sectors of global memory that it asked for.
        sectors: u64,
        /// The fewest that could have held those bytes.
        ideal_sectors: u64,
    }
    process: &'a Process; device: &'a Device;
}

table! {
    /// One metric of one launch. The launch was replayed, alone on its GPU.
    Counters: pub struct Counter<'a>, CounterColumns by start {
        /// As in the launch's row of `kernels`.
        start: Timestamp,
        /// How long one replay took.
        duration_ns: Option<u64>,
        /// The kernel's demangled name.
        kernel: &'a str,
        /// NVIDIA's name of the metric, such as `dram__bytes_read.sum`.
        metric: &'a str,
        /// Its value. Null where it has none, as a hit rate with no access.
        value: Option<f64>,
        /// CUPTI's id of the launch call, as in `kernels`.
        correlation_id: u32,
        /// The NVTX ranges that were open at the launch.
        range_path: Option<&'a str>,
    }
    process: &'a Process; stack: &'a Stack; device: &'a Device;
}

table! {
    /// An engine that looks inside kernels started in a process, or could not go on.
    EngineStates: pub struct EngineState<'a>, EngineStateColumns by time {
        /// When.
        time: Timestamp,
        /// `pc_sampling`, `sass_metrics` or `counters`.
        engine: &'a str,
        /// Null if it started. Otherwise the cause and the fix.
        detail: Option<&'a str>,
    }
    process: &'a Process;
}
