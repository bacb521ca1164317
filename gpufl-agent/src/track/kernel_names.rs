//! Names kernels where there is no shim, from the handle that a launch passes.
//!
//! The driver's handles point to private structs that hold a pointer to the kernel's name. Their
//! layout is not published, so only something shaped like a symbol is accepted.

use std::sync::Arc;

use foldhash::HashMap;

use crate::clock::SECOND;
use crate::memory::read as read_memory;
use crate::watchdog;

/// Where both a `CUfunction` and a `CUkernel` point to their name, as seen in driver 580.
const NAME_OFFSET: u64 = 8;
const MAX_NAME_BYTES: usize = 8192;
const MAX_CACHE_BYTES: usize = 2 << 20;
/// A module can be unloaded and its handles reused, so names are read again.
const LIFETIME: u64 = SECOND;

#[derive(Default)]
pub struct KernelNames {
    names: HashMap<u64, (Option<Arc<str>>, u64)>,
    bytes: usize,
}

impl KernelNames {
    pub fn get(&mut self, pid: u32, task: u32, handle: u64, now: u64) -> Option<Arc<str>> {
        let known = self.names.get(&handle);
        if let Some((name, _)) = known.filter(|(_, read)| now < read + LIFETIME) {
            return name.clone();
        }
        // If the process has exited, the name that was read before is kept.
        let name = watchdog::run(pid, move || name_of(task, handle));
        let name = name.flatten().or_else(|| known?.0.clone());
        if self.bytes > MAX_CACHE_BYTES {
            *self = Self::default();
        }
        let bytes = |name: &Option<Arc<str>>| 64 + name.as_deref().map_or(0, str::len);
        let before = self.names.insert(handle, (name.clone(), now));
        self.bytes = self.bytes + bytes(&name) - before.map_or(0, |(name, _)| bytes(&name));
        name
    }
}

fn name_of(pid: u32, handle: u64) -> Option<Arc<str>> {
    let mut pointer = [0; 8];
    read_memory(pid, handle.checked_add(NAME_OFFSET)?, &mut pointer)?;
    let address = u64::from_ne_bytes(pointer);
    let mut bytes = vec![0; MAX_NAME_BYTES];
    let len = read_memory(pid, address, &mut bytes)?;
    symbol(&bytes[..len]).map(Arc::from)
}

fn symbol(bytes: &[u8]) -> Option<&str> {
    let name = std::ffi::CStr::from_bytes_until_nul(bytes)
        .ok()?
        .to_str()
        .ok()?;
    let starts_well = name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_');
    (starts_well
        && name.len() > 1
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"_$.".contains(&byte)))
    .then_some(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_symbol_is_taken_from_the_process() {
        let pid = std::process::id();
        let name_of = |text: &std::ffi::CStr| {
            let handle = [0, text.as_ptr() as u64];
            KernelNames::default().get(pid, pid, handle.as_ptr() as u64, 0)
        };
        assert_eq!(name_of(c"_Z5saxpyPf").as_deref(), Some("_Z5saxpyPf"));
        assert_eq!(name_of(c"password=a b"), None);
        assert_eq!(KernelNames::default().get(pid, pid, 16, 0), None);
    }
}
