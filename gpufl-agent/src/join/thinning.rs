//! Makes up for what a shim's governor left out: stacks for kernels that came without, and the
//! times of windows.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;

use foldhash::HashMap;
use gpufl_abi::batch::{self, Governed, Thinning};
use gpufl_abi::call::Kind;
use gpufl_abi::control::Tracing;
use gpufl_store::Attribution;

use super::Shared;
use super::launches::{Launch, Site};
use super::operation::{KernelName, Operation, Work};
use super::process::Process;
use crate::clock::SECOND;

/// The state of coverage while only windows are traced. Each has a row of its own besides.
pub const SAMPLED: &str = "sampled";
const WINDOW: &str = "window";
/// How long a kernel waits for a stack to borrow, and a window for its last record.
const PATIENCE: u64 = 2 * SECOND;
const MAX_LENDERS: usize = 16_384;
const MAX_WAITING: usize = 16_384;
const MAX_WINDOWS: usize = 1024;
/// Durations are alike if they agree in this many leading bits, and so within 25%.
const DURATION_BITS: u32 = 3;

pub fn state_name(state: Tracing, governed: Governed) -> &'static str {
    match state {
        Tracing::Traced if governed.thinning == Thinning::Windows as u8 => SAMPLED,
        other => other.name(),
    }
}

/// What two executions have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Likeness {
    /// The address of the name, which a lender keeps alive.
    kernel: usize,
    shape: Option<([u32; 3], [u32; 3], u32)>,
    duration: Option<u64>,
}

impl Likeness {
    /// The closest first.
    fn all(kernel: &batch::Kernel, name: &Rc<KernelName>) -> [Self; 3] {
        let duration = (kernel.execution.end_ns).saturating_sub(kernel.execution.start_ns);
        let noise = (u64::BITS - duration.leading_zeros()).saturating_sub(DURATION_BITS);
        let shape = Some((kernel.grid, kernel.block, kernel.execution.stream));
        [
            (shape, Some(duration >> noise << noise)),
            (shape, None),
            (None, None),
        ]
        .map(|(shape, duration)| Self {
            kernel: Rc::as_ptr(name).addr(),
            shape,
            duration,
        })
    }
}

#[derive(Default)]
pub struct Thinned {
    /// What the shim last said.
    pub governed: Governed,
    /// The part of the process's GPU time that is weighted, or has a borrowed stack.
    pub estimated_ns: u64,
    /// The latest stack that was taken. It is lent until the next, for a run of launches whose
    /// length does not depend on its caller, so each caller gets its share.
    lenders: HashMap<Likeness, (Site, Rc<KernelName>)>,
    /// Kernels that had no lender yet, and when they came.
    waiting: VecDeque<(Operation, u64)>,
    /// The GPU's time in each window, and when its last record came.
    windows: BTreeMap<u32, (Range<u64>, u64)>,
    warned: bool,
}

impl Thinned {
    /// Learns from an operation that is being stored.
    pub fn note(&mut self, operation: &Operation, site: &Site, span: Range<u64>, now: u64) {
        if site.weight > 1 {
            if self.windows.len() >= MAX_WINDOWS {
                self.windows.pop_first();
            }
            let (window, heard) = self.windows.entry(site.window).or_insert((span.clone(), 0));
            *window = window.start.min(span.start)..window.end.max(span.end);
            *heard = now;
        } else if let Work::Kernel(kernel, name) = &operation.work
            && self.governed.thinning == Thinning::Stacks as u8
            && kernel.execution.graph == 0
            && !site.is_borrowed
        {
            if self.lenders.len() >= MAX_LENDERS {
                self.lenders.clear();
            }
            for likeness in Likeness::all(kernel, name) {
                self.lenders.insert(likeness, (site.clone(), name.clone()));
            }
        }
    }

    fn borrow(&self, operation: &Operation) -> Option<Launch> {
        let Work::Kernel(kernel, name) = &operation.work else {
            return None;
        };
        let likenesses = Likeness::all(kernel, name);
        let (site, _) = likenesses.iter().find_map(|like| self.lenders.get(like))?;
        let site = Site {
            attribution: match site.attribution {
                Attribution::None => Attribution::None,
                _ => Attribution::Inferred,
            },
            is_borrowed: true,
            ..site.clone()
        };
        Some(Launch {
            kind: Kind::Launch,
            site: Some(Rc::new(site)),
            own_bytes: 0,
        })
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

    /// Takes a kernel whose launch was not reported.
    pub(super) fn stackless(&mut self, operation: Operation, shared: &mut Shared) {
        match self.thinned.borrow(&operation) {
            None if self.thinned.waiting.len() < MAX_WAITING => {
                self.thinned.waiting.push_back((operation, shared.now))
            }
            launch => self.store_operation(&operation, launch, shared),
        }
    }

    /// Stores what has waited long enough by `now`.
    pub(super) fn settle_thinned(&mut self, now: u64, shared: &mut Shared) {
        for (operation, came) in std::mem::take(&mut self.thinned.waiting) {
            match self.thinned.borrow(&operation) {
                None if came + PATIENCE > now => self.thinned.waiting.push_back((operation, came)),
                launch => self.store_operation(&operation, launch, shared),
            }
        }
        let windows = &mut self.thinned.windows;
        for (_, (span, _)) in windows.extract_if(.., |_, (_, heard)| *heard + PATIENCE <= now) {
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
