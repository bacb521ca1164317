//! Layouts, against the headers of real interpreters.

use std::collections::BTreeMap;
use std::process::Command;

use gpufl_abi::python::{TLBC_BEFORE_INSTRUCTIONS, TLBC_ENTRIES};
use gpufl_stacks::python::{self, Interpreter, Version};
use gpufl_stacks::{AddressSpace, FileCache};

use crate::files::space_with;
use crate::harness::{build, run, scratch};
use crate::python::{Python, pythons, start};

/// Compares the interpreter in `space` with what its headers give under these compiler flags.
fn check_layout(python: &Python, flags: &[&str], space: &AddressSpace) {
    let printed = run(&mut Command::new(build("python_layout.c", flags)));
    let pairs = printed.lines().map(|line| line.split_once(' ').unwrap());
    let mut headers =
        BTreeMap::from_iter(pairs.map(|(name, value)| (name, value.parse::<u64>().unwrap())));
    assert_eq!(headers.remove("string_bits"), Some(0x7c));

    let Interpreter {
        version,
        layout,
        bias,
        ..
    } = python::detect(space, 0).unwrap().unwrap();
    let micro = headers
        .remove("micro")
        .filter(|_| version.minor > 10)
        .unwrap_or(0);
    assert_eq!(
        version,
        Version {
            micro: micro as u8,
            ..python.version
        }
    );
    let runtime = space.mappings(0).find_map(|mapping| {
        space
            .open(mapping)?
            .symbol("_PyRuntime")
            .filter(|_| mapping.start >= bias)
    });
    let head = bias + runtime.unwrap().address + headers.remove("runtime_interpreters").unwrap();
    assert_eq!(layout.interpreters_address, head);
    if layout.frame_tlbc_index != 0 {
        assert_eq!(headers.remove("tlbc_entries"), Some(TLBC_ENTRIES));
        assert_eq!(
            headers.remove("tlbc_before"),
            Some(TLBC_BEFORE_INSTRUCTIONS.into())
        );
    }

    // A field that a version lacks must be zero.
    let debug = format!("{layout:?}");
    let fields = debug.trim_start_matches("Layout { ").trim_end_matches(" }");
    for field in fields.split(", ") {
        let (name, value) = field.split_once(": ").unwrap();
        if !name.ends_with("_address") && name != "style" {
            let expected = headers.remove(name).unwrap_or(0);
            assert_eq!(value.parse(), Ok(expected), "{name} with {flags:?}");
        }
    }
    assert_eq!(headers, BTreeMap::new());
}

/// Each interpreter that has headers, and the flag that finds them.
fn with_headers() -> impl Iterator<Item = (&'static Python, String)> {
    pythons().iter().filter_map(|python| {
        let header = python.include.join("Python.h").canonicalize().ok()?;
        Some((python, format!("-I{}", header.parent()?.display())))
    })
}

#[test]
fn layouts_agree_with_each_interpreters_headers() {
    for (python, include) in with_headers() {
        let directory = scratch();
        let mut program = start(&python.program, &[], &directory.path().join("expected"));
        program.snapshot().unwrap();
        check_layout(python, &[&include], &program.space(&FileCache::new()));
    }
}

/// Both builds of a version have the same headers, so this covers one that is not installed.
#[test]
fn free_threaded_layouts_agree_with_the_default_builds_headers() {
    let is_recent = |python: &Python| python.version.minor >= 14 && !python.free_threaded;
    for (python, include) in with_headers().filter(|(python, _)| is_recent(python)) {
        let flags = [&include, "-DPy_GIL_DISABLED=1", "-shared", "-fPIC"];
        let library = build("python_runtime.c", &flags);
        check_layout(
            python,
            &flags[..2],
            &space_with(&library, &FileCache::new()),
        );
    }
}
