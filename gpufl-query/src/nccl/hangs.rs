//! Finds the ranks that others wait for, and that have not come by the end of the selected time.
//!
//! A wait is a fact: one rank has called a collective, and another has not. It is a hang only if nothing
//! shows that the missing rank is on its way.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use gpufl_store::{Frame, FrameKind, ProcessId, Stack, StackId};
use serde::Serialize;

use super::members::{Communicator, Member, Members, State};
use crate::frames::{SourceLine, is_api, label};
use crate::math::sums::sum_by;
use crate::source::{ProcessRef, Source};
use crate::time::rfc3339;
use crate::{Error, View};

const SECOND: u64 = 1_000_000_000;
/// A shorter wait is not reported.
const WAIT_NS: u64 = 10 * SECOND;
const HANG_NS: u64 = 30 * SECOND;
/// The longest time between two rows of a live rank.
const ROW_GAP_NS: i64 = 7 * SECOND as i64;

/// A job whose ranks wait for some that have not come.
#[derive(Clone, Debug, Serialize)]
pub struct Hang {
    /// Whether it counts as hung. If not, the missing ranks may yet come.
    pub hung: bool,
    /// When the wait began, in RFC 3339.
    pub since: String,
    /// How long it was seen to last.
    pub waited_ns: u64,
    /// The communicator in which the ranks wait.
    pub communicator: Arc<str>,
    /// The last call that they made on it, unless they wait in a graph.
    pub collective: Option<Arc<str>>,
    /// The job's ranks, with the missing ones first.
    pub ranks: Vec<HangRank>,
    /// How many more ranks it has that the stores lack.
    pub unseen_ranks: u32,
}

/// What a rank does in a hang.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    /// It is missing, and does next to nothing.
    Asleep,
    /// It is missing, and its process is stopped.
    Stopped,
    /// It is missing, and has ended or destroyed its communicator.
    Gone,
    /// It is missing, because it waits in another communicator for a rank that waits for it.
    Deadlocked,
    /// Its last collective is not one that most ranks have called.
    Mismatched,
    /// It is missing, and still at work.
    Running,
    /// It waits for a missing rank.
    Waiting,
    /// It is in the job, and neither of those.
    Other,
}

/// One process in a hang.
#[derive(Clone, Debug, Serialize)]
pub struct HangRank {
    /// Its `rank` label, or else its rank in its largest communicator.
    pub rank: Option<String>,
    /// Which process.
    #[serde(flatten)]
    pub process_ref: ProcessRef,
    /// Whether the others wait for it.
    pub missing: bool,
    /// What it does.
    pub state: Standing,
    /// How many collectives it has called on the hang's communicator, if it is in that.
    pub collectives: Option<u64>,
    /// The line at which it stands.
    pub source: Option<SourceLine>,
    /// Its last stack, from root to leaf.
    pub frames: Vec<String>,
    /// The same, for rendering.
    #[serde(skip)]
    pub stack: Stack,
}

/// One rank that others wait for in one communicator.
struct Wait<'a> {
    communicator: &'a Arc<str>,
    missing: (ProcessId, &'a Member),
    /// The rank that has waited longest.
    leader: &'a Member,
    ns: u64,
    is_mismatch: bool,
    /// A server waits for its next request in a broadcast or a receive.
    may_be_idle: bool,
}

struct Finder<'a> {
    source: &'a Source,
    members: &'a Members,
    stacks: HashMap<StackId, Stack>,
    waits: Vec<Wait<'a>>,
    waiters: BTreeSet<ProcessId>,
}

pub fn find(source: &Source, members: &Members) -> Result<Vec<Hang>, Error> {
    let is_current = |it: &Member| it.time.saturating_add(ROW_GAP_NS) >= source.time_range.start;
    let is_quiet = |it: &Member| it.quiet_ns >= WAIT_NS && is_current(it);
    let quiet = members
        .communicators
        .iter()
        .filter(|(_, all)| all.values().any(is_quiet));
    if quiet.clone().next().is_none() {
        return Ok(Vec::new());
    }
    let all = members.communicators.values().flat_map(|it| it.values());
    let wanted = HashSet::from_iter(all.flat_map(|it| it.stacks.values().copied()));
    let mut finder = Finder {
        source,
        members,
        stacks: source.stacks(Some(&wanted))?,
        waits: Vec::new(),
        waiters: BTreeSet::new(),
    };
    for (id, communicator) in quiet {
        finder.add_waits(id, communicator, is_quiet);
    }
    let mut hangs = Vec::new();
    while let Some(first) = finder.waits.first() {
        let job = members.job_of(first.missing.0);
        let waits = Vec::from_iter(
            finder
                .waits
                .extract_if(.., |it| job.contains(&it.missing.0)),
        );
        if job.iter().any(|&process| source.selects_process(process)) {
            hangs.extend(finder.hang(&job, &waits));
        }
    }
    hangs.sort_by(|a, b| (b.hung, &b.since).cmp(&(a.hung, &a.since)));
    Ok(hangs)
}

/// For how long `leader` is known to have been ahead of `other`.
fn lead_ns(leader: &Member, other: &Member) -> u64 {
    let unseen_ns = leader.time.saturating_sub(other.time).max(0) as u64;
    match other.is_gone() {
        true => leader
            .quiet_ns
            .min(other.quiet_ns.saturating_add(unseen_ns)),
        // Its store may only have stopped earlier.
        false => leader
            .quiet_ns
            .saturating_sub(unseen_ns)
            .min(other.quiet_ns),
    }
}

impl<'a> Finder<'a> {
    /// For how long each of a member's stacks has been inside CUDA or NCCL, if its last one is.
    fn in_cuda_ns(&self, member: &Member) -> Option<u64> {
        let is_inside = |frame: &Frame| frame.kind == FrameKind::Native && is_api(&frame.function);
        let inside = member.stacks.iter().rev().take_while(|(_, id)| {
            (self.stacks.get(id)).is_some_and(|stack| stack.frames().iter().any(is_inside))
        });
        inside.last().map(|(since, _)| member.time.abs_diff(*since))
    }

    fn add_waits(
        &mut self,
        id: &'a Arc<str>,
        all: &'a Communicator,
        is_quiet: impl Fn(&Member) -> bool,
    ) {
        let most = all.values().map(|it| it.collectives).max().unwrap_or(0);
        let is_level = all.values().all(|it| it.collectives == most);
        let sum = |count: fn(&Member) -> u64| crate::total(all.values().map(count));
        let is_whole = self.members.size(id) == Some(self.members.seen(id));
        let has_transfers = sum(|it| it.sends) > 0 || sum(|it| it.receives) > 0;
        let has_open_transfer = is_whole && sum(|it| it.sends) != sum(|it| it.receives);
        let in_graphs = all.values().any(|it| it.in_graphs);
        // Sends and graphs are not counted as collectives, so there the stacks tell who waits.
        let by_stacks = is_level && (in_graphs || has_open_transfer);
        let calls = sum_by(all.values().map(|it| (&it.last_call, 1)));
        let usual_call = calls
            .iter()
            .find(|it| *it.1 > all.len() / 2)
            .map(|it| *it.0);
        let by_calls = is_level && !by_stacks && !has_transfers && calls.len() > 1;

        let can_lead = |it: &Member| {
            (is_quiet(it) && it.state != State::Silent && it.collectives == most)
                && (!by_stacks || self.in_cuda_ns(it).is_some())
                && (!by_calls
                    || usual_call.is_none_or(|call| *call == it.last_call)
                        && self.in_cuda_ns(it).is_some())
        };
        let leaders = Vec::from_iter(all.iter().filter(|(_, it)| can_lead(it)));
        let Some(&(_, leader)) = leaders.iter().max_by_key(|(_, it)| it.quiet_ns) else {
            return;
        };
        let is_broadcast = (leader.last_call.as_ref()).is_some_and(|it| &*it.0 == "Broadcast");
        let first_stack = leader.stacks.keys().next();
        let is_leader_stuck = first_stack
            .is_some_and(|&since| self.in_cuda_ns(leader) == Some(leader.time.abs_diff(since)));
        let before = self.waits.len();
        for (&process, member) in all {
            let is_asleep_elsewhere = self.in_cuda_ns(member).is_none() && !member.is_gone();
            // A rank that was killed may have made calls that it never told of.
            let is_count_sure =
                member.state != State::Ended || member.quiet_ns >= WAIT_NS || is_leader_stuck;
            let ns = lead_ns(leader, member).min(match () {
                () if member.collectives < most && is_count_sure => u64::MAX,
                () if by_calls && Some(&member.last_call) != usual_call => u64::MAX,
                () if by_stacks && is_asleep_elsewhere => {
                    member.asleep_ns.min(self.in_cuda_ns(leader).unwrap_or(0))
                }
                () => 0,
            });
            if ns >= WAIT_NS {
                self.waits.push(Wait {
                    communicator: id,
                    missing: (process, member),
                    leader,
                    ns,
                    is_mismatch: by_calls,
                    may_be_idle: by_stacks && has_open_transfer
                        || is_broadcast && member.collectives + 1 == most,
                });
            }
        }
        if self.waits.len() > before {
            self.waiters
                .extend(leaders.iter().map(|(process, _)| **process));
        }
    }

    /// A stuck rank holds up its peers, who are then missing from their other communicators. So the ranks
    /// to blame are those that wait for nobody themselves.
    fn hang(&self, job: &BTreeSet<ProcessId>, waits: &[Wait]) -> Option<Hang> {
        let is_free = |wait: &Wait| !self.waiters.contains(&wait.missing.0);
        let is_outside_cuda = |wait: &Wait| self.in_cuda_ns(wait.missing.1).is_none();
        let depth = |wait: &Wait| (!is_free(wait), !is_free(wait) && !is_outside_cuda(wait));
        let least = waits.iter().map(depth).min()?;
        let causes = Vec::from_iter(waits.iter().filter(|it| depth(it) == least));
        let standing = |wait: &Wait| match wait.missing.1 {
            _ if wait.is_mismatch => Standing::Mismatched,
            _ if least.1 => Standing::Deadlocked,
            it if it.state == State::Silent => Standing::Stopped,
            // One that was killed with the rest of the job is shown as it was until then.
            it if it.is_gone() && wait.leader.time.saturating_sub(it.time) >= WAIT_NS as i64 => {
                Standing::Gone
            }
            it if it.asleep_ns >= WAIT_NS => Standing::Asleep,
            _ => Standing::Running,
        };
        let is_hung = |wait: &Wait| {
            wait.ns >= HANG_NS
                && match standing(wait) {
                    Standing::Running => false,
                    Standing::Asleep => wait.missing.1.asleep_ns >= HANG_NS && !wait.may_be_idle,
                    _ => true,
                }
        };
        let main = *causes.iter().max_by_key(|it| (is_hung(it), it.ns))?;
        let standings = HashMap::from_iter(causes.iter().map(|it| (it.missing.0, standing(it))));
        let communicator = &self.members.communicators[main.communicator];
        let mut last_stacks = BTreeMap::new();
        for (process, member) in self.members.communicators.values().flatten() {
            let last = last_stacks.entry(process).or_default();
            *last = member.stacks.last_key_value().max(*last);
        }
        let mut ranks = Vec::from_iter(job.iter().map(|process| {
            let stack = last_stacks[process].and_then(|(_, id)| self.stacks.get(id));
            let shown = stack.map_or(Stack::new([]), |it| View::Default.apply(it));
            let other = if self.waiters.contains(process) {
                Standing::Waiting
            } else {
                Standing::Other
            };
            HangRank {
                rank: self.members.rank(self.source, *process),
                process_ref: self.source.process_ref(*process),
                missing: standings.contains_key(process),
                state: standings.get(process).copied().unwrap_or(other),
                collectives: communicator.get(process).map(|it| it.collectives),
                source: stack.map(|it| SourceLine::of(it.frames())),
                frames: shown.frames().iter().map(label).collect(),
                stack: shown,
            }
        }));
        ranks.sort_by_key(|it| {
            (
                it.state,
                it.rank.as_ref().map(String::len),
                it.rank.clone(),
                it.process_ref.clone(),
            )
        });
        let is_counted =
            main.missing.1.collectives < main.leader.collectives || !main.leader.in_graphs;
        Some(Hang {
            hung: is_hung(main),
            since: rfc3339(main.leader.time.saturating_sub_unsigned(main.ns)),
            waited_ns: main.ns,
            communicator: main.communicator.clone(),
            collective: (main.leader.last_call.clone().filter(|_| is_counted)).map(|it| it.0),
            ranks,
            unseen_ranks: self.members.unseen(main.missing.0).unwrap_or(0),
        })
    }
}
