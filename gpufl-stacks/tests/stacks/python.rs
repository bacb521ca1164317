//! Line tables, trampolines and merged stacks, against real interpreters.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use gpufl_stacks::python::{self, Step, Unsupported, Version};
use gpufl_stacks::{End, FileCache, Frame, ObjectFile, Registers, Unwinder};

use crate::files::space_with;
use crate::harness::{Program, build, names, run, scratch, source};
use crate::python_walker::Walker;
use crate::unwinding::addresses;

/// The arm64 guest has no 3.15.
const NEWEST_MINOR: u8 = if cfg!(target_arch = "aarch64") {
    14
} else {
    15
};

/// Each instruction's distance from the one after a trampoline's call, which starts with this byte, and
/// how much more than there the stack pointer is.
fn trampoline_instructions(after_call: u8) -> &'static [(i64, u32)] {
    match after_call {
        // `ldp`, `pop rbp`, or else `add rsp, 8`.
        0xfd => &[(-12, 16), (-8, 0), (-4, 0), (0, 0), (4, 16)],
        0x5d => &[(-6, 8), (-5, 0), (-2, 0), (0, 0), (1, 8)],
        _ => &[(-6, 8), (-2, 0), (0, 0), (4, 8)],
    }
}

pub struct Python {
    pub program: PathBuf,
    pub version: Version,
    pub free_threaded: bool,
    pub include: PathBuf,
    /// `libpython`, if the build has one.
    library: PathBuf,
}

/// The interpreters that `cargo xtask setup` installs, and any from the system and pyenv.
pub fn pythons() -> &'static [Python] {
    static PYTHONS: LazyLock<Vec<Python>> = LazyLock::new(|| {
        let tools = Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/tools/python");
        let pyenv = std::env::home_dir()
            .unwrap_or_default()
            .join(".pyenv/versions");
        let prefixes = [tools, pyenv].into_iter().flat_map(fs::read_dir).flatten();
        let prefixes = prefixes
            .map(|entry| entry.unwrap().path())
            .chain(["/usr".into()]);
        let pythons =
            Vec::from_iter(prefixes.filter_map(|prefix| probe(prefix.join("bin/python3"))));
        let default_builds = (10..=NEWEST_MINOR).map(|minor| (minor, false));
        for build @ (minor, free_threaded) in default_builds.chain([(13, true), (14, true)]) {
            let flags = if free_threaded { "t" } else { "" };
            assert!(
                (pythons.iter()).any(|it| (it.version.minor, it.free_threaded) == build),
                "Python 3.{minor}{flags} is missing: run `cargo xtask setup`"
            );
        }
        pythons
    });
    &PYTHONS
}

fn probe(program: PathBuf) -> Option<Python> {
    let script = "import sys, sysconfig as s; v = s.get_config_var; print(*sys.version_info[1:3], \
        s.get_path('include'), v('LIBDIR') + '/' + v('INSTSONAME'), sys.abiflags, sep='\\n')";
    let output = String::from_utf8(
        Command::new(&program)
            .args(["-c", script])
            .output()
            .ok()?
            .stdout,
    )
    .ok()?;
    let [minor, micro, include, library, flags @ ("" | "t")] = Vec::from_iter(output.lines())[..]
    else {
        return None;
    };
    let (minor, micro) = (minor.parse().ok()?, micro.parse().ok()?);
    (10..=NEWEST_MINOR).contains(&minor).then(|| Python {
        program,
        version: Version {
            major: 3,
            minor,
            micro,
        },
        free_threaded: flags == "t",
        include: include.into(),
        library: library.into(),
    })
}

/// Runs `frames.py`, which writes what Python sees to `expected` before each stop.
pub fn start(program: &Path, options: &[&str], expected: &Path) -> Program {
    let paths = [
        source("frames.py"),
        build("extension.c", &["-shared", "-fPIC"]),
        expected.into(),
    ];
    let arguments = paths.each_ref().map(|path| path.to_str().unwrap());
    Program::start(program, &[options, &arguments].concat())
}

#[test]
fn line_tables_agree_with_co_lines() {
    for python in pythons() {
        let dump = run(Command::new(&python.program).arg(source("line_tables.py")));
        assert!(dump.lines().count() > 200);
        for code in dump.lines() {
            let mut fields = code.split(' ');
            let first_line: i32 = fields.next().unwrap().parse().unwrap();
            let hex = fields.next().unwrap();
            let table = Vec::from_iter(
                (1..hex.len())
                    .step_by(2)
                    .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()),
            );
            let line_at = |offset| python::line_number(python.version, &table, first_line, offset);
            let mut last_end = 0;
            for range in fields {
                let [start, end, line] = Vec::from_iter(range.split(':'))[..] else {
                    panic!("{range}")
                };
                last_end = end.parse().unwrap();
                let lines = [line_at(start.parse().unwrap()), line_at(last_end - 2)];
                assert_eq!(
                    lines,
                    [line.parse().ok(); 2],
                    "{range} in {:?}",
                    python.program
                );
            }
            assert_eq!(
                (line_at(-2), line_at(last_end)),
                (Some(first_line as u32), None)
            );
        }
    }
}

/// Checks every stop of `frames.py` against Python's own frames.
fn check_frames(path: &Path) {
    let directory = scratch();
    let expected = directory.path().join("expected");
    let mut program = start(path, &[], &expected);
    for stop in 0..5 {
        let snapshot = program.snapshot().unwrap();
        let space = program.space(&FileCache::new());
        let interpreter = python::detect(&space, 0).unwrap().unwrap();
        let walker = Walker {
            memory: program.memory(),
            interpreter: &interpreter,
        };
        let frames = walker.frames(&snapshot);
        let described = Vec::from_iter(frames.iter().map(|frame| walker.describe(frame)));
        assert_eq!(
            described.join("\n"),
            fs::read_to_string(&expected).unwrap(),
            "{path:?}"
        );

        let stack = snapshot.unwind(&space);
        let native = names(&stack);
        assert_eq!(stack.end, End::Root, "{path:?}: {native:?}");
        if stop > 0 {
            continue;
        }
        let merged = |native_len: usize, end, python_len: usize| {
            let cut = python_len < frames.len();
            let steps = python::interleave(
                Some(&interpreter),
                &stack.frames[..native_len],
                end,
                &frames[..python_len],
                cut,
            );
            let shown = steps.iter().filter_map(|step| match *step {
                Step::Python(index) => described[index].split(' ').next(),
                Step::Native(index) => {
                    Some(&*native[index]).filter(|name| ["call_back", "snapshot"].contains(name))
                }
                Step::Interpreter(_) => None,
                Step::Truncated => Some("[truncated]"),
                Step::Failed => Some("[failed]"),
            });
            Vec::from_iter(shown).join(" ")
        };
        let (all, call_back) = (
            native.len(),
            native.iter().position(|name| name == "call_back").unwrap(),
        );
        assert_eq!(
            merged(all, End::Root, 4),
            "<module> calls_native call_back called_back stop snapshot"
        );
        assert_eq!(
            merged(call_back, End::Failed, 4),
            "<module> calls_native [failed] called_back stop snapshot"
        );
        assert_eq!(
            merged(1, End::Truncated, 4),
            "<module> calls_native called_back stop [truncated] snapshot"
        );
        assert_eq!(
            merged(all, End::Root, 3),
            "[truncated] calls_native call_back called_back stop snapshot"
        );
        assert_eq!(
            merged(all, End::Root, 1),
            "call_back [truncated] stop snapshot"
        );

        let steps =
            python::interleave(Some(&interpreter), &stack.frames, End::Root, &frames, false);
        for pair in steps
            .windows(2)
            .filter(|pair| matches!(pair[1], Step::Python(_)))
        {
            assert!(
                matches!(pair[0], Step::Python(_) | Step::Interpreter(_)),
                "{path:?}: {steps:?}"
            );
        }
    }
    assert!(program.snapshot().is_none());
}

#[test]
fn frames_agree_with_pythons_own_and_interleave() {
    for python in pythons() {
        check_frames(&python.program);
    }
}

#[test]
fn a_perf_trampoline_is_crossed_from_each_of_its_instructions() {
    for python in pythons().iter().filter(|python| python.version.minor >= 12) {
        let directory = scratch();
        let mut program = start(
            &python.program,
            &["-Xperf"],
            &directory.path().join("expected"),
        );
        let snapshot = program.snapshot().unwrap();
        fs::remove_file(format!("/tmp/perf-{}.map", program.pid())).unwrap();
        let space = program.space(&FileCache::new());
        let interpreter = python::detect(&space, 0).unwrap();
        // As if the stack had been taken with its pointer `above` bytes higher.
        let unwind = |ip, above: u32, bp, link| {
            let registers = Registers {
                ip,
                sp: snapshot.registers.sp + u64::from(above),
                bp,
                link,
            };
            let memory = |slot| snapshot.slot(above + slot);
            Unwinder::new().unwind(&space, interpreter.as_ref(), 0, registers, memory)
        };
        let whole = unwind(snapshot.registers.ip, 0, snapshot.registers.bp, None);
        assert_eq!(whole.end, End::Root, "{:?}", python.program);
        assert!(whole.frames.iter().all(|frame| frame.module.is_some()));

        // A trampoline leaves a gap between its callee's part of the stack and its caller's.
        let is_apart = |pair: &[Frame]| pair[0].stack.end != pair[1].stack.start;
        let callee = whole.frames.windows(2).position(is_apart).unwrap();
        let inside = whole.frames[callee].stack.end;
        // The callee's return address is the last value that was read below the trampoline.
        let check = whole
            .checks
            .iter()
            .rfind(|it| it.slot < inside && !it.relative);
        let after_call = check.unwrap().expected;
        let saved = snapshot.slot(inside).unwrap();
        let mut code = [0];
        program
            .memory()
            .read_exact_at(&mut code, after_call)
            .unwrap();
        for &(distance, more) in trampoline_instructions(code[0]) {
            let ip = after_call.wrapping_add_signed(distance);
            let stack = unwind(ip, inside + more, saved, snapshot.slot(inside + 8));
            // Later callers may need a register that only the dropped frames had saved.
            assert_eq!(addresses(&stack)[..2], addresses(&whole)[callee + 1..][..2]);
        }
    }
}

#[test]
fn a_program_that_embeds_libpython_has_its_own_copy_of_the_code_type() {
    let is_shared =
        |python: &&Python| ObjectFile::open(&python.library).is_ok() && python.include.exists();
    let python = pythons()
        .iter()
        .rfind(is_shared)
        .expect("no Python has a shared library");
    let search = format!("-Wl,-rpath,{}", python.library.parent().unwrap().display());
    let program = build(
        "embed.c",
        &[
            "-I",
            python.include.to_str().unwrap(),
            python.library.to_str().unwrap(),
            &search,
        ],
    );
    assert!(
        ObjectFile::open(&program)
            .unwrap()
            .dynamic_symbol("PyCode_Type")
            .is_some()
    );
    check_frames(&program);
}

#[test]
fn what_is_not_supported_says_why() {
    let version = |minor| Version {
        major: 3,
        minor,
        micro: 0,
    };
    let cookie = "char _PyRuntime[999] = \"xdebugpy";
    for (variables, expected) in [
        (String::new(), Unsupported::TooOld),
        (
            "int Py_Version = 0x031000f0;".into(),
            Unsupported::Version(version(16)),
        ),
        (
            "int Py_Version = 0x030e00b1;".into(),
            Unsupported::PreRelease(version(14)),
        ),
        (
            "int PyErr_SetInterruptEx, PyType_GetName;".into(),
            Unsupported::PreRelease(version(11)),
        ),
        (
            "int PyErr_SetInterruptEx, _Py_NegativeRefcount;".into(),
            Unsupported::DebugBuild(version(10)),
        ),
        (
            "int Py_Version = 0x030c00f0;".into(),
            Unsupported::Unreadable("_PyRuntime"),
        ),
        (
            format!("int Py_Version = 0x030e00f0; {cookie}version.\\1\";"),
            Unsupported::Unreadable("_Py_DebugOffsets"),
        ),
        (
            "int Py_Version = 0x030d00f0; char _PyRuntime[999] = {1};".into(),
            Unsupported::Unreadable("_Py_DebugOffsets"),
        ),
    ] {
        let directory = scratch();
        fs::write(
            directory.path().join("fake.c"),
            format!("void Py_GetVersion(void) {{}} {variables}"),
        )
        .unwrap();
        run(Command::new("gcc")
            .args(["-shared", "-fPIC", "fake.c", "-o", "libpython.so"])
            .current_dir(&directory));
        let space = space_with(&directory.path().join("libpython.so"), &FileCache::new());
        assert_eq!(python::detect(&space, 0), Err(expected));
    }
    assert_eq!(
        python::detect(
            &space_with(&build("shapes.c", &["-g"]), &FileCache::new()),
            0
        ),
        Ok(None)
    );
}

#[test]
fn strings_of_each_width_are_decoded() {
    assert_eq!(python::decode_string(1, b"caf\xe9"), "café");
    assert_eq!(
        python::decode_string(2, b"\x4d\x52\x80\xdc\x41"),
        "前\u{fffd}"
    );
    assert_eq!(
        python::decode_string(4, b"\x0d\xf4\x01\x00\xff\xff\xff\xff"),
        "🐍\u{fffd}"
    );
    assert_eq!(python::decode_string(0, b"abc"), "\u{fffd}");
}
