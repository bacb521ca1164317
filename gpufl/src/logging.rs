//! Everything that is not a result goes to stderr, as plain text.

use std::fmt::{self, Write as _};
use std::io::Write as _;

use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;

/// `GPUFL_LOG` sets the level of gpufl's own messages. Libraries' stay quiet, since at their lower
/// levels they print requests with their credentials.
pub fn start() {
    let level = std::env::var("GPUFL_LOG")
        .ok()
        .and_then(|level| level.parse().ok())
        .unwrap_or(LevelFilter::INFO);
    let filter = Targets::new()
        .with_target("gpufl", level)
        .with_default(LevelFilter::ERROR);
    let layer = tracing_subscriber::fmt::layer()
        .event_format(Line)
        .with_writer(std::io::stderr)
        .log_internal_errors(false);
    tracing_subscriber::registry()
        .with(layer)
        .with(filter)
        .init();
}

/// Prints a message of several lines. A closed stderr is no reason to stop.
pub fn say(message: &str) {
    let _ = writeln!(std::io::stderr(), "gpufl: {}", plain(message));
}

/// Spells out control characters other than newlines, since names come from profiled programs.
pub fn plain(text: &str) -> String {
    text.split('\n')
        .map(gpufl_report::plain)
        .collect::<Vec<_>>()
        .join("\n")
}

struct Line;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static>
    FormatEvent<S, N> for Line
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut text = String::new();
        match *event.metadata().level() {
            Level::INFO => {}
            Level::WARN => text.push_str("warning: "),
            level => write!(text, "{}: ", level.as_str().to_lowercase())?,
        }
        context.format_fields(Writer::new(&mut text), event)?;
        writeln!(writer, "gpufl: {}", gpufl_report::plain(&text))
    }
}
