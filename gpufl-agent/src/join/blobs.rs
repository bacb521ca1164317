//! The blobs that a process's events refer to: Python stacks, code objects, modules and range paths.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use gpufl_abi::call::FRAMES_DOMAIN;
use gpufl_abi::python::{CALLS_MODULE, Frame as RawFrame};
use gpufl_abi::ring::{Blob, Content, Event, flags};
use gpufl_stacks::python::{Interpreter, decode_string, line_number};
use gpufl_store::{Frame, FrameKind, Stack};

use super::compiled::{self, LineMap};

/// Events of one generation are still in the ring when the next begins.
const GENERATIONS: usize = 3;
const UNREADABLE: &str = "[python frame not read]";

#[derive(Default)]
struct Code {
    name: Option<Arc<str>>,
    file: Option<Arc<str>>,
    /// The table and the first line.
    lines: Option<(Box<[u8]>, i32)>,
}

#[derive(Default)]
struct Generation {
    number: u32,
    stacks: HashMap<u64, Box<[RawFrame]>>,
    /// The paths of a stack's modules, innermost first, each ended by a NUL.
    modules: HashMap<u64, Box<str>>,
    code: HashMap<u64, Code>,
    /// Each path, and the model's frames in it.
    ranges: HashMap<u64, (Arc<str>, Stack)>,
    /// By the name of the generated file.
    line_maps: HashMap<Box<str>, LineMap>,
}

#[derive(Default)]
pub struct Blobs {
    pub interpreter: Option<Arc<Interpreter>>,
    /// Newest first.
    generations: VecDeque<Generation>,
}

/// An event's Python frames, innermost first.
#[derive(Default)]
pub struct PythonStack<'a> {
    pub raw: &'a [RawFrame],
    /// For each of those: the module that it calls, and itself. The interpreter's own stubs have neither.
    pub frames: Vec<[Option<Frame>; 2]>,
    /// Whether any part could not be read. A later event may bring it.
    pub incomplete: bool,
}

impl Blobs {
    pub fn add(&mut self, blob: &Blob, bytes: Box<[u8]>) {
        let number = blob.header.generation;
        let index = self
            .generations
            .iter()
            .position(|generation| generation.number == number)
            .unwrap_or_else(|| {
                self.generations.truncate(GENERATIONS - 1);
                self.generations.push_front(Generation {
                    number,
                    ..Generation::default()
                });
                0
            });
        let Generation {
            stacks,
            modules,
            code,
            ranges,
            line_maps,
            ..
        } = &mut self.generations[index];
        let text = || Some(decode_string(blob.detail as u8, &bytes).into());
        match Content::from_raw(blob.header.content) {
            Some(Content::PythonStack) => {
                stacks.insert(
                    blob.key,
                    bytes
                        .chunks_exact(size_of::<RawFrame>())
                        .map(bytemuck::pod_read_unaligned)
                        .collect(),
                );
            }
            Some(Content::Modules) => {
                modules.insert(blob.key, String::from_utf8_lossy(&bytes).into());
            }
            Some(Content::CodeName) => code.entry(blob.key).or_default().name = text(),
            Some(Content::CodeFile) => code.entry(blob.key).or_default().file = text(),
            Some(Content::CodeLines) => {
                code.entry(blob.key).or_default().lines = Some((bytes, blob.detail as i32))
            }
            Some(Content::RangePath) => {
                let text = String::from_utf8_lossy(&bytes);
                let mut fields = text.split_terminator('\0');
                let pairs = std::iter::from_fn(|| Some((fields.next()?, fields.next()?)));
                let (frames, path): (Vec<_>, Vec<_>) = pairs.partition(|it| it.0 == FRAMES_DOMAIN);
                let frames = compiled::frames(&String::from_iter(frames.iter().map(|it| it.1)));
                ranges.insert(blob.key, (gpufl_store::range_path(path).into(), frames));
            }
            Some(Content::LineMap) => {
                let text = String::from_utf8_lossy(&bytes);
                let (name, map) = LineMap::parse(&text);
                line_maps.insert(name.into(), map);
            }
            _ => {}
        }
    }

    fn generation(&self, event: &Event) -> Option<&Generation> {
        self.generations
            .iter()
            .find(|generation| generation.number == event.header.generation)
    }

    /// The event's path of ranges, and the model's frames that XLA gave with them.
    pub fn ranges(&self, event: &Event) -> Option<&(Arc<str>, Stack)> {
        (event.ranges != 0).then(|| self.generation(event)?.ranges.get(&event.ranges))?
    }

    /// The model's frames behind the innermost frame that `torch.compile` generated.
    pub fn compiled_from(&self, event: &Event, frames: &[Frame]) -> Option<Stack> {
        let maps = &self.generation(event)?.line_maps;
        let (map, line) = frames.iter().rev().find_map(|frame| {
            Some((
                maps.get(frame.file.as_deref()?.rsplit('/').next()?)?,
                frame.line?,
            ))
        })?;
        map.at(line)
    }

    /// It is `None` if the event had Python frames, and they are gone.
    pub fn python(&self, event: &Event) -> Option<PythonStack<'_>> {
        if event.python == 0 {
            return Some(PythonStack::default());
        }
        let (generation, version) = (self.generation(event)?, self.interpreter.as_ref()?.version);
        let raw = generation.stacks.get(&event.python)?;
        let mut incomplete = false;
        let mut frame = |raw: &RawFrame| {
            let Some(Code {
                name: Some(name),
                file: Some(file),
                lines,
            }) = generation.code.get(&raw.code)
            else {
                incomplete = true;
                return Some(Frame::new(FrameKind::Marker, UNREADABLE));
            };
            incomplete |= lines.is_none();
            let line = lines
                .as_ref()
                .and_then(|(table, first)| line_number(version, table, *first, raw.instruction));
            // From 3.13, an inlined call of a class runs under a stub that tracebacks leave out.
            let is_stub = &**name == "__init__" && file == name;
            (!is_stub).then(|| Frame {
                file: Some(file.clone()),
                line,
                ..Frame::new(FrameKind::Python, name.clone())
            })
        };
        let paths = generation.modules.get(&event.python);
        let paths = paths.filter(|_| event.flags & flags::MODULES_REPLACED == 0);
        let mut paths = paths.map_or("", |paths| paths).split('\0');
        let mut module = |raw: &RawFrame| {
            let path = (raw.code & CALLS_MODULE != 0).then(|| paths.next())??;
            (!path.is_empty()).then(|| Frame::new(FrameKind::Module, path))
        };
        let frames = raw.iter().map(|raw| [module(raw), frame(raw)]).collect();
        Some(PythonStack {
            raw,
            frames,
            incomplete,
        })
    }
}
