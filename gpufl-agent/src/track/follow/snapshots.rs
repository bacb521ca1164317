//! Unwinds the stacks that a shim takes of a thread which has stopped calling NCCL.

use std::sync::Arc;

use gpufl_abi::batch::{Reader, Tag};
use gpufl_abi::nccl::{MAX_SNAPSHOT_BYTES, Snapshot, SnapshotPart};
use gpufl_abi::ring::{Blob, Content, Event, Header, Source};
use gpufl_stacks::{End, Registers};

use super::Follower;
use crate::step::{Item, NativeStack};
use crate::track::process::Process;

/// How many values of the frame pointer are tried for one stack.
const MAX_GUESSES: usize = 32;

/// A copy of a stack.
#[derive(Default)]
struct Memory {
    start: u64,
    bytes: Vec<u8>,
}

impl Memory {
    fn word(&self, address: u64) -> Option<u64> {
        let offset = usize::try_from(address.checked_sub(self.start)?).ok()?;
        Some(u64::from_ne_bytes(
            *self.bytes.get(offset..)?.first_chunk()?,
        ))
    }
}

impl Follower {
    /// Hands on the first snapshot in a batch, and the blobs before it.
    pub fn snapshot(&mut self, process: &mut Process, sender: Header, batch: &[u8]) -> Option<()> {
        let generation = process.followed.as_ref()?.known.generation;
        let header = Header {
            generation,
            ..sender
        };
        let mut memory = Memory::default();
        for record in Reader::new(batch).ok()?.flatten() {
            match record.tag {
                Some(Tag::SnapshotPart) => {
                    let part: SnapshotPart = record.body().ok()?;
                    self.snapshot_part(process, header, part, record.text, &mut memory)?;
                }
                Some(Tag::Snapshot) => {
                    let snapshot: Snapshot = record.body().ok()?;
                    let event = Box::new(Event {
                        header: Header {
                            tid: snapshot.thread,
                            ..header
                        },
                        python: snapshot.python,
                        source: Source::Sample as u8,
                        flags: snapshot.flags,
                        ..Event::default()
                    });
                    let native = (snapshot.ip != 0)
                        .then(|| self.unwind_blocked(process, &snapshot, &memory, header.time_ns));
                    self.send(process, Item::Snapshot { event, native });
                    break;
                }
                _ => {}
            }
        }
        Some(())
    }

    fn snapshot_part(
        &mut self,
        process: &mut Process,
        mut header: Header,
        part: SnapshotPart,
        bytes: &[u8],
        memory: &mut Memory,
    ) -> Option<()> {
        match Content::from_raw(part.content)? {
            Content::StackPage if memory.bytes.len() < MAX_SNAPSHOT_BYTES => {
                if memory.bytes.is_empty() {
                    memory.start = part.key;
                }
                memory.bytes.extend_from_slice(bytes);
            }
            Content::PythonStack | Content::CodeName | Content::CodeFile | Content::CodeLines => {
                header.content = part.content;
                let blob = Blob {
                    header,
                    key: part.key,
                    len: bytes.len() as u32,
                    detail: part.detail,
                };
                self.send(process, Item::Blob(blob, bytes.into()));
                self.charge(process, bytes.len());
            }
            _ => return None,
        }
        Some(())
    }

    /// Linux does not show a blocked thread's frame pointer. Most code saves it before it is needed. If not,
    /// it is the first address in the frame that lies below a return address and leads to the root.
    fn unwind_blocked(
        &mut self,
        process: &Process,
        snapshot: &Snapshot,
        memory: &Memory,
        time: u64,
    ) -> Arc<NativeStack> {
        let Snapshot { ip, sp, .. } = *snapshot;
        let interpreter = (process.followed.as_ref()).and_then(|it| it.interpreter.as_deref());
        let mut unwind = |bp| {
            let read = |slot: u32| memory.word(sp.checked_add(slot.into())?);
            (self.unwinder).unwind(
                &process.space,
                interpreter,
                time,
                Registers {
                    ip,
                    sp,
                    bp,
                    link: None,
                },
                read,
            )
        };
        let mut stack = unwind(0);
        if stack.end == End::Failed {
            let frame = stack.frames.last().map_or(0, |frame| frame.stack.start);
            let addresses = (sp.saturating_add(frame.into())..u64::MAX - 8).step_by(8);
            let guesses = addresses
                .map_while(|bp| Some((bp, memory.word(bp + 8)? & gpufl_abi::address_mask())))
                .filter(|&(_, caller)| process.space.find(time, caller).is_some());
            let mut stacks = guesses.take(MAX_GUESSES).map(|(bp, _)| unwind(bp));
            stack = stacks.find(|it| it.end == End::Root).unwrap_or(stack);
        }
        NativeStack::uncached(stack.frames, stack.end)
    }
}
