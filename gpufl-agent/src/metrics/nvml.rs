//! The GPUs' meters. NVML refuses many queries under MIG and in containers, so each may be missing.

use foldhash::HashSet;
use gpufl_store::{Device, Timestamp};
use nvml_wrapper::Nvml;
use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::{
    Clock, EccCounter, MemoryError, PcieUtilCounter, TemperatureSensor,
};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::sys_exports::field_id;
use nvml_wrapper_sys::bindings::nvmlFieldValue_t;

const LIBRARY: &str = "libnvidia-ml.so.1";
/// Being idle also lowers the clocks, and is left out.
const THROTTLE_REASONS: [(ThrottleReasons, &str); 8] = [
    (
        ThrottleReasons::APPLICATIONS_CLOCKS_SETTING,
        "applications_clocks_setting",
    ),
    (ThrottleReasons::SW_POWER_CAP, "sw_power_cap"),
    (ThrottleReasons::HW_SLOWDOWN, "hw_slowdown"),
    (ThrottleReasons::SYNC_BOOST, "sync_boost"),
    (ThrottleReasons::SW_THERMAL_SLOWDOWN, "sw_thermal_slowdown"),
    (ThrottleReasons::HW_THERMAL_SLOWDOWN, "hw_thermal_slowdown"),
    (
        ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN,
        "hw_power_brake_slowdown",
    ),
    (
        ThrottleReasons::DISPLAY_CLOCK_SETTING,
        "display_clock_setting",
    ),
];

/// The fields are those of [`gpufl_store::DeviceMetric`].
#[derive(Clone, Debug)]
pub struct DeviceReading {
    pub device: Device,
    pub gpu_utilization_percent: Option<u32>,
    pub memory_utilization_percent: Option<u32>,
    pub memory_used_bytes: Option<u64>,
    pub power_watts: Option<f64>,
    pub power_limit_watts: Option<f64>,
    pub energy_joules: Option<f64>,
    pub temperature_celsius: Option<u32>,
    pub sm_clock_mhz: Option<u32>,
    pub max_sm_clock_mhz: Option<u32>,
    pub memory_clock_mhz: Option<u32>,
    pub throttle_reasons: Option<String>,
    pub ecc_corrected: Option<u64>,
    pub ecc_uncorrected: Option<u64>,
    pub pcie_rx_bytes_per_second: Option<u64>,
    pub pcie_tx_bytes_per_second: Option<u64>,
    pub nvlink_rx_bytes: Option<u64>,
    pub nvlink_tx_bytes: Option<u64>,
    /// The memory that each pid uses.
    pub processes: Vec<(u32, Option<u64>)>,
    /// Those of them that may have run something since we began to look.
    pub workers: HashSet<u32>,
}

/// Tells the processes that use a GPU from those that only hold a context, such as an idle notebook.
struct Activity {
    /// In microseconds, by the wall clock.
    last_sample: u64,
    has_worked: HashSet<u32>,
}

impl Activity {
    /// NVML would otherwise also tell of what a process did long ago.
    fn from_now() -> Self {
        Self {
            last_sample: Timestamp::now().0 as u64 / 1000,
            has_worked: HashSet::default(),
        }
    }

    fn workers(&mut self, gpu: &nvml_wrapper::Device<'_>, listed: HashSet<u32>) -> HashSet<u32> {
        let samples = match gpu.process_utilization_stats(self.last_sample) {
            Ok(samples) => samples,
            Err(NvmlError::NotFound) => Vec::new(),
            Err(_) => return listed,
        };
        for sample in samples {
            self.last_sample = self.last_sample.max(sample.timestamp);
            self.has_worked
                .extend((sample.sm_util > 0).then_some(sample.pid));
        }
        self.has_worked.retain(|pid| listed.contains(pid));
        self.has_worked.clone()
    }
}

pub struct GpuSampler {
    nvml: Nvml,
    /// Each with its index.
    devices: Vec<(u32, Device, Activity)>,
}

impl GpuSampler {
    pub fn new() -> Result<Self, String> {
        let nvml = Nvml::builder().lib_path(LIBRARY.as_ref()).init().map_err(|error| {
            format!("NVML is not available ({error}). Install the NVIDIA driver, and in a container mount its {LIBRARY}")
        })?;
        let describe = |index| {
            let gpu = nvml.device_by_index(index).ok()?;
            let capability = gpu.cuda_compute_capability().ok();
            let device = Device {
                uuid: gpu.uuid().ok()?,
                model: gpu.name().unwrap_or_default(),
                compute_major: capability
                    .as_ref()
                    .map(|capability| capability.major as u32),
                compute_minor: capability
                    .as_ref()
                    .map(|capability| capability.minor as u32),
                memory_bytes: gpu.memory_info().ok().map(|memory| memory.total),
                driver_version: nvml
                    .sys_cuda_driver_version()
                    .ok()
                    .map(|version| version as u32),
                ..Device::default()
            };
            Some((index, device, Activity::from_now()))
        };
        let devices = (0..nvml.device_count().unwrap_or(0))
            .filter_map(describe)
            .collect();
        Ok(Self { nvml, devices })
    }

    pub fn driver_version(&self) -> Option<String> {
        self.nvml.sys_driver_version().ok()
    }

    pub fn devices(&self) -> impl Iterator<Item = &Device> {
        self.devices.iter().map(|(_, device, _)| device)
    }

    pub fn read(&mut self) -> Vec<DeviceReading> {
        let devices = self.devices.iter_mut();
        let readings = devices.filter_map(|(index, device, activity)| {
            let gpu = self.nvml.device_by_index(*index).ok()?;
            Some(read(&gpu, device, activity))
        });
        readings.collect()
    }
}

fn read(gpu: &nvml_wrapper::Device<'_>, device: &Device, activity: &mut Activity) -> DeviceReading {
    let processes = gpu.running_compute_processes().unwrap_or_default();
    let utilization = gpu.utilization_rates().ok();
    let ecc = |kind| gpu.total_ecc_errors(kind, EccCounter::Volatile).ok();
    let pcie = |counter| {
        gpu.pcie_throughput(counter)
            .ok()
            .map(|kibibytes| u64::from(kibibytes) * 1024)
    };
    let throttled = |reasons: ThrottleReasons| {
        let names = THROTTLE_REASONS
            .into_iter()
            .filter(|(reason, _)| reasons.intersects(*reason));
        names.map(|(_, name)| name).collect::<Vec<_>>().join(",")
    };
    let used = |memory| match memory {
        UsedGpuMemory::Used(bytes) => Some(bytes),
        UsedGpuMemory::Unavailable => None,
    };
    DeviceReading {
        device: device.clone(),
        gpu_utilization_percent: utilization.as_ref().map(|rates| rates.gpu),
        memory_utilization_percent: utilization.as_ref().map(|rates| rates.memory),
        memory_used_bytes: gpu.memory_info().ok().map(|memory| memory.used),
        power_watts: gpu.power_usage().ok().map(|milli| f64::from(milli) / 1e3),
        power_limit_watts: gpu
            .enforced_power_limit()
            .ok()
            .map(|milli| f64::from(milli) / 1e3),
        energy_joules: gpu
            .total_energy_consumption()
            .ok()
            .map(|milli| milli as f64 / 1e3),
        temperature_celsius: gpu.temperature(TemperatureSensor::Gpu).ok(),
        sm_clock_mhz: gpu.clock_info(Clock::SM).ok(),
        max_sm_clock_mhz: gpu.max_clock_info(Clock::SM).ok(),
        memory_clock_mhz: gpu.clock_info(Clock::Memory).ok(),
        throttle_reasons: gpu.current_throttle_reasons().ok().map(throttled),
        ecc_corrected: ecc(MemoryError::Corrected),
        ecc_uncorrected: ecc(MemoryError::Uncorrected),
        pcie_rx_bytes_per_second: pcie(PcieUtilCounter::Receive),
        pcie_tx_bytes_per_second: pcie(PcieUtilCounter::Send),
        nvlink_rx_bytes: nvlink_bytes(gpu, field_id::NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX),
        nvlink_tx_bytes: nvlink_bytes(gpu, field_id::NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX),
        workers: activity.workers(gpu, processes.iter().map(|it| it.pid).collect()),
        processes: (processes.into_iter())
            .map(|process| (process.pid, used(process.used_gpu_memory)))
            .collect(),
    }
}

/// The sum over all links. The wrapper's own call can ask only about link 0.
fn nvlink_bytes(gpu: &nvml_wrapper::Device<'_>, field: u32) -> Option<u64> {
    const ALL_LINKS: u32 = u32::MAX;
    let get = gpu.nvml().lib().nvmlDeviceGetFieldValues.as_ref().ok()?;
    // SAFETY: the struct is plain integers, the call fills the one that it is given, and these
    // fields are 64-bit counts.
    unsafe {
        let mut value = nvmlFieldValue_t {
            fieldId: field,
            scopeId: ALL_LINKS,
            ..std::mem::zeroed()
        };
        let succeeded = get(gpu.handle(), 1, &mut value) == 0 && value.nvmlReturn == 0;
        succeeded.then(|| value.value.ullVal.saturating_mul(1024))
    }
}
