//! What the shim says about one driver call, on the thread that made it.
//!
//! The probe fires as the call returns, and only if it succeeded. By then the GPU already has the
//! work, so the probe's cost does not delay it, and the call's duration and results are known.

wire_enum! {
    /// What a call did, which decides the meaning of [`Call::args`].
    pub enum Kind: u8 {
        /// Launched one kernel. One [`crate::batch::Kernel`] follows.
        Launch = 1, "launch";
        /// Launched a graph. Any number of records follow.
        GraphLaunch = 2, "graph_launch";
        /// Started copies.
        Copy = 3, "copy";
        /// Started a memset.
        Memset = 4, "memset";
        /// Waited for the GPU, and did nothing else.
        Wait = 5, "wait";
        /// Allocated memory. The arguments are address, bytes and a [`crate::batch::Memory`].
        Alloc = 6, "alloc";
        /// Freed memory. The arguments are address, zero and a [`crate::batch::Memory`].
        Free = 7, "free";
        /// Made the graph node `args[0]`, by capture or explicitly. Nothing ran.
        NodeCreated = 8, "node_created";
        /// The node `args[0]` now stands for the node `args[1]`: it was cloned, instantiated or
        /// updated from it. If it belongs to an executable graph, `args[2]` is that graph's handle. See [`IN_CHILD`].
        NodeCloned = 9, "node_cloned";
        /// The node `args[0]` is gone. Records of its last runs may still follow. A node that
        /// goes between two sessions of CUPTI is never reported.
        NodeDestroyed = 10, "node_destroyed";
        /// Entered PyTorch's autograd engine. It comes from a function's entry, not from the shim.
        Backward = 11, "backward";
        /// PyTorch's allocator gave out a block or took one back. This and the next also come from a
        /// function's entry, and the call is a [`crate::torch::AllocatorCall`].
        Block = 12, "block";
        /// PyTorch's allocator found no memory.
        OutOfMemory = 13, "out_of_memory";
        /// Gave the executable graph `args[0]` the work of another graph. It comes from the function's
        /// entry, which is probed also between sessions. In a session the shim then repeats it, and
        /// `args[1]` is 1 if every node that has changed follows as [`Kind::NodeCloned`]. See [`IN_CHILD`].
        GraphUpdate = 14, "graph_update";
        /// The launch that a probe on libcuda saw begin at the time `args[0]` has returned an error.
        LaunchFailed = 15, "launch_failed";
    }
}

impl Kind {
    /// Whether such a call comes often enough to have a [stack key](crate::recognition).
    pub const fn has_stack_key(self) -> bool {
        matches!(
            self,
            Self::Launch | Self::GraphLaunch | Self::Copy | Self::Memset | Self::Wait
        )
    }
}

/// A bit in an executable graph's handle, which is aligned. It marks a node that came from a child graph,
/// and an update that can change only such nodes.
pub const IN_CHILD: u64 = 1;

/// The element of [`Call::args`] that holds the [`Autograd`] of a launch, a copy or a new graph node.
pub const AUTOGRAD_ARGUMENT: usize = 2;

record! {
    /// Where a call stands in PyTorch's autograd graph. PyTorch numbers its threads, and each
    /// thread's nodes in order. An id has 8 bits for the first number, then 24 for the second.
    pub struct Autograd: 8 {
        /// The id of the thread's newest node, if that was made since its last call. Otherwise zero.
        /// An operator makes its node before it launches.
        pub created: u32,
        /// The id of the node that the thread is evaluating in a backward pass, or zero.
        pub evaluating: u32,
    }
}

impl Autograd {
    /// The id of a node. It is never zero.
    pub const fn id(thread: u64, sequence: u64) -> u32 {
        ((thread % 255 + 1) << 24 | sequence & 0xff_ffff) as u32
    }
}

/// The least time from the start of a window's last call to that of the next window's first.
pub const MIN_WINDOW_GAP_NS: u64 = 100_000_000;

/// The bits of [`Call::flags`].
pub mod flags {
    /// The thread was blocked on the GPU for the call's duration.
    pub const BLOCKING: u8 = 1 << 0;
    /// The call needs no stack.
    pub const NO_STACK: u8 = 1 << 1;
    /// The call was made outside the capture range, so its GPU work is to be left out.
    pub const OUTSIDE_CAPTURE: u8 = 1 << 2;
}

record! {
    /// One driver call.
    pub struct Call: 56 {
        /// [`crate::VERSION`].
        pub version: u16,
        /// A [`Kind`].
        pub kind: u8,
        /// Bits of [`flags`].
        pub flags: u8,
        /// An index into [`crate::api::APIS`].
        pub api: u16,
        /// How many calls it stands for. Zero means one. The shim gives each call in a window two or
        /// more, and `args[0]` of a launch, copy, memset or wait is then the number of that window.
        /// What happens to graph nodes has no weight.
        pub weight: u16,
        /// The id of the call, which the GPU's records repeat. It rises from session to session, and wraps.
        pub correlation: u32,
        /// The low bits of `CLOCK_MONOTONIC` when the call ended, or zero. The probe's own time is
        /// later, by much if the thread is preempted in between.
        pub ended_ns: u32,
        /// How long the call took.
        pub duration_ns: u64,
        /// The address of the thread's [`RangePath`]. It is valid until the thread ends.
        pub ranges: u64,
        /// See [`Kind`].
        pub args: [u64; 3],
    }
}

record! {
    /// Where unwinding starts.
    pub struct Registers: 24 {
        /// The instruction pointer.
        pub ip: u64,
        /// The stack pointer.
        pub sp: u64,
        /// The frame pointer register.
        pub fp: u64,
    }
}

record! {
    /// What the `call` probe points to.
    pub struct CallProbe: 88 {
        /// The call.
        pub call: Call,
        /// Those of a frame of the shim's that is still on the stack. The shim checks a
        /// [`crate::recognition::Pattern`] from the same frame.
        pub registers: Registers,
        /// The address of the [`crate::python::Layout`] that the shim has found, or zero. It serves until
        /// the agent has found the interpreter too.
        pub layout: u64,
    }
}

/// The most bytes of text in a [`RangePath`].
pub const MAX_RANGE_PATH: usize = 2048;
/// In a [`RangePath`], a name in this domain is no range, but the model's frames that XLA gave for the
/// range before it.
pub const FRAMES_DOMAIN: &str = "[frames]";

record! {
    /// The NVTX ranges that are open on a thread. The shim keeps it current as ranges open and
    /// close, and eBPF copies the text the first time that it sees each hash.
    pub struct RangePath: 24 {
        /// A hash of the text, or zero when no range is open.
        pub hash: u64,
        /// The address of the text: `domain NUL name NUL` for each range, outermost first. The
        /// default domain is empty.
        pub text: u64,
        /// The length of the text, at most [`MAX_RANGE_PATH`].
        pub len: u32,
        /// Zero.
        pub reserved: u32,
    }
}
