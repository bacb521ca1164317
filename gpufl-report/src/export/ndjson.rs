//! Rows as JSON objects, one a line, with the store's own column names.

use std::io::{self, Write};

use foldhash::HashSet;
use gpufl_query::rows::{Row, column};
use gpufl_query::{Source, rfc3339};
use gpufl_store::column::{Cell, ColumnSpec, Kind, View};
use gpufl_store::{Bits, Frame, Labels, RecordBatch, Table, Tier, Timestamp};
use serde_json::{Value, json};

use crate::{Error, escape};

type Reader<'a> = Box<dyn Fn(usize) -> Value + 'a>;

/// The column by which rows refer to a lookup. The lookup has one of the same name.
fn key_column(lookup: Table) -> &'static str {
    match lookup {
        Table::Processes => "process_id",
        Table::Devices => "device_uuid",
        Table::Stacks => "stack_id",
        _ => "recording_id",
    }
}

/// Writes the selected rows of `tables`, then the rows of lookups that they refer to. If `tables` is
/// empty it writes every table but the rollups, with aggregates only where raw events are missing. It returns the
/// number of lines.
pub fn write(
    source: &Source,
    tables: &[Table],
    group_by: &[String],
    out: &mut dyn Write,
) -> Result<u64, Error> {
    let wanted = |table: &Table| tables.is_empty() && !table.is_derived() || tables.contains(table);
    let (lookups, events): (Vec<Table>, Vec<Table>) = Table::ALL
        .iter()
        .copied()
        .filter(wanted)
        .partition(|table| table.tier() == Tier::Lookup);
    let mut referred = vec![HashSet::<Value>::default(); lookups.len()];
    let mut lines = 0;
    for &table in &events {
        let visit = |batch: &RecordBatch, rows: Vec<Row>| -> Result<(), Error> {
            let columns = Columns::new(table, batch);
            let keys = Vec::from_iter(
                lookups
                    .iter()
                    .map(|lookup| columns.reader(key_column(*lookup))),
            );
            for Row { index, origin, .. } in rows {
                for (ids, key) in referred.iter_mut().zip(&keys) {
                    ids.extend(key.map(|key| key(index)));
                }
                let group = (!group_by.is_empty()).then(|| source.labels(&origin, group_by));
                columns.write(index, group, out)?;
                lines += 1;
            }
            Ok(())
        };
        match tables {
            [] => source.effective_rows(table, visit)?,
            _ => source.stored_rows(table, visit)?,
        }
    }
    for (table, referred) in lookups.into_iter().zip(referred) {
        // A lookup is stored again on each date and by each recording. A process's last row has its labels.
        let (mut written, mut processes) = (HashSet::default(), Vec::new());
        let mut write_rows = |batch: &RecordBatch, rows: &mut dyn Iterator<Item = usize>| {
            let columns = Columns::new(table, batch);
            for row in rows {
                if let Some(key) = columns.key(row)
                    && (events.is_empty() || referred.contains(&key))
                    && written.insert(key)
                {
                    columns.write(row, None, out)?;
                    lines += 1;
                }
            }
            Ok::<_, Error>(())
        };
        source.all_batches(table, |batch| {
            if table != Table::Processes {
                return write_rows(batch, &mut (0..batch.num_rows()));
            }
            processes.push(batch.clone());
            Ok(())
        })?;
        for batch in processes.iter().rev() {
            write_rows(batch, &mut (0..batch.num_rows()).rev())?;
        }
    }
    Ok(lines)
}

pub struct Columns<'a> {
    table: Table,
    readers: Vec<(&'static str, Reader<'a>)>,
}

impl<'a> Columns<'a> {
    pub fn new(table: Table, batch: &'a RecordBatch) -> Self {
        let readers = table
            .columns()
            .iter()
            .map(|spec| (spec.name, reader(batch, spec)));
        Self {
            table,
            readers: readers.collect(),
        }
    }

    /// The id of a lookup's row.
    pub fn key(&self, row: usize) -> Option<Value> {
        self.reader(key_column(self.table)).map(|key| key(row))
    }

    fn reader(&self, name: &str) -> Option<&Reader<'a>> {
        self.readers
            .iter()
            .find(|(known, _)| *known == name)
            .map(|(_, reader)| reader)
    }

    fn write(&self, row: usize, group: Option<Labels>, out: &mut dyn Write) -> io::Result<()> {
        // By hand, to keep the columns in the table's order.
        let mut line = format!(r#"{{"table":"{}""#, self.table);
        let values = self
            .readers
            .iter()
            .map(|(name, reader)| (*name, reader(row)));
        for (name, value) in values.chain(group.map(|labels| ("group", json!(labels)))) {
            line.extend([",\"", name, "\":", &value.to_string()]);
        }
        writeln!(out, "{}}}", escape::json(&line))
    }
}

fn reader<'a>(batch: &'a RecordBatch, spec: &ColumnSpec) -> Reader<'a> {
    fn read<'a, C: Cell<'a, View: 'a>>(
        batch: &'a RecordBatch,
        name: &str,
        convert: fn(<C::View as View>::Item) -> Value,
    ) -> Reader<'a> {
        let view = column::<Option<C>>(batch, name);
        Box::new(move |row| {
            view.and_then(|view| view.get(row))
                .map_or(Value::Null, convert)
        })
    }
    let name = spec.name;
    match spec.kind {
        Kind::Timestamp => read::<Timestamp>(batch, name, |time| rfc3339(time.0).into()),
        // Many JSON readers round integers beyond 2^53, which would break joins.
        Kind::Int64 if matches!(name, "process_id" | "stack_id" | "graph_node_id") => {
            read::<i64>(batch, name, |id| id.to_string().into())
        }
        Kind::Int64 => read::<i64>(batch, name, Value::from),
        Kind::UInt32 => read::<u32>(batch, name, Value::from),
        Kind::UInt64 => read::<Bits>(batch, name, |bits| bits.0.to_string().into()),
        Kind::Float64 => read::<f64>(batch, name, Value::from),
        Kind::Boolean => read::<bool>(batch, name, Value::from),
        Kind::Text => read::<&str>(batch, name, Value::from),
        Kind::Frames => read::<&[Frame]>(batch, name, |frames| frames.iter().map(frame).collect()),
        Kind::Labels => read::<&Labels>(batch, name, |labels| json!(labels)),
    }
}

fn frame(frame: &Frame) -> Value {
    json!({
        "kind": frame.kind.name(), "function": frame.function, "file": frame.file,
        "line": frame.line, "module": frame.module, "inlined": frame.inlined,
    })
}
