//! Walks a stopped interpreter's frames as [`Layout`] describes them, the way that eBPF does.

use std::fs::File;
use std::os::unix::fs::FileExt;

use gpufl_abi::python::{Frame, Layout, Style, TLBC_BEFORE_INSTRUCTIONS, TLBC_ENTRIES};
use gpufl_stacks::python::{Interpreter, decode_string, line_number};

use crate::harness::Snapshot;

pub struct Walker<'a> {
    pub memory: File,
    pub interpreter: &'a Interpreter,
}

impl Walker<'_> {
    fn bytes(&self, address: u64, len: u64) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        self.memory.read_exact_at(&mut bytes, address).unwrap();
        bytes
    }

    fn word(&self, address: u64, offset: impl Into<u64>) -> u64 {
        u64::from_le_bytes(self.bytes(address + offset.into(), 8).try_into().unwrap())
    }

    fn string(&self, address: u64) -> String {
        let layout = &self.interpreter.layout;
        let state = (self.word(address, layout.string_state) >> layout.string_state_shift) as u8;
        let kind = state >> 2 & 7;
        let data = if state & 0x40 == 0 {
            layout.string_compact_data
        } else {
            layout.string_ascii_data
        };
        let len = self.word(address, layout.string_length) * u64::from(kind);
        decode_string(kind, &self.bytes(address + u64::from(data), len))
    }

    fn bytecode_start(&self, frame: u64, code: u64) -> u64 {
        let layout = &self.interpreter.layout;
        if layout.frame_tlbc_index == 0 {
            return code + u64::from(layout.code_instructions);
        }
        let index = self.word(frame, layout.frame_tlbc_index) as u32;
        let copies = self.word(code, layout.code_instructions - TLBC_BEFORE_INSTRUCTIONS);
        self.word(copies, TLBC_ENTRIES + 8 * u64::from(index))
    }

    /// The frames of the thread that took `snapshot`, leaf first. A key is the code's address.
    pub fn frames(&self, snapshot: &Snapshot) -> Vec<Frame> {
        let layout: &Layout = &self.interpreter.layout;
        let style = Style::from_raw(layout.style).unwrap();
        let interpreter = self.word(layout.interpreters_address, 0u8);
        let mut thread = self.word(interpreter, layout.interpreter_threads);
        while self.word(thread, layout.thread_id) != snapshot.thread_pointer {
            thread = self.word(thread, layout.thread_next);
        }
        let mut cframe = self.word(thread, layout.thread_cframe);
        let mut frame = match style {
            Style::CFramePerFrame | Style::EntryFrame => self.word(thread, layout.thread_frame),
            _ => self.word(cframe, layout.cframe_frame),
        };
        let anchor = |address: u64| u32::try_from(address - snapshot.registers.sp).unwrap();
        let mut frames: Vec<Frame> = Vec::new();
        while frame != 0 {
            let marker = self.word(frame, layout.frame_marker) as u8;
            if style >= Style::EntryFrameViaCFrame && marker >= layout.entry_marker {
                // The base frame comes after an entry frame.
                if let Some(last) = frames.last_mut().filter(|last| last.anchor == 0) {
                    last.anchor = anchor(frame);
                }
            } else {
                let code = self.word(frame, layout.frame_code) & !3;
                assert_eq!(
                    self.word(code, layout.object_type),
                    layout.code_type_address
                );
                let instruction = self.word(frame, layout.frame_instruction);
                let instruction = match style {
                    Style::CFramePerFrame => instruction as i32 * 2,
                    _ => instruction.wrapping_sub(self.bytecode_start(frame, code)) as i32,
                };
                frames.push(Frame {
                    code,
                    instruction,
                    anchor: 0,
                });
                if style == Style::CFramePerFrame || (style == Style::EntryFlag && marker != 0) {
                    frames.last_mut().unwrap().anchor = anchor(cframe);
                    cframe = self.word(cframe, layout.cframe_previous);
                }
            }
            frame = self.word(frame, layout.frame_previous);
        }
        frames
    }

    /// `name (file:line)`.
    pub fn describe(&self, frame: &Frame) -> String {
        let layout = &self.interpreter.layout;
        let name = self.string(self.word(frame.code, layout.code_name));
        let file = self.string(self.word(frame.code, layout.code_file));
        let table = self.word(frame.code, layout.code_lines);
        let table = self.bytes(
            table + u64::from(layout.bytes_data),
            self.word(table, layout.bytes_length),
        );
        let first_line = self.word(frame.code, layout.code_first_line) as i32;
        let line = line_number(
            self.interpreter.version,
            &table,
            first_line,
            frame.instruction,
        );
        format!("{name} ({file}:{})", line.unwrap())
    }
}
