//! Readings of devices and hosts. What a driver refuses to tell is null.

use crate::{Device, Process, Timestamp};

table! {
    /// One reading of a GPU.
    DeviceMetrics: pub struct DeviceMetric<'a>, DeviceMetricColumns by time {
        /// When it was taken.
        time: Timestamp,
        /// The share of recent time in which a kernel ran.
        gpu_utilization_percent: Option<u32>,
        /// The share of recent time in which memory was read or written.
        memory_utilization_percent: Option<u32>,
        /// Memory in use.
        memory_used_bytes: Option<u64>,
        /// Power drawn.
        power_watts: Option<f64>,
        /// The power limit in force.
        power_limit_watts: Option<f64>,
        /// Energy used since the driver was loaded.
        energy_joules: Option<f64>,
        /// The die's temperature.
        temperature_celsius: Option<u32>,
        /// The SM clock.
        sm_clock_mhz: Option<u32>,
        /// The highest SM clock.
        max_sm_clock_mhz: Option<u32>,
        /// The memory clock.
        memory_clock_mhz: Option<u32>,
        /// Why clocks are held down, separated by commas. Empty when they are not.
        throttle_reasons: Option<&'a str>,
        /// Corrected ECC errors since the driver was loaded.
        ecc_corrected: Option<u64>,
        /// Uncorrected ECC errors since the driver was loaded.
        ecc_uncorrected: Option<u64>,
        /// The rate of PCIe traffic to the GPU.
        pcie_rx_bytes_per_second: Option<u64>,
        /// The rate of PCIe traffic from the GPU.
        pcie_tx_bytes_per_second: Option<u64>,
        /// The running total of NVLink traffic to the GPU.
        nvlink_rx_bytes: Option<u64>,
        /// The running total of NVLink traffic from the GPU.
        nvlink_tx_bytes: Option<u64>,
        /// How many of the processes that have worked on it this recording did not follow, or did not know by their pids.
        other_processes: Option<u32>,
    }
    device: &'a Device;
}

table! {
    /// One reading of what a process holds on a GPU.
    ProcessMetrics: pub struct ProcessMetric<'a>, ProcessMetricColumns by time {
        /// When it was taken.
        time: Timestamp,
        /// GPU memory in use.
        memory_used_bytes: Option<u64>,
    }
    process: &'a Process; device: &'a Device;
}

table! {
    /// One reading of a host.
    HostMetrics: pub struct HostMetric, HostMetricColumns by time {
        /// When it was taken.
        time: Timestamp,
        /// The busy share of all CPUs since the last reading.
        cpu_utilization_percent: Option<f64>,
        /// CPUs online.
        cpu_count: Option<u32>,
        /// Memory that is not available.
        memory_used_bytes: Option<u64>,
        /// All memory.
        memory_total_bytes: Option<u64>,
    }
}
