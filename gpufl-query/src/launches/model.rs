//! What the log keeps of one process.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use gpufl_store::StackId;

use super::line::{Call, Kind, Line, Role};
use super::long_gaps::IdlePart;
use crate::source::{Name, Origin};

/// An operation this long can make a step slow.
pub const LONG_NS: u64 = 1_000_000;

/// One driver call. In a thinned log it also holds the work of the calls that followed it.
#[derive(Clone, Copy, Debug)]
pub struct Launch {
    /// An index into [`Sequence::sites`].
    pub site: u32,
    pub tid: u32,
    /// How many kernels and copies it ran. A wait has none.
    pub operations: u32,
    pub launched: i64,
    /// When its work ended on the GPU.
    pub end: i64,
    /// The time in which the GPU ran its work and none of the process's earlier work.
    pub busy_ns: u64,
}

impl Launch {
    /// Whether it is one long operation. That may explain a slow step, so thinning adds nothing to it.
    #[inline]
    pub fn is_long(&self) -> bool {
        self.operations == 1 && self.busy_ns >= LONG_NS
    }

    #[inline]
    pub fn absorb(&mut self, later: &Self) {
        self.operations = self.operations.saturating_add(later.operations);
        self.end = self.end.max(later.end);
        self.busy_ns = self.busy_ns.saturating_add(later.busy_ns);
    }
}

/// A stack and an operation.
#[derive(Debug)]
pub struct Site {
    pub origin: Origin,
    pub kind: Kind,
    /// The first site that differs from it at most by the frames that [`Line::of`] leaves out.
    pub same_as: u32,
    /// An index into [`Sequence::lines`].
    pub line: u32,
    /// See [`Call::module`].
    pub module: Option<u64>,
    /// Thinning has taken its launches out of the log, except those that take this long or longer.
    pub muted_below_ns: u64,
}

impl Site {
    pub fn is_muted(&self) -> bool {
        self.muted_below_ns > 0
    }
}

/// Each call, with its line. The ranks of a job share them.
pub type Calls = HashMap<(Option<StackId>, Option<Name>, Kind), (Arc<Line>, Call)>;

#[derive(Debug, Default)]
pub struct Sequence {
    /// In order of launch, once the log is finished.
    pub launches: Vec<Launch>,
    pub sites: Vec<Site>,
    pub lines: Vec<Arc<Line>>,
    /// What the process's long gaps were charged to, in order of time.
    pub idle: Vec<IdlePart>,
    /// Whether any launch stands for others.
    pub is_weighted: bool,
    /// Whether it was too long even when thinned, and has been dropped.
    pub has_overflowed: bool,
    /// Whether the launches are in order of thread first.
    pub is_by_thread: bool,
    /// How many sites have their line.
    resolved: usize,
    site_index: HashMap<(Option<Name>, u64), u32>,
    line_index: HashMap<u64, u32>,
}

impl Sequence {
    pub fn line_of(&self, launch: &Launch) -> usize {
        self.sites[launch.site as usize].line as usize
    }

    /// Puts each thread's launches together, if several threads take turns at the same work, as those
    /// of a server do. In training, other threads do parts of one step.
    pub fn separate_workers(&mut self) {
        if self
            .lines
            .iter()
            .any(|line| matches!(line.role, Role::Backward | Role::Optimizer))
        {
            return;
        }
        let mut busy_ns = vec![0u64; self.sites.len()];
        for launch in &self.launches {
            let sum = &mut busy_ns[launch.site as usize];
            *sum = sum.saturating_add(launch.busy_ns);
        }
        let main = (0..self.sites.len() as u32).max_by_key(|site| busy_ns[*site as usize]);
        let launches = self
            .launches
            .iter()
            .filter(|launch| Some(launch.site) == main);
        let mut threads = Vec::from_iter(launches.map(|launch| launch.tid));
        threads.dedup();
        if threads.len() > HashSet::from_iter(&threads).len() {
            self.launches.sort_by_key(|launch| launch.tid);
            self.is_by_thread = true;
        }
    }

    /// The sites that have no line yet.
    pub(super) fn unresolved(&self) -> &[Site] {
        &self.sites[self.resolved..]
    }

    /// Gives new sites their lines, puts the launches in order, and joins the parts of each call.
    pub(super) fn resolve(&mut self, calls: &Calls) {
        for index in self.resolved..self.sites.len() {
            let Site { origin, kind, .. } = self.sites[index];
            let (line, call) = &calls[&(origin.stack, origin.operation, kind)];
            let same_as =
                *(self.site_index.entry((origin.device, call.key))).or_insert(index as u32);
            let line = *self.line_index.entry(line.key).or_insert_with(|| {
                self.lines.push(line.clone());
                self.lines.len() as u32 - 1
            });
            let muted_below_ns = self.sites[same_as as usize].muted_below_ns;
            self.sites[index] = Site {
                origin,
                kind,
                same_as,
                line,
                module: call.module,
                muted_below_ns,
            };
        }
        self.resolved = self.sites.len();
        self.launches.sort_by_key(|launch| launch.launched);
        self.launches.dedup_by(|later, first| {
            let is_part = (later.launched, later.tid) == (first.launched, first.tid)
                && later.operations.min(first.operations) > 0;
            is_part.then(|| first.absorb(later)).is_some()
        });
        for launch in &mut self.launches {
            launch.site = self.sites[launch.site as usize].same_as;
        }
    }
}
