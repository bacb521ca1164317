//! How much the program has done, to tell a rank that is stuck from one that is slow.
//!
//! A healthy rank can sleep for long while it writes a checkpoint, or while its children compile or load
//! data. So those count, as well as its own CPU time.

use std::fs;

use nix::sys::resource::{UsageWho, getrusage};

use crate::clock::{self, MILLISECOND};

/// A megabyte a second counts as a twentieth of a core.
const NS_PER_BYTE: u64 = 50;
/// `USER_HZ` is fixed on Linux.
const TICK_NS: u64 = 10 * MILLISECOND;
/// The unit of `getrusage`'s counts of blocks.
const BLOCK_BYTES: u64 = 512;
const MAX_PROCESSES: usize = 256;

/// A total in nanoseconds, without the calling thread's own part. It can fall as processes leave.
pub fn total_ns() -> u64 {
    let bytes = moved_bytes("self")
        .zip(moved_bytes("thread-self"))
        .map_or_else(storage_bytes, |(all, own)| all.saturating_sub(own));
    clock::process_cpu().saturating_sub(clock::thread_cpu())
        + descendants_ticks() * TICK_NS
        + bytes.saturating_mul(NS_PER_BYTE)
}

fn read(task: &str, file: &str) -> String {
    let bytes = fs::read(format!("/proc/{task}/{file}")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into()
}

/// What has been read and written. Those are the file's first two lines.
fn moved_bytes(task: &str) -> Option<u64> {
    let text = read(task, "io");
    let counts = text
        .split_whitespace()
        .filter_map(|it| it.parse::<u64>().ok());
    counts.take(2).reduce(u64::saturating_add)
}

/// The part of that which reaches storage. It is all that a process can learn if it is not dumpable.
fn storage_bytes() -> u64 {
    getrusage(UsageWho::RUSAGE_SELF).map_or(0, |usage| {
        (usage.block_reads() + usage.block_writes()) as u64 * BLOCK_BYTES
    })
}

/// The CPU time of all descendants, with those that have ended.
fn descendants_ticks() -> u64 {
    let (mut ticks, mut unread) = (0, vec!["self".to_owned()]);
    for _ in 0..MAX_PROCESSES {
        let Some(pid) = unread.pop() else { break };
        // After the name come eleven fields, then two of its own time and two of its ended children's.
        let stat = read(&pid, "stat");
        let times = stat
            .rsplit(") ")
            .next()
            .unwrap_or_default()
            .split(' ')
            .skip(11)
            .take(4);
        let times = times.skip(if pid == "self" { 2 } else { 0 });
        ticks += times.filter_map(|it| it.parse::<u64>().ok()).sum::<u64>();
        for thread in fs::read_dir(format!("/proc/{pid}/task"))
            .into_iter()
            .flatten()
            .flatten()
        {
            let children = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
            unread.extend(children.split_whitespace().map(String::from));
        }
    }
    ticks
}
