//! Which processes are on a GPU, and which of them work.

use std::collections::BTreeMap;

use foldhash::HashSet;
use gpufl_store::Timestamp;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;

const MPS_SERVER: &str = "nvidia-cuda-mps-server";

/// The processes of one GPU or MIG device at one time.
#[derive(Clone, Debug, Default)]
pub struct Tenants {
    /// The memory that each pid uses.
    pub memory: BTreeMap<u32, Option<u64>>,
    /// Those of them that may have run something since we began to look.
    pub workers: HashSet<u32>,
    /// Those that may have run something since the last reading, also if they have ended.
    pub recent_workers: HashSet<u32>,
}

/// Tells the processes that use a GPU from those that only hold a context, such as an idle notebook.
pub struct TenantSampler {
    /// In microseconds, by the wall clock.
    last_sample: u64,
    workers: HashSet<u32>,
}

impl Default for TenantSampler {
    /// It starts from now. NVML would otherwise also tell of what a process did long ago.
    fn default() -> Self {
        Self {
            last_sample: Timestamp::now().0 as u64 / 1000,
            workers: HashSet::default(),
        }
    }
}

impl TenantSampler {
    pub fn read(&mut self, gpu: &nvml_wrapper::Device<'_>) -> Tenants {
        let clients = gpu.mps_running_compute_processes().unwrap_or_default();
        let others = gpu.running_compute_processes().unwrap_or_default();
        let used = |memory: &UsedGpuMemory| match memory {
            UsedGpuMemory::Used(bytes) => Some(*bytes),
            UsedGpuMemory::Unavailable => None,
        };
        let listed = others.iter().chain(&clients);
        let memory = BTreeMap::from_iter(listed.map(|it| (it.pid, used(&it.used_gpu_memory))));

        let mut recent = std::mem::take(&mut self.workers);
        match gpu.process_utilization_stats(self.last_sample) {
            Ok(samples) => {
                for sample in samples {
                    self.last_sample = self.last_sample.max(sample.timestamp);
                    recent.extend((sample.sm_util > 0).then_some(sample.pid));
                }
            }
            Err(NvmlError::NotFound) => {}
            Err(_) => recent.extend(memory.keys()),
        }
        // NVML books the work of MPS clients to their server, so any of them may have done it.
        if !clients.is_empty() {
            let name = |pid| gpu.nvml().sys_process_name(pid, 256).unwrap_or_default();
            recent.retain(|pid| !name(*pid).ends_with(MPS_SERVER));
            recent.extend(clients.iter().map(|client| client.pid));
        }
        self.workers
            .extend(recent.iter().filter(|pid| memory.contains_key(pid)));
        Tenants {
            memory,
            workers: self.workers.clone(),
            recent_workers: recent,
        }
    }
}
