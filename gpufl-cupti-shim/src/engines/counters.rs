//! Hardware counters, by the range profiler. CUPTI replays a launch as often as the metrics need,
//! and restores the GPU's memory in between.

mod metrics;

use std::ffi::c_void;

use cupti_sys::engines::counters::{
    self as sys, ClearData, Configure, CountRanges, Counters, DataSize, Decode, Disable, Enable,
    Start, Stop,
};
use gpufl_abi::batch::DropReason;
use gpufl_abi::engine::Counter;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use self::metrics::Metrics;
use super::engine::{Engine, Launch};
use super::tools::{self, Context, Outcome, Tools, call};
use crate::batch::Batch;
use crate::{Map, losses, new_map, nvtx};

/// Past this many pairs of kernel and range, new ones are not measured.
const MAX_KINDS: usize = 1 << 16;
/// Kernels that talk to other GPUs, which do not replay with them.
const COLLECTIVES: [&[u8]; 2] = [b"nccl", b"nvshmem"];

struct Replayer {
    api: Counters,
    context: Context,
    metrics: Metrics,
    profiler: *mut c_void,
    data: Vec<u8>,
    /// How many launches were measured, by the hash of the kernel and the NVTX ranges.
    launches: Map<u64, u32>,
    /// The correlation id of the launch that is being measured.
    measuring: Option<u32>,
}

// SAFETY: CUPTI's objects belong to no thread, and the names' pointers go with their strings.
unsafe impl Send for Replayer {}

pub fn open(tools: &Tools, context: Context) -> Outcome<Box<dyn Engine>> {
    // SAFETY: the table is CUPTI's.
    let api = unsafe { tools::functions(tools.client, Counters::resolve) }?;
    let metrics = Metrics::new(tools, api, context)?;
    // SAFETY: the context is alive.
    let profiler = unsafe {
        call!(
            tools,
            api.enable,
            Enable {
                context: context.handle()
            }
        )
    }?
    .profiler;
    Ok(Box::new(Replayer {
        api,
        context,
        metrics,
        profiler,
        data: Vec::new(),
        launches: new_map(),
        measuring: None,
    }))
}

impl Replayer {
    fn admit(&mut self, kernel: &[u8], limit: u32) -> bool {
        if COLLECTIVES
            .iter()
            .any(|part| kernel.windows(part.len()).any(|window| window == *part))
        {
            return false;
        }
        let key = xxh3_64_with_seed(kernel, nvtx::path_hash());
        if limit == 0 || (self.launches.len() >= MAX_KINDS && !self.launches.contains_key(&key)) {
            return limit == 0;
        }
        let seen = self.launches.entry(key).or_default();
        *seen = seen.saturating_add(1);
        *seen <= limit
    }
}

impl Engine for Replayer {
    fn before_launch(&mut self, tools: &Tools, launch: &Launch) -> Outcome {
        if !launch.kernel.is_some_and(|kernel| {
            launch.is_selected && self.admit(kernel, tools.settings.counter_launches)
        }) {
            return Ok(());
        }
        let (api, profiler, names, config) = (
            self.api,
            self.profiler,
            self.metrics.names(),
            &self.metrics.config,
        );
        // SAFETY: each pointer comes with its length, and the images outlive the profiler.
        unsafe {
            if self.data.is_empty() {
                let asked = call!(
                    tools,
                    api.data_size,
                    DataSize {
                        profiler,
                        names: names.as_ptr(),
                        count: names.len(),
                        ranges: 1,
                        nodes: 1
                    }
                )?;
                self.data = vec![0; asked.size];
            }
            let (data, size) = (self.data.as_mut_ptr(), self.data.len());
            call!(
                tools,
                api.clear_data,
                ClearData {
                    profiler,
                    size,
                    data
                }
            )?;
            call!(
                tools,
                api.configure,
                Configure {
                    profiler,
                    config_size: config.len(),
                    config: config.as_ptr(),
                    data_size: size,
                    data,
                    range: sys::RANGE_PER_KERNEL,
                    replay: sys::KERNEL_REPLAY,
                    ranges: 1,
                    levels: 1,
                    first_level: 1,
                    target_level: 1,
                }
            )?;
            call!(tools, api.start, Start { profiler })?;
        }
        self.measuring = Some(launch.correlation);
        Ok(())
    }

    fn after_launch(&mut self, tools: &Tools) -> Outcome {
        let Some(correlation) = self.measuring.take() else {
            return Ok(());
        };
        let (api, profiler) = (self.api, self.profiler);
        // SAFETY: the profiler is alive, and the image comes with its length.
        let is_whole = unsafe {
            let stopped = call!(tools, api.stop, Stop { profiler })?;
            call!(tools, api.decode, Decode { profiler })?;
            let ranges = call!(
                tools,
                api.count_ranges,
                CountRanges {
                    data: self.data.as_ptr(),
                    size: self.data.len()
                }
            )?;
            stopped.is_complete != 0 && ranges.count == 1
        };
        if !is_whole {
            losses::count(DropReason::Counters, 1);
            return Ok(());
        }
        let mut batch = Batch::new();
        for (name, value) in self.metrics.evaluate(tools, &self.data)? {
            batch.add(|batch| {
                let metric = batch.name_of(name)?;
                batch.event(
                    &Counter {
                        value: value.to_bits(),
                        correlation,
                        metric,
                    },
                    b"",
                )
            });
        }
        batch.send();
        Ok(())
    }

    fn close(&mut self, tools: &Tools) -> Outcome {
        tools.inside(self.context, || {
            // SAFETY: the profiler is alive, and is not used again.
            unsafe {
                call!(
                    tools,
                    self.api.disable,
                    Disable {
                        profiler: self.profiler
                    }
                )
            }
            .map(drop)
        })
    }
}
