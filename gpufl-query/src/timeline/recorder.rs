//! Keeps single gaps, and the time of collectives, which the sweep otherwise only sums.

use std::collections::BTreeMap;

use foldhash::HashMap;
use gpufl_store::ProcessId;

use crate::math::intervals::{Span, Spans};
use crate::math::sums::total;
use crate::source::Origin;

/// The part of a gap that has one cause and one stack.
#[derive(Clone, Copy, Debug)]
pub struct GapPart {
    pub gap: Span,
    pub origin: Origin,
    /// The label of its cause.
    pub cause: &'static str,
    pub ns: u64,
}

/// What a sweep is asked to keep, and what it has kept.
#[derive(Clone, Debug, Default)]
pub struct Recorder {
    /// The times in which the gaps of each process are kept.
    pub wanted: HashMap<ProcessId, Spans>,
    /// The parts of one gap follow one another.
    pub parts: Vec<GapPart>,
    /// For some processes, the time of the collectives that began between each key and the next.
    collectives: HashMap<ProcessId, BTreeMap<i64, u64>>,
}

impl Recorder {
    pub fn add_part(&mut self, part: GapPart) {
        let wanted = self.wanted.get(&part.origin.process);
        if part.ns > 0 && wanted.is_some_and(|spans| spans.touches(part.gap)) {
            self.parts.push(part);
        }
    }

    /// Asks for the time that a process spends in collectives during `span`.
    pub fn watch_collectives(&mut self, process: ProcessId, span: Span) {
        let edges = self.collectives.entry(process).or_default();
        edges.extend([(span.start, 0), (span.end, 0)]);
    }

    pub fn add_collective(&mut self, process: ProcessId, span: Span) {
        let edges = self.collectives.get_mut(&process);
        if let Some((_, ns)) = edges.and_then(|it| it.range_mut(..=span.start).next_back()) {
            *ns = ns.saturating_add(span.ns());
        }
    }

    /// The answer to [`Self::watch_collectives`].
    pub fn collective_ns(&self, process: ProcessId, span: Span) -> u64 {
        let edges = self.collectives.get(&process).filter(|_| !span.is_empty());
        let inside = edges
            .into_iter()
            .flat_map(|it| it.range(span.start..span.end));
        total(inside.map(|(_, ns)| *ns))
    }
}
