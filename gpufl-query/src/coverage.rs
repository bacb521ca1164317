//! When each process was traced, and why it was not the rest of the time.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use gpufl_store::coverage_state::{SAMPLED, TRACED, WINDOW};
use gpufl_store::{CUT_SHORT, CoverageColumns, ProcessId, Table};

use crate::Error;
use crate::math::intervals::{Span, Spans};
use crate::math::sums::total;
use crate::source::Source;

/// How far a live store's coverage can be behind.
pub const MAX_LAG_NS: i64 = 15_000_000_000;

#[derive(Debug, Default)]
pub struct Coverage {
    pub processes: HashMap<ProcessId, ProcessCoverage>,
    /// From the first row to the last, of the selected processes.
    pub span: Span,
    /// When a writer was last killed.
    pub cut_short_at: Option<i64>,
}

/// One process's states in the selected time.
#[derive(Debug, Default)]
pub struct ProcessCoverage {
    pub traced: Spans,
    /// When it was traced in windows, with the time between them.
    pub sampled: Spans,
    /// What its windows stand for.
    pub estimated: Spans,
    /// When it could have used a GPU and was not traced at all.
    pub untraced: Spans,
    /// Whether `traced` was narrowed to its steady state.
    pub is_narrowed: bool,
    /// When some of its GPU work was lost. A gap that touches this time may not have been idle.
    pub lossy: Spans,
    /// From its first row to its last, in any state.
    pub span: Span,
    /// Nanoseconds by state and detail.
    pub states: BTreeMap<(String, Option<String>), u64>,
}

impl ProcessCoverage {
    /// The time in which it was to be traced in windows, and none came.
    pub fn ns_without_windows(&self) -> u64 {
        let stretches = self.sampled.inside(Span::ALL);
        total(
            stretches
                .filter(|it| !self.traced.touches(*it) && !self.estimated.touches(*it))
                .map(Span::ns),
        )
    }
}

/// Whether a process in this state can use a GPU with no record of it.
pub fn may_hide_work(state: &str) -> bool {
    ![TRACED, WINDOW, "not_started", "exited"].contains(&state)
}

impl Coverage {
    /// False only for a process whose coverage shows that its GPU work was never traced.
    pub fn has_gpu_records(&self, id: ProcessId) -> bool {
        self.processes
            .get(&id)
            .is_none_or(|covered| covered.traced.touches(Span::ALL))
    }

    /// Reads every process's rows, since one that is not selected still keeps a GPU busy.
    pub fn read(source: &Source) -> Result<Self, Error> {
        let mut coverage = Self::default();
        let (mut killed, mut selected_recordings) = (Vec::new(), HashSet::default());
        source.each_batch(Table::Coverage, source.time_range, |batch| {
            let columns = CoverageColumns::new(batch);
            for row in 0..batch.num_rows() {
                let whole = Span::lasting(columns.start.get(row).0, columns.duration_ns.get(row));
                let span = whole.intersect(source.time_range);
                if span.is_empty() && !source.time_range.contains(whole.start) {
                    continue;
                }
                let (process, state) = (columns.process_id.get(row), columns.state.get(row));
                let recording = source.names.intern(columns.recording_id.get(row));
                if columns.detail.get(row) == Some(CUT_SHORT) && whole.end <= source.time_range.end
                {
                    killed.push((recording, whole.end));
                }
                if source.selects_process(process) {
                    selected_recordings.insert(recording);
                }
                for span in source.overlaps.own_parts(process, recording, span) {
                    let covered = coverage.processes.entry(process).or_default();
                    match state {
                        TRACED | WINDOW => covered.traced.insert(span),
                        SAMPLED => covered.sampled.insert(span),
                        _ if may_hide_work(state) => covered.untraced.insert(span),
                        _ => {}
                    }
                    if let Some(&since) = source.unreliable_since.get(&recording) {
                        covered
                            .lossy
                            .insert(span.intersect(Span::new(since, i64::MAX)));
                    }
                    covered.span = covered.span.hull(span);
                    let key = (state.into(), columns.detail.get(row).map(String::from));
                    let ns = covered.states.entry(key).or_default();
                    *ns = ns.saturating_add(span.ns());
                }
            }
            Ok::<_, Error>(())
        })?;
        killed.retain(|(recording, _)| selected_recordings.contains(recording));
        coverage.cut_short_at = killed.into_iter().map(|(_, time)| time).max();
        let selected = coverage
            .processes
            .iter()
            .filter(|(id, _)| source.selects_process(**id));
        coverage.span = selected
            .map(|(_, covered)| covered.span)
            .fold(Span::default(), Span::hull);
        Ok(coverage)
    }
}
