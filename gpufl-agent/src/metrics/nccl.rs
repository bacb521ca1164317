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
        let (mut members, mut all) = (HashMap::<_, Vec<_>>::default(), Vec::new());
        for totals in latest.values() {
            for progress in &totals.communicators {
                members.entry(progress.id).or_default().push(progress);
                let mut labels = process_labels(totals);
                labels.retain(|(key, _)| key != "communicator");
                labels.push(("communicator".into(), format!("{:016x}", progress.id)));
                all.push((labels, progress));
            }
        }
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
