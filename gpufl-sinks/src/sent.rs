//! Which samples of a list have been sent. Answers come in any order, so there can be gaps.

use std::ops::Range;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Sent {
    /// Every sample before this was sent or dropped.
    samples_done: usize,
    /// Later ones that were, in order. No two touch.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    ahead: Vec<Range<usize>>,
}

impl Sent {
    pub fn insert(&mut self, samples: Range<usize>) {
        let mut ranges = std::mem::take(&mut self.ahead);
        ranges.push(samples);
        ranges.sort_by_key(|range| range.start);
        for range in ranges {
            match self.ahead.last_mut() {
                None if range.start <= self.samples_done => {
                    self.samples_done = self.samples_done.max(range.end)
                }
                Some(last) if range.start <= last.end => last.end = last.end.max(range.end),
                _ => self.ahead.push(range),
            }
        }
    }

    /// What is left of a list of `len` samples, in order.
    pub fn gaps(&self, len: usize) -> impl Iterator<Item = Range<usize>> {
        let starts = [self.samples_done].into_iter();
        let starts = starts.chain(self.ahead.iter().map(|range| range.end));
        let ends = self.ahead.iter().map(|range| range.start).chain([len]);
        (starts.zip(ends))
            .map(move |(start, end)| start..end.min(len))
            .filter(|gap| !gap.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_close_in_any_order() {
        let mut sent: Sent = serde_json::from_str(r#"{"samples_done": 2}"#).unwrap();
        let mut after = |samples| {
            sent.insert(samples);
            Vec::from_iter(sent.gaps(10).map(|gap| (gap.start, gap.end)))
        };
        assert_eq!(after(7..8), [(2, 7), (8, 10)]);
        assert_eq!(after(4..5), [(2, 4), (5, 7), (8, 10)]);
        assert_eq!(after(5..7), [(2, 4), (8, 10)]);
        assert_eq!(after(2..4), [(8, 10)]);
        assert_eq!(after(8..10), []);
        assert_eq!(
            serde_json::to_string(&sent).unwrap(),
            r#"{"samples_done":10}"#
        );
    }
}
