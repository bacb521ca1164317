//! What the shim says about the GPU's work, NVTX and itself, a batch at a time.
//!
//! A batch is a [`Header`], then records. Each record is a [`Prefix`], a fixed part, and for some
//! tags a text, padded to eight bytes. A batch stands alone: it holds a [`Name`] and a [`Device`]
//! before the first record that refers to each. So an agent that comes late or loses a batch has
//! nothing to catch up on.

use crate::call::Call;

/// The most bytes in a batch.
pub const MAX_BATCH: usize = 64 * 1024 - 64;
/// The most bytes in a record's text. A longer one is cut.
pub const MAX_TEXT: usize = 16 * 1024;

record! {
    /// The start of a batch. Its two clocks are read together, and relate the records' times to the
    /// kernel's.
    pub struct Header: 24 {
        /// [`crate::VERSION`].
        pub version: u16,
        /// Zero.
        pub reserved: u16,
        /// How many events are lost if this batch is: its records, less names, devices and states,
        /// with each [`Dropped`] at its count.
        pub events: u32,
        /// Now, by the clock that every time in this batch is in.
        pub clock_ns: u64,
        /// Now, by `CLOCK_MONOTONIC`.
        pub monotonic_ns: u64,
    }
}

record! {
    /// The start of a record. A reader skips a tag that it does not know.
    pub struct Prefix: 8 {
        /// A [`Tag`].
        pub tag: u16,
        /// The length of the fixed part, a multiple of eight. A later shim may send a longer one.
        pub fixed_len: u16,
        /// The length of the text, without padding.
        pub text_len: u32,
    }
}

wire_enum! {
    /// The type of a record.
    pub enum Tag: u16 {
        /// [`Name`].
        Name = 1, "name";
        /// [`Device`].
        Device = 2, "device";
        /// [`Kernel`].
        Kernel = 3, "kernel";
        /// [`Transfer`].
        Transfer = 4, "transfer";
        /// [`Range`].
        Range = 5, "range";
        /// [`ResourceName`].
        ResourceName = 6, "resource_name";
        /// [`Dropped`].
        Dropped = 7, "dropped";
        /// [`State`].
        State = 8, "state";
        /// [`crate::engine::EngineState`].
        EngineState = 16, "engine_state";
        /// [`crate::engine::CubinPart`].
        CubinPart = 17, "cubin_part";
        /// [`crate::engine::PcSample`].
        PcSample = 18, "pc_sample";
        /// [`crate::engine::SassCounts`].
        SassCounts = 19, "sass_counts";
        /// [`crate::engine::Counter`].
        Counter = 20, "counter";
        /// [`KnownCall`].
        KnownCall = 9, "known_call";
        /// [`Window`].
        Window = 10, "window";
        /// [`crate::nccl::Collective`].
        Collective = 24, "collective";
        /// [`crate::nccl::Communicator`].
        Communicator = 25, "communicator";
        /// [`crate::nccl::SnapshotPart`].
        SnapshotPart = 26, "snapshot_part";
        /// [`crate::nccl::Snapshot`].
        Snapshot = 27, "snapshot";
    }
}

record! {
    /// Gives its text an index, for the rest of the batch. Indices count up from 1, and 0 means no
    /// name.
    pub struct Name: 8 {
        /// The index.
        pub index: u32,
        /// Zero.
        pub reserved: u32,
    }
}

record! {
    /// Says which GPU an id stands for, for the rest of the batch. Its text is the model. A limit
    /// that the driver did not give is zero.
    pub struct Device: 72 {
        /// The id that records use, which means nothing outside the process.
        pub id: u32,
        /// The compute capability's major version.
        pub compute_major: u16,
        /// The compute capability's minor version.
        pub compute_minor: u16,
        /// The UUID.
        pub uuid: [u8; 16],
        /// The size of its memory.
        pub memory_bytes: u64,
        /// Streaming multiprocessors (SMs).
        pub sm_count: u32,
        /// Threads in a warp.
        pub warp_size: u32,
        /// The most resident threads on an SM.
        pub max_threads_per_sm: u32,
        /// The most resident blocks on an SM.
        pub max_blocks_per_sm: u32,
        /// 32-bit registers on an SM.
        pub registers_per_sm: u32,
        /// Bytes of shared memory on an SM.
        pub shared_bytes_per_sm: u32,
        /// Bytes of shared memory that the driver adds to each block.
        pub reserved_shared_bytes_per_block: u32,
        /// The newest CUDA version that the driver supports, such as 13000.
        pub driver_version: u32,
        /// Zero.
        pub reserved: u64,
    }
}

record! {
    /// When and where the GPU ran something, as CUPTI gave it: the times may be zero or reversed.
    pub struct Execution: 40 {
        /// When it began.
        pub start_ns: u64,
        /// When it ended.
        pub end_ns: u64,
        /// The graph node that it ran as, or zero.
        pub graph_node: u64,
        /// The [`crate::call::Call::correlation`] of the call that started it.
        pub correlation: u32,
        /// A [`Device::id`].
        pub device: u32,
        /// CUPTI's id of the stream.
        pub stream: u32,
        /// CUPTI's id of the graph, or zero.
        pub graph: u32,
    }
}

record! {
    /// One execution of a kernel.
    pub struct Kernel: 88 {
        /// When and where.
        pub execution: Execution,
        /// The index of its mangled name.
        pub name: u32,
        /// Blocks in the grid.
        pub grid: [u32; 3],
        /// Threads in a block.
        pub block: [u32; 3],
        /// Registers per thread.
        pub registers: u32,
        /// Static shared memory per block.
        pub static_shared_bytes: u32,
        /// Dynamic shared memory per block.
        pub dynamic_shared_bytes: u32,
        /// Local memory per thread.
        pub local_bytes: u32,
        /// The SM's shared memory, as the driver configured it for this execution.
        pub shared_config_bytes: u32,
    }
}

wire_enum! {
    /// What a transfer did.
    pub enum Direction: u8 {
        /// A copy whose direction CUPTI did not give.
        Unknown = 0, "unknown";
        /// A copy to a GPU.
        HostToDevice = 1, "host_to_device";
        /// A copy from a GPU.
        DeviceToHost = 2, "device_to_host";
        /// A copy within a GPU.
        DeviceToDevice = 3, "device_to_device";
        /// A copy within the host.
        HostToHost = 4, "host_to_host";
        /// A copy between two GPUs.
        Peer = 5, "peer";
        /// A memset.
        Memset = 6, "memset";
    }
}

wire_enum! {
    /// A kind of memory.
    pub enum Memory: u8 {
        /// Not known, or not applicable.
        Unknown = 0, "unknown";
        /// Ordinary host memory.
        Pageable = 1, "pageable";
        /// Page-locked host memory.
        Pinned = 2, "pinned";
        /// A GPU's memory.
        Device = 3, "device";
        /// A CUDA array.
        Array = 4, "array";
        /// Unified memory.
        Managed = 5, "managed";
    }
}

record! {
    /// One copy or memset.
    pub struct Transfer: 56 {
        /// When and where.
        pub execution: Execution,
        /// Its size.
        pub bytes: u64,
        /// The [`Device::id`] of the other GPU, in a [`Direction::Peer`] copy.
        pub peer_device: u32,
        /// A [`Direction`].
        pub direction: u8,
        /// The [`Memory`] read.
        pub source: u8,
        /// The [`Memory`] written.
        pub destination: u8,
        /// Zero.
        pub reserved: u8,
    }
}

wire_enum! {
    /// How an NVTX annotation was made.
    pub enum RangeKind: u8 {
        /// Pushed and popped on one thread.
        PushPop = 1, "push_pop";
        /// Started and ended, on any threads.
        StartEnd = 2, "start_end";
        /// An instant.
        Mark = 3, "mark";
    }
}

wire_enum! {
    /// How to read [`Range::payload`].
    pub enum Payload: u8 {
        /// There is none.
        None = 0, "none";
        /// As a `u64`.
        Unsigned = 1, "unsigned";
        /// As an `i64`.
        Signed = 2, "signed";
        /// As the bits of an `f64`.
        Float = 3, "float";
    }
}

record! {
    /// An NVTX range that has closed, or a mark. Threads are numbered as the process sees them.
    pub struct Range: 64 {
        /// When it opened.
        pub start_ns: u64,
        /// When it closed.
        pub end_ns: u64,
        /// Its payload.
        pub payload: u64,
        /// The index of its message.
        pub name: u32,
        /// The index of its domain's name, or zero for the default domain.
        pub domain: u32,
        /// Its category, or zero.
        pub category: u32,
        /// The index of its category's name, or zero.
        pub category_name: u32,
        /// Its colour as ARGB, if `has_color`.
        pub color: u32,
        /// The thread that opened it.
        pub start_thread: u32,
        /// The thread that closed it.
        pub end_thread: u32,
        /// How many ranges of its domain were pushed on the thread before it.
        pub depth: u32,
        /// A [`RangeKind`].
        pub kind: u8,
        /// A [`Payload`].
        pub payload_type: u8,
        /// Whether it has a colour.
        pub has_color: u8,
        /// Zero.
        pub reserved: [u8; 5],
    }
}

wire_enum! {
    /// What a [`ResourceName`] names.
    pub enum Resource: u32 {
        /// Anything else, by its handle or address.
        Other = 0, "other";
        /// A thread, by its id as the process sees it.
        Thread = 1, "thread";
        /// A GPU, by its ordinal in the process.
        Device = 2, "device";
        /// A context, by its handle.
        Context = 3, "context";
        /// A stream, by CUPTI's id.
        Stream = 4, "stream";
        /// An event, by its handle.
        Event = 5, "event";
    }
}

record! {
    /// Its text is the name that the program gave to something through NVTX.
    pub struct ResourceName: 16 {
        /// Which one.
        pub id: u64,
        /// A [`Resource`].
        pub resource: u32,
        /// The index of the domain's name, or zero.
        pub domain: u32,
    }
}

wire_enum! {
    /// Why events were lost inside the process.
    pub enum DropReason: u32 {
        /// CUPTI had no room for its records.
        Cupti = 1, "cupti_dropped";
        /// The shim had no room for NVTX events.
        NvtxFull = 2, "nvtx_buffer_full";
        /// The shim caught a panic of its own.
        ShimFault = 3, "shim_fault";
        /// CUPTI could not walk one of its buffers to the end.
        BufferUnreadable = 4, "cupti_buffer_unreadable";
        /// The GPU had no room for its PC samples.
        PcSamples = 16, "pc_samples_dropped";
        /// A launch that was to be replayed gave no counters.
        Counters = 17, "counters_missed";
    }
}

record! {
    /// Events lost since the last such record.
    pub struct Dropped: 16 {
        /// How many.
        pub count: u64,
        /// A [`DropReason`].
        pub reason: u32,
        /// Zero.
        pub reserved: u32,
    }
}

record! {
    /// The shim's state, sent when it changes and with every periodic flush. Its text is the same
    /// as [`crate::control::Status::detail`].
    pub struct State: 24 {
        /// When the shim entered this state.
        pub since_ns: u64,
        /// A [`crate::control::Tracing`].
        pub tracing: u32,
        /// CUPTI's API version, or zero.
        pub cupti_version: u32,
        /// What it leaves out to hold a budget.
        pub governed: Governed,
    }
}

wire_enum! {
    /// How the shim holds its budget.
    pub enum TracingMode: u8 {
        /// It reports everything, in one long session of CUPTI.
        Exact = 0, "exact";
        /// It traces only in windows, each a session of its own. Every call in them has a weight.
        Windows = 3, "windows";
    }
}

record! {
    /// What the shim's governor does.
    pub struct Governed: 8 {
        /// A [`TracingMode`].
        pub mode: u8,
        /// Whether the budget is exceeded even so.
        pub over_budget: u8,
        /// Zero.
        pub reserved: u16,
        /// What it reckons that tracing adds to the job's run time, in millionths.
        pub overhead_ppm: u32,
    }
}

record! {
    /// A window that is about to be traced.
    pub struct Window: 32 {
        /// When the calls begin that carry its weight, after those of any trial.
        pub start_ns: u64,
        /// When they end.
        pub end_ns: u64,
        /// The start of the time that they stand for.
        pub stands_from_ns: u64,
        /// Its end.
        pub stands_until_ns: u64,
    }
}

record! {
    /// A call whose stack key an agent has confirmed, in place of its `call` probe.
    pub struct KnownCall: 64 {
        /// The call. Its `ranges` is the index of the name that holds its range path's text.
        pub call: Call,
        /// When it returned, by `CLOCK_MONOTONIC`.
        pub ended_ns: u64,
    }
}

/// The fixed part of a record.
pub trait Body: bytemuck::Pod {
    /// The tag that announces it.
    const TAG: Tag;
}

bodies!(
    Name,
    Device,
    Kernel,
    KnownCall,
    Transfer,
    Range,
    ResourceName,
    Dropped,
    State,
    Window
);

mod codec;
pub use codec::{Malformed, Reader, Record, encode, encoded_len};
