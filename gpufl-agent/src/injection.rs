//! Gets gpufl's probes into a command before it starts, and into no other process.

mod private_driver;
mod private_shim;

use std::ffi::{OsStr, OsString};
use std::path::Path;

use anyhow::Context;
use gpufl_abi::control::Settings;

use self::private_driver::{BindMount, PrivateDriver};
use self::private_shim::PrivateShim;
use crate::pipeline::Prepared;
use crate::{driver, shim};

/// Private copies of the shim and of libcuda, with probes attached. Keep it until the command ends.
pub struct Injection {
    /// They lie in the shim's folder, so they are dropped first.
    drivers: Vec<PrivateDriver>,
    shim: PrivateShim,
}

impl Injection {
    /// Copies the shim to a temporary folder, with these settings, and attaches to the copy.
    pub fn new(prepared: &mut Prepared, mut settings: Settings) -> anyhow::Result<Self> {
        let channel = prepared.channel().unwrap_or_default();
        gpufl_abi::set_text_field(&mut settings.channel, channel.as_bytes());
        let shim = PrivateShim::install(settings)?;
        prepared
            .attacher
            .share_shim(&shim.path)
            .context("cannot attach to the shim")?;
        Ok(Self {
            drivers: Vec::new(),
            shim,
        })
    }

    /// Does the same for each libcuda that `program` could load, given its `LD_LIBRARY_PATH`.
    pub fn add_drivers(
        &mut self,
        prepared: &mut Prepared,
        program: &Path,
        library_path: Option<&OsStr>,
    ) {
        if prepared.channel().is_some() {
            return;
        }
        for path in driver::candidates(program, library_path) {
            let mut attach = || {
                let copy = PrivateDriver::copy(&path, self.shim.folder())?;
                prepared.attacher.share_driver(&copy.path).map(|()| copy)
            };
            match attach() {
                Ok(copy) => self.drivers.push(copy),
                Err(error) => tracing::debug!("cannot attach to {}: {error:#}", path.display()),
            }
        }
    }

    /// The variables that load the shim, given the command's own `LD_PRELOAD`.
    pub fn variables(&self, preloaded: Option<&OsStr>) -> [(&'static str, OsString); 3] {
        shim::variables(&self.shim.path, preloaded)
    }

    /// A function that mounts the copies of libcuda over their originals, in a new mount namespace.
    /// Call it between fork and exec: it allocates nothing.
    pub fn mounter(&self) -> impl Fn() + Send + Sync + 'static {
        let mounts: Vec<BindMount> = self.drivers.iter().map(|it| it.mount.clone()).collect();
        move || private_driver::mount_all(&mounts)
    }
}
