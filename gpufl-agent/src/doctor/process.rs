//! Why one process is traced, or is not.

use anyhow::{Context, anyhow, bail};
use gpufl_abi::control::Tracing;
use gpufl_stacks::{AddressSpace, FileCache, python};

use super::finding::{Finding, Verdict, finding};
use crate::driver::is_libcuda;
use crate::procfs;
use crate::shim::ControlAddress;

const INJECTION: &str = "CUDA_INJECTION64_PATH";

/// Checks whether a process is traced, and if not, why.
pub fn examine_process(pid: u32) -> anyhow::Result<Vec<Finding>> {
    let name = procfs::running_process(pid)?.name;
    let mut space = AddressSpace::new(procfs::live_task(pid), &FileCache::new());
    space
        .read_proc_maps(0)
        .with_context(|| format!("cannot look into process {pid}; run this with sudo"))?;
    let libcuda = space
        .mappings(0)
        .filter_map(|mapping| mapping.module.as_ref())
        .find(|module| is_libcuda(module.path()));
    let driver = libcuda
        .map(|module| module.path().display().to_string())
        .context("it has not loaded libcuda, so it has not used a GPU yet");
    let mut findings = vec![
        finding("process", Verdict::Fail, Ok(format!("{pid} ({name})"))),
        finding("driver", Verdict::Fail, driver),
        finding("shim", Verdict::Fail, shim(pid)),
    ];
    let interpreter = python::detect(&space, 0)
        .transpose()
        .map(|found| Ok(format!("{}, with frames", found?.version)));
    findings.extend(interpreter.map(|result| finding("Python", Verdict::Warn, result)));
    Ok(findings)
}

fn shim(pid: u32) -> anyhow::Result<String> {
    let environment = procfs::environment(pid).unwrap_or_default();
    let injected = environment
        .iter()
        .find(|(name, _)| name == INJECTION)
        .map(|(_, path)| path.display());
    let statuses = ControlAddress::find(pid)?
        .into_iter()
        .map(|address| address.open()?.status())
        .collect::<Result<Vec<_>, _>>();
    let statuses = statuses.context("cannot read the shim's state; run this with sudo")?;
    let Some((state, detail)) = statuses
        .into_iter()
        .max_by_key(|(state, _)| *state != Some(Tracing::NotStarted))
    else {
        return Err(match injected {
            None => anyhow!(
                "it has no shim, since {INJECTION} is not set, so gpufl sees launches and waits but no GPU durations. Start it under `gpufl record`, or after `eval \"$(gpufl env)\"`"
            ),
            Some(path) => anyhow!(
                "it has no shim, though {INJECTION} is {path}. Check that this is gpufl's shim, and that the process can read it, in its container too"
            ),
        });
    };
    match state {
        Some(Tracing::Traced | Tracing::OutsideCapture) => Ok(format!("traced; {detail}")),
        Some(Tracing::NotStarted) => match injected {
            Some(path) => bail!(
                "not started: CUDA has not been initialized in this process, or {INJECTION}, which is {path}, names another tool"
            ),
            None => bail!(
                "not started, since {INJECTION} is not set. Start the job after `eval \"$(gpufl env)\"`"
            ),
        },
        Some(Tracing::Idle) if detail.is_empty() => bail!(
            "idle, since no agent has selected it. Run `sudo gpufl record --pid {pid}`, or `gpufl agent`"
        ),
        Some(Tracing::Paused) => bail!("paused. Run `gpufl resume --pid {pid}`"),
        Some(Tracing::OptedOut) => bail!("opted out. Start it without GPUFL_OPT_OUT"),
        state => bail!("{}: {detail}", state.map_or("unknown state", Tracing::name)),
    }
}
