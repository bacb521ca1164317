//! Which files to read, and in what order.

use std::collections::HashMap;
use std::sync::Arc;

use gpufl_store::{Part, Table};

use super::plan::Plan;
use super::{decode, parallel};
use crate::Error;
use crate::math::intervals::{Span, Spans};
use crate::source::Source;
use crate::source::columns::{Times, column};

/// How much a thread reads at a time, in rows or in bytes: about a third of a full file of kernels.
const CHUNK_ROWS: f64 = 3e5;
const CHUNK_BYTES: f64 = 1.5e6;

/// A file to read, and where it stands in time.
pub struct Task {
    pub table: Table,
    pub part: Part,
    pub host: Arc<str>,
    pub span: Span,
    /// Counted only for a timeline, whose memory grows with the rows that are read ahead.
    rows: Option<usize>,
}

impl Task {
    /// Its size, as a share of what a thread reads at a time.
    pub fn load(&self) -> f64 {
        match self.rows {
            Some(rows) => rows as f64 / CHUNK_ROWS,
            None => self.part.bytes() as f64 / CHUNK_BYTES,
        }
    }
}

/// For a timeline, files come host by host in order of their first event. Everything before the next
/// file's first event is then complete, however late a long kernel was written. `with_windows` is the selected time
/// with the windows that stand for it.
pub fn schedule(source: &Source, plan: &Plan, with_windows: &Spans) -> Result<Vec<Task>, Error> {
    let list = |columns: &dyn Fn(Table) -> Vec<&'static str>| -> Result<Vec<Task>, Error> {
        let mut tasks = Vec::new();
        for &table in &plan.tables {
            let parts = match table.is_extrapolated() {
                true => source.effective_parts_in(table, with_windows, &columns(table))?,
                false => source.effective_parts(table, &columns(table))?,
            };
            let task = |part| Task {
                table,
                part,
                host: "".into(),
                span: Span::default(),
                rows: None,
            };
            tasks.extend(parts.into_iter().map(task));
        }
        Ok(tasks)
    };
    let mut tasks = list(&|table| decode::columns(source, table, plan))?;
    if !plan.timeline {
        return Ok(tasks);
    }

    let identity = |task: &Task| (task.part.segment(), task.part.first_row());
    let probes = list(&|_| vec!["start", "time", "duration_ns", "host"])?;
    let mut progress = source.progress("Ordering files", probes.iter().map(|probe| &probe.part));
    let mut places = HashMap::new();
    parallel::in_order(&probes, Task::load, locate, |index, place| {
        places.insert(identity(&probes[index]), place);
        progress(probes[index].part.bytes());
    })?;
    for task in &mut tasks {
        (task.host, task.span, task.rows) = places.remove(&identity(task)).unwrap_or_default();
    }
    tasks.retain(|task| task.span != Span::default());
    tasks.sort_by_key(|task| (task.host.clone(), task.span.start));
    Ok(tasks)
}

/// A file's host, time and number of rows.
fn locate(task: &Task) -> Result<(Arc<str>, Span, Option<usize>), Error> {
    let (mut host, mut span, mut rows) = (None, Span::default(), 0);
    for batch in task.part.batches() {
        let batch = batch?;
        rows += batch.num_rows();
        let times = Times::new(task.table, &batch);
        span = (0..batch.num_rows())
            .map(|row| times.span(row))
            .fold(span, Span::hull);
        if host.is_none() && batch.num_rows() > 0 {
            host = column::<&str>(&batch, "host").map(|hosts| hosts.get(0).into());
        }
    }
    Ok((host.unwrap_or_default(), span, Some(rows)))
}
