//! Takes the stack of one of the program's threads from the shim's own.
//!
//! The thread is neither stopped nor signalled, since either could cut its system call short. Linux shows
//! where a blocked thread stands, and all its memory is read with copies that cannot fault. A thread that
//! is running gives only its Python frames, and so does any in a process that is not dumpable.

use std::collections::BTreeSet;

use bytemuck::Zeroable;
use gpufl_abi::batch::MAX_TEXT;
use gpufl_abi::nccl::{MAX_SNAPSHOT_BYTES, Snapshot, SnapshotPart};
use gpufl_abi::python::MAX_FRAMES;
use gpufl_abi::ring::{Content, PAGE_BYTES, flags};

use super::memory::{Checked, Memory, copy_page, with_file};
use super::python::{self, Frames, Walk};
use crate::batch::Batch;
use crate::communicators::Caller;

/// Sends the stack of the first of `threads` that is alive and runs Python, or else is alive. So it
/// passes over PyTorch's autograd thread, which calls most collectives and then waits for more work.
pub fn send(threads: impl Iterator<Item = Caller>) {
    with_file(|| try_send(threads));
}

fn try_send(threads: impl Iterator<Item = Caller>) -> Option<()> {
    let (own, mut memory) = (crate::thread::id(), Checked::zeroed());
    let (mut frames, interpreter) = (Frames::zeroed(), python::interpreter());
    let alive = threads.filter(|it| std::fs::exists(path(it.tid)).unwrap_or(true));
    let starts = alive.map(|it| {
        (
            it,
            interpreter.and_then(|python| python.search(memory.fresh(own), it.pthread, &mut 0)),
        )
    });
    let (Caller { tid, stack, .. }, start) = starts.min_by_key(|(_, start)| start.is_none())?;

    let blocked = blocked_at(tid);
    let (sp, ip) = blocked.unwrap_or_default();
    let mut snapshot = Snapshot {
        thread: tid,
        ..Snapshot::default()
    };
    let mut batch = Batch::new();
    if let Some((interpreter, start)) = interpreter.zip(start) {
        let (layout, memory) = (&interpreter.layout, memory.fresh(own));
        let mut walk = Walk { layout, memory, sp };
        let (hash, is_whole) = walk.run(start, Some(&mut frames));
        // The frames of a running thread may change during the walk. The next snapshot tries again.
        (is_whole || blocked.is_some() || frames.count == MAX_FRAMES).then_some(())?;
        snapshot.python = hash;
        snapshot.flags = if is_whole { 0 } else { flags::PYTHON_TRUNCATED };
        add_frames(&mut batch, hash, &frames, walk)?;
        batch.send();
    }
    if blocked.is_some() && add_pages(&mut batch, own, sp, stack.room_above(sp)) {
        // A thread that has moved meanwhile may have changed those pages.
        (blocked_at(tid) == blocked).then_some(())?;
        (snapshot.sp, snapshot.ip) = (sp, ip);
    }
    batch.add(|batch| batch.event(&snapshot, b""));
    batch.send();
    Some(())
}

fn path(tid: u32) -> String {
    format!("/proc/self/task/{tid}/syscall")
}

/// The stack and instruction pointers of a thread that is not running.
fn blocked_at(tid: u32) -> Option<(u64, u64)> {
    let line = std::fs::read_to_string(path(tid)).ok()?;
    let mut words = line.split_whitespace().rev();
    let mut address = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
    let (ip, sp) = (address()?, address()?);
    Some((sp, ip))
}

fn add_part(batch: &mut Batch, content: Content, key: u64, detail: u32, bytes: &[u8]) {
    let part = SnapshotPart {
        key,
        content: content as u32,
        detail,
    };
    batch.add(|batch| batch.event(&part, bytes));
}

fn add_frames(batch: &mut Batch, key: u64, found: &Frames, mut walk: Walk<Checked>) -> Option<()> {
    let (frames, mut sent) = (&found.frames[..found.count], BTreeSet::new());
    for (frame, &code) in frames.iter().zip(&found.code) {
        if sent.insert(frame.code) {
            // A line table that is too long for a record is left out, since a cut one names wrong lines.
            for part in walk.parts(code)?.iter().filter(|it| it.len <= MAX_TEXT) {
                let mut bytes = vec![0; part.len];
                walk.memory.copy(part.address, &mut bytes)?;
                add_part(batch, part.content, frame.code, part.detail, &bytes);
            }
        }
    }
    add_part(
        batch,
        Content::PythonStack,
        key,
        0,
        bytemuck::cast_slice(frames),
    );
    Some(())
}

/// Returns whether it added any. `own` is the calling thread. `room` is unknown on a fiber's stack, which ends where ordinary memory does.
fn add_pages(batch: &mut Batch, own: u32, sp: u64, room: Option<u64>) -> bool {
    let (first, mut page) = (sp & !(PAGE_BYTES as u64 - 1), [0; PAGE_BYTES]);
    let added = (first..sp.saturating_add(room.unwrap_or(u64::MAX)))
        .step_by(PAGE_BYTES)
        .take(MAX_SNAPSHOT_BYTES / PAGE_BYTES)
        .map_while(|address| {
            copy_page(own, address, &mut page, room.is_none())?;
            add_part(batch, Content::StackPage, address, 0, &page);
            Some(())
        });
    added.count() > 0
}
