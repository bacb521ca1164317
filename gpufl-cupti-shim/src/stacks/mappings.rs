//! Tells the channel's recorder which code is mapped where. The process may end before it could look.
//!
//! Asking the loader could deadlock: a program may hold its lock while it waits for the GIL. And
//! `/proc/self/maps` takes milliseconds in a large process. So that is read when the total size of the
//! code has changed or a library was unloaded, and otherwise only as often as costs little.

use std::sync::Mutex;

use gpufl_abi::ring::Content;
use xxhash_rust::xxh3::xxh3_64;

use crate::channel::{self, Channel};
use crate::{Map, clock, control, guard, new_map, thread};

struct Sent {
    /// The channel, and a hash of the stack epoch and the size of the code.
    state: (u64, u64),
    /// The hash of each line.
    lines: Map<u64, ()>,
    read_ns: u64,
    cost_ns: u64,
    changes: u64,
}

static SENT: Mutex<Sent> = Mutex::new(Sent {
    state: (0, 0),
    lines: new_map(),
    read_ns: 0,
    cost_ns: 0,
    changes: 0,
});

/// It changes with the size of the libraries' code.
fn size_hash() -> Option<u64> {
    // The process's own files are empty once its main thread has ended.
    let status = std::fs::read("/proc/thread-self/status").ok()?;
    let mut lines = status.split(|&byte| byte == b'\n');
    Some(lines.find(|it| it.starts_with(b"VmLib")).map_or(0, xxh3_64))
}

/// Runs `dlclose`. A library that takes an unloaded one's place may have its size, and even its stacks.
/// A new epoch drops those, and makes [`send_new`] look again.
pub fn while_unloading<T>(close: impl FnOnce() -> T) -> T {
    let size = || guard::catch(|| channel::current().and_then(|_| size_hash()));
    let (before, result) = (size(), close());
    if before != size() {
        control::begin_stack_epoch();
    }
    result
}

/// Sends what is new, and gives a number that changes when anything was. Without a sign of change, it
/// spends at most one part in `thrift` of the time.
pub fn send_new(channel: Channel, thrift: u64) -> Option<u64> {
    let state = (channel.serial, control::stack_epoch() ^ size_hash()?);
    let sent = &mut *guard::lock_with_timeout(&SENT)?;
    let header = channel.header(thread::id());
    if state == sent.state && header.time_ns < sent.read_ns + thrift * sent.cost_ns {
        return Some(sent.changes);
    }
    let maps = std::fs::read("/proc/thread-self/maps").ok()?;
    let mut before = std::mem::replace(&mut sent.lines, new_map());
    if std::mem::replace(&mut sent.state, state).0 != channel.serial {
        before.clear();
    }
    let is_code = |line: &&[u8]| {
        let permissions = line.split(|&byte| byte == b' ').nth(1);
        permissions.is_some_and(|it| it.contains(&b'x'))
    };
    for line in maps.split(|&byte| byte == b'\n').filter(is_code) {
        let (hash, send) = (xxh3_64(line), || {
            channel.send(header, Content::Mapping, 0, 0, line)
        });
        let is_new = !before.contains_key(&hash);
        sent.changes += u64::from(is_new);
        match !is_new || send() {
            true => _ = sent.lines.insert(hash, ()),
            false => sent.state.1 = 0,
        }
    }
    sent.read_ns = clock::monotonic();
    // A thread that was preempted has measured too much.
    sent.cost_ns = (sent.read_ns - header.time_ns).min(2 * maps.len() as u64 * 10);
    Some(sent.changes)
}
