//! `gpufl env`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use gpufl_abi::control::Settings;
use gpufl_agent::shim;

#[derive(clap::Args)]
#[command(before_help = "Example:\n  eval \"$(gpufl env)\"; python train.py")]
pub struct Env {
    /// Where to put the shim [default: /var/lib/gpufl-shim, or ~/.local/share/gpufl without root]
    #[arg(long, value_name = "DIR", env = "GPUFL_SHIM_DIR")]
    shim_dir: Option<PathBuf>,
}

impl Env {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let install = |folder: PathBuf| shim::install(&folder, Settings::default());
        let path = match self.shim_dir {
            Some(folder) => install(folder)?,
            // This succeeds for anyone once root has put the same shim there.
            None => install(shim::SYSTEM_FOLDER.into())
                .or_else(|error| install(user_folder().context(error)?))?,
        };
        let mut lines = Vec::new();
        for (name, value) in shim::variables(&path, std::env::var_os("LD_PRELOAD").as_deref()) {
            lines.extend(
                [
                    b"export ",
                    name.as_bytes(),
                    b"=",
                    &quoted(value.as_encoded_bytes()),
                    b"\n",
                ]
                .concat(),
            );
        }
        std::io::stdout().write_all(&lines)?;
        Ok(ExitCode::SUCCESS)
    }
}

fn user_folder() -> Option<PathBuf> {
    let data = std::env::var_os("XDG_DATA_HOME")
        .map(PathBuf::from)
        .filter(|folder| folder.is_absolute());
    Some(
        data.or_else(|| Some(std::env::home_dir()?.join(".local/share")))?
            .join("gpufl"),
    )
}

/// One word for a POSIX shell.
fn quoted(text: &[u8]) -> Vec<u8> {
    if text
        .iter()
        .all(|byte| byte.is_ascii_alphanumeric() || b"/._-:+".contains(byte))
    {
        return text.into();
    }
    [
        b"'",
        &text
            .split(|&byte| byte == b'\'')
            .collect::<Vec<_>>()
            .join(&b"'\\''"[..])[..],
        b"'",
    ]
    .concat()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_shell_reads_back_any_path() {
        let text = "/a'b`id`;$HOME\n*";
        let script = format!(
            "printf %s {}",
            String::from_utf8(super::quoted(text.as_bytes())).unwrap()
        );
        assert_eq!(
            std::process::Command::new("sh")
                .args(["-c", &script])
                .output()
                .unwrap()
                .stdout,
            text.as_bytes()
        );
    }
}
