//! Waits until a file's probes can be attached or detached at once.
//!
//! To do either, Linux locks the memory of every process that maps the file, and lets no process on the
//! host fork meanwhile. If a job holds its own lock for long, it is better that we alone wait for it.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gpufl_stacks::AddressSpace;

use crate::memory;
use crate::mutex::lock;

/// After a longer wait, a process that was asked before may have taken its lock.
const LONG_WAIT: Duration = Duration::from_secs(1);
const MAX_PASSES: usize = 3;

/// A live thread of a process, and its mappings.
type Mapper = (u32, AddressSpace);

/// The processes that use a GPU. Clones share one list.
#[derive(Clone, Default)]
pub struct Mappers(Arc<Mutex<Arc<[Mapper]>>>);

impl Mappers {
    pub fn set(&self, processes: impl Iterator<Item = Mapper>) {
        let processes = processes.collect();
        *lock(&self.0) = processes;
    }

    pub fn count(&self) -> usize {
        lock(&self.0).len()
    }

    /// Returns once the memory of `task`, and of each process that maps the file, has been seen unlocked.
    pub(super) fn wait(&self, inode: u64, task: Option<u32>) {
        let was_locked = |task: &u32| {
            let start = Instant::now();
            // This takes the lock before it finds that there is nothing to read.
            memory::read(*task, 0, &mut [0]);
            start.elapsed() > LONG_WAIT
        };
        for _ in 0..MAX_PASSES {
            let tasks = self.of(inode).into_iter().chain(task);
            if tasks.filter(was_locked).count() == 0 {
                return;
            }
        }
    }

    fn of(&self, inode: u64) -> Vec<u32> {
        let all = lock(&self.0).clone();
        let maps_it = |space: &AddressSpace| {
            let mut modules = space.mappings(u64::MAX).flat_map(|it| &it.module);
            // Overlayfs may put a layer's number in the high bits.
            modules.any(|module| module.inode() as u32 == inode as u32)
        };
        let mappers = all.iter().filter(|(_, space)| maps_it(space));
        mappers.map(|(task, _)| *task).collect()
    }
}
