//! The Flight sink and `gpufl collect`.

use std::path::Path;

use gpufl_store::{Store, Table, WriterOptions};

use crate::support::recording::{Job, finished, rows};
use crate::support::*;

fn assert_holds(fleet: &Path, sources: &[&Path]) {
    for &table in Table::ALL {
        let mut sent: Vec<_> = sources
            .iter()
            .flat_map(|source| rows(source, table))
            .collect();
        sent.sort();
        assert!(rows(fleet, table) == sent, "{table} differs");
    }
}

#[test]
fn many_agents_fill_one_store_and_repeats_are_ignored() {
    let (fleet, agents) = (
        scratch(),
        [finished(2, 5), finished(1, 30_000), finished(3, 1)],
    );
    let mut collector = Process::spawn(&mut gpufl(
        fleet.path(),
        "collect --listen 127.0.0.1:0 --store .",
    ));
    let flags = format!("--arrow-flight grpc://{}", collector.address());
    let sinks = agents.each_ref().map(|agent| start(agent.path(), &flags));
    for sinks in sinks {
        let status = sinks.finish(TIMEOUT).remove(0);
        assert!(status.is_complete(), "{status}");
    }
    expect(
        true,
        &mut gpufl(
            agents[0].path(),
            &format!("push . --again {flags} --sink-option arrow-flight.max_request_bytes=1"),
        ),
    );
    collector.terminate();
    assert_holds(fleet.path(), &agents.each_ref().map(|agent| agent.path()));
    let parts = Store::open(&[&fleet])
        .unwrap()
        .scan(Table::Kernels)
        .parts()
        .unwrap();
    assert!(parts.iter().all(|part| part.is_finished()));

    // A collector's store can be sent on in turn.
    let region = scratch();
    let mut collector = Process::spawn(&mut gpufl(
        region.path(),
        "collect --listen 127.0.0.1:0 --store .",
    ));
    let push = format!(
        "push . --arrow-flight grpc://{} --sink-option arrow_flight.raw=false",
        collector.address()
    );
    expect(true, &mut gpufl(fleet.path(), &push));
    assert_eq!(
        rows(region.path(), Table::Aggregates),
        rows(fleet.path(), Table::Aggregates)
    );
    assert!(rows(region.path(), Table::Kernels).is_empty());
}

#[test]
fn either_side_may_be_killed_at_any_moment() {
    let (fleet, store, port) = (scratch(), scratch(), free_port());
    let collect = || {
        let mut collector = Process::spawn(&mut gpufl(
            fleet.path(),
            &format!("collect --listen 127.0.0.1:{port} --store ."),
        ));
        collector.address();
        collector
    };
    let flags =
        format!("--arrow-flight grpc://127.0.0.1:{port} --sink-option arrow_flight.interval=10ms");
    let mut job = Job::start(
        store.path(),
        WriterOptions {
            segment_bytes: 100_000,
            ..Default::default()
        },
    );
    let sinks = start(store.path(), &flags);
    for round in 0..6 {
        let (_killed, sent) = (collect(), sinks.status()[0].counters.sent_rows);
        job.step(100).step(100);
        wait_until(|| sinks.status()[0].counters.sent_rows > sent + 50 * round);
    }
    sinks.finish(std::time::Duration::ZERO);

    let collector = collect();
    let received = || rows(fleet.path(), Table::Aggregates).len();
    for _ in 0..4 {
        let before = received();
        job.step(100).step(100).step(100);
        let _killed = Process::spawn(&mut gpufl(store.path(), &format!("push . {flags}")));
        wait_until(|| received() > before);
    }
    job.finish();
    expect(true, &mut gpufl(store.path(), &format!("push . {flags}")));
    collector.terminate();
    assert_holds(fleet.path(), &[store.path()]);
}
