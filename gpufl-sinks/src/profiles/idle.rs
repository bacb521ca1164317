//! Sends `gpu-idle`, which no table holds: it is computed from raw events, a few minutes at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use gpufl_query::{Moment, Profile, Query, View};
use gpufl_store::{
    AGGREGATE_INTERVAL, AggregateColumns, Labels, ProfileType, Store, Table, Timestamp,
};

use super::labels::{SERVICE_NAME, choose};
use super::sender::Sender;
use super::series::{Sample, Series, Total};
use crate::cursor::TimeSlice;
use crate::failure::Failure;
use crate::net::Endpoint;
use crate::progress::Progress;

/// The time that one profile covers. Computing each reads the open segment from its start, so
/// shorter slices would cost more.
const SLICE_LENGTH: Duration = Duration::from_secs(300);
/// How long it takes for an event's records and coverage to reach the store.
const INGEST_DELAY: Duration = Duration::from_secs(30);
const KEYS: [&str; 5] = ["host", "gpu_uuid", "gpu_model", "pid", "process"];

/// The store that idle time is computed from, and the frames to show.
pub(super) struct IdleSource<'a> {
    pub store: &'a Store,
    pub directory: &'a Path,
    pub view: View,
}

impl IdleSource<'_> {
    /// Sends each slice of time that is complete. The last pass also sends the incomplete one.
    pub async fn send(
        &self,
        sender: &mut Sender,
        endpoint: &Endpoint,
        is_last: bool,
        progress: &mut Progress,
    ) -> Result<(), Failure> {
        let store = self.store;
        let end = match is_last {
            true => end_of_aggregates(store)?.unwrap_or(Timestamp(0)),
            false => Timestamp::now().before(INGEST_DELAY),
        };
        while let Some(slice) = next(progress.cursor.idle.clone(), store, end, is_last)? {
            progress.cursor.idle = Some(slice.clone());
            let profile = self.read(endpoint, &slice)?;
            let wanted = endpoint.config.labels.as_deref();
            let samples = samples(&profile, &slice, wanted);
            let stacks = profile.samples.iter().map(|sample| &sample.stack);
            let stacks = stacks.map(|stack| (stack.id(), stack.clone())).collect();
            let (origin, sent) = (format!("idle/{}", slice.start), slice.sent);
            sender
                .send(
                    endpoint,
                    (&samples, &|_| &stacks),
                    &origin,
                    sent,
                    progress,
                    |cursor, sent| {
                        if let Some(slice) = &mut cursor.idle {
                            slice.sent = sent;
                        }
                    },
                )
                .await?;
            progress.cursor.idle = Some(TimeSlice::empty(slice.end));
            progress.save();
        }
        Ok(())
    }

    fn read(&self, endpoint: &Endpoint, slice: &TimeSlice) -> Result<Profile, Failure> {
        let Self {
            store, directory, ..
        } = *self;
        let mut keys = BTreeSet::from(KEYS.map(String::from));
        let processes = store.processes()?.into_values();
        keys.extend(processes.flat_map(|(process, _)| process.labels.into_keys()));
        let wanted = endpoint.config.labels.iter().flatten();
        keys.extend(wanted.filter(|key| *key == "range").cloned());
        let mut query = Query::new(ProfileType::GpuIdle);
        (query.frames, query.group_by) = (self.view, keys.into_iter().collect());
        query.selection.since = Some(Moment::At(slice.start));
        query.selection.until = Some(Moment::At(slice.end));
        gpufl_query::profile(&[directory.into()], &query)
            .map_err(|error| Failure::blocked(format!("cannot work out idle time: {error}")))
    }
}

/// When the last interval of `aggregates` ends.
pub(crate) fn end_of_aggregates(store: &Store) -> gpufl_store::Result<Option<Timestamp>> {
    let mut last = None;
    for batch in store
        .scan(Table::Aggregates)
        .columns(&["start"])
        .batches()?
    {
        let batch = batch?;
        let starts = AggregateColumns::new(&batch).start;
        last = last.max((0..batch.num_rows()).map(|row| starts.get(row)).max());
    }
    Ok(last.map(|last| last.after(AGGREGATE_INTERVAL)))
}

/// The slice to send next: one that is partly sent, or else the following one if it is over by
/// `end`.
fn next(
    last: Option<TimeSlice>,
    store: &Store,
    end: Timestamp,
    is_last: bool,
) -> Result<Option<TimeSlice>, Failure> {
    let start = match last {
        Some(begun) if begun.start != begun.end => return Ok(Some(begun)),
        Some(sent) => Some(Timestamp(sent.end)),
        None => store.recordings()?.iter().map(|it| it.start).min(),
    };
    let Some(start) = start.max(store.raw_since()?) else {
        return Ok(None);
    };
    let is_due = start.after(SLICE_LENGTH) <= end || (is_last && start < end);
    Ok(is_due.then(|| TimeSlice {
        end: start.after(SLICE_LENGTH).min(end).0,
        ..TimeSlice::empty(start.0)
    }))
}

fn samples<'a>(
    profile: &'a Profile,
    slice: &TimeSlice,
    wanted: Option<&[String]>,
) -> Vec<(Sample<'a>, Total)> {
    let mut totals = BTreeMap::<_, Total>::new();
    for sample in &profile.samples {
        let mut all: Labels = sample.labels.clone();
        (all.entry(SERVICE_NAME.into())).or_insert_with(|| (*sample.process).into());
        let key = Sample {
            series: Series {
                start: Timestamp(slice.start),
                duration_ns: slice.end.abs_diff(slice.start),
                profile_type: ProfileType::GpuIdle,
                labels: Rc::new(choose(&all, wanted, sample.estimated)),
            },
            process: &sample.process,
            stack: sample.stack.id(),
            operation: sample.operation.as_deref(),
        };
        let total = totals.entry(key).or_default();
        (total.value, total.rows) = (total.value.saturating_add(sample.value), total.rows + 1);
    }
    totals.into_iter().collect()
}
