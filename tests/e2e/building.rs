//! What a build from source says when a tool is missing.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use gpufl_tests::paths;

use crate::support::{Session, assert_mentions, run};

/// Compiles the build script of a package, and gives its path.
fn build_script(session: &Session, package: &Path) -> String {
    let script = session.path("build");
    let mut rustc = Command::new(Path::new(env!("CARGO")).with_file_name("rustc"));
    rustc.env("CARGO_MANIFEST_DIR", package);
    rustc.args(["--edition=2024", "-o", &script]);
    run(rustc.arg(package.join("build.rs"))).succeeded();
    script
}

#[test]
fn a_missing_build_tool_is_named_with_the_command_that_installs_it() {
    let session = Session::new();
    let script = build_script(&session, &paths::source("../gpufl-agent"));
    let tools = session.path("");
    let session = session.with("PATH", &tools);
    let said = || run(&mut session.command(&[&script])).succeeded().stdout;
    let install = "cargo install bpf-linker --version";
    assert_mentions(&said(), &["cargo::error=bpf-linker is missing", install]);

    // Both tools answer with a folder that has no library sources.
    fs::write(session.path("tool"), format!("#!/bin/sh\necho {tools}\n")).unwrap();
    fs::set_permissions(session.path("tool"), Permissions::from_mode(0o755)).unwrap();
    for name in ["bpf-linker", "rustc"] {
        // A file that this process wrote could be held open by another test's fork.
        run(&mut session.command(&["/bin/cp", "tool", name])).succeeded();
    }
    let install = "rustup component add rust-src";
    assert_mentions(&said(), &["cargo::error=Rust's library sources", install]);
}

#[test]
fn only_the_feature_page_needs_npm() {
    let (session, package) = (Session::new(), paths::source("../gpufl-report"));
    let (script, empty) = (build_script(&session, &package), session.path(""));
    let session = session.with("PATH", &empty).with("OUT_DIR", &empty);
    let mut build = session.command(&[&script]);
    build.env("CARGO_MANIFEST_DIR", package);
    assert!(!run(&mut build).succeeded().stdout.contains("cargo::error"));
    assert_eq!(fs::read_to_string(session.path("page.js")).unwrap(), "");

    let said = run(build.env("CARGO_FEATURE_PAGE", "1")).succeeded().stdout;
    let fixes = ["cargo xtask setup --build-only", "--no-default-features"];
    assert_mentions(&said, &["cargo::error=cannot run npm", fixes[0], fixes[1]]);
}
