//! Keeps what a shim's governor says, and finds the times of its windows.

use std::collections::BTreeMap;
use std::ops::Range;

use gpufl_abi::batch::{Governed, Thinning};
use gpufl_abi::control::Tracing;

use super::Shared;
use super::launches::Site;
use super::process::Process;
use crate::clock::SECOND;

/// The state of coverage while only windows are traced. Each has a row of its own besides.
pub const SAMPLED: &str = "sampled";
const WINDOW: &str = "window";
/// How long a window waits for its last record.
const WINDOW_TIMEOUT: u64 = 2 * SECOND;
const MAX_WINDOWS: usize = 1024;

pub fn state_name(state: Tracing, governed: Governed) -> &'static str {
    match state {
        Tracing::Traced if governed.thinning == Thinning::Windows as u8 => SAMPLED,
        other => other.name(),
    }
}

#[derive(Default)]
pub struct Thinned {
    /// What the shim last said.
    pub governed: Governed,
    /// The part of the process's GPU time that is weighted.
    pub estimated_ns: u64,
    /// The GPU's time in each window, and when its last record came.
    windows: BTreeMap<u32, (Range<u64>, u64)>,
    warned: bool,
}

impl Thinned {
    /// Learns from an operation that is being stored.
    pub fn note(&mut self, site: &Site, span: Range<u64>, now: u64) {
        if site.weight > 1 {
            if self.windows.len() >= MAX_WINDOWS {
                self.windows.pop_first();
            }
            let (window, heard) = self.windows.entry(site.window).or_insert((span.clone(), 0));
            *window = window.start.min(span.start)..window.end.max(span.end);
            *heard = now;
        }
    }
}

impl Process {
    pub(super) fn governed(&mut self, governed: Governed) {
        self.thinned.governed = governed;
        if governed.over_budget != 0 && !std::mem::replace(&mut self.thinned.warned, true) {
            tracing::warn!(
                "--max-overhead cannot be held for process {}: tracing costs it about {:.1}%. \
                 See `gpufl doctor --pid {0}`",
                self.row.pid,
                f64::from(governed.overhead_ppm) / 1e4
            );
        }
    }

    /// Stores the windows that have had no record for a while by `now`.
    pub(super) fn store_windows(&mut self, now: u64, shared: &mut Shared) {
        let windows = &mut self.thinned.windows;
        for (_, (span, _)) in windows.extract_if(.., |_, (_, heard)| *heard + WINDOW_TIMEOUT <= now)
        {
            shared.writer.push(&gpufl_store::Coverage {
                start: shared.epoch.timestamp(span.start),
                duration_ns: span.end - span.start,
                state: WINDOW,
                detail: None,
                process: &self.row,
            });
        }
    }
}
