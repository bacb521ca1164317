//! What the shim says about NCCL: its calls, its communicators, and where a quiet rank stands.

use crate::batch::{Body, Tag};

/// The most communicators that are followed in a process at one time.
pub const MAX_COMMUNICATORS: usize = 1024;
/// The most bytes of a native stack in a [`Snapshot`].
pub const MAX_SNAPSHOT_BYTES: usize = 60 * 1024;

wire_enum! {
    /// What a call of NCCL does, or a group of calls.
    pub enum Operation: u8 {
        /// `ncclAllReduce`.
        AllReduce = 1, "AllReduce";
        /// `ncclAllGather`.
        AllGather = 2, "AllGather";
        /// `ncclReduceScatter`.
        ReduceScatter = 3, "ReduceScatter";
        /// `ncclBroadcast`.
        Broadcast = 4, "Broadcast";
        /// `ncclReduce`.
        Reduce = 5, "Reduce";
        /// `ncclAlltoAll`.
        AllToAll = 6, "AlltoAll";
        /// `ncclGather`.
        Gather = 7, "Gather";
        /// `ncclScatter`.
        Scatter = 8, "Scatter";
        /// `ncclSend`.
        Send = 9, "Send";
        /// `ncclRecv`.
        Recv = 10, "Recv";
        /// A group of sends and receives.
        SendRecv = 11, "SendRecv";
        /// A group of other calls that differ.
        Group = 12, "Group";
    }
}

impl Operation {
    /// Whether only two ranks take part in each of its calls.
    pub const fn is_point_to_point(self) -> bool {
        matches!(self, Self::Send | Self::Recv | Self::SendRecv)
    }
}

record! {
    /// A call that has returned, or a group of calls that has ended. It is sent only in a session.
    pub struct Collective: 56 {
        /// When the call began that launched the work. For a group that is `ncclGroupEnd`.
        pub start_ns: u64,
        /// When that call returned.
        pub end_ns: u64,
        /// The communicator's hash, or zero for a group on several.
        pub communicator: u64,
        /// The communicator's [`Communicator::collectives`] with this one, or zero for sends and receives.
        pub sequence: u64,
        /// NCCL's message sizes, summed. Of sends and receives, it is the larger direction.
        pub bytes: u64,
        /// How many calls.
        pub calls: u32,
        /// The thread, as the process sees it.
        pub thread: u32,
        /// An [`Operation`].
        pub operation: u8,
        /// Zero.
        pub reserved: [u8; 7],
    }
}

record! {
    /// How far a process has come in one communicator. It is sent each second, in a session or not.
    pub struct Communicator: 72 {
        /// Its hash, which is the same in all its ranks.
        pub id: u64,
        /// The collectives that the process has called since it made the communicator.
        pub collectives: u64,
        /// Its sends.
        pub sends: u64,
        /// Its receives.
        pub receives: u64,
        /// The message size of the last of all those calls.
        pub bytes: u64,
        /// The time since the process last called any communicator.
        pub quiet_ns: u64,
        /// The last part of that time, in which it and its children have done next to nothing.
        pub asleep_ns: u64,
        /// The process's lowest rank, if `ranks` is known.
        pub rank: u32,
        /// The communicator's size, or zero if NCCL has not told.
        pub ranks: u32,
        /// How many of the ranks are in this process. Zero means one.
        pub local_ranks: u32,
        /// The [`Operation`] of the last call, or zero.
        pub operation: u8,
        /// Whether it has been destroyed or aborted. Nothing more follows about it.
        pub is_closed: u8,
        /// Whether it is closed, or the process exits, on a thread that snapshots show.
        pub went_on: u8,
        /// Zero.
        pub reserved: u8,
    }
}

record! {
    /// A blob for the next [`Snapshot`], with its bytes as the text. Stack pages are in the snapshot's
    /// own batch, in order. The rest may be in the batches before.
    pub struct SnapshotPart: 16 {
        /// As [`crate::ring::Blob::key`].
        pub key: u64,
        /// A [`crate::ring::Content`]: a stack page, Python's frames, or a part of a code object.
        pub content: u32,
        /// As [`crate::ring::Blob::detail`].
        pub detail: u32,
    }
}

record! {
    /// The stack of a thread that has stopped calling NCCL, as the shim's own thread read it.
    pub struct Snapshot: 32 {
        /// The instruction pointer, or zero if the thread was running.
        pub ip: u64,
        /// The stack pointer, likewise.
        pub sp: u64,
        /// As [`crate::ring::Event::python`].
        pub python: u64,
        /// The thread, as the process sees it.
        pub thread: u32,
        /// Bits of [`crate::ring::flags`].
        pub flags: u8,
        /// Zero.
        pub reserved: [u8; 3],
    }
}

bodies!(Collective, Communicator, SnapshotPart, Snapshot);
