//! What changed, however it is normalized.

use serde_json::Value;

use crate::support::*;

/// A saturated GPU. Each step takes 8 ms and `attention_ns`, and its lines are shifted by `shift`.
fn steps(job: &mut Job, count: u32, attention_ns: u64, shift: u32) {
    for _ in 0..count {
        job.range("step", |job| {
            job.call(python("mlp", "/app/model.py", 20 + shift), |job| {
                job.launch(10 + shift, "gemm", 8 * MS)
            });
            job.call(python("attend", "/app/model.py", 30 + shift), |job| {
                job.launch(11 + shift, "flash", attention_ns)
            });
            job.wait(12 + shift);
        });
    }
}

#[track_caller]
fn percent(change: &Value) -> f64 {
    (change.as_f64().unwrap() * 100.0).round()
}

#[test]
fn slower_steps_show_on_a_saturated_gpu_whatever_the_lines() {
    let (before, after) = (
        Store::of(|job| steps(job, 60, 2 * MS, 0)),
        Store::of(|job| steps(job, 25, 4 * MS, 7)),
    );
    let after = after.text_path();
    for (options, change) in [
        (&[][..], 20.0),
        (&["--step-range", "step"], 20.0),
        (&["--step-kernel", "^gemm$"], 20.0),
        (&["--per", "step"], 20.0),
        (&["--per", "call"], 20.0),
        (&["--per", "total"], -50.0),
        (&["--per", "second"], 0.0),
    ] {
        let diff = before.json(&[&["diff", &after], options].concat());
        assert_eq!(percent(&diff["change"]), change, "{options:?}");
    }
    let diff = before.json(&["diff", &after, "--step-range", "step"]);
    for (table, name) in [("kernels", "flash"), ("functions", "attend (model.py)")] {
        let [changed, same] = list(&diff[table]) else {
            panic!("{}", diff[table])
        };
        assert_eq!(changed["name"], name);
        assert_eq!(
            [&changed["change"], &changed["impact"], &same["change"]].map(percent),
            [100.0, 20.0, 0.0]
        );
    }
    let svg = before.run(&["diff", &after, "--format", "flamegraph"]);
    assert_mentions(
        &svg,
        &[
            "python [+20.0%]",
            "attend (model.py) [+100.0%]",
            "mlp (model.py) [0.0%]",
        ],
    );
}

#[test]
fn steps_that_grew_by_idle_time_show_too() {
    let pausing = |ns| {
        Store::of(|job| {
            for _ in 0..20 {
                steps(job, 1, 2 * MS, 0);
                job.sleep(ns);
            }
        })
    };
    let diff = pausing(0).json(&["diff", &pausing(5 * MS).text_path(), "--step-range", "step"]);
    assert_eq!(percent(&diff["change"]), 50.0);
}

#[test]
fn a_threshold_has_its_own_exit_status() {
    let (before, after) = (
        Store::of(|job| steps(job, 9, 2 * MS, 0)),
        Store::of(|job| steps(job, 9, 4 * MS, 0)),
    );
    let status = |a: &Store, b: &Store, threshold| {
        a.command(&["diff", &b.text_path(), "--threshold", threshold])
            .output()
            .unwrap()
            .status
            .code()
    };
    assert_eq!(status(&before, &after, "10%"), Some(3));
    assert_eq!(status(&before, &after, "25"), Some(0));
    assert_eq!(status(&after, &before, "0"), Some(0));
    assert_eq!(status(&before, &before, "0"), Some(0));
}

/// `count` kernels of `ns`, in no range.
fn kernels(job: &mut Job, count: u32, ns: u64) {
    (0..count).for_each(|_| job.launch(10, "gemm", ns));
}

#[test]
fn without_steps_the_totals_show_more_calls_that_are_each_faster() {
    let before = Store::of(|job| kernels(job, 100, 2 * MS));
    let after = Store::of(|job| kernels(job, 660, MS));
    let words = ["diff", &after.text_path(), "--threshold", "5"];
    let output = before.command(&words).output().unwrap();
    assert_mentions(
        &String::from_utf8_lossy(&output.stdout),
        &["+230.0% in total"],
    );
    assert_eq!(output.status.code(), Some(3));
    after.run(&["diff", &before.text_path(), "--threshold", "5"]);
    assert_mentions(
        &before.refusal(&["diff", "run1", "--per", "step"]),
        &["--step-range"],
    );
}

#[test]
fn found_steps_show_more_calls_in_a_shorter_run() {
    let run = |count, calls| {
        Store::of(|job| {
            (0..count).for_each(|_| {
                job.range("Iteration", |job| {
                    kernels(job, calls, MS);
                    job.wait(11);
                })
            })
        })
    };
    let diff = run(50, 2).json(&["diff", &run(10, 3).text_path()]);
    assert_eq!(
        (diff["per"].as_str(), percent(&diff["change"])),
        (Some("step"), 50.0)
    );
}

#[test]
fn parts_of_unequal_size_are_compared_like_for_like_without_steps() {
    let store = Store::of_host(|host| {
        for rank in 0..4 {
            let mut job = host.job(100 + rank, &[("rank", &rank.to_string())], rank);
            for second in 0..120 {
                job.now = START + second * SECOND as i64;
                match (rank, second) {
                    (2, 80..) => kernels(&mut job, 1, 200 * MS),
                    (3, 80..) => kernels(&mut job, 8, 100 * MS),
                    _ => kernels(&mut job, 2, 100 * MS),
                }
            }
            job.exit();
        }
    });
    for (options, per, change) in [
        (
            ["--a-match", "rank!=3", "--b-match", "rank=3"],
            "process",
            100.0,
        ),
        (["--split", "+80s", "--match", "rank=2"], "call", 100.0),
        (["--split", "+80s", "--match", "rank=3"], "second", 298.0),
    ] {
        let diff = store.json(&[&["diff"], &options[..]].concat());
        assert_eq!(
            (diff["per"].as_str(), percent(&diff["change"])),
            (Some(per), change)
        );
    }
}

#[test]
fn two_selections_come_from_one_store() {
    let store = Store::of_host(|host| {
        for rank in 0..4 {
            let mut job = host.job(100 + rank, &[("rank", &rank.to_string())], rank);
            steps(&mut job, 10, if rank == 3 { 7 * MS } else { 2 * MS }, 0);
            job.now = START + 60 * SECOND as i64;
            steps(&mut job, 10, MS, 0);
            job.launch(40, "fused", MS);
            job.exit();
        }
    });
    let ranks = [
        "diff",
        "--until",
        "+30s",
        "--a-match",
        "rank!=3",
        "--b-match",
        "rank=3",
    ];
    assert_eq!(
        percent(&store.json(&[&ranks[..], &["--step-range", "step"]].concat())["change"]),
        50.0
    );
    assert_eq!(
        percent(&store.json(&[&ranks[..], &["--per", "second"]].concat())["change"]),
        0.0
    );
    assert_mentions(
        &store.run(&["diff", "--split", "+30s", "--match", "rank=0"]),
        &["-50.0%", "new"],
    );

    assert_mentions(&store.refusal(&["diff"]), &["--split"]);
    assert_mentions(
        &store.refusal(&["diff", "run1", "--step-range", "epoch"]),
        &["no range called epoch"],
    );
}
