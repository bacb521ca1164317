//! Loads the eBPF programs, and hands out their rings, maps and attachments.

mod kernel;
mod links;
mod mappers;
mod multi;
mod plan;
mod programs;
pub mod requirements;
mod tables;
mod torch;
mod turns;

use anyhow::Context;
use aya::EbpfLoader;
use aya::maps::{MapData, RingBuf};
use gpufl_abi::maps::Config;

pub use self::plan::{Plan, Purpose};
pub use self::programs::{Attachment, Programs, Scope};
pub use self::tables::{LossCounters, Tables};
use self::tables::{Plain, take_map};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/ebpf.o"));

/// How much kernel memory to spend.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// The call ring, in bytes. A power of two.
    pub call_ring: u32,
    /// The activity ring, in bytes. A power of two.
    pub activity_ring: u32,
    /// Groups of checks that recognize known stacks, for all processes. A stack takes about twenty.
    pub check_groups: u32,
    /// See [`Config::budget_bytes`].
    pub budget_bytes: u64,
}

/// What eBPF sends.
pub struct Rings {
    pub calls: RingBuf<MapData>,
    pub activity: RingBuf<MapData>,
}

/// The loaded programs, with nothing attached.
pub struct Probes {
    pub programs: Programs,
    pub rings: Rings,
    pub tables: Tables,
    pub losses: LossCounters,
}

impl Probes {
    /// See [`Config::ancestor`].
    pub fn load(
        sizes: Sizes,
        ancestor: Option<u32>,
        sample_period_ns: u64,
    ) -> anyhow::Result<Self> {
        requirements::check_requirements()?;
        let config = Plain(Config {
            kernel: kernel::layout()?,
            pid_namespace: kernel::pid_namespace()?,
            ancestor: ancestor.unwrap_or(0),
            budget_bytes: sizes.budget_bytes,
            sample_period_ns,
            address_mask: gpufl_abi::address_mask(),
        });
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            .override_global("CONFIG", &config, true)
            .map_max_entries("CALLS", sizes.call_ring)
            .map_max_entries("ACTIVITY", sizes.activity_ring)
            .map_max_entries("CHECK_GROUPS", sizes.check_groups)
            .map_max_entries("EDGES", sizes.check_groups / 4)
            .load(OBJECT)
            .context("cannot create the eBPF maps; `gpufl doctor` checks what they need")?;
        let programs = Programs::load(&mut ebpf, OBJECT)?;
        let rings = Rings {
            calls: take_map(&mut ebpf, "CALLS")?,
            activity: take_map(&mut ebpf, "ACTIVITY")?,
        };
        Ok(Self {
            programs,
            rings,
            tables: Tables::take(&mut ebpf, sizes.check_groups)?,
            losses: LossCounters::take(&mut ebpf)?,
        })
    }
}
