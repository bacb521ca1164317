//! The simulated libcuda, libcupti and libnvidia-ml, whose C sources are in `tests/sim`.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::{cache, paths};

/// Compiles the simulated driver if it has changed, and gives the directory for `LD_LIBRARY_PATH`.
///
/// Its subdirectory `cupti12` holds a `libcupti.so.12`, built against CUDA 12's headers.
pub fn build() -> Result<PathBuf> {
    let inputs = [
        paths::source("sim"),
        paths::tool("cuda12/include/cupti_version.h")?,
        paths::tool("cuda13/include/cupti_version.h")?,
        paths::tool("newest/include/nvml.h")?,
    ];
    cache::directory("driver", &inputs, (), |out| {
        cache::run(
            Command::new("sh")
                .arg(paths::source("sim/build.sh"))
                .arg(paths::tool("")?)
                .arg(out),
        )
    })
}
