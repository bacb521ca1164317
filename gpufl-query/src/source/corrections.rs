//! The factors that fit a process's last windows to the time for which it really went on.

use foldhash::HashMap;
use gpufl_store::{CorrectionColumns, Part, ProcessId, RecordingId};

use crate::Error;
use crate::math::intervals::Span;

#[derive(Default)]
pub struct Corrections(HashMap<(RecordingId, ProcessId), Vec<(Span, f64)>>);

impl Corrections {
    pub fn read(parts: &[Part]) -> Result<Self, Error> {
        let mut all = Self::default();
        for part in parts {
            for batch in part.batches() {
                let batch = batch?;
                let columns = CorrectionColumns::new(&batch);
                for row in 0..batch.num_rows() {
                    let key = (part.segment().recording, columns.process_id.get(row));
                    let span =
                        Span::lasting(columns.start.get(row).0, columns.duration_ns.get(row));
                    (all.0.entry(key).or_default()).push((span, columns.factor.get(row)));
                }
            }
        }
        Ok(all)
    }

    /// That for an estimate which began in `time`.
    pub fn factor(&self, recording: RecordingId, process: ProcessId, time: Span) -> f64 {
        let mut own = self.0.get(&(recording, process)).into_iter().flatten();
        let found = own.find(|(span, _)| !span.intersect(time).is_empty());
        found.map_or(1.0, |(_, factor)| *factor)
    }
}
