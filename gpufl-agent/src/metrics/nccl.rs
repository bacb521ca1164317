//! The metrics of NCCL's communicators. Their hashes are the same on every host, so Prometheus can compare
//! the ranks of a job that this agent sees only a part of.

use foldhash::HashMap;

use super::prometheus::{Exposition, Kind, process_labels};
use super::totals::{ProcessTotals, Progress};
use crate::clock::SECOND;

/// Counts are a second old at most, so a shorter lead may be no lead at all.
const LEAST_WAIT: u64 = 3 * SECOND;

/// For how long the ranks that are ahead of `own` have waited for it.
fn missing_ns(own: &Progress, members: &[&Progress]) -> u64 {
    let ahead = members
        .iter()
        .filter(|it| it.collectives > own.collectives && !it.is_silent);
    let waited = ahead.map(|it| it.quiet_ns.min(own.quiet_ns)).max();
    waited.filter(|&ns| ns >= LEAST_WAIT).unwrap_or(0)
}

impl Exposition {
    pub(crate) fn add_communicators(&mut self, processes: &[ProcessTotals]) {
        // A program that execs itself is there twice for a moment, and a series must not be.
        let latest = HashMap::from_iter(processes.iter().map(|it| (it.process.pid, it)));
        let (mut members, mut holders) = (HashMap::<_, Vec<_>>::default(), HashMap::default());
        let places = latest.values().flat_map(|totals| {
            let rank = totals.process.labels.get("rank");
            (totals.communicators.iter()).map(move |progress| (*totals, rank, progress))
        });
        for (_, rank, progress) in places.clone() {
            members.entry(progress.id).or_default().push(progress);
            *holders.entry((progress.id, rank)).or_insert(0) += 1;
        }
        let mut all = Vec::from_iter(places.map(|(totals, rank, progress)| {
            let mut labels = process_labels(totals);
            labels.retain(|(key, _)| key != "communicator");
            labels.push(("communicator".into(), format!("{:016x}", progress.id)));
            // Ranks that one task has started all inherit its label.
            let is_named = rank.is_some() && holders[&(progress.id, rank)] == 1;
            if let Some(rank) = progress.rank.filter(|_| !is_named) {
                labels.retain(|(key, _)| key != "rank");
                labels.push(("rank".into(), rank.to_string()));
            }
            (labels, progress)
        }));
        all.sort_by(|a, b| a.0.cmp(&b.0));
        let seconds = |ns: u64| ns as f64 / SECOND as f64;
        let mut add = |name, kind, help, value: &dyn Fn(&Progress) -> f64| {
            self.add(
                name,
                kind,
                help,
                all.iter().map(|(labels, it)| (labels.clone(), value(it))),
            );
        };
        add(
            "nccl_collectives_total",
            Kind::Counter,
            "Collectives that a rank has called on a communicator, traced or not.",
            &|it| it.collectives as f64,
        );
        add(
            "nccl_quiet_seconds",
            Kind::Gauge,
            "Time since a rank last called any communicator.",
            &|it| seconds(it.quiet_ns),
        );
        add(
            "nccl_asleep_seconds",
            Kind::Gauge,
            "Time for which a rank has called no communicator, and done next to nothing else.",
            &|it| seconds(it.asleep_ns),
        );
        add(
            "nccl_missing_seconds",
            Kind::Gauge,
            "Time for which a rank has not called a collective that another on this host has.",
            &|it| seconds(missing_ns(it, &members[&it.id])),
        );
    }
}
