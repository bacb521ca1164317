//! What the eBPF programs send to the agent, or else the shim through its [channel](crate::channel).
//!
//! There are two rings, so that stacks cannot crowd out the GPU's records. The activity ring holds
//! only [`Content::Batch`] blobs. The call ring holds the rest, and whatever an [`Event`] refers to
//! comes before it.

use crate::call::{Call, Registers};

/// The size of a [`Content::StackPage`]. The machine's own pages may be any multiple of it.
pub const PAGE_BYTES: usize = 4096;
/// The most pages copied from one stack.
pub const MAX_STACK_PAGES: usize = 64;
/// The most bytes in a blob.
pub const MAX_BLOB: usize = crate::batch::MAX_BATCH;

wire_enum! {
    /// What follows a [`Header`].
    pub enum Content: u32 {
        /// The rest of an [`Event`]. Every other content is a [`Blob`].
        Event = 1, "event";
        /// A batch from the shim.
        Batch = 2, "batch";
        /// One page of the stack of the event with the same thread and time. The key is its address,
        /// and the detail a [`PageCopy`].
        StackPage = 3, "stack_page";
        /// The [`crate::python::Frame`]s, innermost first, of every event with this key.
        PythonStack = 4, "python_stack";
        /// A code object's name. The detail is the bytes per character.
        CodeName = 5, "code_name";
        /// A code object's file. The detail is the bytes per character.
        CodeFile = 6, "code_file";
        /// A code object's line table. The detail is its first line.
        CodeLines = 7, "code_lines";
        /// The text of a [`crate::call::RangePath`]. The key is its hash.
        RangePath = 8, "range_path";
        /// A return address that a return probe took out of a [`Content::StackPage`], after that
        /// page. The key is where it stood. On arm64 that is not known: the key is the stack pointer
        /// at the call, and the detail is the [`trampoline_tag`] of what stands somewhere below it.
        ReturnAddress = 9, "return_address";
        /// The [`crate::python::Module`]s, innermost first, of the Python stack with this key. They come
        /// before that stack.
        Modules = 10, "modules";
        /// The model's lines behind a file that `torch.compile` generated. The agent itself reads it.
        LineMap = 11, "line_map";
        /// A new line of `/proc/self/maps`. Only the shim sends it, in place of perf.
        Mapping = 12, "mapping";
        /// The [`crate::torch::Operands`] of an operator that the thread has just entered.
        Operands = 16, "operands";
        /// The program's arguments and then its variables, before its first event or batch. The key is
        /// where its stack starts, and the detail is the length of the arguments.
        Invocation = 17, "invocation";
    }
}

/// Stands for the address of the kernel's return trampoline, which starts a page. It is never zero.
#[inline(always)]
pub const fn trampoline_tag(address: u64) -> u32 {
    (address / PAGE_BYTES as u64) as u32 | 1 << 31
}

/// For how long a [`PageCopy::Kept`] page can be referred to.
pub const PAGE_KEPT_NS: u64 = 500_000_000;

wire_enum! {
    /// How a [`Content::StackPage`] is sent. A thread copies its stack at each call until the agent
    /// has taught it, and most pages stay the same. While the agent is behind, those go only once.
    pub enum PageCopy: u32 {
        /// With its bytes.
        Plain = 1, "plain";
        /// With its bytes, which the agent must keep for [`PAGE_KEPT_NS`].
        Kept = 2, "kept";
        /// With no bytes. They are those of the thread's last kept page at that address.
        Unchanged = 3, "unchanged";
    }
}

record! {
    /// The start of every record. It comes from the kernel, so it can be trusted. In a channel, only
    /// the pid does.
    pub struct Header: 24 {
        /// A [`Content`].
        pub content: u32,
        /// The process, in the agent's PID namespace.
        pub pid: u32,
        /// The thread, in the agent's PID namespace.
        pub tid: u32,
        /// The process's [`crate::maps::Process::generation`], or zero.
        pub generation: u32,
        /// When the probe fired, by `CLOCK_MONOTONIC`.
        pub time_ns: u64,
    }
}

record! {
    /// Bytes from the process. They follow this, and padding follows them.
    pub struct Blob: 40 {
        /// Whose they are.
        pub header: Header,
        /// See [`Content`].
        pub key: u64,
        /// How many there are.
        pub len: u32,
        /// See [`Content`].
        pub detail: u32,
    }
}

wire_enum! {
    /// What caused an [`Event`].
    pub enum Source: u8 {
        /// The shim's `call` probe.
        Shim = 1, "shim";
        /// A probe on a function's symbol. A launch's arguments are the function's handle, then
        /// its packed [`Shape`].
        Symbol = 2, "symbol";
        /// The CPU clock. The call's arguments are the sampling period, how many earlier samples
        /// fell due in the same system call, and arm64's link register. Its `api` is set when the thread
        /// is inside a probed wait.
        Sample = 3, "sample";
    }
}

/// The element of a sample's [`Call::args`] that holds the link register, or zero.
pub const LINK_ARGUMENT: usize = 2;

/// The size of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// Blocks in the grid. CUDA keeps `y` and `z` below 65,536.
    pub grid: [u32; 3],
    /// Threads in a block. CUDA allows 1,024, 1,024 and 64.
    pub block: [u32; 3],
    /// Dynamic shared memory per block.
    pub shared_bytes: u32,
}

impl Shape {
    /// As two of a call's arguments.
    pub const fn pack(self) -> [u64; 2] {
        let ([x, y, z], [a, b, c]) = (self.grid, self.block);
        let block = a & 0x7ff | (b & 0x7ff) << 11 | c << 22;
        [
            x as u64 | (y as u16 as u64) << 32 | (z as u64) << 48,
            block as u64 | (self.shared_bytes as u64) << 32,
        ]
    }

    /// Undoes [`Shape::pack`].
    pub const fn unpack([grid, rest]: [u64; 2]) -> Self {
        let block = rest as u32;
        Self {
            grid: [grid as u32, (grid >> 32) as u16 as u32, (grid >> 48) as u32],
            block: [block & 0x7ff, block >> 11 & 0x7ff, block >> 22],
            shared_bytes: (rest >> 32) as u32,
        }
    }
}

/// The bits of [`Event::flags`].
pub mod flags {
    /// The thread has more Python frames than were read.
    pub const PYTHON_TRUNCATED: u8 = 1 << 0;
    /// The thread has Python frames, but the ring had no room for them.
    pub const PYTHON_LOST: u8 = 1 << 1;
    /// Its modules may not be those that were named for its stack. Only the agent sets this.
    pub const MODULES_REPLACED: u8 = 1 << 7;
}

record! {
    /// One call or sample, with its stack.
    pub struct Event: 128 {
        /// Who and when.
        pub header: Header,
        /// The call. It is untrusted.
        pub call: Call,
        /// The thread's registers.
        pub registers: Registers,
        /// The key of its [`Content::PythonStack`], or zero.
        pub python: u64,
        /// The key of its [`Content::RangePath`], or zero.
        pub ranges: u64,
        /// The id of its native stack, if the agent had taught it. Otherwise zero.
        pub known_stack: u32,
        /// How many [`Content::StackPage`]s were sent for it.
        pub pages: u16,
        /// A [`Source`].
        pub source: u8,
        /// Bits of [`flags`].
        pub flags: u8,
    }
}

wire_enum! {
    /// Why eBPF or a channel dropped something.
    pub enum Loss: u32 {
        /// The call ring had no room, or the process had used its share.
        CallRingFull = 1, "call_ring_full";
        /// The activity ring had no room, or the process had used its share.
        ActivityRingFull = 2, "activity_ring_full";
        /// A probe's arguments were unreadable, too long or of another version.
        Malformed = 3, "malformed_payload";
    }
}

record! {
    /// The key of a count of losses.
    pub struct LossKey: 8 {
        /// The process.
        pub pid: u32,
        /// A [`Loss`].
        pub reason: u32,
    }
}
