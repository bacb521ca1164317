//! Which of a program's loops are its steps.

use serde_json::json;

use super::*;

/// 36 kernels of the model, the optimizer's, and two copies.
const STEP_NS: u64 = 36 * 200 * US + 300 * US + 42 * US;

#[test]
fn a_step_is_not_a_layer_or_a_parameter_whatever_frames_the_stacks_have() {
    let [plain, with_modules] = [false, true].map(|has_modules| {
        let store = script(60, |job, _| {
            job.compute(29, 8 * MS);
            Model {
                has_modules,
                ..MODEL
            }
            .gradients(job);
            for _ in 0..75 {
                job.launch(33, "norm", 20 * US);
                job.wait(33);
            }
            optimize(job);
        });
        store.json(&["report"])
    });
    assert_eq!(loops(&plain), [("training", 60)]);
    assert_eq!(plain["steps"][0]["operations"], 39 + 75);
    assert_near(
        &plain["steps"][0]["median_ns"],
        8 * MS + STEP_NS + 75 * 32 * US,
    );
    assert_eq!(plain["steps"], with_modules["steps"]);
}

#[test]
fn epochs_logging_and_changing_shapes_do_not_hide_the_step() {
    let store = script(120, |job, step| {
        let gemm = ["gemm_64", "gemm_128", "gemm_256"][(step * step / 7 % 3) as usize];
        Model { gemm, ..MODEL }.step(job);
        if step % 10 == 9 {
            job.launch(40, "mean", 10 * US);
            job.wait(40);
        }
        if step % 30 == 29 {
            job.launch(45, "accuracy", 10 * US);
        }
    });
    let report = store.json(&["report"]);
    assert_eq!(loops(&report), [("training", 120)]);
    assert_near(&report["steps"][0]["median_ns"], STEP_NS);
}

#[test]
fn a_scheduler_or_an_average_of_the_weights_does_not_make_the_epoch_a_step() {
    let store = script(120, |job, step| {
        MODEL.step(job);
        if step % 30 == 29 {
            let average = library("update_parameters", "torch/optim/swa_utils.py");
            job.call(average, |job| job.launch(45, "lerp", 10 * US));
        }
    });
    assert_eq!(loops(&store.json(&["report"])), [("training", 120)]);
}

#[test]
fn an_optimizer_from_another_package_ends_a_step_too() {
    let lion = [
        library("wrapper", "torch/optim/optimizer.py"),
        library("decorate_context", "torch/utils/_contextlib.py"),
        library("Lion.step", "lion.py"),
        library("update_fn", "lion.py"),
        Frame::new(FrameKind::Native, "at::_ops::mul_::call"),
    ];
    let store = script(80, |job, batch| {
        MODEL.gradients(job);
        if batch % 4 == 3 {
            job.under(&lion, |job| job.launch(34, "mul", 300 * US));
        }
    });
    assert_eq!(loops(&store.json(&["report"])), [("training", 20)]);
}

#[test]
fn with_gradient_accumulation_a_step_is_the_optimizers() {
    let store = script(80, |job, batch| {
        MODEL.gradients(job);
        if batch % 4 == 3 {
            optimize(job);
        }
    });
    let report = store.json(&["report"]);
    assert_eq!(loops(&report), [("training", 20)]);
    assert_eq!(report["steps"][0]["operations"], 4 * 38 + 1);
    assert_eq!(report["steps"][0]["steady_count"], 19);
}

#[test]
fn a_step_is_found_when_every_launch_repeats_in_it() {
    let store = script(30, |job, _| {
        for _ in 0..4 {
            MODEL.gradients(job);
        }
        job.call(library("SGD.step", "torch/optim/sgd.py"), |job| {
            for _parameter in 0..20 {
                job.launch(34, "mul", 10 * US);
                job.launch(34, "add", 10 * US);
            }
        });
    });
    let report = store.json(&["report"]);
    assert_eq!(loops(&report), [("training", 30)]);
    assert_eq!(report["steps"][0]["operations"], 4 * 38 + 40);
}

#[test]
fn a_launch_that_some_steps_skip_or_repeat_does_not_change_their_count() {
    for times in [
        [1, 1, 1, 1, 2],
        [1, 1, 0, 1, 1],
        [0, 1, 0, 1, 1],
        [0, 3, 1, 0, 2],
    ] {
        let store = script(50, |job, step| {
            (0..times[step as usize % 5]).for_each(|_| job.upload(29, 1 << 10, "pinned"));
            MODEL.step(job);
        });
        assert_eq!(
            loops(&store.json(&["report"])),
            [("training", 50)],
            "{times:?}"
        );
    }
}

#[test]
fn training_and_evaluation_are_two_loops() {
    // Evaluation has lines of its own, or shares those of training.
    for (epochs, line) in [(1, 50), (2, 50), (4, 50), (4, 30)] {
        let store = script(epochs, |job, _| {
            (0..20).for_each(|_| MODEL.step(job));
            for _ in 0..6 {
                (0..2).for_each(|_| job.upload(line, 1 << 20, "pinned"));
                MODEL.forward(job, line + 1);
                job.wait(line + 5);
            }
        });
        let report = store.json(&["report"]);
        let expected = [("training", 20 * epochs), ("inference", 6 * epochs)];
        assert_eq!(loops(&report), expected, "{epochs} {line}");
        assert_near(&report["steps"][0]["max_ns"], STEP_NS);
        assert_near(&report["steps"][1]["max_ns"], 18 * 200 * US);
    }
}

#[test]
fn a_loop_that_only_calls_a_model_is_told_from_its_layers() {
    for (calls, expected) in [(50, &[("inference", 50)][..]), (2, &[]), (1, &[])] {
        let report = script(calls, |job, _| MODEL.forward(job, 31)).json(&["report"]);
        assert_eq!(loops(&report), expected);
        assert_eq!(report["steady_state"].is_null(), expected.is_empty());
    }
}

#[test]
fn modules_tell_a_pass_from_its_layers_where_nothing_else_does() {
    for (trials, calls, expected) in [
        (1, 1, &[][..]),
        (1, 50, &[("inference", 50)]),
        (5, 20, &[("inference", 100)]),
    ] {
        let store = script(trials, |job, _| {
            (0..calls).for_each(|_| sequential(job, 31, 200 * US));
            job.wait(32);
        });
        assert_eq!(loops(&store.json(&["report"])), expected);
    }
}

#[test]
fn without_modules_the_layers_of_a_bare_sequential_are_not_steps() {
    let layer = |job: &mut Job, class| {
        let sequential = library("Sequential.forward", "torch/nn/modules/container.py");
        MODEL.launch(
            job,
            31,
            &[sequential, library(class, "torch/nn/modules/layers.py")],
            class,
        );
    };
    for (calls, waits, expected) in [
        (1, false, &[][..]),
        (50, false, &[]),
        (50, true, &[("inference", 50)]),
    ] {
        let store = script(calls, |job, _| {
            (0..LAYERS).for_each(|_| {
                ["Linear.forward", "GELU.forward"]
                    .into_iter()
                    .for_each(|it| layer(job, it))
            });
            (0..u8::from(waits)).for_each(|_| job.wait(32));
        });
        assert_eq!(loops(&store.json(&["report"])), expected, "{calls}");
    }
}

#[test]
fn a_kernel_that_only_spells_an_optimizers_name_does_not_train() {
    let store = script(20, |job, _| {
        job.launch(30, "fast_hadamard_transform", 100 * US);
        MODEL.forward(job, 31);
    });
    assert_eq!(loops(&store.json(&["report"])), [("inference", 20)]);
}

#[test]
fn a_loop_in_a_forward_has_steps_if_it_repeats_a_model_and_meets_the_host() {
    for (is_same_model, waits, expected) in [(true, true, 120), (true, false, 6), (false, true, 6)]
    {
        let module = |name: &str| Frame::new(FrameKind::Module, name);
        let forward = |line| python("Outer.forward", "/app/model.py", line);
        let store = script(6, |job, _| {
            MODEL.launch(job, 31, &[module("Outer"), forward(10)], "zero");
            for turn in 0..20 {
                let block = if is_same_model { 0 } else { turn };
                for layer in 0..LAYERS {
                    let name = format!("Outer.{block}.{layer}");
                    MODEL.launch(
                        job,
                        31,
                        &[module("Outer"), forward(12), module(&name)],
                        "gemm",
                    );
                }
                job.under(&[module("Outer"), forward(13)], |job| {
                    job.launch(31, "argmax", 10 * US);
                    (0..u8::from(waits)).for_each(|_| job.wait(31));
                });
            }
        });
        assert_eq!(loops(&store.json(&["report"])), [("inference", expected)]);
    }
}

#[test]
fn a_change_in_the_interpreters_frames_does_not_hide_steps() {
    let store = script(3, |job, epoch| {
        (0..20).for_each(|_| MODEL.step(job));
        for batch in 0..12 {
            let path = format!(
                "python+{}",
                if batch < 2 { batch } else { 2 + epoch.min(1) }
            );
            let frames = [
                Frame::new(FrameKind::Interpreter, path),
                python("<genexpr>", "/app/train.py", 50),
            ];
            job.under(&frames, |job| {
                job.upload(50, 1 << 20, "pinned");
                MODEL.forward(job, 51);
            });
        }
    });
    assert_eq!(
        loops(&store.json(&["report"])),
        [("training", 60), ("inference", 36)]
    );
}

#[test]
fn layers_that_are_not_modules_are_told_by_never_meeting_the_host() {
    let store = script(30, |job, _| {
        job.upload(10, 1 << 20, "pinned");
        for line in [12, 15] {
            for _ in 0..24 {
                job.launch(line, "gemm", 100 * US);
                job.launch(line + 1, "relu", 10 * US);
            }
        }
        job.wait(18);
    });
    assert_eq!(loops(&store.json(&["report"])), [("other", 30)]);
}

#[test]
fn a_step_may_be_nothing_but_loops_over_layers() {
    let store = script(30, |job, _| {
        for line in [12, 15] {
            for _ in 0..24 {
                job.launch(line, "gemm", 100 * US);
                job.launch(line + 1, "relu", 10 * US);
            }
        }
    });
    let report = store.json(&["report"]);
    assert_eq!(loops(&report), [("other", 30)]);
    assert_eq!(report["steps"][0]["operations"], 96);
}

#[test]
fn the_trials_of_a_benchmark_are_not_its_steps() {
    let store = script(5, |job, _| {
        (0..20).for_each(|_| MODEL.forward(job, 31));
        job.wait(32);
    });
    assert_eq!(loops(&store.json(&["report"])), [("inference", 100)]);
}

#[test]
fn a_loop_that_warms_up_is_a_loop_of_its_own() {
    let store = script(60, |job, step| {
        if step == 1 {
            compile(job, 29, 5 * SECOND);
        }
        let caller = python("main", "/app/bench.py", if step < 10 { 5 } else { 8 });
        job.call(caller, |job| MODEL.step(job));
    });
    let report = store.json(&["report"]);
    assert_eq!(loops(&report), [("training", 50), ("training", 10)]);
    assert_near(&report["steps"][0]["min_ns"], STEP_NS);
}

#[test]
fn a_replay_of_a_graph_is_one_step_in_whatever_order_its_kernels_start() {
    let store = script(40, |job, step| {
        let launched = Some(gpufl_store::Timestamp(job.now));
        for node in 0..12 {
            let node = (node + step) % 12;
            let captured = [
                Frame::new(FrameKind::Marker, "[graph]"),
                python("Block.forward", "/app/model.py", node as u32 % 3),
            ];
            job.under(&captured, |job| {
                job.launch_as(60, "gemm", 100 * US, |it| it.launched = launched);
            });
        }
    });
    let report = store.json(&["report"]);
    assert_eq!(loops(&report), [("other", 40)]);
    assert_eq!(report["steps"][0]["operations"], 12);
}

#[test]
fn ranges_say_what_a_step_is() {
    // Without the range, a step would be the optimizer's.
    let store = script(40, |job, batch| {
        job.range(&format!("Step {batch}"), |job| {
            MODEL.gradients(job);
            if batch % 4 == 3 {
                optimize(job);
            }
        });
    });
    let report = store.json(&["report"]);
    assert_eq!(loops(&report), [("training", 40)]);
    assert_eq!(report["steps"][0]["range"], "Step");

    let store = script(40, |job, _| {
        MODEL.gradients(job);
        job.range("step", optimize);
    });
    let report = store.json(&["report"]);
    assert_eq!(loops(&report), [("training", 40)]);
    assert_near(&report["steps"][0]["min_ns"], STEP_NS);
}

#[test]
fn steps_that_a_selection_cuts_do_not_count() {
    let store = Store::of(|job| {
        for step in 0..30 {
            job.now = START + step * 10 * MS as i64;
            MODEL.step(job);
        }
    });
    for (since, until) in [(21, 201), (23, 204), (26, 206), (27, 203)] {
        let (since, until) = (format!("+{since}ms"), format!("+{until}ms"));
        let report = store.json(&["report", "--since", &since, "--until", &until]);
        assert_eq!(loops(&report), [("training", 17)], "{since} {until}");
        let found = &report["steps"][0];
        assert_eq!([&found["min_ns"], &found["max_ns"]], [10 * MS; 2]);
        let phases = Vec::from_iter(list(&report["phases"]).iter().map(|it| &it["phase"]));
        assert_eq!(phases, ["steady", "other"]);
    }
}

#[test]
fn filters_by_kernel_do_not_move_the_steps() {
    let store = script(20, |job, _| MODEL.step(job));
    let report = store.json(&["report", "--kernel", "gelu"]);
    assert_eq!(report["steps"], store.json(&["report"])["steps"]);
    assert_eq!(report["steady_state"]["gpu_time_ns"], 19 * 16 * 200 * US);
}

#[test]
fn the_ranks_of_a_job_share_a_row_and_other_jobs_have_their_own() {
    let store = Store::of_host(|host| {
        for (rank, id, steps) in [(0, "a", 20), (1, "a", 20), (2, "a", 20), (3, "b", 50)] {
            let mut job = host.job(100 + rank, &[("job_id", id)], rank);
            (0..steps).for_each(|_| MODEL.step(&mut job));
            job.exit();
        }
    });
    let report = store.json(&["report"]);
    assert_eq!(loops(&report), [("training", 20), ("training", 50)]);
    assert_eq!(report["steps"][0]["processes"], 3);
}

#[test]
fn a_loop_of_over_a_million_launches_is_found_in_a_thinned_log() {
    let store = Store::of(|job| {
        for step in 0..1300 {
            job.sleep(if step == 1250 { SECOND } else { 0 });
            job.upload(10, 1 << 20, "pinned");
            for layer in 0..45 {
                for line in 20..40 {
                    let ns = match (step, layer, line) {
                        (1260, 9, 30) => 500 * MS,
                        (1270, _, 30) => 900 * US,
                        _ => 10 * US,
                    };
                    job.launch(line, "gemm", ns);
                }
            }
            job.wait(50);
            job.flush_each_second();
        }
    });
    let report = store.json(&["report"]);
    assert_eq!(loops(&report), [("other", 1300)]);
    let found = &report["steps"][0];
    assert_eq!(found["operations"], 901);
    assert_eq!(found["min_ns"], found["p99_ns"]);
    // One long kernel keeps its line. Many that are a little longer are not put on another's.
    let brief = |it: &Value| {
        let cause = &it["causes"][0];
        json!([
            it["step"],
            cause["idle"],
            cause["operation"],
            cause["operation"]
                .as_str()
                .map(|_| &cause["source"]["line"])
        ])
    };
    assert_eq!(
        Value::from_iter(list(&found["slow"]).iter().map(brief)),
        json!([
            [1250, true, null, null],
            [1260, false, "gemm", 30],
            [1270, false, null, null]
        ])
    );
}

#[test]
fn too_many_steps_give_a_note_and_no_wrong_count() {
    let store = Store::of(|job| (0..1_100_000).for_each(|_| job.launch(10, "axpy", 10 * US)));
    let report = store.json(&["report"]);
    assert_eq!(loops(&report), []);
    assert_mentions(&report["notes"].to_string(), &["too many steps"]);
    assert_eq!(report["totals"]["kernel_count"], 1_100_000);
}
