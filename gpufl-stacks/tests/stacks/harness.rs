//! Builds the programs in `tests/programs`, and takes their stacks.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{LazyLock, Mutex};

use gpufl_stacks::{AddressSpace, FileCache, Registers, Stack, Symbolizer, Unwinder};

pub fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/programs")
        .join(name)
}

pub fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// Runs a tool, and returns its output.
pub fn run(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {errors}");
    String::from_utf8(output.stdout).unwrap()
}

/// Compiles `name` with no frame pointers, and on arm64 with signed return addresses, once for each set of flags.
pub fn build(name: &str, flags: &[&str]) -> PathBuf {
    let key = format!("{name}{}", flags.concat()).replace('/', "_");
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR"))
        .join("stacks")
        .join(&key);
    let output = directory.join(Path::new(name).file_stem().unwrap());
    // Other test processes may want the same program, or be running it.
    std::fs::create_dir_all(&directory).unwrap();
    let lock = File::create(directory.join("lock")).unwrap();
    lock.lock().unwrap();
    let modified = |path: &Path| path.metadata().and_then(|file| file.modified()).ok();
    let inputs = [
        source(name),
        source("snapshot.h"),
        std::env::current_exe().unwrap(),
    ];
    if inputs
        .iter()
        .any(|input| modified(input) > modified(&output))
    {
        run(
            Command::new(if name.ends_with(".cpp") { "g++" } else { "gcc" })
                .args([
                    "-O2",
                    "-fomit-frame-pointer",
                    "-pthread",
                    "-Wl,-z,lazy",
                    "-o",
                ])
                .args([&output, &source(name)])
                .args(cfg!(target_arch = "aarch64").then_some("-mbranch-protection=standard"))
                .args(flags),
        );
    }
    output
}

/// A copy that can be run. Another thread's fork could inherit a descriptor that we opened for
/// writing, and `exec` would then fail.
pub fn copy(from: &Path, to: &Path) {
    run(Command::new("cp").args([from, to]));
}

/// A running program that includes `snapshot.h`.
pub struct Program {
    child: Child,
    is_stopped: bool,
}

#[derive(Clone, Debug)]
pub struct Snapshot {
    pub registers: Registers,
    pub thread_pointer: u64,
    pub bytes: Vec<u8>,
}

impl Program {
    pub fn start(path: &Path, arguments: &[&str]) -> Self {
        let mut command = Command::new(path);
        command
            .args(arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        Self {
            child: command.spawn().unwrap(),
            is_stopped: false,
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn memory(&self) -> File {
        File::open(format!("/proc/{}/mem", self.pid())).unwrap()
    }

    /// Runs to the next snapshot, or to the end.
    pub fn snapshot(&mut self) -> Option<Snapshot> {
        if std::mem::replace(&mut self.is_stopped, true) {
            self.child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
        }
        let mut message = [[0; 8]; 5];
        self.child
            .stdout
            .as_mut()
            .unwrap()
            .read_exact(message.as_flattened_mut())
            .ok()?;
        let [ip, sp, bp, link, thread_pointer] = message.map(u64::from_le_bytes);
        let mut bytes = vec![0; 256 << 10];
        let len = self.memory().read_at(&mut bytes, sp).unwrap();
        bytes.truncate(len);
        bytes.shrink_to_fit();
        Some(Snapshot {
            registers: Registers {
                ip,
                sp,
                bp,
                link: (link != 0).then_some(link),
            },
            thread_pointer,
            bytes,
        })
    }

    /// Its mappings now, with no file open yet.
    pub fn space(&self, cache: &FileCache) -> AddressSpace {
        let mut space = AddressSpace::new(self.pid(), cache);
        assert!(!space.read_proc_maps(0).unwrap());
        space
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

impl Snapshot {
    pub fn slot(&self, offset: u32) -> Option<u64> {
        let bytes = self.bytes.get(offset as usize..)?.first_chunk()?;
        Some(u64::from_le_bytes(*bytes))
    }

    pub fn unwind(&self, space: &AddressSpace) -> Stack {
        Unwinder::new().unwind(space, None, 0, self.registers, |offset| self.slot(offset))
    }
}

/// The first snapshot of a program that is then killed, so only its files are left.
pub fn first_snapshot(path: &Path, arguments: &[&str]) -> (Snapshot, AddressSpace) {
    let mut program = Program::start(path, arguments);
    let snapshot = program.snapshot().unwrap();
    (snapshot, program.space(&FileCache::new()))
}

pub fn first_stack(path: &Path, arguments: &[&str]) -> Stack {
    let (snapshot, space) = first_snapshot(path, arguments);
    snapshot.unwind(&space)
}

/// Each frame's own function, leaf first.
pub fn names(stack: &Stack) -> Vec<String> {
    static SYMBOLIZER: LazyLock<Mutex<Symbolizer>> = LazyLock::new(Mutex::default);
    let mut symbolizer = SYMBOLIZER.lock().unwrap();
    let name = |frame| symbolizer.symbolize(frame).last().unwrap().function.clone();
    stack.frames.iter().map(name).collect()
}
