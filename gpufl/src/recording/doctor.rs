//! `gpufl doctor`.

use std::io::Write;
use std::process::ExitCode;

use gpufl_agent::doctor::{self, Finding, Verdict};

#[derive(clap::Args)]
#[command(before_help = "Examples:\n  sudo gpufl doctor\n  sudo gpufl doctor --pid 4242")]
pub struct Doctor {
    /// Say whether this process is traced, and if not, why
    #[arg(long, value_name = "N")]
    pid: Option<u32>,
}

impl Doctor {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let findings = match self.pid {
            Some(pid) => doctor::examine_process(pid)?,
            None => doctor::examine_host(),
        };
        let mut out = std::io::stdout().lock();
        for Finding {
            subject,
            verdict,
            text,
        } in &findings
        {
            let verdict = match verdict {
                Verdict::Ok => "ok",
                Verdict::Warn => "warn",
                Verdict::Fail => "FAIL",
            };
            writeln!(
                out,
                "{verdict:<5} {subject:<11} {}",
                gpufl_report::plain(text)
            )?;
        }
        Ok(ExitCode::from(u8::from(
            findings
                .iter()
                .any(|finding| finding.verdict == Verdict::Fail),
        )))
    }
}
