//! The GPUs' meters. NVML refuses many queries under MIG and in containers, so each may be missing.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use gpufl_store::{Device, Process};
use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::{
    Clock, EccCounter, MemoryError, PcieUtilCounter, TemperatureSensor,
};
use nvml_wrapper::sys_exports::field_id;
use nvml_wrapper_sys::bindings::{NVML_DEVICE_MIG_ENABLE, nvmlFieldValue_t};

use super::gpm::{Activity, Counters};
use super::tenants::{TenantSampler, Tenants};

type Gpu<'nvml> = nvml_wrapper::Device<'nvml>;

const LIBRARY: &str = "libnvidia-ml.so.1";
/// NVML's `nvmlClocksEventReason` bits. Being idle also lowers the clocks, and is left out.
const THROTTLE_REASONS: [(u64, &str); 10] = [
    (0x002, "applications_clocks_setting"),
    (0x004, "sw_power_cap"),
    (0x008, "hw_slowdown"),
    (0x010, "sync_boost"),
    (0x020, "sw_thermal_slowdown"),
    (0x040, "hw_thermal_slowdown"),
    (0x080, "hw_power_brake_slowdown"),
    (0x100, "display_clock_setting"),
    (0x200, "board_limit"),
    (0x400, "reliability"),
];

/// The fields are those of [`gpufl_store::DeviceMetric`].
#[derive(Clone, Debug, Default)]
pub struct DeviceReading {
    pub device: Device,
    pub parent_uuid: Option<String>,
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
    pub activity: Activity,
    /// Its `recent_workers` are all that `activity` may have counted, also on other MIG devices.
    pub tenants: Tenants,
}

impl DeviceReading {
    /// Whether work that is not that of `process`, or of its job, may be in `activity`.
    pub fn is_shared<'a>(
        &self,
        process: &Process,
        known: impl Fn(u32) -> Option<&'a Process>,
    ) -> bool {
        let job = process.job();
        let is_own =
            |pid| pid == process.pid || job.is_some() && known(pid).and_then(Process::job) == job;
        !self.tenants.recent_workers.iter().copied().all(is_own)
    }
}

pub fn open() -> Result<Nvml, String> {
    Nvml::builder().lib_path(LIBRARY.as_ref()).init().map_err(|error| {
        format!("NVML is not available ({error}). Install the NVIDIA driver, and in a container mount its {LIBRARY}")
    })
}

pub fn gpus(nvml: &Nvml) -> impl Iterator<Item = Gpu<'_>> {
    (0..nvml.device_count().unwrap_or(0)).filter_map(|index| nvml.device_by_index(index).ok())
}

/// Reads each GPU and each of its MIG devices. It lists them every time, since MIG layouts change.
pub struct GpuSampler<'nvml> {
    nvml: &'nvml Nvml,
    reads_activity: bool,
    /// By the UUID of a GPU or a MIG device.
    tenants: HashMap<String, TenantSampler>,
    /// By the UUID of a GPU, and under MIG the id of a GPU instance.
    counters: HashMap<(String, Option<u32>), Counters<'nvml>>,
}

impl<'nvml> GpuSampler<'nvml> {
    pub fn new(nvml: &'nvml Nvml, reads_activity: bool) -> Self {
        Self {
            nvml,
            reads_activity,
            tenants: HashMap::default(),
            counters: HashMap::default(),
        }
    }

    pub fn read(&mut self) -> Vec<DeviceReading> {
        let mut readings = Vec::new();
        for gpu in gpus(self.nvml) {
            let Some(device) = describe(&gpu) else {
                continue;
            };
            let mut whole = read_meters(&gpu, device);
            let parts = self.read_mig_devices(&gpu, &whole);
            // Under MIG, the GPU's own list repeats the processes of its devices.
            if parts.is_empty() {
                whole.tenants = self.read_tenants(&gpu, &whole.device);
                whole.activity = self.read_activity(&gpu, &whole.device, None);
            }
            readings.push(whole);
            readings.extend(parts);
        }
        (self.tenants).retain(|uuid, _| readings.iter().any(|it| it.device.uuid == *uuid));
        readings
    }

    /// A MIG device has its own memory and processes, and its parent's power, clocks and links.
    fn read_mig_devices(&mut self, gpu: &Gpu<'nvml>, whole: &DeviceReading) -> Vec<DeviceReading> {
        let is_split = (gpu.mig_mode()).is_ok_and(|mode| mode.current == NVML_DEVICE_MIG_ENABLE);
        let slots = if is_split {
            gpu.mig_device_count().unwrap_or(0)
        } else {
            0
        };
        let mut by_instance = BTreeMap::<_, Vec<_>>::new();
        for part in (0..slots).filter_map(|slot| gpu.mig_device_by_index(slot).ok()) {
            let Some(device) = describe(&part) else {
                continue;
            };
            let reading = DeviceReading {
                parent_uuid: Some(whole.device.uuid.clone()),
                gpu_utilization_percent: None,
                memory_utilization_percent: None,
                memory_used_bytes: part.memory_info().ok().map(|memory| memory.used),
                tenants: self.read_tenants(&part, &device),
                device,
                ..whole.clone()
            };
            by_instance
                .entry(gpu_instance_id(&part))
                .or_default()
                .push(reading);
        }
        self.counters.retain(|(uuid, id), _| {
            *uuid != whole.device.uuid || id.is_none() || by_instance.contains_key(id)
        });
        // The compute instances of one GPU instance share its counters.
        for (id, readings) in by_instance.iter_mut().filter(|(id, _)| id.is_some()) {
            let activity = self.read_activity(gpu, &whole.device, *id);
            let workers = readings.iter().flat_map(|it| &it.tenants.recent_workers);
            let workers = HashSet::from_iter(workers.copied());
            for reading in readings {
                (reading.activity, reading.tenants.recent_workers) = (activity, workers.clone());
            }
        }
        by_instance.into_values().flatten().collect()
    }

    fn read_tenants(&mut self, gpu: &Gpu<'_>, device: &Device) -> Tenants {
        self.tenants
            .entry(device.uuid.clone())
            .or_default()
            .read(gpu)
    }

    fn read_activity(
        &mut self,
        gpu: &Gpu<'nvml>,
        device: &Device,
        instance: Option<u32>,
    ) -> Activity {
        if !self.reads_activity || !gpu.gpm_support().unwrap_or(false) {
            return Activity::default();
        }
        let counters = self.counters.entry((device.uuid.clone(), instance));
        let sample = || instance.map_or_else(|| gpu.gpm_sample(), |id| gpu.gpm_mig_sample(id));
        let activity = counters.or_default().read(sample);
        activity
            .inspect_err(|error| tracing::debug!("no activity for {}: {error}", device.uuid))
            .unwrap_or_default()
    }
}

fn describe(gpu: &Gpu<'_>) -> Option<Device> {
    let capability = gpu.cuda_compute_capability().ok();
    let driver_version = gpu.nvml().sys_cuda_driver_version().ok();
    Some(Device {
        uuid: gpu.uuid().ok()?,
        model: gpu.name().unwrap_or_default(),
        compute_major: capability.as_ref().map(|it| it.major as u32),
        compute_minor: capability.as_ref().map(|it| it.minor as u32),
        memory_bytes: gpu.memory_info().ok().map(|memory| memory.total),
        driver_version: driver_version.map(|version| version as u32),
        ..Device::default()
    })
}

fn read_meters(gpu: &Gpu<'_>, device: Device) -> DeviceReading {
    let utilization = gpu.utilization_rates().ok();
    let ecc = |kind| gpu.total_ecc_errors(kind, EccCounter::Volatile).ok();
    let pcie = |counter| {
        gpu.pcie_throughput(counter)
            .ok()
            .map(|kibibytes| u64::from(kibibytes) * 1024)
    };
    DeviceReading {
        device,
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
        throttle_reasons: throttle_reasons(gpu),
        ecc_corrected: ecc(MemoryError::Corrected),
        ecc_uncorrected: ecc(MemoryError::Uncorrected),
        pcie_rx_bytes_per_second: pcie(PcieUtilCounter::Receive),
        pcie_tx_bytes_per_second: pcie(PcieUtilCounter::Send),
        nvlink_rx_bytes: nvlink_bytes(gpu, field_id::NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX),
        nvlink_tx_bytes: nvlink_bytes(gpu, field_id::NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX),
        ..DeviceReading::default()
    }
}

/// The wrapper's own call drops the bits that it does not know.
fn throttle_reasons(gpu: &Gpu<'_>) -> Option<String> {
    let library = gpu.nvml().lib();
    let get = (library.nvmlDeviceGetCurrentClocksEventReasons.as_ref())
        .or(library.nvmlDeviceGetCurrentClocksThrottleReasons.as_ref())
        .ok()?;
    let mut bits = 0;
    // SAFETY: the handle is live, and `bits` is writable.
    let status = unsafe { get(gpu.handle(), &mut bits) };
    let reasons = THROTTLE_REASONS.iter().filter(|(bit, _)| bits & bit != 0);
    (status == 0).then(|| Vec::from_iter(reasons.map(|(_, name)| *name)).join(","))
}

/// The wrapper lacks this call.
fn gpu_instance_id(mig_device: &Gpu<'_>) -> Option<u32> {
    let library = mig_device.nvml().lib();
    let get = library.nvmlDeviceGetGpuInstanceId.as_ref().ok()?;
    let mut id = 0;
    // SAFETY: the handle is live, and `id` is writable.
    let status = unsafe { get(mig_device.handle(), &mut id) };
    (status == 0).then_some(id)
}

/// The sum over all links. The wrapper's own call can ask only about link 0.
fn nvlink_bytes(gpu: &Gpu<'_>, field: u32) -> Option<u64> {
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
