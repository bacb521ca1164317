//! What large libraries cost.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use gpufl_stacks::{FileCache, Registers, Symbolizer, Unwinder};

use crate::files::space_with;
use crate::harness::run;

const ADDRESSES_PER_FILE: u64 = 2000;

thread_local! {
    /// This thread's heap, now and at most. Other tests run beside it.
    static HEAP: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(bytes: isize) {
    let (now, peak) = HEAP.get();
    HEAP.set((now + bytes, peak.max(now + bytes)));
}

// SAFETY: every request goes unchanged to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The libraries in `GPUFL_TEST_LIBRARIES`, or else the Rust compiler's, which every checkout has.
fn libraries() -> Vec<PathBuf> {
    if let Some(list) = std::env::var_os("GPUFL_TEST_LIBRARIES") {
        return std::env::split_paths(&list).collect();
    }
    let sysroot = run(Command::new("rustc").args(["--print", "sysroot"]));
    let entries = fs::read_dir(Path::new(sysroot.trim()).join("lib")).unwrap();
    let paths = entries.map(|entry| entry.unwrap().path());
    paths
        .filter(|path| path.metadata().unwrap().len() > 10 << 20)
        .collect()
}

#[test]
fn large_libraries_are_named_in_little_memory() {
    let (mut unwinder, mut symbolizer) = (Unwinder::new(), Symbolizer::new());
    let mut all_named = 0;
    for path in libraries() {
        let space = space_with(&path, &FileCache::new());
        let file = space.open(space.find(0, 0).unwrap()).unwrap();
        let text = file.section(".text").unwrap();
        let (mut unwound, mut named, mut mangled, mut with_line) = (0, 0, 0, 0);
        let started = std::time::Instant::now();
        for index in 0..ADDRESSES_PER_FILE {
            // A stride that jumps about, as the frames of real stacks do.
            let ip =
                text.offset + text.size * (index * 617 % ADDRESSES_PER_FILE) / ADDRESSES_PER_FILE;
            // Two reads of the stack are enough for one step.
            let mut reads = [4096; 2].into_iter();
            let registers = Registers {
                ip,
                sp: 0,
                bp: 1024,
                link: Some(4096),
            };
            let stack = unwinder.unwind(&space, None, 0, registers, |_| reads.next());
            let locations = symbolizer.symbolize(&stack.frames[0]);
            let outer = locations.last().unwrap();
            unwound += u32::from(stack.frames.len() > 1);
            named += u32::from(!outer.function.contains("+0x"));
            mangled += u32::from(outer.function.starts_with("_Z"));
            with_line += u32::from(outer.line.is_some());
        }
        println!(
            "{}: {unwound} with a caller, {named} named, {mangled} left mangled, {with_line} with a line, \
            {:.1?}, peak heap so far {} KiB",
            path.display(),
            started.elapsed(),
            HEAP.get().1 >> 10,
        );
        all_named += named;
    }
    assert!(all_named > 1000, "{all_named}");
    assert!(HEAP.get().1 < 64 << 20, "{}", HEAP.get().1);
}
