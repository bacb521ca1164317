//! The name of a recording's folder.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::bail;

pub struct Names<'a> {
    pub host: &'a str,
    pub pid: u32,
    pub rank: Option<u64>,
}

pub fn folder(pattern: Option<&Path>, names: &Names<'_>) -> anyhow::Result<PathBuf> {
    let default = format!(
        "gpufl-{}-%h-%p",
        jiff::ZonedDateTime::now().strftime("%Y%m%d-%H%M%S")
    );
    let mut bytes = pattern
        .unwrap_or(default.as_ref())
        .as_os_str()
        .as_encoded_bytes()
        .iter();
    let mut folder = Vec::new();
    while let Some(&byte) = bytes.next() {
        match (byte == b'%').then(|| bytes.next()) {
            None => folder.push(byte),
            Some(Some(b'%')) => folder.push(b'%'),
            Some(Some(b'h')) => folder.extend(names.host.replace('/', "_").bytes()),
            Some(Some(b'p')) => folder.extend(names.pid.to_string().bytes()),
            // A job of one process is its own rank 0.
            Some(Some(b'r')) => folder.extend(names.rank.unwrap_or(0).to_string().bytes()),
            Some(_) => bail!(
                "in -o, a % must start %h (host), %p (pid) or %r (rank); write %% for a percent sign"
            ),
        }
    }
    Ok(OsString::from_vec(folder).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placeholders_are_filled_and_others_refused() {
        let names = Names {
            host: "node1",
            pid: 42,
            rank: Some(3),
        };
        assert_eq!(
            folder(Some("out/%h-%p-%r-%%p".as_ref()), &names).unwrap(),
            Path::new("out/node1-42-3-%p")
        );
        for pattern in ["a%x", "a%"] {
            assert!(
                folder(Some(pattern.as_ref()), &names)
                    .unwrap_err()
                    .to_string()
                    .contains("%%")
            );
        }
    }
}
