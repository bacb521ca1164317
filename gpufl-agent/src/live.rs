//! Requests to the shims of running processes: to hand CUPTI to another profiler, to take it back, and
//! to connect to a recorder. They are written to the shims themselves, so they hold for every agent.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use gpufl_abi::control::{Control, Tracing};
use gpufl_store::Timestamp;

use crate::procfs;
use crate::shim::{ControlAddress, LiveShim};

const TIMEOUT: Duration = Duration::from_secs(10);

/// Pauses process `root` and its descendants, or else every process, and waits for their shims to
/// let go of CUPTI. They resume by themselves after `length`.
pub fn pause(root: Option<u32>, length: Option<Duration>) -> anyhow::Result<()> {
    let until = length.map_or(i64::MAX, |length| Timestamp::now().after(length).0);
    let holds_cupti = |state| matches!(state, Tracing::Traced | Tracing::OutsideCapture);
    request(root, until as u64, "paused", |state| !holds_cupti(state))
}

/// Undoes [`pause`].
pub fn resume(root: Option<u32>) -> anyhow::Result<()> {
    request(root, 0, "resumed", |state| state != Tracing::Paused)
}

/// Gives a [channel](crate::Prepared::channel) to the shims of process `root` and its descendants. It is
/// an error if none takes it.
pub fn offer_channel(root: u32, channel: &str) -> anyhow::Result<()> {
    let (mut shims, mut unreached) = find_shims(Some(root))?;
    offer_to(&mut shims, channel, &mut unreached);
    ensure!(
        !shims.is_empty() || !unreached.is_empty(),
        "process {root} has no shim, so only eBPF can see it. Use sudo, or start it under `gpufl record`"
    );
    ensure!(
        !shims.is_empty(),
        "cannot reach the shim of {}. Use sudo, or start it under `gpufl record`",
        unreached.join(", ")
    );
    Ok(())
}

/// Keeps the shims that take the channel, and adds a reason for each of the others.
pub(crate) fn offer_to(shims: &mut Vec<LiveShim>, channel: &str, unreached: &mut Vec<String>) {
    shims.retain(|shim| {
        let offered = shim.offer_channel(channel);
        (offered.map_err(|error| unreached.push(format!("process {} ({error})", shim.pid)))).is_ok()
    });
}

/// Process `root` and its descendants, or else every process, but not this one.
pub(crate) fn processes_under(root: Option<u32>) -> impl Iterator<Item = u32> {
    let in_scope = move |&pid: &u32| {
        root.is_none_or(|root| procfs::lineage(pid).any(|(ancestor, _)| ancestor == root))
    };
    (procfs::processes().into_iter())
        .filter(|&pid| pid != std::process::id())
        .filter(in_scope)
}

/// Returns the shims that could be opened, and a reason for each of the others.
pub(crate) fn find_shims(root: Option<u32>) -> anyhow::Result<(Vec<LiveShim>, Vec<String>)> {
    let (mut shims, mut unreached) = (Vec::new(), Vec::new());
    if let Some(pid) = root {
        procfs::running_process(pid)?;
        ControlAddress::find(pid).with_context(|| {
            format!("cannot look into process {pid}; run this as its user or as root")
        })?;
    }
    for pid in processes_under(root) {
        for address in ControlAddress::find(pid).unwrap_or_default() {
            match address.open() {
                Ok(shim) => shims.push(shim),
                Err(_) if procfs::Stat::read(pid).is_none_or(|stat| stat.dead) => {}
                Err(error) => unreached.push(format!("process {pid} ({error})")),
            }
        }
    }
    Ok((shims, unreached))
}

fn request(
    root: Option<u32>,
    until: u64,
    done: &str,
    is_done: impl Fn(Tracing) -> bool,
) -> anyhow::Result<()> {
    let (mut shims, unreached) = find_shims(root)?;
    if let Some(pid) = root {
        ensure!(
            !shims.is_empty() || !unreached.is_empty(),
            "process {pid} has no shim, so gpufl does not hold its CUPTI"
        );
    }
    shims.retain(|shim| shim.pause_until(until).is_ok());
    let count = shims.len();
    let acknowledged =
        |control: &Control| Tracing::from_raw(control.status.tracing).is_none_or(&is_done);
    let late: Vec<_> = LiveShim::wait(shims, TIMEOUT, acknowledged)
        .iter()
        .map(|shim| shim.pid.to_string())
        .collect();
    if !late.is_empty() {
        bail!(
            "no answer yet from process {}. If it is stopped, capturing a graph or in long GPU work, the request takes effect afterwards",
            late.join(", ")
        );
    }
    tracing::info!(
        "{done} {count} process{}",
        if count == 1 { "" } else { "es" }
    );
    ensure!(
        unreached.is_empty(),
        "cannot reach the shim of {}. Another user's process needs root",
        unreached.join(", ")
    );
    Ok(())
}
