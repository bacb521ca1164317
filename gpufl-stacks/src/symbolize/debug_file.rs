//! Finds a stripped file's debug file, where GDB would look.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::watchdog::{self, Subject};
use crate::{Module, ObjectFile};

const DEBUG_DIRECTORY: &str = "/usr/lib/debug";
const MAX_LINK_BYTES: u64 = 255;
/// A larger file is recognised only by its build id.
const MAX_CHECKSUM_BYTES: u64 = 1 << 30;
const CHUNK_BYTES: u64 = 256 << 10;

/// Looks in the process's root first, and in ours second.
pub(super) fn find(module: &Module, file: &ObjectFile) -> Option<Arc<ObjectFile>> {
    let link = debug_link(file);
    let mut paths = Vec::from_iter(file.build_id().map(build_id_path));
    if let (Some((name, _)), Some(directory)) = (&link, module.path().parent()) {
        let mirror =
            Path::new(DEBUG_DIRECTORY).join(directory.strip_prefix("/").unwrap_or(directory));
        paths.extend([directory, &directory.join(".debug"), &mirror].map(|place| place.join(name)));
    }
    let belongs = |debug: &Arc<ObjectFile>| match (file.build_id(), debug.build_id()) {
        (Some(ours), Some(theirs)) => ours == theirs,
        _ => link
            .as_ref()
            .is_some_and(|(_, expected)| checksum(debug) == Some(*expected)),
    };
    let (mount, root) = (file.source().handle()?.stamp.device, module.root().cloned());
    let candidates = watchdog::run_for(Subject::Mount(mount), move || {
        let in_root =
            |path: &PathBuf| ObjectFile::from_file(root.as_ref()?.regular_file(path).ok()?).ok();
        let on_host = paths.iter().filter_map(|path| ObjectFile::open(path).ok());
        Vec::from_iter(paths.iter().filter_map(in_root).chain(on_host))
    })?;
    // A link may have the stripped file's own name, and so lead back to it.
    let has_more = |debug: &Arc<ObjectFile>| {
        debug.section(".debug_info").is_some()
            || (debug.section(".symtab").is_some() && file.section(".symtab").is_none())
    };
    candidates.into_iter().filter(has_more).find(belongs)
}

fn build_id_path(id: &[u8]) -> PathBuf {
    let hex: String = id.iter().map(|byte| format!("{byte:02x}")).collect();
    format!(
        "{DEBUG_DIRECTORY}/.build-id/{}/{}.debug",
        &hex[..2],
        &hex[2..]
    )
    .into()
}

/// The file name and CRC-32 in `.gnu_debuglink`.
fn debug_link(file: &ObjectFile) -> Option<(PathBuf, u32)> {
    let section = file.section(".gnu_debuglink")?;
    let name = file.source().string(section.offset, MAX_LINK_BYTES).ok()?;
    if name.is_empty() || name.contains(&b'/') {
        return None;
    }
    let mut crc = [0; 4];
    let crc_offset = section.offset + (name.len() as u64 + 1).next_multiple_of(4);
    file.read_at(crc_offset, &mut crc).ok()?;
    Some((OsStr::from_bytes(&name).into(), u32::from_le_bytes(crc)))
}

fn checksum(file: &ObjectFile) -> Option<u32> {
    let size = Some(file.source().len()).filter(|&size| size <= MAX_CHECKSUM_BYTES)?;
    let mut crc = flate2::Crc::new();
    let mut chunk = Vec::new();
    for offset in (0..size).step_by(CHUNK_BYTES as usize) {
        chunk.resize(CHUNK_BYTES.min(size - offset) as usize, 0);
        file.source().read_uncached(offset, &mut chunk).ok()?;
        crc.update(&chunk);
    }
    Some(crc.sum())
}
