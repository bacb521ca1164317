//! One profile: values by stack and labels.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use foldhash::HashMap;
use gpufl_store::{Labels, ProfileType, Stack, StackId, Timestamp};

use crate::gather::{Gathered, Plan, Tally, gather};
use crate::source::{RANGE_KEY, Source};
use crate::{Error, Selection, View};

/// What to ask of [`profile`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Query {
    /// What to measure.
    pub profile_type: ProfileType,
    /// Which events.
    pub selection: Selection,
    /// Which frames to keep.
    pub frames: View,
    /// The labels that keep samples apart. Beside the stored ones, these may be `pid`, `process` and
    /// `range`.
    pub group_by: Vec<String>,
}

impl Query {
    /// Every event of one type, with the default frames and no labels.
    pub fn new(profile_type: ProfileType) -> Self {
        Self {
            profile_type,
            selection: Selection::default(),
            frames: View::Default,
            group_by: Vec::new(),
        }
    }
}

/// Values by stack and labels.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Profile {
    /// What the values measure, and so their unit.
    pub profile_type: ProfileType,
    /// The start of the time that it covers.
    pub start: Timestamp,
    /// The end of that time.
    pub end: Timestamp,
    /// In a fixed order, and none with a value of zero.
    pub samples: Vec<Sample>,
}

/// The sum of the events that share labels, process name, frames and operation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sample {
    /// Those of [`Query::group_by`] that these events have.
    pub labels: Labels,
    /// The process's name.
    pub process: Arc<str>,
    /// The CPU frames.
    pub stack: Stack,
    /// The kernel, copy or memset, or in `gpu-idle` the cause.
    pub operation: Option<Arc<str>>,
    /// How many events.
    pub count: u64,
    /// Their sum.
    pub value: u64,
    /// Whether they were thinned, or their stack was inferred.
    pub estimated: bool,
}

/// Reads one profile from the stores in `dirs`, with aggregates standing in for raw events that
/// have expired. A selection that holds nothing gives no samples.
pub fn profile(dirs: &[PathBuf], query: &Query) -> Result<Profile, Error> {
    read(&mut Source::open(dirs, &query.selection)?, query)
}

pub(crate) fn read(source: &mut Source, query: &Query) -> Result<Profile, Error> {
    let plan = Plan::for_profile(query.profile_type);
    let reading = Reading::new(source, plan, &query.group_by)?;
    Ok(reading.profile(source, query.profile_type, query.frames, &query.group_by))
}

/// What a pass over the events found, with the stacks that it refers to.
pub(crate) struct Reading {
    pub gathered: Gathered,
    pub stacks: HashMap<StackId, Stack>,
}

impl Reading {
    pub fn new(source: &mut Source, mut plan: Plan, group_by: &[String]) -> Result<Self, Error> {
        plan.by_range = group_by.iter().any(|key| key == RANGE_KEY);
        let gathered = gather(source, &plan)?;
        let stacks = source.stacks(Some(&gathered.totals.stack_ids()))?;
        Ok(Self { gathered, stacks })
    }

    pub fn profile(
        &self,
        source: &Source,
        profile_type: ProfileType,
        view: View,
        group_by: &[String],
    ) -> Profile {
        let mut viewed = HashMap::default();
        let mut sums = BTreeMap::new();
        for (origin, tally) in self
            .gathered
            .totals
            .profile(profile_type)
            .filter(|(_, tally)| tally.value > 0)
        {
            let stack = viewed
                .entry(origin.stack)
                .or_insert_with(|| match origin.stack {
                    Some(id) => self
                        .stacks
                        .get(&id)
                        .map_or_else(crate::frames::not_stored, |stack| view.apply(stack)),
                    None => Stack::new([]),
                });
            let key = (
                source.labels(origin, group_by),
                source.catalog.process_name(origin.process),
                stack.id(),
                origin.operation.map(|name| source.names.text(name)),
                tally.estimated,
            );
            sums.entry(key)
                .or_insert_with(|| (stack.clone(), Tally::default()))
                .1 += tally;
        }
        let samples = sums.into_iter().map(
            |((labels, process, _, operation, estimated), (stack, tally))| Sample {
                labels,
                process: process.into(),
                stack,
                operation,
                count: tally.events(),
                value: tally.value,
                estimated,
            },
        );
        let span = self.gathered.span;
        let (start, end) = if span.start <= span.end {
            (span.start, span.end)
        } else {
            (0, 0)
        };
        Profile {
            profile_type,
            start: Timestamp(start),
            end: Timestamp(end),
            samples: samples.collect(),
        }
    }
}
