//! Which containers get the shim, and what that adds to them.
//!
//! It adds only what no image can trip over. A variable that names an injection library does nothing
//! until CUDA starts, and nothing if the library cannot be loaded. `LD_PRELOAD` is left alone, since
//! it would stop every program of an image whose C library cannot load the shim.

use std::path::Path;

use super::api::{Container, ContainerAdjustment, KeyValue, Mount, PodSandbox};
use crate::shim;

/// The key of a pod's annotation or label. It is off to opt out, and on to get the shim with no sign of a GPU.
pub const TRACE_KEY: &str = "gpufl/trace";
/// Where containers have the shim's folder. A read-only volume above it would stop the container, so it is at the top.
const DESTINATION: &str = "/.gpufl-shim";
/// Runtimes with a kernel of their own, which the agent cannot see into.
const SANDBOXES: [&str; 3] = ["kata", "runsc", "gvisor"];

/// What the pod says about being traced, if anything.
pub fn wish(pod: &PodSandbox) -> Option<bool> {
    let values = [&pod.annotations, &pod.labels].map(|pairs| pairs.get(TRACE_KEY));
    let wishes = values.into_iter().flatten();
    wishes.map(|value| gpufl_abi::is_on(value.as_bytes())).min()
}

/// What gives the container the shim in the host's `folder`, or why it gets none.
pub fn adjust(
    pod: &PodSandbox,
    container: &Container,
    folder: &str,
) -> Result<ContainerAdjustment, &'static str> {
    if wish(pod) != Some(true) && !has_gpu(container) {
        return Err("it has no GPU");
    }
    if SANDBOXES.iter().any(|it| pod.runtime_handler.contains(it)) {
        return Err("it runs in a sandbox");
    }
    if variable(container, "GPUFL_OPT_OUT").is_some_and(gpufl_abi::is_on) {
        return Err("it has opted out");
    }
    // Creation fails if two plugins set one variable or mount. What earlier ones have set shows here.
    let [cuda, _] = shim::INJECTION_VARIABLES;
    if variable(container, cuda).is_some() {
        return Err("it sets CUDA_INJECTION64_PATH itself");
    }
    let mut mounted = container
        .mounts
        .iter()
        .map(|it| Path::new("/").join(&it.destination));
    if mounted.any(|path| path.starts_with(DESTINATION) || path.parent().is_none()) {
        return Err("it has a mount in the shim's place");
    }
    let unset = shim::INJECTION_VARIABLES.into_iter();
    let unset = unset.filter(|name| variable(container, name).is_none());
    Ok(ContainerAdjustment {
        env: Vec::from_iter(unset.map(|name| KeyValue {
            key: name.into(),
            value: format!("{DESTINATION}/{}", shim::FILE_NAME),
        })),
        mounts: vec![Mount {
            destination: DESTINATION.into(),
            r#type: "bind".into(),
            source: folder.into(),
            options: ["bind", "ro", "nosuid", "nodev"].map(String::from).into(),
        }],
    })
}

fn variable<'a>(container: &'a Container, name: &str) -> Option<&'a [u8]> {
    let mut pairs = container.env.iter().rev();
    pairs.find_map(|pair| pair.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
}

/// NVIDIA's device plugin and DRA driver can hand over a GPU in any of these ways.
fn has_gpu(container: &Container) -> bool {
    let visible = variable(container, "NVIDIA_VISIBLE_DEVICES");
    let mut devices = container.linux.devices.iter().chain(&container.cdi_devices);
    let mut cdi = (container.annotations.iter()).filter(|(key, _)| key.starts_with("cdi.k8s.io/"));
    visible.is_some_and(|list| !matches!(list, b"" | b"void" | b"none"))
        || devices.any(|device| device.name.contains("nvidia"))
        || cdi.any(|(_, names)| names.contains("nvidia"))
        || (container.mounts.iter()).any(|it| it.destination.contains("/nvidia-container-devices/"))
}

#[cfg(test)]
mod tests {
    use super::super::api::Device;
    use super::*;

    /// How many variables a container gets after `change`.
    fn added(change: impl FnOnce(&mut PodSandbox, &mut Container)) -> Result<usize, &'static str> {
        let (mut pod, mut container) = Default::default();
        change(&mut pod, &mut container);
        adjust(&pod, &container, "/shim").map(|adjustment| adjustment.env.len())
    }

    fn with_variables(pairs: &str) -> Result<usize, &'static str> {
        added(|_, container| container.env = pairs.split(' ').map(Vec::from).collect())
    }

    fn mount(destination: &str) -> Vec<Mount> {
        let destination = destination.into();
        vec![Mount {
            destination,
            ..Mount::default()
        }]
    }

    #[test]
    fn each_way_of_getting_a_gpu_gets_the_shim() {
        let device = |name: &str| vec![Device { name: name.into() }];
        let cdi = [("cdi.k8s.io/x".into(), "nvidia.com/gpu=0".into())];
        let outcomes = [
            with_variables("NVIDIA_VISIBLE_DEVICES=GPU-1"),
            added(|_, it| it.linux.devices = device("/dev/nvidiactl")),
            added(|_, it| it.cdi_devices = device("k8s.gpu.nvidia.com/claim=a")),
            added(|_, it| it.annotations = cdi.into()),
            added(|_, it| it.mounts = mount("/var/run/nvidia-container-devices/GPU-1")),
            added(|pod, _| pod.labels = [(TRACE_KEY.into(), "true".into())].into()),
        ];
        assert_eq!(outcomes, [Ok(2); 6]);
        let overridden = "NVIDIA_VISIBLE_DEVICES=all NVIDIA_VISIBLE_DEVICES=void";
        assert_eq!(with_variables(overridden), Err("it has no GPU"));
    }

    #[test]
    fn nothing_that_is_there_already_is_claimed() {
        let with = |more| with_variables(&format!("NVIDIA_VISIBLE_DEVICES=0 {more}")).ok();
        assert_eq!(with("NVTX_INJECTION64_PATH=/tool.so"), Some(1));
        assert_eq!(with("CUDA_INJECTION64_PATH="), None);
        assert_eq!(with("GPUFL_OPT_OUT=1"), None);
        let is_adjusted = |destination, runtime: &str| {
            let outcome = added(|pod, it| {
                it.env = vec!["NVIDIA_VISIBLE_DEVICES=0".into()];
                (it.mounts, pod.runtime_handler) = (mount(destination), runtime.into());
            });
            outcome.is_ok()
        };
        assert!(is_adjusted("/var/lib", "nvidia"));
        assert!(!is_adjusted("/var/lib", "kata-qemu-nvidia-gpu"));
        for taken in ["/", ".gpufl-shim", "/.gpufl-shim/file"] {
            assert!(!is_adjusted(taken, ""), "{taken}");
        }
    }
}
