//! Which thread was inside PyTorch's `backward()` at which time. Work on the autograd threads is
//! shown under that thread's stack.
//!
//! An entry to `backward()` arrives at once, from a probe, but calls arrive later, in batches. So
//! recent entries are kept, and each lookup gives the time of the call.

use std::collections::VecDeque;
use std::ops::Range;

use super::launches::Site;
use crate::clock::SECOND;

/// How late a call may come.
const RETENTION: u64 = 3 * SECOND;
const MAX_ENTRIES: usize = 8192;
/// How far back a caller is looked for.
const MAX_CALLERS: usize = 64;

struct Entry {
    site: Site,
    /// When its thread was first seen elsewhere. Nothing reports the end of `backward()`.
    left: u64,
}

#[derive(Default)]
pub struct Backward {
    /// Oldest first.
    entries: VecDeque<Entry>,
}

impl Backward {
    pub fn enter(&mut self, site: Site) {
        self.leave(site.tid, site.time);
        let expired = self.before(site.time.saturating_sub(RETENTION)).start;
        let excess = (self.entries.len() + 1).saturating_sub(MAX_ENTRIES);
        self.entries.drain(..expired.max(excess));
        let left = u64::MAX;
        self.entries.push_back(Entry { site, left });
    }

    /// The thread was outside `backward()` at `time`.
    pub fn leave(&mut self, tid: u32, time: u64) {
        let earlier = self.before(time);
        if let Some(entry) = self
            .entries
            .range_mut(earlier)
            .rfind(|it| it.site.tid == tid)
        {
            entry.left = entry.left.min(time);
        }
    }

    /// The latest caller that was inside at `time`, and whether another caller with a different
    /// stack was inside too.
    pub fn caller_at(&self, time: u64) -> Option<(&Site, bool)> {
        let earlier = self.entries.range(self.before(time)).rev();
        let mut inside = earlier.filter(|it| it.left > time).map(|it| &it.site);
        let caller = inside.next()?;
        let is_alternative = |other: &Site| {
            other.stack.id() != caller.stack.id() && other.time + SECOND > caller.time
        };
        Some((caller, inside.any(is_alternative)))
    }

    /// The last entries that were made by `time`.
    fn before(&self, time: u64) -> Range<usize> {
        let end = self.entries.partition_point(|it| it.site.time <= time);
        end.saturating_sub(MAX_CALLERS)..end
    }
}
