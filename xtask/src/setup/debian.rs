//! Debian's packages for arm64, which are unpacked and never installed.

use std::fs;
use std::process::Command;
use std::sync::Once;

use anyhow::Result;

use super::files::{list, remove_folder, unless_current};
use super::system;
use crate::processor::Processor::{self, Arm64};
use crate::shell::{Run, command};

/// A command for which apt has fresh lists of this processor's packages. Those of arm64 are kept
/// apart, so that the system's stay as they are.
pub fn with_lists(processor: Processor, program: &str) -> Result<Command> {
    static UPDATED: [Once; 2] = [const { Once::new() }; 2];
    let (updated, mut program) = (&UPDATED[processor as usize], command(program));
    if processor != Arm64 {
        updated.call_once(system::update);
        return Ok(program);
    }
    let folder = Arm64.tool("apt");
    let (settings, shown) = (folder.join("apt.conf"), folder.display());
    fs::create_dir_all(folder.join("lists"))?;
    fs::write(
        &settings,
        format!(
            r#"APT {{ Architecture "arm64"; Architectures "arm64"; Sandbox::User ""; }};
            Dir {{ State "{shown}"; State::status "/dev/null"; Cache "{shown}"; }};
            Debug::NoLocking "true";"#
        ),
    )?;
    // One unreachable source fails the update, although the packages may be in another.
    let mut update = command("apt-get");
    update.args(["-qq", "update"]).env("APT_CONFIG", &settings);
    updated.call_once(|| _ = update.run());
    program.env("APT_CONFIG", settings);
    Ok(program)
}

/// Unpacks the packages of `arm64/system.txt`, with all that they depend on.
pub fn arm64_system() -> Result<()> {
    // The links are those that installing would have made.
    const SCRIPT: &str = r#"
        mkdir -p download/partial usr/bin usr/lib usr/sbin
        ln -s usr/bin usr/lib usr/sbin .
        apt-get -qq -y -o Dir::Cache::archives="$PWD/download" --download-only \
            --no-install-recommends install "$@"
        for package in download/*.deb; do
            dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink --no-same-owner
        done
        rm -rf download dev proc run sys tmp var
        ln -s gcc usr/bin/cc"#;
    let (folder, packages) = (Arm64.tool("system"), list("arm64/system.txt")?.concat());
    unless_current(&folder, &packages, || {
        remove_folder(&folder)?;
        fs::create_dir_all(&folder)?;
        let mut shell = with_lists(Arm64, "sh")?;
        shell.current_dir(&folder).args(["-ec", SCRIPT, "sh"]);
        shell.args(&packages).read().map(drop)
    })
}
