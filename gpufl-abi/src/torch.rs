//! What eBPF reads at its probes on PyTorch's allocator and operators.
//!
//! The allocator is seen through two functions of `libc10.so` that it calls under its lock, whether
//! or not a profiler listens. Unlike its USDT probes, they give the size that a block really has,
//! cover the workspaces of cuDNN and cuBLAS, and repeat the allocator's own total. That total shows
//! what was allocated before the probes were attached, and whether a call has gone unseen.

use crate::call::Call;
use crate::ring::Blob;

record! {
    /// Stands in the place of a [`Call`] of the kind `Block` or `OutOfMemory`.
    pub struct AllocatorCall: 56 {
        /// As a call's fields up to `weight`.
        pub prefix: [u8; 8],
        /// CUDA's ordinal of the GPU.
        pub device: u64,
        /// The bytes that the allocator holds from the driver.
        pub reserved: u64,
        /// As a call's.
        pub ranges: u64,
        /// The block's address, or zero if none was found.
        pub address: u64,
        /// Its size, which is negative if it was freed.
        pub bytes: i64,
        /// The size of all blocks in use, after this call.
        pub allocated: u64,
    }
}

const _: () = assert!(size_of::<AllocatorCall>() == size_of::<Call>());

impl AllocatorCall {
    /// A new block of this size or more always gets a stack. A smaller one gets it by chance, in
    /// proportion to its size, and then stands for this many bytes.
    #[inline(always)]
    pub fn sampling_bytes(&self) -> u64 {
        (self.allocated / 1024).clamp(16 << 10, 1 << 20)
    }
}

/// The most dimensions that PyTorch keeps inside a tensor's own struct.
pub const MAX_RANK: usize = 5;
/// How many of an operator's arguments can be read.
pub const MAX_ARGUMENTS: usize = 18;
/// Stands for the position of an argument that an operator does not have.
pub const ABSENT: u8 = u8::MAX;

record! {
    /// The cookie of a probe on an operator. Positions count the registers for integer arguments, and then
    /// the words on the stack.
    pub struct OperatorCookie: 8 {
        /// The agent's number for the operator.
        pub operator: u8,
        /// The position of the first tensor to read.
        pub first_tensor: u8,
        /// How many tensors follow each other from there, at most three.
        pub tensors: u8,
        /// The positions of a convolution's stride, padding and dilation.
        pub lists: [u8; 3],
        /// The positions of arguments that are one `bool` or several.
        pub flags: [u8; 2],
    }
}

record! {
    /// A dense tensor. Its rank is zero if its struct was not laid out as expected.
    pub struct Tensor: 24 {
        /// The first `rank` are its sizes.
        pub sizes: [u32; MAX_RANK],
        /// How many dimensions it has.
        pub rank: u16,
        /// A `c10::ScalarType`.
        pub dtype: u16,
    }
}

record! {
    /// The arguments of one call of an operator, as its [`OperatorCookie`] asked for them.
    pub struct Operands: 104 {
        /// How many records of the process the call ring had refused by then. If the next call has
        /// the same count, none was lost between the two.
        pub refused: u32,
        /// [`OperatorCookie::operator`].
        pub operator: u32,
        /// Its tensors.
        pub tensors: [Tensor; 3],
        /// The first two bytes of each of its flags.
        pub flags: [[u8; 2]; 2],
        /// Stride, padding and dilation along each axis, or zeroes.
        pub lists: [[u16; 3]; 3],
        /// Zero.
        pub reserved: u16,
    }
}

record! {
    /// A whole record of the content [`crate::ring::Content::Operands`].
    pub struct OperandsBlob: 144 {
        /// Whose they are.
        pub blob: Blob,
        /// The blob's bytes.
        pub operands: Operands,
    }
}
