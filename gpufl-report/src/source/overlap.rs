//! Two recordings that follow one process store the same events. Each moment of such a process is
//! given to one of them, so that its work counts once.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use foldhash::HashMap;
use gpufl_store::{CoverageColumns, ProcessId, Table};

use super::{Name, Source};
use crate::Error;
use crate::gather::coverage::{SAMPLED, TRACED, WINDOW};
use crate::math::intervals::{Span, Spans};

/// The clocks of two recordings differ by less than this.
const CLOCK_SKEW_NS: i64 = 1_000_000;
/// A live writer has stored its coverage within this time.
const COVERAGE_LAG_NS: i64 = 20_000_000_000;

/// By process and recording.
#[derive(Default)]
pub struct Overlaps(HashMap<(ProcessId, Name), Overlap>);

#[derive(Default)]
struct Overlap {
    /// From the recording's first coverage of the process to its last.
    span: Span,
    /// The part of its coverage for which another recording answers.
    repeated: Spans,
}

impl Overlaps {
    /// A recording that traced the process goes before one that only knew of it, and then the one
    /// that followed it for longest.
    pub fn read(source: &Source) -> Result<Self, Error> {
        if source.catalog.recordings.len() < 2 {
            return Ok(Self::default());
        }
        let mut claims = HashMap::<ProcessId, BTreeMap<(bool, String), Spans>>::default();
        let since = source.window.start.saturating_sub(COVERAGE_LAG_NS);
        source.each_batch(
            Table::Coverage,
            Span::new(since, source.window.end),
            |batch| {
                let columns = CoverageColumns::new(batch);
                for row in 0..batch.num_rows() {
                    let traced = [TRACED, WINDOW, SAMPLED].contains(&columns.state.get(row));
                    let span =
                        Span::lasting(columns.start.get(row).0, columns.duration_ns.get(row));
                    let process = claims.entry(columns.process_id.get(row)).or_default();
                    let key = (traced, columns.recording_id.get(row).into());
                    process.entry(key).or_default().insert(span);
                }
                Ok(())
            },
        )?;
        let mut overlaps = HashMap::<_, Overlap>::default();
        for (process, claims) in claims {
            let mut claims = Vec::from_iter(claims);
            claims
                .sort_by_key(|((traced, _), spans)| Reverse((*traced, spans.ns_inside(Span::ALL))));
            let mut taken = Spans::default();
            let mut owned = HashMap::<Name, Spans>::default();
            for ((_, recording), spans) in claims {
                let recording = source.names.intern(&recording);
                let own = owned.entry(recording).or_default();
                let overlap = overlaps.entry((process, recording)).or_default();
                for span in spans.inside(Span::ALL) {
                    overlap.span = overlap.span.hull(span);
                    for part in taken.outside(span) {
                        own.insert(part);
                    }
                    for part in own.outside(span) {
                        overlap.repeated.insert(part);
                    }
                    taken.insert(span);
                }
            }
        }
        overlaps.retain(|_, overlap| overlap.repeated != Spans::default());
        Ok(Self(overlaps))
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether another recording answers for the middle of `span`. Beyond the ends of this
    /// recording's coverage, the nearer end decides.
    pub fn repeats(&self, process: ProcessId, recording: Name, span: Span) -> bool {
        self.0.get(&(process, recording)).is_some_and(|overlap| {
            let first = overlap.span.start.saturating_add(CLOCK_SKEW_NS);
            let last = overlap.span.end.saturating_sub(CLOCK_SKEW_NS);
            let [start, end] = [span.start, span.end].map(|time| time.max(first).min(last));
            overlap
                .repeated
                .touches(Span::lasting(start.midpoint(end), 1))
        })
    }

    /// The parts of `span` for which this recording answers.
    pub fn own_parts(&self, process: ProcessId, recording: Name, span: Span) -> Vec<Span> {
        match self.0.get(&(process, recording)) {
            Some(overlap) => overlap.repeated.outside(span),
            None => vec![span],
        }
    }
}
