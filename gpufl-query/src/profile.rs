//! One profile: values by stack and labels.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use foldhash::HashMap;
use gpufl_store::{Labels, ProfileType, Stack, StackId, Timestamp};

use crate::frames::not_stored;
use crate::scan::{Plan, Scan, scan};
use crate::source::Source;
use crate::totals::Tally;
use crate::{Error, Selection, ShortNames, View};

/// What to ask of [`profile`].
#[derive(Clone, Debug)]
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
pub struct Sample {
    /// Those of [`Query::group_by`] that these events have.
    pub labels: Labels,
    /// The process's name.
    pub process: Arc<str>,
    /// The CPU frames.
    pub stack: Stack,
    /// Whether they come from CPU samples.
    pub is_sampled: bool,
    /// The kernel, copy or memset, or in `gpu-idle` the cause.
    pub operation: Option<Arc<str>>,
    /// What to show for that operation, and for the kernel in a device frame.
    pub short_names: Arc<ShortNames>,
    /// How many events.
    pub count: u64,
    /// Their sum.
    pub value: u64,
    /// Whether they were weighted, or their stack was inferred.
    pub estimated: bool,
}

/// Reads one profile from the stores in `dirs`, with aggregates standing in for raw events that
/// have expired. A selection that holds nothing gives no samples.
pub fn profile(dirs: &[PathBuf], query: &Query) -> Result<Profile, Error> {
    let plan = Plan::for_profile(query.profile_type);
    Ok(read(&mut Source::open(dirs, &query.selection)?, query, &plan)?.0)
}

fn read(source: &mut Source, query: &Query, plan: &Plan) -> Result<(Profile, Scan), Error> {
    let Query {
        profile_type,
        frames,
        ref group_by,
        ..
    } = *query;
    let scanned = scan(source, &plan.clone().grouped_by(group_by))?;
    let stacks = source.stacks(Some(&scanned.totals.stack_ids()))?;
    Ok((
        Profile::new(source, &scanned, &stacks, profile_type, frames, group_by),
        scanned,
    ))
}

/// Like [`read`], but it refuses a query that gives no samples, or whose filters cannot apply.
pub(crate) fn read_checked(
    source: &mut Source,
    query: &Query,
    plan: &Plan,
) -> Result<(Profile, Scan), Error> {
    let kind = query.profile_type;
    let on_cpu = matches!(
        kind,
        ProfileType::CpuTime | ProfileType::SyncWait | ProfileType::AllocBytes
    );
    if on_cpu && source.selects_by_gpu() {
        return Err(Error::Usage(format!(
            "{kind} belongs to no kernel or GPU: filter it by --pid, --range or a process's label"
        )));
    }
    let (profile, scanned) = read(source, query, plan)?;
    if profile.samples.is_empty() {
        return Err(source.nothing_selected(kind.name()));
    }
    Ok((profile, scanned))
}

impl Profile {
    /// Reads a profile from a source that was opened with the query's selection. It has at least one
    /// sample: otherwise the error says what there is to choose from.
    pub fn read(source: &mut Source, query: &Query) -> Result<Self, Error> {
        Ok(read_checked(source, query, &Plan::for_profile(query.profile_type))?.0)
    }

    pub(crate) fn new(
        source: &Source,
        scanned: &Scan,
        stacks: &HashMap<StackId, Stack>,
        profile_type: ProfileType,
        view: View,
        group_by: &[String],
    ) -> Self {
        let apply = match profile_type.is_sampled() {
            true => View::apply_to_sampled,
            false => View::apply,
        };
        let mut viewed = HashMap::default();
        let mut sums = BTreeMap::new();
        for (origin, tally) in scanned
            .totals
            .profile(profile_type)
            .filter(|(_, tally)| tally.value > 0)
        {
            let stack = viewed
                .entry(origin.stack)
                .or_insert_with(|| match origin.stack {
                    Some(id) => stacks
                        .get(&id)
                        .map_or_else(not_stored, |stack| apply(view, stack)),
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
        let short_names = source.short_names();
        let samples = sums.into_iter().map(
            |((labels, process, _, operation, estimated), (stack, tally))| Sample {
                labels,
                process: process.into(),
                stack,
                is_sampled: profile_type.is_sampled(),
                operation,
                short_names: short_names.clone(),
                count: tally.events(),
                value: tally.value,
                estimated,
            },
        );
        let span = scanned.span;
        let (start, end) = if span.start <= span.end {
            (span.start, span.end)
        } else {
            (0, 0)
        };
        Self {
            profile_type,
            start: Timestamp(start),
            end: Timestamp(end),
            samples: samples.collect(),
        }
    }
}
