//! Completes an event with its ranges and stacks, and writes it to the channel. eBPF does the same at a
//! probe. Nothing here allocates, locks or touches a thread-local, so a signal handler may use it.

mod sent;

use gpufl_abi::call::{MAX_RANGE_PATH, RangePath};
use gpufl_abi::ring::{
    Content, Event, MAX_BLOB, MAX_STACK_PAGES, PAGE_BYTES, PAGE_KEPT_NS, PageCopy, Source, flags,
};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::memory::{Checked, Memory, Plain, checked_copy, copy_page};
use super::python::{self, Frames, Start, Walk};
use crate::channel::Channel;
use crate::thread::ThreadStack;

/// How a thread's Python frames can be found.
pub enum Python {
    Absent,
    At(Plain, Start),
    Unknown,
}

/// One thread's means to send events.
#[derive(bytemuck::Zeroable)]
pub struct Capturer {
    pub tid: u32,
    pthread: u64,
    stack: ThreadStack,
    /// Where the search for the thread's Python state begins.
    pub python_state: u64,
    /// The hash and the time of the last kept page, by its address.
    kept: [(u64, u64); MAX_STACK_PAGES],
    checked: Checked,
    buffers: Buffers,
}

#[derive(bytemuck::Zeroable)]
struct Buffers {
    frames: Frames,
    bytes: [u8; MAX_BLOB],
}

impl Capturer {
    /// For the calling thread. Most of it is never touched, and so takes no memory.
    pub fn new(stack: ThreadStack) -> Box<Self> {
        // SAFETY: it is `Zeroable`, and `pthread_self` takes no arguments.
        let (mut new, pthread) = unsafe {
            (
                Box::<Self>::new_zeroed().assume_init(),
                libc::pthread_self(),
            )
        };
        (new.tid, new.pthread, new.stack) = (crate::thread::id(), pthread, stack);
        new
    }

    /// The event must have its header. Its native stack is copied unless it is known.
    pub fn send(&mut self, channel: Channel, event: &mut Event, python: Python) {
        self.add_ranges(channel, event);
        if let Some(interpreter) = python::interpreter() {
            let (layout, sp, buffers) =
                (&interpreter.layout, event.registers.sp, &mut self.buffers);
            match python {
                Python::Absent => {}
                Python::At(mut memory, start) => {
                    let memory = &mut memory;
                    buffers.add_python(channel, event, Walk { layout, memory, sp }, start);
                }
                Python::Unknown => {
                    let memory = self.checked.fresh(self.tid);
                    if let Some(start) =
                        interpreter.search(memory, self.pthread, &mut self.python_state)
                    {
                        buffers.add_python(channel, event, Walk { layout, memory, sp }, start);
                    }
                }
            }
        }
        if event.known_stack == 0 {
            self.add_pages(channel, event);
        }
        channel.send_event(event);
    }

    fn add_ranges(&mut self, channel: Channel, event: &mut Event) -> Option<()> {
        let is_sample = event.source == Source::Sample as u8;
        let path: RangePath = match is_sample {
            true => self.checked.fresh(self.tid).field(event.call.ranges, 0)?,
            // SAFETY: it is the calling thread's own.
            false => unsafe { Plain::new() }.field(event.call.ranges, 0)?,
        };
        let id = sent::id(channel, &event.header, Content::RangePath, path.hash);
        if path.hash != 0 && !sent::has(id) {
            let text = &mut self.buffers.bytes[..MAX_RANGE_PATH.min(path.len as usize)];
            checked_copy(self.tid, path.text, text)?;
            (channel.send(event.header, Content::RangePath, path.hash, 0, text)).then_some(())?;
            // A sample may have caught the thread between writing the text and the hash.
            (!is_sample).then(|| sent::add(id));
        }
        event.ranges = path.hash;
        Some(())
    }

    /// On a fiber's stack the top is unknown, so it takes what can be read.
    fn add_pages(&mut self, channel: Channel, event: &mut Event) {
        let (sp, now_ns) = (event.registers.sp, event.header.time_ns);
        let room = self.stack.room_above(sp);
        let top = sp.saturating_add(room.unwrap_or(u64::MAX));
        let page = &mut self.buffers.bytes[..PAGE_BYTES];
        for address in (sp & !(PAGE_BYTES as u64 - 1)..top)
            .step_by(PAGE_BYTES)
            .take(MAX_STACK_PAGES)
        {
            if copy_page(self.tid, address, page, room.is_none()).is_none() {
                break;
            }
            // The thread goes on copying its stack until the recorder has taught it, and most pages
            // stay the same. A sample can interrupt a call's capture, and must not change what that
            // refers to.
            let hash = xxh3_64_with_seed(page, gpufl_abi::mix(channel.serial, address));
            let kept = &mut self.kept[address as usize / PAGE_BYTES % MAX_STACK_PAGES];
            let (copy, bytes) = match *kept {
                _ if event.source == Source::Sample as u8 => (PageCopy::Plain, &page[..]),
                (old, sent_ns) if old == hash && now_ns < sent_ns + PAGE_KEPT_NS => {
                    (PageCopy::Unchanged, &[][..])
                }
                _ => (PageCopy::Kept, &page[..]),
            };
            if !channel.send(
                event.header,
                Content::StackPage,
                address,
                copy as u32,
                bytes,
            ) {
                event.pages = 0;
                break;
            }
            if copy == PageCopy::Kept {
                *kept = (hash, now_ns);
            }
            event.pages += 1;
        }
    }
}

impl Buffers {
    fn add_python(
        &mut self,
        channel: Channel,
        event: &mut Event,
        mut walk: Walk<impl Memory>,
        start: Start,
    ) {
        let (hash, is_whole) = walk.run(start, None);
        event.python = hash;
        if !is_whole {
            event.flags |= flags::PYTHON_TRUNCATED;
        }
        let id = sent::id(channel, &event.header, Content::PythonStack, hash);
        if hash != 0 && !sent::has(id) {
            walk.run(start, Some(&mut self.frames));
            match self.send_frames(channel, event, walk) {
                Some(()) => sent::add(id),
                None => (event.python, event.flags) = (0, event.flags | flags::PYTHON_LOST),
            }
        }
    }

    /// Sends the frames, after whichever of their code objects are new. Those are read now, since they
    /// may be freed before the recorder could.
    fn send_frames(
        &mut self,
        channel: Channel,
        event: &Event,
        mut walk: Walk<impl Memory>,
    ) -> Option<()> {
        let send = |content, key, detail, bytes: &[u8]| {
            (channel.send(event.header, content, key, detail, bytes)).then_some(())
        };
        let frames = &self.frames.frames[..self.frames.count];
        for (frame, &code) in frames.iter().zip(&self.frames.code) {
            let id = sent::id(channel, &event.header, Content::CodeName, frame.code);
            if !sent::has(id) {
                for part in walk.parts(code)? {
                    let bytes = &mut self.bytes[..part.len];
                    walk.memory.copy(part.address, bytes)?;
                    send(part.content, frame.code, part.detail, bytes)?;
                }
                sent::add(id);
            }
        }
        if let modules @ [_, ..] = &self.frames.modules[..self.frames.module_count] {
            send(
                Content::Modules,
                event.python,
                0,
                bytemuck::cast_slice(modules),
            )?;
        }
        send(
            Content::PythonStack,
            event.python,
            0,
            bytemuck::cast_slice(frames),
        )
    }
}
