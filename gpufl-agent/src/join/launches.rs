//! Calls that wait for the GPU's records, by their correlation ids.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use gpufl_abi::call::Kind;
use gpufl_store::{Attribution, Stack};

/// A call that has had a record may have more: a graph's later kernels, or the parts of a copy.
/// This many are kept for that. The GPU's queues hold far fewer.
const MAX_MATCHED: usize = 16_384;
const RECENT: usize = 31;
/// A B-tree is about half empty when its keys come in order.
const ENTRY_BYTES: usize = 2 * size_of::<(u64, Launch)>() + size_of::<([usize; 4], Site)>();

/// Where and when a call was made.
#[derive(Clone, Debug)]
pub struct Site {
    pub time: u64,
    pub tid: u32,
    pub stack: Stack,
    pub attribution: Attribution,
    pub ranges: Option<Arc<str>>,
    /// How many calls it stands for.
    pub weight: u16,
    /// The number of its window, if it has a weight.
    pub window: u32,
    /// The autograd node that it evaluates, or zero.
    pub autograd_node: u32,
}

#[derive(Clone, Debug)]
pub struct Launch {
    pub kind: Kind,
    /// The index of its driver function.
    pub api: u16,
    /// It is `None` for a call whose work is to be left out.
    pub site: Option<Rc<Site>>,
    /// The size of a stack that was built for this call. It counts against the process's memory,
    /// because the call keeps the stack alive after the cache has dropped it.
    pub own_bytes: u32,
}

#[derive(Default)]
pub struct Launches {
    /// The calls that have had no record yet.
    pending: BTreeMap<u64, Launch>,
    matched: BTreeMap<u64, Launch>,
    /// A direct-mapped cache of `matched`. A graph's many records come close together.
    recent: [Option<(u64, Launch)>; RECENT],
    own_bytes: usize,
    latest: Option<u64>,
}

impl Launches {
    /// Widens the shim's 32-bit id to the 64-bit one nearest to the latest call's, so that ids never repeat.
    pub fn widen(&mut self, correlation: u32) -> u64 {
        let latest = *self.latest.get_or_insert(1 << 62 | u64::from(correlation));
        latest.wrapping_add_signed((correlation.wrapping_sub(latest as u32) as i32).into())
    }

    /// Returns the launch that it displaced, which will now never be matched.
    pub fn add(&mut self, id: u64, launch: Launch) -> Option<Launch> {
        self.latest = Some(id);
        self.recent[id as usize % RECENT].take_if(|(last, _)| *last == id);
        self.own_bytes += launch.own_bytes as usize;
        let displaced = self.pending.insert(id, launch);
        self.release(displaced)
    }

    /// The call that a record belongs to. A plain launch is removed once its kernel has come.
    pub fn find(&mut self, id: u64, is_kernel: bool) -> Option<Launch> {
        let recent = &mut self.recent[id as usize % RECENT];
        if let Some((_, launch)) = recent.as_ref().filter(|(last, _)| *last == id) {
            return Some(launch.clone());
        }
        let Some(launch) = self.pending.remove(&id) else {
            let launch = self.matched.get(&id)?;
            return Some(recent.insert((id, launch.clone())).1.clone());
        };
        match launch.kind {
            Kind::Launch if is_kernel => self.own_bytes -= launch.own_bytes as usize,
            // Loading a kernel's module can copy memory, under the launch's id.
            Kind::Launch => drop(self.pending.insert(id, launch.clone())),
            _ => {
                let displaced = self.matched.insert(id, launch.clone());
                let oldest = (self.matched.len() > MAX_MATCHED)
                    .then(|| self.matched.pop_first())
                    .flatten();
                self.release(displaced.or(oldest.map(|(_, launch)| launch)));
            }
        }
        Some(launch)
    }

    /// The last graph launch that was made before `time`, marked as a guess.
    pub fn infer_graph_launch(&mut self, time: u64) -> Option<Launch> {
        const SEARCH_DEPTH: usize = 4096;
        let fits = |(_, launch): &(&u64, &Launch)| {
            launch.kind == Kind::GraphLaunch
                && launch.site.as_ref().is_some_and(|site| site.time <= time)
        };
        let candidates = [&self.pending, &self.matched]
            .map(|launches| launches.iter().rev().take(SEARCH_DEPTH).find(fits));
        let id = candidates.into_iter().flatten().map(|(id, _)| *id).max()?;
        let mut launch = self.find(id, false)?;
        Rc::make_mut(launch.site.as_mut()?).attribution = Attribution::Inferred;
        Some(launch)
    }

    fn release(&mut self, launch: Option<Launch>) -> Option<Launch> {
        launch.inspect(|launch| self.own_bytes -= launch.own_bytes as usize)
    }

    pub fn bytes(&self) -> usize {
        (self.pending.len() + self.matched.len()) * ENTRY_BYTES + self.own_bytes
    }

    /// Drops the oldest eighth of the matched calls. Where more are waiting for a record, it also drops
    /// an eighth of those, and returns how many.
    pub fn evict(&mut self) -> u64 {
        let is_backlog = self.pending.len() > self.matched.len();
        for _ in 0..self.matched.len().div_ceil(8) {
            let oldest = self.matched.pop_first();
            self.release(oldest.map(|(_, launch)| launch));
        }
        if !is_backlog {
            return 0;
        }
        let mut lost = 0;
        for _ in 0..self.pending.len().div_ceil(8) {
            let oldest = self.pending.pop_first();
            let oldest = self.release(oldest.map(|(_, launch)| launch));
            lost += u64::from(oldest.is_some_and(|launch| launch.site.is_some()));
        }
        lost
    }

    /// The calls that have had no record.
    pub fn into_pending(self) -> impl Iterator<Item = Launch> {
        self.pending.into_values()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_that_have_their_record_give_way_first() {
        let mut launches = Launches::default();
        for id in 0..100 {
            let (kind, api, site, own_bytes) = (Kind::Copy, 0, None, 0);
            launches.add(
                id,
                Launch {
                    kind,
                    api,
                    site,
                    own_bytes,
                },
            );
        }
        (0..80).for_each(|id| drop(launches.find(id, false)));
        launches.evict();
        assert_eq!((launches.matched.len(), launches.pending.len()), (70, 20));
    }
}
