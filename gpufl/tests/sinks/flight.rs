//! The Flight sink and `gpufl collect`.

use std::path::Path;

use gpufl_store::{RecordBatch, Replica, Store, Table, Timestamp, WriterOptions};

use crate::support::recording::{Job, finished, rows};
use crate::support::*;

fn assert_holds(fleet: &Path, sources: &[&Path]) {
    for &table in Table::ALL.iter().filter(|table| !table.is_derived()) {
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

fn start_collector(store: &Path, port: u16) -> Process {
    let command = format!("collect --listen 127.0.0.1:{port} --store .");
    let mut collector = Process::spawn(&mut gpufl(store, &command));
    collector.address();
    collector
}

#[test]
fn a_collector_whose_store_was_emptied_gets_the_lookups_again() {
    let lookups = [Table::Stacks, Table::Processes, Table::Devices];
    for (removed, restarts) in [("*", false), ("*", true), ("stacks", false), ("*/*", false)] {
        let (fleet, store, port) = (scratch(), scratch(), free_port());
        let mut collector = start_collector(fleet.path(), port);
        let flags = format!(
            "--arrow-flight grpc://127.0.0.1:{port} --sink-option arrow_flight.interval=10ms"
        );
        let mut job = Job::start(store.path(), WriterOptions::default());
        let sinks = start(store.path(), &flags);
        let mut send_more = || {
            job.step(10).step(10);
            let last = rows(store.path(), Table::Kernels).pop().unwrap();
            wait_until(|| rows(fleet.path(), Table::Kernels).contains(&last));
        };
        send_more();
        let empty = || {
            let mut remove = std::process::Command::new("sh");
            remove.args(["-c", &format!("rm -r ./{removed}")]);
            assert!(remove.current_dir(&fleet).status().unwrap().success());
        };
        if restarts {
            collector.terminate();
            empty();
            collector = start_collector(fleet.path(), port);
        } else {
            empty();
        }
        send_more();
        for table in lookups {
            wait_until(|| rows(fleet.path(), table) == rows(store.path(), table));
            assert!(!rows(fleet.path(), table).is_empty());
        }
        sinks.finish(TIMEOUT);
        collector.terminate();
    }
}

#[test]
fn a_collector_that_restarts_is_sent_nothing_twice() {
    let (fleet, store, port) = (scratch(), scratch(), free_port());
    let flags = format!("--arrow-flight grpc://127.0.0.1:{port}");
    let mut job = Job::start(store.path(), WriterOptions::default());
    for _ in 0..2 {
        let collector = start_collector(fleet.path(), port);
        job.step(10).step(10);
        let status = start(store.path(), &flags).finish(TIMEOUT).remove(0);
        assert!(
            status.is_complete() && status.counters.failures == 0,
            "{status}"
        );
        collector.terminate();
    }
}

#[test]
fn columns_of_a_later_version_are_sent_on() {
    let source = finished(1, 3);
    let parts = |store: &Path| Store::unchecked(&[store]).scan(Table::Kernels).parts();
    let part = parts(source.path()).unwrap().remove(0);
    let batch = part.batches().next().unwrap().unwrap();
    let names = batch
        .schema_ref()
        .fields()
        .iter()
        .map(|it| it.name().as_str());
    let added = ("added", batch["stream"].clone());
    let wider = RecordBatch::try_from_iter(names.zip(batch.columns().to_vec()).chain([added]));

    for is_finished in [false, true] {
        let (fleet, region, port) = (scratch(), scratch(), free_port());
        let now = Timestamp::now();
        let mut replica = Replica::open(&fleet, WriterOptions::default(), now).unwrap();
        (replica.append(part.segment(), 0, wider.as_ref().unwrap(), now)).unwrap();
        if is_finished {
            replica.finish().unwrap();
        }
        let collector = start_collector(region.path(), port);
        let push = format!("push . --arrow-flight grpc://127.0.0.1:{port}");
        expect(true, &mut gpufl(fleet.path(), &push));
        collector.terminate();
        let received = parts(region.path()).unwrap().remove(0);
        let received = received.whole_batches_from(0).next().unwrap().unwrap();
        assert_eq!(&received["added"], &batch["stream"]);
    }
}

#[test]
fn either_side_may_be_killed_at_any_moment() {
    let (fleet, store, port) = (scratch(), scratch(), free_port());
    let collect = || start_collector(fleet.path(), port);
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
