//! How many blocks of a kernel fit on one streaming multiprocessor (SM), and what stops more.

use serde::Serialize;

/// What one SM has.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The compute capability, as major and minor.
    pub capability: (u32, u32),
    pub sm_count: u32,
    pub warp_size: u32,
    pub threads: u32,
    pub blocks: u32,
    pub registers: u32,
    pub shared_bytes: u32,
    /// Shared memory that the driver adds to each block.
    pub reserved_shared_bytes: u32,
}

/// What a launch asks for.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub blocks: u64,
    pub threads_per_block: u64,
    pub registers_per_thread: u64,
    /// Static and dynamic together.
    pub shared_bytes_per_block: u64,
}

/// The resource that runs out first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Resource {
    /// The SM's limit on resident warps.
    Warps,
    /// Its register file.
    Registers,
    /// Its shared memory.
    SharedMemory,
    /// Its limit on resident blocks.
    Blocks,
}

/// The theoretical occupancy of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Occupancy {
    /// Resident blocks on one SM.
    pub blocks_per_sm: u64,
    /// Resident warps, as a share of the most that an SM holds.
    pub theoretical: f64,
    /// What keeps more blocks out.
    pub limited_by: Resource,
    /// How many times the grid fills the GPU.
    pub waves_per_sm: f64,
}

/// Registers go to a warp in multiples of this.
const REGISTER_UNIT: u64 = 256;

/// The occupancy of `demand`, unless the device's limits are not known.
pub fn theoretical(limits: &Limits, demand: &Demand) -> Option<Occupancy> {
    let (sm_count, warp_size) = (limits.sm_count, u64::from(limits.warp_size));
    let (threads, blocks) = (limits.threads, limits.blocks);
    let (registers, shared_bytes) = (limits.registers, limits.shared_bytes);
    if warp_size == 0 || [sm_count, threads, blocks, registers, shared_bytes].contains(&0) {
        return None;
    }
    let warps = demand.threads_per_block.div_ceil(warp_size);
    let max_warps = (u64::from(threads) / warp_size).max(1);

    // The register file is split between the warp schedulers, and a warp cannot straddle two.
    let partitions = if limits.capability == (6, 0) { 2 } else { 4 };
    let per_warp = demand.registers_per_thread.checked_mul(warp_size)?;
    let by_registers = (u64::from(registers) / partitions)
        .checked_div(per_warp.checked_next_multiple_of(REGISTER_UNIT)?)
        .and_then(|in_partition| (in_partition * partitions).checked_div(warps));

    let shared_unit = if limits.capability.0 >= 8 { 128 } else { 256 };
    let per_block = demand.shared_bytes_per_block + u64::from(limits.reserved_shared_bytes);
    let by_shared = u64::from(shared_bytes).checked_div(per_block.next_multiple_of(shared_unit));

    let (blocks_per_sm, limited_by) = [
        (Some(max_warps.checked_div(warps)?), Resource::Warps),
        (Some(blocks.into()), Resource::Blocks),
        (by_registers, Resource::Registers),
        (by_shared, Resource::SharedMemory),
    ]
    .into_iter()
    .filter_map(|(blocks, resource)| Some((blocks?, resource)))
    .min_by_key(|(blocks, _)| *blocks)?;
    (blocks_per_sm > 0).then(|| Occupancy {
        blocks_per_sm,
        theoretical: (blocks_per_sm * warps) as f64 / max_warps as f64,
        limited_by,
        waves_per_sm: demand.blocks as f64 / (blocks_per_sm as f64 * f64::from(sm_count)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const H100: Limits = Limits {
        capability: (9, 0),
        sm_count: 132,
        warp_size: 32,
        threads: 2048,
        blocks: 32,
        registers: 65536,
        shared_bytes: 233_472,
        reserved_shared_bytes: 1024,
    };

    fn demand(threads: u64, registers: u64, shared: u64) -> Demand {
        Demand {
            blocks: 264,
            threads_per_block: threads,
            registers_per_thread: registers,
            shared_bytes_per_block: shared,
        }
    }

    #[test]
    fn each_resource_can_be_the_limit() {
        for (demand, expected) in [
            (demand(1024, 32, 0), (2, Resource::Warps)),
            (demand(32, 16, 0), (32, Resource::Blocks)),
            (demand(256, 33, 0), (6, Resource::Registers)),
            // 65,536 / (96 × 32) is 21 warps, but each quarter of the file holds only 5.
            (demand(96, 96, 0), (6, Resource::Registers)),
            (demand(128, 16, 58_368), (3, Resource::SharedMemory)),
        ] {
            let got = theoretical(&H100, &demand).unwrap();
            assert_eq!((got.blocks_per_sm, got.limited_by), expected, "{demand:?}");
        }
        let full = theoretical(&H100, &demand(1024, 32, 0)).unwrap();
        assert_eq!((full.theoretical, full.waves_per_sm), (1.0, 1.0));
    }

    #[test]
    fn unknown_limits_and_impossible_launches_have_none() {
        assert_eq!(
            theoretical(
                &Limits {
                    registers: 0,
                    ..H100
                },
                &demand(32, 16, 0)
            ),
            None
        );
        assert_eq!(theoretical(&H100, &demand(0, 16, 0)), None);
        assert_eq!(theoretical(&H100, &demand(u64::MAX, u64::MAX, 0)), None);
    }
}
