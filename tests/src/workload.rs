//! Compiles the programs and libraries in `tests/workloads`.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::{cache, paths, sim};

/// How release builds of CUDA programs are made: nothing can walk them by frame pointers.
const FLAGS: &str = "-O2 -fomit-frame-pointer -Wall -Werror -pthread";

/// One way to build one source file.
#[derive(Clone, Debug, Hash)]
pub struct Workload {
    source: String,
    file_name: String,
    flags: Vec<String>,
    then: Option<String>,
}

impl Workload {
    /// A program that is named after its source, such as `launches.c`.
    pub fn program(source: &str) -> Self {
        let (stem, _) = source.split_once('.').unwrap_or((source, ""));
        Self {
            source: source.into(),
            file_name: stem.into(),
            flags: Vec::new(),
            then: None,
        }
    }

    /// A shared library called `file_name`.
    pub fn library(source: &str, file_name: &str) -> Self {
        Self {
            file_name: file_name.into(),
            ..Self::program(source).flags("-shared -fPIC")
        }
    }

    /// Adds compiler flags, separated by spaces.
    pub fn flags(mut self, flags: &str) -> Self {
        self.flags.extend(flags.split(' ').map(String::from));
        self
    }

    /// Links to the shared library at `path`, and finds it there at run time.
    pub fn link(mut self, path: &Path) -> Self {
        let directory = path.parent().unwrap_or(path).display();
        self.flags.push(path.display().to_string());
        self.flags.push(format!("-Wl,-rpath,{directory}"));
        self
    }

    /// Runs a shell script beside the output once it is compiled, to strip it or to split it.
    pub fn then(mut self, script: &str) -> Self {
        self.then = Some(script.into());
        self
    }

    /// Compiles it if it has changed, and gives its path.
    pub fn build(&self) -> Result<PathBuf> {
        let source = paths::source("workloads").join(&self.source);
        let inputs = [source.clone(), paths::source("workloads/gpu.h")];
        let is_cpp = self.source.ends_with(".cpp");
        let directory = cache::directory(&self.file_name, &inputs, (self, FLAGS), |out| {
            cache::run(
                Command::new(if is_cpp { "g++" } else { "gcc" })
                    .args(FLAGS.split(' '))
                    .args(cfg!(target_arch = "aarch64").then_some("-mbranch-protection=standard"))
                    .arg("-isystem")
                    .arg(paths::tool("cuda13/include")?)
                    .arg(&source)
                    .args(&self.flags)
                    .arg("-L")
                    .arg(sim::build()?)
                    .args(["-Wl,--as-needed", "-lcuda", "-ldl", "-o"])
                    .arg(out.join(&self.file_name)),
            )?;
            self.then.as_ref().map_or(Ok(()), |script| {
                cache::run(Command::new("sh").args(["-ec", script]).current_dir(out))
            })
        })?;
        Ok(directory.join(&self.file_name))
    }
}
