//! A process that has started a recorder for itself, and waits for it as the recording begins and ends.

use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use gpufl_abi::control::Tracing;
use gpufl_store::Timestamp;

use crate::pipeline::Pipeline;
use crate::shim::{ControlAddress, LiveShim};
use crate::{live, procfs};

const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// Another profiler that has just finished holds CUPTI for a moment more.
const CONFLICT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a shim gets to start, and the GPU to finish its queue.
const TIMEOUT: Duration = Duration::from_secs(60);
/// A pause ends by itself after this long, in case we are killed.
const PAUSE_LEASE: Duration = Duration::from_secs(10);
/// The driver starts a thread of this name with a process's first context. A forked child has no copy of it.
const DRIVER_THREAD: &str = "cuda-EvtHandlr\n";

/// Its shim. Drop it after the pipeline has stopped.
pub struct Invited {
    shim: LiveShim,
    has_paused: bool,
}

impl Invited {
    /// Returns once the next launch of the process, or of a descendant, will be recorded. With eBPF the
    /// channel is empty.
    pub fn wait(pipeline: &Pipeline, pid: u32, channel: &str) -> anyhow::Result<Self> {
        let start = Instant::now();
        let shim = loop {
            let mut shims = pipeline.monitor().shims().into_iter();
            match shims.find(|shim| shim.pid == pid) {
                Some(shim) => break shim.open()?,
                None => ensure!(
                    start.elapsed() < TIMEOUT,
                    "process {pid} has loaded no shim"
                ),
            }
            std::thread::sleep(POLL_INTERVAL);
        };
        wait_until_exact(&shim, start)?;
        include_descendants(pid, channel)?;
        let has_paused = false;
        Ok(Self { shim, has_paused })
    }

    /// Ends the recorded time now. It pauses the shim, which waits for the GPU, sends every record and
    /// leaves CUPTI, all before the process goes on.
    pub fn finish(&mut self, pipeline: &Pipeline) {
        pipeline.record_no_more();
        let start = Instant::now();
        while self.is(Tracing::Traced) {
            if start.elapsed() > TIMEOUT {
                return tracing::warn!("the GPU is still busy, so its last work has no times");
            }
            let until = Timestamp::now().after(PAUSE_LEASE).0 as u64;
            self.has_paused |= self.shim.pause_until(until).is_ok();
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    fn is(&self, state: Tracing) -> bool {
        self.shim.status().is_ok_and(|it| it.0 == Some(state))
    }
}

/// Those that start later find the shim and the channel in their variables.
fn include_descendants(root: u32, channel: &str) -> anyhow::Result<()> {
    let (mut shims, mut unreached) = live::find_shims(Some(root))?;
    shims.retain(|shim| shim.pid != root);
    if !channel.is_empty() {
        live::offer_to(&mut shims, channel, &mut unreached);
    }
    let start = Instant::now();
    for shim in shims {
        let is_alive = |_: &_| procfs::Stat::read(shim.pid).is_some_and(|stat| !stat.dead);
        if let Some(error) = wait_until_exact(&shim, start).err().filter(is_alive) {
            tracing::warn!("{error:#}");
        }
    }
    for pid in live::processes_under(Some(root)) {
        let name = |tid| procfs::text(pid, &format!("task/{tid}/comm"));
        let mut names = procfs::threads(pid).into_iter().filter_map(name);
        match (names.any(|it| it == DRIVER_THREAD)).then(|| ControlAddress::find(pid)) {
            Some(Ok(shims)) if shims.is_empty() => tracing::warn!(
                "process {pid} started CUDA before the block, with no shim, so its GPU time is missing. \
                 Start Python after `eval \"$(gpufl env)\"`"
            ),
            Some(Err(error)) => unreached.push(format!("process {pid} ({error})")),
            _ => {}
        }
    }
    for process in unreached {
        tracing::warn!("cannot reach the shim of {process}. Run the program under `gpufl record`");
    }
    Ok(())
}

fn wait_until_exact(shim: &LiveShim, start: Instant) -> anyhow::Result<()> {
    loop {
        // The shim writes its state last, so that is read first.
        let (state, detail) = shim.status()?;
        let is_sampled = shim.read()?.status.is_sampled != 0;
        let patience = match state {
            Some(Tracing::Traced | Tracing::NotStarted) if !is_sampled => return Ok(()),
            Some(Tracing::Traced | Tracing::Idle) => TIMEOUT,
            Some(Tracing::Conflict | Tracing::Paused) => CONFLICT_TIMEOUT,
            _ => Duration::ZERO,
        };
        if start.elapsed() > patience {
            let (pid, state) = (shim.pid, state.map_or("unknown", Tracing::name));
            bail!("process {pid} cannot be traced, and is in the state {state}. {detail}");
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

impl Drop for Invited {
    /// Another recorder may follow the process too, so this returns only once that has it back.
    fn drop(&mut self) {
        // The process may have ended.
        if self.has_paused && self.shim.pause_until(0).is_ok() {
            let start = Instant::now();
            while self.is(Tracing::Paused) && start.elapsed() < CONFLICT_TIMEOUT {
                std::thread::sleep(POLL_INTERVAL);
            }
        }
    }
}
