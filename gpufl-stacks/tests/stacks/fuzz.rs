//! Damaged files, stacks, line tables and maps. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` turn these
//! quick, seeded runs into long ones.

use std::fs;
use std::sync::{LazyLock, Mutex};

use gpufl_stacks::python::{self, Step, Version};
use gpufl_stacks::{
    AddressSpace, FileCache, Frame, MAX_FRAMES, ObjectFile, Registers, Symbolizer, Unwinder,
    demangle, parse_maps,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::files::space_with;
use crate::harness::{Program, Snapshot, build, scratch};
use crate::unwinding::{addresses, passes};

pub fn config(cases: u32) -> ProptestConfig {
    proptest::test_runner::contextualize_config(ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })
}

/// A sound file, and the parts of it that get parsed.
struct Original {
    bytes: Vec<u8>,
    parts: Vec<(usize, usize)>,
}

static ORIGINALS: LazyLock<[Original; 3]> = LazyLock::new(|| {
    let builds = [
        &["-g"][..],
        &["-gdwarf-4", "-gz=zlib"],
        &["-g", "-flto", "-Wl,--no-eh-frame-hdr"],
    ];
    builds.map(|flags| {
        let bytes = fs::read(build("shapes.c", flags)).unwrap();
        let file = ObjectFile::from_bytes(bytes.clone()).unwrap();
        let names = ".eh_frame .eh_frame_hdr .note.gnu.build-id .symtab .strtab .dynsym .shstrtab \
            .debug_info .debug_abbrev .debug_line .debug_aranges .debug_rnglists .debug_ranges";
        let sections = names.split(' ').filter_map(|name| file.section(name));
        let mut parts = Vec::from_iter(
            sections.map(|section| (section.offset as usize, section.size as usize)),
        );
        // The file header, the program headers and the section headers.
        parts.extend([(0, 64), (64, 700), (bytes.len() - 2400, 2400)]);
        Original { bytes, parts }
    })
});

/// Real stacks of one process, which all stop at one instruction.
static THREADS: LazyLock<(AddressSpace, Vec<Snapshot>)> = LazyLock::new(|| {
    let mut program = Program::start(&build("shapes.c", &["-g"]), &["threads"]);
    let mut snapshots = Vec::from_iter((0..5).map(|_| program.snapshot().unwrap()));
    snapshots
        .iter_mut()
        .for_each(|snapshot| snapshot.bytes.truncate(4096));
    (program.space(&FileCache::new()), snapshots)
});

fn damage() -> impl Strategy<Value = Vec<u8>> {
    let edges = [
        0,
        1,
        0x7fff_ffff,
        0xffff_ffff,
        1 << 63,
        u64::MAX >> 1,
        u64::MAX - 7,
        u64::MAX,
    ];
    prop_oneof![
        4 => vec(any::<u8>(), 1..3),
        2 => (select(edges.to_vec()), 1..=8usize).prop_map(|(edge, len)| edge.to_le_bytes()[..len].to_vec()),
        1 => Just([&[0xff; 9][..], &[1]].concat()),
    ]
}

fn overwrite(bytes: &mut [u8], at: usize, damage: &[u8]) {
    bytes[at..]
        .iter_mut()
        .zip(damage)
        .for_each(|(byte, new)| *byte = *new);
}

proptest! {
    #![proptest_config(config(400))]

    #[test]
    fn damaged_elf_files(
        original in 0..3usize,
        changes in vec((any::<Index>(), any::<Index>(), damage()), 1..8),
        cut in prop::option::weighted(0.05, any::<Index>()),
        stack in vec(0x1000..0x1900u64, 32),
    ) {
        let Original { bytes, parts } = &ORIGINALS[original];
        let mut bytes = bytes.clone();
        for (part, at, damage) in changes {
            let (start, len) = part.get(parts);
            overwrite(&mut bytes, start + at.index(*len), &damage);
        }
        bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len())));
        let directory = scratch();
        let path = directory.path().join("damaged");
        fs::write(&path, bytes).unwrap();

        let space = space_with(&path, &FileCache::new());
        if let Some(file) = space.open(space.find(0, 0).unwrap()) {
            prop_assert!(file.symbols_with_prefix("s").iter().all(|symbol| symbol.name.starts_with('s')));
        }
        prop_assert_eq!(python::detect(&space, 0), Ok(None));
        let (mut unwinder, mut symbolizer) = (Unwinder::new(), Symbolizer::new());
        for &ip in &stack {
            let registers = Registers { ip, sp: 0x1000, bp: 0x1040, link: Some(stack[0]) };
            let frames = unwinder.unwind(&space, None, 0, registers, |slot| stack.get(slot as usize / 8).copied()).frames;
            prop_assert!((1..=MAX_FRAMES).contains(&frames.len()));
            let locations = symbolizer.symbolize(&frames[0]);
            prop_assert!(!locations.last().unwrap().inlined);
            prop_assert!(locations.iter().all(|location| !location.function.is_empty()));
        }
    }

    /// The two promises that eBPF relies on.
    #[test]
    fn damaged_stacks(
        which in 0..5usize,
        shift in 0..1u64 << 20,
        changes in vec((any::<Index>(), any::<bool>(), prop_oneof![0..64u64, any::<u64>()]), 0..4),
    ) {
        static UNWINDER: LazyLock<Mutex<Unwinder>> = LazyLock::new(Mutex::default);
        let (space, snapshots) = &*THREADS;
        let unwind = |snapshot: &Snapshot| UNWINDER.lock().unwrap().unwind(space, None, 0, snapshot.registers, |slot| snapshot.slot(slot));
        let known = unwind(&snapshots[which]);

        // Move the stack, with what points into it, and then change some of it.
        let mut other = snapshots[which].clone();
        let old_stack = other.registers.sp..other.registers.sp + 4096;
        let moved = |value: u64| if old_stack.contains(&value) { value + shift } else { value };
        other.registers = Registers { sp: old_stack.start + shift, bp: moved(other.registers.bp), ..other.registers };
        for word in other.bytes.as_chunks_mut().0 {
            *word = moved(u64::from_le_bytes(*word)).to_le_bytes();
        }
        prop_assert!(passes(&other, &known.checks));
        for (place, is_checked, difference) in changes {
            let slot = if is_checked { place.get(&known.checks).slot } else { place.index(256) as u32 * 8 };
            match other.slot(slot) {
                Some(value) => overwrite(&mut other.bytes, slot as usize, &value.wrapping_add(difference).to_le_bytes()),
                None => other.registers.bp = other.registers.bp.wrapping_add(difference),
            }
        }

        let stack = unwind(&other);
        if passes(&other, &known.checks) {
            prop_assert_eq!((addresses(&stack), stack.end), (addresses(&known), known.end));
        } else {
            let (ours, theirs) = known.checks.iter().zip(&stack.checks).find(|(ours, theirs)| ours != theirs).unwrap();
            prop_assert_eq!((ours.slot, ours.relative), (theirs.slot, theirs.relative));
        }
    }

    #[test]
    fn any_line_table(minor in 10..=11u8, table in vec(any::<u8>(), 0..64), first_line: i32, instruction in -4..600) {
        let line = |table| python::line_number(Version { major: 3, minor, micro: 0 }, table, first_line, instruction);
        // A table that was cut short may give no line, but never another.
        let half = line(&table[..table.len() / 2]);
        prop_assert!(half == line(&table) || half.is_none());
    }

    #[test]
    fn any_maps_text(changes in vec((any::<Index>(), select(b" -:\nxf0\xff".to_vec()), 1..20usize), 0..6)) {
        let mut text = b"7f00-7fff r-xp 00001000 fe:01 42 /missing/a b\n1000-2000 rwxp 0 00:00 0\n".to_vec();
        for (at, byte, count) in changes {
            let at = at.index(text.len());
            text.splice(at..=at, vec![byte; count]);
        }
        let mut space = AddressSpace::new(0, &FileCache::new());
        for (time, record) in (0..).zip(parse_maps(&text)) {
            let last = record.end - 1;
            space.map(time, record);
            prop_assert!(space.find(time, last).is_some());
        }
    }

    #[test]
    fn any_anchors(anchors in vec(prop_oneof![Just(0), 0..2000u32, any::<u32>()], 0..12), kept in 0..8usize, cut: bool) {
        let (space, snapshots) = &*THREADS;
        let stack = snapshots[3].unwind(space);
        let native: &[Frame] = &stack.frames[..kept];
        let frames = Vec::from_iter(anchors.iter().map(|&anchor| gpufl_abi::python::Frame { anchor, ..Default::default() }));
        let steps = python::interleave(None, native, stack.end, &frames, cut);
        let in_order = |step: fn(usize) -> Step, count: usize| {
            let expected = Vec::from_iter((0..count).rev().map(step));
            steps.iter().filter(|step| expected.contains(step)).eq(&expected)
        };
        prop_assert!(in_order(Step::Native, kept) && in_order(Step::Python, frames.len()));
        prop_assert_eq!(steps.len(), kept + frames.len() + usize::from(cut));
    }

    #[test]
    fn any_mangled_name(name in "_[ZR]([NIEPKRSTFLXDJZ_0-3aivlcp]|3foo|S_|T_|cv|sr|Ul|Dp){0,60}") {
        prop_assert!((1..17_000).contains(&demangle(&name).len()));
    }
}
