//! The records that gpufl's shim, eBPF programs and agent share.
//!
//! | Module | Written by | Read by |
//! |---|---|---|
//! | [`call`], [`batch`] | the shim | eBPF, then the agent |
//! | [`control`] | the agent and the shim | both |
//! | [`recognition`] | the agent | the shim |
//! | [`ring`], [`torch`] | eBPF | the agent |
//! | [`maps`], [`python`] | the agent | eBPF |
//! | [`channel`] | the shim, where there is no eBPF | the agent |
//!
//! The first four cross a release boundary, since a job keeps the shim that it started with. They
//! carry [`VERSION`], and may only grow: new record tags, new enum values, new APIs at the end of
//! the table, and fields in reserved space. Everything that comes from a shim is untrusted, so
//! enums travel as integers and are checked with `from_raw`.

#![no_std]

#[macro_use]
mod macros;

pub mod api;
pub mod batch;
pub mod call;
#[cfg(not(target_arch = "bpf"))]
pub mod channel;
pub mod control;
pub mod cubin;
pub mod engine;
pub mod maps;
pub mod nccl;
pub mod python;
pub mod recognition;
pub mod ring;
pub mod torch;

/// The version of what the shim and the agent exchange. It changes only when they can no longer
/// understand each other.
pub const VERSION: u16 = 5;

/// The provider of the shim's USDT probes.
pub const PROVIDER: &str = "gpufl";
/// The probe `call(address of a `[`call::CallProbe`]`)`.
pub const CALL_PROBE: &str = "call";
/// The probe `batch(address of a `[`batch::Header`]`, length in bytes)`.
pub const BATCH_PROBE: &str = "batch";

/// Whether a variable of the job, such as `GPUFL_OPT_OUT`, is on. The shim and the agent must agree.
pub fn is_on(value: &[u8]) -> bool {
    const OFF: [&[u8]; 5] = [b"", b"0", b"false", b"no", b"off"];
    !OFF.iter().any(|off| value.eq_ignore_ascii_case(off))
}

/// The bits that every value from a stack is cut to, before it is used or compared.
///
/// On arm64 the others may hold a return address's signature, which differs from thread to thread.
/// The machine's kernel decides how many they are. eBPF gets this in [`maps::Config`].
#[cfg(not(target_arch = "bpf"))]
#[inline(always)]
pub fn address_mask() -> u64 {
    #[cfg(target_arch = "aarch64")]
    {
        let mut mask = u64::MAX >> 9;
        // SAFETY: `xpaclri` clears a signature in x30. Where there are none, it does nothing.
        unsafe { core::arch::asm!("xpaclri", inout("x30") mask, options(pure, nomem, nostack)) };
        mask
    }
    #[cfg(not(target_arch = "aarch64"))]
    u64::MAX
}

/// Folds a value into a hash.
#[inline(always)]
pub const fn mix(hash: u64, value: u64) -> u64 {
    let product = (hash ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 29)
}

/// The text of a fixed-size field: its bytes up to the first NUL.
pub fn text_field(field: &[u8]) -> &[u8] {
    field.split(|&byte| byte == 0).next().unwrap_or(field)
}

/// Fills a fixed-size field with as much of `text` as fits, then NULs.
pub fn set_text_field(field: &mut [u8], text: &[u8]) {
    let (used, rest) = field.split_at_mut(text.len().min(field.len()));
    used.copy_from_slice(&text[..used.len()]);
    rest.fill(0);
}
