//! Power, energy, memory and throttling, from each GPU's periodic readings.

use std::collections::BTreeMap;

use foldhash::HashMap;
use gpufl_store::{DeviceMetricColumns, Table};
use serde::Serialize;

use crate::Error;
use crate::gpu_activity::ActivitySums;
use crate::math::intervals::{Buckets, Span};
use crate::source::rows::Rows;
use crate::source::{Name, Source};

/// Readings further apart than this say nothing about the time between them.
const LONGEST_INTERVAL_NS: u64 = 120_000_000_000;
/// Throttle reasons that contain one of these are no fault: the GPU is idle, or its clocks were set.
const HARMLESS: [&str; 3] = ["idle", "application", "display"];

/// A summary of one GPU's periodic readings. What the GPU does not report is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Readings {
    /// The mean power.
    pub mean_power_watts: Option<f64>,
    /// The peak power.
    pub max_power_watts: Option<f64>,
    /// The energy that it used.
    pub energy_joules: Option<f64>,
    /// The peak of memory in use.
    pub max_memory_used_bytes: Option<u64>,
    /// The peak temperature.
    pub max_temperature_celsius: Option<u32>,
    /// For how long its clocks were held down.
    pub throttled_ns: Option<u64>,
    /// Nanoseconds by reason.
    pub throttle_reasons: BTreeMap<String, u64>,
    /// For a MIG device, the GPU whose power, temperature and throttling these are.
    pub parent_uuid: Option<String>,
}

/// The sum and the number of the readings in each bucket.
#[derive(Clone, Debug, Default)]
pub struct Gauge(Vec<(f64, u32)>);

impl Gauge {
    fn add(&mut self, bucket: usize, value: f64) {
        if self.0.len() <= bucket {
            self.0.resize(bucket + 1, (0.0, 0));
        }
        self.0[bucket] = (self.0[bucket].0 + value, self.0[bucket].1 + 1);
    }

    fn mean(&self) -> Option<f64> {
        let (sum, count) = self.0.iter().fold((0.0, 0.0), |all, bucket| {
            (all.0 + bucket.0, all.1 + f64::from(bucket.1))
        });
        (count > 0.0).then(|| sum / count)
    }

    /// One value for each of `buckets`. A bucket with no reading repeats the last, if that is recent.
    pub fn series(&self, buckets: &Buckets) -> Vec<Option<f64>> {
        let mut last = None;
        let value = |bucket: usize| {
            if let Some((sum, count @ 1..)) = self.0.get(bucket) {
                last = Some((bucket, sum / f64::from(*count)));
            }
            last.filter(|(at, _)| {
                ((bucket - at) as u64).saturating_mul(buckets.bucket_ns()) <= LONGEST_INTERVAL_NS
            })
            .map(|(_, value)| value)
        };
        (0..buckets.ns.len()).map(value).collect()
    }
}

/// What one GPU's readings add up to.
#[derive(Clone, Debug, Default)]
pub struct Metrics {
    sums: Readings,
    pub power: Gauge,
    pub memory: Gauge,
    pub activity: ActivitySums,
    /// The time that readings account for.
    pub measured_ns: u64,
    /// The busy time that full clocks would have saved.
    pub slowed_ns: u64,
    /// The lowest SM clock while throttled, and the highest that the GPU has.
    pub clocks_mhz: Option<(u32, u32)>,
    /// The time and the energy counter of the last reading.
    previous: Option<(i64, Option<f64>)>,
}

impl Metrics {
    pub fn readings(&self) -> Readings {
        Readings {
            mean_power_watts: self.power.mean(),
            ..self.sums.clone()
        }
    }

    fn add(&mut self, columns: &DeviceMetricColumns, row: usize, bucket: usize) {
        let (time, counter) = (columns.time.get(row).0, columns.energy_joules.get(row));
        let (watts, memory) = (
            columns.power_watts.get(row),
            columns.memory_used_bytes.get(row),
        );
        let sums = &mut self.sums;
        if let Some(watts) = watts {
            self.power.add(bucket, watts);
            sums.max_power_watts = Some(sums.max_power_watts.map_or(watts, |most| most.max(watts)));
        }
        if let Some(bytes) = memory {
            self.memory.add(bucket, bytes as f64);
        }
        sums.max_memory_used_bytes = sums.max_memory_used_bytes.max(memory);
        sums.max_temperature_celsius = sums
            .max_temperature_celsius
            .max(columns.temperature_celsius.get(row));

        // Two recordings of one GPU at one time must not count that time twice.
        if self.previous.is_some_and(|(before, _)| time <= before) {
            return;
        }
        if sums.parent_uuid.is_none() {
            sums.parent_uuid = columns.parent_uuid.get(row).map(String::from);
        }
        let percents = [
            &columns.sm_active_percent,
            &columns.sm_occupancy_percent,
            &columns.tensor_active_percent,
            &columns.memory_bandwidth_percent,
        ];
        if let Some(ns) = columns.activity_ns.get(row) {
            self.activity
                .add(ns, percents.map(|column| column.get(row)));
        }
        let Some((before, counted)) = self.previous.replace((time, counter)) else {
            return;
        };
        let ns = time.abs_diff(before);
        if ns > LONGEST_INTERVAL_NS {
            return;
        }
        self.measured_ns += ns;
        let by_counter = counter
            .zip(counted)
            .map(|(now, then)| now - then)
            .filter(|joules| *joules >= 0.0);
        if let Some(joules) = by_counter.or(watts.map(|watts| watts * ns as f64 / 1e9)) {
            *sums.energy_joules.get_or_insert(0.0) += joules;
        }

        let Some(reasons) = columns.throttle_reasons.get(row) else {
            return;
        };
        let harmful = |reason: &&str| {
            !reason.is_empty() && !HARMLESS.iter().any(|word| reason.contains(word))
        };
        let reasons: Vec<_> = reasons.split(',').map(str::trim).filter(harmful).collect();
        *sums.throttled_ns.get_or_insert(0) += if reasons.is_empty() { 0 } else { ns };
        for reason in &reasons {
            *sums.throttle_reasons.entry((*reason).into()).or_default() += ns;
        }
        let clocks = columns
            .sm_clock_mhz
            .get(row)
            .zip(columns.max_sm_clock_mhz.get(row));
        if let Some((clock, full)) =
            clocks.filter(|(clock, full)| clock < full && !reasons.is_empty())
        {
            let percent = columns.gpu_utilization_percent.get(row).unwrap_or(100);
            let busy = f64::from(percent.min(100)) / 100.0;
            self.slowed_ns +=
                (ns as f64 * busy * (1.0 - f64::from(clock) / f64::from(full))) as u64;
            self.clocks_mhz = Some(
                self.clocks_mhz
                    .map_or((clock, full), |lowest| lowest.min((clock, full))),
            );
        }
    }
}

/// The buckets that [`Gauge`]s have.
pub fn buckets(span: Span) -> Buckets {
    Buckets::new(span, 1)
}

/// The selected GPUs' readings in `span`.
pub fn read(source: &Source, span: Span) -> Result<HashMap<Name, Metrics>, Error> {
    let buckets = buckets(span);
    let mut all = HashMap::<Name, Metrics>::default();
    source.each_batch(Table::DeviceMetrics, span, |batch| {
        let mut rows = Rows::new(source, Table::DeviceMetrics, batch);
        let columns = DeviceMetricColumns::new(batch);
        for row in 0..batch.num_rows() {
            if let (Some(bucket), (origin, true)) =
                (buckets.index(rows.times.start(row)), rows.origin(row))
                && let Some(device) = origin.device
            {
                all.entry(device).or_default().add(&columns, row, bucket);
            }
        }
        Ok::<_, Error>(())
    })?;
    Ok(all)
}
