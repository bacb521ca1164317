//! Sends `gpu-idle`, which no table holds: it is worked out from raw events, a stretch at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use gpufl_query::{Moment, Profile, Query};
use gpufl_store::{Labels, ProfileType, Store, Timestamp};

use super::ProfileSink;
use super::labels::{SERVICE_NAME, choose};
use super::series::{Sample, Series, Total};
use crate::cursor::Stretch;
use crate::failure::Failure;
use crate::net::Endpoint;
use crate::progress::Progress;

/// Each one reads the open segment from its start, so shorter ones would cost more.
const STRETCH: Duration = Duration::from_secs(300);
/// By then a time's records and coverage are in the store.
const SETTLED: Duration = Duration::from_secs(30);
const KEYS: [&str; 5] = ["host", "gpu_uuid", "gpu_model", "pid", "process"];

impl ProfileSink {
    /// The last pass also sends the stretch that has only begun.
    pub async fn send_idle(
        &mut self,
        endpoint: &Endpoint,
        (store, directory): (&Store, &Path),
        is_last: bool,
        progress: &mut Progress,
    ) -> Result<(), Failure> {
        let end = match is_last {
            true => crate::push::end_of_aggregates(store)?.unwrap_or(Timestamp(0)),
            false => Timestamp::now().before(SETTLED),
        };
        while let Some(stretch) = next(progress.cursor.idle, store, end, is_last)? {
            progress.cursor.idle = Some(stretch);
            let profile = self.read_idle(endpoint, (store, directory), stretch)?;
            let wanted = endpoint.config.labels.as_deref();
            let samples = samples(&profile, stretch, wanted);
            let stacks = profile.samples.iter().map(|sample| &sample.stack);
            let stacks = stacks.map(|stack| (stack.id(), stack.clone())).collect();
            let (origin, done) = (format!("idle/{}", stretch.start), stretch.samples_done);
            self.sender
                .send(
                    endpoint,
                    (&samples, &stacks),
                    &origin,
                    done,
                    progress,
                    |cursor, done| {
                        cursor.idle.iter_mut().for_each(|it| it.samples_done = done);
                    },
                )
                .await?;
            progress.cursor.idle = Some(Stretch::empty(stretch.end));
            progress.save();
        }
        Ok(())
    }

    fn read_idle(
        &self,
        endpoint: &Endpoint,
        (store, directory): (&Store, &Path),
        stretch: Stretch,
    ) -> Result<Profile, Failure> {
        let mut keys = BTreeSet::from(KEYS.map(String::from));
        let processes = store.processes()?.into_values();
        keys.extend(processes.flat_map(|(process, _)| process.labels.into_keys()));
        let wanted = endpoint.config.labels.iter().flatten();
        keys.extend(wanted.filter(|key| *key == "range").cloned());
        let mut query = Query::new(ProfileType::GpuIdle);
        (query.frames, query.group_by) = (self.view, keys.into_iter().collect());
        query.selection.since = Some(Moment::At(stretch.start));
        query.selection.until = Some(Moment::At(stretch.end));
        gpufl_query::profile(&[directory.into()], &query)
            .map_err(|error| Failure::blocked(format!("cannot work out idle time: {error}")))
    }
}

/// The stretch that was begun, or else the one after it if that has ended by `end`.
fn next(
    last: Option<Stretch>,
    store: &Store,
    end: Timestamp,
    is_last: bool,
) -> Result<Option<Stretch>, Failure> {
    let start = match last {
        Some(begun) if begun.start != begun.end => return Ok(Some(begun)),
        Some(sent) => Some(Timestamp(sent.end)),
        None => store.recordings()?.iter().map(|it| it.start).min(),
    };
    let Some(start) = start.max(store.raw_since()?) else {
        return Ok(None);
    };
    let is_due = start.after(STRETCH) <= end || (is_last && start < end);
    Ok(is_due.then(|| Stretch {
        end: start.after(STRETCH).min(end).0,
        ..Stretch::empty(start.0)
    }))
}

fn samples<'a>(
    profile: &'a Profile,
    stretch: Stretch,
    wanted: Option<&[String]>,
) -> Vec<(Sample<'a>, Total)> {
    let mut totals = BTreeMap::<_, Total>::new();
    for sample in &profile.samples {
        let mut all: Labels = sample.labels.clone();
        (all.entry(SERVICE_NAME.into())).or_insert_with(|| (*sample.process).into());
        let key = Sample {
            series: Series {
                start: Timestamp(stretch.start),
                duration_ns: stretch.end.abs_diff(stretch.start),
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
