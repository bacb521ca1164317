//! What the caller decides about a recording.

use std::path::{Path, PathBuf};
use std::time::Duration;

use gpufl_abi::engine::{Engine, EngineSettings};
use gpufl_store::Labels;

use crate::budget::Budget;
use crate::labels::LabelRules;
use crate::selection::Selection;

/// The kind of recording.
#[derive(Clone, Debug)]
pub enum Mode {
    /// Records the next program that this thread starts, and its descendants. Give that
    /// program an [`Injection`](crate::Injection).
    Command {
        /// Whether to probe libcuda's symbols in a process whose shim does not trace.
        probe_driver: bool,
    },
    /// Records processes that are running already.
    Attach,
    /// The same, for a process that is [waiting](crate::Invited) to be recorded.
    Invited {
        /// That process.
        pid: u32,
    },
    /// Profiles for as long as the host runs, and so with less memory.
    Continuous {
        /// The store's folder. Agents that share one split the processes between them.
        store: PathBuf,
    },
}

/// What to record.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The kind of recording.
    pub mode: Mode,
    /// The processes to follow. For [`Mode::Command`], select this process.
    pub selection: Selection,
    /// How much each of them may be slowed down.
    pub budget: Budget,
    /// What is launched before this much time has passed is left out.
    pub delay: Duration,
    /// CPU samples a second for each busy thread. Zero takes none.
    pub cpu_frequency: u32,
    /// Whether to sample the CPU time of processes that use no GPU.
    pub all_processes: bool,
    /// Whether to record allocations and frees.
    pub allocations: bool,
    /// Whether to follow each block of PyTorch's allocator.
    pub memory: bool,
    /// Whether to read the operands of PyTorch's matrix operators.
    pub shapes: bool,
    /// How often to read the GPUs' and the host's meters, if at all.
    pub metrics_interval: Option<Duration>,
    /// The engine that looks inside kernels, if there is one.
    pub engine: EngineSettings,
    /// The user's labels.
    pub labels: LabelRules,
}

impl Settings {
    /// Describes the settings for the recording's own row.
    pub fn describe(&self) -> Labels {
        let mut pairs = vec![
            ("allocations", self.allocations.to_string()),
            ("cpu_frequency", self.cpu_frequency.to_string()),
        ];
        let options = [("memory", self.memory), ("shapes", self.shapes)];
        pairs
            .extend((options.iter().filter(|(_, on)| *on)).map(|(key, on)| (*key, on.to_string())));
        if let Mode::Continuous { .. } = self.mode {
            pairs.push(("max_overhead", self.budget.to_string()));
        }
        if let Some(engine) = Engine::from_raw(self.engine.engine) {
            pairs.push(("engine", engine.name().into()));
        }
        if let kernel @ [_, ..] = gpufl_abi::text_field(&self.engine.kernel) {
            pairs.push(("kernel", String::from_utf8_lossy(kernel).into()));
        }
        Labels::from_iter(pairs.into_iter().map(|(key, value)| (key.into(), value)))
    }

    /// Whether every process descends from a command that we started. Those are followed before
    /// they load CUDA, so that even their first launch has its whole stack.
    pub(crate) fn is_own_command(&self) -> bool {
        matches!(self.mode, Mode::Command { .. })
    }

    /// Whether libcuda's symbols are probed where no shim traces.
    pub(crate) fn probes_driver(&self) -> bool {
        !matches!(self.mode, Mode::Command { probe_driver } if !probe_driver)
    }

    /// The store that other agents may write to as well. Only a continuous recording has one.
    pub(crate) fn shared_store(&self) -> Option<&Path> {
        match &self.mode {
            Mode::Continuous { store } => Some(store),
            _ => None,
        }
    }
}
