//! Short pieces of code that have no unwind table, and are known by their bytes.

/// A function that makes one call, and is known by its bytes.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Stub {
    pub code: &'static [u8],
    /// The offset of each instruction, and the frame before it runs.
    pub instructions: &'static [(u64, StubFrame)],
    /// The offset that the call returns to.
    pub after_call: u64,
}

/// What a [`Stub`] has on the stack, besides what the call put there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StubFrame {
    Empty,
    #[cfg_attr(target_arch = "aarch64", expect(dead_code))]
    Padding,
    FramePointer,
}

/// The code that ends a signal's handling, and where it has the interrupted registers.
pub(crate) struct SignalReturn {
    pub code: [u8; 8],
    /// Their offset from the stack pointer. They are in DWARF's order.
    pub registers: i64,
}
