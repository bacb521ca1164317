//! Programs that we did not write read what we send.

use std::path::Path;
use std::process::Command;

use gpufl_store::{Table, WriterOptions};

use crate::support::recording::*;
use crate::support::*;

fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

fn python(directory: &Path, arguments: &[&str]) -> Command {
    let mut python = tool("venv/bin/python");
    python
        .arg("-uB")
        .arg(source("tests/sinks/peers.py"))
        .args(arguments)
        .current_dir(directory);
    python.env("AWS_EC2_METADATA_DISABLED", "true");
    python
}

#[test]
fn go_pprof_reads_every_type() {
    let store = finished(2, 3);
    for profile_type in TYPES {
        let mut pprof = tool("peers/pprof");
        let export =
            format!("export . --format pprof --type {profile_type} --group-by rank -o out.pb.gz");
        expect(true, &mut gpufl(store.path(), &export));
        let raw = stdout(
            pprof
                .args(["-raw", "out.pb.gz"])
                .env("HOME", store.path())
                .current_dir(&store),
        );
        let (samples, locations) = raw.split_once("\nLocations\n").unwrap();
        let heading = format!(
            "Samples:\n{}/{}\n",
            profile_type.name().replace('-', "_"),
            profile_type.unit()
        );
        assert!(
            samples.contains(&heading) && samples.contains("rank:[1]"),
            "{raw}"
        );
        // A location reads `1: 0x0 M=1 name file:line:0 s=0()`, and a sample `value: 1 2 3`.
        let frame = |line: &str| {
            Some(
                line.split_once(" M=")?
                    .1
                    .split_once(' ')?
                    .1
                    .rsplit_once(":0 s=")?
                    .0
                    .to_owned(),
            )
        };
        let frames: Vec<_> = locations.lines().map_while(frame).collect();
        let mut folded = Folded::new();
        for (value, ids) in samples
            .lines()
            .filter_map(|line| line.trim().split_once(':'))
        {
            let Ok(value) = value.parse() else { continue };
            let stack = ids
                .split_whitespace()
                .rev()
                .map(|id| frames[id.parse::<usize>().unwrap() - 1].clone());
            add(&mut folded, profile_type.name(), stack, value);
        }
        assert_eq!(
            folded,
            expected_of(store.path(), &[profile_type], &[]),
            "{raw}"
        );
    }
}

#[test]
fn the_opentelemetry_collectors_packages_read_our_otlp() {
    let mut server = tool("peers/otlp-server");
    let (store, mut server) = (finished(2, 3), Process::spawn(&mut server));
    expect(
        true,
        &mut gpufl(
            store.path(),
            &format!("push . --otlp http://{}", server.address()),
        ),
    );
    let mut folded = Folded::new();
    for line in server.output().lines().skip(1) {
        let sample: serde_json::Value = serde_json::from_str(line).unwrap();
        let text = |value: &serde_json::Value| value.as_str().unwrap().to_owned();
        assert_eq!(sample["labels"]["service.name"], "train");
        assert_eq!(
            sample["unit"] == "bytes",
            text(&sample["type"]).ends_with("bytes")
        );
        let frames = sample["frames"].as_array().unwrap().iter().map(text);
        add(
            &mut folded,
            &text(&sample["type"]),
            frames,
            sample["value"].as_u64().unwrap(),
        );
    }
    assert_eq!(folded, expected(store.path()));
}

#[test]
fn pyarrows_flight_server_takes_our_stream() {
    let store = finished(2, 300);
    let mut server = python(store.path(), &["serve"]);
    let mut server = Process::spawn(&mut server);
    expect(
        true,
        &mut gpufl(
            store.path(),
            &format!("push . --arrow-flight grpc://{}", server.address()),
        ),
    );
    let same = |table: &&Table| {
        server
            .output()
            .contains(&format!("\n{table} is the same\n"))
    };
    let tables: Vec<_> = Table::ALL
        .iter()
        .filter(|&&table| !rows(store.path(), table).is_empty())
        .collect();
    assert!(
        tables.len() == 10 && tables.iter().all(same),
        "{}",
        server.output()
    );
}

#[test]
fn pyarrows_flight_client_fills_our_collector() {
    let (store, fleet) = (finished(2, 30), scratch());
    let mut collector = Process::spawn(&mut gpufl(
        fleet.path(),
        "collect --listen 127.0.0.1:0 --store in",
    ));
    let mut client = python(store.path(), &["put", &collector.address()]);
    stdout(&mut client);
    collector.terminate();
    for &table in Table::ALL {
        assert_eq!(
            rows(&fleet.path().join("in"), table),
            rows(store.path(), table)
        );
    }
    assert_eq!(std::fs::read_dir(&fleet).unwrap().count(), 1);
    let mut check = python(&fleet.path().join("in"), &["check-added"]);
    assert_eq!(stdout(&mut check).trim(), "10");
}

#[test]
fn seaweedfs_takes_the_upload_and_duckdb_queries_it() {
    let mut weed = tool("seaweedfs/bin/weed");
    let (data, store, port) = (tempfile::tempdir().unwrap(), scratch(), free_port());
    let users = r#"{"identities": [{"name": "ann", "credentials": [{"accessKey": "ann", "secretKey": "hunter2"}], "actions": ["Admin", "Read", "Write", "List"]}]}"#;
    std::fs::write(data.path().join("users.json"), users).unwrap();
    let settings = "server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=16 \
        -volume.max=50 -volume.minFreeSpace=0 -filer -filer.localSocket=filer.sock -s3 -s3.config=users.json \
        -s3.localSocket=s3.sock -s3.port.iceberg=0";
    weed.args(settings.split(' '))
        .arg(format!("-s3.port={port}"))
        .arg(format!("-s3.port.grpc={}", free_port()));
    for service in ["master", "volume", "filer"] {
        weed.args(["port", "port.grpc"].map(|flag| format!("-{service}.{flag}={}", free_port())));
    }
    let mut job = Job::start(store.path(), WriterOptions::default());
    job.step(3).step(3);
    job.finish();
    let push = |secret, extra| {
        let mut push = gpufl(
            store.path(),
            &format!(
                "push . --upload s3://fleet/gpufl --sink-option upload.endpoint=http://127.0.0.1:{port}{extra}"
            ),
        );
        push.env("AWS_ACCESS_KEY_ID", "ann")
            .env("AWS_SECRET_ACCESS_KEY", secret);
        push
    };
    // The server is down at first.
    expect(false, &mut push("hunter2", " --retry-for 0s"));
    let _server = Process::spawn(weed.env("HOME", data.path()).current_dir(&data));
    wait_until(|| std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
    let peer = |arguments: &[&str]| {
        stdout(&mut python(
            store.path(),
            &[arguments, &[&format!("127.0.0.1:{port}")]].concat(),
        ))
    };
    peer(&["make-bucket"]);
    assert!(expect(false, &mut push("wrong", "")).contains("403"));

    let docs = source("../docs/backends.md");
    let check = || peer(&["check-bucket", docs.to_str().unwrap()]);
    let stderr = expect(
        true,
        &mut push(
            "hunter2",
            " --retry-for 60s --sink-option upload.headers.x-amz-meta-by=gpufl",
        ),
    );
    assert!(!stderr.contains("hunter2"));
    assert_eq!(check(), "aggregates devices processes recordings stacks\n");
    expect(true, &mut push("hunter2", " --sink-option upload.raw=true"));
    assert_eq!(
        check(),
        "aggregates allocations cpu_samples devices kernels processes recordings stacks syncs transfers\n"
    );
}
