//! Tests on arm64: built here, and run in a guest that has Debian's arm64 programs.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::guest::{Emulation, Guest, quoted};
use crate::processor::Processor;
use crate::shell::{Run, command, privileged, root, test_programs, tool};
use crate::{package, setup, steps};

const ARM64: Processor = Processor::Arm64;
/// Debian 12 has both. The first has pages of 4 KiB.
const SERIES: [&str; 2] = ["6.1", "6.12-16k"];
/// It signs return addresses, in the way that is quickest to emulate.
const EMULATION: Emulation = Emulation {
    cpu: "max,pauth-impdef=on,sve=off",
    time_limit: "3h",
};

#[derive(clap::Args)]
pub struct Arm64 {
    /// A series of Debian's kernels
    #[arg(long, value_name = "X.Y", default_values = SERIES)]
    series: Vec<String>,
    /// Run only the part that `cargo xtask ci` runs, which needs no release
    #[arg(long, conflicts_with_all = ["series", "tests"])]
    quick: bool,
    /// Run the tests whose names contain these, in place of xtask/tools/arm64/tests.txt
    tests: Vec<String>,
}

impl Arm64 {
    pub fn run(&self) -> Result<()> {
        if self.quick {
            return quick();
        }
        setup::for_arm64_guest()?;
        setup::arm64_pythons()?;
        let gpufl = quoted([package::build(ARM64)?]);
        let suite =
            test_programs(cargo("test").args(["--package=gpufl-tests", "--test=e2e"]))?.pop();
        let suite = suite.context("cargo built no end-to-end tests")?;
        let tests = match self.tests.is_empty() {
            true => [list("quick-tests.txt")?, list("tests.txt")?].concat(),
            false => self.tests.clone(),
        };
        let mut programs = unit_tests()?;
        programs.push(suite.clone());
        let mut script = format!("export GPUFL_TEST_BINARY={gpufl}\n");
        script += &run_each(&programs, &tests)?;
        if self.tests.is_empty() {
            let (suite, without_ebpf) = (quoted([suite]), list("no-ebpf-tests.txt")?);
            script += &format!(
                "GPUFL_TEST_WITHOUT_EBPF=1 {suite} --color=never {} || failed=1
                {suite} --color=never --ignored whole_host:: || failed=1\n",
                quoted(without_ebpf)
            );
        }
        let outcomes = self.series.iter().map(|series| boot(series, &script));
        steps::all_passed(outcomes.collect())
    }
}

/// Lints the code that records, and tests the parts that need no agent.
pub fn quick() -> Result<()> {
    setup::for_arm64_guest()?;
    let packages = ["gpufl-agent", "gpufl-cupti-shim"].map(|name| format!("--package={name}"));
    cargo("clippy")
        .args(packages)
        .args(["--", "-Dwarnings"])
        .run()?;
    let script = run_each(&unit_tests()?, &list("quick-tests.txt")?)?;
    boot(SERIES[0], &script)
}

fn list(name: &str) -> Result<Vec<String>> {
    Ok(setup::list(&format!("arm64/{name}"))?.concat())
}

fn cargo(subcommand: &str) -> Command {
    ARM64.cargo(subcommand, ARM64.gnu_tool("gcc"))
}

fn unit_tests() -> Result<Vec<PathBuf>> {
    let packages = ["cupti-sys", "gpufl-stacks", "usdt"].map(|name| format!("--package={name}"));
    test_programs(
        cargo("test")
            .args(packages)
            .args(["--features=usdt/trace", "--tests"]),
    )
}

/// A script that runs the tests whose names contain one of `tests`.
fn run_each(programs: &[PathBuf], tests: &[String]) -> Result<String> {
    let (mut script, mut all) = (String::new(), String::new());
    for program in programs {
        let mut qemu = command("qemu-aarch64-static");
        qemu.args(["-L", "/usr/aarch64-linux-gnu"]).arg(program);
        let found = qemu.arg("--list").args(tests).read()?;
        if found.contains(": test") {
            let (program, tests) = (quoted([program]), quoted(tests));
            script += &format!("{program} --color=never {tests} || failed=1\n");
            all += &found;
        }
    }
    for test in tests {
        ensure!(all.contains(test), "no test has `{test}` in its name");
    }
    Ok(script)
}

/// The tests compile their workloads in the guest, which is slow, so those are kept for the next.
fn boot(series: &str, script: &str) -> Result<()> {
    let [tools, own_tools] = [tool(""), ARM64.tool("")].map(|path| quoted([path]));
    let kept = root().join("target/guests/arm64-workloads");
    std::fs::create_dir_all(&kept)?;
    let workloads = quoted([root().join("target/sim")]);
    let script = format!(
        r#"echo "$(uname -srm), with pages of $(getconf PAGESIZE) bytes"
        export TMPDIR=/run/tmp
        ln -s . {own_tools}/arm64
        mount --bind {own_tools} {tools}
        mkdir -p {workloads}
        mount --bind {} {workloads}
        {script}
        # One workload is a library of 450 MB.
        cd {workloads}
        du -am --apparent-size --max-depth=1 . | while read -r size name; do
            test "$name" = . || test "$size" -gt 50 || cp -R "$name" /run/out
        done
        test -z "$failed""#,
        quoted([&kept])
    );
    let guest = Guest::prepare(ARM64, series, &script)?;
    let outcome = guest.boot(EMULATION);
    // QEMU has written them as root.
    let keep =
        r#"find "$0" -mindepth 1 -maxdepth 1 -type d -exec cp -Rn -t "$1" {} +; rm -rf "$0""#;
    privileged("sh")?
        .args(["-ec", keep])
        .args([guest.out(), kept])
        .read()?;
    outcome
}
