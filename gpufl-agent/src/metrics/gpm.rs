//! SM, tensor-core and memory activity, from the counters of NVML's GPU Performance Monitoring.
//!
//! They need Hopper or later, and no CUPTI. They count for a whole GPU, or for a GPU instance under MIG.

use std::time::{Duration, Instant};

use nvml_wrapper::enums::gpm::GpmMetricId;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::gpm::{GpmSample, gpm_metrics_get};

/// The driver refreshes the counters every 100 ms, and two samples must be further apart.
const MIN_INTERVAL: Duration = Duration::from_millis(110);
const METRICS: [GpmMetricId; 4] = [
    GpmMetricId::SmUtil,
    GpmMetricId::SmOccupancy,
    GpmMetricId::AnyTensorUtil,
    GpmMetricId::DramBwUtil,
];

/// Means over the time between two samples. The fields are those of [`gpufl_store::DeviceMetric`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Activity {
    pub activity_ns: Option<u64>,
    pub sm_active_percent: Option<f64>,
    pub sm_occupancy_percent: Option<f64>,
    pub tensor_active_percent: Option<f64>,
    pub memory_bandwidth_percent: Option<f64>,
}

/// The last sample of one set of counters.
#[derive(Default)]
pub struct Counters<'nvml>(Option<(Instant, GpmSample<'nvml>)>);

impl<'nvml> Counters<'nvml> {
    /// The activity since the last sample. It is empty the first time, and when that is too recent.
    pub fn read(
        &mut self,
        sample: impl FnOnce() -> Result<GpmSample<'nvml>, NvmlError>,
    ) -> Result<Activity, NvmlError> {
        if (self.0.as_ref()).is_some_and(|(taken, _)| taken.elapsed() < MIN_INTERVAL) {
            return Ok(Activity::default());
        }
        let previous = self.0.take();
        let sample = sample()?;
        let (now, new) = self.0.insert((Instant::now(), sample));
        let Some((then, old)) = previous else {
            return Ok(Activity::default());
        };
        let results = gpm_metrics_get(new.nvml(), &old, new, &METRICS)?;
        let values: [_; 4] = std::array::from_fn(|at| percent(results[at].as_ref().ok()?.value));
        let [sm, occupancy, tensor, memory] = values;
        let is_known = values.iter().any(Option::is_some);
        Ok(Activity {
            activity_ns: is_known.then(|| now.duration_since(then).as_nanos() as u64),
            sm_active_percent: sm,
            sm_occupancy_percent: occupancy,
            tensor_active_percent: tensor,
            memory_bandwidth_percent: memory,
        })
    }
}

/// A counter that stood still or was reset gives no percentage. One that is a little over 100 is rounded down.
fn percent(value: f64) -> Option<f64> {
    (0.0..=110.0).contains(&value).then(|| value.min(100.0))
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_is_no_percentage_is_unknown() {
        let values = [0.0, 55.5, 100.2, -3.0, 1e12, f64::NAN];
        let expected = [Some(0.0), Some(55.5), Some(100.0), None, None, None];
        assert_eq!(values.map(super::percent), expected);
    }
}
