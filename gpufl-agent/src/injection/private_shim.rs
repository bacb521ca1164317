//! A copy of the shim that only our descendants know, so that attaching to it switches on nobody else.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use gpufl_abi::control::Settings;
use tempfile::TempDir;

use crate::{procfs, shim, watchdog};

pub struct PrivateShim {
    folder: TempDir,
    pub path: PathBuf,
}

impl PrivateShim {
    /// Tries the usual places for temporary files, since some are mounted noexec.
    pub fn install(settings: Settings) -> anyhow::Result<Self> {
        let install = |parent: &Path| {
            let folder = tempfile::Builder::new()
                .prefix("gpufl-")
                .tempdir_in(parent)?;
            std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o755))?;
            let path = shim::install(folder.path(), settings)?;
            anyhow::Ok(Self { folder, path })
        };
        let elsewhere = || {
            ["/tmp", "/var/tmp", "/dev/shm", "/run"]
                .iter()
                .find_map(|parent| install(parent.as_ref()).ok())
        };
        install(&std::env::temp_dir())
            .or_else(|error| elsewhere().ok_or(error))
            .context(
                "found no place for the shim; set TMPDIR to a folder that allows programs to run",
            )
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }
}

impl Drop for PrivateShim {
    /// A descendant that outlives the command still preloads the file. Without it, the loader would
    /// complain at each program that the descendant starts.
    fn drop(&mut self) {
        let preloads = |pid| {
            let variables = watchdog::run(pid, move || procfs::environment(pid));
            let variables = variables.flatten().unwrap_or_default();
            variables.iter().any(|(name, value)| {
                name == "LD_PRELOAD" && std::env::split_paths(value).any(|path| path == self.path)
            })
        };
        self.folder
            .disable_cleanup(procfs::processes().into_iter().any(preloads));
    }
}
