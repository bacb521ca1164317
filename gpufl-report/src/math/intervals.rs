//! Stretches of time, their unions, and sums over equal steps.

/// The time from `start` up to `end`, in nanoseconds since the epoch. It is empty when reversed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span {
    pub start: i64,
    pub end: i64,
}

impl Default for Span {
    /// The empty span that any [`Span::hull`] replaces.
    fn default() -> Self {
        Self::new(i64::MAX, i64::MIN)
    }
}

impl Span {
    pub const ALL: Self = Self::new(i64::MIN, i64::MAX);

    pub const fn new(start: i64, end: i64) -> Self {
        Self { start, end }
    }

    #[inline]
    pub fn lasting(start: i64, ns: u64) -> Self {
        Self::new(start, start.saturating_add_unsigned(ns))
    }

    #[inline]
    pub fn ns(self) -> u64 {
        if self.is_empty() {
            0
        } else {
            self.end.abs_diff(self.start)
        }
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.end <= self.start
    }

    #[inline]
    pub fn contains(self, time: i64) -> bool {
        self.start <= time && time < self.end
    }

    /// The part that is also in `other`.
    #[inline]
    pub fn within(self, other: Self) -> Self {
        Self::new(self.start.max(other.start), self.end.min(other.end))
    }

    /// The least span that holds both.
    #[inline]
    pub fn hull(self, other: Self) -> Self {
        Self::new(self.start.min(other.start), self.end.max(other.end))
    }
}

/// A union of spans, kept sorted and disjoint.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Spans(Vec<Span>);

impl Spans {
    /// Adds a span. This is quick when spans come roughly in order.
    pub fn insert(&mut self, span: Span) {
        if span.is_empty() {
            return;
        }
        let from = self.0.partition_point(|known| known.end < span.start);
        let to = self.0.partition_point(|known| known.start <= span.end);
        let merged = self.0[from..to].iter().copied().fold(span, Span::hull);
        self.0.splice(from..to, [merged]);
    }

    /// The parts of `span` that are in the union.
    #[inline]
    pub fn inside(&self, span: Span) -> impl Iterator<Item = Span> + Clone {
        let from = self.0.partition_point(|known| known.end <= span.start);
        let parts = self.0[from..].iter().map(move |known| known.within(span));
        parts.take_while(|part| !part.is_empty())
    }

    /// The parts of `span` that are not.
    pub fn outside(&self, span: Span) -> Vec<Span> {
        let mut at = span.start;
        let edges = self.inside(span).chain([Span::new(span.end, span.end)]);
        let holes = edges.map(|part| Span::new(std::mem::replace(&mut at, part.end), part.start));
        holes.filter(|hole| !hole.is_empty()).collect()
    }

    /// How much of `span` is in the union.
    pub fn ns_inside(&self, span: Span) -> u64 {
        self.inside(span).map(Span::ns).sum()
    }

    /// Whether any of `span` is in the union.
    #[inline]
    pub fn touches(&self, span: Span) -> bool {
        self.inside(span).next().is_some()
    }

    /// Where the last span ends.
    pub fn end(&self) -> i64 {
        self.0.last().map_or(i64::MIN, |span| span.end)
    }
}

/// The length of a union of spans that come in order of start, in constant memory.
#[derive(Clone, Copy, Debug)]
pub struct Cover {
    /// The latest end so far.
    pub reach: i64,
    pub ns: u64,
}

impl Default for Cover {
    fn default() -> Self {
        Self {
            reach: i64::MIN,
            ns: 0,
        }
    }
}

impl Cover {
    /// Adds a span, and gives the part that is new.
    #[inline]
    pub fn add(&mut self, span: Span) -> Span {
        let new = Span::new(span.start.max(self.reach), span.end);
        self.ns += new.ns();
        self.reach = self.reach.max(span.end);
        new
    }
}

/// Nanoseconds in each of the equal steps of a window.
#[derive(Clone, Debug, Default)]
pub struct Steps {
    window: Span,
    step_ns: u64,
    pub ns: Vec<u64>,
    /// The step that was last added to, and its index.
    current: (Span, usize),
}

impl Steps {
    /// At most `count` steps, none shorter than `least_ns`.
    pub fn new(window: Span, count: u64, least_ns: u64) -> Self {
        let step_ns = window.ns().div_ceil(count).max(least_ns).max(1);
        let ns = vec![0; window.ns().div_ceil(step_ns) as usize];
        Self {
            window,
            step_ns,
            ns,
            current: Default::default(),
        }
    }

    pub fn step_ns(&self) -> u64 {
        self.step_ns
    }

    /// The index of the step that holds `time`.
    pub fn index(&self, time: i64) -> Option<usize> {
        self.window
            .contains(time)
            .then(|| (time.abs_diff(self.window.start) / self.step_ns) as usize)
    }

    pub fn span(&self, index: usize) -> Span {
        let start = self
            .window
            .start
            .saturating_add_unsigned(index as u64 * self.step_ns);
        Span::lasting(start, self.step_ns).within(self.window)
    }

    /// Adds to each step the part of `span` that lies in it.
    #[inline]
    pub fn add(&mut self, span: Span) {
        let mut rest = span.within(self.window);
        while !rest.is_empty() {
            if !self.current.0.contains(rest.start) {
                let Some(index) = self.index(rest.start) else {
                    return;
                };
                self.current = (self.span(index), index);
            }
            let (step, index) = self.current;
            self.ns[index] += rest.within(step).ns();
            rest.start = step.end;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn unions_agree_with_counting_each_instant(
            raw in prop::collection::vec((0i64..100, 0u64..12), 0..20),
            probe in (0i64..100, 0u64..60),
        ) {
            let mut spans: Vec<_> = raw.iter().map(|&(at, ns)| Span::lasting(at, ns)).collect();
            let probe = Span::lasting(probe.0, probe.1);
            let covered = |time: &i64| raw.iter().any(|&(at, ns)| Span::lasting(at, ns).contains(*time));
            let expected = (probe.start..probe.end).filter(covered).count() as u64;

            let mut union = Spans::default();
            spans.iter().for_each(|span| union.insert(*span));
            prop_assert_eq!(union.ns_inside(probe), expected);
            let holes: u64 = union.outside(probe).iter().map(|hole| hole.ns()).sum();
            prop_assert_eq!(holes, probe.ns() - expected);

            spans.sort();
            let (mut cover, mut steps) = (Cover::default(), Steps::new(probe, 7, 1));
            spans.iter().for_each(|span| steps.add(cover.add(*span)));
            prop_assert_eq!(cover.ns, union.ns_inside(Span::ALL));
            for (index, ns) in steps.ns.iter().enumerate() {
                prop_assert_eq!(*ns, union.ns_inside(steps.span(index)));
            }
            prop_assert_eq!(steps.ns.iter().sum::<u64>(), expected);
        }
    }
}
