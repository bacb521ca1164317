//! The states of coverage that the agent adds to those of the shim's [`Tracing`].

use gpufl_abi::control::Tracing;
pub use gpufl_store::coverage_state::{ENDED_ABRUPTLY, SAMPLED, WINDOW};

/// The process has no shim, so only the probes on libcuda see it.
pub const NO_SHIM: &str = "no_shim";
/// The process has no probes yet.
pub const NOT_ATTACHED: &str = "not_attached";

/// Every state that a live process can be in.
pub fn of_live_processes() -> impl Iterator<Item = &'static str> {
    let of_shim = Tracing::ALL.iter().filter(|&&it| it != Tracing::Exited);
    (of_shim.map(|state| state.name())).chain([NO_SHIM, NOT_ATTACHED, SAMPLED])
}
