//! Queries over gpufl's store, and their renderings.
//!
//! `source` applies a [`Selection`] to a store. `gather` reads its events once and sums them by call
//! site, while `timeline` sweeps them for busy and idle time. From those sums come [`profile`]s, the
//! report (`analysis`, `findings`) and `diff`. `outline` arranges a report, and `render` prints it.

mod analysis;
pub mod command;
mod diff;
mod error;
mod export;
mod findings;
mod frames;
mod gather;
mod inside;
mod math;
mod outline;
mod profile;
mod render;
mod selection;
mod source;
mod timeline;
mod top;
mod words;

use std::io;
use std::path::Path;

pub use crate::error::Error;
pub use crate::frames::View;
pub use crate::profile::{Profile, Query, Sample, profile};
pub use crate::selection::{Match, Selection};
pub use crate::words::escape::plain;
pub use crate::words::time::{Moment, length as parse_length};

/// A few lines on the recording in `dir`, made to fit stderr: its totals, findings and top source
/// lines, why any process was not traced, and what was lost.
pub fn summary(dir: &Path) -> Result<String, Error> {
    let mut source = source::Source::open(&[dir.into()], &Selection::default())?;
    source.shows_progress = true;
    let analysis = analysis::Analysis::new(source, &[])?;
    let title = &analysis.source.title;
    let document = outline::summary(&analysis.report(View::Default, 0), title);
    let text = render::text::render(&document, command::output::screen_of(Some(io::stderr())));
    Ok(format!(
        "{text}\nFor the rest: gpufl report {}\n",
        words::escape::shell(title)
    ))
}

/// Property tests run the same cases every time.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
