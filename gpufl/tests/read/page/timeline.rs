//! Which events the timeline holds, and that they agree with the tables.

use std::collections::{BTreeMap, BTreeSet};

use gpufl_query::rows::Span;
use gpufl_query::trace::{EventKind, Limits, Trace};
use gpufl_query::{Analysis, Selection, Source};
use serde_json::Value;

use super::{data, long_run, straggling};
use crate::support::*;

const KERNELS: usize = 50;
const NO_LIMITS: Limits = Limits {
    events: 1 << 20,
    steps: 1 << 20,
};

fn trace(store: &Store, limits: Limits) -> Trace {
    let source = Source::open(&[store.path()], &Selection::default()).unwrap();
    Trace::read(&mut Analysis::new(source, &[]).unwrap(), limits).unwrap()
}

/// The spans of the GPU work that touches `span`, and those of the gaps.
fn touching(trace: &Trace, span: Span) -> [Vec<Span>; 2] {
    let work = trace.events.iter();
    let work = work.filter(|event| matches!(event.kind, EventKind::Work { .. }));
    let spans = [
        Vec::from_iter(work.map(|event| event.span)),
        Vec::from_iter(trace.gaps.iter().map(|gap| gap.span)),
    ];
    let touches = |it: &Span| it.start < span.end && it.end > span.start;
    spans.map(|spans| spans.into_iter().filter(touches).collect())
}

#[test]
fn gaps_have_the_causes_that_the_report_sums() {
    let store = Store::of_host(sample::training);
    let (trace, report) = (trace(&store, NO_LIMITS), store.json(&["report"]));
    let (mut found, mut expected) = <(BTreeMap<_, u64>, BTreeMap<_, u64>)>::default();
    for gap in &trace.gaps {
        let explained: u64 = gap.causes.iter().map(|(_, ns)| ns).sum();
        assert_eq!(explained as i64, gap.span.end - gap.span.start);
        for (site, ns) in &gap.causes {
            let cause = trace.sites[*site].operation.as_deref();
            *found.entry(cause).or_default() += ns;
        }
    }
    for row in list(&report["idle"]) {
        *expected.entry(row["operation"].as_str()).or_default() += number(&row["total_ns"]);
    }
    assert!(expected.len() >= 3, "{expected:?}");
    assert_eq!(found, expected);
    let operations = number(&report["totals"]["kernel_count"]) + 2 * sample::STEPS;
    assert_eq!(touching(&trace, trace.span)[0].len() as u64, operations);
}

#[test]
fn a_long_run_keeps_its_typical_and_slowest_steps_whole() {
    let store = long_run(300, KERNELS as u32, 250);
    let limits = Limits {
        events: 1000,
        steps: 40,
    };
    let (whole, cut) = (trace(&store, NO_LIMITS), trace(&store, limits));
    assert!((900..=1000).contains(&cut.events.len()));
    let found = &cut.loops[0];
    assert_eq!((found.stride, whole.loops[0].steps.len()), (8, 300));
    assert!((38..=44).contains(&found.steps.len()));
    assert_eq!(found.steps[found.slowest[0]].number, 250);
    for index in found.slowest.iter().chain([&found.typical]) {
        assert_eq!(touching(&cut, found.steps[*index].span)[0].len(), KERNELS);
    }
    // What is said to be detailed has all of its work and gaps.
    assert!(cut.processes[0].detailed.len() >= 2);
    for span in &cut.processes[0].detailed {
        assert_eq!(touching(&cut, *span), touching(&whole, *span));
    }
}

#[test]
fn a_long_run_with_no_loop_keeps_parts_from_all_through_it() {
    // One launch queues all the work, as that of a graph does.
    let store = Store::of(|job| {
        let launched = Some(gpufl_store::Timestamp(job.now));
        (0..4000).for_each(|at| job.launch_as(at, "gemm", 10 * US, |it| it.launched = launched));
    });
    let limits = Limits {
        events: 600,
        ..NO_LIMITS
    };
    let cut = trace(&store, limits);
    assert!(cut.loops.is_empty() && cut.events.len() <= limits.events);
    let last = cut.events.last().unwrap().span.start - cut.span.start;
    assert!(last > (cut.span.end - cut.span.start) * 3 / 4);
}

#[test]
fn steps_of_ranks_know_their_time_in_collectives() {
    let trace = trace(&straggling(), NO_LIMITS);
    let steps = &trace.loops[0].steps;
    assert_eq!(steps.len(), 4 * 20);
    for step in steps {
        let is_slow = trace.processes[step.process].rank.as_deref() == Some("2");
        assert_eq!(step.collective_ns, if is_slow { 2 * MS } else { 12 * MS });
    }
}

#[test]
fn filters_narrow_the_timeline() {
    let store = long_run(300, KERNELS as u32, 250);
    let kernels = |options: &[&str]| {
        let page = data(&store, options);
        let kinds = list(&page["timeline"]["events"]["kind"]).iter();
        let counted = &store.json(&[&["report"], options].concat())["totals"]["kernel_count"];
        (
            kinds.filter(|kind| **kind == 0).count() as u64,
            number(counted),
        )
    };
    let (shown, counted) = kernels(&["--since", "+0.5s", "--until", "+0.6s"]);
    assert!(
        shown == counted && (500..1000).contains(&shown),
        "{shown} of {counted}"
    );
}

#[test]
fn stacks_past_the_limit_keep_their_lines() {
    let store = Store::of(|job| (0..10_050).for_each(|line| job.launch(line, "gemm", US)));
    let page = data(&store, &[]);
    let names = list(&page["names"]);
    assert!(names.iter().any(|name| name["short"] == "[smaller stacks]"));
    let line = |sum: &Value| number(&page["sites"]["line"][number(&sum[0]) as usize]);
    let lines = BTreeSet::from_iter(list(&page["profiles"][0]["sums"]).iter().map(line));
    assert_eq!(lines.len(), 10_050);
}
