//! `gpufl manual`, which packagers run. It is hidden.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap_complete::Shell;

#[derive(clap::Args)]
pub struct Manual {
    /// A prefix's `share` folder, such as /usr/local/share
    #[arg(value_name = "DIR")]
    share: PathBuf,
}

/// Where each shell looks, under `share`.
const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions/gpufl"),
    (Shell::Fish, "fish/vendor_completions.d/gpufl.fish"),
    (Shell::Zsh, "zsh/vendor-completions/_gpufl"),
];

impl Manual {
    pub fn run(self, cli: clap::Command) -> anyhow::Result<ExitCode> {
        let written = self.write(cli);
        written.with_context(|| format!("cannot write to {}", self.share.display()))?;
        Ok(ExitCode::SUCCESS)
    }

    fn write(&self, cli: clap::Command) -> std::io::Result<()> {
        let pages = self.share.join("man/man1");
        std::fs::create_dir_all(&pages)?;
        clap_mangen::generate_to(cli.clone(), pages)?;
        for (shell, place) in COMPLETIONS {
            let (path, mut script) = (self.share.join(place), Vec::new());
            clap_complete::generate(shell, &mut cli.clone(), "gpufl", &mut script);
            std::fs::create_dir_all(path.with_file_name(""))?;
            std::fs::write(path, script)?;
        }
        Ok(())
    }
}
