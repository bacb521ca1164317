//! `diff` compares steady steps.

use super::phases::in_windows;
use super::*;

/// The change in percent, and the exit status at a threshold of 5%.
fn gate(a: &Store, b: &Store, options: &[&str]) -> (f64, i32) {
    let words = [
        "diff",
        &b.text_path(),
        "--threshold",
        "5",
        "--format",
        "json",
    ];
    let output = a.command(&[&words, options].concat()).output().unwrap();
    let diff: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(diff["per"], "step");
    let change = (diff["change"].as_f64().unwrap() * 100.0).round();
    (change, output.status.code().unwrap())
}

#[test]
fn start_up_compiling_and_a_stall_do_not_count_and_are_mentioned() {
    let before = script(60, |job, _| MODEL.step(job));
    let after = script(25, |job, step| {
        if step == 12 {
            compile(job, 29, 3 * SECOND);
        }
        job.sleep(if step == 20 { 2 * SECOND } else { 0 });
        MODEL.step(job);
    });
    for options in [&[][..], &["--step-kernel", "^update$"]] {
        assert_eq!(gate(&before, &after, options), (0.0, 0));
    }
    let text = before.run(&["diff", &after.text_path()]);
    let parts = [
        "59 steady steps",
        "22 steady steps",
        "3.01 s of compiling, 2.01 s of stalls",
    ];
    assert_mentions(&text, &parts);
}

#[test]
fn slower_kernels_and_stalls_that_recur_fail_the_gate() {
    let before = script(60, |job, _| MODEL.step(job));
    let slower = script(30, |job, _| {
        Model {
            kernel_ns: 410 * US,
            ..MODEL
        }
        .step(job)
    });
    assert_eq!(gate(&before, &slower, &[]), (100.0, 3));
    assert_eq!(gate(&slower, &before, &[]), (-50.0, 0));

    let pauses: [fn(&mut Job); 2] = [|job| job.sleep(76 * MS), |job| compile(job, 29, 76 * MS)];
    for pause in pauses {
        let pausing = script(61, |job, step| {
            if step % 10 == 5 {
                pause(job);
            }
            MODEL.step(job);
        });
        assert_eq!(gate(&before, &pausing, &[]), (100.0, 3));
    }
    let tiring = script(61, |job, step| {
        job.sleep(if step > 45 { 30_300 * US } else { 0 });
        MODEL.step(job);
    });
    assert_eq!(gate(&before, &tiring, &[]), (100.0, 3));
}

#[test]
fn steps_that_the_ends_of_a_recording_cut_do_not_count() {
    let whole = script(20, |job, _| MODEL.step(job));
    let attached = Store::of(|job| {
        MODEL.backward(job, 32);
        optimize(job);
        (0..5).for_each(|_| MODEL.step(job));
        MODEL.gradients(job);
    });
    assert_eq!(loops(&attached.json(&["report"])), [("training", 5)]);
    assert_eq!(gate(&whole, &attached, &[]), (0.0, 0));
    let diff = whole.json(&["diff", &attached.text_path()]);
    assert_eq!([&diff["b"]["steps"], &diff["b"]["calls"]], [5, 5 * 39]);
}

#[test]
fn windows_are_compared_by_step_only_when_that_is_asked_for() {
    let [a, b] = [MS, 1500 * US].map(|kernel_ns| in_windows(Model { kernel_ns, ..MODEL }));
    assert_eq!(a.json(&["diff", &b.text_path()])["per"], "total");
    assert_eq!(gate(&a, &b, &["--per", "step"]), (50.0, 3));
    let diff = a.json(&["diff", &b.text_path(), "--per", "step"]);
    assert_eq!(
        number(&diff["a"]["total"]),
        number(&diff["a"]["steps"]) * 19 * MS
    );
    assert_mentions(&diff["notes"].to_string(), &["fitted in one"]);
}

#[test]
fn what_lies_outside_the_steps_is_compared_in_total() {
    let setting_up = |ns: u64| {
        script(20, |job, step| {
            if step == 0 {
                job.allocate(8, ns << 10);
                job.launch(9, "orthogonal", ns);
            }
            job.allocate(29, 1);
            MODEL.step(job);
        })
    };
    let (a, b) = (setting_up(MS), setting_up(2 * MS));
    for options in [["--kernel", "orthogonal"], ["--type", "alloc-bytes"]] {
        let diff = a.json(&[&["diff", &b.text_path()], &options[..]].concat());
        assert_eq!(diff["per"], "total");
        assert_eq!(diff["change"].as_f64().unwrap().round(), 1.0);
    }
    let words = ["diff", "run1", "--kernel", "orthogonal", "--per", "step"];
    assert_mentions(
        &a.refusal(&words),
        &["outside its steady steps", "--per total"],
    );
}

#[test]
fn a_step_that_two_loops_run_counts_in_both() {
    let benchmark = |count: u64| {
        script(10 + count, |job, step| {
            let line = if step < 10 { 50 } else { 60 };
            MODEL.forward(job, line);
            job.wait(line + 1);
        })
    };
    assert_eq!(gate(&benchmark(100), &benchmark(20), &[]), (0.0, 0));
}

#[test]
fn a_longer_collective_counts_only_if_it_slows_the_step() {
    let run = |host_ms: u64, collective_ms: u64| {
        script(30, |job, _| {
            job.range("step", |job| {
                job.compute(10, host_ms * MS);
                job.launch(11, "gemm", 80 * MS);
                job.launch(12, crate::support::sample::ALL_REDUCE, collective_ms * MS);
                job.wait(13);
            })
        })
    };
    let before = run(15, 5);
    assert_eq!(gate(&before, &run(1, 19), &[]), (0.0, 0));
    assert_eq!(gate(&before, &run(15, 25), &[]), (20.0, 3));
}

#[test]
fn host_code_that_is_shorter_than_a_cpu_sample_is_no_rest() {
    let run = |host_ns: u64| {
        script(200, |job, step| {
            // Such a gap is seldom sampled, and then stands for several.
            if step % (10 * MS / host_ns) == 0 {
                job.sample(29, host_ns / 2, 10 * MS);
            }
            job.sleep(host_ns);
            job.upload(30, 4096, "pinned");
            MODEL.forward(job, 31);
            job.wait(32);
        })
    };
    assert_eq!(gate(&run(1250 * US), &run(2500 * US), &[]), (26.0, 3));
}
