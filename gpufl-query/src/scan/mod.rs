//! The one pass over a store's events. Its memory grows with the number of call sites, not of rows.

mod audit;
mod decode;
mod parallel;
mod plan;
mod schedule;
mod windows;

use foldhash::HashSet;
use gpufl_store::{ProcessId, ProfileType, StackId, Table};

use self::audit::Audit;
pub use self::parallel::in_order;
pub use self::plan::Plan;
use self::schedule::{Task, schedule};
use self::windows::Windows;
use crate::coverage::Coverage;
use crate::launches::Sequence;
use crate::losses::{Losses, LostWork};
use crate::math::intervals::Span;
use crate::source::{DEVICE_KEYS, Source};
use crate::timeline::{Sweep, Timeline, blind};
use crate::totals::Totals;
use crate::{Error, Selection};

/// What the pass found.
pub struct Scan {
    pub totals: Totals,
    pub timeline: Timeline,
    pub coverage: Coverage,
    pub losses: Losses,
    /// From the first to the last thing that was recorded in the selected time.
    pub span: Span,
    /// The launches of each process, if the plan asks for them.
    pub sequences: Vec<(ProcessId, Sequence)>,
}

/// Reads the selected events. If the audit finds raw events missing, it reads them all again, with
/// aggregates in the place of those.
pub fn scan(source: &mut Source, plan: &Plan) -> Result<Scan, Error> {
    let mut audit = Audit::new(source, plan)?;
    let windows = Windows::read(source)?;
    let scanned = pass(source, plan, &windows, &mut audit)?;
    if audit.conclude(source, &windows) {
        return pass(source, plan, &windows, &mut Audit::default());
    }
    Ok(scanned)
}

/// Scans under another selection, which must have the same time range.
pub fn scan_with(source: &mut Source, selection: Selection, plan: &Plan) -> Result<Scan, Error> {
    let own = std::mem::replace(&mut source.selection, selection);
    let result = scan(source, plan);
    source.selection = own;
    result
}

impl Scan {
    /// The stacks that its sums and its launches refer to.
    pub fn stack_ids(&self) -> HashSet<StackId> {
        let mut ids = self.totals.stack_ids();
        for (_, sequence) in &self.sequences {
            ids.extend(sequence.sites.iter().filter_map(|site| site.origin.stack));
        }
        ids
    }

    /// How much of the selected processes' work is missing. `plan` is the one that made this scan.
    pub fn missing(&self, source: &mut Source, plan: &Plan) -> Result<LostWork, Error> {
        let operations = self.losses.operations(&self.coverage);
        if operations == 0 {
            return Ok(LostWork::default());
        }
        let with_stored = |totals: &Totals| {
            let launches = totals.profile(ProfileType::Launches);
            let untimed =
                launches.filter(|(origin, _)| !self.coverage.has_gpu_records(origin.process));
            let stored = untimed.chain(totals.profile(ProfileType::GpuTime));
            let stored: f64 = stored.map(|(_, tally)| tally.count).sum();
            LostWork {
                operations,
                of: operations.saturating_add(stored.round() as u64),
            }
        };
        let mut whole = Plan::for_profile(ProfileType::GpuTime);
        whole.tables.push(Table::UntimedLaunches);
        let is_filtered = source.selects_by_gpu() || source.selection.range.is_some();
        if !is_filtered && whole.tables.iter().all(|table| plan.tables.contains(table)) {
            return Ok(with_stored(&self.totals));
        }
        // A loss has no kernel, range or GPU, so it is compared with the work without those filters.
        let mut wider = source.selection.clone();
        (wider.kernel, wider.range) = (None, None);
        wider
            .matches
            .retain(|condition| !DEVICE_KEYS.contains(&condition.key.as_str()));
        Ok(with_stored(&scan_with(source, wider, &whole)?.totals))
    }
}

fn pass(
    source: &mut Source,
    plan: &Plan,
    windows: &Windows,
    audit: &mut Audit,
) -> Result<Scan, Error> {
    let mut coverage = Coverage::read(source)?;
    source.cut_short_at = coverage.cut_short_at;
    for (process, time) in windows.times() {
        let covered = coverage.processes.get_mut(&process);
        covered.into_iter().for_each(|it| it.estimated.insert(time));
    }
    let losses = Losses::read(source, &mut coverage)?;
    let blind = match plan.timeline {
        true => blind::find(source, &coverage)?,
        false => Default::default(),
    };
    for (process, spans) in plan.during.iter().flat_map(|during| during.iter()) {
        // The rest of its time becomes unobserved, and so is not idle.
        let covered = coverage.processes.entry(*process).or_default();
        (covered.traced, covered.is_narrowed) = (spans.clone(), true);
        covered.span = spans.inside(Span::ALL).fold(covered.span, Span::hull);
    }
    let tasks = schedule(source, plan, &windows.widen(source.time_range))?;
    let span = tasks
        .iter()
        .map(|task| task.span)
        .fold(coverage.span, Span::hull)
        .intersect(source.time_range);

    let mut totals = Totals::default();
    let has_aggregates = tasks.iter().any(|task| {
        let effective = task.span.intersect(source.time_range_of(&task.part));
        task.table == Table::Aggregates && !effective.is_empty()
    });
    let mut sweep = Sweep::new(
        source,
        &coverage,
        blind,
        span,
        has_aggregates,
        plan.by_range,
    );
    if plan.launches {
        sweep.log_launches();
    }
    sweep.record(plan.recorder.clone());
    let mut progress = source.progress("Reading events", tasks.iter().map(|task| &task.part));
    let decode = |task: &Task| decode::decode(source, &task.part, plan, windows);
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
        progress(tasks[index].part.bytes());
    })?;
    drop(progress);
    let sequences = sweep.sequences()?;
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
        .intersect(source.time_range);
    Ok(Scan {
        totals,
        timeline,
        coverage,
        losses,
        span,
        sequences,
    })
}
