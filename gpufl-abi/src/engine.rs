//! The engines that look inside kernels: their settings, and their records in a batch.

use crate::batch::{Body, Tag};

wire_enum! {
    /// An engine. They need the same hardware, so a process runs one at most.
    pub enum Engine: u32 {
        /// Samples of where warps are, and why they wait.
        PcSampling = 1, "pc_sampling";
        /// Exact counts from patched instructions.
        SassMetrics = 2, "sass_metrics";
        /// Hardware counters, from replaying a kernel.
        Counters = 3, "counters";
    }
}

/// The metric that times a replayed kernel, whose own record has no times.
pub const DURATION_METRIC: &str = "gpu__time_duration.sum";

record! {
    /// Which engine to run, and how. Zeroes mean none.
    pub struct EngineSettings: 2592 {
        /// An [`Engine`].
        pub engine: u32,
        /// How many launches of a kernel in one NVTX range to take counters of, or zero for all.
        pub counter_launches: u32,
        /// How long to sample at a time.
        pub window_ms: u32,
        /// From the start of one window to the next, or zero to sample without a break.
        pub period_ms: u32,
        /// When the engine stops, by the process's `CLOCK_REALTIME`, or zero for never. An agent
        /// keeps moving it on, so that the engine does not outlive it.
        pub expires_ns: u64,
        /// When it starts, by the same clock.
        pub starts_ns: u64,
        /// A regular expression for demangled kernel names. Empty matches all.
        pub kernel: [u8; 512],
        /// The counters' metrics, with commas between them.
        pub metrics: [u8; 2048],
    }
}

record! {
    /// An engine started on a GPU, or could not. Its text is then the cause and the fix.
    pub struct EngineState: 8 {
        /// An [`Engine`].
        pub engine: u32,
        /// Whether it runs.
        pub is_on: u32,
    }
}

record! {
    /// Its text is a piece of one of a cubin's sections. The pieces come in order, before the first
    /// [`Instruction`] of that cubin. They are the one thing that batches do not repeat.
    pub struct CubinPart: 24 {
        /// CUPTI's checksum of the cubin.
        pub cubin: u64,
        /// A [`crate::cubin::Section`].
        pub section: u32,
        /// How many bytes came before this piece, in all sections.
        pub offset: u32,
        /// How many there are in all.
        pub total: u32,
        /// Zero.
        pub reserved: u32,
    }
}

record! {
    /// An instruction, and the time in which it was observed.
    pub struct Instruction: 40 {
        /// When that time began.
        pub start_ns: u64,
        /// When it ended.
        pub end_ns: u64,
        /// CUPTI's checksum of its cubin.
        pub cubin: u64,
        /// Its offset in its function.
        pub offset: u32,
        /// The index of its function's mangled name.
        pub function: u32,
        /// A [`crate::batch::Device::id`].
        pub device: u32,
        /// Zero.
        pub reserved: u32,
    }
}

record! {
    /// Samples of warps that were at one instruction for one reason.
    pub struct PcSample: 48 {
        /// Where and when.
        pub instruction: Instruction,
        /// The index of the reason's name.
        pub reason: u32,
        /// How many.
        pub count: u32,
    }
}

record! {
    /// What one instruction did.
    pub struct SassCounts: 72 {
        /// Where and when.
        pub instruction: Instruction,
        /// How often a warp executed it.
        pub executed: u64,
        /// The same for threads.
        pub thread_executed: u64,
        /// The sectors of global memory that it asked for.
        pub sectors: u64,
        /// The fewest that could have held those bytes.
        pub ideal_sectors: u64,
    }
}

record! {
    /// One metric of one launch. It is sent before the launch's call.
    pub struct Counter: 16 {
        /// The bits of an `f64`.
        pub value: u64,
        /// The [`crate::call::Call::correlation`] of the launch.
        pub correlation: u32,
        /// The index of the metric's name.
        pub metric: u32,
    }
}

bodies!(EngineState, CubinPart, PcSample, SassCounts, Counter);
