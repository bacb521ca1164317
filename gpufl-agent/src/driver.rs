//! Recognizes libcuda, and finds the copies of it that a command may load.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::read::elf::ElfFile64;
use object::{LittleEndian, ReadCache, elf};

const NAMES: [&str; 2] = ["libcuda.so.1", "libcuda.so"];
const LOADER_CACHE: &str = "/etc/ld.so.cache";

pub fn is_libcuda(path: &Path) -> bool {
    path.file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(b"libcuda.so"))
}

/// Each copy that the loader could find for `program`, in about the order that it looks. Which it
/// takes depends on the library that asks, and on what a wrapper script does first.
pub fn candidates(program: &Path, library_path: Option<&OsStr>) -> Vec<PathBuf> {
    let folders = library_path
        .into_iter()
        .flat_map(std::env::split_paths)
        .chain(run_paths(program).unwrap_or_default());
    let defaults = crate::arch::LIBRARY_FOLDERS
        .into_iter()
        .chain(["/usr/lib"])
        .map(PathBuf::from);
    let in_folder = |folder: PathBuf| NAMES.map(|name| folder.join(name));
    let paths = folders
        .flat_map(in_folder)
        .chain(cached())
        .chain(defaults.flat_map(in_folder));
    let mut found = Vec::new();
    for path in paths.filter_map(|path| path.canonicalize().ok()) {
        if !found.contains(&path) {
            found.push(path);
        }
    }
    found
}

/// Every format of the loader's cache holds its paths as C strings.
fn cached() -> Vec<PathBuf> {
    let cache = std::fs::read(LOADER_CACHE).unwrap_or_default();
    let paths = cache
        .split(|&byte| byte == 0)
        .map(|bytes| Path::new(OsStr::from_bytes(bytes)));
    paths
        .filter(|path| path.is_absolute() && NAMES.iter().any(|name| path.ends_with(name)))
        .map(PathBuf::from)
        .collect()
}

/// The folders that the program itself names.
fn run_paths(program: &Path) -> Option<Vec<PathBuf>> {
    let program = program.canonicalize().ok()?;
    let origin = program.parent()?.to_str()?;
    let cache = ReadCache::new(std::fs::File::open(&program).ok()?);
    let table = ElfFile64::<LittleEndian, _>::parse(&cache)
        .ok()?
        .elf_dynamic_table()
        .ok()?;
    let entries = table
        .iter()
        .filter(|entry| entry.tag == elf::DT_RUNPATH || entry.tag == elf::DT_RPATH);
    let lists = entries.filter_map(|entry| str::from_utf8(table.string(entry).ok()?).ok());
    Some(
        lists
            .flat_map(|list| list.split(':'))
            .map(|folder| {
                folder
                    .replace("${ORIGIN}", origin)
                    .replace("$ORIGIN", origin)
                    .into()
            })
            .collect(),
    )
}
