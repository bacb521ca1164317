//! The library that CUDA injects: CUPTI and NVTX in, USDT probes or a channel out.
//!
//! It runs inside other people's jobs, so loading it does nothing. Work starts at one of its
//! exports:
//!
//! | Export | Called by | Module |
//! |---|---|---|
//! | `InitializeInjection` | the driver, in `cuInit` | `entry` |
//! | `InitializeInjectionNvtx2`, `InitializeInjectionNvtxExtension` | each copy of NVTX | `entry` |
//! | `__asan_default_options` | AddressSanitizer, as it starts | `entry` |
//! | `dlclose` | the program, if the shim is preloaded | `entry` |
//! | `gpufl_invite` and its kin | the Python package | `entry` |
//! | `cuptiSubscribe` and its kin | another profiler in the program | `wrappers` |
//!
//! The `worker` thread drives the `tracer`, which opens and ends each `session` as the `governor` says.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod arch;
mod autograd;
mod backward;
mod batch;
mod capture_range;
mod channel;
mod clock;
mod communicators;
mod control;
mod cupti;
mod descriptor;
mod driver;
mod effort;
mod engines;
mod entry;
mod gate;
mod governor;
mod guard;
mod guest;
mod heartbeat;
mod last_thread;
mod loaded;
mod losses;
mod nvml;
mod nvtx;
mod old_glibc;
mod process;
mod routes;
mod sanitizer;
mod session;
mod stacks;
mod status;
#[cfg(test)]
mod tests;
mod thread;
mod tracer;
mod transport;
mod worker;
mod wrappers;

/// A map that can be built in a `static`, and that asks the kernel for no randomness.
type Map<K, V> = std::collections::HashMap<K, V, foldhash::fast::FixedState>;

const fn new_map<K, V>() -> Map<K, V> {
    Map::with_hasher(foldhash::fast::FixedState::with_seed(0))
}
