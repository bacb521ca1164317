//! `promtool`, from Debian's package. That is unpacked, since installing it would start a server.

use std::fs;

use anyhow::{Context, Result};

use super::files::{remove_folder, unless_current};
use super::system;
use crate::shell::{Run, command, tool};

pub fn promtool() -> Result<()> {
    let folder = tool("prometheus");
    unless_current(&folder, &["prometheus".into()], || {
        system::update();
        remove_folder(&folder)?;
        let download = folder.join("download");
        fs::create_dir_all(&download)?;
        let script = "
            apt-get -qq -o APT::Sandbox::User= download prometheus
            dpkg-deb --extract ./*.deb .
            mv usr/bin/promtool ..";
        let unpacked = command("sh")
            .current_dir(&download)
            .args(["-ec", script])
            .read();
        unpacked.context("cannot unpack promtool from the package prometheus")?;
        remove_folder(&download)
    })
}
