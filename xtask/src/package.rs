//! Makes the tarball, the `.deb` and the wheel, in `target/package`.

mod check;
mod wheel;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use self::check::Packages;
use crate::processor::Processor;
use crate::setup;
use crate::shell::{Run, command, root};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Each file of the repository, and where it goes under the prefix.
const FILES: [(&str, &str); 6] = [
    ("deploy/gpufl.service", "lib/systemd/system/gpufl.service"),
    ("deploy/gpufl.sysusers", "lib/sysusers.d/gpufl.conf"),
    ("deploy/gpufl.toml", "share/doc/gpufl/gpufl.toml"),
    ("LICENSE-APACHE", "share/doc/gpufl/LICENSE-APACHE"),
    ("LICENSE-MIT", "share/doc/gpufl/LICENSE-MIT"),
    ("deploy/debian/copyright", "share/doc/gpufl/copyright"),
];

/// Builds a release for each processor, packs it, and tries each package.
pub fn release(processors: &[Processor]) -> Result<()> {
    let all = root().join("target/package");
    setup::remove_folder(&all)?;
    for &processor in processors {
        let binary = build(processor)?;
        let tag = format!("manylinux_{}_x86_64", check::OLDEST_GLIBC.replace('.', "_"));
        // With a folder each, a pattern such as `*.whl` names one file. auditwheel takes no tag of
        // another processor's, but finds it.
        let (folder, platform) = match processor {
            Processor::X86_64 => (all.clone(), &*tag),
            Processor::Arm64 => (all.join("arm64"), "auto"),
        };
        let packages = pack(processor, &binary, platform, &folder)?;
        check::installed(processor, &packages)?;
        for package in [packages.tarball, packages.deb, packages.wheel] {
            println!("{}", package.display());
        }
    }
    Ok(())
}

/// Builds a release against an old glibc, and gives its path.
pub fn build(processor: Processor) -> Result<PathBuf> {
    setup::for_building_for(processor)?;
    // The linker for x86-64 also links build scripts, so the two builds could share nothing.
    let target = root().join("target/portable").join(processor.name());
    processor
        .cargo("build", root().join("xtask/tools/portable-cc"))
        .args(["--release", "--locked"])
        .env("CARGO_TARGET_DIR", &target)
        .env("GPUFL_CC", processor.gnu_tool("gcc"))
        .env(
            "GPUFL_SYSROOT",
            setup::sysroot(processor, check::OLDEST_GLIBC)?,
        )
        .run()?;
    let binary = target.join(processor.triple()).join("release/gpufl");
    check::portable(&binary)?;
    Ok(binary)
}

/// Packs and tries a binary that is already built, so that packaging cannot rot between releases.
pub fn rehearse(binary: &Path) -> Result<()> {
    let (binary, processor) = (std::path::absolute(binary)?, Processor::X86_64);
    let folder = root().join("target/package-rehearsal");
    setup::remove_folder(&folder)?;
    check::installed(processor, &pack(processor, &binary, "auto", &folder)?)
}

fn pack(processor: Processor, binary: &Path, platform: &str, folder: &Path) -> Result<Packages> {
    setup::for_packaging()?;
    let name = format!("gpufl-{VERSION}-{}-linux", processor.name());
    let (tree, prefix) = (folder.join("tree"), folder.join(&name));
    for (from, to) in FILES {
        place(&root().join(from), &prefix.join(to))?;
    }
    fs::create_dir(prefix.join("bin"))?;
    // The symbol table stays, so that a backtrace has names.
    command(processor.gnu_tool("strip"))
        .args(["--strip-debug", "-o"])
        .args([&prefix.join("bin/gpufl"), binary])
        .run()?;
    let wheel = wheel::build(processor, &prefix.join("bin/gpufl"), platform, folder)?;
    check::runner(processor, binary)?
        .arg("manual")
        .arg(prefix.join("share"))
        .run()?;

    place(
        &root().join("deploy/gpufl.toml"),
        &tree.join("etc/gpufl/gpufl.toml"),
    )?;
    for file in ["conffiles", "postinst", "postrm", "prerm"] {
        place(
            &root().join("deploy/debian").join(file),
            &tree.join("DEBIAN").join(file),
        )?;
    }
    let control = fs::read_to_string(root().join("deploy/debian/control"))?;
    fs::write(
        tree.join("DEBIAN/control"),
        control
            .replace("@VERSION@", VERSION)
            .replace("@ARCHITECTURE@", processor.debian_name()),
    )?;

    let (tarball, deb) = (
        format!("{name}.tar.gz"),
        format!("gpufl_{VERSION}_{}.deb", processor.debian_name()),
    );
    // Debian 10's dpkg reads gzip, and not zstd.
    let script = r#"
        gzip -9n "$0"/share/man/man1/*
        chmod -R u=rwX,go=rX "$0" tree
        tar --owner=0 --group=0 --numeric-owner --sort=name -czf "$1" "$0"
        mv "$0" tree/usr
        dpkg-deb --root-owner-group -Zgzip -z6 --build tree "$2"
        rm -r tree
        sha256sum "$1" "$2" *.whl > SHA256SUMS"#;
    command("sh")
        .current_dir(folder)
        .args(["-ec", script, &name, &tarball, &deb])
        .read()?;
    Ok(Packages {
        tarball: folder.join(tarball),
        deb: folder.join(deb),
        wheel,
    })
}

fn place(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to.with_file_name(""))?;
    let copied = fs::copy(from, to).map(drop);
    copied.with_context(|| format!("cannot copy {}", from.display()))
}
