//! The shim as a file: putting it on disk, and the variables that load it.

mod control;
mod lease;
mod requests;
mod writer;

use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use gpufl_abi::control::{Control, SECTION, Settings};
use gpufl_stacks::ObjectFile;
use nix::sys::statvfs::{FsFlags, statvfs};

pub(crate) use self::control::{ControlAddress, LiveShim};
pub(crate) use self::lease::EngineLease;
pub(crate) use self::requests::Requests;
pub(crate) use self::writer::{Message, ShimWriter};

static LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/shim.so"));
pub(crate) const FILE_NAME: &str = "libgpufl_cupti_shim.so";
/// The variables by which the driver and NVTX load it.
pub(crate) const INJECTION_VARIABLES: [&str; 2] =
    ["CUDA_INJECTION64_PATH", "NVTX_INJECTION64_PATH"];
/// Where root installs the shim, and where the agent looks for it.
pub const SYSTEM_FOLDER: &str = "/var/lib/gpufl-shim";

/// Puts the shim in `folder`, readable by all, and returns its path.
///
/// A file that jobs have mapped must never change under them, so it is replaced by rename. One that
/// is already right is kept, since agents are attached to its inode.
pub fn install(folder: &Path, settings: Settings) -> anyhow::Result<PathBuf> {
    let context = || format!("cannot put the shim in {}", folder.display());
    if !folder.is_dir() {
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o755)
            .create(folder)
            .with_context(context)?;
        fs::set_permissions(folder, Permissions::from_mode(0o755)).with_context(context)?;
    }
    let folder = folder.canonicalize().with_context(context)?;
    ensure!(
        !statvfs(&folder)?.flags().contains(FsFlags::ST_NOEXEC),
        "{} is mounted noexec, so no program could load the shim from it. Choose another folder",
        folder.display()
    );
    ensure!(
        !folder
            .as_os_str()
            .as_encoded_bytes()
            .iter()
            .any(|byte| b": $".contains(byte)),
        "LD_PRELOAD cannot name {}, which has a space, a colon or a dollar sign. Choose another folder",
        folder.display()
    );
    let (path, library) = (folder.join(FILE_NAME), configured(settings)?);
    if fs::read(&path).ok().as_ref() != Some(&library) {
        let mut new = tempfile::NamedTempFile::new_in(&folder).with_context(context)?;
        new.write_all(&library).with_context(context)?;
        new.as_file()
            .set_permissions(Permissions::from_mode(0o755))?;
        new.persist(&path).with_context(context)?;
    }
    Ok(path)
}

fn configured(settings: Settings) -> anyhow::Result<Vec<u8>> {
    let section = ObjectFile::from_bytes(LIBRARY.to_vec())?
        .section(SECTION)
        .context("the shim has no control block")?;
    let mut library = LIBRARY.to_vec();
    library[section.offset as usize + std::mem::offset_of!(Control, settings)..]
        [..size_of::<Settings>()]
        .copy_from_slice(bytemuck::bytes_of(&settings));
    Ok(library)
}

/// The variables that load the shim at `path`, given what `LD_PRELOAD` was.
pub fn variables(path: &Path, preloaded: Option<&OsStr>) -> [(&'static str, OsString); 3] {
    // Last, since a sanitizer's runtime insists on being first. Another copy would take our calls.
    let others = preloaded.into_iter().flat_map(std::env::split_paths);
    let mut preload = OsString::new();
    for other in others.filter(|other| !other.as_os_str().is_empty() && !other.ends_with(FILE_NAME))
    {
        preload.push(other);
        preload.push(":");
    }
    preload.push(path);
    let [cuda, nvtx] = INJECTION_VARIABLES.map(|name| (name, path.into()));
    [cuda, nvtx, ("LD_PRELOAD", preload)]
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn an_installed_shim_is_kept_if_right_and_else_replaced_by_rename() {
        let folder = tempfile::tempdir().unwrap();
        let inode = |settings| {
            fs::metadata(install(folder.path(), settings).unwrap())
                .unwrap()
                .ino()
        };
        let first = inode(Settings::default());
        assert_eq!(inode(Settings::default()), first);
        assert_ne!(
            inode(Settings {
                flags: 1,
                ..Settings::default()
            }),
            first
        );
    }

    #[test]
    fn the_shim_is_small_and_has_its_probes() {
        assert!(LIBRARY.len() < 2_000_000);
        let folder = tempfile::tempdir().unwrap();
        let object =
            ObjectFile::open(&install(folder.path(), Settings::default()).unwrap()).unwrap();
        let plan = crate::probes::Plan::shim(&object).unwrap().unwrap();
        assert!(
            plan.hooks
                .iter()
                .all(|(_, sites)| sites.len() == 1 && sites[0].semaphore_offset.is_some())
        );
    }

    #[test]
    fn other_preloads_are_kept_and_another_shim_is_not() {
        let before = format!("libasan.so:/old/{FILE_NAME}");
        let [.., (_, preload)] = variables(Path::new("/new.so"), Some(before.as_ref()));
        assert_eq!(preload, "libasan.so:/new.so");
    }
}
