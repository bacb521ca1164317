//! Each GPU's totals, and its history.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;

use super::Analysis;
use crate::gpu_activity::GpuActivity;
use crate::math::sketch::Quantiles;
use crate::math::sums::total;
use crate::metrics::{self, Gauge, Metrics, Readings};
use crate::source::Name;
use crate::timeline::{DeviceTime, busy_share};
use crate::units::share;

/// One GPU's time. Work that is not selected still makes it busy.
#[derive(Debug, Serialize)]
pub struct Device {
    /// As much of the UUID as tells it from the others.
    pub name: String,
    /// The GPU's UUID.
    pub device_uuid: Arc<str>,
    /// Its product name.
    pub model: String,
    /// The host's name.
    pub host: String,
    /// The time in which some operation ran.
    pub busy_ns: u64,
    /// The time in which none ran, while every process on it was traced.
    pub idle_ns: u64,
    /// The rest of the report's time.
    pub unobserved_ns: u64,
    /// The busy share of the time in which every process on it was traced, if there is any.
    pub busy_share: Option<f64>,
    /// The time in which some selected operation ran.
    pub selected_busy_ns: u64,
    /// The spread of the times from a launch to the start of its work.
    pub queue_delay: Option<Quantiles>,
    /// Its power, memory and throttling.
    #[serde(flatten)]
    pub readings: Readings,
    /// What its counters say of all the work on it, if it has them.
    pub activity: Option<GpuActivity>,
    /// Whether weighted events or aggregates went into it.
    pub estimated: bool,
}

/// One GPU over the selected time.
#[derive(Debug)]
pub struct History {
    /// Busy nanoseconds, and observed nanoseconds.
    pub busy: Series<(u64, u64)>,
    /// The mean of the readings, where there are any.
    pub memory_used_bytes: Series<Option<f64>>,
    /// The mean of the readings, where there are any.
    pub power_watts: Series<Option<f64>>,
}

impl History {
    /// The busy share of each bucket that was observed.
    pub fn busy_shares(&self) -> impl Iterator<Item = Option<f64>> {
        let buckets = self.busy.values.iter();
        buckets.map(|&(busy, observed)| (observed > 0).then(|| share(busy, observed)))
    }
}

/// A value for each of the equal buckets that the selected time is cut into.
#[derive(Debug)]
pub struct Series<T> {
    /// The length of a bucket.
    pub bucket_ns: u64,
    /// In order of time.
    pub values: Vec<T>,
}

impl Analysis {
    /// The GPUs that ran selected work, each with its host, in order of host and UUID.
    fn device_times(&self) -> Vec<(String, &DeviceTime)> {
        let users: foldhash::HashMap<Name, _> = self
            .totals()
            .profiles
            .keys()
            .filter_map(|(_, origin)| Some((origin.device?, origin.process)))
            .collect();
        let ordered: BTreeMap<_, _> = (self.timeline().devices.iter())
            .filter_map(|time| {
                let host = self.source.process_ref(*users.get(&time.uuid)?).host;
                Some(((host, self.source.names.text(time.uuid)), time))
            })
            .collect();
        ordered
            .into_iter()
            .map(|((host, _), time)| (host, time))
            .collect()
    }

    /// That of all the GPUs that ran selected work.
    pub(crate) fn busy_share(&self) -> Option<f64> {
        busy_share(self.device_times().into_iter().map(|(_, time)| time))
    }

    pub(crate) fn devices(&self) -> Vec<Device> {
        let wall_ns = self.scanned.span.ns();
        let device = |(host, time): (String, &DeviceTime)| {
            let uuid = self.source.names.text(time.uuid);
            let [busy_ns, idle_ns] =
                [&time.busy, &time.idle].map(|buckets| total(buckets.ns.iter().copied()));
            let observed_ns = busy_ns.saturating_add(idle_ns);
            Device {
                // An ordinal would be mistaken for CUDA's, which the store does not know.
                name: uuid.chars().take("GPU-01234567".len()).collect(),
                model: self
                    .source
                    .catalog
                    .device_label(&uuid, "gpu_model")
                    .unwrap_or_default(),
                device_uuid: uuid,
                host,
                busy_ns,
                idle_ns,
                unobserved_ns: wall_ns.saturating_sub(observed_ns),
                busy_share: busy_share([time]),
                selected_busy_ns: time.selected.ns,
                queue_delay: Quantiles::of(&time.queue_delay),
                readings: self
                    .metrics
                    .get(&time.uuid)
                    .map(|metrics| metrics.readings())
                    .unwrap_or_default(),
                activity: (self.metrics.get(&time.uuid)).and_then(|it| it.activity.means()),
                estimated: time.estimated,
            }
        };
        let mut devices: Vec<_> = self.device_times().into_iter().map(device).collect();
        let names = foldhash::HashSet::from_iter(devices.iter().map(|device| &device.name));
        if names.len() < devices.len() {
            devices
                .iter_mut()
                .for_each(|device| device.name = device.device_uuid.to_string());
        }
        devices
    }

    /// How each GPU's use changed over the selected time, in the order of the report's devices.
    pub fn histories(&self) -> Vec<History> {
        let buckets = metrics::buckets(self.scanned.span);
        let history = |(_, time): (String, &DeviceTime)| {
            let series = |gauge: fn(&Metrics) -> &Gauge| Series {
                bucket_ns: buckets.bucket_ns(),
                values: self
                    .metrics
                    .get(&time.uuid)
                    .map(|metrics| gauge(metrics).series(&buckets))
                    .unwrap_or_default(),
            };
            History {
                busy: Series {
                    bucket_ns: time.busy.bucket_ns(),
                    values: time.watched().collect(),
                },
                memory_used_bytes: series(|metrics| &metrics.memory),
                power_watts: series(|metrics| &metrics.power),
            }
        };
        self.device_times().into_iter().map(history).collect()
    }
}
