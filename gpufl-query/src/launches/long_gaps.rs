//! Keeps what each long gap was charged to, so that slow steps can be explained.

use foldhash::HashMap;
use gpufl_store::{ProcessId, StackId};

use crate::math::intervals::Span;

/// When there are more parts than this, those of the shorter gaps are dropped.
const MAX_PARTS: usize = 1 << 18;

/// The part of a long gap that a thread spent in one stack.
#[derive(Clone, Copy, Debug)]
pub struct IdlePart {
    pub process: ProcessId,
    pub gap: Span,
    pub stack: Option<StackId>,
    /// From the first CPU sample to the last. It is empty for time that no sample explains.
    pub sampled: Span,
    /// The CPU time that those samples stand for. In a gap that is shorter than a sample, it is over `ns`.
    pub cpu_ns: u64,
    pub ns: u64,
}

#[derive(Default)]
pub struct GapLog {
    parts: Vec<IdlePart>,
    /// Where the latest gap has each stack, sampled or not.
    latest: HashMap<(Option<StackId>, bool), usize>,
    min_gap_ns: u64,
}

impl GapLog {
    /// Takes the parts of one gap after another.
    pub fn add(&mut self, part: IdlePart) {
        let is_same_gap = |last: &IdlePart| (last.process, last.gap) == (part.process, part.gap);
        if !self.parts.last().is_some_and(is_same_gap) {
            self.latest = HashMap::default();
            while self.parts.len() >= MAX_PARTS {
                let shortest = self.parts.iter().map(|part| part.gap.ns()).min();
                self.min_gap_ns = shortest.unwrap_or(0).saturating_mul(2);
                self.parts.retain(|part| part.gap.ns() > self.min_gap_ns);
            }
        }
        if part.gap.ns() <= self.min_gap_ns || part.ns == 0 {
            return;
        }
        let key = (part.stack, part.sampled.is_empty());
        let at = *self.latest.entry(key).or_insert(self.parts.len());
        match self.parts.get_mut(at) {
            Some(known) => {
                known.ns += part.ns;
                known.cpu_ns = known.cpu_ns.saturating_add(part.cpu_ns);
                known.sampled = known.sampled.hull(part.sampled);
            }
            None => self.parts.push(part),
        }
    }

    pub(super) fn into_parts(self) -> Vec<IdlePart> {
        self.parts
    }
}
