//! What eBPF needs from the kernel and from our privileges, each with its fix.

use std::path::Path;

use anyhow::{bail, ensure};

use super::kernel::BTF_PATH;
use crate::procfs;

/// Cookies and `bpf_task_pt_regs` came with it.
const OLDEST_KERNEL: (u32, u32, u32) = (5, 15, 0);

/// Each capability's number, name and purpose.
const CAPABILITIES: [(u32, &str, &str); 2] = [
    (
        21,
        "CAP_SYS_ADMIN",
        "to load eBPF programs and attach uprobes",
    ),
    (19, "CAP_SYS_PTRACE", "to read other processes' mappings"),
];

/// Fails with the first requirement that is not met.
pub fn check() -> anyhow::Result<()> {
    kernel()?;
    privileges()
}

/// The running kernel's major, minor and patch number.
pub fn kernel_version() -> (u32, u32, u32) {
    let name = nix::sys::utsname::uname();
    parse_release(
        &name
            .map(|name| name.release().to_string_lossy().into_owned())
            .unwrap_or_default(),
    )
}

fn parse_release(release: &str) -> (u32, u32, u32) {
    let mut numbers = release
        .split(|c: char| !c.is_ascii_digit())
        .map(|part| part.parse().unwrap_or(0));
    let mut next = || numbers.next().unwrap_or(0);
    (next(), next(), next())
}

pub fn kernel() -> anyhow::Result<()> {
    check_version(kernel_version())?;
    ensure!(
        Path::new(BTF_PATH).exists(),
        "{BTF_PATH} is missing. Use a kernel built with CONFIG_DEBUG_INFO_BTF=y, and in a container mount /sys"
    );
    ensure!(
        Path::new("/sys/bus/event_source/devices/uprobe").exists(),
        "this kernel has no uprobes. Use one built with CONFIG_UPROBE_EVENTS=y, and in a container mount /sys"
    );
    ensure!(
        std::fs::read_link("/proc/self")
            .is_ok_and(|pid| pid == Path::new(&std::process::id().to_string())),
        "/proc is not that of this PID namespace. Mount it, as `unshare --mount-proc` does"
    );
    Ok(())
}

fn check_version(version @ (major, minor, _): (u32, u32, u32)) -> anyhow::Result<()> {
    // Enterprise kernels call themselves 5.14, and have what came later.
    ensure!(
        version >= OLDEST_KERNEL || (major, minor) == (5, 14),
        "Linux {major}.{minor} is too old. Upgrade to 5.15 or later"
    );
    Ok(())
}

pub fn privileges() -> anyhow::Result<()> {
    let effective = procfs::status_field(std::process::id(), "CapEff")
        .and_then(|hex| u64::from_str_radix(&hex, 16).ok());
    let missing: Vec<_> = CAPABILITIES
        .iter()
        .filter(|(bit, ..)| effective.unwrap_or(0) >> bit & 1 == 0)
        .map(|(_, name, purpose)| format!("{name} ({purpose})"))
        .collect();
    if !missing.is_empty() {
        bail!(
            "missing privileges for eBPF: {}. Run gpufl with sudo, or give its container these capabilities",
            missing.join(" and ")
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_kernel_is_named_with_the_fix() {
        let error = check_version(parse_release("5.4.0-150-generic"))
            .unwrap_err()
            .to_string();
        assert_eq!(error, "Linux 5.4 is too old. Upgrade to 5.15 or later");
        assert_eq!(parse_release("6.12.48+deb13-cloud-amd64"), (6, 12, 48));
        assert!(check_version(parse_release("5.15.0-1")).is_ok());
    }
}
