//! Programs that we did not write, which read what the sinks send, and a job that needs their compiler.

use anyhow::Result;

use super::conda;
use crate::processor::Processor::X86_64;
use crate::shell::{Run, command, installed, root, tool};

/// Installs SeaweedFS, and builds `pprof`, an OTLP server on the Collector's own packages, and a job in Go.
pub fn install() -> Result<()> {
    conda::environment(X86_64, "seaweedfs", "seaweedfs=4.18")?;
    let go = match installed("go") {
        true => "go".into(),
        false => conda::environment(X86_64, "go", "go-nocgo=1.26")?.join("bin/go"),
    };
    // Go's own cache makes this quick when nothing has changed.
    for (name, package) in [("pprof", "cmd/pprof"), ("otlp-server", ".")] {
        command(&go)
            .current_dir(root().join("gpufl/tests/sinks/otlp-server"))
            .env("CGO_ENABLED", "0")
            .args(["build", "-buildvcs=false", "-o"])
            .arg(tool("peers").join(name))
            .arg(package)
            .run()?;
    }
    command(&go)
        .envs([("CGO_ENABLED", "1"), ("CC", "gcc")])
        .args(["build", "-o"])
        .arg(tool("peers/go-job"))
        .arg(root().join("tests/workloads/short_run.go"))
        .run()
}
