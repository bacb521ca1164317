//! The built library: what it needs, what it exports, and what preloading it does to a program.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// The shim as it ships. Cargo builds no `cdylib` for tests, so this does, where the agent's build
/// does.
static SHIM: LazyLock<PathBuf> = LazyLock::new(|| {
    let test = std::env::current_exe().unwrap();
    let target = test.ancestors().nth(3).unwrap().join("embedded");
    let mut cargo = Command::new(env!("CARGO"));
    cargo
        .args(["build", "--quiet", "--profile=shim", "--target-dir"])
        .arg(&target);
    // Features that other crates ask for must not reach it.
    cargo
        .env_remove("RUSTC_BOOTSTRAP")
        .env_remove("CARGO_RESOLVER_FEATURE_UNIFICATION");
    assert!(cargo.status().unwrap().success());
    target.join("shim/libgpufl_cupti_shim.so")
});

/// Runs a command that must succeed in silence on stderr, and gives its stdout.
fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "", "{command:?}");
    assert!(output.status.success(), "{command:?}: {}", output.status);
    String::from_utf8(output.stdout).unwrap()
}

fn readelf(option: &str) -> String {
    output(Command::new("readelf").args(["--wide", option]).arg(&*SHIM))
}

fn compile(file: &Path, source: &str, flags: &[&str]) {
    std::fs::write(file.with_extension("c"), source).unwrap();
    let mut cc = Command::new("cc");
    output(
        cc.arg(file.with_extension("c"))
            .arg("-o")
            .arg(file)
            .args(flags),
    );
}

#[test]
fn it_needs_only_glibc_2_28() {
    let dynamic = readelf("--dynamic");
    let needed = dynamic.lines().filter(|line| line.contains("(NEEDED)"));
    let mut needed: Vec<&str> = needed
        .filter_map(|line| line.split(['[', ']']).nth(1))
        .collect();
    needed.sort_unstable();
    assert_eq!(
        needed,
        [
            "ld-linux-x86-64.so.2",
            "libc.so.6",
            "libdl.so.2",
            "libpthread.so.0"
        ]
    );
    assert!(dynamic.contains("NODELETE"));

    let symbols = readelf("--dyn-syms");
    let minor_version = |line: &str| -> Option<u32> {
        line.split_once("@GLIBC_2.")?
            .1
            .split(['.', ' '])
            .next()?
            .parse()
            .ok()
    };
    assert!(symbols.lines().any(|line| minor_version(line).is_some()));
    let too_new = symbols
        .lines()
        .filter(|line| minor_version(line) > Some(28));
    assert_eq!(
        too_new.collect::<Vec<_>>(),
        [""; 0],
        "list these in build.rs"
    );
}

#[test]
fn it_exports_only_its_entry_points() {
    let symbols = readelf("--dyn-syms");
    let defined = symbols
        .lines()
        .filter(|line| line.contains(" DEFAULT ") && !line.contains(" UND"));
    let names: Vec<&str> = defined
        .filter_map(|line| line.split(' ').next_back())
        .collect();
    assert!(names.contains(&"InitializeInjection"));
    let prefixes = [
        "InitializeInjection",
        "gpufl_",
        "cupti",
        "__asan_default_options",
        "dlclose",
    ];
    let is_entry = |name: &&str| prefixes.iter().any(|prefix| name.starts_with(prefix));
    assert!(names.iter().all(is_entry), "{names:?}");
}

#[test]
fn preloading_starts_nothing() {
    // It must not fork, since dash then clears its signal mask.
    let script = "cd /proc/$$; set -- task/* fd/*; echo $#; exec grep -E 'SigBlk|SigCgt' status";
    let run = |preload: &Path| {
        let mut shell = Command::new("sh");
        shell
            .env("LD_PRELOAD", preload)
            .env("GPUFL_SHIM_DEBUG", "1");
        output(shell.args(["-c", script]))
    };
    assert_eq!(run(&SHIM), run(Path::new("")));
}

#[test]
fn a_program_with_address_sanitizer_runs_and_is_still_checked() {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("program");
    let main = r#"
        #include <stdlib.h>
        int main(int argc, char **argv) {
            volatile char *bytes = calloc(2, 1);
            int read = bytes[argc];
            free((void *)bytes);
            return read;
        }"#;
    compile(&program, main, &["-fsanitize=address"]);
    let mut preloaded = Command::new(program);
    assert_eq!(output(preloaded.env("LD_PRELOAD", &*SHIM)), "");
    let overflow = preloaded.arg("past the end").output().unwrap();
    assert!(String::from_utf8_lossy(&overflow.stderr).contains("heap-buffer-overflow"));
}

#[test]
fn a_wrapper_reaches_a_cupti_that_was_loaded_locally() {
    let folder = tempfile::tempdir().unwrap();
    let [cupti, plugin, program] =
        ["cupti.so", "plugin.so", "program"].map(|name| folder.path().join(name));
    let subscribe = "int cuptiSubscribe(long handle, long callback, long data)";
    let definition = format!("{subscribe} {{ return handle + callback + data; }}");
    compile(&cupti, &definition, &["-shared", "-fPIC"]);
    let user = format!("{subscribe}; int profile(void) {{ return cuptiSubscribe(100, 20, 3); }}");
    compile(
        &plugin,
        &user,
        &["-shared", "-fPIC", cupti.to_str().unwrap()],
    );
    let main = r#"
        #define _GNU_SOURCE
        #include <dlfcn.h>
        #include <stdio.h>
        int main(int argc, char **argv) {
            int (*wrapper)(long, long, long) = dlsym(RTLD_DEFAULT, "cuptiSubscribe");
            printf("%d ", wrapper(0, 0, 0));
            int (*profile)(void) = dlsym(dlopen(argv[1], RTLD_NOW | RTLD_LOCAL), "profile");
            printf("%d ", profile());
            printf("%d", dlerror() != NULL);
        }"#;
    compile(&program, main, &["-ldl"]);
    let printed = output(Command::new(program).arg(plugin).env("LD_PRELOAD", &*SHIM));
    // With no CUPTI the answer is CUPTI_ERROR_NOT_INITIALIZED.
    assert_eq!(printed, "15 123 0");
}
