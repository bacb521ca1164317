//! Programs that we did not write, which read what the sinks send.

use std::path::PathBuf;

use anyhow::Result;

use super::{conda, unless_current};
use crate::shell::{Run, command, installed, root, tool};

/// Installs SeaweedFS, and builds `pprof` and an OTLP server on the Collector's own packages.
pub fn install() -> Result<()> {
    from_conda("seaweedfs", "seaweedfs=4.18")?;
    let go = match installed("go") {
        true => "go".into(),
        false => from_conda("go", "go-nocgo=1.26")?.join("bin/go"),
    };
    // Go's own cache makes this quick when nothing has changed.
    for (name, package) in [("pprof", "cmd/pprof"), ("otlp-server", ".")] {
        command(&go)
            .current_dir(root().join("gpufl-sinks/tests/otlp-server"))
            .env("CGO_ENABLED", "0")
            .args(["build", "-buildvcs=false", "-o"])
            .arg(tool("peers").join(name))
            .arg(package)
            .run()?;
    }
    Ok(())
}

fn from_conda(name: &str, package: &str) -> Result<PathBuf> {
    let (folder, packages) = (tool(name), [package.to_owned()]);
    unless_current(&folder, &packages, || conda::create(&folder, &packages))?;
    Ok(folder)
}
