//! When each process was traced, and why it was not the rest of the time.

use std::collections::BTreeMap;

use foldhash::HashMap;
use gpufl_store::{CUT_SHORT, CoverageColumns, ProcessId, Table};

use crate::Error;
use crate::math::intervals::{Span, Spans};
use crate::source::Source;

/// The state in which a process's GPU work is recorded.
pub const TRACED: &str = "traced";
/// A window in which it is recorded, within a longer stretch that says `sampled`.
pub const WINDOW: &str = "window";
/// The state of a process that is traced only in windows.
pub const SAMPLED: &str = "sampled";

#[derive(Debug, Default)]
pub struct Coverage {
    pub processes: HashMap<ProcessId, Covered>,
    /// From the first row to the last, of the selected processes.
    pub span: Span,
    /// When a writer was last killed.
    pub cut_short_at: Option<i64>,
}

/// One process's states in the selected time.
#[derive(Debug, Default)]
pub struct Covered {
    pub traced: Spans,
    /// When some of its GPU work was lost. A gap that touches this time may not have been idle.
    pub lossy: Spans,
    /// From its first row to its last, in any state.
    pub span: Span,
    /// Nanoseconds by state and detail.
    pub states: BTreeMap<(String, Option<String>), u64>,
}

impl Covered {
    pub fn was_traced(&self) -> bool {
        self.traced.touches(Span::ALL)
    }
}

impl Coverage {
    /// Reads every process's rows, since one that is not selected still keeps a GPU busy.
    pub fn read(source: &Source) -> Result<Self, Error> {
        let mut coverage = Self::default();
        source.each_batch(Table::Coverage, source.window, |batch| {
            let columns = CoverageColumns::new(batch);
            for row in 0..batch.num_rows() {
                let whole = Span::lasting(columns.start.get(row).0, columns.duration_ns.get(row));
                let span = whole.within(source.window);
                if span.is_empty() && !source.window.contains(whole.start) {
                    continue;
                }
                if columns.detail.get(row) == Some(CUT_SHORT) && whole.end <= source.window.end {
                    coverage.cut_short_at = coverage.cut_short_at.max(Some(whole.end));
                }
                let (process, state) = (columns.process_id.get(row), columns.state.get(row));
                let recording = source.names.intern(columns.recording_id.get(row));
                for span in source.overlaps.own_parts(process, recording, span) {
                    let covered = coverage.processes.entry(process).or_default();
                    if state == TRACED || state == WINDOW {
                        covered.traced.insert(span);
                    }
                    if let Some(&since) = source.unreliable_since.get(&recording) {
                        covered
                            .lossy
                            .insert(span.within(Span::new(since, i64::MAX)));
                    }
                    covered.span = covered.span.hull(span);
                    let key = (state.into(), columns.detail.get(row).map(String::from));
                    let ns = covered.states.entry(key).or_default();
                    *ns = ns.saturating_add(span.ns());
                }
            }
            Ok(())
        })?;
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
