//! The shim's control block: settings from the agent, and the shim's status.
//!
//! The block is the whole of the shim's [`SECTION`]. An agent reads and writes it in a live process
//! through `/proc/PID/mem`, and a thread of the shim polls it. `gpufl record` writes its settings
//! into its private copy of the file, so they hold from the first instruction.

/// The name of the ELF section that holds the [`Control`] block.
pub const SECTION: &str = ".gpufl.control";
/// The value of [`Control::magic`].
pub const MAGIC: [u8; 6] = *b"gpufl\0";
/// The budget of an agent or a shim that was given none: 1%. See [`Requests::budget_ppm`].
pub const DEFAULT_BUDGET_PPM: u64 = 10_000;

/// The bits of [`Settings::flags`].
pub mod flags {
    /// Do not report allocations and frees.
    pub const NO_ALLOCATIONS: u32 = 1 << 0;
    /// Thin nothing, whatever budget an agent sets.
    pub const EXACT: u32 = 1 << 8;
}

record! {
    /// What to trace. Zeroes are the defaults.
    pub struct Settings: 3040 {
        /// Bits of [`flags`].
        pub flags: u32,
        /// Zero.
        pub reserved: [u32; 15],
        /// Record only while an NVTX range is open, on any thread, that is called this: `name` in
        /// any domain, or `name@domain`.
        pub capture_range: [u8; 256],
        /// The [`crate::channel::Address`] of a recorder that has no eBPF, or nothing.
        pub channel: [u8; 128],
        /// What to see inside kernels.
        pub engine: crate::engine::EngineSettings,
    }
}

record! {
    /// What agents ask of a running shim.
    pub struct Requests: 48 {
        /// Asks for a flush when it differs from [`Status::flushed`].
        pub flush: u64,
        /// CUPTI is left to other tools until this time, by the process's `CLOCK_REALTIME`. It
        /// overrides every agent.
        pub paused_until_ns: u64,
        /// How much tracing may add to the job's run time, in millionths. Zero stands for
        /// [`DEFAULT_BUDGET_PPM`], and a million or more sets no limit.
        pub budget_ppm: u64,
        /// The budget does not apply until this time, by the process's `CLOCK_REALTIME`.
        pub exact_until_ns: u64,
        /// A new value makes the shim forget the stacks that it was [taught](crate::recognition).
        pub stack_epoch: u64,
        /// A new value says that another agent has begun to follow the process.
        pub newcomer: u64,
    }
}

wire_enum! {
    /// Whether the shim traces its process, or why not.
    pub enum Tracing: u32 {
        /// The library is loaded, but CUDA has not called it.
        NotStarted = 0, "not_started";
        /// No agent listens.
        Idle = 1, "idle";
        /// It traces.
        Traced = 2, "traced";
        /// It traces, but no capture range is open.
        OutsideCapture = 3, "outside_capture_range";
        /// It found no CUPTI that works.
        NoCupti = 4, "no_cupti";
        /// Another tool holds CUPTI.
        Conflict = 5, "conflict";
        /// A CUPTI call failed.
        Failed = 6, "failed";
        /// It was asked to leave CUPTI to other tools.
        Paused = 7, "paused";
        /// The process's environment opts it out.
        OptedOut = 8, "opted_out";
        /// The process is exiting, and everything has been flushed.
        Exited = 9, "exited";
    }
}

record! {
    /// What the shim says about itself.
    pub struct Status: 1056 {
        /// A [`Tracing`].
        pub tracing: u32,
        /// CUPTI's API version, or zero.
        pub cupti_version: u32,
        /// The last [`Requests::flush`] that was carried out.
        pub flushed: u64,
        /// The address of its [`crate::recognition::Inbox`], once CUDA has started.
        pub inbox: u64,
        /// Whether it traces only in windows.
        pub is_sampled: u64,
        /// For people: the CUPTI library and its version, and after a failure the cause and the fix.
        pub detail: [u8; 1024],
    }
}

record! {
    /// The control block.
    pub struct Control: 4152 {
        /// [`MAGIC`].
        pub magic: [u8; 6],
        /// [`crate::VERSION`].
        pub version: u16,
        /// Written by agents.
        pub settings: Settings,
        /// Written by agents.
        pub requests: Requests,
        /// Written by the shim.
        pub status: Status,
    }
}
