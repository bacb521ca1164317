//! SM, tensor-core and memory activity from the GPUs' counters, and the part of it that is one job's.

use std::collections::BTreeMap;

use foldhash::HashMap;
use gpufl_store::{ProcessId, ProcessMetricColumns, Table};
use serde::Serialize;

use crate::Error;
use crate::math::intervals::Span;
use crate::source::rows::Rows;
use crate::source::{Name, ProcessRef, Source};

/// Means over time. What the GPU does not report is `None`.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct GpuActivity {
    /// The time that they cover, summed over GPUs.
    pub measured_ns: u64,
    /// The share of SMs that were busy.
    pub sm_active_share: Option<f64>,
    /// Resident warps, as a share of the most that fit.
    pub sm_occupancy_share: Option<f64>,
    /// The share of time in which the SMs' tensor cores worked.
    pub tensor_active_share: Option<f64>,
    /// The share of the memory's peak bandwidth that was used.
    pub memory_bandwidth_share: Option<f64>,
}

/// The activity of one job's GPUs.
#[derive(Clone, Debug, Serialize)]
pub struct JobActivity {
    /// Its `job_id`, or else its pod as `namespace/pod`.
    pub job: Option<String>,
    /// The process, where it is a part of no job.
    #[serde(flatten)]
    pub process_ref: Option<ProcessRef>,
    /// How many GPUs it held.
    pub gpus: usize,
    /// While no other job worked on them.
    #[serde(flatten)]
    pub activity: GpuActivity,
    /// The time in which another did, summed over GPUs. The counters cannot split it.
    pub shared_ns: u64,
}

/// Readings, each weighted by the time that it covers.
#[derive(Clone, Debug, Default)]
pub struct ActivitySums {
    ns: u64,
    /// The weighted sum and the weight of each percentage, in the order of [`GpuActivity`].
    percents: [(f64, f64); 4],
}

impl ActivitySums {
    pub fn add(&mut self, ns: u64, percents: [Option<f64>; 4]) {
        self.ns = self.ns.saturating_add(ns);
        for ((sum, weight), percent) in self.percents.iter_mut().zip(percents) {
            if let Some(percent) = percent.filter(|it| it.is_finite()) {
                *sum += percent * ns as f64;
                *weight += ns as f64;
            }
        }
    }

    pub fn means(&self) -> Option<GpuActivity> {
        let mean = |(sum, weight): (f64, f64)| (weight > 0.0).then(|| sum / weight / 100.0);
        let [sm, occupancy, tensor, memory] = self.percents.map(mean);
        (self.ns > 0).then_some(GpuActivity {
            measured_ns: self.ns,
            sm_active_share: sm,
            sm_occupancy_share: occupancy,
            tensor_active_share: tensor,
            memory_bandwidth_share: memory,
        })
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Owner {
    Job(String),
    Process(ProcessRef, i64),
}

impl Owner {
    fn of(source: &Source, id: ProcessId) -> Self {
        let job = (source.catalog.processes.get(&id)).and_then(|(process, _)| process.job());
        job.map_or_else(|| Self::Process(source.process_ref(id), id.0), Self::Job)
    }
}

#[derive(Default)]
struct JobSums {
    alone: ActivitySums,
    shared_ns: u64,
    /// By GPU. Each of a job's processes on one GPU repeats the same reading.
    last_reading: HashMap<Option<Name>, i64>,
}

/// The selected jobs' activity in `span`, with the longest first.
pub fn by_job(source: &Source, span: Span) -> Result<Vec<JobActivity>, Error> {
    let mut owners = HashMap::default();
    let mut jobs = BTreeMap::<Owner, JobSums>::new();
    source.each_batch(Table::ProcessMetrics, span, |batch| {
        let mut rows = Rows::new(source, Table::ProcessMetrics, batch);
        let columns = ProcessMetricColumns::new(batch);
        let percents = [
            &columns.sm_active_percent,
            &columns.sm_occupancy_percent,
            &columns.tensor_active_percent,
            &columns.memory_bandwidth_percent,
        ];
        for row in 0..batch.num_rows() {
            let Some(ns) = (columns.activity_ns.get(row)).filter(|_| rows.selects(row, span))
            else {
                continue;
            };
            let (origin, time) = (rows.origin(row).0, columns.time.get(row).0);
            let owner = owners.entry(origin.process);
            let owner = owner.or_insert_with(|| Owner::of(source, origin.process));
            let sums = jobs.entry(owner.clone()).or_default();
            if sums.last_reading.insert(origin.device, time) == Some(time) {
                continue;
            }
            match columns.gpu_shared.get(row) {
                Some(false) => sums.alone.add(ns, percents.map(|column| column.get(row))),
                _ => sums.shared_ns = sums.shared_ns.saturating_add(ns),
            }
        }
        Ok::<_, Error>(())
    })?;
    let mut all = Vec::from_iter(jobs.into_iter().map(|(owner, sums)| {
        let (job, process_ref) = match owner {
            Owner::Job(job) => (Some(job), None),
            Owner::Process(process, _) => (None, Some(process)),
        };
        JobActivity {
            job,
            process_ref,
            gpus: sums.last_reading.len(),
            activity: sums.alone.means().unwrap_or_default(),
            shared_ns: sums.shared_ns,
        }
    }));
    all.sort_by_key(|it| std::cmp::Reverse(it.activity.measured_ns.saturating_add(it.shared_ns)));
    Ok(all)
}
