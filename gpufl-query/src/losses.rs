//! What was lost: by reason, as a share of the work, and when.

use std::collections::BTreeMap;

use foldhash::HashMap;
use gpufl_store::{LossColumns, ProcessId, STORE_WRITE_FAILED, Table};

use crate::Error;
use crate::coverage::Coverage;
use crate::math::intervals::Span;
use crate::math::sums::total;
use crate::source::Source;
use crate::source::rows::Rows;
use crate::units::{count, percent, share};

/// A dropped record is counted within this time, unless the agent is stopped.
const COUNTING_DELAY_NS: i64 = 2_000_000_000;
/// Losses that were counted this long after the selected time may still explain a gap in it.
pub const LOOKAHEAD_NS: i64 = 60_000_000_000;

/// What a reason says about GPU work.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Kind {
    /// Its record was dropped on the way to the agent.
    Dropped,
    /// Its launch got no record by the end. A dropped record is counted here too.
    NoRecord,
    /// Its row could not be written.
    Unwritten,
    /// Its launch was dropped, which loses the work only where the GPU's records are not traced.
    Launch,
}

impl Kind {
    fn of(reason: &str, detail: Option<&str>) -> Option<Self> {
        match reason {
            "activity_ring_full" | "cupti_dropped" | "cupti_buffer_unreadable" => {
                Some(Self::Dropped)
            }
            "launch_without_record" => Some(Self::NoRecord),
            "call_ring_full" => Some(Self::Launch),
            STORE_WRITE_FAILED => detail
                .and_then(Table::from_name)
                .is_some_and(|table| Table::GPU_WORK.contains(&table))
                .then_some(Self::Unwritten),
            _ => None,
        }
    }

    /// The time in which work that was counted as lost at `time` may have run.
    fn span(self, time: i64) -> Span {
        let delay = match self {
            Self::Dropped | Self::Unwritten => COUNTING_DELAY_NS,
            Self::NoRecord => 1,
            Self::Launch => 0,
        };
        Span::new(time.saturating_sub(delay), time)
    }
}

/// Whether GPU work may be missing from a traced process because of this loss.
pub fn hides_gpu_work(reason: &str, detail: Option<&str>) -> bool {
    Kind::of(reason, detail).is_some_and(|kind| kind != Kind::Launch)
}

/// The losses of the selected time and processes. One that belongs to no process may have hit any.
#[derive(Default)]
pub struct Losses {
    pub by_reason: BTreeMap<String, u64>,
    by_process: HashMap<Option<ProcessId>, HashMap<Kind, u64>>,
}

/// The GPU operations that are missing, and how many there were in all.
#[derive(Clone, Copy, Debug, Default)]
pub struct LostWork {
    pub operations: u64,
    pub of: u64,
}

impl LostWork {
    pub fn share(self) -> f64 {
        share(self.operations, self.of)
    }

    pub fn note(self) -> Option<String> {
        (self.operations > 0).then(|| {
            format!(
                "{} of the GPU's operations were lost (about {} of {}), and their time is in no total. The gaps that they may have filled are unobserved.",
                percent(self.share()),
                count(self.operations as f64),
                count(self.of as f64)
            )
        })
    }
}

impl Losses {
    /// Also marks in `coverage` when each process, selected or not, lost GPU work.
    pub fn read(source: &Source, coverage: &mut Coverage) -> Result<Self, Error> {
        let mut losses = Self::default();
        let Span { start, end } = source.time_range;
        let time_range = Span::new(start, end.saturating_add(LOOKAHEAD_NS));
        source.each_batch(Table::Losses, time_range, |batch| {
            let mut rows = Rows::new(source, Table::Losses, batch);
            let columns = LossColumns::new(batch);
            for row in 0..batch.num_rows() {
                let (time, count) = (columns.time.get(row).0, columns.count.get(row));
                if count == 0 || !time_range.contains(time) || rows.is_duplicate(row) {
                    continue;
                }
                let (reason, process) = (columns.reason.get(row), columns.process_id.get(row));
                let kind = Kind::of(reason, columns.detail.get(row));
                if rows.selects(row, source.time_range) {
                    let add = |sum: &mut u64| *sum = sum.saturating_add(count);
                    add(losses.by_reason.entry(reason.into()).or_default());
                    if let Some(kind) = kind {
                        let kinds = losses.by_process.entry(process).or_default();
                        add(kinds.entry(kind).or_default());
                    }
                }
                let Some(kind) = kind else { continue };
                if let Some(covered) = process.and_then(|id| coverage.processes.get_mut(&id)) {
                    // A loss can be counted after the process's coverage ends. Either a live store's
                    // coverage lags, or the process had exited, so both of those times are marked.
                    covered.lossy.insert(kind.span(time));
                    let last = if time < end {
                        covered.traced.end()
                    } else {
                        time
                    };
                    covered.lossy.insert(kind.span(time.min(last)));
                } else if process.is_none() {
                    for (id, covered) in &mut coverage.processes {
                        let known = source.catalog.processes.get(id);
                        if known.is_none_or(|(_, host)| host == columns.host.get(row)) {
                            covered
                                .lossy
                                .insert(kind.span(time).intersect(covered.span));
                        }
                    }
                }
            }
            Ok::<_, Error>(())
        })?;
        Ok(losses)
    }

    /// How many GPU operations of the selected processes were lost.
    pub fn operations(&self, coverage: &Coverage) -> u64 {
        total(self.by_process.iter().map(|(process, kinds)| {
            let of = |kind| kinds.get(&kind).copied().unwrap_or(0);
            if process.is_none_or(|id| coverage.has_gpu_records(id)) {
                let unrecorded = of(Kind::Dropped).max(of(Kind::NoRecord));
                unrecorded.saturating_add(of(Kind::Unwritten))
            } else {
                of(Kind::Launch)
            }
        }))
    }
}
