//! What this machine has of what profiling needs.

use std::ffi::{CString, c_int};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use usdt::attach::Method;

use super::finding::{Finding, Verdict, finding};
use crate::capture::{Channels, PerfEvents, Watch};
use crate::driver;
use crate::metrics::nvml;
use crate::probes::{Probes, Sizes, requirements};

const DRIVER_PARAMETERS: &str = "/proc/driver/nvidia/params";

/// Checks the kernel, our privileges, the driver, CUPTI and NVML.
pub fn examine_host() -> Vec<Finding> {
    let (major, minor, patch) = requirements::kernel_version();
    let mut findings = vec![
        finding(
            "kernel",
            Verdict::Fail,
            requirements::kernel()
                .map(|()| format!("Linux {major}.{minor}.{patch}, with BTF and uprobes")),
        ),
        finding(
            "privileges",
            Verdict::Fail,
            requirements::privileges().map(|()| "enough for eBPF".into()),
        ),
    ];
    if findings
        .iter()
        .all(|finding| finding.verdict == Verdict::Ok)
    {
        findings.push(finding("eBPF", Verdict::Fail, ebpf()));
    }
    if findings.iter().any(|it| it.verdict != Verdict::Ok) {
        let works =
            Channels::listen(0).map(|_| "works without eBPF, which only the agent needs".into());
        findings.push(finding("record", Verdict::Fail, works));
    }
    findings.extend([
        finding("driver", Verdict::Fail, cuda_driver()),
        finding("CUPTI", Verdict::Warn, cupti()),
        finding("NVML", Verdict::Warn, nvml()),
        finding("counters", Verdict::Warn, counters()),
        finding("engines", Verdict::Warn, super::engines::examine(cupti())),
    ]);
    findings
}

fn ebpf() -> anyhow::Result<String> {
    let sizes = Sizes {
        call_ring: 1 << 16,
        activity_ring: 1 << 16,
        check_groups: 64,
        budget_bytes: 0,
    };
    let programs = Probes::load(sizes, None, 0)?.programs;
    PerfEvents::open(&Watch::Children, None)?;
    let links = if programs.method == Method::Multi {
        "multi-uprobe"
    } else {
        "single"
    };
    Ok(format!(
        "the programs load, with {links} links, and {} sleep on a page fault",
        if programs.sleepable { "can" } else { "cannot" }
    ))
}

/// Calls a function of a library that writes one integer.
fn version_of(library: &Path, function: &std::ffi::CStr) -> anyhow::Result<c_int> {
    let path = CString::new(library.as_os_str().as_encoded_bytes())?;
    let mut version = 0;
    // SAFETY: the strings are valid, and both functions that this is used for have this signature.
    // The library stays loaded.
    let status = unsafe {
        let handle = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY);
        ensure!(
            !handle.is_null(),
            "{}",
            std::ffi::CStr::from_ptr(libc::dlerror()).to_string_lossy()
        );
        let function = libc::dlsym(handle, function.as_ptr());
        ensure!(
            !function.is_null(),
            "{} is not the library that it is named for",
            library.display()
        );
        std::mem::transmute::<*mut libc::c_void, extern "C" fn(*mut c_int) -> c_int>(function)(
            &mut version,
        )
    };
    ensure!(
        status == 0,
        "{} answers with error {status}",
        library.display()
    );
    Ok(version)
}

fn cuda_driver() -> anyhow::Result<String> {
    let found = driver::candidates(
        Path::new(""),
        std::env::var_os("LD_LIBRARY_PATH").as_deref(),
    );
    let library = found.first().context("libcuda.so.1 was not found. Install the NVIDIA driver, and in a container pass the GPU through")?;
    let version = version_of(library, c"cuDriverGetVersion")
        .map_err(|error| anyhow!("{error}. Install the NVIDIA driver again"))?;
    ensure!(
        version >= 12_000,
        "{} supports CUDA {} at most. Install driver 525 or later",
        library.display(),
        version / 1000
    );
    Ok(format!(
        "{}, for CUDA up to {}.{}",
        library.display(),
        version / 1000,
        version % 1000 / 10
    ))
}

/// The folders that the shim would look in, for a program that starts from this shell.
fn cupti_folders() -> Vec<PathBuf> {
    let paths = |name| {
        std::env::var_os(name)
            .map(|value| std::env::split_paths(&value).collect::<Vec<_>>())
            .unwrap_or_default()
    };
    let children = |folder: PathBuf| {
        folder
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
    };
    let beside_programs = paths("PATH")
        .into_iter()
        .filter_map(|folder| Some(folder.parent()?.to_owned()));
    let prefixes: Vec<_> = paths("VIRTUAL_ENV")
        .into_iter()
        .chain(paths("CONDA_PREFIX"))
        .chain(beside_programs)
        .collect();
    let packages = prefixes
        .iter()
        .flat_map(|prefix| children(prefix.join("lib")))
        .flat_map(|python| {
            ["site", "dist"].map(|kind| python.join(format!("{kind}-packages/nvidia")))
        });
    let toolkits = paths("CUDA_HOME")
        .into_iter()
        .chain(paths("CUDA_PATH"))
        .chain(["/usr/local/cuda".into()]);
    (packages
        .flat_map(children)
        .map(|package| package.join("lib")))
    .chain(prefixes.iter().map(|prefix| prefix.join("lib")))
    .chain(paths("LD_LIBRARY_PATH"))
    .chain(
        toolkits
            .flat_map(|toolkit| ["lib64", "extras/CUPTI/lib64"].map(|folder| toolkit.join(folder))),
    )
    .chain(crate::arch::LIBRARY_FOLDERS.map(PathBuf::from))
    .collect()
}

fn cupti() -> anyhow::Result<String> {
    let setting = std::env::var_os("GPUFL_CUPTI_PATH").map(PathBuf::from);
    let places = setting
        .clone()
        .map_or_else(cupti_folders, |path| vec![path]);
    let mut files = places.into_iter().flat_map(|place| {
        [
            place.join("libcupti.so.13"),
            place.join("libcupti.so.12"),
            place,
        ]
    });
    let library = files.find(|file| file.is_file()).with_context(|| match setting {
        Some(path) => format!("GPUFL_CUPTI_PATH is {}, which has no libcupti. Correct it or unset it", path.display()),
        None => "no libcupti was found from this shell. A job may bring its own, as PyTorch does. Otherwise run `pip install nvidia-cuda-cupti`, \
                 install the CUDA toolkit, or set GPUFL_CUPTI_PATH"
            .into(),
    })?;
    // It may lie in a folder that others can write to, and we may be root, so it is not loaded.
    Ok(library
        .canonicalize()
        .unwrap_or(library)
        .display()
        .to_string())
}

fn nvml() -> anyhow::Result<String> {
    let nvml = nvml::open().map_err(|reason| anyhow!("device metrics are off: {reason}"))?;
    let describe = |gpu: nvml_wrapper::Device<'_>| {
        let model = gpu.name().unwrap_or_default();
        match gpu.gpm_support() {
            Ok(true) => model,
            Ok(false) => format!("{model} (no activity counters, which need Hopper or later)"),
            Err(error) => format!("{model} (no activity counters: {error})"),
        }
    };
    let models: Vec<_> = nvml::gpus(&nvml).map(describe).collect();
    ensure!(
        !models.is_empty(),
        "NVML sees no GPU. In a container, pass the GPUs through"
    );
    Ok(format!(
        "driver {}, {}",
        nvml.sys_driver_version().unwrap_or_default(),
        models.join(", ")
    ))
}

fn counters() -> anyhow::Result<String> {
    let parameters = std::fs::read_to_string(DRIVER_PARAMETERS).with_context(|| {
        format!("timing does not need them, but {DRIVER_PARAMETERS} cannot be read")
    })?;
    ensure!(
        !parameters
            .lines()
            .any(|line| line == "RmProfilingAdminOnly: 1"),
        "only jobs with CAP_SYS_ADMIN may read hardware counters; timing does not need them. \
         To open them to all, load the nvidia module with NVreg_RestrictProfilingToAdminUsers=0"
    );
    Ok("open to all users".into())
}
