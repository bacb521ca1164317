//! Readings of devices and hosts. What a driver refuses to tell is null.

use crate::{Device, Process, Timestamp};

table! {
    /// One reading of a GPU or a MIG device.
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
        /// The time before the reading over which the next four columns are means.
        activity_ns: Option<u64>,
        /// The share of SMs that were busy.
        sm_active_percent: Option<f64>,
        /// Resident warps, as a share of the most that fit.
        sm_occupancy_percent: Option<f64>,
        /// The share of time in which the SMs' tensor cores worked.
        tensor_active_percent: Option<f64>,
        /// The share of the memory's peak bandwidth that was used.
        memory_bandwidth_percent: Option<f64>,
        /// For a MIG device, its GPU, whose power, energy, temperature, clocks, errors and traffic this row repeats.
        parent_uuid: Option<&'a str>,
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
        /// Whether another job may have worked on the GPU since the reading before. The percentages are then null.
        gpu_shared: Option<bool>,
        /// The time before the reading over which the GPU's activity was measured.
        activity_ns: Option<u64>,
        /// As in `device_metrics`. This and the next three are the job's, and repeat for its processes on one GPU.
        sm_active_percent: Option<f64>,
        /// As in `device_metrics`.
        sm_occupancy_percent: Option<f64>,
        /// As in `device_metrics`.
        tensor_active_percent: Option<f64>,
        /// As in `device_metrics`.
        memory_bandwidth_percent: Option<f64>,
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
