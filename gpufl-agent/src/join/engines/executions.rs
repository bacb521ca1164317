//! Which stacks each kernel's recent GPU time belongs to. A sample names only its function, so this
//! is how it finds a stack.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use gpufl_store::{Attribution, Stack, StackId};

use super::function::Function;
use crate::clock::{MILLISECOND, SECOND};
use crate::join::launches::Site;

const BUCKET: u64 = 250 * MILLISECOND;
/// How long a bucket is kept. Samples must have looked for their kernels by then.
const RETENTION: u64 = 6 * SECOND;
/// Of a longer kernel, only the end is remembered.
const MAX_DURATION: u64 = 60 * SECOND;
const ENTRY_BYTES: usize = 256;

/// Where launches came from.
#[derive(Clone)]
pub struct Origin {
    pub stack: Stack,
    pub ranges: Option<Arc<str>>,
    pub attribution: Attribution,
}

impl Origin {
    pub fn new(stack: &Stack, site: Option<&Site>) -> Self {
        Self {
            stack: stack.clone(),
            ranges: site.and_then(|site| site.ranges.clone()),
            attribution: site.map_or(Attribution::None, |site| site.attribution),
        }
    }
}

/// A stack and a range path.
type OriginKey = (StackId, Option<Arc<str>>);

/// One kernel's GPU time.
#[derive(Default)]
pub struct Shares {
    /// All of it, with that of launches which are left out of the recording.
    pub total_ns: u64,
    pub origins: BTreeMap<OriginKey, (Origin, u64)>,
}

impl Shares {
    pub fn add(&mut self, origin: &Origin, ns: u64) {
        let key = (origin.stack.id(), origin.ranges.clone());
        let (known, sum) = self
            .origins
            .entry(key)
            .or_insert_with(|| (origin.clone(), 0));
        *sum = sum.saturating_add(ns);
        if origin.attribution != Attribution::Exact {
            known.attribution = origin.attribution;
        }
    }

    fn entries(&self) -> usize {
        1 + self.origins.len()
    }
}

#[derive(Default)]
pub struct Executions {
    /// By buckets of time.
    kernels: BTreeMap<Function, BTreeMap<u64, Shares>>,
    bytes: usize,
}

impl Executions {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds an execution to its kernel's total, or else to an origin's share of that.
    pub fn add(
        &mut self,
        function: Function,
        (start, duration): (u64, u64),
        origin: Option<Origin>,
    ) {
        let buckets = self.kernels.entry(function).or_insert_with_key(|function| {
            self.bytes += function.bytes();
            BTreeMap::new()
        });
        let end = start + duration.max(1);
        for bucket in start.max(end.saturating_sub(MAX_DURATION)) / BUCKET..end.div_ceil(BUCKET) {
            let ns = end.min((bucket + 1) * BUCKET) - start.max(bucket * BUCKET);
            let before = buckets.get(&bucket).map_or(0, Shares::entries);
            let shares = buckets.entry(bucket).or_default();
            match &origin {
                Some(origin) => shares.add(origin, ns),
                None => shares.total_ns = shares.total_ns.saturating_add(ns),
            }
            self.bytes += (shares.entries() - before) * ENTRY_BYTES;
        }
    }

    /// The shares in the buckets that touch `time`, if the kernel ran then.
    pub fn shares(&self, function: &Function, time: RangeInclusive<u64>) -> Option<Shares> {
        let mut sum = Shares::default();
        for (_, shares) in self
            .kernels
            .get(function)?
            .range(time.start() / BUCKET..=time.end() / BUCKET)
        {
            sum.total_ns = sum.total_ns.saturating_add(shares.total_ns);
            shares
                .origins
                .values()
                .for_each(|(origin, ns)| sum.add(origin, *ns));
        }
        (sum.total_ns != 0).then_some(sum)
    }

    /// Each kernel keeps its last bucket, for samples taken between windows.
    pub fn forget_old(&mut self, now: u64) {
        for buckets in self.kernels.values_mut() {
            while buckets.len() > 1
                && let Some(oldest) = buckets
                    .first_entry()
                    .filter(|oldest| oldest.key() * BUCKET + RETENTION < now)
            {
                self.bytes -= oldest.remove().entries() * ENTRY_BYTES;
            }
        }
    }
}
