//! Kernels, their launch configurations, and the totals over all of them.

use gpufl_store::ProfileType;

use super::model::{Configuration, Kernel, Overall};
use crate::analysis::{Analysis, Device};
use crate::key::Shape;
use crate::math::occupancy::{self, Demand, Limits, Occupancy};
use crate::math::sketch::{Quantiles, Sketch};
use crate::math::sums::{ranked, total};
use crate::totals::{KernelTotals, Tally};

/// The mean of the executions that have a valid duration.
fn mean_ns(time: Tally, untimed: f64) -> Option<u64> {
    let timed = time.count - untimed;
    (timed > 0.0).then(|| (time.value as f64 / timed).round() as u64)
}

pub fn kernels(analysis: &Analysis) -> Vec<Kernel> {
    let short_names = analysis.source.short_names();
    let instrumented = analysis.inside.instrumented();
    let mut kernels = Vec::from_iter(analysis.totals().kernels.iter().map(|(name, sums)| {
        let name = analysis.source.names.text(*name);
        Kernel {
            short_name: short_names.get(&name),
            instrumented: instrumented.contains(&*name),
            name,
            count: sums.time.events(),
            total_ns: sums.time.value,
            mean_ns: mean_ns(sums.time, sums.untimed),
            duration: Quantiles::of(&sums.durations),
            configurations: configurations(analysis, sums),
            estimated: sums.time.estimated,
        }
    }));
    kernels.sort_by(|a, b| a.name.cmp(&b.name));
    ranked(kernels, |kernel| kernel.total_ns)
}

fn configurations(analysis: &Analysis, sums: &KernelTotals) -> Vec<Configuration> {
    let mut shapes = Vec::from_iter(
        sums.shapes
            .iter()
            .map(|((device, shape), time)| (analysis.text(*device), shape, time)),
    );
    shapes.sort_by(|a, b| (&a.0, a.1).cmp(&(&b.0, b.1)));
    let configurations = shapes
        .into_iter()
        .map(|(device_uuid, shape, time)| Configuration {
            occupancy: device_uuid
                .as_deref()
                .and_then(|uuid| occupancy(analysis, uuid, shape)),
            device_uuid,
            count: time.events(),
            total_ns: time.value,
            grid: shape.grid,
            block: shape.block,
            registers: shape.registers,
            static_shared_bytes: shape.static_shared_bytes,
            dynamic_shared_bytes: shape.dynamic_shared_bytes,
            local_bytes: shape.local_bytes,
        });
    ranked(configurations, |configuration| configuration.total_ns)
}

fn occupancy(analysis: &Analysis, uuid: &str, shape: &Shape) -> Option<Occupancy> {
    let device = analysis.source.catalog.devices.get(uuid)?;
    let limits = Limits {
        capability: (device.compute_major?, device.compute_minor.unwrap_or(0)),
        sm_count: device.sm_count?,
        warp_size: device.warp_size?,
        threads: device.max_threads_per_sm?,
        blocks: device.max_blocks_per_sm?,
        registers: device.registers_per_sm?,
        shared_bytes: device.shared_bytes_per_sm?,
        reserved_shared_bytes: device.reserved_shared_bytes_per_block.unwrap_or(0),
    };
    let demand = Demand {
        blocks: shape.blocks(),
        threads_per_block: shape.threads_per_block(),
        registers_per_thread: shape.registers.into(),
        shared_bytes_per_block: u64::from(shape.static_shared_bytes)
            + u64::from(shape.dynamic_shared_bytes),
    };
    occupancy::theoretical(&limits, &demand)
}

pub fn overall(analysis: &Analysis, devices: &[Device]) -> Overall {
    let totals = analysis.totals();
    let time: Tally = totals.kernels.values().map(|kernel| kernel.time).sum();
    let mut durations = Sketch::default();
    totals
        .kernels
        .values()
        .for_each(|kernel| durations.merge(&kernel.durations));
    Overall {
        gpu_time_ns: totals.sum(ProfileType::GpuTime).value,
        kernel_count: time.events(),
        kernel_ns: time.value,
        kernel_duration: Quantiles::of(&durations),
        kernel_mean_ns: mean_ns(
            time,
            totals.kernels.values().map(|kernel| kernel.untimed).sum(),
        ),
        busy_ns: total(devices.iter().map(|device| device.busy_ns)),
        idle_ns: total(devices.iter().map(|device| device.idle_ns)),
        unobserved_ns: total(devices.iter().map(|device| device.unobserved_ns)),
        busy_share: analysis.busy_share(),
        wait_ns: totals.sum(ProfileType::SyncWait).value,
        unattributed_ns: totals.unattributed_ns,
        estimated_ns: totals.estimated_ns,
        untimed_launches: totals.untimed_launches.events(),
        lost_operations: analysis.missing.operations,
        lost_share: analysis.missing.share(),
        estimated: time.estimated,
    }
}
