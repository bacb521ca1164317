//! Runs end-to-end tests on other kernels, each booted under QEMU with no network.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::{env, fs, thread};

use anyhow::{Context, Result, anyhow, ensure};

use crate::shell::{Run, binary, cargo, command, privileged, root};
use crate::{demo, setup, steps};

/// Debian 12 has both.
const SERIES: [&str; 2] = ["6.1", "6.12"];
/// What `xtask/guest/init` makes QEMU exit with when every test has passed.
const PASSED: i32 = 33;

#[derive(Clone, Copy)]
struct Emulation {
    cpu: &'static str,
    time_limit: &'static str,
}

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
        let named = |series: &str| format!("on Linux {series}");
        let (mut guests, mut outcomes) = (Vec::new(), Vec::new());
        // One at a time, since this may download packages.
        for series in &series {
            match Guest::prepare(series, &script).with_context(|| named(series)) {
                Ok(guest) => guests.push(guest),
                Err(error) => outcomes.push(Err(error)),
            }
        }
        for together in guests.chunks(thread::available_parallelism()?.get()) {
            thread::scope(|scope| {
                let start = |guest| scope.spawn(move || Guest::boot(guest, emulation));
                let running = Vec::from_iter(together.iter().map(start));
                for (guest, thread) in together.iter().zip(running) {
                    let outcome = thread.join().unwrap_or(Err(anyhow!("xtask panicked")));
                    outcomes.push(outcome.with_context(|| named(guest.series)));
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
        let tests = Vec::from_iter(tests.iter().map(|test| quoted(test))).join(" ");
        let [suite, gpufl] = [suite, gpufl()?].map(|path| quoted(&path.to_string_lossy()));
        // The tests that take the whole host would disturb any other, so they run last and alone.
        Ok(format!(
            "uname -sr
            export PATH=/usr/bin:/bin:/usr/sbin:/sbin TMPDIR=/run/tmp GPUFL_TEST_BINARY={gpufl}
            {suite} --color=never {tests} || failed=1
            {suite} --color=never --ignored --test-threads=1 whole_host::
            test -z \"$failed\"\n"
        ))
    }
}

/// Runs a command as root in a guest of its own, with the newer kernel.
pub fn run_in_guest(words: &[PathBuf]) -> Result<()> {
    let line = Vec::from_iter(words.iter().map(|word| quoted(&word.to_string_lossy()))).join(" ");
    let script = format!("export PATH=/usr/bin:/bin:/usr/sbin:/sbin\n{line}\n");
    Guest::prepare(SERIES[1], &script)?.boot(QUICK)
}

fn quoted(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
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
    let messages = cargo()
        .args(["test", scope, "--test=e2e", "--no-run"])
        .arg("--message-format=json-render-diagnostics")
        .read()?;
    let executables = messages.split("\"executable\":\"").skip(1);
    let mut paths = executables.filter_map(|rest| rest.split('"').next());
    let suite = paths.find(|path| path.contains("/deps/e2e-"));
    Ok(suite.context("cargo built no end-to-end tests")?.into())
}

struct Guest<'a> {
    series: &'a str,
    kernel: PathBuf,
    initrd: PathBuf,
}

impl<'a> Guest<'a> {
    fn prepare(series: &'a str, script: &str) -> Result<Self> {
        let kernel = setup::kernel(series)?;
        Ok(Self {
            series,
            initrd: initrd(&kernel, series, script)?,
            kernel,
        })
    }

    fn boot(&self, Emulation { cpu, time_limit }: Emulation) -> Result<()> {
        // Root is needed to show the guest the files that the tests made here as root.
        let mut qemu = privileged("timeout")?
            .args(["--foreground", time_limit, "qemu-system-x86_64"])
            // With two CPUs, one can go on running its translation of a breakpoint that the kernel
            // has already patched away on the other, and the guest dies with `Oops: int3`.
            .args(["-accel", "tcg", "-cpu", cpu, "-smp", "1", "-m", "4G"])
            .args(["-nodefaults", "-nic", "none", "-no-reboot"])
            .args(["-display", "none", "-serial", "stdio"])
            .args(["-device", "isa-debug-exit,iobase=244", "-virtfs"])
            .arg("local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap")
            .arg("-append")
            .arg("console=ttyS0 loglevel=3 panic=-1 mitigations=off gpufl_test_guest=1")
            .arg("-kernel")
            .arg(self.kernel.join("vmlinuz"))
            .arg("-initrd")
            .arg(&self.initrd)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start QEMU")?;
        let console = BufReader::new(qemu.stdout.take().context("QEMU has no output")?);
        for line in console.split(b'\n').map_while(Result::ok) {
            let line = String::from_utf8_lossy(&line);
            println!("[Linux {}] {}", self.series, line.trim_end());
        }
        let status = qemu.wait()?;
        ensure!(
            status.code() == Some(PASSED),
            "tests failed, or the guest did not finish in {time_limit} (QEMU's {status})"
        );
        Ok(())
    }
}

fn initrd(kernel: &Path, series: &str, script: &str) -> Result<PathBuf> {
    let folder = root().join("target/guests").join(series);
    setup::remove_folder(&folder)?;
    for name in ["bin", "dev", "host", "layers", "lib", "merged", "proc"] {
        fs::create_dir_all(folder.join("root").join(name))?;
    }
    fs::write(folder.join("root/tests"), script)?;
    let pack = r#"cp "$0" .; cp -r "$1" lib; cp /bin/busybox bin
        find . | busybox cpio -o -H newc > ../initrd"#;
    command("sh")
        .current_dir(folder.join("root"))
        .args(["-ec", pack])
        .args([root().join("xtask/guest/init"), kernel.join("modules")])
        .read()?;
    Ok(folder.join("initrd"))
}
