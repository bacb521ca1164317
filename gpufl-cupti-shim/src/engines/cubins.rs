//! Keeps the line tables of loaded cubins, and sends each when one of its instructions is first seen.

use std::sync::Mutex;

use cupti_sys::engines::common::{Checksum, Module};
use gpufl_abi::batch::MAX_TEXT;
use gpufl_abi::cubin::{self, Sections};
use gpufl_abi::engine::CubinPart;

use super::tools::Tools;
use crate::batch::Batch;
use crate::{Map, clock, guard, new_map, process};

/// Past this, further cubins have no source lines.
const MAX_BYTES: usize = 128 << 20;
const MAX_MODULES: usize = 1 << 16;
/// For an agent that came later, or lost a piece.
const REPEAT_NS: u64 = 60 * clock::SECOND;

struct Cubins {
    modules: Map<u32, ()>,
    /// Whole copies that wait for their checksum. Asking for it in a module's callback can deadlock.
    copies: Vec<Vec<u8>>,
    /// By checksum, with when each is next to be sent.
    tables: Map<u64, (Sections<Vec<u8>>, u64)>,
    bytes: usize,
}

/// It is never held over a call to CUPTI, since a module's callback may hold the driver's locks.
static CUBINS: Mutex<Cubins> = Mutex::new(Cubins {
    modules: new_map(),
    copies: Vec::new(),
    tables: new_map(),
    bytes: 0,
});

/// Copies a module's cubin, if it is new and has a line table.
///
/// # Safety
/// The module must come from a callback that has not returned.
pub unsafe fn note(module: &Module) {
    let mut cubins = guard::lock(&CUBINS);
    if module.cubin.is_null()
        || cubins.modules.len() >= MAX_MODULES
        || cubins.modules.insert(module.id, ()).is_some()
    {
        return;
    }
    // SAFETY: by the caller's promise.
    let bytes = unsafe { std::slice::from_raw_parts(module.cubin, module.size) };
    let Some(sections) = cubin::sections(bytes) else {
        return;
    };
    if total(&sections) > cubin::MAX_BYTES || cubins.bytes + bytes.len() > MAX_BYTES {
        return process::debug(format_args!(
            "no room for the line table of a cubin of {} bytes",
            bytes.len()
        ));
    }
    cubins.bytes += bytes.len();
    cubins.copies.push(bytes.into());
}

fn total(sections: &Sections<impl AsRef<[u8]>>) -> usize {
    sections.iter().map(|section| section.as_ref().len()).sum()
}

/// A new session may number its modules anew, and a new agent has none of the tables.
pub fn start_again() {
    let mut cubins = guard::lock(&CUBINS);
    cubins.modules.clear();
    (cubins.tables.values_mut()).for_each(|(_, due_ns)| *due_ns = 0);
}

/// Adds a cubin's line table to the batch, if it has one that is due.
pub fn announce(tools: &Tools, checksum: u64, batch: &mut Batch) {
    identify_copies(tools);
    let (mut cubins, now) = (guard::lock(&CUBINS), clock::monotonic());
    let Some((sections, due_ns)) = cubins
        .tables
        .get_mut(&checksum)
        .filter(|(_, due_ns)| *due_ns <= now)
    else {
        return;
    };
    *due_ns = now + REPEAT_NS;
    let mut part = CubinPart {
        cubin: checksum,
        total: total(sections) as u32,
        ..CubinPart::default()
    };
    for (section, bytes) in sections.iter().enumerate() {
        part.section = section as u32;
        for piece in bytes.chunks(MAX_TEXT) {
            batch.add(|batch| batch.event(&part, piece));
            part.offset += piece.len() as u32;
        }
    }
}

fn identify_copies(tools: &Tools) {
    let copies = std::mem::take(&mut guard::lock(&CUBINS).copies);
    for copy in copies {
        let mut asked = Checksum {
            size: size_of::<Checksum>(),
            cubin_size: copy.len(),
            cubin: copy.as_ptr(),
            checksum: 0,
        };
        // SAFETY: the pointer and the size are those of the copy.
        let answered = tools.check("cuptiGetCubinCrc", unsafe {
            (tools.common.checksum)(&mut asked)
        });
        let mut cubins = guard::lock(&CUBINS);
        cubins.bytes -= copy.len();
        if let Some(sections) = cubin::sections(&copy)
            .filter(|_| answered.is_ok() && !cubins.tables.contains_key(&asked.checksum))
        {
            cubins.bytes += total(&sections);
            cubins
                .tables
                .insert(asked.checksum, (sections.map(Vec::from), 0));
        }
    }
}
