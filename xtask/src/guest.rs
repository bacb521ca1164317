//! Boots a kernel under QEMU's emulation, with no network, and runs a script in it as root.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};

use crate::processor::Processor;
use crate::setup;
use crate::shell::{Run, command, privileged, root};

#[derive(Clone, Copy)]
pub struct Emulation {
    pub cpu: &'static str,
    pub time_limit: &'static str,
}

pub struct Guest {
    /// Such as `Linux 6.1 amd64`.
    pub name: String,
    processor: Processor,
    kernel: PathBuf,
    folder: PathBuf,
}

impl Guest {
    /// `series` is as for [`setup::kernel`]. What the script leaves in `/run/out` stays until the
    /// next guest of that kind is prepared.
    pub fn prepare(processor: Processor, series: &str, script: &str) -> Result<Self> {
        let (kernel, debian_name) = (setup::kernel(processor, series)?, processor.debian_name());
        let folder = root().join(format!("target/guests/{series}-{debian_name}"));
        setup::remove_folder(&folder)?;
        fs::create_dir_all(folder.join("out"))?;
        for name in "bin dev host layers lib merged proc system".split(' ') {
            fs::create_dir_all(folder.join("root").join(name))?;
        }
        let path = "export PATH=/usr/bin:/bin:/usr/sbin:/sbin";
        fs::write(folder.join("root/tests"), format!("{path}\n{script}"))?;
        let pack = r#"cp "$0" .; cp -r "$1" lib; cp "$2" bin
            find . | busybox cpio -o -H newc > ../initrd"#;
        command("sh")
            .current_dir(folder.join("root"))
            .args(["-ec", pack])
            .args([root().join("xtask/guest/init"), kernel.join("modules")])
            .arg(system(processor).join("bin/busybox"))
            .read()?;
        Ok(Self {
            name: format!("Linux {series} {debian_name}"),
            processor,
            kernel,
            folder,
        })
    }

    /// What the guest sees as `/run/out`.
    pub fn out(&self) -> PathBuf {
        self.folder.join("out")
    }

    /// Fails unless the script succeeds.
    pub fn boot(&self, Emulation { cpu, time_limit }: Emulation) -> Result<()> {
        let share = |tag: &str, path: &Path, options: &str| {
            let path = path.display();
            let share = format!("local,path={path},mount_tag={tag},multidevs=remap,{options}");
            ["-virtfs".into(), share]
        };
        const READ_ONLY: &str = "security_model=none,readonly=on";
        // Root is needed to show the guest the files that the tests made here as root.
        let mut qemu = privileged("timeout")?;
        qemu.args(["--foreground", time_limit])
            .arg(format!("qemu-system-{}", self.processor.name()))
            // With two CPUs, one can go on running its translation of a breakpoint that the kernel
            // has already patched away on the other, and the guest dies with `Oops: int3`.
            .args(["-accel", "tcg", "-cpu", cpu, "-smp", "1", "-m", "4G"])
            .args(["-nodefaults", "-nic", "none", "-no-reboot"])
            .args(["-display", "none", "-serial", "stdio"])
            .args(share("host", Path::new("/"), READ_ONLY))
            .args(share("out", &self.out(), "security_model=none"));
        let console = match self.processor {
            Processor::X86_64 => "ttyS0",
            Processor::Arm64 => {
                qemu.args(["-machine", "virt"]);
                qemu.args(share("system", &system(self.processor), READ_ONLY));
                "ttyAMA0"
            }
        };
        let options = "loglevel=3 panic=-1 mitigations=off gpufl_test_guest=1";
        let mut qemu = qemu
            .args([
                "-append",
                &format!("console={console} {options}"),
                "-kernel",
            ])
            .arg(self.kernel.join("vmlinuz"))
            .arg("-initrd")
            .arg(self.folder.join("initrd"))
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start QEMU")?;
        let console = BufReader::new(qemu.stdout.take().context("QEMU has no output")?);
        for line in console.split(b'\n').map_while(Result::ok) {
            let line = String::from_utf8_lossy(&line);
            println!("[{}] {}", self.name, line.trim_end());
        }
        let status = qemu.wait()?;
        ensure!(
            self.out().join("passed").exists(),
            "tests failed on {}, or the guest did not finish in {time_limit} (QEMU's {status})",
            self.name
        );
        Ok(())
    }
}

/// The root of the programs and libraries that such a guest runs.
fn system(processor: Processor) -> PathBuf {
    match processor {
        Processor::X86_64 => "/".into(),
        Processor::Arm64 => processor.tool("system"),
    }
}

/// Words for a script.
pub fn quoted(words: impl IntoIterator<Item = impl AsRef<Path>>) -> String {
    let quote = |word: &Path| format!("'{}'", word.to_string_lossy().replace('\'', r"'\''"));
    Vec::from_iter(words.into_iter().map(|word| quote(word.as_ref()))).join(" ")
}
