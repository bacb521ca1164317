//! One table as an Arrow IPC stream, with the source line of each row that has a stack.

use std::io::{self, Write};
use std::sync::Arc;

use arrow_array::types::Int32Type;
use arrow_array::{ArrayRef, BooleanArray, DictionaryArray, StringArray, UInt32Array};
use arrow_ipc::writer::StreamWriter;
use arrow_schema::{ArrowError, Field, Schema};
use arrow_select::filter::filter_record_batch;
use foldhash::{HashMap, HashSet};
use gpufl_query::frames::{SourceLine, label};
use gpufl_query::rows::column;
use gpufl_query::{Source, View};
use gpufl_store::{RecordBatch, Stack, StackColumns, StackId, Table, Tier};

use super::ndjson::Columns;
use crate::Error;

/// Writes the selected rows of `table`. A lookup is written whole, with one row for each id.
pub fn write(source: &Source, table: Table, view: View, out: &mut dyn Write) -> Result<(), Error> {
    let mut extender = Extender {
        source,
        table,
        view,
        lines: HashMap::default(),
    };
    let empty = extender.extend(&RecordBatch::new_empty(table.schema()))?;
    let mut stream = StreamWriter::try_new(out, &empty.schema()).map_err(output)?;
    let mut write_rows = |batch: &RecordBatch, keep: Vec<bool>| -> Result<(), Error> {
        if keep.contains(&true) {
            let kept = filter_record_batch(batch, &BooleanArray::from(keep)).map_err(output)?;
            stream.write(&extender.extend(&kept)?).map_err(output)?;
        }
        Ok(())
    };
    if table.tier() == Tier::Lookup {
        let mut written = HashSet::default();
        source.all_batches(table, |batch| {
            let columns = Columns::new(table, batch);
            let is_new = |row| columns.key(row).is_some_and(|key| written.insert(key));
            write_rows(batch, (0..batch.num_rows()).map(is_new).collect())
        })?;
    } else {
        source.stored_rows(table, |batch, rows| {
            let mut keep = vec![false; batch.num_rows()];
            rows.iter().for_each(|row| keep[row.index] = true);
            write_rows(batch, keep)
        })?;
    }
    stream.finish().map_err(output)
}

/// Adds the columns that are worked out from stacks.
struct Extender<'a> {
    source: &'a Source,
    table: Table,
    view: View,
    /// `None` stands for a stack that is not stored.
    lines: HashMap<StackId, Option<SourceLine>>,
}

impl Extender<'_> {
    fn extend(&mut self, batch: &RecordBatch) -> Result<RecordBatch, Error> {
        let mut fields = batch.schema().fields().to_vec();
        let mut arrays = batch.columns().to_vec();
        let mut add = |name: &str, array: ArrayRef| {
            // Only some writers store these.
            if let Some(stored) = fields.iter().position(|field| field.name() == name) {
                fields.remove(stored);
                arrays.remove(stored);
            }
            fields.push(Field::new(name, array.data_type().clone(), true).into());
            arrays.push(array);
        };
        let rows = 0..batch.num_rows();
        if let Some(ids) = column::<StackId>(batch, "stack_id") {
            let ids = Vec::from_iter(rows.clone().map(|row| ids.get(row)));
            self.find_lines(&ids)?;
            let lines = || ids.iter().map(|id| self.lines[id].as_ref());
            let texts = |text: fn(&SourceLine) -> Option<&str>| {
                let texts = lines().map(|line| line.and_then(text));
                Arc::new(texts.collect::<DictionaryArray<Int32Type>>())
            };
            add("source_function", texts(|line| Some(&line.function)));
            add("source_file", texts(|line| line.file.as_deref()));
            let numbers = lines().map(|line| line?.line);
            add("source_line", Arc::new(numbers.collect::<UInt32Array>()));
        }
        if self.table == Table::Stacks {
            let stacks = StackColumns::new(batch);
            let texts = rows.map(|row| traceback(&self.view.apply(&stacks.get(row))));
            add("traceback", Arc::new(StringArray::from_iter_values(texts)));
        }
        RecordBatch::try_new(Schema::new(fields).into(), arrays).map_err(output)
    }

    /// A live store gains stacks while it is read, so an unknown id has them read again.
    fn find_lines(&mut self, ids: &[StackId]) -> Result<(), Error> {
        if ids.iter().any(|id| !self.lines.contains_key(id)) {
            for (id, stack) in self.source.stacks(None)? {
                self.lines.insert(id, Some(SourceLine::of(stack.frames())));
            }
            for &id in ids {
                self.lines.entry(id).or_default();
            }
        }
        Ok(())
    }
}

fn traceback(stack: &Stack) -> String {
    Vec::from_iter(stack.frames().iter().map(label)).join("\n")
}

fn output(error: ArrowError) -> Error {
    match error {
        ArrowError::IoError(_, cause) => cause.into(),
        error => io::Error::other(error).into(),
    }
}
