//! Reads what a process's Python stacks say of its model, from its memory: the paths of PyTorch's
//! modules, and the lines behind `torch.compile`'s code.

use std::cell::Cell;
use std::sync::Arc;

use foldhash::HashSet;
use gpufl_abi::python::Module;
use gpufl_abi::ring::{Blob, Content};
use gpufl_stacks::python::{Interpreter, ModuleNames, Objects, ReadFile, line_map};

use crate::clock::SECOND;
use crate::memory::read as read_memory;
use crate::procfs::small_file_in_root;
use crate::watchdog;

/// A program can add modules at any time, so what was read is kept only this long.
const LIFETIME: u64 = SECOND;
/// The class of `torch.compile`'s code. It is no module.
const COMPILED_GRAPH: &str = "CompiledFxGraph";
const MAX_GRAPHS: usize = 4096;
const MAX_SOURCE_BYTES: usize = 512 << 10;
/// How many reads a process gets in each [`LIFETIME`], so that it cannot hold up the others for long. A
/// long read counts once for each [`READ_BYTES`].
const MAX_READS: usize = 250_000;
const READ_BYTES: usize = 512;

/// Where a process's objects can be read.
#[derive(Clone)]
pub struct Memory {
    pub pid: u32,
    pub task: u32,
    pub python: Arc<Interpreter>,
    pub generation: u32,
}

#[derive(Default)]
pub struct Modules {
    names: ModuleNames,
    expires: u64,
    reads: usize,
    /// The graphs whose lines were read, each by its generation and address.
    graphs: HashSet<(u32, u64)>,
}

impl Modules {
    /// What `join` gets for a blob of [`Module`]s: a line map for each new graph, and then the path of each
    /// module, ended by a NUL. An unknown path is empty.
    pub fn describe(
        &mut self,
        memory: Memory,
        blob: &Blob,
        bytes: &[u8],
        now: u64,
    ) -> Vec<(Content, String)> {
        let modules = bytes.chunks_exact(size_of::<Module>()).rev();
        let modules: Vec<Module> = modules.map(bytemuck::pod_read_unaligned).collect();
        if now >= self.expires {
            (self.expires, self.reads) = (now + LIFETIME, 0);
            self.names.forget_children();
        }
        if self.graphs.len() > MAX_GRAPHS {
            self.graphs.clear();
        }
        // Only the current generation's memory is bounded.
        let generation = blob.header.generation;
        let is_current = generation == memory.generation;
        let describe = move |this: &mut Self, objects: &Objects, read_file: ReadFile| {
            let paths = this.names.paths(objects, &modules);
            let (mut blobs, mut text) = (Vec::new(), String::new());
            for (module, path) in modules.iter().zip(paths).rev() {
                if path != COMPILED_GRAPH {
                    text += &path.replace('\0', " ");
                } else if is_current && this.graphs.insert((generation, module.address)) {
                    let map = line_map(objects, module.address, read_file);
                    blobs.extend(map.map(|it| (Content::LineMap, it)));
                }
                text.push('\0');
            }
            blobs.push((Content::Modules, text));
            blobs
        };
        self.read(memory, describe).unwrap_or_default()
    }

    /// Whether a model that stacks have named is gone or has changed.
    pub fn is_stale(&mut self, memory: Memory) -> bool {
        self.reads = 0;
        self.names.has_models()
            && self.read(memory, |this, it, _| this.names.is_stale(it)) == Some(true)
    }

    fn read<T: Send + 'static>(
        &mut self,
        memory: Memory,
        call: impl FnOnce(&mut Self, &Objects, ReadFile) -> T + Send + 'static,
    ) -> Option<T> {
        let mut this = std::mem::take(self);
        let result;
        (result, *self) = watchdog::run(memory.pid, move || {
            let reads = Cell::new(this.reads);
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
            let result = call(&mut this, &Objects::new(&memory.python, &read), &read_file);
            this.reads = reads.get();
            // What was read in part could give a wrong name.
            ((this.reads <= MAX_READS).then_some(result), this)
        })?;
        result
    }
}
