//! `gpufl doctor`.

mod engines;
mod host;
mod process;

use std::io::Write;
use std::process::ExitCode;

#[derive(clap::Args)]
#[command(before_help = "Examples:\n  sudo gpufl doctor\n  sudo gpufl doctor --pid 4242")]
pub struct Doctor {
    /// Say whether this process is traced, and if not, why
    #[arg(long, value_name = "N")]
    pid: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Ok,
    /// Profiling works, with something missing.
    Warn,
    Fail,
}

/// What was checked, the verdict, and what was found with its fix.
type Finding = (&'static str, Verdict, String);

fn finding(subject: &'static str, on_error: Verdict, result: anyhow::Result<String>) -> Finding {
    match result {
        Ok(text) => (subject, Verdict::Ok, text),
        Err(error) => (subject, on_error, format!("{error:#}")),
    }
}

impl Doctor {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let findings = match self.pid {
            Some(pid) => process::examine(pid)?,
            None => host::examine(),
        };
        let mut out = std::io::stdout().lock();
        for (subject, verdict, text) in &findings {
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
                .any(|(_, verdict, _)| *verdict == Verdict::Fail),
        )))
    }
}
