//! The states of coverage that the agent adds to those of the shim's [`Tracing`].

use gpufl_abi::control::Tracing;

/// The process has no shim, so only the probes on libcuda see it.
pub const NO_SHIM: &str = "no_shim";
/// The process has no probes yet.
pub const NOT_ATTACHED: &str = "not_attached";
/// The shim traces only in windows, to stay within the overhead budget.
pub const SAMPLED: &str = "sampled";
/// One such window. Its row overlaps a row of [`SAMPLED`].
pub const WINDOW: &str = "window";

/// Every state that a live process can be in.
pub fn of_live_processes() -> impl Iterator<Item = &'static str> {
    let of_shim = Tracing::ALL.iter().filter(|&&it| it != Tracing::Exited);
    (of_shim.map(|state| state.name())).chain([NO_SHIM, NOT_ATTACHED, SAMPLED])
}
