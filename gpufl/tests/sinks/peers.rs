//! Programs that we did not write read what we send.

use gpufl_store::Table;

use crate::support::recording::*;
use crate::support::*;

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
    assert_eq!(otlp_server_totals(&server), expected(store.path()));
}

/// The sum of the samples that `peers/otlp-server` has printed.
pub fn otlp_server_totals(server: &Process) -> Folded {
    let mut folded = Folded::new();
    for line in server.output().lines().skip(1) {
        let sample: serde_json::Value = serde_json::from_str(line).unwrap();
        let text = |value: &serde_json::Value| value.as_str().unwrap().to_owned();
        assert!(text(&sample["labels"]["service.name"]).starts_with("train"));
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
    folded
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
