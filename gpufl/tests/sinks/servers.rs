//! A real Parca, Pyroscope and OpenTelemetry Collector, which CI does not have. `docs/backends.md` says how to run this.

use std::path::Path;
use std::time::{Duration, Instant};

use base64::Engine;
use gpufl_proto::{Message, otlp, pprof};
use gpufl_store::{ProfileType, Store, Timestamp};
use serde_json::json;

use crate::peers::otlp_server_totals;
use crate::support::mock::inflate;
use crate::support::recording::*;
use crate::support::*;

const MINUTE: Duration = Duration::from_secs(60);

/// Gives the profile of one type that a selector matches, over the last two hours.
type Query = fn(&str, ProfileType, &str) -> pprof::Profile;

fn type_id(profile_type: ProfileType) -> String {
    let (name, unit) = (
        gpufl_proto::pprof_encoder::type_name(profile_type),
        profile_type.unit(),
    );
    format!("{name}:{name}:{unit}:{name}:{unit}")
}

fn time_range() -> (Timestamp, Timestamp) {
    (
        Timestamp::now().before(120 * MINUTE),
        Timestamp::now().after(MINUTE),
    )
}

fn fetch(request: impl FnOnce(reqwest::Client) -> reqwest::RequestBuilder) -> (bool, Vec<u8>) {
    // This has the library choose its TLS provider.
    config("--pyroscope http://127.0.0.1:1");
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let response = request(reqwest::Client::builder().no_proxy().build().unwrap())
            .send()
            .await
            .unwrap();
        (
            response.status().is_success(),
            response.bytes().await.unwrap().into(),
        )
    })
}

fn query_parca(server: &str, profile_type: ProfileType, selector: &str) -> pprof::Profile {
    let (start, end) = time_range();
    let parameters = [
        ("mode", "MODE_MERGE".into()),
        ("report_type", "REPORT_TYPE_PPROF".into()),
        (
            "merge.query",
            format!("{}:delta{{{selector}}}", type_id(profile_type)),
        ),
        ("merge.start", start.to_string()),
        ("merge.end", end.to_string()),
    ];
    let url = reqwest::Url::parse_with_params(&format!("{server}/api/profiles/query"), parameters)
        .unwrap();
    let (success, body) = fetch(|client| client.get(url));
    assert!(success, "{}", String::from_utf8_lossy(&body));
    let answer: serde_json::Value = serde_json::from_slice(&body).unwrap();
    let bytes = base64::prelude::BASE64_STANDARD
        .decode(answer["pprof"].as_str().unwrap())
        .unwrap();
    pprof::Profile::decode(&*inflate(&bytes)).unwrap()
}

fn query_pyroscope(server: &str, profile_type: ProfileType, selector: &str) -> pprof::Profile {
    #[derive(prost::Message)]
    struct Request {
        #[prost(string, tag = "1")]
        profile_type: String,
        #[prost(string, tag = "2")]
        selector: String,
        #[prost(int64, tag = "3")]
        start_ms: i64,
        #[prost(int64, tag = "4")]
        end_ms: i64,
        #[prost(int64, tag = "5")]
        max_nodes: i64,
    }
    let (start, end) = time_range();
    let request = Request {
        profile_type: type_id(profile_type),
        selector: format!("{{{selector}}}"),
        start_ms: start.0 / 1_000_000,
        end_ms: end.0 / 1_000_000,
        max_nodes: 1_000_000,
    };
    let url = format!("{server}/querier.v1.QuerierService/SelectMergeProfile");
    let (success, body) = fetch(|client| {
        client
            .post(url)
            .header("content-type", "application/proto")
            .body(request.encode_to_vec())
    });
    assert!(success, "{}", String::from_utf8_lossy(&body));
    pprof::Profile::decode(&*body).unwrap()
}

/// A copy of the recording from a real GPU, one whose profiles must be split and pass Pyroscope's
/// rate limit, and two minutes of sixteen ranks.
fn recordings() -> [tempfile::TempDir; 3] {
    [
        copy_of_fixture(),
        finished(2, 12_000),
        finished_with_ranks(16, 12, 100),
    ]
}

/// What each of some labels selects: as `--match` conditions, and as a selector. Each also names the
/// service, without which Pyroscope finds only what it has compacted.
fn selections(store: &Path) -> Vec<(Vec<String>, String)> {
    let store = Store::open(&[store]).unwrap();
    let (process, host) = store
        .processes()
        .unwrap()
        .into_values()
        .max_by_key(|(process, _)| process.pid)
        .unwrap();
    let service = process.labels["service_name"].clone();
    let labels = process
        .labels
        .into_iter()
        .filter(|(key, _)| key != "container_id")
        .chain([("host".into(), host)]);
    let selections = labels.map(|(key, value)| {
        let name = key.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        (
            vec![format!("service_name={service}"), format!("{key}={value}")],
            format!("service_name={service:?},{name}={value:?}"),
        )
    });
    selections.collect()
}

/// Prints how long it took, for `--nocapture`.
fn push(store: &Path, flags: &str) {
    let mut push = gpufl(store, &format!("push . --as-now --retry-for 60s {flags}"));
    let start = Instant::now();
    let said = expect(true, push.env_remove("GPUFL_LOG"));
    eprintln!("{flags} took {:.1?}: {said}", start.elapsed());
}

/// Pushes by each of `flags`, and checks that the server's profiles grow by exactly the recording's.
fn check(variable: &str, query: Query, flags: &[(&str, &str)]) {
    let server =
        std::env::var(variable).unwrap_or_else(|_| panic!("set {variable} to the server's URL"));
    let stores = recordings();
    let read = |selector: &str| {
        let mut folded = Folded::new();
        for profile_type in TYPES {
            add_pprof(
                &mut folded,
                profile_type.name(),
                &query(&server, profile_type, selector),
            );
        }
        folded
    };
    for (store, (sink, path)) in stores
        .iter()
        .flat_map(|store| flags.iter().map(move |flag| (store, flag)))
    {
        let selections = selections(store.path());
        let before: Vec<_> = selections
            .iter()
            .map(|(_, selector)| read(selector))
            .collect();
        push(store.path(), &format!("--{sink} {server}{path}"));
        for ((matches, selector), mut wanted) in selections.iter().zip(before) {
            for (stack, value) in expected_of(store.path(), &TYPES, matches) {
                *wanted.entry(stack).or_default() += value;
            }
            let start = Instant::now();
            loop {
                let found = read(selector);
                if found == wanted {
                    break;
                }
                let first = |a: &Folded, b: &Folded| {
                    a.clone()
                        .into_iter()
                        .find(|(stack, value)| b.get(stack) != Some(value))
                };
                let (missing, extra) = (first(&wanted, &found), first(&found, &wanted));
                assert!(
                    start.elapsed() < MINUTE,
                    "--{sink} {path} {{{selector}}}: wanted {missing:?}, found {extra:?}"
                );
                std::thread::sleep(Duration::from_secs(1));
            }
        }
    }
}

#[test]
#[ignore = "needs a Parca server at GPUFL_TEST_PARCA"]
fn parca_gives_back_what_was_pushed() {
    check(
        "GPUFL_TEST_PARCA",
        query_parca,
        &[("parca", ""), ("otlp", "")],
    );
}

#[test]
#[ignore = "needs a Pyroscope server at GPUFL_TEST_PYROSCOPE"]
fn pyroscope_gives_back_what_was_pushed() {
    check(
        "GPUFL_TEST_PYROSCOPE",
        query_pyroscope,
        &[("pyroscope", ""), ("otlp", ""), ("otlp", otlp::HTTP_PATH)],
    );
}

/// The Collector passes the profiles on to a server that prints them. Its batching merges the
/// dictionaries of many requests, in which we have each function twice.
#[test]
#[ignore = "needs the Collector's binary at GPUFL_TEST_OTELCOL"]
fn the_opentelemetry_collector_passes_on_what_was_pushed() {
    let binary = std::env::var("GPUFL_TEST_OTELCOL").expect("set GPUFL_TEST_OTELCOL");
    let batching = json!({"batch": {"min_size": 2000, "max_size": 5000, "flush_timeout": "200ms"}});
    for (queue, path) in [(json!({"enabled": false}), ""), (batching, otlp::HTTP_PATH)] {
        for store in recordings() {
            let mut printer = Process::spawn(&mut tool("peers/otlp-server"));
            let address = format!("127.0.0.1:{}", free_port());
            let protocol = if path.is_empty() { "grpc" } else { "http" };
            let exporter = json!({"endpoint": printer.address(), "tls": {"insecure": true}, "sending_queue": queue});
            let settings = json!({
                "receivers": {"otlp": {"protocols": {protocol: {"endpoint": address}}}},
                "exporters": {"otlp_grpc": exporter},
                "service": {
                    "telemetry": {"metrics": {"level": "none"}},
                    "pipelines": {"profiles": {"receivers": ["otlp"], "exporters": ["otlp_grpc"]}},
                },
            });
            std::fs::write(store.path().join("otelcol.yaml"), settings.to_string()).unwrap();
            let mut command = std::process::Command::new(&binary);
            command.args([
                "--config=otelcol.yaml",
                "--feature-gates=service.profilesSupport",
            ]);
            let collector = Process::spawn(command.env_clear().current_dir(&store));
            push(store.path(), &format!("--otlp http://{address}{path}"));
            // It empties its queue before it ends.
            collector.terminate();
            assert!(
                otlp_server_totals(&printer) == expected(store.path()),
                "{protocol}"
            );
        }
    }
}
