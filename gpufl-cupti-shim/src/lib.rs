//! The library that CUDA injects: CUPTI and NVTX in, USDT probes out.

use gpufl_abi::control::{Control, MAGIC};

usdt::probe!(gpufl:call(address));
usdt::probe!(gpufl:batch(address, len));

#[unsafe(link_section = ".gpufl.control")]
#[used]
static mut CONTROL: Control = {
    // SAFETY: the block is plain data.
    let mut control: Control = unsafe { std::mem::zeroed() };
    control.magic = MAGIC;
    control.version = gpufl_abi::VERSION;
    control
};

/// Called by the driver from `cuInit`.
#[unsafe(no_mangle)]
pub extern "C" fn InitializeInjection() -> i32 {
    if call::enabled() && batch::enabled() {
        call::fire(0);
        batch::fire(&raw const CONTROL as usize, 0);
    }
    1
}
