//! What a healthy server gets.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gpufl_store::{ProfileType, Timestamp, WriterOptions};
use tonic::Code;

use crate::support::mock::{Mock, PROTOCOLS, Reply};
use crate::support::recording::{Job, copy_of_fixture, expected, expected_of, finished};
use crate::support::*;

#[test]
fn push_sends_every_profile_with_valid_labels_once() {
    let store = finished(2, 5);
    for protocol in PROTOCOLS {
        let mock = Mock::start(|_, _| Reply::Accept);
        let push = |extra| {
            expect(
                true,
                &mut gpufl(
                    store.path(),
                    &format!("push . {}{extra}", mock.flags(protocol)),
                ),
            )
        };
        push("");
        assert_eq!(mock.totals(), expected(store.path()));
        let labels = [
            ("__name__", "gpu_time"),
            ("app_kubernetes_io_part_of", "llm"),
            ("gpu_model", "NVIDIA H200"),
            ("gpu_uuid", "GPU-1"),
            ("host", "node-1"),
            ("rank", "0"),
            ("service_name", "train"),
        ];
        assert_eq!(
            mock.requests()[0].labels,
            labels
                .map(|(name, value)| (name.into(), value.into()))
                .into()
        );
        assert!(push("").contains("nothing is new"));
        assert_eq!(mock.requests().len(), 24);
        push(" --again");
        assert_eq!(mock.requests().len(), 48);
    }
}

#[test]
fn a_rank_that_was_corrected_is_sent_and_exported_as_it_was_last_stored() {
    let store = tempfile::tempdir().unwrap();
    let mut job = Job::start(store.path(), WriterOptions::default()).with_ranks(1);
    job.step(1);
    job.relabel_rank(0, "7");
    job.step(1);
    job.writer.finish(job.now).unwrap();
    let mock = Mock::start(|_, _| Reply::Accept);
    let run = |words: &str| expect(true, &mut gpufl(store.path(), words));
    run(&format!("push . {}", mock.flags(PROTOCOLS[0])));
    let ranks = BTreeSet::from_iter(mock.requests().iter().map(|it| it.labels["rank"].clone()));
    assert_eq!(ranks, ["7".into()].into());
    run("export . --format ndjson --table processes -o processes.ndjson");
    let rows = std::fs::read_to_string(store.path().join("processes.ndjson")).unwrap();
    assert!(
        rows.lines().count() == 1 && rows.contains(r#""rank":"7""#),
        "{rows}"
    );
}

#[test]
fn idle_time_is_sent_on_request_and_once_even_after_a_failure() {
    let store = copy_of_fixture();
    let wanted = expected_of(store.path(), &[ProfileType::GpuIdle], &[]);
    assert!(wanted.len() > 10);
    for protocol @ (sink, _) in PROTOCOLS {
        let has_failed = AtomicBool::new(false);
        let mock = Mock::start(move |_, request| {
            match request.labels["__name__"] == "gpu_idle" && !has_failed.swap(true, Relaxed) {
                true => Reply::Fail(503, Code::Unavailable, "down".into()),
                false => Reply::Accept,
            }
        });
        let push = format!(
            "push . {} --sink-option {sink}.idle=true",
            mock.flags(protocol)
        );
        expect(true, &mut gpufl(store.path(), &push));
        assert!(expect(true, &mut gpufl(store.path(), &push)).contains("nothing is new"));
        let mut all = expected(store.path());
        all.extend(wanted.clone());
        assert_eq!(mock.totals(), all);
        let labels = |name| {
            let requests = mock.requests();
            let of_type = requests.iter().filter(|it| it.labels["__name__"] == name);
            let mut labels = of_type.map(|it| it.labels.clone()).max().unwrap();
            labels.remove("__name__");
            labels
        };
        assert_eq!(labels("gpu_idle"), labels("gpu_time"));
    }
}

#[test]
fn each_sink_has_its_own_labels() {
    let (store, few, many) = (
        finished(1, 2),
        Mock::start(|_, _| Reply::Accept),
        Mock::start(|_, _| Reply::Accept),
    );
    let options = "--sink-option parca.labels= --sink-option pyroscope.labels=pid,range --sink-option pyroscope.max_series=11";
    let flags = format!(
        "{} {} {options}",
        few.flags(PROTOCOLS[0]),
        many.serial_flags(PROTOCOLS[1])
    );
    assert!(
        start(store.path(), &flags)
            .finish(TIMEOUT)
            .iter()
            .all(|status| status.is_complete())
    );
    let names = |mock: &Mock| {
        mock.requests()[0]
            .labels
            .keys()
            .cloned()
            .collect::<Vec<_>>()
    };
    assert_eq!(names(&few), ["__name__", "service_name"]);
    assert_eq!(names(&many), ["__name__", "pid", "range", "service_name"]);
    assert_eq!(many.requests()[11].labels["service_name"], "gpufl_overflow");
    assert_eq!(
        [few.totals(), many.totals()],
        [expected(store.path()), expected(store.path())]
    );
}

#[test]
fn a_live_store_is_followed_across_rolls_and_restarts() {
    let (store, mock) = (scratch(), Mock::start(|_, _| Reply::Accept));
    let flags = format!(
        "{} --sink-option parca.interval=20ms",
        mock.flags(PROTOCOLS[0])
    );
    let mut job = Job::start(
        store.path(),
        WriterOptions {
            segment_bytes: 12_000,
            ..Default::default()
        },
    );
    for _ in 0..3 {
        let sinks = start(store.path(), &flags);
        for _ in 0..3 {
            job.step(3);
            let expected = expected(store.path());
            wait_until(|| mock.totals() == expected);
        }
        assert!(sinks.finish(TIMEOUT)[0].is_complete());
    }
    job.step(3);
    job.finish();
    assert!(start(store.path(), &flags).finish(TIMEOUT)[0].is_complete());
    assert_eq!(mock.totals(), expected(store.path()));
}

#[test]
fn two_agents_on_one_store_send_it_once() {
    let (store, mock) = (finished(1, 2), Mock::start(|_, _| Reply::Accept));
    let first = start(store.path(), &mock.flags(PROTOCOLS[1]));
    wait_until(|| mock.requests().len() == 12);
    let second = start(store.path(), &mock.flags(PROTOCOLS[1]));
    wait_until(|| {
        second.status()[0]
            .error
            .as_ref()
            .is_some_and(|error| error.contains("another gpufl"))
    });
    first.finish(TIMEOUT);
    wait_until(|| second.status()[0].error.is_none());
    assert_eq!(mock.totals(), expected(store.path()));
}

#[test]
fn a_backlog_is_split_to_fit_the_default_limits() {
    let (store, mock) = (finished(1, 17_000), Mock::start(|_, _| Reply::Accept));
    let flags = format!(
        "{} --sink-option pyroscope.labels=",
        mock.flags(PROTOCOLS[1])
    );
    assert!(start(store.path(), &flags).finish(TIMEOUT)[0].is_complete());
    assert_eq!(mock.totals(), expected(store.path()));
    assert!(
        mock.requests()
            .iter()
            .all(|request| request.bytes < 2_000_000 && request.profile.sample.len() <= 16_000)
    );
}

#[test]
fn a_server_with_a_lower_limit_gets_smaller_profiles_at_distinct_times() {
    let store = finished(1, 300);
    for protocol in PROTOCOLS {
        let mock = Mock::start(|_, request| match request.bytes {
            ..5000 => Reply::Accept,
            _ => Reply::Fail(
                413,
                Code::ResourceExhausted,
                "grpc: received message larger than max".into(),
            ),
        });
        assert!(start(store.path(), &mock.flags(protocol)).finish(TIMEOUT)[0].is_complete());
        assert_eq!(mock.totals(), expected(store.path()));
        let requests = mock.requests();
        let accepted = || requests.iter().filter(|request| request.accepted);
        let moments: BTreeSet<_> = accepted()
            .map(|request| (&request.labels, request.profile.time_nanos / 1_000_000))
            .collect();
        assert!(moments.len() > 20 && moments.len() == accepted().count());
    }
}

#[test]
fn old_data_is_counted_and_can_be_moved_to_now() {
    let store = scratch();
    let mut job = Job::start_at(
        Timestamp(1_700_000_000_000_000_000),
        store.path(),
        WriterOptions::default(),
    );
    job.step(2).step(2);
    job.finish();
    let mock = Mock::start(
        |_, request| match Timestamp::now().0 - request.profile.time_nanos {
            0..3_600_000_000_000 => Reply::Accept,
            _ => Reply::Fail(
                400,
                Code::Unknown,
                "profile is outside of ingestion window".into(),
            ),
        },
    );
    let push = format!("push . {}", mock.flags(PROTOCOLS[2]));
    let stderr = expect(false, &mut gpufl(store.path(), &push));
    assert!(
        stderr.contains("otlp: 0 rows sent, 36 too old rows")
            && stderr.contains("add --as-now --again")
    );
    assert_eq!(mock.requests().len(), 24);
    expect(
        true,
        &mut gpufl(store.path(), &format!("{push} --as-now --again")),
    );
    assert_eq!(mock.totals(), expected(store.path()));
}
