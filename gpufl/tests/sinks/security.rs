//! TLS, credentials, and settings that are wrong.

use gpufl_sinks::SinksConfig;
use gpufl_store::Table;
use tonic::Code;

use crate::support::mock::{Mock, PROTOCOLS, Reply};
use crate::support::recording::{expected, finished, rows};
use crate::support::*;

fn options(sink: &str, options: &[&str]) -> String {
    options
        .iter()
        .map(|option| format!(" --sink-option {sink}.{option}"))
        .collect()
}

const MUTUAL_TLS: [&str; 3] = [
    "ca_file=ca.pem",
    "cert_file=client.pem",
    "key_file=client.key",
];

#[test]
fn every_protocol_takes_certificates_credentials_and_headers() {
    let store = finished(1, 1);
    certificates(store.path());
    std::fs::write(store.path().join("token"), "s3cr3t-token\n").unwrap();
    for protocol in PROTOCOLS {
        let mock = Mock::start_on(0, Some(store.path()), |_, _| Reply::Accept);
        let push = |settings: &[&str]| {
            gpufl(
                store.path(),
                &format!(
                    "push . --retry-for 0s {}{}",
                    mock.flags(protocol),
                    options(protocol.0, settings)
                ),
            )
        };
        expect(false, &mut push(&MUTUAL_TLS[..1]));
        let stderr = expect(
            false,
            &mut push(&["ca_file=client.pem", MUTUAL_TLS[1], MUTUAL_TLS[2]]),
        );
        assert!(stderr.contains("UnknownIssuer"));
        assert!(mock.requests().is_empty());

        let extra = [
            "bearer_token_file=token",
            "tenant=team-a",
            "headers.X-Api-Key=s3cr3t-key",
        ];
        let stderr = expect(true, &mut push(&[MUTUAL_TLS, extra].concat()));
        assert!(!stderr.contains("s3cr3t"));
        assert_eq!(mock.totals(), expected(store.path()));
        let headers = mock.requests()[0].headers.clone();
        let values = ["authorization", "x-scope-orgid", "x-api-key"].map(|name| &headers[name]);
        assert_eq!(values, ["Bearer s3cr3t-token", "team-a", "s3cr3t-key"]);
    }
}

#[test]
fn a_secret_that_a_server_echoes_stays_out_of_the_log() {
    let store = finished(1, 1);
    for protocol in PROTOCOLS {
        let mock = Mock::start(|_, request| {
            let header = request.headers["authorization"].to_str().unwrap();
            Reply::Fail(
                401,
                Code::Unauthenticated,
                format!("\x1b[2Jbad {header} (hunter2)"),
            )
        });
        let mut push = gpufl(store.path(), &format!("push . {}", mock.flags(protocol)));
        let prefix = format!("GPUFL_{}", protocol.0.to_uppercase());
        push.env(format!("{prefix}_USERNAME"), "ann")
            .env(format!("{prefix}_PASSWORD"), "hunter2");
        let stderr = expect(false, &mut push);
        assert_eq!(
            mock.requests()[0].headers["authorization"],
            "Basic YW5uOmh1bnRlcjI="
        );
        assert!(stderr.contains("[2Jbad [redacted] ([redacted])"));
        assert!(
            !["hunter2", "YW5uOmh1bnRlcjI", "\x1b[2J"]
                .iter()
                .any(|text| stderr.contains(text))
        );
    }
}

#[test]
fn the_collector_checks_certificates_and_tokens() {
    let store = finished(1, 1);
    certificates(store.path());
    let collect = "collect --listen 127.0.0.1:0 --store fleet --cert-file server.pem --key-file server.key --client-ca-file ca.pem";
    let mut collector =
        Process::spawn(gpufl(store.path(), collect).env("GPUFL_COLLECT_BEARER_TOKEN", "right"));
    let address = collector.address();
    let push = |success, settings: &[&str], token| {
        let push = format!(
            "push . --retry-for 0s --arrow-flight grpc+tls://{address}{}",
            options("arrow_flight", settings)
        );
        expect(
            success,
            gpufl(store.path(), &push).env("GPUFL_ARROW_FLIGHT_BEARER_TOKEN", token),
        )
    };
    push(false, &MUTUAL_TLS[..1], "right");
    assert!(push(false, &MUTUAL_TLS, "").contains("Unauthenticated"));
    assert!(push(false, &MUTUAL_TLS, "other").contains("Unauthenticated"));
    let fleet = store.path().join("fleet");
    assert!(rows(&fleet, Table::Recordings).is_empty());
    push(true, &MUTUAL_TLS, "right");
    assert_eq!(
        rows(&fleet, Table::Kernels),
        rows(store.path(), Table::Kernels)
    );
}

#[test]
fn the_collector_will_not_run_open_off_loopback() {
    // The port is taken, so nothing could listen there even if the check were broken.
    let (directory, taken) = (
        scratch(),
        std::net::TcpListener::bind("127.0.0.1:0").unwrap(),
    );
    let collect = format!(
        "collect --listen 0.0.0.0:{} --store fleet",
        taken.local_addr().unwrap().port()
    );
    assert!(
        expect(false, &mut gpufl(directory.path(), &collect)).contains("add --bearer-token-file")
    );
    assert!(!directory.path().join("fleet").exists());
}

#[test]
fn wrong_settings_are_explained_before_anything_is_sent() {
    let cases = [
        (
            "--parca localhost:1",
            "parca: expected a URL such as http://localhost:7070",
        ),
        (
            "--parca http://ann:hunter2@localhost:1",
            "must not hold credentials",
        ),
        ("--parca http://localhost:1/x", "a gRPC address has no path"),
        (
            "--otlp http://localhost:1/v1/traces",
            "ends in /v1development/profiles",
        ),
        (
            "--upload /tmp/x",
            "expected a URL such as s3://bucket/prefix",
        ),
        ("--sink-option hunter2", "takes SINK.KEY=VALUE"),
        ("--sink-option otlp.tenant=a", "add --otlp URL"),
        (
            "--sink-option otlp.password=hunter2",
            "otlp.password: expected one of interval, timeout",
        ),
        (
            "--sink-option otlp.timeout=0s",
            "expected a time such as 10s",
        ),
        (
            "--sink-option otlp.concurrency=0",
            "expected a number from 1 to 255",
        ),
        (
            "--otlp http://localhost:1 --sink-option otlp.raw=true",
            "otlp has no setting `raw`",
        ),
        (
            "--otlp http://localhost:1 --sink-option otlp.username=ann",
            "GPUFL_OTLP_PASSWORD",
        ),
        (
            "--otlp http://localhost:1 --sink-option otlp.ca_file=x",
            "starts with https://",
        ),
        (
            "--otlp https://localhost:1 --sink-option otlp.ca_file=absent",
            "cannot read absent",
        ),
        (
            "--otlp https://localhost:1 --sink-option otlp.ca_file=Cargo.toml",
            "not a PEM file",
        ),
        (
            "--otlp https://localhost:1 --sink-option otlp.key_file=x",
            "go together",
        ),
        (
            "--otlp http://localhost:1 --sink-option otlp.headers.a=hunter2\n",
            "invalid name or value",
        ),
    ];
    for (flags, explanation) in cases {
        let error = expect(false, &mut gpufl(&source("."), &format!("push . {flags}")));
        assert!(
            error.contains(explanation) && !error.contains("hunter2"),
            "{flags}: {error}"
        );
    }
}

#[test]
fn a_config_file_says_the_same_as_flags() {
    let file = r#"{"parca": {"url": "http://localhost:1", "interval": "1m", "labels": ["a", "b"], "frames": "python", "headers": {"k": "hunter2"}}}"#;
    let parsed: SinksConfig = serde_json::from_str(file).unwrap();
    let settings = options(
        "parca",
        &[
            "interval=60s",
            "labels=a,b",
            "frames=python",
            "headers.k=hunter2",
        ],
    );
    assert_eq!(
        parsed,
        config(&format!("--parca http://localhost:1{settings}"))
    );
    assert!(!format!("{parsed:?}").contains("hunter2"));
    for wrong in [r#"{"parka": {}}"#, r#"{"parca": {"uri": ""}}"#] {
        assert!(
            serde_json::from_str::<SinksConfig>(wrong)
                .unwrap_err()
                .to_string()
                .contains("unknown")
        );
    }
}
