//! Decides which probes each process should have, and attaches them.

mod process_probes;
mod target;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use gpufl_abi::control::Tracing;
use gpufl_stacks::{AddressSpace, FileId, ObjectFile};
use quick_cache::unsync::Cache;

pub use self::process_probes::ProcessProbes;
use self::target::{Background, Target};
use super::obstacle::Obstacle;
use crate::clock::{self, SECOND};
use crate::driver::is_libcuda;
use crate::probes::{Plan, Programs, Purpose, Scope, requirements};
use crate::settings::{Mode, Settings};
use crate::shim::ControlAddress;

/// How long a shim must have traced before the probes on libcuda in all processes are taken off.
const SHIM_STABLE_AFTER: u64 = 2 * SECOND;
const MAX_TARGETS: usize = 16;
/// What `cuptiGetVersion` gives for CUDA 13.0.
const CUPTI_13: u32 = 130_000;
const LIBTORCH: &str = "libtorch_cpu.so";
const LIBC10: &str = "libc10.so";

/// Whether it is one of PyTorch's libraries that get probes.
pub fn is_pytorch(path: &Path) -> bool {
    path.ends_with(LIBTORCH) || path.ends_with(LIBC10)
}

/// The fields of a tracked process that decide which probes it gets.
pub struct ProcessView<'a> {
    pub pid: u32,
    pub task: u32,
    pub since: u64,
    pub ended: Option<u64>,
    pub forked: bool,
    pub uses_gpu: bool,
    pub obstacle: Option<Obstacle>,
    pub space: &'a AddressSpace,
}

pub struct Attacher {
    /// Without them it only finds shims.
    programs: Option<Arc<Programs>>,
    /// Probes that every process which maps their file gets, from its first instruction.
    shared: Vec<Target>,
    /// The inode and the path of each libcuda among them.
    shared_drivers: Vec<(u64, PathBuf)>,
    /// Since when the shared probes on libcuda have been attached.
    launches_shared_since: u64,
    plans: Cache<FileId, Result<Vec<Plan>, String>>,
    return_probes_trip_seccomp: bool,
    background: Background,
}

impl Attacher {
    pub fn new(programs: Option<Programs>) -> Self {
        let return_probes_trip_seccomp =
            crate::arch::return_probes_trip_seccomp(requirements::kernel_version());
        Self {
            programs: programs.map(Arc::new),
            shared: Vec::new(),
            shared_drivers: Vec::new(),
            launches_shared_since: 0,
            plans: Cache::new(4096),
            return_probes_trip_seccomp,
            background: Background::default(),
        }
    }

    /// Gives the processes whose memory Linux may lock to attach a probe, each by a live thread.
    pub fn set_mappers(&self, processes: impl Iterator<Item = (u32, AddressSpace)>) {
        if let Some(programs) = &self.programs {
            programs.mappers.set(processes);
        }
    }

    /// Switches on the shim at `path` in every process that loads it.
    pub fn share_shim(&mut self, path: &Path) -> anyhow::Result<()> {
        let object = ObjectFile::open(path)?;
        let plan = Plan::shim(&object)?.context("it has no probes")?;
        self.share(Target::new(object, plan))
    }

    /// Probes the launches of the libcuda at `path` in every process that loads it.
    pub fn share_driver(&mut self, path: &Path) -> anyhow::Result<()> {
        let object = ObjectFile::open(path)?;
        let plan = Plan::launches(&object);
        (self.shared_drivers).push((path.metadata()?.ino(), path.into()));
        self.share(Target::new(object, plan))
    }

    /// Where we can open a shared libcuda that a process has mapped. Its own path leads there only
    /// in its mount namespace, which may have ended with it.
    pub fn shared_driver(&self, inode: u64) -> Option<&Path> {
        // Overlayfs may put a layer's number in the high bits.
        let mut drivers = self.shared_drivers.iter();
        let (_, path) = drivers.find(|(ours, _)| *ours as u32 == inode as u32)?;
        Some(path)
    }

    fn share(&mut self, mut target: Target) -> anyhow::Result<()> {
        if let Some(programs) = &self.programs
            && !self.shared.iter().any(|other| other.is_same_as(&target))
        {
            target.attach_everywhere(programs)?;
            self.shared.push(target);
        }
        Ok(())
    }

    fn plans(
        &mut self,
        path: &Path,
        object: &ObjectFile,
        settings: &Settings,
    ) -> Result<Vec<Plan>, String> {
        let has_ebpf = self.programs.is_some();
        let make = || {
            Ok::<_, ()>(if !has_ebpf && (is_libcuda(path) || is_pytorch(path)) {
                Ok(Vec::new())
            } else if is_libcuda(path) {
                Ok(vec![
                    // A launch's result must be seen as soon as the launch is.
                    Plan::waits(object),
                    Plan::launches(object),
                    Plan::new_waits(object),
                    Plan::graph_updates(object),
                ])
            } else if path.ends_with(LIBTORCH) {
                let operators = settings.shapes.then(|| Plan::operators(object));
                Ok([Plan::backward(object)]
                    .into_iter()
                    .chain(operators)
                    .collect())
            } else if path.ends_with(LIBC10) {
                let blocks = settings.memory.then(|| Plan::blocks(object));
                Ok(blocks
                    .into_iter()
                    .chain([Plan::out_of_memory(object)])
                    .collect())
            } else {
                Plan::shim(object)
                    .map(Vec::from_iter)
                    .map_err(|error| format!("{error:#}"))
            })
        };
        self.plans
            .get_or_insert_with(&object.cache_key(), make)
            .ok()
            .flatten()
            .cloned()
            .unwrap_or(Ok(Vec::new()))
    }

    /// Finds what there is to probe among a process's mappings. `on_new_shim` comes before its probes.
    pub fn review(
        &mut self,
        probes: &mut ProcessProbes,
        process: &ProcessView,
        settings: &Settings,
        now: u64,
        on_new_shim: impl Fn(ControlAddress),
    ) {
        let mut mapped = Vec::new();
        for mapping in process.space.mappings(u64::MAX) {
            let Some(module) = &mapping.module else {
                continue;
            };
            if !process.uses_gpu && !is_pytorch(module.path()) {
                continue;
            }
            let Some(object) = module.file().cloned() else {
                continue;
            };
            mapped.push(object.id());
            let plans = self
                .plans(module.path(), &object, settings)
                .unwrap_or_else(|problem| {
                    probes.shim_problem = Some(format!("{}: {problem}", module.path().display()));
                    Vec::new()
                });
            for plan in plans {
                let mut target = Target::new(object.clone(), plan);
                if probes.targets.len() < MAX_TARGETS
                    && !probes
                        .targets
                        .iter()
                        .any(|(known, _)| known.is_same_as(&target))
                {
                    target.control = ControlAddress::new(process.pid, mapping, &object);
                    target.control.map(&on_new_shim);
                    let filtered = || {
                        crate::procfs::status_field(process.task, "Seccomp")
                            .is_none_or(|mode| mode != "0")
                    };
                    target.failed =
                        matches!(target.plan.purpose, Purpose::Waits | Purpose::NewWaits)
                            && self.return_probes_trip_seccomp
                            && filtered();
                    let shared = self
                        .shared
                        .iter()
                        .position(|shared| shared.is_same_as(&target));
                    probes.targets.push((target, shared));
                }
            }
        }
        probes
            .targets
            .retain(|(target, _)| mapped.contains(&target.object.id()));
        self.reconcile(probes, process, settings, now);
    }

    /// Attaches what the process should have, and detaches the rest.
    pub fn reconcile(
        &mut self,
        probes: &mut ProcessProbes,
        process: &ProcessView,
        settings: &Settings,
        now: u64,
    ) {
        let Some(programs) = &self.programs else {
            return;
        };
        let needs_symbols = probes.needs_symbols(settings, now);
        let is_paused = matches!(probes.shim, Some((Tracing::Paused, _)));
        let misses_waits = matches!(probes.shim, Some((Tracing::Traced, _)))
            && probes.cupti_version < CUPTI_13
            && settings.probes_driver();
        // Most forked processes only load data, and come and go with each epoch. They are spared
        // the many probes on operators until their shim has started.
        let may_launch = !process.forked || probes.shim.is_some();
        let scope = Scope {
            pid: process.pid,
            task: process.task,
        };
        // While the tracker waits it teaches no stack, so other jobs would lose theirs.
        let is_host_shared =
            matches!(settings.mode, Mode::Continuous { .. }) && programs.mappers.count() > 1;
        // A process with no targets may have none only because its files could not be read.
        probes.obstacle = process.obstacle.filter(|_| probes.targets.is_empty());
        for (target, shared) in &mut probes.targets {
            let purpose = target.plan.purpose;
            let covered = shared.is_some_and(|index| self.shared[index].is_attached());
            let wanted = process.ended.is_none()
                && match purpose {
                    Purpose::Shim | Purpose::Backward => true,
                    Purpose::Launches | Purpose::Waits => needs_symbols,
                    Purpose::NewWaits => misses_waits,
                    Purpose::GraphUpdates => probes.shim.is_some(),
                    Purpose::Blocks | Purpose::OutOfMemory => !is_paused,
                    Purpose::Operators => !is_paused && may_launch,
                };
            if !wanted || covered {
                target.detach();
            } else {
                let shows_calls =
                    matches!(purpose, Purpose::Shim | Purpose::Launches | Purpose::Waits);
                let background = (is_host_shared && !shows_calls).then_some(&mut self.background);
                match target.attach(programs, scope, background) {
                    Ok(None) => {}
                    Ok(obstacle) => {
                        if matches!(purpose, Purpose::Shim | Purpose::Launches) {
                            probes.obstacle = obstacle;
                        }
                        continue;
                    }
                    Err(error) => {
                        tracing::warn!(
                            "cannot attach {purpose:?} probes to process {}: {error:#}",
                            process.pid
                        );
                        if purpose == Purpose::Shim {
                            probes.shim_problem =
                                Some(format!("cannot attach to its probes: {error:#}"));
                        }
                    }
                }
            }
            if purpose == Purpose::Launches && needs_symbols && probes.launches_since.is_none() {
                let since_start = covered && self.launches_shared_since <= process.since;
                probes.launches_since = Some(if since_start {
                    0
                } else {
                    process.ended.unwrap_or_else(clock::now)
                });
            }
        }
    }

    /// A shared probe on libcuda costs a trap at each launch, even where a shim reports it. So it
    /// comes off while shims do the work.
    pub fn reconcile_shared<'a>(
        &mut self,
        mut live: impl Iterator<Item = &'a ProcessProbes> + Clone,
        now: u64,
    ) {
        let traced = |probes: &ProcessProbes, age| matches!(probes.shim, Some((Tracing::Traced, since)) if since + age <= now);
        let is_stable = live.clone().any(|probes| traced(probes, SHIM_STABLE_AFTER));
        // Handing a process from one kind of probe to the other would miss or repeat launches.
        let in_use = live.any(|probes| probes.symbol_fired && !traced(probes, 0));
        for target in self
            .shared
            .iter_mut()
            .filter(|target| target.plan.purpose == Purpose::Launches && !in_use)
        {
            if !target.is_attached() {
                self.launches_shared_since = clock::now();
            }
            if is_stable {
                target.detach();
            } else if let Some(Err(error)) = self
                .programs
                .as_ref()
                .map(|it| target.attach_everywhere(it))
            {
                tracing::warn!("cannot attach to libcuda again: {error:#}");
            }
        }
    }
}
