//! What the caller decides about a recording.

use std::path::PathBuf;
use std::time::Duration;

use gpufl_abi::engine::{Engine, EngineSettings};
use gpufl_store::Labels;

use crate::budget::Budget;
use crate::labels::LabelRules;
use crate::selection::Selection;

/// Whom to profile, and how exactly.
#[derive(Clone, Debug)]
pub enum Mode {
    /// Records exactly the next program that this thread starts, and its descendants. Give that
    /// program an [`Injection`](crate::Injection).
    Command {
        /// Whether to probe libcuda's symbols in a process whose shim does not trace.
        probe_driver: bool,
    },
    /// Records exactly a running process and its descendants.
    Process(u32),
    /// Profiles continuously, with less memory and within an overhead budget.
    Continuous {
        /// The processes to follow.
        selection: Selection,
        /// How much each of them may be slowed down.
        budget: Budget,
        /// The store's folder. Agents that share one split the processes between them.
        store: PathBuf,
    },
}

/// What to record.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Whom to profile.
    pub mode: Mode,
    /// What is launched before this much time has passed is left out.
    pub delay: Duration,
    /// CPU samples a second for each busy thread. Zero takes none.
    pub cpu_frequency: u32,
    /// Whether to sample the CPU time of processes that use no GPU.
    pub all_processes: bool,
    /// Whether to record allocations and frees.
    pub allocations: bool,
    /// How often to read the GPUs' and the host's meters, if at all.
    pub metrics_interval: Option<Duration>,
    /// The engine that looks inside kernels, if there is one.
    pub engine: EngineSettings,
    /// The user's labels.
    pub labels: LabelRules,
}

/// The settings, as tracking needs them.
#[derive(Clone, Debug)]
pub struct Policy {
    /// What tracing may cost each process.
    pub budget: Budget,
    pub selection: Selection,
    /// Whether every process is a descendant of a command that we started. Those are followed
    /// before they load CUDA, so that even their first launch has its whole stack.
    pub own_command: bool,
    /// Whether libcuda's symbols are probed where no shim traces.
    pub symbols: bool,
    pub allocations: bool,
    pub all_processes: bool,
    pub labels: LabelRules,
    /// The store, if other agents may write to it too.
    pub shared_store: Option<PathBuf>,
}

impl Settings {
    /// Describes the settings for the recording's own row.
    pub fn describe(&self) -> Labels {
        let mut pairs = vec![
            ("allocations", self.allocations.to_string()),
            ("cpu_frequency", self.cpu_frequency.to_string()),
        ];
        if let Mode::Continuous { budget, .. } = self.mode {
            pairs.push(("max_overhead", budget.to_string()));
        }
        if let Some(engine) = Engine::from_raw(self.engine.engine) {
            pairs.push(("engine", engine.name().into()));
        }
        if let kernel @ [_, ..] = gpufl_abi::text_field(&self.engine.kernel) {
            pairs.push(("kernel", String::from_utf8_lossy(kernel).into()));
        }
        Labels::from_iter(pairs.into_iter().map(|(key, value)| (key.into(), value)))
    }

    pub(crate) fn policy(&self) -> Policy {
        let exact = |pid| (Selection::of_pids(&[pid]), Budget::Off, None);
        let (selection, budget, shared_store) = match self.mode.clone() {
            Mode::Command { .. } => exact(std::process::id()),
            Mode::Process(pid) => exact(pid),
            Mode::Continuous {
                selection,
                budget,
                store,
            } => (selection, budget, Some(store)),
        };
        Policy {
            budget,
            selection,
            own_command: matches!(self.mode, Mode::Command { .. }),
            symbols: !matches!(
                self.mode,
                Mode::Command {
                    probe_driver: false
                }
            ),
            allocations: self.allocations,
            all_processes: self.all_processes,
            labels: self.labels.clone(),
            shared_store,
        }
    }
}
