//! Periodic readings of the GPUs and the host.

use std::rc::Rc;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use gpufl_store::{Device, DeviceMetric, HostMetric, Process, ProcessMetric, Writer};

use super::gpm::Activity;
use super::host::{HostReading, HostSampler};
use super::nvml::{self, DeviceReading, GpuSampler};
use crate::clock::{self, Epoch};

/// The GPUs and the host at one time.
#[derive(Clone, Debug)]
pub struct Reading {
    time: u64,
    pub(super) host: HostReading,
    pub(super) devices: Vec<DeviceReading>,
}

/// Reads the meters on a thread of its own, since the driver can take long to answer.
pub fn start_sampler(
    interval: Option<Duration>,
    reads_activity: bool,
) -> std::io::Result<mpsc::Receiver<Reading>> {
    // Readings that nobody takes are not worth keeping.
    let (readings, receiver) = mpsc::sync_channel(64);
    if let Some(interval) = interval {
        std::thread::Builder::new()
            .name("metrics".into())
            .spawn(move || {
                let nvml = nvml::open().inspect_err(|reason| tracing::debug!("{reason}"));
                let mut gpus = nvml
                    .as_ref()
                    .ok()
                    .map(|nvml| GpuSampler::new(nvml, reads_activity));
                let mut host = HostSampler::default();
                loop {
                    let started = Instant::now();
                    let reading = Reading {
                        time: clock::now(),
                        host: host.read(),
                        devices: gpus.iter_mut().flat_map(GpuSampler::read).collect(),
                    };
                    if readings.send(reading).is_err() {
                        return;
                    }
                    std::thread::sleep(
                        interval.saturating_sub(started.elapsed()).max(interval / 2),
                    );
                }
            })?;
    }
    Ok(receiver)
}

impl Reading {
    /// `described` gives a fuller description of a device, if there is one.
    pub fn store<'a>(
        &self,
        writer: &mut Writer,
        epoch: Epoch,
        described: impl Fn(&Device) -> Option<Rc<Device>>,
        process: impl Fn(u32) -> Option<&'a Process>,
    ) {
        let time = epoch.timestamp(self.time);
        let HostReading {
            cpu_utilization_percent,
            cpu_count,
            memory_used_bytes,
            memory_total_bytes,
        } = self.host;
        writer.push(&HostMetric {
            time,
            cpu_utilization_percent,
            cpu_count,
            memory_used_bytes,
            memory_total_bytes,
        });
        for reading in &self.devices {
            let fuller = described(&reading.device);
            let device = fuller.as_deref().unwrap_or(&reading.device);
            let others = reading.tenants.workers.iter();
            let others = others.filter(|pid| process(**pid).is_none()).count();
            writer.push(&DeviceMetric {
                time,
                gpu_utilization_percent: reading.gpu_utilization_percent,
                memory_utilization_percent: reading.memory_utilization_percent,
                memory_used_bytes: reading.memory_used_bytes,
                power_watts: reading.power_watts,
                power_limit_watts: reading.power_limit_watts,
                energy_joules: reading.energy_joules,
                temperature_celsius: reading.temperature_celsius,
                sm_clock_mhz: reading.sm_clock_mhz,
                max_sm_clock_mhz: reading.max_sm_clock_mhz,
                memory_clock_mhz: reading.memory_clock_mhz,
                throttle_reasons: reading.throttle_reasons.as_deref(),
                ecc_corrected: reading.ecc_corrected,
                ecc_uncorrected: reading.ecc_uncorrected,
                pcie_rx_bytes_per_second: reading.pcie_rx_bytes_per_second,
                pcie_tx_bytes_per_second: reading.pcie_tx_bytes_per_second,
                nvlink_rx_bytes: reading.nvlink_rx_bytes,
                nvlink_tx_bytes: reading.nvlink_tx_bytes,
                other_processes: Some(others as u32),
                activity_ns: reading.activity.activity_ns,
                sm_active_percent: reading.activity.sm_active_percent,
                sm_occupancy_percent: reading.activity.sm_occupancy_percent,
                tensor_active_percent: reading.activity.tensor_active_percent,
                memory_bandwidth_percent: reading.activity.memory_bandwidth_percent,
                parent_uuid: reading.parent_uuid.as_deref(),
                device,
            });
            for (&pid, &memory_used_bytes) in &reading.tenants.memory {
                let Some(tenant) = process(pid) else {
                    continue;
                };
                let is_shared = reading.is_shared(tenant, &process);
                let own = match is_shared {
                    true => Activity::default(),
                    false => reading.activity,
                };
                writer.push(&ProcessMetric {
                    time,
                    memory_used_bytes,
                    gpu_shared: Some(is_shared),
                    activity_ns: reading.activity.activity_ns,
                    sm_active_percent: own.sm_active_percent,
                    sm_occupancy_percent: own.sm_occupancy_percent,
                    tensor_active_percent: own.tensor_active_percent,
                    memory_bandwidth_percent: own.memory_bandwidth_percent,
                    process: tenant,
                    device,
                });
            }
        }
    }
}
