//! Kernels that run alone with too few blocks to give each SM one.

use super::{Case, Finding, Kind, Sites};
use crate::analysis::heaviest;
use crate::timeline::Symptom;
use crate::words::kernel_name::shorten;
use crate::words::units::counted;

pub fn too_small(case: &Case) -> Vec<Finding> {
    let analysis = case.analysis;
    let finding = |sites: Sites| {
        let (origin, _) = sites
            .origins
            .iter()
            .max_by_key(|(origin, unused)| (unused.ns, origin.stack))?;
        let name = origin.operation?;
        let device = analysis
            .source
            .catalog
            .devices
            .get(&*analysis.text(origin.device)?)?;
        let sm_count = u64::from(device.sm_count?);
        let shapes = analysis.totals().kernels.get(&name)?.shapes.iter();
        let grids = shapes.map(|((_, shape), time)| (shape.blocks(), time.value));
        let blocks = heaviest(grids.filter(|(blocks, _)| *blocks <= sm_count / 2))?;
        let evidence = format!(
            "{} ran alone {}, with {} on a GPU that has {sm_count} SMs.",
            shorten(&analysis.source.names.text(name)),
            counted(sites.repeats.count, "time"),
            counted(blocks, "block"),
        );
        let line = heaviest(
            sites
                .origins
                .iter()
                .map(|(origin, unused)| (analysis.line(origin), unused.ns)),
        );
        Finding::weigh(
            Kind::SmallGrid,
            sites.repeats.ns,
            case.running_ns(sites.processes()),
            line,
            evidence,
        )
    };
    let kernels = case.sites_by(Symptom::UnusedSms, |origin| analysis.text(origin.operation));
    kernels.into_values().filter_map(finding).collect()
}
