//! Two recordings that follow one process store the same events. Each moment of such a process is
//! given to one of them, so that its work counts once.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use foldhash::HashMap;
use gpufl_store::coverage_state::{SAMPLED, TRACED, WINDOW};
use gpufl_store::{CoverageColumns, ProcessId, RecordBatch};

use super::names::{Name, Names};
use crate::math::intervals::{Span, Spans};

/// The clocks of two recordings differ by less than this.
const CLOCK_SKEW_NS: i64 = 1_000_000;
/// A live writer has stored its coverage within this time.
pub const COVERAGE_LAG_NS: i64 = 20_000_000_000;

/// By process and recording.
#[derive(Default)]
pub struct Overlaps(HashMap<(ProcessId, Name), Overlap>);

#[derive(Default)]
struct Overlap {
    /// From the recording's first coverage of the process to its last.
    span: Span,
    /// The part of its coverage that was given to another recording.
    duplicated: Spans,
}

/// When each recording covered each process, by whether it traced it then and by recording id.
#[derive(Default)]
pub struct Claims(HashMap<ProcessId, BTreeMap<(bool, String), Spans>>);

impl Claims {
    /// Takes a batch of the coverage table.
    pub fn add(&mut self, batch: &RecordBatch) {
        let columns = CoverageColumns::new(batch);
        for row in 0..batch.num_rows() {
            let traced = [TRACED, WINDOW, SAMPLED].contains(&columns.state.get(row));
            let span = Span::lasting(columns.start.get(row).0, columns.duration_ns.get(row));
            let process = self.0.entry(columns.process_id.get(row)).or_default();
            let key = (traced, columns.recording_id.get(row).into());
            process.entry(key).or_default().insert(span);
        }
    }
}

impl Overlaps {
    /// Where claims overlap, a recording that traced the process wins over one that only knew of it.
    /// Among equals, the one that followed it for longest wins.
    pub fn resolve(claims: Claims, names: &Names) -> Self {
        let mut overlaps = HashMap::<_, Overlap>::default();
        for (process, claims) in claims.0 {
            let mut claims = Vec::from_iter(claims);
            claims
                .sort_by_key(|((traced, _), spans)| Reverse((*traced, spans.ns_inside(Span::ALL))));
            let mut taken = Spans::default();
            let mut owned = HashMap::<Name, Spans>::default();
            for ((_, recording), spans) in claims {
                let recording = names.intern(&recording);
                let own = owned.entry(recording).or_default();
                let overlap = overlaps.entry((process, recording)).or_default();
                for span in spans.inside(Span::ALL) {
                    overlap.span = overlap.span.hull(span);
                    for part in taken.outside(span) {
                        own.insert(part);
                    }
                    for part in own.outside(span) {
                        overlap.duplicated.insert(part);
                    }
                    taken.insert(span);
                }
            }
        }
        overlaps.retain(|_, overlap| overlap.duplicated != Spans::default());
        Self(overlaps)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the middle of `span` was given to another recording. A time outside this recording's
    /// coverage is first clamped into it.
    pub fn is_duplicate(&self, process: ProcessId, recording: Name, span: Span) -> bool {
        self.0.get(&(process, recording)).is_some_and(|overlap| {
            let first = overlap.span.start.saturating_add(CLOCK_SKEW_NS);
            let last = overlap.span.end.saturating_sub(CLOCK_SKEW_NS);
            let [start, end] = [span.start, span.end].map(|time| time.max(first).min(last));
            overlap
                .duplicated
                .touches(Span::lasting(start.midpoint(end), 1))
        })
    }

    /// The parts of `span` that were given to this recording.
    pub fn own_parts(&self, process: ProcessId, recording: Name, span: Span) -> Vec<Span> {
        match self.0.get(&(process, recording)) {
            Some(overlap) => overlap.duplicated.outside(span),
            None => vec![span],
        }
    }
}
