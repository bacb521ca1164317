//! The time in which each call site's collectives ran and their process computed nothing.

use foldhash::HashMap;

use crate::math::intervals::Span;
use crate::source::Origin;

/// For one process on one GPU. Kernels must come in order of start.
#[derive(Debug, Default)]
pub struct Exposure {
    /// By origin, without its range.
    pub ns: HashMap<Origin, u64>,
    /// The exposed parts that a later kernel may still hide. They are disjoint.
    open: Vec<(Span, Origin)>,
}

impl Exposure {
    /// `new` is the part that no earlier collective covers. Earlier compute lasts until `compute_end`.
    pub fn add_collective(&mut self, origin: Origin, start: i64, new: Span, compute_end: i64) {
        let origin = Origin {
            range: None,
            ..origin
        };
        let part = new.intersect(Span::new(compute_end, i64::MAX));
        *self.ns.entry(origin).or_default() += part.ns();
        self.open.retain(|(open, _)| open.end > start);
        self.open.push((part, origin));
    }

    /// `new` is the part that no earlier compute covers.
    #[inline]
    pub fn add_compute(&mut self, new: Span) {
        for (part, origin) in self.open.iter().filter(|(part, _)| part.end > new.start) {
            if let Some(ns) = self.ns.get_mut(origin) {
                *ns -= part.intersect(new).ns();
            }
        }
    }
}
