//! One test's directory and environment.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use gpufl_tests::sim;
use tempfile::TempDir;

use super::{Finished, Recording, Running, run, text, wait_until};

/// The uid and gid of an ordinary user that every system has.
pub const NOBODY: u32 = 65534;

/// Runs the rest of a command as root in name only.
pub const NO_CAPABILITIES: [&str; 3] = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"];

static DRIVER: LazyLock<PathBuf> = LazyLock::new(|| sim::build().unwrap());

pub fn gpufl_binary() -> PathBuf {
    let beside = || {
        let tests = std::env::current_exe().unwrap();
        tests.ancestors().nth(2).unwrap().join("gpufl")
    };
    let path = std::env::var_os("GPUFL_TEST_BINARY").map_or_else(beside, PathBuf::from);
    path.canonicalize().unwrap_or_else(|error| {
        panic!("{}: {error}: run `cargo build` first", path.display());
    })
}

pub struct Session {
    directory: TempDir,
    /// The whole environment of what it starts, so that the developer's own cannot matter.
    environment: BTreeMap<String, String>,
    /// Whether `gpufl record` gets the privileges for eBPF.
    has_ebpf: bool,
}

impl Session {
    pub fn new() -> Self {
        let is_root = nix::unistd::geteuid().is_root();
        assert!(
            is_root,
            "these tests load eBPF programs: run them as root, or by `cargo xtask test`"
        );
        let directory = TempDir::with_prefix("gpufl-test-").unwrap();
        fs::set_permissions(&directory, Permissions::from_mode(0o755)).unwrap();
        let session = Self {
            directory,
            environment: BTreeMap::new(),
            has_ebpf: std::env::var_os("GPUFL_TEST_WITHOUT_EBPF").is_none(),
        };
        session
            .with("PATH", "/usr/bin:/bin:/usr/sbin:/sbin")
            .with("LD_LIBRARY_PATH", text(&*DRIVER))
            .with("LC_ALL", "C.UTF-8")
            .with("PYTHONDONTWRITEBYTECODE", "1")
            // A toolkit on this machine must not lend its real CUPTI to the simulated driver.
            .with("GPUFL_CUPTI_PATH", text(&*DRIVER))
    }

    pub fn with(mut self, variable: &str, value: impl ToString) -> Self {
        self.environment.insert(variable.into(), value.to_string());
        self
    }

    /// Chooses the transport, whichever pass of the tests this is.
    pub fn with_ebpf(self, has_ebpf: bool) -> Self {
        Self { has_ebpf, ..self }
    }

    pub fn without(mut self, variable: &str) -> Self {
        self.environment.remove(variable);
        self
    }

    /// Leaves libcuda on the library path, and no CUPTI.
    pub fn without_cupti(self) -> Self {
        let directory = self.path("driver");
        self.link_driver("libcuda.so.1", &directory);
        self.with("LD_LIBRARY_PATH", directory)
            .without("GPUFL_CUPTI_PATH")
    }

    /// Uses the CUPTI of this API version, such as 18 for CUDA 12.0 or 130001 for 13.0 update 1.
    pub fn with_cupti(self, version: u32) -> Self {
        let directory = self.driver(if version < 130000 { "cupti12" } else { "" });
        self.with("GPUFL_CUPTI_PATH", directory)
            .with("CUDA_SIM_CUPTI_VERSION", version)
    }

    /// Sets the variables that `gpufl env` prints, for a shim in this session's directory.
    pub fn with_installed_shim(mut self) -> Self {
        let exports = run(&mut self.gpufl(&["env", "--shim-dir", &self.path("shim")])).succeeded();
        let script = format!("{}env", exports.stdout);
        let after = run(&mut self.command(&["sh", "-ec", &script])).succeeded();
        for (variable, value) in after.stdout.lines().filter_map(|l| l.split_once('=')) {
            self = self.with(variable, value);
        }
        self
    }

    pub fn variable(&self, name: &str) -> &str {
        &self.environment[name]
    }

    pub fn path(&self, name: &str) -> String {
        text(self.directory.path().join(name))
    }

    pub fn driver(&self, file: &str) -> String {
        text(DRIVER.join(file))
    }

    /// Puts one of the simulated libraries in `directory`, which is made if need be.
    pub fn link_driver(&self, file: &str, directory: &str) {
        fs::create_dir_all(directory).unwrap();
        let name = Path::new(file).file_name().unwrap();
        symlink(self.driver(file), Path::new(directory).join(name)).unwrap();
    }

    /// Copies a file here, where any user can reach it, and gives the copy's path.
    pub fn copy_in(&self, file: impl AsRef<Path>) -> String {
        // A copy made by this process could be held open for writing by another test's fork.
        run(&mut self.command(&["cp", &text(&file), "."])).succeeded();
        self.path(&text(file.as_ref().file_name().unwrap()))
    }

    pub fn command(&self, words: &[&str]) -> Command {
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).current_dir(&self.directory);
        command.env_clear().envs(&self.environment);
        command
    }

    pub fn gpufl(&self, arguments: &[&str]) -> Command {
        let gpufl = text(gpufl_binary());
        let mut command = match arguments.first() == Some(&"record") && !self.has_ebpf {
            true => self.command(&[&NO_CAPABILITIES[..], &[&gpufl]].concat()),
            false => self.command(&[&gpufl]),
        };
        command.args(arguments);
        command
    }

    /// Starts a workload that serves requests, and waits until it is ready for them.
    pub fn serve(&self, job: &[&str]) -> Running {
        let mut job = Running::start(&mut self.command(job));
        job.expect("ready");
        job
    }

    /// Starts `gpufl record`, which writes to [`Self::recording`].
    pub fn start_record(&self, flags: &[&str], job: &[&str]) -> Running {
        let mut command = self.gpufl(&["record", "-o", &self.path("recording")]);
        Running::start(command.args(flags).arg("--").args(job))
    }

    /// Records a job that must succeed.
    #[track_caller]
    pub fn record(&self, job: &[&str]) -> Recording {
        self.record_with(&[], job)
    }

    #[track_caller]
    pub fn record_with(&self, flags: &[&str], job: &[&str]) -> Recording {
        self.recording(self.start_record(flags, job).finish().succeeded())
    }

    /// Waits until a store that is being written has this many kernels of one name.
    #[track_caller]
    pub fn wait_for_kernels(&self, store: &str, name: &str, count: u64) {
        let flags = ["--format=folded", "--type=launches", "--kernel", name];
        wait_until(&format!("{count} of {name} are stored"), || {
            let folded = run(self.gpufl(&["export", store]).args(flags)).stdout;
            let counts = folded.lines().filter_map(|line| line.rsplit_once(' '));
            counts
                .map(|(_, count)| count.parse::<u64>().unwrap())
                .sum::<u64>()
                == count
        });
    }

    /// Takes over what a finished `record` wrote, so that the session can record again.
    pub fn recording(&self, run: Finished) -> Recording {
        let has_ebpf = !run.stderr.contains("recording without eBPF");
        assert_eq!(has_ebpf, self.has_ebpf, "{}", run.stderr);
        Recording::take(&self.path("recording"), run)
    }
}
