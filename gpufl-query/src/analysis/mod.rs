//! Everything that is read for a report, and the lookups that its parts share.

mod devices;

use std::sync::Arc;

use foldhash::HashMap;
use gpufl_store::{Frame, ProfileType, Stack, StackId};

pub use self::devices::{Device, History, Series};
use crate::frames::{SourceLine, driver_function, not_stored};
use crate::gpu_activity::{self, JobActivity};
use crate::inside::{self, InsideKernels};
use crate::losses::LostWork;
use crate::memory::{self, Memory};
use crate::metrics::{self, Metrics};
use crate::nccl::{self, Nccl};
use crate::scan::{Plan, Scan, scan};
use crate::shapes::{self, Shape};
use crate::source::{Name, Origin, Source};
use crate::steps::Steps;
use crate::timeline::Timeline;
use crate::totals::Totals;
use crate::{Error, Profile, View};

/// The sums of every table, from which reports, profiles and charts are made with no more reading.
pub struct Analysis {
    pub(crate) source: Source,
    pub(crate) scanned: Scan,
    pub(crate) steps: Steps,
    /// The same sums for the steady state alone, if any process has one.
    pub(crate) steady: Option<Scan>,
    pub(crate) group_by: Vec<String>,
    /// By device.
    pub(crate) metrics: HashMap<Name, Metrics>,
    pub(crate) job_activity: Vec<JobActivity>,
    pub(crate) missing: LostWork,
    pub(crate) inside: InsideKernels,
    pub(crate) memory: Memory,
    pub(crate) shapes: Vec<Shape>,
    pub(crate) nccl: Nccl,
    stacks: HashMap<StackId, Stack>,
    lines: HashMap<StackId, SourceLine>,
    /// For a stack that is not in the store.
    no_line: SourceLine,
}

impl Analysis {
    /// Reads `source`. Reports will keep the values of the labels in `group_by` apart.
    pub fn new(mut source: Source, group_by: &[String]) -> Result<Self, Error> {
        let plan = Plan::everything().grouped_by(group_by);
        let mut scanned = scan(&mut source, &plan)?;
        let stacks = source.stacks(Some(&scanned.stack_ids()))?;
        let steps = Steps::find(&source, &mut scanned, &stacks, None)?;
        let steady = steps
            .steady(&plan, &scanned.totals)
            .map(|plan| scan(&mut source, &plan));
        let lines = stacks
            .iter()
            .map(|(id, stack)| (*id, SourceLine::of(stack.frames())));
        let metrics = metrics::read(&source, scanned.span)?;
        Ok(Self {
            steady: steady.transpose()?,
            nccl: nccl::read(&source, &scanned, &steps)?,
            steps,
            missing: scanned.missing(&mut source, &plan)?,
            memory: memory::read(&source, &scanned, &metrics)?,
            shapes: shapes::read(&source)?,
            metrics,
            job_activity: gpu_activity::by_job(&source, scanned.span)?,
            inside: inside::read(&source)?,
            lines: lines.collect(),
            no_line: SourceLine::of(not_stored().frames()),
            group_by: group_by.into(),
            source,
            scanned,
            stacks,
        })
    }

    /// What was read.
    pub fn source(&self) -> &Source {
        &self.source
    }

    /// One profile. `group_by` may hold `range` only if the analysis was made with it.
    pub fn profile(&self, profile_type: ProfileType, view: View, group_by: &[String]) -> Profile {
        Profile::new(
            &self.source,
            &self.scanned,
            &self.stacks,
            profile_type,
            view,
            group_by,
        )
    }

    pub(crate) fn driver_function(&self, origin: &Origin) -> Option<Arc<str>> {
        driver_function(self.frames(origin))
    }

    pub(crate) fn totals(&self) -> &Totals {
        &self.scanned.totals
    }

    pub(crate) fn timeline(&self) -> &Timeline {
        &self.scanned.timeline
    }

    /// The sums of the steady state. A process that has none is in them whole.
    pub(crate) fn steady_totals(&self) -> &Totals {
        &self.steady.as_ref().unwrap_or(&self.scanned).totals
    }

    /// The busy time, idle time and gaps of the same.
    pub(crate) fn steady_timeline(&self) -> &Timeline {
        &self.steady.as_ref().unwrap_or(&self.scanned).timeline
    }

    /// The frames of a call or a sample, from root to leaf.
    pub(crate) fn frames(&self, origin: &Origin) -> &[Frame] {
        let stack = origin.stack.and_then(|id| self.stacks.get(&id));
        stack.map_or(&[], Stack::frames)
    }

    /// The line that the user would change.
    pub(crate) fn line(&self, origin: &Origin) -> SourceLine {
        match origin.stack {
            Some(id) => self.lines.get(&id).unwrap_or(&self.no_line).clone(),
            None => SourceLine::of(&[]),
        }
    }

    pub(crate) fn text(&self, name: Option<Name>) -> Option<Arc<str>> {
        name.map(|name| self.source.names.text(name))
    }
}
