//! Runs the fuzz targets of `xtask/fuzz`, all at once.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command};

use anyhow::{Context, Result, ensure};

use crate::shell::{Run, cargo, command, root};
use crate::{setup, steps};

/// What cargo-fuzz passes, less the sanitizer that would need a nightly compiler.
const COVERAGE: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares -Ccodegen-units=1";
/// Naming the target keeps those flags from build scripts.
const TRIPLE: &str = "x86_64-unknown-linux-gnu";

/// A cargo for the fuzz targets' package, which is outside the workspace.
pub fn fuzz_cargo() -> Command {
    let mut cargo = cargo();
    cargo
        .current_dir(root().join("xtask/fuzz"))
        .env("CARGO_TARGET_DIR", root().join("target/fuzz"));
    cargo
}

pub fn run(seconds: u32) -> Result<()> {
    setup::for_fuzzing()?;
    fuzz_cargo()
        .args(["build", "--target", TRIPLE])
        .env("RUSTFLAGS", COVERAGE)
        .run()?;
    let folder = root().join("target/fuzz");
    let mut running = Vec::new();
    for (target, seed) in seeds(&folder)? {
        running.push((target, start(&folder, target, &seed, seconds)?));
    }
    let outcomes = running.into_iter().map(|(target, mut fuzzer)| {
        let (status, log) = (fuzzer.wait()?, folder.join(target).join("log"));
        ensure!(status.success(), "{target} failed: see {}", log.display());
        let log = String::from_utf8_lossy(&fs::read(log)?).into_owned();
        println!("{target}: {}", log.lines().last().unwrap_or_default());
        Ok(())
    });
    steps::all_passed(outcomes.collect())
}

/// Each target, and a sound input to start from.
fn seeds(folder: &Path) -> Result<[(&'static str, Vec<u8>); 5]> {
    let library = folder.join("probe.so");
    command("gcc")
        .args([
            "-shared",
            "-nostdlib",
            "-s",
            "-Wl,-z,noseparate-code,-z,norelro",
        ])
        .args(["xtask/fuzz/probe.s", "-o"])
        .arg(&library)
        .run()?;
    let arguments = b"8@%rdi -4@-20(%rbp,%rax,4) 2@$7 8@counter+8(%rip) 8f@%xmm0";
    let batch = [&[1][..], &[0; 23], &[1, 0, 8, 0, 5], &[0; 19]].concat();
    Ok([
        ("usdt_notes", fs::read(library)?),
        ("usdt_arguments", arguments.into()),
        ("batches", batch),
        (
            "line_tables",
            b"\x01\x01\0\0\0\x04\0\xf0\x03\x01\x01\x01\xd8\x04\x09".into(),
        ),
        (
            "process_maps",
            b"7f00-7fff r-xp 00001000 fe:01 42 /a b (deleted)\n".into(),
        ),
    ])
}

fn start(folder: &Path, target: &str, seed: &[u8], seconds: u32) -> Result<Child> {
    let own = folder.join(target);
    fs::create_dir_all(own.join("corpus"))?;
    fs::write(own.join("corpus/seed"), seed)?;
    command(folder.join(TRIPLE).join("debug/gpufl-fuzz"))
        .current_dir(&own)
        .env("GPUFL_FUZZ_TARGET", target)
        .args(["corpus", "-timeout=30", "-malloc_limit_mb=64"])
        .arg(format!("-max_total_time={seconds}"))
        .stderr(File::create(own.join("log"))?)
        .spawn()
        .context("cannot start the fuzzer")
}
