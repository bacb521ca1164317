//! The reasons under which losses are stored and counted.

use gpufl_abi::batch::DropReason;
use gpufl_abi::ring::Loss;

macro_rules! reasons {
    ($($constant:ident = $name:literal;)*) => {
        $(pub const $constant: &str = $name;)*
        /// Those that the agent's own stages count.
        const OWN: &[&str] = &[$($constant),*];
    };
}

reasons! {
    LAUNCH_WITHOUT_RECORD = "launch_without_record";
    RECORD_WITHOUT_LAUNCH = "record_without_launch";
    INVALID_TIMESTAMP = "invalid_timestamp";
    START_BEFORE_LAUNCH = "start_before_launch";
    STACK_LOST = "stack_lost";
    PENDING_LIMIT = "pending_limit";
    PROCESS_EVENTS_LOST = "process_events_lost";
    PROCESS_NOT_FOLLOWED = "process_not_followed";
    SHIM_DROPPED = "shim_dropped";
}

/// eBPF and the agent each check a part of a payload.
pub const MALFORMED: &str = Loss::Malformed.name();

/// Every reason, of eBPF, the shim, the agent and the store.
pub fn all() -> impl Iterator<Item = &'static str> {
    (Loss::ALL.iter().map(|loss| loss.name()))
        .chain(DropReason::ALL.iter().map(|reason| reason.name()))
        .chain(OWN.iter().copied())
        .chain([gpufl_store::STORE_WRITE_FAILED])
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_explains_every_reason() {
        let page = include_str!("../../docs/troubleshooting.md");
        for reason in super::all() {
            assert!(page.contains(&format!("`{reason}`")), "{reason}");
        }
    }
}
