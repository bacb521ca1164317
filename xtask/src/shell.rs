//! Runs other programs, and finds them and the project's folders.

use std::env;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// The repository's root.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("xtask is a folder of the workspace")
}

/// A path under the folder where `setup` installs tools, and where tests look for them.
pub fn tool(path: impl AsRef<Path>) -> PathBuf {
    root().join("target/tools").join(path)
}

/// Where a build of this profile leaves gpufl. This program is in the same target folder.
pub fn binary(profile: &str) -> Result<PathBuf> {
    let xtask = env::current_exe()?;
    let target = xtask
        .ancestors()
        .nth(2)
        .context("xtask is in no target folder")?;
    Ok(target.join(profile).join("gpufl"))
}

/// Builds what a user installs.
pub fn build_release() -> Result<PathBuf> {
    cargo().args(["build", "--release"]).run()?;
    binary("release")
}

/// A command that starts in the repository's root.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir(root());
    // `cargo run` describes this package in variables that build scripts watch. Passing them on
    // would make cargo rebuild whenever a developer alternates between xtask and plain cargo.
    for (name, _) in env::vars_os() {
        let watched = |prefix: &str| name.as_encoded_bytes().starts_with(prefix.as_bytes());
        if watched("CARGO_PKG_") || watched("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command
}

/// The cargo that started this program.
pub fn cargo() -> Command {
    command(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()))
}

/// Builds the test programs that a `cargo test` would run, and gives their paths.
pub fn test_programs(cargo_test: &mut Command) -> Result<Vec<PathBuf>> {
    let messages = cargo_test
        .args(["--no-run", "--message-format=json-render-diagnostics"])
        .read()?;
    let executables = messages.split("\"executable\":\"").skip(1);
    let paths = executables.filter_map(|rest| rest.split('"').next());
    Ok(paths
        .filter(|path| path.contains("/deps/"))
        .map(PathBuf::from)
        .collect())
}

/// Whether this process has root's privileges.
pub fn is_root() -> bool {
    fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0)
}

/// A command that runs as root: directly, or through sudo.
pub fn privileged(program: impl AsRef<OsStr>) -> Result<Command> {
    if is_root() {
        return Ok(command(program));
    }
    ensure!(
        installed("sudo"),
        "this step needs root, and sudo is not installed"
    );
    let mut sudo = command("sudo");
    sudo.arg(program);
    Ok(sudo)
}

/// Whether a command is on `PATH`, or an absolute path exists.
pub fn installed(name: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    // An ordinary user's PATH lacks the folders of tools that the tests run as root.
    env::split_paths(&path)
        .chain(["/usr/sbin".into(), "/sbin".into()])
        .any(|folder| folder.join(name).exists())
}

/// Ways to run a command that must succeed.
pub trait Run {
    /// Shows the command, and runs it on this terminal.
    fn run(&mut self) -> Result<()>;
    /// Runs the command quietly, and returns its trimmed standard output.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let line = spell(self);
        eprintln!("$ {line}");
        let status = self
            .status()
            .with_context(|| format!("cannot start `{line}`"))?;
        ensure!(status.success(), "`{line}` failed ({status})");
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let line = spell(self);
        let output = self
            .stdin(Stdio::null())
            .output()
            .with_context(|| format!("cannot start `{line}`"))?;
        ensure!(
            output.status.success(),
            "`{line}` failed ({}):\n{}",
            output.status,
            String::from_utf8_lossy(&output.stderr).trim_end()
        );
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }
}

fn spell(command: &Command) -> String {
    let words: Vec<_> = std::iter::once(command.get_program())
        .chain(command.get_args())
        .map(|word| {
            let word = Path::new(word);
            word.strip_prefix(root()).unwrap_or(word).to_string_lossy()
        })
        .collect();
    words.join(" ")
}
