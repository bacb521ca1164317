//! GPUs whose clocks were held down while they worked.

use gpufl_store::ProfileType;

use super::context::Context;
use super::finding::{Finding, FindingKind};
use crate::analysis::Device;
use crate::math::sums::heaviest;
use crate::units::{percent, share};

pub fn throttled(context: &Context, devices: &[Device]) -> Vec<Finding> {
    let analysis = context.analysis;
    let finding = |device: &Device| {
        let uuid = analysis.source.names.intern(&device.device_uuid);
        let metrics = analysis.metrics.get(&uuid)?;
        let (lowest, full) = metrics.clocks_mhz?;
        let reasons = Vec::from_iter(device.readings.throttle_reasons.keys().map(String::as_str));
        let evidence = format!(
            "{} on {} was throttled for {} of the time ({}). Its SM clock fell to {lowest} of {full} MHz.",
            device.name,
            device.host,
            percent(share(device.readings.throttled_ns?, metrics.measured_ns)),
            reasons.join(", "),
        );
        let work = analysis
            .totals()
            .profile(ProfileType::GpuTime)
            .filter(|(origin, _)| origin.device == Some(uuid));
        let line = heaviest(work.map(|(origin, tally)| (analysis.line(origin), tally.value)));
        Finding::if_significant(
            FindingKind::Throttling,
            metrics.slowed_ns.min(device.busy_ns),
            metrics.measured_ns,
            line,
            evidence,
        )
    };
    devices.iter().filter_map(finding).collect()
}
