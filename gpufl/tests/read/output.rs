//! What the formats hold, and that names stay text in all of them.

use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::*;

/// Every name that a program or its user can choose is hostile.
pub fn hostile(host: &mut Host) {
    let mut job = host.job(100, &[("rank", HOSTILE)], 0);
    job.process.name = HOSTILE.into();
    job.device.model = HOSTILE.into();
    job.sleep(MS);
    job.cover("failed", Some(HOSTILE));
    job.blocks = 1;
    job.range(HOSTILE, |job| {
        job.call(python(HOSTILE, HOSTILE, 1), |job| {
            job.launch(10, HOSTILE, 10 * MS)
        })
    });
    job.exit();
}

#[test]
fn names_stay_text() {
    let store = Store::of_host(hostile);
    let outputs = [
        &["report"][..],
        &["report", "--format", "json"],
        &["export", "--format", "folded"],
        &["export", "--format", "ndjson"],
        &["diff", "run1"],
        &["top", "--since", "+0s"],
        &["report", "--format", "markdown"],
        &["report", "--format", "html"],
        &["export", "--format", "flamegraph"],
        &["diff", "run1", "--format", "markdown"],
        &["diff", "run1", "--format", "html"],
        &["diff", "run1", "--format", "flamegraph"],
    ];
    for words in outputs {
        let text = store.run(&[words, &["--group-by", "rank"]].concat());
        assert_mentions(&text, &["img s"]);
        assert!(
            !text.contains(['\x1b', '\u{9b}']) && !text.contains("¶\n"),
            "{words:?} gave:\n{text}"
        );
        if words
            .iter()
            .any(|word| ["markdown", "html", "flamegraph"].contains(word))
        {
            // Markdown shows an indented block as it is.
            let marked_up = text.lines().filter(|line| !line.starts_with("    "));
            assert!(!String::from_iter(marked_up).contains("<img"), "{words:?}");
        }
    }
    assert!(
        !gpufl_report::summary(&store.path())
            .unwrap()
            .contains(['\x1b', '\u{9b}'])
    );
    assert_eq!(store.json(&["report"])["kernels"][0]["name"], HOSTILE);
    let [(stack, value)] = &store.folded(&[])[..] else {
        panic!("one stack has become several")
    };
    assert_eq!((stack.split(';').count(), *value), (8, 10 * MS));
    assert_mentions(
        &store.run(&["export", "--format", "flamegraph"]),
        &["10,000,000 nanoseconds"],
    );
}

#[test]
fn views_choose_frames() {
    let store = Store::of(|job| job.launch(10, "add(float*)", MS));
    let python = "train (/app/train.py:10);Module._call_impl (/venv/lib/python3.12/site-packages/torch/nn/modules/module.py:1775)";
    let native = "at::native::dispatch(at::Tensor const&);cuLaunchKernel";
    for (view, frames) in [
        ("default", format!("main;{python};{native}")),
        ("python", python.into()),
        ("native", format!("main;{native}")),
        (
            "all",
            format!("main;_PyEval_EvalFrameDefault;{python};{native}"),
        ),
    ] {
        assert_eq!(
            store.folded(&["--frames", view]),
            [(format!("python;{frames};add(float*)"), MS)]
        );
    }
}

#[test]
fn the_report_has_each_figure() {
    let store = Store::of(|job| {
        job.allocate(9, 4096);
        job.measure(100.0, 1 << 30, "");
        job.upload(10, 50_000_000, "pinned");
        (1..=100).for_each(|ns| job.launch(11, "tiny", ns));
        job.wait(12);
        job.now = START + 2 * SECOND as i64;
        job.measure(300.0, 2 << 30, "");
        job.sleep(1);
    });
    let report = store.json(&["report"]);
    for (field, expected) in [
        (
            "/kernels/0/duration",
            json!({"min_ns": 1, "median_ns": 50, "p90_ns": 90, "p99_ns": 99, "max_ns": 100}),
        ),
        ("/kernels/0/configurations/0/grid", json!([1056, 1, 1])),
        (
            "/kernels/0/configurations/0/occupancy",
            json!({"blocks_per_sm": 6, "theoretical": 0.75, "limited_by": "registers", "waves_per_sm": 8.0 / 6.0}),
        ),
        (
            "/lines/0/source",
            json!({"function": "train", "file": "/app/train.py", "line": 10}),
        ),
        ("/transfers/0/bytes_per_second", json!(50e9)),
        ("/waits/0/operation", json!("cuStreamSynchronize")),
        ("/allocations/0/bytes", json!(4096)),
        ("/devices/0/queue_delay/min_ns", json!(LATENCY_NS)),
        ("/devices/0/mean_power_watts", json!(200.0)),
        ("/devices/0/max_memory_used_bytes", json!(2u64 << 30)),
        ("/losses", json!({})),
    ] {
        assert_eq!(report.pointer(field), Some(&expected), "{field}");
    }
    assert_eq!(
        report["devices"][0]["energy_joules"]
            .as_f64()
            .unwrap()
            .round(),
        600.0
    );
}

#[test]
fn text_fits_the_terminal() {
    let store = Store::of_host(sample::training);
    for columns in [40, 60, 80, 200] {
        for words in [&["report", "--group-by", "rank"][..], &["diff", "run1"]] {
            let text = stdout(
                store
                    .command(words)
                    .env("COLUMNS", columns.to_string())
                    .output()
                    .unwrap(),
            );
            let widest = text
                .lines()
                .max_by_key(|line| line.chars().count())
                .unwrap();
            assert!(
                widest.chars().count() <= columns,
                "{columns} columns: {widest}"
            );
        }
    }
    let summary = gpufl_report::summary(&store.path()).unwrap();
    assert_mentions(
        &summary,
        &[
            "Starved input pipeline in train (train.py:32)",
            "stack_lost",
        ],
    );
}

#[test]
fn ndjson_rows_join_to_their_lookups() {
    let store = Store::of_host(sample::training);
    let text = store.run(&["export", "--format", "ndjson", "--match", "rank=1"]);
    let rows: Vec<Value> = text
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let table = |name: &str| Vec::from_iter(rows.iter().filter(|row| row["table"] == name));
    let (kernel, processes) = (table("kernels")[0], table("processes"));
    assert_eq!(kernel["name"], sample::GEMM);
    assert!(
        kernel["start"]
            .as_str()
            .unwrap()
            .starts_with("2025-03-01T12:00:00.00")
    );
    assert_eq!(processes.len(), 1);
    assert_eq!(
        (&processes[0]["process_id"], &processes[0]["rank"]),
        (&kernel["process_id"], &json!("1"))
    );
    let stack = table("stacks")
        .into_iter()
        .find(|stack| stack["stack_id"] == kernel["stack_id"])
        .unwrap();
    assert_eq!(stack["frames"][2]["line"], 33);
    assert!(
        table("aggregates").is_empty(),
        "they would count each event twice"
    );
}

#[test]
fn a_closed_pipe_is_no_error() {
    let store = Store::of_host(sample::training);
    for words in [
        &["report"][..],
        &["export", "--format", "ndjson"],
        &["export", "--format", "flamegraph"],
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = store
            .command(words)
            .stdout(writer)
            .stderr(Stdio::piped())
            .output()
            .unwrap();
        assert!(
            output.status.success() && output.stderr.is_empty(),
            "{words:?}: {output:?}"
        );
    }
}

#[test]
fn a_flame_graph_has_its_root_at_the_top_however_deep_it_is() {
    let store = Store::of(|job| {
        job.under(&frames(&["deeper"; 100]), |job| job.launch(10, "add", MS));
    });
    for command in [&["export"][..], &["diff", "run1"]] {
        let svg = store.run(&[command, &["--format", "flamegraph"]].concat());
        let top_of = |name| -> u32 {
            let (_, frame) = svg.split_once(&format!("<title>{name} ")).unwrap();
            let (_, y) = frame.split_once(" y=\"").unwrap();
            y.split('"').next().unwrap().parse().unwrap()
        };
        assert!(top_of("all") < 150 && top_of("add") > 1500, "{command:?}");
    }
}

#[test]
fn a_failed_command_leaves_its_output_file_alone() {
    let store = Store::of(|job| job.launch(10, "add", MS));
    std::fs::write(store.beside("kept"), "earlier").unwrap();
    store.refusal(&[
        "export", "--format", "perfetto", "--kernel", "absent", "-o", "kept",
    ]);
    assert_eq!(
        std::fs::read_to_string(store.beside("kept")).unwrap(),
        "earlier"
    );
}

#[test]
fn the_name_of_the_output_chooses_the_format() {
    let store = Store::of(|job| job.launch(10, "gemm", MS));
    let written = |words: &[&str], name| {
        store.run(&[words, &["-o", name]].concat());
        std::fs::read(store.beside(name)).unwrap()
    };
    for (words, name, format) in [
        (&["report"][..], "x.HTML", "html"),
        (&["report"], "x.json", "json"),
        (&["report"], "x.txt", "text"),
        (&["diff", "run1"], "x.md", "markdown"),
        (&["diff", "run1"], "x.svg", "flamegraph"),
        (&["export"], "x.pb.gz", "pprof"),
        (&["export"], "x.pftrace", "perfetto"),
        (&["export"], "x.jsonl", "ndjson"),
    ] {
        let asked = written(&[words, &["--format", format]].concat(), "asked.html");
        assert!(written(words, name) == asked, "{name}");
    }
    for words in [["report", "-o", "x.svg"], ["export", "-o", "x.txt"]] {
        assert_mentions(&store.refusal(&words), &["add --format"]);
    }
}
