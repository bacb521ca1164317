//! Whether a process's GPUs only spin. A collective that waits for its peers keeps its GPU busy and moves
//! no memory, which tells it from a long queue of work.

use foldhash::{HashMap, HashSet};
use gpufl_store::{DeviceMetricColumns, ProcessId, ProcessMetricColumns, Table};

use crate::Error;
use crate::math::intervals::Span;
use crate::source::Source;

const BUSY_PERCENT: u32 = 90;

#[derive(Default)]
struct Gpu {
    was_idle: bool,
    moved_memory: bool,
}

/// NVML's readings of some time.
#[derive(Default)]
pub struct Readings {
    by_host: HashMap<String, HashMap<String, Gpu>>,
    listed: HashMap<ProcessId, HashSet<String>>,
}

impl Readings {
    pub fn read(source: &Source, time: Span) -> Result<Self, Error> {
        let mut all = Self::default();
        source.each_batch(Table::DeviceMetrics, time, |batch| {
            let c = DeviceMetricColumns::new(batch);
            for row in (0..batch.num_rows()).filter(|&row| time.contains(c.time.get(row).0)) {
                let gpus = all.by_host.entry(c.host.get(row).into()).or_default();
                let gpu = gpus.entry(c.device_uuid.get(row).into()).or_default();
                gpu.was_idle |= c.gpu_utilization_percent.get(row) < Some(BUSY_PERCENT);
                gpu.moved_memory |= c.memory_utilization_percent.get(row) != Some(0);
            }
            Ok::<_, Error>(())
        })?;
        source.each_batch(Table::ProcessMetrics, time, |batch| {
            let c = ProcessMetricColumns::new(batch);
            for row in (0..batch.num_rows()).filter(|&row| time.contains(c.time.get(row).0)) {
                let gpus = all.listed.entry(c.process_id.get(row)).or_default();
                gpus.insert(c.device_uuid.get(row).into());
            }
            Ok::<_, Error>(())
        })?;
        Ok(all)
    }

    /// `None` if its host has no readings. A process that NVML does not list may use any GPU there.
    pub fn spins(&self, process: ProcessId, host: &str) -> Option<bool> {
        let listed = self.listed.get(&process);
        let gpus = self.by_host.get(host)?.iter();
        let mut own = gpus.filter(|(uuid, _)| listed.is_none_or(|it| it.contains(*uuid)));
        Some(own.clone().any(|(_, it)| !it.was_idle) && own.all(|(_, it)| !it.moved_memory))
    }
}
