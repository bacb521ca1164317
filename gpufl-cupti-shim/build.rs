//! Linker flags that the shim's probes and threads depend on.

use std::process::Command;

const SEPARATE_SEGMENTS: &str = "-Wl,-z,separate-loadable-segments";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // CUPTI and NVTX keep pointers into the library, and its thread never ends.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    // lld packs segments into shared file pages, and the kernel then raises the wrong copy of a
    // semaphore. Other linkers neither need the flag nor know it.
    if linker_accepts(SEPARATE_SEGMENTS) {
        println!("cargo::rustc-link-arg-cdylib={SEPARATE_SEGMENTS}");
    }
}

/// Links an empty library as cargo will link ours, with `flag` and with warnings as errors.
fn linker_accepts(flag: &str) -> bool {
    let variable = |name| std::env::var(name).unwrap_or_default();
    let mut rustc = Command::new(variable("RUSTC"));
    rustc
        .args(["-", "--crate-type=cdylib", "--crate-name=empty"])
        .args(["--target", &variable("TARGET")])
        .args(["--out-dir", &variable("OUT_DIR")])
        .args(variable("CARGO_ENCODED_RUSTFLAGS").split_terminator('\x1f'))
        .arg(format!("-Clink-args=-Wl,--fatal-warnings {flag}"));
    if let Ok(linker) = std::env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    // `output` gives the child an empty stdin, which is the crate's source.
    rustc.output().is_ok_and(|output| output.status.success())
}
