//! Walks a thread's Python frames, as eBPF does. The hash covers all that tells one stack from another.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use gpufl_abi::mix;
use gpufl_abi::python::{
    CALLS_MODULE, DIGEST_BYTES, Frame, Layout, MAX_FRAMES, MAX_MODULES, MAX_STRING_BYTES, Module,
    NAME_END_BYTES, Style, TLBC_BEFORE_INSTRUCTIONS, TLBC_ENTRIES, module_call_end, string_state,
};
use gpufl_abi::ring::{Content, MAX_BLOB};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::stacks::memory::Memory;

/// A thread's innermost frame, and the `CFrame` that it runs in, in the styles that have them.
#[derive(Clone, Copy)]
pub struct Start {
    pub frame: u64,
    pub cframe: u64,
}

/// What a walk found, innermost first.
#[derive(Clone, Copy, bytemuck::Zeroable)]
pub struct Frames {
    pub count: usize,
    pub frames: [Frame; MAX_FRAMES],
    /// The address of each frame's code object.
    pub code: [u64; MAX_FRAMES],
    pub module_count: usize,
    pub modules: [Module; MAX_MODULES],
}

/// Where the name, the file or the line table of a code object lies.
pub struct Part {
    pub content: Content,
    pub address: u64,
    pub len: usize,
    /// See [`Content`].
    pub detail: u32,
}

pub struct Walk<'a, M> {
    pub layout: &'a Layout,
    pub memory: &'a mut M,
    /// The stack pointer that anchors count from.
    pub sp: u64,
}

impl<M: Memory> Walk<'_, M> {
    /// The hash of the frames, which is zero if there are none, and whether they are all there.
    #[inline(always)]
    pub fn run(&mut self, start: Start, mut found: Option<&mut Frames>) -> (u64, bool) {
        found
            .iter_mut()
            .for_each(|it| (it.count, it.module_count) = (0, 0));
        let mut hash = 0;
        let is_whole = self.follow(start, &mut hash, found).is_some();
        (hash, is_whole)
    }

    #[inline(always)]
    fn follow(
        &mut self,
        start: Start,
        hash: &mut u64,
        mut found: Option<&mut Frames>,
    ) -> Option<()> {
        let (
            layout,
            Start {
                mut frame,
                mut cframe,
            },
        ) = (self.layout, start);
        let style = Style::from_raw(layout.style)?;
        let (mut count, mut is_anchored) = (0, true);
        // Entry frames take a step each, and yield nothing.
        for _ in 0..=2 * MAX_FRAMES {
            if frame == 0 {
                return Some(());
            }
            let marker: u8 = self.memory.field(frame, layout.frame_marker)?;
            // An address in the C frame of the evaluation loop that begins here.
            let mut anchor = Some(frame);
            if style < Style::EntryFrameViaCFrame || marker < layout.entry_marker {
                (count < MAX_FRAMES).then_some(())?;
                let code = self.memory.field::<u64>(frame, layout.frame_code)? & !3;
                let (key, instruction) = (self.code_key(code)?, self.instruction(frame, code)?);
                *hash = mix(mix(*hash, key), instruction as u64) | 1;
                if let Some(found) = &mut found {
                    found.frames[count] = Frame {
                        code: key,
                        instruction,
                        anchor: 0,
                    };
                    (found.code[count], found.count) = (code, count + 1);
                }
                if key & CALLS_MODULE != 0 {
                    *hash = mix(*hash, self.module(frame, found.as_deref_mut())?) | 1;
                }
                (count, is_anchored, anchor) = (count + 1, false, None);
                if style == Style::CFramePerFrame || style == Style::EntryFlag && marker != 0 {
                    anchor = Some(cframe);
                    cframe = self.memory.field(cframe, layout.cframe_previous)?;
                }
            }
            if let Some(address) = anchor.filter(|_| !is_anchored) {
                let above = u32::try_from(address.wrapping_sub(self.sp)).unwrap_or(u32::MAX);
                (*hash, is_anchored) = (mix(*hash, above.into()) | 1, true);
                if let Some(found) = &mut found {
                    found.frames[count - 1].anchor = above.max(1);
                }
            }
            frame = self.memory.field(frame, layout.frame_previous)?;
        }
        None
    }

    /// The address of the module that a frame calls. The frames further in show its class.
    #[inline(always)]
    fn module(&mut self, frame: u64, found: Option<&mut Frames>) -> Option<u64> {
        let address = self.memory.field::<u64>(frame, self.layout.frame_locals)? & !3;
        if let Some(found) = found.filter(|it| it.module_count < MAX_MODULES) {
            let class = self.memory.doubtful_field(address, self.layout.object_type);
            let (class, mut word) = (class.unwrap_or(0), |at| self.memory.doubtful_field(at, 0));
            let dict = self.layout.dict_pointer(address, class, &mut word);
            let dict = dict.and_then(word).unwrap_or(0);
            found.modules[found.module_count] = Module {
                address,
                class,
                dict,
            };
            found.module_count += 1;
        }
        Some(address)
    }

    #[inline(always)]
    fn instruction(&mut self, frame: u64, code: u64) -> Option<i32> {
        let (layout, memory) = (self.layout, &mut *self.memory);
        if layout.style == Style::CFramePerFrame as u8 {
            return Some(
                memory
                    .field::<i32>(frame, layout.frame_instruction)?
                    .wrapping_mul(2),
            );
        }
        let mut start = code.wrapping_add(layout.code_instructions.into());
        if layout.frame_tlbc_index != 0
            && let copy @ 1.. = memory.field::<u32>(frame, layout.frame_tlbc_index.into())?
        {
            // Another thread may replace the array of copies.
            let at = layout.code_instructions - TLBC_BEFORE_INSTRUCTIONS;
            let entry = TLBC_ENTRIES + 8 * u64::from(copy);
            start = memory
                .field(code, at)
                .and_then(|copies: u64| memory.doubtful_field(copies.wrapping_add(entry), 0))?;
        }
        let offset = memory
            .field::<u64>(frame, layout.frame_instruction)?
            .wrapping_sub(start);
        // A sample can catch a frame between two copies of its bytecode. It then has no line.
        Some(i32::try_from(offset as i64).unwrap_or(i32::MAX))
    }

    /// A freed code object's address is soon reused. `co_version` tells the two apart, and where there
    /// is none, their names and line tables do.
    #[inline(always)]
    fn code_key(&mut self, code: u64) -> Option<u64> {
        let layout = self.layout;
        (self.memory.field(code, layout.object_type) == Some(layout.code_type_address))
            .then_some(())?;
        let first_line: u32 = self.memory.field(code, layout.code_first_line)?;
        let version: u32 = match layout.code_version {
            0 => 0,
            at => self.memory.field(code, at)?,
        };
        let mut key = mix(
            mix(0, code),
            u64::from(first_line) << 32 | u64::from(version),
        );
        if version == 0 {
            for part in self.parts(code)? {
                let mut end = [0; DIGEST_BYTES];
                let end = &mut end[..part.len.min(DIGEST_BYTES)];
                self.memory
                    .copy(part.address + (part.len - end.len()) as u64, end)?;
                key = xxh3_64_with_seed(end, mix(key, part.len as u64));
            }
        }
        // Reading the name would be a further miss in the cache, or a system call.
        static RECENT: [AtomicU64; 512] = [const { AtomicU64::new(0) }; _];
        let (key, slot) = (key << 2 | 1, &RECENT[(key >> 32) as usize % RECENT.len()]);
        let mut whole = slot.load(Relaxed);
        if whole & !CALLS_MODULE != key {
            whole = key | (u64::from(self.calls_module(code)?) * CALLS_MODULE);
            slot.store(whole, Relaxed);
        }
        Some(whole)
    }

    /// Whether it is a function through which PyTorch calls a module.
    #[inline(always)]
    fn calls_module(&mut self, code: u64) -> Option<bool> {
        let name = self.memory.field(code, self.layout.code_name)?;
        let Some(end) = module_call_end(self.memory.field(name, self.layout.string_length)?) else {
            return Some(false);
        };
        let name = self.string(name, Content::CodeName)?;
        let last = (name.len.checked_sub(NAME_END_BYTES)).map(|skip| name.address + skip as u64);
        Some(last.and_then(|at| self.memory.field(at, 0)) == Some(end))
    }

    #[inline(always)]
    pub fn parts(&mut self, code: u64) -> Option<[Part; 3]> {
        let layout = self.layout;
        let name = self.memory.field(code, layout.code_name)?;
        let file = self.memory.field(code, layout.code_file)?;
        let lines: u64 = self.memory.field(code, layout.code_lines)?;
        let table = Part {
            content: Content::CodeLines,
            address: lines.wrapping_add(layout.bytes_data.into()),
            len: MAX_BLOB.min(self.memory.field(lines, layout.bytes_length)?),
            detail: self.memory.field(code, layout.code_first_line)?,
        };
        Some([
            self.string(name, Content::CodeName)?,
            self.string(file, Content::CodeFile)?,
            table,
        ])
    }

    #[inline(always)]
    fn string(&mut self, string: u64, content: Content) -> Option<Part> {
        let layout = self.layout;
        let state = self.memory.field::<u32>(string, layout.string_state)?;
        let state = u64::from(state.checked_shr(layout.string_state_shift.into())?);
        let data = match state & string_state::ASCII {
            0 => layout.string_compact_data,
            _ => layout.string_ascii_data,
        };
        // Only a subclass of `str` keeps its characters elsewhere. Its text is taken to be empty.
        let characters = match state & string_state::COMPACT {
            0 => 0,
            _ => self.memory.field::<usize>(string, layout.string_length)?,
        };
        let width = string_state::width(state) as usize;
        Some(Part {
            content,
            address: string.wrapping_add(data.into()),
            len: characters.wrapping_mul(width).min(MAX_STRING_BYTES),
            detail: width as u32,
        })
    }
}
