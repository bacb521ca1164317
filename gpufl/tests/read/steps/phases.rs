//! Which steps are slow and why, and which time is the steady state.

use serde_json::json;

use super::*;

/// Each slow step of the main loop, in order: its number, its phase, whether it recurs, its activity.
fn slow(report: &Value) -> Value {
    let mut slow = Vec::from(list(&report["steps"][0]["slow"]));
    slow.sort_by_key(|it| number(&it["step"]));
    let brief = |it: &Value| {
        json!([
            it["step"],
            it["phase"],
            it["recurs"],
            it["causes"][0]["activity"]
        ])
    };
    slow.iter().map(brief).collect()
}

#[track_caller]
fn phase<'a>(report: &'a Value, name: &str) -> &'a Value {
    list(&report["phases"])
        .iter()
        .find(|it| it["phase"] == name)
        .unwrap()
}

fn save(job: &mut Job) {
    job.call(library("save", "torch/serialization.py"), |job| {
        for _ in 0..75 {
            job.launch(41, "copy", 100 * US);
            job.wait(41);
            job.compute(41, 4 * MS);
        }
        job.compute(41, 200 * MS);
    });
}

#[test]
fn a_job_that_got_faster_does_not_look_less_busy() {
    let busy = |kernel_ns, loader_ns| {
        let store = script(60, |job, _| {
            job.compute(29, loader_ns);
            Model { kernel_ns, ..MODEL }.step(job);
        });
        let report = store.json(&["report"]);
        let steady = &report["steady_state"];
        let observed_ns = number(&steady["busy_ns"]) + number(&steady["idle_ns"]);
        assert_eq!(observed_ns, phase(&report, "steady")["total_ns"]);
        let phases = list(&report["phases"])
            .iter()
            .map(|it| number(&it["total_ns"]));
        assert_eq!(phases.sum::<u64>(), report["wall_ns"]);
        let share = steady["busy_share"].as_f64().unwrap() * 100.0;
        assert_mentions(
            &store.run(&["report"]),
            &[&format!("GPU busy            {share:.1}%")],
        );
        (
            share.round(),
            number(&report["totals"]["busy_ns"]) * 100 / number(&report["wall_ns"]),
        )
    };
    assert_eq!(busy(2 * MS, 8 * MS), (90.0, 63));
    assert_eq!(busy(200 * US, 0), (100.0, 19));
}

#[test]
fn a_checkpoint_is_one_stall_in_the_step_that_saved() {
    let store = script(60, |job, step| {
        MODEL.step(job);
        if step == 40 {
            save(job);
        }
    });
    let report = store.json(&["report"]);
    assert_eq!(loops(&report), [("training", 60)]);
    assert_eq!(
        slow(&report),
        json!([[40, "stall", false, "checkpointing"]])
    );
    let stall = &report["steps"][0]["slow"][0];
    assert_near(&stall["excess_ns"], 508 * MS);
    assert_eq!(stall["causes"][0]["source"]["line"], 41);
    assert_eq!(
        phase(&report, "start_up")["causes"][0]["activity"],
        "importing"
    );
    assert_near(&phase(&report, "exit")["total_ns"], SECOND);
    assert_mentions(&store.run(&["report"]), &["stall", "saving a checkpoint"]);
}

#[test]
fn compiling_and_tuning_are_not_steps_and_not_the_steady_state() {
    let store = script(300, |job, step| {
        job.launch(29, "randn", 10 * US);
        if step % 200 == 0 {
            compile(job, 31, 2 * SECOND);
            // The compiler waits for its workers, and times each variant of a kernel.
            job.sleep(SECOND);
            job.call(
                library("benchmark_gpu", "torch/_inductor/runtime/benchmarking.py"),
                |job| {
                    for _ in 0..500 {
                        job.launch(31, "triton_variant", MS);
                        job.wait(31);
                    }
                },
            );
        }
        // Compiled code runs through the compiler's packages at every call.
        let compiled = [
            library("compile_wrapper", "torch/_dynamo/eval_frame.py"),
            library("run", "torch/_inductor/compile_fx.py"),
            python(
                "call",
                &format!("/tmp/torchinductor_a/{}.py", step / 200),
                9,
            ),
        ];
        job.under(&compiled, |job| {
            job.compute(31, 2 * MS);
            (0..4).for_each(|_| job.launch(31, ["triton_a", "triton_b"][step as usize / 200], MS));
        });
        optimize(job);
    });
    let report = store.json(&["report"]);
    assert_eq!(loops(&report), [("training", 300)]);
    let compiles = |step| json!([step, "compiling", false, "compiling"]);
    assert_eq!(slow(&report), json!([compiles(0), compiles(200)]));
    assert_near(&phase(&report, "compiling")["total_ns"], 7 * SECOND);
    assert_eq!(report["steps"][0]["steady_count"], 298);
}

#[test]
fn what_keeps_coming_back_is_a_part_of_the_steady_state() {
    let restart = |job: &mut Job| {
        let frame = library("DataLoader._get_iterator", "torch/utils/data/dataloader.py");
        job.call(frame, |job| job.compute(28, 100 * MS));
        job.sleep(50 * MS);
    };
    let recompile = |job: &mut Job| compile(job, 28, 150 * MS);
    let [restart, recompile]: [fn(&mut Job); 2] = [restart, recompile];
    let stalls = [
        (restart, "starting_workers", 3),
        (restart, "starting_workers", 4),
        (recompile, "compiling", 6),
    ];
    for (stall, activity, epochs) in stalls {
        let store = script(epochs * 10, |job, step| {
            if step % 10 == 0 {
                stall(job);
            }
            MODEL.step(job);
        });
        let report = store.json(&["report"]);
        let expected = (1..epochs).map(|epoch| json!([epoch * 10, "steady", true, activity]));
        assert_eq!(slow(&report), Value::from_iter(expected));
        assert_near(&report["steady_state"]["idle_ns"], (epochs - 1) * 150 * MS);
    }
}

#[test]
fn a_step_that_is_slow_on_the_gpu_names_its_kernel() {
    let store = script(40, |job, step| {
        MODEL.gradients(job);
        job.launch(33, "sort", if step == 17 { 50 * MS } else { MS });
        job.launch(
            33,
            sample::ALL_REDUCE,
            if step == 25 { 900 * MS } else { MS },
        );
        optimize(job);
    });
    let report = store.json(&["report"]);
    assert_eq!(
        slow(&report),
        json!([[17, "steady", false, null], [25, "stall", false, null]])
    );
    let cause = &report["steps"][0]["slow"][1]["causes"][0];
    assert_eq!(
        (&cause["idle"], &cause["operation"]),
        (&json!(false), &json!("sort"))
    );
    assert_near(&cause["total_ns"], 49 * MS);
}

/// A job that is traced for 100 ms of each second.
pub fn in_windows(model: Model) -> Store {
    Store::of(|job| {
        job.weight = 10.0;
        let launches = model.kernels();
        let mut at = 0;
        for _window in 0..12 {
            let end = job.now + 100 * MS as i64;
            while job.now < end {
                match launches.get(at % (launches.len() + 1)) {
                    Some((frames, name)) => {
                        model.launch(job, 31, frames, name);
                        job.now = job.done();
                    }
                    None => {
                        job.launch(32, "argmax", model.kernel_ns);
                        job.wait(32);
                    }
                }
                at += 1;
            }
            job.cover("window", None);
            job.sleep(900 * MS);
            job.cover("paused", None);
            at += 7;
        }
    })
}

#[test]
fn windows_give_the_steps_that_fit_in_one_and_no_phases() {
    let report = in_windows(Model {
        kernel_ns: MS,
        ..MODEL
    })
    .json(&["report"]);
    let [found] = list(&report["steps"]) else {
        panic!("{}", report["steps"])
    };
    assert_eq!(
        (&found["sampled"], &found["operations"]),
        (&json!(true), &json!(19))
    );
    assert_near(&found["min_ns"], 19 * MS);
    assert_near(&found["max_ns"], 19 * MS);
    assert_eq!(
        (&report["phases"], &report["steady_state"]),
        (&json!([]), &Value::Null)
    );

    let report = in_windows(Model {
        kernel_ns: 10 * MS,
        ..MODEL
    })
    .json(&["report"]);
    assert_eq!(loops(&report), []);
}

#[test]
fn a_real_recording_has_its_training_loop_and_its_replays() {
    let store = crate::fixture::open("../tests/fixtures/training");
    let report = store.json(&["report"]);
    assert_eq!(loops(&report), [("training", 10), ("other", 10)]);
    assert_near(&report["steps"][0]["median_ns"], 88 * MS);
    // Making an optimizer imports `torch._dynamo`, which is not compiling.
    assert_eq!(
        phase(&report, "start_up")["causes"][0]["activity"],
        "importing"
    );
    assert!(
        list(&report["phases"])
            .iter()
            .all(|it| it["phase"] != "compiling")
    );
}

#[test]
fn names_stay_text_in_the_tables_of_steps() {
    let store = script(20, |job, step| {
        job.call(python(HOSTILE, HOSTILE, 1), |job| {
            job.launch(10, HOSTILE, if step == 9 { SECOND } else { MS });
            job.wait(10);
        });
    });
    for format in ["text", "markdown", "html"] {
        let text = store.run(&["report", "--format", format]);
        assert_mentions(&text, &["Slow steps"]);
        assert!(!text.contains("\x1b") && !text.contains("¶\n"), "{format}");
        assert!(format != "html" || !text.contains("<img"));
    }
}

#[test]
fn a_helper_on_the_same_gpu_does_not_bring_start_up_back() {
    let busy_share = |helper_gpu| {
        let store = Store::of_host(|host| {
            let mut job = host.job(100, &[], 0);
            start_up(&mut job);
            (0..60).for_each(|_| MODEL.step(&mut job));
            let end = job.done();
            job.exit();
            let mut helper = host.job(101, &[], helper_gpu);
            helper.launch(3, "fill", 10 * US);
            helper.now = end;
            helper.exit();
        });
        let report = store.json(&["report"]);
        (report["steady_state"]["busy_share"].as_f64().unwrap() * 100.0).round()
    };
    assert_eq!(busy_share(0), 100.0);
    // A GPU of its own stands idle, and that must show.
    assert_eq!(busy_share(1), 23.0);
}

#[test]
fn a_pause_at_the_end_of_a_selection_is_not_start_up_or_exit() {
    let store = Store::of(|job| {
        for second in 0..3 {
            job.now = START + second * SECOND as i64;
            (0..20).for_each(|_| MODEL.step(job));
        }
    });
    let report = store.json(&["report", "--since", "+500ms", "--until", "+1500ms"]);
    let phases = Vec::from_iter(list(&report["phases"]).iter().map(|it| &it["phase"]));
    assert_eq!(phases, ["steady", "other"]);
}

#[test]
fn a_native_autotuner_is_not_a_loop() {
    let store = script(50, |job, step| {
        if step == 0 {
            let tuner = Frame::new(FrameKind::Native, "xla::Autotuner::GetTunedConfig()");
            job.call(tuner, |job| {
                for _ in 0..99 {
                    job.launch(29, "gemm_fusion", 3 * MS);
                    job.wait(29);
                }
            });
        }
        (0..2).for_each(|layer| job.launch(30 + layer, "gemm_fusion", 300 * US));
    });
    let report = store.json(&["report"]);
    assert_eq!(loops(&report), [("other", 50)]);
    assert_eq!(report["steady_state"]["gpu_time_ns"], 49 * 600 * US);
}

#[test]
fn the_summary_leads_with_the_step_and_one_cause_has_one_row() {
    let store = script(60, |job, step| {
        match step {
            20 => [28, 29]
                .into_iter()
                .for_each(|line| compile(job, line, SECOND)),
            21 => job.sleep(50 * MS),
            _ => job.compute(29, 2 * MS),
        }
        MODEL.step(job);
    });
    assert_near(
        &store.json(&["report"])["steps"][0]["median_busy_ns"],
        7584 * US,
    );
    let text = store.run(&["report"]);
    assert_mentions(
        &text,
        &[
            "Summary\n  Median step",
            "GPU time a step",
            "20-21",
            "2.00 s compiling",
        ],
    );
    let recorded = gpufl_report::summary(&store.path()).unwrap();
    assert_mentions(
        &recorded,
        &["\nEach training step takes 9.5", "of GPU time. In all,"],
    );
}

#[test]
fn cudnns_choice_of_an_engine_is_compiling() {
    let store = script(20, |job, step| {
        let cudnn = Frame::new(
            FrameKind::Native,
            "cudnn::backend::Engine::finalize_internal()",
        );
        if step == 9 {
            job.call(cudnn, |job| job.compute(29, 100 * MS));
        }
        MODEL.step(job);
    });
    assert_eq!(
        store.json(&["report"])["steps"][0]["slow"][0]["phase"],
        "compiling"
    );
}
