//! GPUs whose clocks were held down while they worked.

use gpufl_store::ProfileType;

use super::context::Context;
use super::finding::{Candidate, FindingKind};
use crate::analysis::Device;
use crate::math::sums::heaviest;
use crate::units::{percent, share};

pub fn throttled(context: &Context, devices: &[Device]) -> Vec<Candidate> {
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
        let slowed_ns = metrics.slowed_ns.min(device.busy_ns);
        Some(Candidate {
            source: line,
            evidence,
            advice: "Check the cooling and the power limit (nvidia-smi -q -d PERFORMANCE,POWER,TEMPERATURE).".into(),
            ..Candidate::new(FindingKind::Throttling, slowed_ns, metrics.measured_ns)
        })
    };
    devices.iter().filter_map(finding).collect()
}
