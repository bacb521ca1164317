//! Debian 13's containerd, unpacked and never installed. Debian 12's is too old to have NRI.

use std::fs;

use anyhow::Result;

use super::files::{remove_folder, unless_current};
use crate::shell::{Run, command, tool};

const RELEASE: &str = "trixie";
/// It gives apt lists of its own, so that the system's stay as they are.
const SCRIPT: &str = r#"
    archive=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $archive $0 main" >sources.list
    mkdir lists parts
    set -- -qq -o Dir::Etc::SourceList="$PWD/sources.list" -o Dir::Etc::SourceParts="$PWD/parts" \
        -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD" -o APT::Sandbox::User=
    apt-get "$@" update
    apt-get "$@" download containerd
    dpkg-deb --extract containerd_*.deb .."#;

pub fn install() -> Result<()> {
    let folder = tool("containerd");
    unless_current(&folder, &[RELEASE.into()], || {
        let download = folder.join("download");
        remove_folder(&folder)?;
        fs::create_dir_all(&download)?;
        super::system::update();
        let mut shell = command("sh");
        shell.current_dir(&download).args(["-ec", SCRIPT, RELEASE]);
        shell.read()?;
        remove_folder(&download)
    })
}
