//! A plain sentence on what each measurement suggests.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::units::{percent, share};

pub const SM: &str = "sm__throughput.avg.pct_of_peak_sustained_elapsed";
pub const OCCUPANCY: &str = "sm__warps_active.avg.pct_of_peak_sustained_active";
pub const L1: &str = "l1tex__t_sector_hit_rate.pct";
pub const L2: &str = "lts__t_sector_hit_rate.pct";
pub const DRAM: &str = "dram__throughput.avg.pct_of_peak_sustained_elapsed";
pub const DRAM_READ: &str = "dram__bytes_read.sum";
pub const DRAM_WRITTEN: &str = "dram__bytes_write.sum";
pub const TENSOR: &str = "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_active";

/// A unit that works at this percentage of its peak is what limits the kernel.
const LIMITING: f64 = 60.0;
const LOW_OCCUPANCY: f64 = 30.0;
/// Less waste than this is not worth a change.
const TOLERATED: f64 = 0.1;

fn meaning(reason: &str) -> &'static str {
    match reason {
        "long_scoreboard" => {
            "Warps wait for loads from global or local memory. Keep more loads in flight, coalesce them, or reuse data from shared memory."
        }
        "short_scoreboard" => {
            "Warps wait for shared memory or special math functions. Look for bank conflicts, and keep reused values in registers."
        }
        "barrier" => {
            "Warps wait for the rest of their block. Balance the work before the barrier, or use smaller blocks. Where warps have different roles, this is usual."
        }
        "membar" => "Warps wait at a memory fence. Use fewer fences, or ones of narrower scope.",
        "wait" => {
            "Each instruction waits a fixed time for the one before. Unroll the loop, or give each thread independent work."
        }
        "math_pipe_throttle" => {
            "An arithmetic unit is full. Do less of that arithmetic, or do it in a narrower type or on tensor cores."
        }
        "mio_throttle" => {
            "The queue for shared memory and special math is full. Use fewer and wider shared-memory accesses."
        }
        "lg_throttle" => {
            "The queue for global and local memory is full. Use fewer and wider accesses, and check for spilled registers."
        }
        "tex_throttle" => "The texture unit's queue is full. Use fewer and wider fetches.",
        "imc_miss" => {
            "Warps wait for constants or parameters, which is usual in very short kernels. Fuse them, or read fewer constants."
        }
        "no_instructions" => {
            "Warps wait for their code to be fetched. The kernel is very short, or too large for the instruction cache: unroll less."
        }
        "branch_resolving" => {
            "Warps wait for a branch's target. Use fewer branches, or unroll short loops."
        }
        "drain" => "Finished warps wait for their stores. Coalesce the last writes.",
        "dispatch_stall" => {
            "The dispatcher holds instructions back, as a conflict over registers makes it do. Source changes seldom help."
        }
        "sleeping" => {
            "Warps sleep or yield while they wait for other work. Look at what they wait for."
        }
        "warpgroup_arrive" | "gmma" => {
            "Warps wait for matrix instructions, so the tensor cores set the pace."
        }
        "selected" | "not_selected" => {
            "Warps are issuing or ready to, so nothing stalls them. Only fewer instructions will help."
        }
        _ => "NVIDIA's Nsight Compute guide describes this reason.",
    }
}

pub fn stalls(reason: &str, share: f64) -> String {
    format!(
        "{} of samples are {}. {}",
        percent(share),
        reason,
        meaning(reason)
    )
}

pub fn divergence(active_share: f64) -> Option<String> {
    (active_share < 1.0 - TOLERATED).then(|| {
        format!("Only {} of lanes are active. Give the threads of a warp the same path, and make blocks a multiple of 32 threads.", percent(active_share))
    })
}

pub fn coalescing(excess: u64, sectors: u64) -> Option<String> {
    let wasted = share(excess, sectors);
    (wasted > TOLERATED).then(|| format!("{} of sectors are excess. Have neighbouring threads touch neighbouring addresses, or stage the data in shared memory.", percent(wasted)))
}

pub fn counters(metrics: &BTreeMap<Arc<str>, f64>) -> Option<String> {
    let [sm, dram, occupancy] = [SM, DRAM, OCCUPANCY].map(|metric| metrics.get(metric).copied());
    let shown = |value: f64| percent(value / 100.0);
    Some(match (sm, dram, occupancy) {
        (_, Some(dram), _) if dram >= LIMITING.max(sm.unwrap_or(0.0)) => {
            format!("DRAM runs at {} of its peak, and sets the pace. Move fewer bytes: fuse kernels, or use narrower types.", shown(dram))
        }
        (Some(sm), ..) if sm >= LIMITING => {
            format!("The SMs run at {} of their peak, and set the pace. Do less arithmetic, or do it in narrower types or on tensor cores.", shown(sm))
        }
        (Some(_), Some(_), Some(occupancy)) if occupancy < LOW_OCCUPANCY => format!(
            "Neither the SMs nor DRAM are near their peak, and occupancy is {}. Launch more threads, or use fewer registers and less shared memory.",
            shown(occupancy)
        ),
        (Some(_), Some(_), _) => "Neither the SMs nor DRAM are near their peak, so latency sets the pace. --pc-sampling shows what the warps wait for.".into(),
        _ => return None,
    })
}
