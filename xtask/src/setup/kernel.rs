//! Debian's kernels, unpacked and never installed.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::files::{remove_folder, unless_current};
use super::{debian, system};
use crate::processor::Processor;
use crate::shell::Run;

/// What the guest's first process loads, by where it is in the package.
const MODULES: [&str; 6] = [
    "drivers/virtio",
    "fs/9p",
    "fs/fscache",
    "fs/netfs",
    "fs/overlayfs",
    "net/9p",
];

/// Gives a folder with the `vmlinuz` and `modules` of a series such as `6.1`, or of one of its
/// flavours, such as `6.12-16k`.
pub fn kernel(processor: Processor, series: &str) -> Result<PathBuf> {
    let qemu = match processor {
        Processor::X86_64 => ("qemu-system-x86_64", "qemu-system-x86"),
        Processor::Arm64 => ("qemu-system-aarch64", "qemu-system-arm"),
    };
    system::install(&[qemu, ("/usr/share/doc/busybox-static", "busybox-static")])?;
    let folder = processor.tool("kernels").join(series);
    if folder.join(".installed").exists() {
        return Ok(folder);
    }
    let (version, flavour) = series.split_at(series.find('-').unwrap_or(series.len()));
    let names = debian::with_lists(processor, "apt-cache")?
        .args(["pkgnames", &format!("linux-image-{version}.")])
        .read()?;
    let package = newest(&names, &format!("-{}{flavour}", processor.debian_name()))
        .context("this system's packages have no such kernel; Debian 12's do")?;
    let install = || unpack(processor, package, &folder);
    unless_current(&folder, &[package.into()], install)?;
    Ok(folder)
}

/// The cloud flavour is smaller, but cannot mount the host's files.
fn newest<'a>(packages: &'a str, suffix: &str) -> Option<&'a str> {
    let generic = |name: &&str| {
        let version = name.strip_suffix(suffix);
        version.is_some_and(|version| version.ends_with(|c: char| c.is_ascii_digit()))
    };
    let numbers = |name: &&str| -> Vec<u32> {
        let parts = name.split(|c: char| !c.is_ascii_digit());
        parts.filter_map(|part| part.parse().ok()).collect()
    };
    packages.lines().filter(generic).max_by_key(numbers)
}

fn unpack(processor: Processor, package: &str, folder: &Path) -> Result<()> {
    remove_folder(folder)?;
    let download = folder.join("download");
    fs::create_dir_all(&download)?;
    let release = package.trim_start_matches("linux-image-");
    let script = r#"
        apt-get -qq -o APT::Sandbox::User= download "$0"
        dpkg-deb --extract ./*.deb .
        mv boot/vmlinuz-* ../vmlinuz
        to="$PWD/../modules/$1"; shift; mkdir -p "$to"
        for part; do find . -path "*/kernel/$part/*.ko*" -exec mv -t "$to" {} +; done
        find "$to" -name '*.xz' -exec busybox unxz {} +"#;
    debian::with_lists(processor, "sh")?
        .current_dir(&download)
        .args(["-ec", script, package, release])
        .args(MODULES)
        .read()
        .with_context(|| format!("cannot unpack {package}"))?;
    remove_folder(&download)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_newest_generic_kernel_is_chosen_by_number() {
        let packages = "linux-image-6.1.0-9-amd64\nlinux-image-6.1.0-59-amd64\n\
            linux-image-6.1.0-60-cloud-amd64\nlinux-image-6.1.0-60-amd64-dbg";
        assert_eq!(
            super::newest(packages, "-amd64"),
            Some("linux-image-6.1.0-59-amd64")
        );
        assert_eq!(super::newest(packages, "-arm64"), None);
    }
}
