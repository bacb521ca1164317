//! Power, energy, memory and throttling, from each GPU's periodic readings.

use foldhash::HashMap;
use gpufl_store::{DeviceMetricColumns, Table};

use super::model::Readings;
use crate::Error;
use crate::math::intervals::{Span, Steps};
use crate::source::{Name, Rows, Source};
use crate::timeline::STEPS;

/// Readings further apart than this say nothing about the time between them.
const LONGEST_INTERVAL_NS: u64 = 120_000_000_000;
/// Parts of the names of reasons that lower a clock without slowing any work against its owner's will.
const HARMLESS: [&str; 3] = ["idle", "application", "display"];

/// The mean of the readings in each step.
#[derive(Clone, Debug, Default)]
pub struct Gauge(Vec<(f64, u32)>);

impl Gauge {
    fn add(&mut self, step: usize, value: f64) {
        if self.0.len() <= step {
            self.0.resize(step + 1, (0.0, 0));
        }
        self.0[step] = (self.0[step].0 + value, self.0[step].1 + 1);
    }

    fn mean(&self) -> Option<f64> {
        let (sum, count) = self.0.iter().fold((0.0, 0.0), |all, step| {
            (all.0 + step.0, all.1 + f64::from(step.1))
        });
        (count > 0.0).then(|| sum / count)
    }

    /// One value for each of `steps`. A reading holds until the next, if that comes soon.
    pub fn series(&self, steps: &Steps) -> Vec<Option<f64>> {
        let mut last = None;
        let value = |step: usize| {
            if let Some((sum, count @ 1..)) = self.0.get(step) {
                last = Some((step, sum / f64::from(*count)));
            }
            last.filter(|(at, _)| {
                ((step - at) as u64).saturating_mul(steps.step_ns()) <= LONGEST_INTERVAL_NS
            })
            .map(|(_, value)| value)
        };
        (0..steps.ns.len()).map(value).collect()
    }
}

/// What one GPU's readings add up to.
#[derive(Clone, Debug, Default)]
pub struct Metrics {
    sums: Readings,
    pub power: Gauge,
    pub memory: Gauge,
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

    fn add(&mut self, columns: &DeviceMetricColumns, row: usize, step: usize) {
        let (time, counter) = (columns.time.get(row).0, columns.energy_joules.get(row));
        let (watts, memory) = (
            columns.power_watts.get(row),
            columns.memory_used_bytes.get(row),
        );
        let sums = &mut self.sums;
        if let Some(watts) = watts {
            self.power.add(step, watts);
            sums.max_power_watts = Some(sums.max_power_watts.map_or(watts, |most| most.max(watts)));
        }
        if let Some(bytes) = memory {
            self.memory.add(step, bytes as f64);
        }
        sums.max_memory_used_bytes = sums.max_memory_used_bytes.max(memory);
        sums.max_temperature_celsius = sums
            .max_temperature_celsius
            .max(columns.temperature_celsius.get(row));

        // Two recordings of one GPU at one time must not count that time twice.
        if self.previous.is_some_and(|(before, _)| time <= before) {
            return;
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
            let busy = f64::from(
                columns
                    .gpu_utilization_percent
                    .get(row)
                    .unwrap_or(100)
                    .min(100),
            ) / 100.0;
            self.slowed_ns +=
                (ns as f64 * busy * (1.0 - f64::from(clock) / f64::from(full))) as u64;
            self.clocks_mhz = Some(
                self.clocks_mhz
                    .map_or((clock, full), |lowest| lowest.min((clock, full))),
            );
        }
    }
}

/// The equal steps that [`Gauge`]s have.
pub fn steps(span: Span) -> Steps {
    Steps::new(span, STEPS, 1)
}

/// The selected GPUs' readings in `span`.
pub fn read(source: &Source, span: Span) -> Result<HashMap<Name, Metrics>, Error> {
    let steps = steps(span);
    let mut all = HashMap::<Name, Metrics>::default();
    source.each_batch(Table::DeviceMetrics, span, |batch| {
        let mut rows = Rows::new(source, Table::DeviceMetrics, batch);
        let columns = DeviceMetricColumns::new(batch);
        for row in 0..batch.num_rows() {
            if let (Some(step), (origin, true)) =
                (steps.index(rows.times.start(row)), rows.origin(row))
                && let Some(device) = origin.device
            {
                all.entry(device).or_default().add(&columns, row, step);
            }
        }
        Ok(())
    })?;
    Ok(all)
}
