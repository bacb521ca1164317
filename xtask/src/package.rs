//! Makes the tarball, the `.deb` and the wheel, in `target/package`.

mod check;
mod wheel;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use self::check::Packages;
use crate::setup;
use crate::shell::{Run, cargo, command, root};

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

/// Builds a release against an old glibc, packs it, and tries each package.
pub fn release() -> Result<()> {
    setup::for_building()?;
    let (compiler, target) = (
        root().join("xtask/tools/portable-cc"),
        root().join("target/portable"),
    );
    cargo()
        .args(["build", "--release", "--locked"])
        .env("CARGO_TARGET_DIR", &target)
        .env("GPUFL_SYSROOT", setup::sysroot(check::OLDEST_GLIBC)?)
        .env("CC", &compiler)
        .env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER", &compiler)
        .run()?;
    let binary = target.join("release/gpufl");
    check::portable(&binary)?;
    let platform = format!("manylinux_{}_x86_64", check::OLDEST_GLIBC.replace('.', "_"));
    let packages = pack(&binary, &platform, &root().join("target/package"))?;
    check::installed(&packages)?;
    for package in [packages.tarball, packages.deb, packages.wheel] {
        println!("{}", package.display());
    }
    Ok(())
}

/// Packs and tries a binary that is already built, so that packaging cannot rot between releases.
pub fn rehearse(binary: &Path) -> Result<()> {
    let binary = std::path::absolute(binary)?;
    let folder = root().join("target/package-rehearsal");
    check::installed(&pack(&binary, "auto", &folder)?)
}

fn pack(binary: &Path, platform: &str, folder: &Path) -> Result<Packages> {
    setup::for_packaging()?;
    setup::remove_folder(folder)?;
    let name = format!("gpufl-{VERSION}-x86_64-linux");
    let (tree, prefix) = (folder.join("tree"), folder.join(&name));
    for (from, to) in FILES {
        place(&root().join(from), &prefix.join(to))?;
    }
    fs::create_dir(prefix.join("bin"))?;
    // The symbol table stays, so that a backtrace has names.
    command("strip")
        .args(["--strip-debug", "-o"])
        .args([&prefix.join("bin/gpufl"), binary])
        .run()?;
    let wheel = wheel::build(&prefix.join("bin/gpufl"), platform, folder)?;
    command(binary)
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
        control.replace("@VERSION@", VERSION),
    )?;

    let (tarball, deb) = (
        format!("{name}.tar.gz"),
        format!("gpufl_{VERSION}_amd64.deb"),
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
