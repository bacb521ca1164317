//! The library that CUDA injects: CUPTI and NVTX in, USDT probes out.
//!
//! It runs inside other people's jobs, so loading it does nothing. Work starts at one of its
//! exports:
//!
//! | Export | Called by | Module |
//! |---|---|---|
//! | `InitializeInjection` | the driver, in `cuInit` | `tracer` |
//! | `InitializeInjectionNvtx2`, `InitializeInjectionNvtxExtension` | each copy of NVTX | `nvtx` |
//! | `cuptiSubscribe` and its kin | another profiler, when this library is preloaded | `guest` |

mod batch;
mod clock;
mod control;
mod cupti;
mod driver;
mod engines;
mod governor;
mod guard;
mod guest;
mod loaded;
mod losses;
mod nvtx;

mod process;
mod stacks;
mod status;
#[cfg(test)]
mod tests;
mod tracer;
mod traffic;
mod transport;
mod x86_64;

/// A map that can be built in a `static`, and that asks the kernel for no randomness.
type Map<K, V> = std::collections::HashMap<K, V, foldhash::fast::FixedState>;

const fn new_map<K, V>() -> Map<K, V> {
    Map::with_hasher(foldhash::fast::FixedState::with_seed(0))
}
