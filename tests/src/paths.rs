//! Where sources, tools and build outputs are.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

/// A path under `tests/`.
pub fn source(relative: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(relative)
}

/// Cargo's target directory.
pub fn target() -> PathBuf {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("");
    workspace.join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// Something that `cargo xtask setup` installs under `target/tools`.
pub fn tool(relative: &str) -> Result<PathBuf> {
    let path = target().join("tools").join(relative);
    ensure!(
        path.exists(),
        "{} is missing: run `cargo xtask setup`",
        path.display()
    );
    Ok(path)
}
