//! The rank that the others wait for. It comes last to each collective, so it spends least in them, and
//! the hosts' clocks need not agree.

use foldhash::HashMap;
use gpufl_store::{ProcessId, ProfileType};

use super::context::{Context, MIN_REPEATS};
use super::finding::{Candidate, FindingKind};
use crate::frames::SourceLine;
use crate::math::intervals::Span;
use crate::math::sums::{group_by, sum_by, total};
use crate::nccl::Timing;
use crate::pytorch::is_communication;
use crate::source::{Name, ProcessRef};
use crate::timeline::ProcessUsage;
use crate::units::{counted, duration};

/// A process, and its GPU.
type Rank = (ProcessId, Name);
/// Each rank's kernels of one sort, which would take equally long if all ranks came together.
type Peers = HashMap<Rank, Timing>;

/// A rank whose wait is under this share of the longest is as late as the last.
const LATE_SHARE: f64 = 0.1;
/// How many of those are named.
const MAX_NAMED: usize = 7;

/// What the others lose to one rank.
#[derive(Default)]
struct Delay {
    /// By each of them, in the time that it was traced.
    waits: HashMap<Rank, f64>,
    /// How much later it came, over all its own traced collectives.
    late_ns: f64,
    /// For the collectives that lose most: that loss, the communicator, its own mean, and the usual one.
    worst: (f64, Option<Name>, f64, f64),
    /// The ranks that come as late to those.
    as_late: Vec<Rank>,
}

pub fn stragglers(context: &Context) -> Vec<Candidate> {
    let usages = context.analysis.steady_timeline().usages.iter();
    let usages = HashMap::from_iter(usages.map(|it| ((it.process, it.device), it)));
    let timings = &context.analysis.nccl.timings;
    // A job is compared by communicator if those hold at least half of its time in NCCL.
    let in_classes = timings.values().flatten();
    let in_classes = in_classes.map(|(rank, timing)| (rank.0, 2.0 * timing.ns as f64));
    let in_all = usages
        .values()
        .map(|it| (it.process, -(it.collective.ns as f64)));
    let balances = sum_by(
        in_classes
            .chain(in_all)
            .map(|(it, ns)| (context.job(it), ns)),
    );
    let is_decoded = |process| balances[&context.job(process)] >= 0.0;
    let jobs = by_job(
        context,
        usages
            .values()
            .copied()
            .filter(|it| !is_decoded(it.process)),
    );
    let classes = (timings.iter())
        .filter(|(_, peers)| peers.keys().all(|rank| is_decoded(rank.0)))
        .map(|(class, peers)| (Some(class.communicator), peers));

    let mut delays = HashMap::<Rank, Delay>::default();
    for (communicator, peers) in classes.chain(jobs.iter().map(|peers| (None, peers))) {
        let mut ranks = Vec::from_iter(peers.iter().filter(|(_, it)| it.kernels >= MIN_REPEATS));
        // By the mean, since ranks may have been traced for different lengths of time.
        ranks.sort_by(|a, b| {
            a.1.mean_ns()
                .total_cmp(&b.1.mean_ns())
                .then(a.0.0.cmp(&b.0.0))
        });
        let [(last, own), .., (_, first)] = ranks[..] else {
            continue;
        };
        let limit_ns = own.mean_ns() + (first.mean_ns() - own.mean_ns()) * LATE_SHARE;
        let (late, others) = ranks.split_at(ranks.partition_point(|it| it.1.mean_ns() <= limit_ns));
        // If most ranks are late, the rest have less to do.
        if late.len() <= others.len() {
            let (_, usual) = others[others.len() / 2];
            let delay = delays.entry(*last).or_default();
            for (rank, timing) in others {
                *delay.waits.entry(**rank).or_default() +=
                    (timing.mean_ns() - own.mean_ns()) * timing.kernels as f64;
            }
            let late_ns = (usual.mean_ns() - own.mean_ns()) * own.kernels as f64;
            delay.late_ns += late_ns;
            if late_ns > delay.worst.0 {
                delay.worst = (late_ns, communicator, own.mean_ns(), usual.mean_ns());
                delay.as_late = Vec::from_iter(late[1..].iter().map(|it| *it.0));
            }
        }
    }
    // A rank that waits in one communicator comes late to the next, and is not the cause.
    let waited_ns = |rank| {
        delays
            .values()
            .filter_map(|it| it.waits.get(rank))
            .sum::<f64>()
    };
    let mut causes = Vec::from_iter(
        delays
            .iter()
            .filter(|it| waited_ns(it.0) < it.1.late_ns / 2.0),
    );
    causes.sort_by_key(|(rank, _)| rank.0);
    (causes.into_iter())
        .filter_map(|(rank, delay)| straggler(context, &usages, *rank, delay))
        .collect()
}

/// Without NCCL's payloads, the peers are the processes of one job that ran at the same time.
fn by_job<'a>(context: &Context, usages: impl Iterator<Item = &'a ProcessUsage>) -> Vec<Peers> {
    let usages = usages.filter(|usage| usage.collectives >= MIN_REPEATS);
    let mut runs = Vec::<Peers>::new();
    for mut job in group_by(usages.map(|usage| (context.job(usage.process), usage))).into_values() {
        job.sort_by_key(|usage| usage.span);
        let mut run = Span::default();
        for usage in job {
            if usage.span.start >= run.end {
                runs.push(Peers::default());
            }
            run = run.hull(usage.span);
            let (kernels, ns) = (usage.collectives, usage.collective.ns);
            let rank = (usage.process, usage.device);
            runs.last_mut()
                .map(|peers| peers.insert(rank, Timing { kernels, ns }));
        }
    }
    // Two processes with one rank belong to two jobs that only share a name.
    let catalog = &context.analysis.source.catalog;
    runs.retain(|peers| {
        let labels = peers
            .keys()
            .filter_map(|it| Some((catalog.process_label(it.0, "rank")?, it.0)));
        (group_by(labels).values()).all(|all| all.iter().all(|it| *it == all[0]))
    });
    runs
}

fn straggler(
    context: &Context,
    usages: &HashMap<Rank, &ProcessUsage>,
    rank: Rank,
    delay: &Delay,
) -> Option<Candidate> {
    let (source, last) = (&context.analysis.source, usages.get(&rank)?);
    let others = delay
        .waits
        .iter()
        .filter_map(|(rank, ns)| Some((*usages.get(rank)?, ns.round() as u64)));
    // Time in which a rank still computed is not lost.
    let lost = (others.clone()).map(|(it, ns)| ns.min(it.kernels.ns.saturating_sub(it.compute.ns)));
    let others = Vec::from_iter(others.map(|(usage, _)| usage));
    let (_, communicator, own_ns, usual_ns) = delay.worst;
    let name = |&(process, _): &Rank| {
        let ProcessRef {
            host,
            pid,
            process: name,
        } = source.process_ref(process);
        let label = context.analysis.nccl.members.rank(source, process);
        let name = label.map_or(name, |rank| format!("Rank {rank}"));
        format!("{name} (pid {pid} on {host})")
    };
    let mut evidence = format!(
        "{} spends {} in a collective{}, and the other {} {}: they wait for it.",
        name(&rank),
        duration(own_ns),
        communicator.map_or(String::new(), |id| format!(
            " of communicator {}",
            source.text(id)
        )),
        counted(others.len() as u64, "rank"),
        duration(usual_ns),
    );
    if !delay.as_late.is_empty() {
        let names = Vec::from_iter(delay.as_late.iter().take(MAX_NAMED).map(name)).join(", ");
        let more = if delay.as_late.len() > MAX_NAMED {
            ", and more"
        } else {
            ""
        };
        evidence += &format!(" They also wait for those that are as late: {names}{more}.");
    }
    // A GPU that other ranks share is never idle, and then only CPU samples show where the time went.
    let on_gpu = [ProfileType::GpuTime, ProfileType::GpuIdle];
    let line = |types: &[_]| slowest_line(context, last, &others, types, delay.late_ns / 4.0);
    let waiting = others.iter().map(|rank| rank.process).collect();
    Some(Candidate {
        source: line(&on_gpu).or_else(|| line(&[ProfileType::CpuTime])),
        evidence,
        advice: "Even out the work at this line, or check this rank's GPU, CPU and input. `gpufl diff` with --a-match and --b-match compares it with the rest.".into(),
        ..context.candidate(FindingKind::Straggler, total(lost), waiting)
    })
}

/// The line at which `last` spends most beyond what the others do, if that is `least_ns` or more.
fn slowest_line(
    context: &Context,
    last: &ProcessUsage,
    others: &[&ProcessUsage],
    types: &[ProfileType],
    least_ns: f64,
) -> Option<SourceLine> {
    let analysis = context.analysis;
    let peers = others
        .iter()
        .map(|rank| (*rank, -1.0 / others.len() as f64));
    let mut weights = HashMap::default();
    for (rank, weight) in peers.chain([(last, 1.0)]) {
        let weight = weight * last.collectives as f64 / rank.collectives.max(1) as f64;
        weights.extend([Some(rank.device), None].map(|device| ((rank.process, device), weight)));
    }
    let sites = types.iter().flat_map(|&it| match it {
        ProfileType::CpuTime => analysis.totals().profile(it),
        _ => analysis.steady_totals().profile(it),
    });
    let excess = sum_by(sites.filter_map(|(origin, tally)| {
        let weight = weights.get(&(origin.process, origin.device))?;
        let is_waiting = analysis
            .text(origin.operation)
            .is_some_and(|name| is_communication(&name));
        (origin.stack.is_some() && !is_waiting)
            .then(|| (analysis.line(origin), tally.value as f64 * weight))
    }));
    let slowest = excess.into_iter().max_by(|a, b| a.1.total_cmp(&b.1));
    slowest
        .filter(|(_, ns)| *ns >= least_ns)
        .map(|(line, _)| line)
}
