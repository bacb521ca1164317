//! Caches of the kernel names and devices that every batch repeats.

use std::rc::Rc;

use gpufl_abi::batch;
use gpufl_store::Device;
use quick_cache::Weighter;
use quick_cache::unsync::Cache;

const NAME_CACHE_BYTES: u64 = 8 << 20;

pub struct KernelName {
    pub mangled: Box<str>,
    pub readable: Box<str>,
}

#[derive(Clone)]
struct ByLength;

impl Weighter<Vec<u8>, Rc<KernelName>> for ByLength {
    fn weight(&self, key: &Vec<u8>, name: &Rc<KernelName>) -> u64 {
        (128 + key.len() + name.mangled.len() + name.readable.len()) as u64
    }
}

pub struct Catalog {
    names: Cache<Vec<u8>, Rc<KernelName>, ByLength>,
    devices: Cache<String, Rc<Device>>,
}

impl Catalog {
    pub fn new() -> Self {
        Self {
            names: Cache::with_weighter(4096, NAME_CACHE_BYTES, ByLength),
            devices: Cache::new(256),
        }
    }

    pub fn kernel_name(&mut self, mangled: &[u8]) -> Rc<KernelName> {
        self.names.get(mangled).cloned().unwrap_or_else(|| {
            let text = if mangled.is_empty() {
                "[unnamed kernel]".into()
            } else {
                String::from_utf8_lossy(mangled)
            };
            let name = Rc::new(KernelName {
                readable: gpufl_stacks::demangle(&text).into(),
                mangled: text.into(),
            });
            self.names.insert(mangled.into(), name.clone());
            name
        })
    }

    pub fn device(&mut self, device: &batch::Device, model: &[u8]) -> Rc<Device> {
        let given = |value: u32| Some(value).filter(|&value| value != 0);
        let hex = |bytes: &[u8]| {
            bytes
                .iter()
                .map(|byte| format!("{byte:02x}"))
                .collect::<String>()
        };
        let groups = [0..4, 4..6, 6..8, 8..10, 10..16].map(|group| hex(&device.uuid[group]));
        let model = String::from_utf8_lossy(&model[..model.len().min(256)]);
        // CUDA gives a UUID's bytes alone, and tells of MIG only in a name such as `NVIDIA H100 MIG 1g.10gb`.
        let prefix = if model.contains(" MIG ") {
            "MIG"
        } else {
            "GPU"
        };
        let device = Rc::new(Device {
            uuid: format!("{prefix}-{}", groups.join("-")),
            model: model.into(),
            compute_major: given(device.compute_major.into()),
            compute_minor: given(device.compute_major.into()).map(|_| device.compute_minor.into()),
            memory_bytes: Some(device.memory_bytes).filter(|&bytes| bytes != 0),
            sm_count: given(device.sm_count),
            warp_size: given(device.warp_size),
            max_threads_per_sm: given(device.max_threads_per_sm),
            max_blocks_per_sm: given(device.max_blocks_per_sm),
            registers_per_sm: given(device.registers_per_sm),
            shared_bytes_per_sm: given(device.shared_bytes_per_sm),
            reserved_shared_bytes_per_block: given(device.sm_count)
                .map(|_| device.reserved_shared_bytes_per_block),
            driver_version: given(device.driver_version),
        });
        self.devices.insert(device.uuid.clone(), device.clone());
        device
    }

    /// A shim's description of a device that NVML knows less about.
    pub fn complete(&self, device: &Device) -> Option<Rc<Device>> {
        self.devices.get(&device.uuid).cloned()
    }
}
