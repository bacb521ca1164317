//! What holds the memory of PyTorch's allocator, at its peak and at out-of-memory errors.

use std::collections::BTreeMap;

use gpufl_tests::paths;
use serde_json::Value;

use crate::shapes::{products, words};
use crate::support::{
    Recording, Running, Session, assert_mentions, line_of, run, script, text, totals,
};

const MIB: u64 = 1 << 20;
const NOT_SEEN: &str = "[allocation not seen]";

fn job(version: &str, scenario: &str) -> Vec<String> {
    let file = |name| text(paths::tool(&format!("torch/{version}/{name}")).unwrap());
    let (python, library) = (file("bin/python3"), file("lib/libc10.so"));
    vec![python, script("allocator.py"), library, scenario.into()]
}

fn record(flags: &[&str], scenario: &str) -> Recording {
    Session::new().record_with(flags, &words(&job("2.13", scenario)))
}

fn line(name: &str) -> String {
    line_of("allocator.py", name).to_string()
}

fn place(row: &Value) -> String {
    match &row["source"]["line"] {
        Value::Null => row["source"]["function"].as_str().unwrap().into(),
        line => line.to_string(),
    }
}

/// The bytes of each line, which must add up.
#[track_caller]
fn holders(snapshot: &Value) -> BTreeMap<String, u64> {
    let lines = snapshot["lines"].as_array().unwrap().iter();
    let holders = totals(lines.map(|row| (place(row), row["bytes"].as_u64().unwrap())));
    assert_eq!(snapshot["allocated_bytes"], holders.values().sum::<u64>());
    holders
}

#[test]
fn the_peak_of_each_gpu_is_divided_among_the_lines_that_held_it() {
    for version in ["2.10", "2.13"] {
        let recording = Session::new().record_with(&["--memory"], &words(&job(version, "train")));
        let memory = &recording.report()["memory"];
        let [first, second] = &memory["peaks"].as_array().unwrap()[..] else {
            panic!("{memory}");
        };
        let expected = [("weights", 100), ("activations", 40), ("workspace", 20)];
        let expected = expected.map(|(name, size)| (line(name), size * MIB));
        assert_eq!(holders(first), totals(expected));
        assert_eq!(place(first), line("workspace"));
        assert_eq!(first["reserved_bytes"], 4096 * MIB);
        assert_eq!(holders(second), totals([(line("other"), 3 * MIB)]));
        assert_eq!(second["device_index"], 1);
        assert_eq!(memory["notes"], serde_json::json!([]));
        assert!(!recording.has_table("allocations"));
        recording.assert_nothing_lost();

        assert_mentions(&recording.run.stderr, &["Peak: 160 MiB allocated, 100 MiB"]);
        for format in ["text", "markdown", "html"] {
            let shown = recording.read("report", &["--format", format]);
            assert_mentions(&shown, &["Peak memory", "160 MiB", "40.0 MiB"]);
        }
    }
}

#[test]
fn blocks_of_both_passes_stand_under_their_module_and_its_forward_line() {
    let job = products("2.13", &["modules", "201"]);
    let recording = Session::new().record_with(&["--memory"], &words(&job));
    let peak = &recording.report()["memory"]["peaks"][0];
    let modules = peak["modules"].as_array().unwrap().iter().map(|row| {
        let sizes = ["bytes", "backward_bytes"].map(|key| row[key].as_u64().unwrap());
        (row["path"].as_str(), sizes)
    });
    // Each has its output, and the gradient of its weight. `down` has that of its input too.
    let steps = 200 * MIB;
    let (down, up) = ([12 + 15 + 20, 15 + 20], [20 + 10, 10]);
    let expected = [("Net.down", down), ("Net.up", up)];
    let expected = expected.map(|(path, sizes)| (Some(path), sizes.map(|size| size * steps)));
    assert_eq!(Vec::from_iter(modules), expected);
    let line = |name| line_of("products.py", name).to_string();
    let lines = [(line("down"), down[0] * steps), (line("up"), up[0] * steps)];
    assert_eq!(holders(peak), totals(lines));
}

#[test]
fn small_blocks_are_sampled_and_their_total_is_exact() {
    let recording = record(&["--memory"], "small");
    let peak = &recording.report()["memory"]["peaks"][0];
    assert_eq!(peak["allocated_bytes"], 2048 * MIB);
    let held = holders(peak);
    assert_eq!(held[&line("large")], 1024 * MIB);
    // Each sample stands for 1 MiB, so these bounds are over six standard deviations.
    assert!(
        held[&line("many")].abs_diff(768 * MIB) < 170 * MIB,
        "{held:?}"
    );
    assert!(
        held[&line("fewer")].abs_diff(256 * MIB) < 100 * MIB,
        "{held:?}"
    );
    let estimated = |row: usize| &peak["lines"][row]["estimated_bytes"];
    assert_eq!(*estimated(0), 0);
    assert_eq!(*estimated(1), held[&line("many")]);
}

#[test]
fn each_out_of_memory_error_has_its_line_its_size_and_its_holders() {
    let recording = record(&["--memory"], "errors");
    let report = recording.report();
    let errors = report["memory"]["out_of_memory"].as_array().unwrap();
    let found = errors.iter().map(|error| {
        let [count, size] = ["count", "requested_bytes"].map(|key| error[key].as_u64().unwrap());
        (place(error), count, size / MIB, holders(error))
    });
    let (cache, batch) = ((line("cache"), 3000 * MIB), (line("batch"), 1000 * MIB));
    assert_eq!(
        Vec::from_iter(found),
        [
            (line("fatal"), 1, 500, totals([cache.clone(), batch])),
            (line("caught"), 2, 2000, totals([cache])),
        ]
    );
}

#[test]
fn without_the_option_an_error_is_still_seen_and_says_how_to_learn_more() {
    let recording = record(&[], "errors");
    assert_mentions(&recording.run.stdout, &["blocks are probed: False"]);
    let error = &recording.report()["memory"]["out_of_memory"][0];
    assert_eq!(place(error), line("fatal"));
    assert_eq!(error["allocated_bytes"], 4000 * MIB);
    assert_eq!(error["lines"], serde_json::json!([]));
    for shown in [&recording.run.stderr, &recording.read("report", &[])] {
        assert_mentions(shown, &["500 MiB", "--memory"]);
    }
}

#[test]
fn a_late_start_has_the_whole_peak_and_says_what_it_did_not_see() {
    let session = Session::new();
    let job = session.serve(&words(&job("2.10", "late")));
    let (folder, pid) = (session.path("recording"), job.pid().to_string());
    let mut record = session.gpufl(&["record", "--memory", "-o", &folder, "--pid", &pid]);
    let recording = session.recording(Running::start(&mut record).finish().succeeded());
    let memory = &recording.report()["memory"];
    let expected = [(NOT_SEEN.into(), 50 * MIB), (line("late"), 30 * MIB)];
    assert_eq!(holders(&memory["peaks"][0]), totals(expected));
    assert_mentions(&memory["notes"].to_string(), &["before gpufl attached"]);
}

#[test]
fn after_a_missed_free_no_line_is_blamed_for_older_blocks() {
    let memory = &record(&["--memory"], "missed").report()["memory"];
    let expected = [(NOT_SEEN.into(), 10 * MIB), (line("after"), 60 * MIB)];
    assert_eq!(holders(&memory["peaks"][0]), totals(expected));
    assert_mentions(&memory["notes"].to_string(), &["may be higher"]);
}

#[test]
fn a_pause_takes_the_probes_off() {
    let session = Session::new();
    let mut recorder = session.start_record(&["--memory"], &words(&job("2.10", "paused")));
    recorder.expect("ready");
    recorder.send("");
    let pid = recorder.line();
    run(&mut session.gpufl(&["pause", "--pid", &pid])).succeeded();
    recorder.expect("unprobed");
    run(&mut session.gpufl(&["resume", "--pid", &pid])).succeeded();
    let recording = session.recording(recorder.finish().succeeded());
    let expected = [(NOT_SEEN.into(), 30 * MIB), (line("resumed"), 40 * MIB)];
    assert_eq!(
        holders(&recording.report()["memory"]["peaks"][0]),
        totals(expected)
    );
}

#[test]
fn impossible_sizes_are_counted_and_left_out() {
    let recording = record(&["--memory"], "forged");
    let peak = &recording.report()["memory"]["peaks"][0];
    assert_eq!(peak["allocated_bytes"], 2 * MIB);
    assert_eq!(recording.losses(), totals([("malformed_payload", 1)]));
}
