//! Reads the paths of the PyTorch modules in a process's Python stacks, from its memory.

use std::sync::Arc;

use gpufl_abi::python::Frame;
use gpufl_stacks::python::{Interpreter, ModuleNames, Objects};

use crate::clock::SECOND;
use crate::procfs::read_memory;
use crate::watchdog;

/// A program can add modules at any time, so what was read is kept only this long.
const LIFETIME: u64 = SECOND;

#[derive(Default)]
pub struct Modules {
    names: ModuleNames,
    expires: u64,
}

impl Modules {
    /// Adds to a stack's frames the path of each module, outermost first, each ended by a NUL.
    pub fn append_paths(
        &mut self,
        pid: u32,
        task: u32,
        python: &Arc<Interpreter>,
        stack: &mut Vec<u8>,
        now: u64,
    ) {
        let frames = stack.chunks_exact(size_of::<Frame>()).rev();
        let modules = frames.map(|frame| bytemuck::pod_read_unaligned::<Frame>(frame).module);
        let modules = Vec::from_iter(modules.filter(|&module| module != 0));
        if modules.is_empty() {
            return;
        }
        if now >= self.expires {
            self.expires = now + LIFETIME;
            self.names.forget_children();
        }
        let paths = self.read(pid, task, python, move |names, it| names.paths(it, &modules));
        for path in paths.unwrap_or_default() {
            stack.extend(path.replace('\0', " ").bytes().chain([0]));
        }
    }

    /// Whether a model that stacks have named is gone or has changed.
    pub fn is_stale(&mut self, pid: u32, task: u32, python: &Arc<Interpreter>) -> bool {
        self.names.has_models() && self.read(pid, task, python, ModuleNames::is_stale) == Some(true)
    }

    fn read<T: Send + 'static>(
        &mut self,
        pid: u32,
        task: u32,
        python: &Arc<Interpreter>,
        call: impl FnOnce(&mut ModuleNames, &Objects) -> T + Send + 'static,
    ) -> Option<T> {
        let (mut names, python) = (std::mem::take(&mut self.names), python.clone());
        let (result, names) = watchdog::run(pid, move || {
            let memory = |address, to: &mut [u8]| read_memory(task, address, to);
            (call(&mut names, &Objects::new(&python, &memory)), names)
        })?;
        self.names = names;
        Some(result)
    }
}
