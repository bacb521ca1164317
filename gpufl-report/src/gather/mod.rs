//! The one pass over a store's events. Its memory grows with the number of call sites, not of rows.

mod audit;
pub mod coverage;
mod decode;
mod key;
pub mod losses;
mod schedule;
mod totals;

use gpufl_store::{ProfileType, Table};

use self::audit::Audit;
use self::coverage::Coverage;
pub use self::key::{Detail, Key, Shape};
use self::losses::Losses;
use self::schedule::{Task, schedule};
pub use self::totals::{KernelTotals, Moved, Tally, Totals};
use crate::Error;
use crate::math::intervals::Span;
use crate::source::{Source, parallel};
use crate::timeline::{Sweep, Timeline};

const GPU_WORK: [Table; 3] = [Table::Kernels, Table::Transfers, Table::GraphReplays];

/// The raw tables that a profile is made from.
fn raw_tables(profile_type: ProfileType) -> Vec<Table> {
    match profile_type {
        ProfileType::GpuTime => GPU_WORK.into(),
        ProfileType::GpuIdle => [&GPU_WORK[..], &[Table::Syncs, Table::CpuSamples]].concat(),
        ProfileType::CpuTime => vec![Table::CpuSamples],
        ProfileType::SyncWait => vec![Table::Syncs],
        ProfileType::Launches => {
            vec![Table::Kernels, Table::GraphReplays, Table::UntimedLaunches]
        }
        ProfileType::Stalls => vec![Table::Stalls],
        ProfileType::TransferBytes => vec![Table::Transfers],
        ProfileType::AllocBytes => vec![Table::Allocations],
    }
}

/// What to read.
#[derive(Clone, Debug)]
pub struct Plan {
    tables: Vec<Table>,
    /// Whether to put events in order, for busy and idle time.
    timeline: bool,
    /// Whether to read how kernels were launched and what copies moved.
    details: bool,
    /// Whether profiles keep each range path apart.
    pub by_range: bool,
}

impl Plan {
    /// The least that gives one profile.
    pub fn for_profile(profile_type: ProfileType) -> Self {
        let tables = [raw_tables(profile_type), vec![Table::Aggregates]].concat();
        Self {
            tables,
            timeline: profile_type == ProfileType::GpuIdle,
            details: false,
            by_range: false,
        }
    }

    /// All that a report needs.
    pub fn everything() -> Self {
        let mut plan = Self::for_profile(ProfileType::GpuIdle);
        plan.tables
            .extend([Table::Allocations, Table::UntimedLaunches, Table::Ranges]);
        plan.tables.push(Table::Stalls);
        Self {
            details: true,
            ..plan
        }
    }

    /// One table alone.
    pub fn of(table: Table) -> Self {
        Self {
            tables: vec![table],
            timeline: false,
            details: false,
            by_range: false,
        }
    }
}

/// What the pass found.
pub struct Gathered {
    pub totals: Totals,
    pub timeline: Timeline,
    pub coverage: Coverage,
    pub losses: Losses,
    /// From the first to the last thing that was recorded in the selected time.
    pub span: Span,
}

/// Where raw events turn out to be missing, the pass is made again with aggregates in their place.
pub fn gather(source: &mut Source, plan: &Plan) -> Result<Gathered, Error> {
    let mut audit = Audit::new(source, plan)?;
    let gathered = pass(source, plan, &mut audit)?;
    if audit.conclude(source) {
        return pass(source, plan, &mut Audit::default());
    }
    Ok(gathered)
}

fn pass(source: &mut Source, plan: &Plan, audit: &mut Audit) -> Result<Gathered, Error> {
    let mut coverage = Coverage::read(source)?;
    source.cut_short_at = coverage.cut_short_at;
    let losses = Losses::read(source, &mut coverage)?;
    let tasks = schedule(source, plan)?;
    let span = tasks
        .iter()
        .map(|task| task.span)
        .fold(coverage.span, Span::hull)
        .within(source.window);

    let mut totals = Totals::default();
    let has_aggregates = tasks.iter().any(|task| {
        let answered = task.span.within(source.window_of(&task.part));
        task.table == Table::Aggregates && !answered.is_empty()
    });
    let mut sweep = Sweep::new(source, &coverage, span, has_aggregates, plan.by_range);
    let mut progress = source.progress("Reading events", tasks.iter().map(|task| &task.part));
    let decode = |task: &Task| decode::decode(source, &task.part, plan);
    parallel::in_order(&tasks, Task::load, decode, |index, decoded| {
        let segment = tasks[index].part.segment();
        audit.add(segment.recording, segment.table, &decoded.counts);
        for (key, sums) in &decoded.entries {
            totals.add(key, sums, plan.by_range, &source.names);
        }
        if plan.timeline {
            let next = tasks
                .get(index + 1)
                .filter(|next| next.host == tasks[index].host);
            let keys = decoded.entries.iter().map(|(key, _)| key);
            sweep.feed(keys, decoded.runs, source.raw_since(&tasks[index].part));
            sweep.advance(next.map(|next| next.span.start));
        }
        progress.advance(tasks[index].part.bytes());
    })?;
    drop(progress);
    let timeline = sweep.finish(&mut totals);
    if plan.details && source.selects_by_gpu() {
        totals.keep_processes_with_gpu_work();
    }
    if tasks.iter().any(|task| !task.part.is_finished()) {
        source.refresh()?;
    }
    let span = totals
        .process_spans
        .values()
        .copied()
        .fold(span, Span::hull)
        .within(source.window);
    Ok(Gathered {
        totals,
        timeline,
        coverage,
        losses,
        span,
    })
}
