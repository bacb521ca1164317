//! The control block. Agents write it from outside the process, so every access is volatile.

use std::sync::atomic::{Ordering, fence};

use gpufl_abi::control::{Control, DEFAULT_BUDGET_PPM, MAGIC, Requests, Tracing, flags};
use gpufl_abi::engine::{Engine, EngineSettings};

#[unsafe(link_section = ".gpufl.control")]
#[used]
static mut CONTROL: Control = Control {
    magic: MAGIC,
    version: gpufl_abi::VERSION,
    // SAFETY: the block is made of integers.
    ..unsafe { std::mem::zeroed() }
};

macro_rules! read {
    ($($field:tt)*) => {
        // SAFETY: no reference to the block is ever made, and any bytes are a valid value.
        unsafe { (&raw const CONTROL.$($field)*).read_volatile() }
    };
}

macro_rules! write_status {
    ($field:ident = $value:ident) => {
        // SAFETY: no reference to the block is ever made, and the shim never reads its status back.
        unsafe { (&raw mut CONTROL.status.$field).write_volatile($value) }
    };
}

pub fn allocations_wanted() -> bool {
    read!(settings.flags) & flags::NO_ALLOCATIONS == 0
}

#[inline]
pub fn has_capture_range() -> bool {
    read!(settings.capture_range[0]) != 0
}

pub fn capture_range() -> [u8; 256] {
    read!(settings.capture_range)
}

#[inline]
pub fn has_channel() -> bool {
    read!(settings.channel[0]) != 0
}

/// Its first byte is written last, so it is whole once [`has_channel`] has seen that.
pub fn channel() -> [u8; 128] {
    fence(Ordering::Acquire);
    read!(settings.channel)
}

pub fn set_channel(address: &[u8]) {
    let mut field = [0; 128];
    gpufl_abi::set_text_field(&mut field, address);
    // SAFETY: no reference to the block is ever made.
    unsafe { (&raw mut CONTROL.settings.channel).write_volatile(field) };
}

pub fn requests() -> Requests {
    read!(requests)
}

#[inline]
pub fn stack_epoch() -> u64 {
    read!(requests.stack_epoch)
}

/// Makes the shim forget what it was taught.
pub fn begin_stack_epoch() {
    // SAFETY: no reference to the block is ever made.
    unsafe { (&raw mut CONTROL.requests.stack_epoch).write_volatile(crate::clock::monotonic()) };
}

pub fn publish_inbox(address: u64) {
    write_status!(inbox = address);
}

/// How much tracing may add to the job's run time, unless somebody wants it exact.
pub fn budget() -> Option<f64> {
    let requests = requests();
    let is_exact = is_recorded() || requests.exact_until_ns > crate::clock::wall();
    let budget = match requests.budget_ppm {
        0 => DEFAULT_BUDGET_PPM,
        given => given,
    } as f64
        / 1e6;
    (budget < 1.0 && !is_exact).then_some(budget)
}

/// Whether the process was started by `gpufl record`.
pub fn is_recorded() -> bool {
    read!(settings.flags) & flags::EXACT != 0
}

/// Whether kernels are patched, now or after a delay.
pub fn patches_kernels() -> bool {
    read!(settings.engine.engine) == Engine::SassMetrics as u32
}

/// The engine that is to run now.
pub fn engine() -> Option<Engine> {
    let engine = Engine::from_raw(read!(settings.engine.engine))?;
    // An agent writes the engine after its times.
    fence(Ordering::Acquire);
    let now = crate::clock::wall();
    let has_expired = (1..now).contains(&read!(settings.engine.expires_ns));
    (read!(settings.engine.starts_ns) <= now && !has_expired).then_some(engine)
}

/// They are at least as new as the last result of [`engine`].
pub fn engine_settings() -> EngineSettings {
    fence(Ordering::Acquire);
    read!(settings.engine)
}

pub fn acknowledge_flush(request: u64) {
    fence(Ordering::Release);
    write_status!(flushed = request);
}

/// Publishes the status. The state goes last, so that whoever sees it also sees its detail.
pub fn publish(tracing: Tracing, is_sampled: bool, cupti_version: u32, text: &str) {
    let is_sampled = is_sampled.into();
    write_status!(is_sampled = is_sampled);
    let mut detail = [0; 1024];
    gpufl_abi::set_text_field(&mut detail, text.as_bytes());
    write_status!(detail = detail);
    write_status!(cupti_version = cupti_version);
    fence(Ordering::Release);
    let tracing = tracing as u32;
    write_status!(tracing = tracing);
}
