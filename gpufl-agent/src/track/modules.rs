//! Reads the paths of the PyTorch modules in a process's Python stacks, from its memory.

use std::sync::Arc;

use gpufl_abi::python::Module;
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
    /// The path of each module in a blob of them, each ended by a NUL. An unknown one is empty.
    pub fn paths(
        &mut self,
        pid: u32,
        task: u32,
        python: &Arc<Interpreter>,
        blob: &[u8],
        now: u64,
    ) -> Option<String> {
        let modules = blob.chunks_exact(size_of::<Module>()).rev();
        let modules = Vec::from_iter(modules.map(bytemuck::pod_read_unaligned));
        if now >= self.expires {
            self.expires = now + LIFETIME;
            self.names.forget_children();
        }
        let paths = self.read(pid, task, python, move |names, it| {
            names.paths(it, &modules)
        });
        Some(
            paths?
                .iter()
                .rev()
                .map(|path| path.replace('\0', " ") + "\0")
                .collect(),
        )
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
