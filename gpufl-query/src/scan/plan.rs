//! Which tables and columns a scan reads.

use std::sync::Arc;

use foldhash::HashMap;
use gpufl_store::{ProcessId, ProfileType, Table};

use crate::math::intervals::Spans;
use crate::source::RANGE_KEY;
use crate::timeline::Recorder;

/// The raw tables that a profile is made from.
pub fn raw_tables(profile_type: ProfileType) -> Vec<Table> {
    match profile_type {
        ProfileType::GpuTime => Table::GPU_WORK.into(),
        ProfileType::GpuIdle => [&Table::GPU_WORK[..], &[Table::Syncs, Table::CpuSamples]].concat(),
        ProfileType::CpuTime => vec![Table::CpuSamples],
        ProfileType::SyncWait => vec![Table::Syncs],
        ProfileType::Launches => {
            vec![Table::Kernels, Table::GraphReplays, Table::UntimedLaunches]
        }
        ProfileType::Stalls => vec![Table::Stalls],
        ProfileType::TransferBytes => vec![Table::Transfers],
        ProfileType::AllocBytes => vec![Table::Allocations],
    }
}

/// What to read.
#[derive(Clone, Debug)]
pub struct Plan {
    pub tables: Vec<Table>,
    /// Whether to put events in order, for busy and idle time.
    pub timeline: bool,
    /// Whether to read how kernels were launched and what copies moved.
    pub details: bool,
    /// Whether profiles keep each range path apart.
    pub by_range: bool,
    /// Whether the timeline logs each process's launches, for finding steps.
    pub launches: bool,
    /// The only time to read of these processes. Their events then stand for themselves, whatever
    /// their weights. Other processes are read whole.
    pub during: Option<Arc<HashMap<ProcessId, Spans>>>,
    /// Which single gaps the timeline keeps.
    pub recorder: Option<Recorder>,
}

impl Plan {
    /// The least that gives one profile.
    pub fn for_profile(profile_type: ProfileType) -> Self {
        let tables = [raw_tables(profile_type), vec![Table::Aggregates]].concat();
        Self {
            tables,
            timeline: profile_type == ProfileType::GpuIdle,
            details: false,
            by_range: false,
            launches: false,
            during: None,
            recorder: None,
        }
    }

    /// All that a report needs.
    pub fn everything() -> Self {
        let mut plan = Self::for_profile(ProfileType::GpuIdle);
        plan.tables.extend([
            Table::Allocations,
            Table::UntimedLaunches,
            Table::Ranges,
            Table::Stalls,
        ]);
        Self {
            details: true,
            launches: true,
            ..plan
        }
    }

    /// The same, for profiles that keep the values of these labels apart.
    pub fn grouped_by(self, keys: &[String]) -> Self {
        Self {
            by_range: keys.iter().any(|key| key == RANGE_KEY),
            ..self
        }
    }
}
