//! Runs the linters and the tests.

use std::env;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::fuzz::fuzz_cargo;
use crate::kernels::Kernels;
use crate::processor::Processor;
use crate::shell::{Run, binary, cargo, command, is_root, privileged, root, tool};
use crate::steps::{all_passed, run_each};
use crate::{arm64, demo, package, setup};

const SCRIPTS: [&str; 13] = [
    ".ci/run",
    "deploy/debian/postinst",
    "deploy/debian/postrm",
    "deploy/debian/prerm",
    "deploy/helm/render.sh",
    "deploy/slurm/enroot-hook.sh",
    "deploy/slurm/install.sh",
    "deploy/slurm/task-prolog.sh",
    "tests/kubernetes/lint.sh",
    "tests/slurm/check.sh",
    "tests/slurm/enroot.sh",
    "xtask/guest/init",
    "xtask/tools/portable-cc",
];

/// Runs the linters only.
pub fn lint() -> Result<()> {
    setup::for_testing()?;
    all_passed(run_each(linters()))
}

/// Runs the linters, and every test but those in `slow-tests.txt`.
pub fn quick() -> Result<()> {
    setup::for_testing()?;
    let mut outcomes = run_each(linters());
    let mut rust = rust_tests();
    for test in slow_tests()? {
        rust.args(["--skip", &test]);
    }
    let unittest = ["-m", "unittest", "discover", "-s", "tests/gpu"];
    outcomes.push(with(command(tool("venv/bin/python")), &unittest).run());
    outcomes.push(build().and_then(|()| all_passed(vec![rust.run(), python_tests()])));
    all_passed(outcomes)
}

/// Runs all that [`quick`] leaves out.
pub fn slow() -> Result<()> {
    setup::for_testing()?;
    build()?;
    let gpufl = binary("debug")?;
    all_passed(vec![
        check_reader(),
        demo::record(&gpufl, demo::Gpu::Simulated).and_then(|()| rehearse_gpu_checks(&gpufl)),
        package::rehearse(&gpufl),
        run_slow_tests(),
        run_without_ebpf(),
        Kernels::default().run(),
        arm64::quick(),
    ])
}

/// This selects what `cargo test` does, so that cargo resolves the same features and compiles each
/// dependency once. It also provides the binary that end-to-end tests start.
fn build() -> Result<()> {
    with(cargo(), &["build", "--workspace", "--all-targets"]).run()
}

fn slow_tests() -> Result<Vec<String>> {
    Ok(setup::list("slow-tests.txt")?.concat())
}

fn run_slow_tests() -> Result<()> {
    let (names, tests) = (rust_tests().arg("--list").read()?, slow_tests()?);
    for test in &tests {
        ensure!(names.contains(test), "no test has `{test}` in its name");
    }
    rust_tests().args(tests).run()
}

/// Runs end-to-end tests over the shim's other transport.
fn run_without_ebpf() -> Result<()> {
    let modules = setup::list("no-ebpf-tests.txt")?.concat();
    let end_to_end = || rust_tests_of(&["--test", "e2e"]);
    let names = end_to_end().arg("--list").read()?;
    let tests = (names.lines().filter_map(|line| line.strip_suffix(": test")))
        .filter(|test| (modules.iter()).any(|it| test.split("::").next() == Some(it)));
    let tests: Vec<_> = tests.collect();
    ensure!(!tests.is_empty(), "no-ebpf-tests.txt names no test");
    let mut rust = end_to_end();
    rust.env("GPUFL_TEST_WITHOUT_EBPF", "1");
    rust.arg("--exact").args(tests).run()
}

/// Further arguments go to the test programs.
fn rust_tests() -> Command {
    rust_tests_of(&[])
}

fn rust_tests_of(targets: &[&str]) -> Command {
    let mut rust = with(cargo(), &["test", "--workspace", "--no-fail-fast"]);
    rust.args(targets);
    if !is_root() {
        rust.args(["--config", &sudo_runner()]);
    }
    with(rust, &["--"])
}

/// The Python package's tests record as root, and as a user that only root can become.
fn python_tests() -> Result<()> {
    privileged("env")?
        .arg(demo::assignment("GPUFL_TEST_BINARY", &binary("debug")?))
        .arg(tool("venv/bin/python"))
        .args(["-B", "-m", "pytest", "--quiet", "python"])
        .run()
}

/// Without `record`, gpufl must compile, and must use no crate that needs the eBPF tools.
fn check_reader() -> Result<()> {
    with(
        cargo(),
        &["clippy", "--no-default-features", "--", "-Dwarnings"],
    )
    .run()?;
    let crates = with(cargo(), &["tree", "--no-default-features", "--prefix=none"]).read()?;
    let needs_tools = |line: &str| line.starts_with("gpufl-agent ") || line.starts_with("aya");
    ensure!(
        !crates.lines().any(needs_tools),
        "gpufl uses eBPF even without `record`"
    );
    Ok(())
}

/// Runs one of the GPU checks on the simulated driver, so that their harness cannot rot.
fn rehearse_gpu_checks(gpufl: &Path) -> Result<()> {
    let driver = demo::simulated_driver_folder();
    privileged("env")?
        .arg(demo::assignment("LD_LIBRARY_PATH", &driver))
        .arg(tool("venv/bin/python"))
        .args(["-B", "tests/gpu/check.py", "--only=demo", "--gpufl"])
        .arg(gpufl)
        .run()
}

/// Tests load eBPF programs, so cargo must start them as root. It still builds them as the user.
fn sudo_runner() -> String {
    let path = format!("PATH={}", env::var("PATH").unwrap_or_default());
    // Without sudo's variables, gpufl sees a plain root, as it does in CI.
    let forget = ["-uSUDO_UID", "-uSUDO_GID", "-uSUDO_USER"];
    let runner = [&["sudo", "--preserve-env", "env"], &forget[..], &[&path]].concat();
    format!("target.'cfg(all())'.runner={runner:?}")
}

/// The quick ones come first.
fn linters() -> Vec<Command> {
    let python_tool = |name: &str| command(tool("venv/bin").join(name));
    let linter = |name: &str| command(tool("linters/bin").join(name));
    vec![
        with(cargo(), &["fmt", "--all", "--check"]),
        with(ebpf_cargo(), &["fmt", "--check"]),
        with(fuzz_cargo(), &["fmt", "--check"]),
        with(linter("shellcheck"), &SCRIPTS),
        with(
            linter("actionlint"),
            &["-shellcheck", "target/tools/linters/bin/shellcheck"],
        ),
        with(
            linter("docker-compose"),
            &["--file=deploy/compose.yaml", "config", "--quiet"],
        ),
        with(
            command(tool("prometheus/promtool")),
            &["test", "rules", "deploy/monitoring/alerts.test.yaml"],
        ),
        command(root().join("tests/kubernetes/lint.sh")),
        with(python_tool("ruff"), &["format", "--check"]),
        with(python_tool("ruff"), &["check"]),
        python_tool("mypy"),
        with(setup::npm(), &["run", "--silent", "lint"]),
        with(
            cargo(),
            &["clippy", "--workspace", "--all-targets", "--", "-Dwarnings"],
        ),
        ebpf_clippy(Processor::X86_64),
        ebpf_clippy(Processor::Arm64),
        with(fuzz_cargo(), &["clippy", "--", "-Dwarnings"]),
    ]
}

fn ebpf_clippy(processor: Processor) -> Command {
    let mut clippy = with(ebpf_cargo(), &["clippy", "--release", "--", "-Dwarnings"]);
    clippy.env("AYA_BPF_TARGET_ARCH", processor.name());
    // Each processor has a folder of its own, so that neither makes the other start again.
    if processor == Processor::Arm64 {
        clippy.env(
            "CARGO_TARGET_DIR",
            root()
                .join("target")
                .join(processor.triple())
                .join("embedded"),
        );
    }
    clippy
}

/// The eBPF package is outside the workspace, and its folder's configuration names the BPF target.
fn ebpf_cargo() -> Command {
    let mut cargo = cargo();
    cargo
        .current_dir(root().join("gpufl-ebpf"))
        .env("CARGO_TARGET_DIR", root().join("target/embedded"))
        .env("RUSTC_BOOTSTRAP", "1");
    cargo
}

fn with(mut command: Command, arguments: &[&str]) -> Command {
    command.args(arguments);
    command
}
