//! What eBPF needs from the kernel and from our privileges, each with its fix.

use std::path::Path;

use anyhow::{bail, ensure};

use super::kernel::BTF_PATH;
use crate::{arch, procfs};

/// Cookies and `bpf_task_pt_regs` came with it.
const OLDEST_KERNEL: (u32, u32, u32) = (5, 15, 0);

/// From this one on, uprobes are attached by BPF links, which do not need `CAP_SYS_ADMIN`.
const KERNEL_WITH_LINKS: (u32, u32, u32) = (6, 10, 0);

/// A capability's number, name and purpose.
type Capability = (u32, &'static str, &'static str);

const FOR_PROCESSES: [Capability; 2] = [
    (19, "CAP_SYS_PTRACE", "to inspect other users' processes"),
    (1, "CAP_DAC_OVERRIDE", "to open their files and their shims"),
];
const SYS_ADMIN: Capability = (
    21,
    "CAP_SYS_ADMIN",
    "to load eBPF programs and attach uprobes",
);
/// What can stand in for [`SYS_ADMIN`], where the kernel lets it.
const NARROW: [Capability; 3] = [
    (39, "CAP_BPF", "to load eBPF programs"),
    (38, "CAP_PERFMON", "to attach them"),
    (40, "CAP_CHECKPOINT_RESTORE", "to open mapped files"),
];

/// Checks that the kernel and our privileges allow profiling. The error names the fix.
pub fn check_requirements() -> anyhow::Result<()> {
    kernel()?;
    privileges()
}

/// Whether a timer on a thread's CPU time can signal it without cutting a system call short.
pub fn has_quiet_cpu_timers() -> bool {
    kernel_version() >= arch::KERNEL_WITH_QUIET_TIMERS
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
        "Linux {major}.{minor} is too old. Upgrade to 6.1 or later"
    );
    Ok(())
}

pub fn privileges() -> anyhow::Result<()> {
    let effective = procfs::status_mask(std::process::id(), "CapEff");
    // Debian and Ubuntu have levels above 2, at which perf events need CAP_SYS_ADMIN.
    let paranoia = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid");
    let perf_is_open = paranoia.is_ok_and(|level| matches!(level.trim().parse(), Ok(..=2_i32)));
    check_capabilities(
        effective.unwrap_or(0),
        perf_is_open && kernel_version() >= KERNEL_WITH_LINKS,
    )
}

fn check_capabilities(effective: u64, narrow_will_do: bool) -> anyhow::Result<()> {
    let lacks = |(bit, ..): &&Capability| effective >> bit & 1 == 0;
    let for_kernel = match narrow_will_do && lacks(&&SYS_ADMIN) {
        true => &NARROW[..],
        false => &[SYS_ADMIN],
    };
    let missing: Vec<_> = for_kernel
        .iter()
        .chain(&FOR_PROCESSES)
        .filter(lacks)
        .map(|(_, name, purpose)| format!("{name} ({purpose})"))
        .collect();
    if !missing.is_empty() {
        bail!(
            "missing privileges for eBPF: {}. Run gpufl with sudo, or give its container these capabilities",
            missing.join(", ")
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
        assert_eq!(error, "Linux 5.4 is too old. Upgrade to 6.1 or later");
        assert_eq!(parse_release("6.12.48+deb13-cloud-amd64"), (6, 12, 48));
        assert!(check_version(parse_release("5.15.0-1")).is_ok());
    }

    #[test]
    fn sys_admin_always_does_and_the_narrow_set_only_where_the_kernel_allows() {
        let (broad, narrow) = (1 << 21 | 1 << 19 | 1 << 1, 7 << 38 | 1 << 19 | 1 << 1);
        assert!(
            check_capabilities(broad, true).is_ok() && check_capabilities(broad, false).is_ok()
        );
        assert!(check_capabilities(narrow, true).is_ok());
        let error = check_capabilities(narrow, false).unwrap_err().to_string();
        assert!(error.contains("CAP_SYS_ADMIN"), "{error}");
    }
}
