//! Reads what a process's Python stacks say of its model, from its memory: the paths of PyTorch's
//! modules, and the lines behind `torch.compile`'s code.
//!
//! Stacks tell modules apart by address, and a new model can take the addresses of an old one. So after
//! each round, the stacks that it had are checked against the process's memory, before any is named.

use std::cell::Cell;
use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};
use gpufl_abi::python::Module;
use gpufl_abi::ring::{Blob, Content, Event, flags};
use gpufl_stacks::python::{ModuleNames, Named, Objects, ReadFile, line_map};

use crate::clock::SECOND;
use crate::memory::read as read_memory;
use crate::procfs::small_file_in_root;
use crate::step::Memory;
use crate::watchdog;

/// The class of `torch.compile`'s code. It is no module.
const COMPILED_GRAPH: &str = "CompiledFxGraph";
const MAX_GRAPHS: usize = 4096;
const MAX_SOURCE_BYTES: usize = 512 << 10;
/// How many reads a process gets in a second for each [`Purpose`], so that it cannot hold up the others
/// for long. A long read counts once for each [`READ_BYTES`].
const MAX_READS: usize = 400_000;
const READ_BYTES: usize = 512;
/// Events of one generation still come when the next has begun.
const GENERATIONS: usize = 3;
/// How much may be read for those, since only the current generation's memory is bounded.
const MAX_LATE_BYTES: usize = 16 << 20;

#[derive(Clone, Copy)]
enum Purpose {
    Naming,
    Checking,
}

/// What the watchdog's thread works on. It is lost if that thread blocks.
#[derive(Default)]
struct Reader {
    names: ModuleNames,
    /// The graphs whose lines were read, each by its generation and address.
    graphs: HashSet<(u32, u64)>,
}

/// One generation's stacks that have modules, by their keys. A replaced one has `None`.
type Stacks = HashMap<u64, Option<Named>>;

#[derive(Default)]
pub struct Modules {
    reader: Reader,
    /// By generation, newest first.
    stacks: VecDeque<(u32, Stacks)>,
    /// By purpose, until `reads_end`.
    reads: [usize; 2],
    reads_end: u64,
    next_renewal: u64,
    late_bytes: usize,
}

impl Modules {
    /// What `join` gets for a blob of [`Module`]s: a line map for each new graph, and then the path of each
    /// module, ended by a NUL. An unknown path is empty. It also gives the bytes that it keeps.
    pub fn describe(
        &mut self,
        memory: Memory,
        blob: &Blob,
        bytes: &[u8],
        now: u64,
    ) -> Option<(Vec<(Content, String)>, usize)> {
        let modules = bytes.chunks_exact(size_of::<Module>()).rev();
        let modules: Vec<Module> = modules.map(bytemuck::pod_read_unaligned).collect();
        if self.reader.graphs.len() > MAX_GRAPHS {
            self.reader.graphs.clear();
        }
        let generation = blob.header.generation;
        let is_late = generation != memory.generation;
        let has_room = !is_late || self.late_bytes < MAX_LATE_BYTES;
        let describe = move |reader: &mut Reader, objects: &Objects, read_file: ReadFile| {
            let (paths, named) = reader.names.paths(objects, &modules);
            let (mut blobs, mut text) = (Vec::new(), String::new());
            for (module, path) in modules.iter().zip(paths).rev() {
                if path != COMPILED_GRAPH {
                    text += &path.replace('\0', " ");
                } else if has_room && reader.graphs.insert((generation, module.address)) {
                    let map = line_map(objects, module.address, read_file);
                    blobs.extend(map.map(|it| (Content::LineMap, it)));
                }
                text.push('\0');
            }
            blobs.push((Content::Modules, text));
            (blobs, named)
        };
        let (blobs, named) = self.read(memory, Purpose::Naming, now, describe)?;
        if is_late {
            self.late_bytes += blobs.iter().map(|(_, text)| text.len()).sum::<usize>();
        }
        if self.stacks_of(generation).is_none() {
            self.stacks.truncate(GENERATIONS - 1);
            self.stacks.push_front((generation, Stacks::default()));
        }
        let bytes = named.bytes();
        // `join` may keep the first names of a stack that is sent again.
        (self.stacks_of(generation)?.entry(blob.key)).or_insert(Some(named));
        Some((blobs, bytes))
    }

    fn stacks_of(&mut self, generation: u32) -> Option<&mut Stacks> {
        Some(&mut self.stacks.iter_mut().find(|it| it.0 == generation)?.1)
    }

    fn stack(&mut self, (generation, key): (u32, u64)) -> Option<&mut Option<Named>> {
        self.stacks_of(generation)?.get_mut(&key)
    }

    /// Flags those of a round's `events` whose modules may not have the paths that `join` was given. It
    /// returns whether the process needs a new generation, in which they would be named anew.
    pub fn check(&mut self, memory: Memory, events: Vec<&mut Event>, now: u64) -> bool {
        let key = |event: &Event| (event.header.generation, event.python);
        let keys = HashSet::from_iter(events.iter().map(|event| key(event)));
        let named = keys
            .into_iter()
            .filter_map(|key| Some((key, self.stack(key)?.clone()?)));
        let (named, generation) = (Vec::from_iter(named), memory.generation);
        let checked = match named.is_empty() {
            true => Some(Vec::new()),
            false => self.read(memory, Purpose::Checking, now, move |reader, objects, _| {
                Vec::from_iter(named.into_iter().map(|(key, mut stack)| {
                    let is_replaced = reader.names.is_replaced(objects, &mut stack);
                    (key, (!is_replaced).then_some(stack))
                }))
            }),
        };
        let is_checked = checked.is_some();
        for (key, stack) in checked.into_iter().flatten() {
            self.stacks_of(key.0).map(|all| all.insert(key.1, stack));
        }
        let mut is_current = false;
        for event in events {
            let is_replaced = self.stack(key(event)).is_some_and(|it| it.is_none());
            is_current |= is_replaced && event.header.generation == generation;
            if is_replaced || !is_checked {
                event.flags |= flags::MODULES_REPLACED;
            }
        }
        // A new generation slows the job, which may rearrange its modules in every step.
        let renews = is_current && now >= self.next_renewal;
        if renews {
            self.next_renewal = now + SECOND;
        }
        renews
    }

    fn read<T: Send + 'static>(
        &mut self,
        memory: Memory,
        purpose: Purpose,
        now: u64,
        call: impl FnOnce(&mut Reader, &Objects, ReadFile) -> T + Send + 'static,
    ) -> Option<T> {
        self.reader.names.set_time(now);
        if now >= self.reads_end {
            (self.reads_end, self.reads) = (now + SECOND, [0; 2]);
        }
        let reads = Cell::new(self.reads[purpose as usize]);
        (reads.get() <= MAX_READS).then_some(())?;
        let mut reader = std::mem::take(&mut self.reader);
        let result;
        (result, self.reader, self.reads[purpose as usize]) =
            watchdog::run(memory.pid, move || {
                let may_read = |bytes: usize| {
                    reads.update(|reads| reads + 1 + bytes / READ_BYTES);
                    reads.get() <= MAX_READS
                };
                let read = |address, to: &mut [u8]| {
                    may_read(to.len()).then(|| read_memory(memory.task, address, to))?
                };
                let read_file = |path: &str| {
                    (path.ends_with(".py") && may_read(MAX_SOURCE_BYTES))
                        .then(|| small_file_in_root(memory.task, path, MAX_SOURCE_BYTES as u64))?
                };
                let result = call(
                    &mut reader,
                    &Objects::new(&memory.python, &read),
                    &read_file,
                );
                (result, reader, reads.get())
            })?;
        // What was read in part could give a wrong name.
        if self.reads[purpose as usize] > MAX_READS {
            self.reader.names = ModuleNames::default();
            return None;
        }
        Some(result)
    }
}
