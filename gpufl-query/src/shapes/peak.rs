//! The most FLOP/s that a GPU can reach, on dense matrices.

use gpufl_store::Device;

/// The types of [`RATES`]' columns.
const TYPES: [&str; 6] = ["float64", "float32", "tf32", "float16", "float8", "int8"];
/// By compute capability: operations in one clock of one SM, on tensor cores where a type has them.
const RATES: [((u32, u32), [u32; 6]); 7] = [
    ((7, 0), [64, 128, 0, 1024, 0, 0]),
    ((7, 5), [4, 128, 0, 1024, 0, 2048]),
    ((8, 0), [128, 128, 1024, 2048, 0, 4096]),
    ((8, 6), [4, 256, 512, 1024, 0, 2048]),
    ((8, 9), [4, 256, 512, 1024, 2048, 2048]),
    ((9, 0), [256, 256, 2048, 4096, 8192, 8192]),
    ((10, 0), [128, 256, 4096, 8192, 16384, 16384]),
];
/// Words in the names of models that are sold with lower rates than their capability has.
const SLOWER_MODELS: [&str; 7] = ["GeForce", "CMP", "A10G", "L2", "L20", "L40", "H20"];

/// `precision` is a dtype or `tf32`. It is `None` unless the GPU and its rate for that are known.
pub fn flops_per_second(device: &Device, clock_mhz: u32, precision: &str) -> Option<f64> {
    let mut words = device.model.split([' ', '-']);
    if words.any(|word| SLOWER_MODELS.contains(&word)) {
        return None;
    }
    let capability = (device.compute_major?, device.compute_minor?);
    let (_, rates) = RATES.iter().find(|(known, _)| *known == capability)?;
    let column = TYPES.iter().position(|it| precision.contains(it))?;
    let peak = f64::from(rates[column]) * f64::from(device.sm_count?) * f64::from(clock_mhz) * 1e6;
    (peak > 0.0).then_some(peak)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn teraflops(model: &str, capability: (u32, u32), sms: u32, mhz: u32, of: &str) -> Option<f64> {
        let device = Device {
            model: model.into(),
            compute_major: Some(capability.0),
            compute_minor: Some(capability.1),
            sm_count: Some(sms),
            ..Device::default()
        };
        flops_per_second(&device, mhz, of).map(|peak| (peak / 1e12).round())
    }

    #[test]
    fn peaks_at_the_boost_clock_are_the_advertised_ones() {
        let a100 = |of| teraflops("NVIDIA A100-SXM4-80GB", (8, 0), 108, 1410, of);
        let peaks = ["float32", "tf32", "bfloat16", "int8", "float8_e5m2"].map(a100);
        assert_eq!(
            peaks,
            [Some(19.0), Some(156.0), Some(312.0), Some(624.0), None]
        );
        let h100 = |of| teraflops("NVIDIA H100 80GB HBM3", (9, 0), 132, 1830, of);
        assert_eq!(
            ["float16", "float8_e4m3fn"].map(h100),
            [Some(989.0), Some(1979.0)]
        );
        assert_eq!(
            teraflops("Tesla T4", (7, 5), 40, 1590, "float16"),
            Some(65.0)
        );
    }

    #[test]
    fn an_unknown_or_slower_gpu_has_no_peak() {
        assert_eq!(teraflops("Future", (14, 0), 200, 2000, "float16"), None);
        assert_eq!(teraflops("NVIDIA H20", (9, 0), 78, 1980, "float16"), None);
        assert!(teraflops("NVIDIA H200", (9, 0), 132, 1980, "float16").is_some());
    }
}
