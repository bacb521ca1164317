//! What the agent tells the eBPF programs, through their maps.
//!
//! Known native stacks form a decision tree for each process. From the root, each [`Edge`] names
//! the next stack slot to read, until one names a chain of [`CheckGroup`]s. The tree only picks a
//! candidate; the groups then check every return address of it.

use crate::call::Registers;
use crate::python;

record! {
    /// The offsets of kernel fields, from BTF.
    pub struct KernelLayout: 80 {
        /// The thread pointer, in `task_struct.thread`.
        pub task_thread_pointer: u32,
        /// `task_struct.mm`.
        pub task_mm: u32,
        /// `mm_struct.start_stack`.
        pub mm_start_stack: u32,
        /// `mm_struct.arg_start`.
        pub mm_arg_start: u32,
        /// `mm_struct.env_start`.
        pub mm_env_start: u32,
        /// `mm_struct.env_end`.
        pub mm_env_end: u32,
        /// `task_struct.group_leader`.
        pub task_group_leader: u32,
        /// `task_struct.thread_pid`.
        pub task_thread_pid: u32,
        /// `pid.level`.
        pub pid_level: u32,
        /// `pid.numbers`.
        pub pid_numbers: u32,
        /// `pid_namespace.ns.inum`.
        pub namespace_inode: u32,
        /// `task_struct.real_parent`.
        pub task_parent: u32,
        /// `task_struct.utask`.
        pub task_uprobes: u32,
        /// `uprobe_task.return_instances`.
        pub uprobes_returns: u32,
        /// `return_instance.stack`.
        pub return_slot: u32,
        /// `return_instance.orig_ret_vaddr`.
        pub return_address: u32,
        /// `return_instance.next`.
        pub return_next: u32,
        /// `mm_struct.uprobes_state.xol_area`. Only arm64 has this and the next.
        pub mm_uprobes_area: u32,
        /// `xol_area.vaddr`.
        pub area_address: u32,
        /// Zero.
        pub reserved: u32,
    }
}

record! {
    /// What is fixed when the programs are loaded.
    pub struct Config: 112 {
        /// Where the kernel keeps things.
        pub kernel: KernelLayout,
        /// The inode of the agent's PID namespace, or zero for the initial one.
        pub pid_namespace: u32,
        /// If not zero, a process that is not in the map of processes is followed only when it
        /// descends from this one.
        pub ancestor: u32,
        /// How many bytes a process may add to a crowded ring in [`BUDGET_PERIOD_NS`].
        pub budget_bytes: u64,
        /// The CPU time that one sample stands for.
        pub sample_period_ns: u64,
        /// `address_mask()`.
        pub address_mask: u64,
    }
}

/// How often a process's share of a ring is renewed.
pub const BUDGET_PERIOD_NS: u64 = 100_000_000;

wire_enum! {
    /// How to read the arguments of a probed function.
    pub enum Signature: u8 {
        /// They are not needed.
        Opaque = 0, "opaque";
        /// As `cuLaunchKernel`'s.
        Launch = 1, "launch";
        /// As `cuLaunchKernelEx`'s.
        LaunchConfig = 2, "launch_config";
        /// As those of the functions by which PyTorch's allocator reports.
        Allocator = 3, "allocator";
        /// As `cuGraphExecNodeSetParams`'s.
        NodeParams = 4, "node_params";
        /// As `cuGraphExecChildGraphNodeSetParams`'s.
        ChildParams = 5, "child_params";
        /// As `cuStreamBeginCapture`'s. This and the next three send no event, and have no kind.
        BeginCapture = 6, "begin_capture";
        /// As `cuStreamEndCapture`'s or `cuStreamDestroy`'s.
        EndCapture = 7, "end_capture";
        /// As `cuEventRecord`'s.
        RecordEvent = 8, "record_event";
        /// As `cuStreamWaitEvent`'s.
        WaitEvent = 9, "wait_event";
    }
}

record! {
    /// The cookie of a probe on a function's symbol.
    pub struct Cookie: 8 {
        /// An index into [`crate::api::APIS`].
        pub api: u16,
        /// A [`crate::call::Kind`].
        pub kind: u8,
        /// A [`Signature`].
        pub signature: u8,
        /// Whether a null stream is the thread's own, and not the legacy one.
        pub per_thread: u32,
    }
}

record! {
    /// The key of what eBPF remembers about a thread.
    pub struct ThreadKey: 8 {
        /// The process.
        pub pid: u32,
        /// The thread.
        pub tid: u32,
    }
}

record! {
    /// What eBPF remembers about a thread. The agent only deletes it.
    pub struct Thread: 64 {
        /// Its `PyThreadState`, when last found.
        pub python_state: u64,
        /// Its last [`crate::call::Call::ranges`].
        pub ranges: u64,
        /// The caller of the probed wait that it is in, or zeroes. The kernel has replaced that
        /// call's return address, so unwinding has to start above it.
        pub wait_caller: Registers,
        /// When that wait began.
        pub wait_start_ns: u64,
        /// When the probed launch that it is in began, if that was reported. Otherwise zero.
        pub launch_start_ns: u64,
        /// Its wait's API.
        pub wait_api: u16,
        /// Whether the shim has reported a call since the last probe on a symbol.
        pub shim_spoke: u16,
        /// Zero.
        pub reserved: u32,
    }
}

record! {
    /// Stands for a blob that the agent already has.
    pub struct SentKey: 16 {
        /// [`Process::generation`].
        pub generation: u32,
        /// A [`crate::ring::Content`].
        pub content: u32,
        /// The blob's key.
        pub key: u64,
    }
}

record! {
    /// What the agent knows about a process. The key is its pid.
    pub struct Process: 80 {
        /// Stands for the process in [`EdgeKey`]s and in the set of things already sent. A new
        /// value makes eBPF forget both.
        pub generation: u32,
        /// Whether to take CPU samples of it.
        pub sampled: u16,
        /// Probes on libcuda report one call in this many, at random. Zero means one.
        pub symbol_weight: u16,
        /// Its interpreter.
        pub python: python::Layout,
    }
}

/// The [`Edge::slot`] that stands for the frame pointer register.
pub const SLOT_FRAME_POINTER: u32 = u32::MAX;
/// The most edges from the root to a stack.
pub const MAX_TREE_DEPTH: usize = 32;
/// The most groups in a chain.
pub const MAX_CHECK_GROUPS: usize = 192;
/// The most bytes in a group.
pub const GROUP_BYTES: usize = 1024;
/// The most checks in a group.
pub const GROUP_CHECKS: usize = 8;

record! {
    /// A value found at a node of the tree. At the root, node 0, it is the instruction pointer.
    pub struct EdgeKey: 16 {
        /// [`Process::generation`].
        pub generation: u32,
        /// The node.
        pub node: u32,
        /// The value.
        pub value: u64,
    }
}

record! {
    /// Where an [`EdgeKey`] leads: to a node, or to a known stack.
    pub struct Edge: 16 {
        /// The node, or the stack's id. It is never zero.
        pub target: u32,
        /// For a stack, the index of its first group. For a node, zero.
        pub group: u32,
        /// For a node, the offset from the stack pointer of the value to look up.
        pub slot: u32,
        /// For a node, whether to subtract the stack pointer from that value.
        pub relative: u32,
    }
}

record! {
    /// Checks on stack slots that lie close enough for one read.
    pub struct CheckGroup: 96 {
        /// The index of the next group, or zero.
        pub next: u32,
        /// Where the read starts, from the stack pointer. With [`SLOT_FRAME_POINTER`], the
        /// register stands for the eight bytes read.
        pub offset: u32,
        /// How many bytes to read.
        pub len: u16,
        /// How many checks there are.
        pub count: u8,
        /// One bit per check: whether to subtract the stack pointer before comparing.
        pub relative: u8,
        /// Zero.
        pub reserved: u32,
        /// Each check's offset in the group.
        pub at: [u16; GROUP_CHECKS],
        /// Each check's expected value.
        pub expected: [u64; GROUP_CHECKS],
    }
}
