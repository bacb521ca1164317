//! `gpufl pause` and `gpufl resume`.

use std::process::ExitCode;
use std::time::Duration;

use crate::values;

#[derive(clap::Args)]
#[command(before_help = "Example:\n  sudo gpufl pause --pid 4242 --for 5m")]
pub struct Pause {
    /// Resume by itself after this long
    #[arg(long = "for", value_name = "D", value_parser = values::period)]
    length: Option<Duration>,
    #[command(flatten)]
    scope: Resume,
}

#[derive(clap::Args)]
pub struct Resume {
    /// This process and its descendants [default: every process that has the shim]
    #[arg(long, value_name = "N")]
    pid: Option<u32>,
}

impl Pause {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        gpufl_agent::pause(self.scope.pid, self.length).map(|()| ExitCode::SUCCESS)
    }
}

impl Resume {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        gpufl_agent::resume(self.pid).map(|()| ExitCode::SUCCESS)
    }
}
