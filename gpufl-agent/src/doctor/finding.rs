//! The result of one check.

/// How a check came out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Nothing is wrong.
    Ok,
    /// Profiling works, with something missing.
    Warn,
    /// Profiling does not work.
    Fail,
}

/// The result of one check.
#[derive(Clone, Debug)]
pub struct Finding {
    /// What was checked.
    pub subject: &'static str,
    /// How it came out.
    pub verdict: Verdict,
    /// What was found, with its fix. It may quote a process, so escape it before printing.
    pub text: String,
}

pub fn finding(
    subject: &'static str,
    on_error: Verdict,
    result: anyhow::Result<String>,
) -> Finding {
    let (verdict, text) = match result {
        Ok(text) => (Verdict::Ok, text),
        Err(error) => (on_error, format!("{error:#}")),
    };
    Finding {
        subject,
        verdict,
        text,
    }
}
