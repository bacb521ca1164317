//! The few things most worth changing, each with its evidence and its source line.
//!
//! Each rule turns the `context` into candidates, and `rank` keeps those that matter.

mod compiling;
mod context;
mod copies;
mod delays;
mod evidence;
mod finding;
mod grid;
mod host;
mod kernels;
mod launches;
mod rank;
mod rests;
mod stalls;
mod straggler;
mod throttling;

use self::context::Context;
pub use self::finding::{Finding, FindingKind};
use crate::analysis::{Analysis, Device};

/// The findings, with the largest saving in a step first, and one-off costs last.
pub fn find(analysis: &Analysis, devices: &[Device]) -> Vec<Finding> {
    let context = Context::new(analysis);
    let mut candidates = copies::pageable(&context);
    // A pageable copy blocks its thread, which is the same fault seen from the CPU.
    let mut waits = launches::waits(&context);
    waits.retain(|wait| !candidates.iter().any(|copy| copy.explains(wait)));
    candidates.extend(waits);
    candidates.extend(launches::launch_bound(&context));
    let gaps = host::long_gaps(&context);
    candidates.extend(stalls::stalls(&context, &gaps));
    candidates.extend(gaps);
    candidates.extend(stalls::loader_restarts(&context));
    candidates.extend(compiling::compiling(&context));
    candidates.extend(kernels::no_tensor_cores(&context));
    candidates.extend(kernels::layout_transposes(&context));
    candidates.extend(grid::too_small(&context));
    candidates.extend(straggler::stragglers(&context));
    candidates.extend(throttling::throttled(&context, devices));
    rank::rank(&context, candidates)
}
