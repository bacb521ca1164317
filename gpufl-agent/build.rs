//! Builds the eBPF object and the shim, which the binary embeds.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

const INSTALL_LINKER: &str = "cargo install bpf-linker --version 0.10.3 --locked";

fn main() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("the crate is in a workspace");
    for input in [
        "gpufl-ebpf",
        "gpufl-abi",
        "gpufl-cupti-shim",
        "cupti-sys",
        "usdt/src",
        "Cargo.toml",
    ] {
        println!("cargo::rerun-if-changed={}", root.join(input).display());
    }
    if let Err(error) = build(root) {
        println!("cargo::error={error}");
    }
}

fn build(root: &Path) -> Result<(), String> {
    check_tools()?;
    // The outer cargo holds the lock of its own folder. All its profiles share this one.
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let target = out.ancestors().nth(4).unwrap_or(&out).join("embedded");

    let mut ebpf = cargo(&root.join("gpufl-ebpf"), &target);
    let variable = |name| env::var(name).unwrap_or_default();
    ebpf.env("AYA_BPF_TARGET_ARCH", variable("CARGO_CFG_TARGET_ARCH"));
    // This lets the stable toolchain build `core` for the BPF target.
    run(
        ebpf.arg("--release").env("RUSTC_BOOTSTRAP", "1"),
        "the eBPF programs",
    )?;
    let (mut shim, mut built) = (cargo(root, &target), PathBuf::new());
    if variable("TARGET") != variable("HOST") {
        shim.args(["--target", &variable("TARGET")]);
        built.push(variable("TARGET"));
    }
    run(
        shim.args(["--profile", "shim", "-p", "gpufl-cupti-shim"]),
        "the shim",
    )?;

    for (from, to) in [
        ("bpfel-unknown-none/release/gpufl-ebpf".into(), "ebpf.o"),
        (built.join("shim/libgpufl_cupti_shim.so"), "shim.so"),
    ] {
        std::fs::copy(target.join(&from), out.join(to))
            .map_err(|error| format!("cannot copy {}: {error}", from.display()))?;
    }
    Ok(())
}

fn check_tools() -> Result<(), String> {
    if Command::new("bpf-linker")
        .arg("--version")
        .stdout(Stdio::null())
        .status()
        .is_err()
    {
        return Err(format!(
            "bpf-linker is missing. Install it with: {INSTALL_LINKER}"
        ));
    }
    let rustc = env::var_os("RUSTC").unwrap_or("rustc".into());
    let sysroot = Command::new(rustc)
        .args(["--print", "sysroot"])
        .output()
        .map_err(|error| error.to_string())?;
    let sources = Path::new(String::from_utf8_lossy(&sysroot.stdout).trim())
        .join("lib/rustlib/src/rust/library");
    if !sources.exists() && env::var_os("__CARGO_TESTS_ONLY_SRC_ROOT").is_none() {
        return Err(
            "Rust's library sources are missing. Install them with: rustup component add rust-src"
                .into(),
        );
    }
    Ok(())
}

/// A cargo that inherits none of the outer build's flags, which are meant for other code.
fn cargo(folder: &Path, target: &Path) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    command
        .current_dir(folder)
        .args(["build", "--target-dir"])
        .arg(target)
        .stdout(Stdio::null());
    for (key, _) in env::vars_os() {
        let name = key.to_string_lossy();
        let prefixes = [
            "CARGO_CFG_",
            "CARGO_BUILD_TARGET",
            "CARGO_UNSTABLE_",
            "CARGO_RESOLVER_",
            "CARGO_ENCODED_",
            "RUSTFLAGS",
            "RUSTC_BOOTSTRAP",
            "RUSTC_WORKSPACE_WRAPPER",
        ];
        if prefixes.iter().any(|prefix| name.starts_with(prefix)) {
            command.env_remove(key);
        }
    }
    command
}

fn run(command: &mut Command, what: &str) -> Result<(), String> {
    match command.status() {
        Ok(status) if status.success() => Ok(()),
        Ok(_) => {
            println!("cargo::error=building {what} failed; the compiler's messages follow");
            // Cargo shows those only if the script fails.
            std::process::exit(1)
        }
        Err(error) => Err(format!("cannot run cargo to build {what}: {error}")),
    }
}
