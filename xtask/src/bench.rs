//! Measures a release build: the agent on the simulated driver, then every tool on the GPU.

use std::env;
use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;

use crate::shell::{Run, binary, build_release, installed, privileged, root, tool};
use crate::{demo, setup};

#[derive(clap::Args)]
pub struct Bench {
    /// Run only this part [default: cpu, and gpu if there is one]
    #[arg(long)]
    only: Option<Part>,
    /// The Python for the GPU part, with PyTorch, Transformers and pyarrow
    #[arg(long, value_name = "PATH", default_value = "python3")]
    python: OsString,
    /// Options for tests/gpu/bench.py, such as --peer NAME=LIBRARY
    #[arg(last = true)]
    options: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Part {
    Cpu,
    Gpu,
}

impl Bench {
    pub fn run(self) -> Result<()> {
        setup::for_testing()?;
        build_release()?;
        let folder = root().join("target/bench");
        if self.only != Some(Part::Gpu) {
            let (_, driver) = demo::simulated_workload(&folder.join("simulated"))?;
            let cupti = demo::assignment("GPUFL_CUPTI_PATH", &folder.join("simulated/driver"));
            let python = tool("venv/bin/python3").into();
            self.part("cpu", &[driver, cupti, python], &folder)?;
        }
        match self.only {
            Some(Part::Cpu) => {}
            None if !installed("nvidia-smi") => eprintln!("There is no GPU, so that is all."),
            _ => {
                // sudo has a PATH of its own.
                let path =
                    demo::assignment("PATH", env::var_os("PATH").unwrap_or_default().as_ref());
                self.part("gpu", &[path, self.python.clone()], &folder)?;
            }
        }
        println!("\nThe figures and logs are in {}", folder.display());
        Ok(())
    }

    /// `python` is what `env` needs to start it.
    fn part(&self, name: &str, python: &[OsString], folder: &Path) -> Result<()> {
        privileged("env")?
            .args(python)
            .args(["-B", "tests/gpu/bench.py", name, "--gpufl"])
            .arg(binary("release")?)
            .arg("--out")
            .arg(folder)
            .args(&self.options)
            .run()
    }
}
