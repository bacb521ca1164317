//! Spans of time, their unions, and sums in buckets of equal length.

/// The time from `start` up to `end`, in nanoseconds since the epoch. It is empty when reversed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span {
    /// The first instant in it.
    pub start: i64,
    /// The first instant after it.
    pub end: i64,
}

impl Default for Span {
    /// The empty span that any [`Span::hull`] replaces.
    fn default() -> Self {
        Self::new(i64::MAX, i64::MIN)
    }
}

impl Span {
    pub(crate) const ALL: Self = Self::new(i64::MIN, i64::MAX);

    pub(crate) const fn new(start: i64, end: i64) -> Self {
        Self { start, end }
    }

    /// The span of `ns` from `start`.
    #[inline]
    pub fn lasting(start: i64, ns: u64) -> Self {
        Self::new(start, start.saturating_add_unsigned(ns))
    }

    #[inline]
    pub(crate) fn ns(self) -> u64 {
        if self.is_empty() {
            0
        } else {
            self.end.abs_diff(self.start)
        }
    }

    /// Whether it holds no instant.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.end <= self.start
    }

    #[inline]
    pub(crate) fn contains(self, time: i64) -> bool {
        self.start <= time && time < self.end
    }

    /// The part that is also in `other`.
    #[inline]
    pub(crate) fn intersect(self, other: Self) -> Self {
        Self::new(self.start.max(other.start), self.end.min(other.end))
    }

    /// The least span that holds both.
    #[inline]
    pub(crate) fn hull(self, other: Self) -> Self {
        Self::new(self.start.min(other.start), self.end.max(other.end))
    }
}

/// A union of spans, kept sorted and disjoint.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Spans(Vec<Span>);

impl FromIterator<Span> for Spans {
    fn from_iter<I: IntoIterator<Item = Span>>(spans: I) -> Self {
        let mut union = Self::default();
        spans.into_iter().for_each(|span| union.insert(span));
        union
    }
}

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
        let parts = self.0[from..]
            .iter()
            .map(move |known| known.intersect(span));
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
pub struct UnionLength {
    /// The latest end so far.
    pub end: i64,
    pub ns: u64,
}

impl Default for UnionLength {
    fn default() -> Self {
        Self {
            end: i64::MIN,
            ns: 0,
        }
    }
}

impl UnionLength {
    /// Adds a span, and gives the part that is new.
    #[inline]
    pub fn add(&mut self, span: Span) -> Span {
        let new = Span::new(span.start.max(self.end), span.end);
        self.ns += new.ns();
        self.end = self.end.max(span.end);
        new
    }
}

/// The most buckets in a time range, which is the number of points in a chart.
const MAX_BUCKETS: u64 = 120;

/// Nanoseconds in each of the equal buckets of a time range.
#[derive(Clone, Debug, Default)]
pub struct Buckets {
    time_range: Span,
    bucket_ns: u64,
    pub ns: Vec<u64>,
    /// The bucket that was last added to, and its index.
    current: (Span, usize),
}

impl Buckets {
    /// Empty buckets, none shorter than `min_ns`.
    pub fn new(time_range: Span, min_ns: u64) -> Self {
        let bucket_ns = time_range.ns().div_ceil(MAX_BUCKETS).max(min_ns).max(1);
        let ns = vec![0; time_range.ns().div_ceil(bucket_ns) as usize];
        Self {
            time_range,
            bucket_ns,
            ns,
            current: Default::default(),
        }
    }

    pub fn bucket_ns(&self) -> u64 {
        self.bucket_ns
    }

    /// The index of the bucket that holds `time`.
    pub fn index(&self, time: i64) -> Option<usize> {
        self.time_range
            .contains(time)
            .then(|| (time.abs_diff(self.time_range.start) / self.bucket_ns) as usize)
    }

    pub fn span(&self, index: usize) -> Span {
        let start = self
            .time_range
            .start
            .saturating_add_unsigned(index as u64 * self.bucket_ns);
        Span::lasting(start, self.bucket_ns).intersect(self.time_range)
    }

    /// Adds to each bucket the part of `span` that lies in it.
    #[inline]
    pub fn add(&mut self, span: Span) {
        let mut rest = span.intersect(self.time_range);
        while !rest.is_empty() {
            if !self.current.0.contains(rest.start) {
                let Some(index) = self.index(rest.start) else {
                    return;
                };
                self.current = (self.span(index), index);
            }
            let (bucket, index) = self.current;
            self.ns[index] += rest.intersect(bucket).ns();
            rest.start = bucket.end;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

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
            let (mut cover, mut buckets) = (UnionLength::default(), Buckets::new(probe, 7));
            spans.iter().for_each(|span| buckets.add(cover.add(*span)));
            prop_assert_eq!(cover.ns, union.ns_inside(Span::ALL));
            for (index, ns) in buckets.ns.iter().enumerate() {
                prop_assert_eq!(*ns, union.ns_inside(buckets.span(index)));
            }
            prop_assert_eq!(buckets.ns.iter().sum::<u64>(), expected);
        }
    }
}
