//! libFuzzer targets. `GPUFL_FUZZ_TARGET` names the one to run, and `cargo xtask fuzz` runs them all.

#![no_main]

use std::sync::LazyLock;

use gpufl_abi::batch::{Kernel, MAX_TEXT, Prefix, Range, Reader};
use gpufl_stacks::python::{Version, line_number};
use gpufl_stacks::{AddressSpace, FileCache, parse_maps};

static TARGET: LazyLock<fn(&[u8])> =
    LazyLock::new(|| match std::env::var("GPUFL_FUZZ_TARGET").as_deref() {
        Ok("usdt_notes") => usdt_notes,
        Ok("usdt_arguments") => usdt_arguments,
        Ok("batches") => batches,
        Ok("line_tables") => line_tables,
        Ok("process_maps") => process_maps,
        other => panic!("GPUFL_FUZZ_TARGET names no target: {other:?}"),
    });

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| TARGET(bytes));

fn usdt_notes(bytes: &[u8]) {
    for probe in usdt::probes(bytes).unwrap_or_default() {
        assert!(probe.provider.len() + probe.name.len() <= 3 * bytes.len());
        usdt_arguments(probe.arguments.as_bytes());
    }
}

fn usdt_arguments(bytes: &[u8]) {
    let arguments = usdt::parse_arguments(&String::from_utf8_lossy(bytes));
    for argument in arguments.unwrap_or_default() {
        for value in [0, 1 << 63, u64::MAX] {
            let read = |_, size| {
                assert!((1..=8).contains(&size));
                Some(value)
            };
            argument.decode(|_| Some(value), read, |_| Some(value));
        }
    }
}

fn batches(bytes: &[u8]) {
    let Ok(reader) = Reader::new(bytes) else {
        return;
    };
    let records = Vec::from_iter(reader);
    assert!(records.len() <= bytes.len() / size_of::<Prefix>());
    assert!(records.iter().rev().skip(1).all(Result::is_ok));
    for record in records.into_iter().flatten() {
        assert!(record.text.len() <= MAX_TEXT);
        // A record that is long enough for a kernel is long enough for anything shorter.
        assert!(record.body::<Kernel>().is_err() || record.body::<Range>().is_ok());
    }
}

fn line_tables(bytes: &[u8]) {
    let Some((&[minor, a, b, c, d, e, f], table)) = bytes.split_first_chunk() else {
        return;
    };
    let version = Version {
        major: 3,
        minor: 10 + minor % 5,
        micro: 0,
    };
    let (first_line, instruction) = (i32::from_le_bytes([a, b, c, d]), i16::from_le_bytes([e, f]));
    let line = |table| line_number(version, table, first_line, instruction.into());
    // A table that was cut short may give no line, but never another.
    let (half, whole) = (line(&table[..table.len() / 2]), line(table));
    assert!(half.is_none() || half == whole);
}

fn process_maps(bytes: &[u8]) {
    // There is no process 0, so no path in the input is ever opened.
    let mut space = AddressSpace::new(0, &FileCache::new());
    for (time, record) in (0..).zip(parse_maps(bytes)) {
        let last = record.end - 1;
        space.map(time, record);
        assert!(space.find(time, last).is_some());
    }
}
