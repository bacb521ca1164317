//! Servers that are down, slow, limiting or killed, and a sender that is killed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use gpufl_store::{Limits, Retention, Store, Table, WriterOptions};
use tonic::Code;

use crate::support::mock::{Mock, PROTOCOLS, Reply, for_each_protocol, totals};
use crate::support::recording::{Job, expected, finished};
use crate::support::*;

#[test]
fn a_server_that_is_down_then_killed_in_mid_request_gets_everything() {
    for_each_protocol(|(sink, path)| {
        let (store, port) = (finished(2, 3), free_port());
        let sinks = start(
            store.path(),
            &format!("--{sink} http://127.0.0.1:{port}{path} --sink-option {sink}.concurrency=1"),
        );
        wait_until(|| sinks.status()[0].counters.failures > 0);
        let first = Mock::start_on(
            port,
            None,
            |n, _| if n < 5 { Reply::Accept } else { Reply::Hang },
        );
        wait_until(|| first.requests().len() == 6);
        let mut requests = first.requests().clone();
        drop(first);
        // Another test's child holds a copy of the listener until it execs.
        wait_until(|| std::net::TcpStream::connect(("127.0.0.1", port)).is_err());
        let second = Mock::start_on(port, None, |_, _| Reply::Accept);
        assert!(sinks.finish(TIMEOUT)[0].is_complete());
        requests.extend(second.requests().clone());
        assert_eq!(totals(&requests), expected(store.path()));
    });
}

#[test]
fn a_server_that_is_slow_failing_and_limiting_gets_everything() {
    for_each_protocol(|protocol| {
        let store = finished(1, 3);
        let mock = Mock::start(|n, _| match n {
            1 => Reply::Hang,
            3 => Reply::Fail(503, Code::Unavailable, "starting".into()),
            5 => Reply::Limit(1),
            _ => Reply::Accept,
        });
        let flags = format!(
            "{} --sink-option {}.timeout=5s",
            mock.serial_flags(protocol),
            protocol.0
        );
        let status = start(store.path(), &flags).finish(TIMEOUT).remove(0);
        assert!(status.is_complete(), "{status}");
        assert!(status.counters.failures >= 3);
        assert_eq!(mock.totals(), expected(store.path()));
        // A lower bound, which a slow machine cannot break.
        let requests = mock.requests();
        assert!(requests[6].received - requests[5].received >= Duration::from_secs(1));
    });
}

#[test]
fn a_sender_that_is_killed_in_mid_send_resumes() {
    for_each_protocol(|protocol| {
        let store = finished(2, 3);
        let mock = Mock::start(|n, _| {
            if n % 7 == 6 {
                Reply::Hang
            } else {
                Reply::Accept
            }
        });
        let push = || {
            gpufl(
                store.path(),
                &format!("push . {}", mock.serial_flags(protocol)),
            )
        };
        for kills in 1..=3 {
            let _killed = Process::spawn(&mut push());
            wait_until(|| mock.requests().len() == 7 * kills);
        }
        expect(true, &mut push());
        assert_eq!(mock.totals(), expected(store.path()));
    });
}

#[test]
fn a_lost_answer_repeats_just_that_request_unchanged() {
    let store = scratch();
    let mut job = Job::start(store.path(), WriterOptions::default());
    job.step(3);
    let mock = Mock::start(|n, _| {
        if n == 4 {
            Reply::AcceptAndHang
        } else {
            Reply::Accept
        }
    });
    let push = || {
        gpufl(
            store.path(),
            &format!("push . {}", mock.serial_flags(PROTOCOLS[1])),
        )
    };
    let killed = Process::spawn(&mut push());
    wait_until(|| mock.requests().len() == 5);
    drop(killed);
    // The segment grows and rolls meanwhile.
    job.step(3);
    job.finish();
    expect(true, &mut push());
    let copy = mock.requests().remove(5);
    let original = mock.requests()[4].clone();
    assert_eq!(
        (copy.labels, copy.profile),
        (original.labels, original.profile)
    );
    assert_eq!(mock.totals(), expected(store.path()));
}

#[test]
fn bad_data_is_counted_but_bad_credentials_lose_nothing() {
    for_each_protocol(|protocol| {
        let (store, fixed) = (finished(1, 3), Arc::new(AtomicBool::new(false)));
        let is_fixed = fixed.clone();
        let mock = Mock::start(
            move |_, request| match request.labels["__name__"].as_str() {
                _ if !is_fixed.load(Ordering::SeqCst) => {
                    Reply::Fail(401, Code::Unauthenticated, "who?".into())
                }
                "cpu_time" => Reply::Fail(400, Code::InvalidArgument, "not that".into()),
                _ => Reply::Accept,
            },
        );
        let status = start(store.path(), &mock.flags(protocol))
            .finish(TIMEOUT)
            .remove(0);
        assert!(!status.finished && status.error.unwrap().contains("who?"));
        fixed.store(true, Ordering::SeqCst);
        let status = start(store.path(), &mock.flags(protocol))
            .finish(TIMEOUT)
            .remove(0);
        assert_eq!(
            status.to_string(),
            format!("{}: 20 rows sent, 2 refused rows", protocol.0)
        );
        let mut expected = expected(store.path());
        expected.retain(|stack, _| !stack.starts_with("cpu_time"));
        assert_eq!(mock.totals(), expected);
    });
}

#[test]
fn push_does_not_wait_past_its_limit_for_a_server_that_asks_it_to() {
    for_each_protocol(|protocol| {
        let (store, mock) = (finished(1, 3), Mock::start(|_, _| Reply::Limit(86_400)));
        let push = format!("push . {} --retry-for 10m", mock.flags(protocol));
        let push = Process::spawn(&mut gpufl(store.path(), &push));
        wait_until(|| push.output().contains("gpufl: not everything was sent"));
        let why = "slow down; it asks for a wait that would pass the 600s of --retry-for";
        assert!(push.output().contains(why), "{}", push.output());
        assert_eq!(mock.requests().len(), 1);
    });
}

#[test]
fn an_error_that_forbids_a_retry_is_counted_and_passed() {
    for protocol in PROTOCOLS
        .into_iter()
        .filter(|(sink, _)| *sink != "pyroscope")
    {
        let store = finished(1, 3);
        let mock = Mock::start(|_, request| match request.labels["__name__"].as_str() {
            "cpu_time" => Reply::Fail(500, Code::Unknown, "never that".into()),
            _ => Reply::Accept,
        });
        let push = format!("push . {}", mock.flags(protocol));
        let stderr = expect(false, &mut gpufl(store.path(), &push));
        for words in ["20 rows sent, 2 refused rows\n", "never that"] {
            assert!(stderr.contains(words), "{protocol:?}: {words}");
        }
    }
}

#[test]
fn a_dead_sink_holds_up_neither_another_nor_the_end() {
    let (store, dead, live) = (
        finished(1, 3),
        Mock::start(|_, _| Reply::Hang),
        Mock::start(|_, _| Reply::Accept),
    );
    let flags = format!(
        "{} {} --sink-option parca.timeout=1h",
        dead.flags(PROTOCOLS[0]),
        live.flags(PROTOCOLS[1])
    );
    let sinks = start(store.path(), &flags);
    let expected = expected(store.path());
    wait_until(|| live.totals() == expected && dead.requests().len() == 1);
    assert_eq!(
        sinks.finish(Duration::from_millis(50))[0].to_string(),
        "parca: 0 rows sent, and more to send"
    );
}

#[test]
fn what_expires_during_an_outage_is_counted() {
    let (store, mock) = (scratch(), Mock::start(|_, _| Reply::Accept));
    let flags = mock.flags(PROTOCOLS[0]);
    let summary = Limits {
        age: Some(Duration::from_secs(50)),
        bytes: None,
    };
    let retention = Some(Retention {
        summary,
        ..Retention::default()
    });
    let mut job = Job::start(
        store.path(),
        WriterOptions {
            segment_bytes: 1,
            retention,
            ..Default::default()
        },
    );
    job.step(1);
    assert!(start(store.path(), &flags).finish(TIMEOUT)[0].is_complete());
    for _ in 0..8 {
        job.step(1);
    }
    let left = Store::open(&[&store])
        .unwrap()
        .scan(Table::Aggregates)
        .parts()
        .unwrap()
        .len();
    let status = start(store.path(), &flags).finish(TIMEOUT).remove(0);
    assert!(left < 8);
    assert_eq!(
        (status.counters.expired_files, mock.requests().len()),
        (8 - left as u64, 12 * (1 + left))
    );
    assert!(
        start(store.path(), &flags).finish(TIMEOUT)[0].is_complete(),
        "it is counted once"
    );
}

#[test]
fn a_store_that_is_emptied_gets_its_cursor_back() {
    let (store, mock) = (scratch(), Mock::start(|_, _| Reply::Accept));
    let flags = format!(
        "{} --sink-option parca.interval=1h",
        mock.flags(PROTOCOLS[0])
    );
    let mut job = Job::start(store.path(), WriterOptions::default());
    job.step(3);
    let sinks = start(store.path(), &flags);
    wait_until(|| mock.totals() == expected(store.path()));
    // A rename, since the sink may still be saving its cursor.
    let bin = scratch();
    for entry in std::fs::read_dir(&store).unwrap().map(Result::unwrap) {
        std::fs::rename(entry.path(), bin.path().join(entry.file_name())).unwrap();
    }
    job.step(3);
    job.finish();
    assert!(sinks.finish(TIMEOUT)[0].finished);
    let sent = mock.requests().len();
    assert!(start(store.path(), &flags).finish(TIMEOUT)[0].is_complete());
    assert_eq!(mock.requests().len(), sent, "a restart repeats nothing");
}

#[test]
fn a_damaged_file_is_counted_and_passed() {
    let (store, mock) = (scratch(), Mock::start(|_, _| Reply::Accept));
    Job::start(
        store.path(),
        WriterOptions {
            segment_bytes: 1,
            ..Default::default()
        },
    )
    .step(1)
    .step(1);
    let parts = Store::open(&[&store])
        .unwrap()
        .scan(Table::Aggregates)
        .parts()
        .unwrap();
    std::fs::write(store.path().join(parts[0].relative_path()), "junk").unwrap();
    let status = start(store.path(), &mock.flags(PROTOCOLS[0]))
        .finish(TIMEOUT)
        .remove(0);
    assert_eq!(
        status.to_string(),
        "parca: 14 rows sent, 1 unreadable files"
    );
}
