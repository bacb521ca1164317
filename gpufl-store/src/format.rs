//! What every file says about itself, and how a file's columns map onto today's.

use std::path::Path;

use arrow_array::{RecordBatch, RecordBatchOptions, new_null_array};
use arrow_schema::{Field, Schema, SchemaRef};

use crate::{Error, FORMAT_VERSION, Result, Table};

const VERSION_KEY: &str = "gpufl.format_version";
const TABLE_KEY: &str = "gpufl.table";
/// The names of the files that a rollup sums, with commas between them.
pub(crate) const SOURCES_KEY: &str = "gpufl.sources";

/// The metadata of a file of `table`.
pub(crate) fn metadata(table: Table) -> [(String, String); 2] {
    [
        (VERSION_KEY.into(), FORMAT_VERSION.to_string()),
        (TABLE_KEY.into(), table.name().into()),
    ]
}

/// Checks that the file whose metadata `value` looks up is one of `table` that we understand.
pub(crate) fn check<'a>(
    path: &Path,
    table: Table,
    value: impl Fn(&str) -> Option<&'a str>,
) -> Result<()> {
    match value(VERSION_KEY).and_then(|version| version.parse().ok()) {
        None => Err(Error::unreadable(path, "gpufl did not write it")),
        Some(version) if version > FORMAT_VERSION => Err(Error::NewerFormat {
            path: path.into(),
            version,
        }),
        Some(_) if value(TABLE_KEY) != Some(table.name()) => Err(Error::unreadable(
            path,
            format!("it does not belong to the table {table}"),
        )),
        Some(_) => Ok(()),
    }
}

/// Gives `batch` exactly the columns of `schema`, with nulls for a nullable one that it lacks.
pub(crate) fn conform(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch, String> {
    let rows = batch.num_rows();
    let columns = schema
        .fields()
        .iter()
        .map(|field| match batch.column_by_name(field.name()) {
            Some(column) if column.data_type() == field.data_type() => Ok(column.clone()),
            Some(column) => Err(format!(
                "`{}` has the type {}",
                field.name(),
                column.data_type()
            )),
            None if field.is_nullable() => Ok(new_null_array(field.data_type(), rows)),
            None => Err(format!("`{}` is missing", field.name())),
        });
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    RecordBatch::try_new_with_options(schema.clone(), columns.collect::<Result<_, _>>()?, &options)
        .map_err(|error| error.to_string())
}

/// The columns of `table`, and then the others that were `sent`.
pub(crate) fn widened(table: Table, sent: &Schema) -> SchemaRef {
    let mut fields = table.schema().fields().to_vec();
    for field in sent.fields() {
        if fields.iter().all(|known| known.name() != field.name()) {
            fields.push(Field::new(field.name(), field.data_type().clone(), true).into());
        }
    }
    Schema::new(fields).into()
}
