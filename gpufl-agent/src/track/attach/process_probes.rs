//! The probes of one process, and what their state means for its coverage.

use gpufl_abi::batch::State;
use gpufl_abi::control::Tracing;

use super::target::Target;
use crate::clock::SECOND;
use crate::losses;
use crate::probes::Purpose;
use crate::settings::Settings;
use crate::shim::ControlAddress;
use crate::states::{NO_SHIM, NOT_ATTACHED};
use crate::step::Item;
use crate::track::obstacle::Obstacle;

/// How long a shim has to report its state before its process's libcuda is probed instead.
const SHIM_GRACE: u64 = SECOND;
/// How long a shim has to show that its stuck process needed no probes. Starting CUDA can take seconds.
const MISS_GRACE: u64 = 10 * SECOND;

/// Whether an obstacle has kept launches from being seen.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Miss {
    #[default]
    No,
    /// Since this time.
    Possible(u64),
    Counted,
}

#[derive(Default)]
pub struct ProcessProbes {
    /// Each with the index of the shared target that is the same, if there is one.
    pub(super) targets: Vec<(Target, Option<usize>)>,
    first_seen: u64,
    /// What its shim last said, and since when.
    pub(super) shim: Option<(Tracing, u64)>,
    pub(super) cupti_version: u32,
    pub(super) shim_problem: Option<String>,
    /// When its launches were first probed. Zero if they always were.
    pub(super) launches_since: Option<u64>,
    /// The state that `join` was last sent.
    reported: Option<&'static str>,
    /// Why it lacks the probes that would show its launches.
    pub(super) obstacle: Option<Obstacle>,
    obstacle_reported: bool,
    miss: Miss,
    /// Whether `join` has been sent [`Item::GraphsWatched`].
    graphs_watched: bool,
    pub symbol_fired: bool,
}

impl ProcessProbes {
    pub fn new(now: u64) -> Self {
        Self {
            first_seen: now,
            ..Self::default()
        }
    }

    pub fn shims(&self) -> impl Iterator<Item = ControlAddress> {
        self.targets.iter().filter_map(|(target, _)| target.control)
    }

    pub fn detach(&mut self) {
        self.targets
            .iter_mut()
            .for_each(|(target, _)| target.detach());
    }

    /// Returns whether the state has changed.
    pub fn set_shim_state(&mut self, state: State, now: u64) -> bool {
        self.cupti_version = state.cupti_version;
        let Some(state) = Tracing::from_raw(state.tracing) else {
            return false;
        };
        let changed = self.shim.is_none_or(|(before, _)| before != state);
        if changed {
            self.shim = Some((state, now));
        }
        changed
    }

    /// Whether it lacks the probes that would show its launches.
    pub fn is_blocked(&self) -> bool {
        self.obstacle.is_some()
    }

    fn has_shim(&self) -> bool {
        self.targets
            .iter()
            .any(|(target, _)| target.plan.purpose == Purpose::Shim)
    }

    pub(super) fn needs_symbols(&self, settings: &Settings, now: u64) -> bool {
        settings.probes_driver()
            && match self.shim {
                Some((state, _)) => !shows_launches(state),
                None => {
                    settings.is_own_command()
                        || !self.has_shim()
                        || now >= self.first_seen + SHIM_GRACE
                }
            }
    }

    /// Gives `process_not_followed`, at most once, if an obstacle may have hidden launches. It hid none if the
    /// shared probes cover the process's shim. A `now` of `u64::MAX` decides at once, for the last report.
    pub fn take_loss(&mut self, now: u64) -> Option<Item> {
        if self.miss == Miss::No && self.is_blocked() {
            self.miss = Miss::Possible(now);
        }
        let Miss::Possible(since) = self.miss else {
            return None;
        };
        let lacks_files = self.obstacle == Some(Obstacle::FileLimit);
        let has_spoken = self.symbol_fired || self.shim.is_some();
        (lacks_files || has_spoken || now >= since.saturating_add(MISS_GRACE)).then_some(())?;
        let needs_own = |(target, shared): &(Target, Option<usize>)| {
            target.plan.purpose == Purpose::Shim && shared.is_none()
        };
        let shim_suffices = match self.shim {
            Some((state, _)) => shows_launches(state),
            None => self.has_shim() && !self.symbol_fired,
        };
        let was_seen = shim_suffices && !lacks_files && !self.targets.iter().any(needs_own);
        self.miss = if was_seen { Miss::No } else { Miss::Counted };
        (!was_seen).then_some(Item::Lost {
            reason: losses::PROCESS_NOT_FOLLOWED,
            count: 1,
        })
    }

    /// The changes of coverage that `join` has not been sent yet. `driver_since` is when the
    /// process could first have launched.
    pub fn take_reports(&mut self, driver_since: Option<u64>) -> Vec<Item> {
        if let (Some(obstacle), Some(since)) = (self.obstacle, driver_since) {
            let is_first = !std::mem::replace(&mut self.obstacle_reported, true);
            return Vec::from_iter(is_first.then(|| Item::Untraced {
                since,
                state: NOT_ATTACHED,
                detail: obstacle.detail().into(),
            }));
        }
        let watches = |(target, _): &(Target, _)| {
            target.plan.purpose == Purpose::GraphUpdates && target.is_attached()
        };
        if !self.graphs_watched && self.targets.iter().any(watches) {
            self.graphs_watched = true;
            return vec![Item::GraphsWatched];
        }
        let (None, Some(since), Some(attached)) = (self.shim, driver_since, self.launches_since)
        else {
            return Vec::new();
        };
        let (state, detail) = match &self.shim_problem {
            Some(problem) => (Tracing::Failed.name(), format!("the shim cannot be used: {problem}")),
            None if self.has_shim() => (
                Tracing::NotStarted.name(),
                "CUDA has not started the shim, so there are no GPU durations. If the program launches kernels, check that it keeps CUDA_INJECTION64_PATH as gpufl sets it".into(),
            ),
            None => (
                NO_SHIM,
                "GPU durations need the shim, so there are only launches and waits. Start the job under `gpufl record`, or after `eval \"$(gpufl env)\"`".into(),
            ),
        };
        let mut reports = Vec::new();
        if self.reported.is_none() && !self.obstacle_reported && attached > since {
            reports.push(Item::Unattached {
                since,
                until: attached,
            });
        }
        if self.reported.replace(state) != Some(state) {
            reports.push(Item::Untraced {
                since: since.max(attached),
                state,
                detail,
            });
        }
        reports
    }
}

fn shows_launches(state: Tracing) -> bool {
    !matches!(
        state,
        Tracing::NoCupti | Tracing::Conflict | Tracing::Failed
    )
}
