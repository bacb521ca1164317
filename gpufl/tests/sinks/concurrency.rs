//! Many requests in flight: enough to keep up with Pyroscope 2, and each counted once.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use tonic::Code;

use crate::support::mock::{Mock, PROTOCOLS, Reply, for_each_protocol};
use crate::support::recording::{expected, finished, finished_with_ranks};
use crate::support::*;

fn concurrent(mock: &Mock, protocol @ (sink, _): (&str, &str)) -> String {
    format!(
        "{} --sink-option {sink}.concurrency=32",
        mock.flags(protocol)
    )
}

/// Pyroscope flushes twenty times in those ten seconds.
#[test]
fn ten_seconds_of_sixteen_ranks_take_four_flushes() {
    for protocol in PROTOCOLS.into_iter().filter(|(sink, _)| *sink != "parca") {
        let store = finished_with_ranks(16, 1, 20);
        let mock = Mock::start(|_, _| Reply::AcceptAtFlush);
        let sinks = start(store.path(), &mock.flags(protocol));
        for received in [1, 33, 65, 96] {
            wait_until(|| mock.requests().len() >= received);
            assert_eq!(mock.requests().len(), received);
            mock.flush();
        }
        assert!(sinks.finish(TIMEOUT)[0].is_complete());
        assert_eq!(mock.totals(), expected(store.path()));
    }
}

#[test]
fn failures_among_requests_in_flight_lose_and_repeat_nothing() {
    for_each_protocol(|protocol| {
        let store = finished_with_ranks(8, 2, 100);
        let mock = Mock::start(|n, request| match (n, request.bytes) {
            (7 | 8 | 40, _) => Reply::Fail(503, Code::Unavailable, "starting".into()),
            (20 | 70, _) => Reply::Limit(1),
            (10.., 3000..) => Reply::Fail(413, Code::ResourceExhausted, "larger than max".into()),
            _ => Reply::Accept,
        });
        let status = start(store.path(), &concurrent(&mock, protocol)).finish(TIMEOUT);
        assert!(status[0].is_complete(), "{}", status[0]);
        assert!(mock.requests().iter().filter(|it| !it.accepted).count() > 5);
        assert_eq!(mock.totals(), expected(store.path()));
    });
}

#[test]
fn a_restart_sends_only_the_requests_that_had_no_answer() {
    for_each_protocol(|protocol| {
        let (store, is_stuck) = (finished(2, 3), Arc::new(AtomicBool::new(true)));
        let stuck = is_stuck.clone();
        let mock = Mock::start(move |_, request| {
            match stuck.load(SeqCst) && request.labels["__name__"] == "sync_wait" {
                true => Reply::Hang,
                false => Reply::Accept,
            }
        });
        let flags = concurrent(&mock, protocol);
        let sinks = start(store.path(), &flags);
        wait_until(|| sinks.status()[0].counters.sent_rows == 40 && mock.requests().len() == 24);
        sinks.finish(Duration::ZERO);
        is_stuck.store(false, SeqCst);
        let sinks = start(store.path(), &flags);
        wait_until(|| sinks.status()[0].counters.sent_rows == 4);
        assert!(sinks.finish(TIMEOUT)[0].is_complete());
        assert_eq!(mock.totals(), expected(store.path()));
    });
}

#[test]
fn a_failing_server_gets_one_request_at_a_time() {
    let store = finished(1, 3);
    let mock = Mock::start(|n, _| match n {
        0 => Reply::Accept,
        _ => Reply::Fail(503, Code::Unavailable, "down".into()),
    });
    let sinks = start(store.path(), &mock.flags(PROTOCOLS[1]));
    wait_until(|| mock.requests().len() >= 14);
    sinks.finish(Duration::ZERO);
    let retries = &mock.requests()[12..];
    assert!(retries.iter().all(|it| it.labels == retries[0].labels));
}

/// These are Pyroscope 2.0's answers. It names no wait, and by OTLP gives codes that forbid a retry.
#[test]
fn pyroscopes_rate_limit_loses_nothing() {
    const LIMIT: &str = "push rate limit (4.0 MiB) exceeded while adding 170 KiB";
    for protocol in PROTOCOLS.into_iter().filter(|(sink, _)| *sink != "parca") {
        let (status, message) = match protocol.0 {
            "pyroscope" => (
                429,
                format!(r#"{{"code":"resource_exhausted","message":"{LIMIT}"}}"#),
            ),
            _ => (
                500,
                format!(
                    "failed to make a GRPC request: push series with index 0 and id 1 failed: resource_exhausted: {LIMIT}"
                ),
            ),
        };
        let store = finished(2, 3);
        let mock = Mock::start(move |n, _| match n {
            10..20 => Reply::Fail(status, Code::Unknown, message.clone()),
            _ => Reply::Accept,
        });
        assert!(start(store.path(), &mock.flags(protocol)).finish(TIMEOUT)[0].is_complete());
        assert_eq!(mock.totals(), expected(store.path()));
    }
}
