//! GPUs whose clocks were held down while they worked.

use std::collections::BTreeSet;

use gpufl_store::ProfileType;

use super::context::Context;
use super::finding::{Candidate, FindingKind};
use crate::analysis::Device;
use crate::math::intervals::{Span, Spans};
use crate::math::sums::heaviest;
use crate::steps::Phase;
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
        // Readings cover the start-up too, in which there is little to slow.
        let usages = analysis.timeline().usages.iter();
        let users = BTreeSet::from_iter(usages.filter(|it| it.device == uuid).map(|it| it.process));
        let phases = analysis.steps.phases.iter();
        let steady = phases.filter(|it| it.phase == Phase::Steady && users.contains(&it.process));
        let steady_ns = Spans::from_iter(steady.map(|it| it.span)).ns_inside(Span::ALL);
        let (whole_ns, processes) = match users.iter().all(|it| context.has_steady_state(*it)) {
            true if steady_ns > 0 => (steady_ns.min(metrics.measured_ns), users),
            _ => (metrics.measured_ns, BTreeSet::new()),
        };
        let at_lowest_ns = whole_ns as f64 * (1.0 - f64::from(lowest) / f64::from(full));
        let slowed_ns = (metrics.slowed_ns.min(device.busy_ns)).min(at_lowest_ns as u64);
        Some(Candidate {
            source: line,
            evidence,
            processes,
            advice: "Check the cooling and the power limit (nvidia-smi -q -d PERFORMANCE,POWER,TEMPERATURE).".into(),
            ..Candidate::new(FindingKind::Throttling, slowed_ns, whole_ns)
        })
    };
    devices.iter().filter_map(finding).collect()
}
