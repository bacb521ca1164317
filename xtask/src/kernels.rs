//! Runs end-to-end tests on other kernels, each booted under QEMU with no network.

use std::path::PathBuf;
use std::{env, thread};

use anyhow::{Context, Result, anyhow, ensure};

use crate::guest::{Emulation, Guest, quoted};
use crate::processor::Processor::X86_64;
use crate::shell::{Run, binary, cargo, command, privileged, test_programs};
use crate::{demo, setup, steps};

/// Debian 12 has both.
const SERIES: [&str; 2] = ["6.1", "6.12"];

/// For the usual tests. A CPU with no AVX is quicker to emulate.
const QUICK: Emulation = Emulation {
    cpu: "Nehalem",
    time_limit: "30m",
};
/// For any test. DuckDB needs the newer CPU.
const COMPLETE: Emulation = Emulation {
    cpu: "Haswell,check=off",
    time_limit: "3h",
};

#[derive(Default, clap::Args)]
pub struct Kernels {
    /// A series of Debian's kernels [default: 6.1 and 6.12]
    #[arg(long, value_name = "X.Y")]
    series: Vec<String>,
    /// Run the tests whose names contain these, in place of xtask/tools/kernel-tests.txt
    tests: Vec<String>,
}

impl Kernels {
    /// Builds what is needed, and runs the tests here and then in each guest.
    pub fn run(&self) -> Result<()> {
        setup::for_testing()?;
        if env::var_os("GPUFL_TEST_BINARY").is_none() {
            let build = ["build", "--workspace", "--all-targets"];
            cargo().args(build).run()?;
        }
        // This compiles the workloads, which would take minutes in a guest.
        let (suite, tests) = (suite()?, self.tests()?);
        let here = privileged("env")?
            .arg(demo::assignment("GPUFL_TEST_BINARY", &gpufl()?))
            .arg(suite)
            .args(tests)
            .run();
        self.boot_each().and(here)
    }

    /// Runs the tests in each guest. They must have run here before.
    fn boot_each(&self) -> Result<()> {
        let script = self.script()?;
        let series = match self.series.is_empty() {
            true => SERIES.map(String::from).into(),
            false => self.series.clone(),
        };
        let emulation = if self.tests.is_empty() {
            QUICK
        } else {
            COMPLETE
        };
        let (mut guests, mut outcomes) = (Vec::new(), Vec::new());
        // One at a time, since this may download packages.
        for series in &series {
            match Guest::prepare(X86_64, series, &script)
                .with_context(|| format!("on Linux {series}"))
            {
                Ok(guest) => guests.push(guest),
                Err(error) => outcomes.push(Err(error)),
            }
        }
        for together in guests.chunks(thread::available_parallelism()?.get()) {
            thread::scope(|scope| {
                let start = |guest| scope.spawn(move || Guest::boot(guest, emulation));
                for thread in Vec::from_iter(together.iter().map(start)) {
                    outcomes.push(thread.join().unwrap_or(Err(anyhow!("xtask panicked"))));
                }
            });
        }
        steps::all_passed(outcomes)
    }

    fn tests(&self) -> Result<Vec<String>> {
        match self.tests.is_empty() {
            true => Ok(setup::list("kernel-tests.txt")?.concat()),
            false => Ok(self.tests.clone()),
        }
    }

    fn script(&self) -> Result<String> {
        let (suite, tests) = (suite()?, self.tests()?);
        for test in &tests {
            let found = command(&suite).args(["--list", test]).read()?;
            ensure!(found.contains(": test"), "no test has `{test}` in its name");
        }
        let (tests, suite, gpufl) = (quoted(tests), quoted([suite]), quoted([gpufl()?]));
        // The tests that take the whole host would disturb any other, so they run last and alone.
        Ok(format!(
            "uname -sr
            export TMPDIR=/run/tmp GPUFL_TEST_BINARY={gpufl}
            {suite} --color=never {tests} || failed=1
            {suite} --color=never --ignored --test-threads=1 whole_host::
            test -z \"$failed\"\n"
        ))
    }
}

/// Runs a command as root in a guest of its own, with the newer kernel.
pub fn run_in_guest(words: &[PathBuf]) -> Result<()> {
    Guest::prepare(X86_64, SERIES[1], &quoted(words))?.boot(QUICK)
}

pub fn gpufl() -> Result<PathBuf> {
    match env::var_os("GPUFL_TEST_BINARY") {
        Some(path) => Ok(std::path::absolute(path)?),
        None => binary("debug"),
    }
}

/// The binary of the end-to-end tests.
fn suite() -> Result<PathBuf> {
    let scope = match env::var_os("GPUFL_TEST_BINARY") {
        Some(_) => "--package=gpufl-tests",
        None => "--workspace",
    };
    let suite = test_programs(cargo().args(["test", scope, "--test=e2e"]))?.pop();
    suite.context("cargo built no end-to-end tests")
}
