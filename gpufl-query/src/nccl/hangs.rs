//! Finds the ranks that others wait for, and that have not come by the end of the selected time.
//!
//! A wait is a fact: one rank has called a collective, and another has not. A rank that sleeps for ever looks
//! like one that waits for its storage, so a wait is a hang only once something shows that it cannot end.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use gpufl_store::{Frame, FrameKind, ProcessId, Stack, StackId};
use serde::Serialize;

use super::members::{Communicator, Member, Members, State, WAIT_NS};
use super::spinning::Readings;
use crate::frames::{SourceLine, is_api, label};
use crate::math::intervals::Span;
use crate::math::sums::sum_by;
use crate::source::{ProcessRef, Source};
use crate::time::rfc3339;
use crate::{Error, View};

const SECOND: u64 = 1_000_000_000;
const HANG_NS: u64 = 30 * SECOND;
/// PyTorch ends a job after ten minutes in one collective. One that ends sooner may have been preempted.
const TIMEOUT_NS: u64 = 570 * SECOND;
/// The longest time between two rows of a live rank.
const ROW_GAP_NS: i64 = 7 * SECOND as i64;

/// A job whose ranks wait for some that have not come, or in a collective that does not finish.
#[derive(Clone, Debug, Serialize)]
pub struct Hang {
    /// Whether the wait is known never to finish. If not, that cannot be told.
    pub hung: bool,
    /// Whether the waiting ranks have ended, or given up their communicator.
    pub ended: bool,
    /// Whether every rank has made the same calls, so that the wait is inside a collective.
    pub all_called: bool,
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
    /// It waits for a missing rank, or for its GPU if none is missing.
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
    for (id, communicator) in quiet.clone() {
        finder.add_waits(id, communicator, is_quiet);
    }
    let (mut hangs, mut seen) = (Vec::new(), BTreeSet::new());
    for &process in quiet.flat_map(|(_, all)| all.keys()) {
        if seen.contains(&process) {
            continue;
        }
        let job = members.job_of(process);
        let waits = Vec::from_iter(
            finder
                .waits
                .extract_if(.., |it| job.contains(&it.missing.0)),
        );
        if job.iter().any(|&process| source.selects_process(process)) {
            hangs.extend(match waits.is_empty() {
                true => finder.unfinished(&job, is_quiet)?,
                false => finder.hang(&job, &waits),
            });
        }
        seen.extend(job);
    }
    hangs.sort_by(|a, b| (b.hung, &b.since).cmp(&(a.hung, &a.since)));
    Ok(hangs)
}

/// The longest wait of the selected time and processes at whose end the missing ranks came.
pub fn longest_past(source: &Source, members: &Members) -> Result<Option<Hang>, Error> {
    let waits = members.past_waits().filter(|(id, time)| {
        (time.ns() >= WAIT_NS && time.end >= source.time_range.start)
            && (members.communicators[*id].keys()).any(|&it| source.selects_process(it))
    });
    let Some((id, time)) = waits.max_by_key(|(_, time)| time.ns()) else {
        return Ok(None);
    };
    let then = Members::read(source, time.end.saturating_add(1))?;
    let processes = members.communicators[id].keys();
    let processes = BTreeSet::from_iter(processes.map(|&it| source.process_ref(it)));
    let is_late = |it: &HangRank| it.missing && processes.contains(&it.process_ref);
    let is_its = |it: &Hang| it.communicator == *id || it.ranks.iter().any(is_late);
    let found = find(source, &then)?.into_iter().find(is_its);
    // Each rank's rows come at times of their own, so the last ones before that end show less.
    Ok(found.map(|it| Hang {
        hung: false,
        since: rfc3339(time.start),
        waited_ns: time.ns(),
        ..it
    }))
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

fn has_timed_out(waiter: &Member, waited_ns: u64) -> bool {
    waiter.is_gone() && waited_ns >= TIMEOUT_NS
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
                        || leader.is_in_broadcast() && member.collectives + 1 == most,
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
        let is_hung = |wait: &Wait| match standing(wait) {
            Standing::Gone | Standing::Deadlocked | Standing::Mismatched => wait.ns >= HANG_NS,
            _ => has_timed_out(wait.leader, wait.ns) && !wait.may_be_idle,
        };
        let main = *causes.iter().max_by_key(|it| (is_hung(it), it.ns))?;
        let waiting = self.waiters.iter().map(|&it| (it, Standing::Waiting));
        let missing = causes.iter().map(|it| (it.missing.0, standing(it)));
        let standings = HashMap::from_iter(waiting.chain(missing));
        let mut hang = self.describe(job, &standings, (main.communicator, main.leader), main.ns);
        hang.hung = is_hung(main);
        if !main.missing.1.is_gone() {
            let seen = main.leader.time.min(main.missing.1.time);
            hang.since = rfc3339(seen.saturating_sub_unsigned(main.ns));
        }
        if main.missing.1.collectives < main.leader.collectives {
            hang.collective = main.leader.last_call.clone().map(|it| it.0);
        }
        Some(hang)
    }

    /// A job in which no rank is behind, and each that still runs waits for a GPU that only spins.
    fn unfinished(
        &self,
        job: &BTreeSet<ProcessId>,
        is_quiet: impl Fn(&Member) -> bool,
    ) -> Result<Option<Hang>, Error> {
        let waited_ns = |it: &Member| self.in_cuda_ns(it).filter(|_| is_quiet(it) && !it.went_on);
        let standings = |all: &Communicator| {
            let last = all.values().map(|it| it.time).max()?;
            let standing = |it: &Member| match it.state {
                State::Silent => Some(Standing::Stopped),
                _ if it.is_gone() && last.abs_diff(it.time) >= WAIT_NS => Some(Standing::Gone),
                _ => (it.last_call.is_some() && waited_ns(it) >= Some(WAIT_NS))
                    .then_some(Standing::Waiting),
            };
            let each = all
                .iter()
                .map(|(&process, it)| Some((process, standing(it)?)));
            each.collect::<Option<HashMap<_, _>>>()
        };
        let stuck = (self.members.communicators.iter())
            .filter(|(id, all)| {
                all.keys().any(|it| job.contains(it)) && self.members.size(id) != Some(1)
            })
            .filter_map(|(id, all)| Some((id, all, standings(all)?)));
        let Some((id, all, standings)) = stuck.max_by_key(|(_, all, _)| all.len()) else {
            return Ok(None);
        };
        let waiting = || (all.iter()).filter(|(it, _)| standings[*it] == Standing::Waiting);
        let Some((_, first)) = waiting().min_by_key(|(_, it)| it.time) else {
            return Ok(None);
        };
        // A job's GPUs fall idle a little before its end is known.
        let end = (first.time).saturating_sub(if first.is_gone() { ROW_GAP_NS } else { 0 });
        let time = Span::new(end.saturating_sub_unsigned(WAIT_NS), end);
        let readings = Readings::read(self.source, time)?;
        let spins = |(&it, _)| readings.spins(it, &self.source.process_ref(it).host);
        if waiting().filter_map(spins).min() != Some(true) {
            return Ok(None);
        }
        let ns = waiting()
            .filter_map(|(_, it)| waited_ns(it))
            .min()
            .unwrap_or(0);
        let is_server = |it: &Member| it.is_in_broadcast() || it.sends > 0 || it.receives > 0;
        Ok(Some(Hang {
            hung: has_timed_out(first, ns) && !all.values().any(is_server),
            all_called: true,
            ..self.describe(job, &standings, (id, first), ns)
        }))
    }

    /// A wait of `leader` in the communicator `id`, with no verdict.
    fn describe(
        &self,
        job: &BTreeSet<ProcessId>,
        standings: &HashMap<ProcessId, Standing>,
        (id, leader): (&Arc<str>, &Member),
        ns: u64,
    ) -> Hang {
        let communicator = &self.members.communicators[id];
        let mut last_stacks = BTreeMap::new();
        for (process, member) in self.members.communicators.values().flatten() {
            let last = last_stacks.entry(process).or_default();
            *last = member.stacks.last_key_value().max(*last);
        }
        let mut ranks = Vec::from_iter(job.iter().map(|process| {
            let stack = last_stacks[process].and_then(|(_, id)| self.stacks.get(id));
            let shown = stack.map_or(Stack::new([]), |it| View::Default.apply(it));
            let state = standings.get(process).copied().unwrap_or(Standing::Other);
            HangRank {
                rank: self.members.rank(self.source, *process),
                process_ref: self.source.process_ref(*process),
                missing: state < Standing::Waiting,
                state,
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
        let unseen = job.iter().find_map(|&it| self.members.unseen(it));
        Hang {
            hung: false,
            ended: leader.is_gone(),
            all_called: false,
            since: rfc3339(leader.time.saturating_sub_unsigned(ns)),
            waited_ns: ns,
            communicator: id.clone(),
            collective: (leader.last_call.clone().filter(|_| !leader.in_graphs)).map(|it| it.0),
            ranks,
            unseen_ranks: unseen.unwrap_or(0),
        }
    }
}
