//! Periodic readings of the GPUs and the host.

use std::rc::Rc;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use gpufl_store::{Device, DeviceMetric, HostMetric, Process, ProcessMetric, Writer};

use super::host::{HostReading, HostSampler};
use super::nvml::{DeviceReading, GpuSampler};
use crate::clock::{self, Epoch};

/// The GPUs and the host at one time.
#[derive(Clone, Debug)]
pub struct Reading {
    time: u64,
    pub(super) host: HostReading,
    pub(super) devices: Vec<DeviceReading>,
}

/// Reads the meters on a thread of its own, since the driver can take long to answer.
pub fn start_sampler(interval: Option<Duration>) -> std::io::Result<mpsc::Receiver<Reading>> {
    // Readings that nobody takes are not worth keeping.
    let (readings, receiver) = mpsc::sync_channel(64);
    if let Some(interval) = interval {
        std::thread::Builder::new()
            .name("metrics".into())
            .spawn(move || {
                let mut gpus = GpuSampler::new()
                    .inspect_err(|reason| tracing::debug!("{reason}"))
                    .ok();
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
            let others = reading.workers.iter();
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
                device,
            });
            for &(pid, memory_used_bytes) in &reading.processes {
                if let Some(process) = process(pid) {
                    writer.push(&ProcessMetric {
                        time,
                        memory_used_bytes,
                        process,
                        device,
                    });
                }
            }
        }
    }
}
