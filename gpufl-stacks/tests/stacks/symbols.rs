//! Names, lines and inlined frames.

use std::fs;
use std::path::Path;
use std::process::Command;

use gpufl_stacks::{Frame, Location, ObjectFile, Symbolizer, demangle};

use crate::harness::{build, copy, first_stack, names, run, scratch, source};

/// What the second frame of a program's first snapshot is called.
fn caller(program: &Path) -> Vec<Location> {
    Symbolizer::new()
        .symbolize(&first_stack(program, &["inlines"]).frames[1])
        .to_vec()
}

fn inlines() -> Vec<Location> {
    let text = fs::read_to_string(source("shapes.c")).unwrap();
    let location = |function: &str| {
        let line = text
            .lines()
            .position(|line| line.ends_with(&format!("// line: {function}")));
        Location {
            function: function.into(),
            file: Some(source("shapes.c").to_str().unwrap().into()),
            line: Some(line.unwrap() as u32 + 1),
            inlined: function != "with_inlines",
        }
    };
    ["inner_inline", "outer_inline", "with_inlines"]
        .map(location)
        .into()
}

fn objcopy(arguments: &[&str], directory: &Path) {
    run(Command::new("objcopy")
        .args(arguments)
        .current_dir(directory));
}

#[test]
fn dwarf_gives_lines_and_inlined_frames() {
    for flags in [&["-g"][..], &["-gdwarf-4", "-gz=zlib"], &["-g", "-flto"]] {
        assert_eq!(caller(&build("shapes.c", flags)), inlines(), "{flags:?}");
    }
    for change in [
        "--remove-section=.debug_aranges",
        "--compress-debug-sections=zstd",
    ] {
        let directory = scratch();
        objcopy(
            &[
                change,
                build("shapes.c", &["-g"]).to_str().unwrap(),
                "changed",
            ],
            directory.path(),
        );
        assert_eq!(
            caller(&directory.path().join("changed")),
            inlines(),
            "{change}"
        );
    }
}

#[test]
fn lines_agree_with_addr2line_at_every_address() {
    let path = build("shapes.c", &["-g"]);
    let leaf = first_stack(&path, &["inlines"]).frames.remove(0);
    let file = ObjectFile::open(&path).unwrap();
    let functions =
        ["main", "with_inlines", "snapshot", "thread_main"].map(|name| file.symbol(name).unwrap());
    let addresses = functions
        .iter()
        .flat_map(|symbol| symbol.address..symbol.address + symbol.size);
    let arguments = addresses.clone().map(|address| format!("{address:#x}"));
    let expected = run(Command::new("addr2line")
        .arg("-ie")
        .arg(&path)
        .args(arguments));
    let expected = expected
        .lines()
        .map(|line| line.split(" (").next().unwrap().to_owned());
    let mut symbolizer = Symbolizer::new();
    let ours = addresses.flat_map(|address| {
        let offset = file.offset_of(address).unwrap();
        symbolizer
            .symbolize(&Frame {
                offset,
                ..leaf.clone()
            })
            .to_vec()
    });
    let ours =
        ours.map(|location| format!("{}:{}", location.file.unwrap(), location.line.unwrap()));
    assert_eq!(Vec::from_iter(ours), Vec::from_iter(expected));
}

#[test]
fn a_stripped_program_is_named_by_offset_and_never_by_a_neighbour() {
    let stack = first_stack(&build("shapes.c", &["-s", "-rdynamic"]), &["inlines"]);
    let unknown = format!("shapes+{:#x}", stack.frames[1].offset);
    assert_eq!(names(&stack)[..3], ["snapshot", &unknown, "main"]);
}

#[test]
fn a_debug_link_is_followed_only_to_the_right_file() {
    for flags in [["-g", "-Wl,--build-id"], ["-g", "-Wl,--build-id=none"]] {
        let directory = scratch();
        let (directory, built) = (directory.path(), build("shapes.c", &flags));
        let (program, debug) = (directory.join("app"), directory.join(".debug/app.debug"));
        fs::create_dir(directory.join(".debug")).unwrap();
        let built = built.to_str().unwrap();
        objcopy(&["--only-keep-debug", built, ".debug/app.debug"], directory);
        objcopy(
            &[
                "--strip-all",
                "--add-gnu-debuglink=.debug/app.debug",
                built,
                "app",
            ],
            directory,
        );
        assert_eq!(caller(&program), inlines());

        copy(&build("shapes.c", &["-gdwarf-4", "-gz=zlib"]), &debug);
        assert!(caller(&program)[0].function.starts_with("app+0x"));
    }
}

#[test]
fn cpp_frames_are_qualified_and_have_no_parameters() {
    let path = build("names.cpp", &["-g"]);
    let functions = Vec::from_iter(caller(&path).into_iter().map(|location| location.function));
    assert_eq!(
        functions,
        [
            "model::Layer<float>::launch",
            "model::Layer<float>::forward"
        ]
    );

    let found = ObjectFile::open(&path)
        .unwrap()
        .symbols_with_prefix("_ZN5model5LayerIfE7forwardE");
    assert_eq!(
        Vec::from_iter(found.iter().map(|symbol| demangle(&symbol.name))),
        ["model::Layer<float>::forward(float)"]
    );
}

#[test]
fn symbols_sections_and_build_id_agree_with_binutils() {
    let path = build("shapes.c", &["-static", "-Wl,--no-eh-frame-hdr"]);
    let file = ObjectFile::open(&path).unwrap();
    let listing = run(Command::new("nm")
        .args(["--defined-only", "--extern-only"])
        .arg(&path));
    for line in listing.lines().step_by(20) {
        let [address, _, name] = Vec::from_iter(line.split(' '))[..] else {
            panic!("{line}")
        };
        assert_eq!(
            format!("{:016x}", file.symbol(name).unwrap().address),
            address,
            "{name}"
        );
    }
    assert_eq!(file.symbol("snapsho"), None);
    assert_eq!(file.dynamic_symbol("snapshot"), None);
    assert_eq!(file.symbols_with_prefix("site_").len(), 5);

    let trap = file.symbol("traps_at_entry").unwrap();
    let mut code = [0; 6];
    file.read_at(trap.offset.unwrap(), &mut code).unwrap();
    assert!(code.windows(2).any(|pair| pair == [0x0f, 0x0b]));
    assert_eq!(file.address_of(trap.offset.unwrap()), Some(trap.address));

    let headers = run(Command::new("readelf").arg("-WSn").arg(&path));
    let text = file.section(".text").unwrap();
    assert!(headers.contains(&format!(
        "{:016x} {:06x} {:06x}",
        text.address, text.offset, text.size
    )));
    let id = String::from_iter(
        file.build_id()
            .unwrap()
            .iter()
            .map(|byte| format!("{byte:02x}")),
    );
    assert!(headers.contains(&format!("Build ID: {id}\n")));
    assert_eq!(file.section(".bss"), None);
}

#[test]
fn demangling_covers_cpp_and_rust_and_leaves_the_rest() {
    for (mangled, readable) in [
        ("_Z6vecAddPKfPfi", "vecAdd(float const*, float*, int)"),
        ("_ZN4core3fmt5write17h0123456789abcdefE", "core::fmt::write"),
        ("_RNvCs1234_7mycrate3foo", "mycrate::foo"),
        ("triton_poi_fused_add_0", "triton_poi_fused_add_0"),
        ("f", "f"),
        ("_Z", "_Z"),
    ] {
        assert_eq!(demangle(mangled), readable);
    }
}

#[test]
fn demangling_is_bounded() {
    // Each parameter is a pair of the one before, so the text doubles 30 times.
    let digits = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ".chars();
    let doubling = String::from_iter(digits.take(30).map(|last| format!("S_IS{last}_S{last}_E")));
    let name = format!("_Z1f1pIiiE{doubling}");
    let cut = demangle(&name);
    assert!(cut.len() < 17_000 && cut.ends_with('…'), "{}", cut.len());

    // One is too deep, and the other makes the parser backtrack without end.
    for (piece, count) in [("P", 10_000), ("1aIL", 24)] {
        let name = format!("_Z1f{}", piece.repeat(count));
        assert_eq!(demangle(&name), name);
        assert_eq!(demangle("_Z1fv"), "f()");
    }
}
