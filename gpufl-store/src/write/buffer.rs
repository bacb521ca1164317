//! The rows of one table and date that have yet to be written.

use arrow_array::RecordBatch;

use crate::column::Column;
use crate::{Date, Row, Table};

const BATCH_ROWS: usize = 16 * 1024;
const BATCH_TEXT_BYTES: usize = 2 << 20;

/// The values of the last two columns of every table.
pub(super) struct Origin {
    pub host: String,
    pub recording_id: String,
}

pub(super) struct RowBuffer {
    pub table: Table,
    pub date: Date,
    pub rows: usize,
    columns: Vec<Column>,
}

impl RowBuffer {
    pub fn new(table: Table, date: Date) -> Self {
        let columns = table
            .columns()
            .iter()
            .map(|spec| Column::new(spec.kind))
            .collect();
        Self {
            table,
            date,
            rows: 0,
            columns,
        }
    }

    #[inline]
    pub fn push(&mut self, row: &impl Row) {
        row.append(&mut self.columns);
        self.rows += 1;
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        let text_bytes = || self.columns.iter().map(Column::text_bytes).sum::<usize>();
        self.rows >= BATCH_ROWS || self.rows.is_multiple_of(16) && text_bytes() >= BATCH_TEXT_BYTES
    }

    pub fn take(&mut self, origin: &Origin) -> Option<RecordBatch> {
        let rows = std::mem::take(&mut self.rows);
        let ([.., host, recording_id], 1..) = (&mut self.columns[..], rows) else {
            return None;
        };
        host.fill(&origin.host, rows);
        recording_id.fill(&origin.recording_id, rows);
        let arrays = self.columns.iter_mut().map(Column::finish).collect();
        let batch = RecordBatch::try_new(self.table.schema(), arrays);
        Some(batch.expect("one declaration gives both the columns and the schema"))
    }
}
