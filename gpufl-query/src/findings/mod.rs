//! The few things most worth changing, each with its evidence and its source line.

mod context;
mod copies;
mod finding;
mod gaps;
mod grid;
mod straggler;
mod throttling;

use std::cmp::Reverse;

use self::context::Context;
pub use self::finding::{Finding, FindingKind};
use crate::analysis::{Analysis, Device};

const MAX_FINDINGS: usize = 6;

/// The findings, with the most time at stake first.
pub fn find(analysis: &Analysis, devices: &[Device]) -> Vec<Finding> {
    let context = Context::new(analysis);
    let mut findings = copies::pageable(&context);
    // A pageable copy blocks its thread, which is the same fault seen from the CPU.
    let waits = gaps::waits(&context);
    let waits = Vec::from_iter(
        waits
            .into_iter()
            .filter(|wait| findings.iter().all(|copy| copy.source != wait.source)),
    );
    findings.extend(waits);
    findings.extend(gaps::launch_bound(&context));
    findings.extend(gaps::starved(&context));
    findings.extend(grid::too_small(&context));
    findings.extend(straggler::stragglers(&context));
    findings.extend(throttling::throttled(&context, devices));
    findings.sort_by_key(|finding| Reverse(finding.at_stake_ns));
    findings.truncate(MAX_FINDINGS);
    findings
}
