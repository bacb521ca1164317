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
        &store.refusal(&["diff", "run1", "--per", "step"]),
        &["--step-range"],
    );
    assert_mentions(
        &store.refusal(&["diff", "run1", "--step-range", "epoch"]),
        &["no range called epoch"],
    );
}
