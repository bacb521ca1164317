//! A process's variables, also after it has set its title.
//!
//! `setproctitle` writes over the block that `/proc/PID/environ` shows. It first copies the
//! variables to the heap, where the C library's `environ` leads to them.

use std::collections::HashMap;
use std::ffi::CStr;

use gpufl_stacks::AddressSpace;

use crate::procfs;

const MAX_VARIABLES: usize = 4096;
/// Enough for a name and the longest value that a label keeps.
const MAX_ENTRY_BYTES: usize = 2048;

pub fn read(pid: u32, space: &AddressSpace) -> Option<HashMap<String, String>> {
    let block = procfs::text(pid, "environ")?;
    let entries = || block.split_terminator('\0');
    let overwritten = entries().any(|entry| !entry.contains('='));
    let moved = overwritten.then(|| from_heap(pid, space)).flatten();
    // What is left of the block comes last, so it wins over values that were set later.
    let moved = moved.iter().flatten().map(String::as_str);
    Some(parse(moved.chain(entries())))
}

pub fn parse<'a>(entries: impl Iterator<Item = &'a str>) -> HashMap<String, String> {
    let pair = |entry: &str| {
        let (name, value) = entry.split_once('=')?;
        Some((name.to_owned(), value.to_owned()))
    };
    entries.filter_map(pair).collect()
}

fn from_heap(pid: u32, space: &AddressSpace) -> Option<Vec<String>> {
    let pointer_at = |address| {
        let mut bytes = [0; size_of::<u64>()];
        crate::memory::read(pid, address, &mut bytes)?;
        Some(u64::from_ne_bytes(bytes)).filter(|&pointer| pointer != 0)
    };
    let text_at = |address| {
        let mut bytes = [0; MAX_ENTRY_BYTES + 1];
        crate::memory::read(pid, address, &mut bytes[..MAX_ENTRY_BYTES])?;
        Some(
            CStr::from_bytes_until_nul(&bytes)
                .ok()?
                .to_string_lossy()
                .into_owned(),
        )
    };
    // A program may have its own copy of `environ`, and the library's then stays null.
    let array = space.mappings(u64::MAX).find_map(|mapping| {
        let file = space.open(mapping)?;
        let symbol = file
            .dynamic_symbol("__environ")
            .or_else(|| file.dynamic_symbol("environ"))?;
        pointer_at(
            symbol
                .address
                .wrapping_add(file.load_bias(mapping.start, mapping.offset)?),
        )
    })?;
    let slots = (array..u64::MAX)
        .step_by(size_of::<u64>())
        .take(MAX_VARIABLES);
    Some(slots.map_while(pointer_at).filter_map(text_at).collect())
}
