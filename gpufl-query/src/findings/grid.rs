//! Kernels that run alone with too few blocks to give each SM one.

use super::context::{Context, SiteGroup};
use super::evidence::mostly;
use super::finding::{Candidate, FindingKind};
use crate::math::sums::heaviest;
use crate::pytorch::is_communication;
use crate::timeline::Symptom;
use crate::units::counted;

pub fn too_small(context: &Context) -> Vec<Candidate> {
    let analysis = context.analysis;
    let finding = |sites: SiteGroup| {
        let (origin, _) = sites
            .origins
            .iter()
            .max_by_key(|(origin, unused)| (unused.ns, origin.stack))?;
        let name = origin.operation?;
        // A collective, such as vLLM's own, is bound by its links and its peers.
        if is_communication(&analysis.source.text(name)) {
            return None;
        }
        let device = analysis
            .source
            .catalog
            .devices
            .get(&*analysis.text(origin.device)?)?;
        let sm_count = u64::from(device.sm_count?);
        let shapes = analysis.steady_totals().kernels.get(&name)?.shapes.iter();
        let grids = shapes.map(|((_, shape), time)| (shape.blocks(), time.value));
        let blocks = heaviest(grids.filter(|(blocks, _)| *blocks <= sm_count / 2))?;
        let line = sites.main_line(analysis)?;
        let evidence = format!(
            "{} ran alone {}, with {} on a GPU that has {sm_count} SMs.{}",
            (analysis.source.short_names()).get(&analysis.source.text(name)),
            counted(sites.occurrences.count, "time"),
            counted(blocks, "block"),
            mostly("It is launched from", &sites.stacks(analysis), Some(&line)),
        );
        Some(Candidate {
            evidence,
            advice: format!(
                "At {line}, split the work over more blocks, batch several launches into one, or run them on several streams."
            ),
            source: Some(line),
            ..context.candidate(
                FindingKind::SmallGrid,
                sites.occurrences.ns,
                sites.processes(),
            )
        })
    };
    let kernels = context.sites_by(Symptom::UnusedSms, |origin| analysis.text(origin.operation));
    kernels.into_values().filter_map(finding).collect()
}
