//! What `/proc` says about a process. It may be gone at any moment, so everything is optional.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

use anyhow::Context;

use crate::clock::{self, SECOND};

/// `USER_HZ`, which is fixed on Linux.
pub(crate) const TICK: u64 = SECOND / 100;
/// The kernel's own limit on arguments and environment together.
const MAX_FILE_BYTES: u64 = 6 << 20;

fn read(pid: u32, name: &str) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(format!("/proc/{pid}/{name}"))
        .ok()?
        .take(MAX_FILE_BYTES)
        .read_to_end(&mut bytes)
        .ok()?;
    Some(bytes)
}

/// The file `/proc/PID/NAME`.
pub fn text(pid: u32, name: &str) -> Option<String> {
    read(pid, name).map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

fn numbered(folder: &str) -> Vec<u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect()
}

pub(crate) fn processes() -> Vec<u32> {
    numbered("/proc")
}

pub(crate) fn threads(pid: u32) -> Vec<u32> {
    numbered(&format!("/proc/{pid}/task"))
}

/// The threads that still run. A main thread that has exited stays listed, as a zombie, until the
/// last thread exits.
pub(crate) fn live_threads(pid: u32) -> Vec<u32> {
    let mut threads = threads(pid);
    if has_exited(pid) {
        threads.retain(|&tid| tid != pid);
    }
    threads
}

/// The id under which `/proc` shows the process's memory, program and root. A zombie has none.
pub(crate) fn live_task(pid: u32) -> u32 {
    let other = || live_threads(pid).first().copied();
    has_exited(pid).then(other).flatten().unwrap_or(pid)
}

fn has_exited(tid: u32) -> bool {
    status_field(tid, "State").is_some_and(|state| state.starts_with(['Z', 'X']))
}

/// The fields of `/proc/PID/stat` that we use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stat {
    /// The first 15 bytes of its program's name.
    pub name: String,
    pub(crate) parent: u32,
    /// Whether all its threads have exited.
    pub dead: bool,
    pub(crate) kernel_thread: bool,
    /// Ticks from boot to its fork. With the pid, this tells it from every other process.
    pub start_ticks: u64,
    /// Whether it still runs the program that it was forked from.
    pub(crate) forked: bool,
    /// Where its code and its stack start. It is `None` until an exec has laid out the arguments
    /// and the environment.
    pub(crate) image: Option<(u64, u64)>,
}

impl Stat {
    /// It is `None` if there is no such process.
    pub fn read(pid: u32) -> Option<Self> {
        Self::parse(&text(pid, "stat")?)
    }

    fn parse(text: &str) -> Option<Self> {
        const PF_FORKNOEXEC: u64 = 0x40;
        const PF_KTHREAD: u64 = 0x20_0000;
        let (head, rest) = text.rsplit_once(") ")?;
        let fields: Vec<_> = rest.split(' ').collect();
        // proc(5) numbers the fields from 1, and the state is the third.
        let number = |position: usize| fields.get(position - 3)?.parse::<u64>().ok();
        Some(Self {
            name: head.split_once('(')?.1.into(),
            parent: number(4)? as u32,
            dead: matches!(fields[0], "Z" | "X") && number(20)? <= 1,
            kernel_thread: number(9)? & PF_KTHREAD != 0,
            start_ticks: number(22)?,
            forked: number(9)? & PF_FORKNOEXEC != 0,
            image: number(26).filter(|&code| code != 0).zip(number(28)),
        })
    }

    /// When it was forked, by [`clock::now`], rounded down to a tick.
    pub(crate) fn start(&self) -> u64 {
        (self.start_ticks * TICK).saturating_sub(clock::suspended())
    }
}

/// Looks up a pid that the user gave. It is an error unless that is a live process.
pub fn running_process(pid: u32) -> anyhow::Result<Stat> {
    let stat = Stat::read(pid).filter(|stat| !stat.dead).with_context(|| {
        format!("there is no process {pid}; check the pid with `ps` or `nvidia-smi`")
    })?;
    let owner = status_field(pid, "Tgid").unwrap_or_default();
    anyhow::ensure!(
        owner == pid.to_string(),
        "{pid} is a thread; give its process, {owner}"
    );
    Ok(stat)
}

/// The process, its parent, and so on.
pub fn lineage(pid: u32) -> impl Iterator<Item = (u32, Stat)> {
    let with_stat = |pid| Some((pid, Stat::read(pid)?));
    std::iter::successors(with_stat(pid), move |(_, stat)| with_stat(stat.parent)).take(256)
}

/// Whether its program is called `python`, with or without a version.
pub(crate) fn runs_python(pid: u32) -> bool {
    let program = fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
    (program.file_name()).is_some_and(|name| name.as_encoded_bytes().starts_with(b"python"))
}

pub(crate) fn status_field(pid: u32, key: &str) -> Option<String> {
    let status = text(pid, "status")?;
    status
        .lines()
        .find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim().to_owned()))
}

/// A field of bits, such as capabilities or signals.
pub fn status_mask(pid: u32, key: &str) -> Option<u64> {
    u64::from_str_radix(&status_field(pid, key)?, 16).ok()
}

/// A thread's id in its own PID namespace.
pub(crate) fn inner_id(tid: u32) -> Option<u32> {
    status_field(tid, "NSpid")?
        .split_whitespace()
        .next_back()?
        .parse()
        .ok()
}

/// The environment that the process started with.
pub fn environment(pid: u32) -> Option<Vec<(OsString, OsString)>> {
    let variable = |entry: &[u8]| {
        let equals = entry.iter().position(|&byte| byte == b'=')?;
        Some((
            OsString::from_vec(entry[..equals].into()),
            OsString::from_vec(entry[equals + 1..].into()),
        ))
    };
    Some(
        read(live_task(pid), "environ")?
            .split(|&byte| byte == 0)
            .filter_map(variable)
            .collect(),
    )
}

/// A short regular file as the process sees it. No link leads out of its root.
pub(crate) fn small_file_in_root(pid: u32, path: &str, max_bytes: u64) -> Option<String> {
    let handle = find_in_root(pid, path.as_ref())?;
    // We are root, so only what anyone may read is read, or what the process's own user owns.
    let user = status_field(pid, "Uid").and_then(|ids| ids.split_whitespace().next()?.parse().ok());
    handle.metadata().ok().filter(|file| {
        let may_read = file.mode() & 0o004 != 0 || Some(file.uid()) == user;
        file.is_file() && (1..max_bytes).contains(&file.len()) && may_read
    })?;
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(format!("/proc/self/fd/{}", handle.as_raw_fd()))
        .ok()?;
    std::io::read_to_string(file.take(max_bytes)).ok()
}

/// An `O_PATH` handle to what a process finds at `path`. Links are followed inside its root.
pub(crate) fn find_in_root(pid: u32, path: &std::path::Path) -> Option<File> {
    use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
    let root = File::open(format!("/proc/{pid}/root")).ok()?;
    let how = OpenHow::new()
        .flags(OFlag::O_PATH | OFlag::O_CLOEXEC)
        .resolve(ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS);
    Some(openat2(&root, path, how).ok()?.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_forge_the_fields_after_it() {
        let stat = Stat::parse("7 (a) Z 9 (b) S 1 7 7 0 -1 4194304 0 0 0 0 0 0 0 0 20 0 3 0 555 0")
            .unwrap();
        assert_eq!(
            (stat.name.as_str(), stat.parent, stat.dead, stat.start_ticks),
            ("a) Z 9 (b", 1, false, 555)
        );
    }
}
