//! Turns rows of `aggregates` into samples, in an order that depends on nothing but the rows.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use gpufl_store::{AggregateColumns, Labels, ProfileType, RecordBatch, StackId, Timestamp};

use super::labels::{SERVICE_NAME, choose};
use super::lookups::Lookups;

/// What the samples of one profile share.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Series {
    pub start: Timestamp,
    pub duration_ns: u64,
    pub profile_type: ProfileType,
    pub labels: Rc<Labels>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Sample<'a> {
    pub series: Series,
    pub process: &'a str,
    pub stack: StackId,
    pub operation: Option<&'a str>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Total {
    pub value: u64,
    /// How many rows it sums.
    pub rows: u64,
}

/// Rows that add nothing, or are of a type that a later gpufl added, make no sample.
pub(super) fn samples<'a>(
    batches: &'a [RecordBatch],
    lookups: &'a Lookups,
    wanted: Option<&[String]>,
) -> Vec<(Sample<'a>, Total)> {
    let by_range = wanted.is_some_and(|wanted| wanted.iter().any(|key| key == "range"));
    let mut label_sets = HashMap::new();
    let mut totals = BTreeMap::<_, Total>::new();
    for batch in batches {
        let c = AggregateColumns::new(batch);
        for row in (0..batch.num_rows()).filter(|&row| c.value.get(row) > 0) {
            let Some(profile_type) = ProfileType::from_name(c.profile_type.get(row)) else {
                continue;
            };
            let (id, device, estimated) = (
                c.process_id.get(row),
                c.device_uuid.get(row),
                c.estimated.get(row),
            );
            let range = c.range_path.get(row).filter(|_| by_range);
            let process = lookups.processes.get(&id);
            let name = process.map_or("[unknown process]", |process| &process.name);
            let labels = label_sets
                .entry((id, device, range, estimated))
                .or_insert_with(|| {
                    let mut all = process
                        .map(|process| process.labels.clone())
                        .unwrap_or_default();
                    let (model, pid) = (
                        device.and_then(|uuid| lookups.devices.get(uuid)),
                        c.pid.get(row).to_string(),
                    );
                    let known = [
                        ("host", Some(c.host.get(row))),
                        (SERVICE_NAME, Some(name)),
                        ("process", Some(name)),
                        ("pid", Some(&pid)),
                        ("gpu_uuid", device),
                        ("gpu_model", model.map(String::as_str)),
                        ("range", range),
                    ];
                    for (key, value) in known
                        .into_iter()
                        .filter_map(|(key, value)| Some((key, value?)))
                    {
                        all.entry(key.into()).or_insert_with(|| value.into());
                    }
                    Rc::new(choose(&all, wanted, estimated))
                });
            let (start, duration_ns) = (c.start.get(row), c.duration_ns.get(row));
            let series = Series {
                start,
                duration_ns,
                profile_type,
                labels: labels.clone(),
            };
            let sample = Sample {
                series,
                process: name,
                stack: c.stack_id.get(row),
                operation: c.operation.get(row),
            };
            let total = totals.entry(sample).or_default();
            *total = Total {
                value: total.value.saturating_add(c.value.get(row)),
                rows: total.rows + 1,
            };
        }
    }
    totals.into_iter().collect()
}
