//! Runs the Helm chart's agent and some pods under a real containerd, in a guest.

use std::{env, fs};

use anyhow::Result;

use crate::shell::{Run, cargo, command, root, tool};
use crate::{kernels, setup};

pub fn run() -> Result<()> {
    setup::for_kubernetes()?;
    if env::var_os("GPUFL_TEST_BINARY").is_none() {
        let build = ["build", "--workspace", "--bin", "gpufl"];
        cargo().args(build).run()?;
    }
    let (python, scripts) = (tool("venv/bin/python"), root().join("tests/kubernetes"));
    let prepared = root().join("target/kubernetes");
    fs::create_dir_all(&prepared)?;
    command(&python)
        .arg("-B")
        .args([&scripts.join("prepare.py"), &kernels::gpufl()?, &prepared])
        .run()?;
    kernels::run_in_guest(&[python, scripts.join("scenario.py"), prepared])
}
