//! The findings of PyTorch jobs. Kernels and frames are named as in recordings from an H100.

mod compiling;
mod serving;

use serde_json::{Value, json};

use crate::support::*;

const FP32: &str = "sm80_xmma_gemm_f32f32_f32f32_f32_tn_n_tilesize128x128x8_stage3_warpsize2x2x1_ffma_aligna4_alignc4_execute_kernel__5x_cublas";
const TF32: &str = "sm90_xmma_gemm_f32f32_tf32f32_f32_tn_n_tilesize128x128x32_warpgroupsize1x1x1";
const BF16: &str = "nvjet_sm90_tst_128x128_64x6_2x1_v_bz_NNT";
const TRANSPOSE: &str = "void cudnn::engines_precompiled::nchwToNhwcKernel<__nv_bfloat16, float>()";

const LINEAR: &[&str] = &[
    "Linear.forward@torch/nn/modules/linear.py",
    "at::_ops::linear::call",
];
const CONVOLUTION: &[&str] = &[
    "Conv2d.forward@torch/nn/modules/conv.py",
    "at::_ops::conv2d::call",
];
const NEXT: &str = "_BaseDataLoaderIter._next_data@torch/utils/data/dataloader.py";
const FETCH: &[&str] = &[
    NEXT,
    "fetch@torch/utils/data/_utils/fetch.py",
    "decode@PIL/Image.py",
];
const FORK: &[&str] = &[
    "DataLoader._get_iterator@torch/utils/data/dataloader.py",
    "Popen._launch@multiprocessing/popen_fork.py",
    "fork",
];
const SAVE: &[&str] = &["save@torch/serialization.py", "crc32_16bytes"];
const DYNAMO: &[&str] = &["_compile@torch/_dynamo/convert_frame.py"];
const CUDNN: &[&str] = &[
    "at::_ops::_scaled_dot_product_cudnn_attention::call",
    "cudnnBackendFinalize@libcudnn_graph.so.9",
    "nvrtcCompileProgram@libnvrtc.so.13",
];

fn busy(job: &mut Job, line: u32, stack: &[&str], ns: u64) {
    job.under(&frames(stack), |job| job.compute(line, ns));
}

/// Line 12 calls the user's model, which launches `kernel`.
fn forward(job: &mut Job, layer: &[&str], kernel: &str, ns: u64) {
    let model = vec![python("Net.forward", "/app/model.py", 7)];
    job.under(&[model, frames(layer)].concat(), |job| {
        job.launch(12, kernel, ns)
    });
}

/// A step of 20 ms. The thread then waits for it, so that nothing it does next is hidden.
fn step(job: &mut Job, kernel: &str) {
    job.upload(11, 4096, "pinned");
    forward(job, LINEAR, kernel, 6 * MS);
    job.under(&frames(&["[backward]"]), |job| {
        job.launch(13, kernel, 12 * MS)
    });
    job.launch(14, "adam", 2 * MS);
    job.wait(15);
}

/// The findings of 60 steps, with `before` at the start of each.
fn train(before: impl Fn(&mut Job, u32)) -> Vec<Value> {
    findings(|job| {
        for number in 0..60 {
            before(job, number);
            step(job, BF16);
        }
    })
}

fn findings(program: impl FnOnce(&mut Job)) -> Vec<Value> {
    let store = Store::of(|job| {
        job.compute(1, 200 * MS);
        program(job);
    });
    list(&store.json(&["report"])["findings"]).into()
}

#[track_caller]
fn assert_kinds(found: &[Value], kinds: &[&str]) {
    let actual = Vec::from_iter(found.iter().map(|it| it["kind"].as_str().unwrap()));
    assert_eq!(actual, kinds, "{found:#?}");
}

#[track_caller]
fn assert_says(finding: &Value, evidence: &[&str], advice: &[&str]) {
    assert_mentions(finding["evidence"].as_str().unwrap(), evidence);
    assert_mentions(finding["advice"].as_str().unwrap(), advice);
}

#[test]
fn fp32_products_point_at_the_call_of_the_model() {
    let run = |kernel| findings(|job| (0..30).for_each(|_| step(job, kernel)));
    let found = run(FP32);
    assert_kinds(&found, &["no_tensor_cores"]);
    assert_says(
        &found[0],
        &[
            "18.0 ms of each step of 20.0 ms",
            "aten::linear under Linear.forward",
        ],
        &["train.py:12", "autocast"],
    );
    assert_eq!(number(&found[0]["per_step_ns"]).div_ceil(100 * US), 158);
    assert_kinds(&run(TF32), &[]);
    assert_kinds(&run(BF16), &[]);
}

#[test]
fn fp32_is_no_fault_where_tensor_cores_would_not_help() {
    let run = |major, layer, ns| {
        findings(|job| {
            job.device.compute_major = Some(major);
            (0..2000).for_each(|_| forward(job, layer, FP32, ns));
        })
    };
    assert_kinds(&run(9, LINEAR, 200 * US), &["no_tensor_cores"]);
    assert_says(&run(7, LINEAR, 200 * US)[0], &[], &["torch.float16"]);
    assert_kinds(&run(6, LINEAR, 200 * US), &[]);
    assert_kinds(&run(9, LINEAR, 20 * US), &[]);
    assert_kinds(&run(9, CONVOLUTION, 200 * US), &[]);
}

#[test]
fn the_weights_of_windows_do_not_inflate_a_share() {
    let run = |fp32_ns| {
        findings(|job| {
            job.weight = 50.0;
            for _ in 0..30 {
                forward(job, LINEAR, FP32, fp32_ns);
                job.launch(13, BF16, 10 * MS - fp32_ns);
            }
        })
    };
    assert_kinds(&run(100 * US), &[]);
    let found = run(4 * MS);
    assert_kinds(&found, &["no_tensor_cores"]);
    assert_eq!((found[0]["share"].as_f64().unwrap() * 100.0).round(), 35.0);
}

#[test]
fn transposes_ask_for_channels_last() {
    let run = |ns| train(|job, _| forward(job, CONVOLUTION, TRANSPOSE, ns));
    let found = run(3 * MS);
    assert_kinds(&found, &["layout_transposes"]);
    assert_says(
        &found[0],
        &["nchwToNhwc", "Conv2d.forward"],
        &["train.py:12", "channels_last"],
    );
    assert_kinds(&run(200 * US), &[]);
}

#[test]
fn findings_are_ranked_by_their_saving_in_a_step_and_a_stall_comes_last() {
    let found = findings(|job| {
        for number in 0..40 {
            busy(job, 10, FETCH, 8 * MS);
            job.upload(11, 4096, "pinned");
            forward(job, LINEAR, FP32, 65 * MS);
            job.under(&frames(&["[backward]"]), |job| {
                job.launch(13, BF16, 25 * MS)
            });
            // Only the first of these waits is long. They are 3% of the step.
            for _ in 0..75 {
                job.launch(14, "norm", 4 * US);
                job.under(&frames(&["at::_ops::item::call"]), |job| job.wait(14));
                job.sleep(30 * US);
            }
            if number == 25 {
                busy(job, 16, SAVE, 3 * SECOND);
            }
        }
    });
    assert_kinds(
        &found,
        &["no_tensor_cores", "starved_input", "wait_in_loop", "stall"],
    );
    let ms = |finding: &Value| (number(&finding["per_step_ns"]) + MS / 2) / MS;
    assert_eq!([0, 1, 2].map(|at| ms(&found[at])), [57, 8, 3]);
    assert_says(
        &found[1],
        &["decode (PIL/Image.py:1)"],
        &["train.py:10", "num_workers"],
    );
    assert_says(&found[2], &["aten::item"], &["train.py:14"]);
    assert_says(
        &found[3],
        &["once", "torch/serialization.py"],
        &["train.py:16"],
    );
    assert_eq!(
        (&found[3]["one_off"], &found[3]["per_step_ns"]),
        (&json!(true), &Value::Null)
    );
}

#[test]
fn workers_that_restart_should_persist_and_need_not_be_more() {
    let found = train(|job, number| {
        if number % 15 == 0 {
            busy(job, 10, FORK, 70 * MS);
            job.sleep(90 * MS);
        }
        job.sleep(1500 * US);
    });
    assert_kinds(&found, &["loader_restarts"]);
    assert_says(
        &found[0],
        &["3 times", "Popen._launch"],
        &["train.py:10", "persistent_workers"],
    );
    assert_eq!(found[0]["steps"], json!([15, 30, 45]));
}

#[test]
fn a_loader_that_starts_in_every_step_restarts_too() {
    let found = train(|job, _| {
        busy(job, 10, FORK, 5 * MS);
        job.sleep(30 * MS);
    });
    assert_kinds(&found, &["loader_restarts"]);
}

#[test]
fn workers_that_fall_behind_now_and_then_have_not_restarted() {
    let found = train(|job, number| job.sleep(if number % 4 == 0 { 60 * MS } else { 0 }));
    assert_kinds(&found, &["starved_input"]);
    assert_says(&found[0], &["off the CPU"], &["add loader workers"]);
}

#[test]
fn logging_before_the_copy_is_not_the_loaders_fault() {
    let found = train(|job, _| {
        busy(job, 9, &["render@rich/progress.py"], 8 * MS);
        busy(job, 10, &[NEXT], MS);
    });
    assert_kinds(&found, &["slow_host_code"]);
    assert_says(&found[0], &["rich/progress.py"], &["train.py:9"]);
}

#[test]
fn checkpoints_that_recur_are_one_finding_with_their_copies_and_gaps() {
    let found = train(|job, number| {
        for _ in 0..if number % 12 == 11 { 10 } else { 0 } {
            job.under(&frames(SAVE), |job| job.upload(16, 64 << 20, "pageable"));
            busy(job, 16, SAVE, 15 * MS);
        }
    });
    assert_kinds(&found, &["stall"]);
    assert_says(
        &found[0],
        &["5 times", "checkpoint"],
        &["train.py:16", "async_save"],
    );
    assert_eq!(found[0]["one_off"], false);
}

#[test]
fn a_long_stall_is_named_and_a_hiccup_is_not() {
    let run = |ns| {
        train(|job, number| {
            busy(
                job,
                9,
                &["post@requests/api.py"],
                if number == 30 { ns } else { 0 },
            )
        })
    };
    let found = run(SECOND);
    assert_kinds(&found, &["stall"]);
    assert_says(&found[0], &["step 30", "requests/api.py"], &["train.py:9"]);
    assert_kinds(&run(150 * MS), &[]);
}

#[test]
fn the_ranks_of_a_job_share_their_findings() {
    let store = Store::of_host(|host| {
        for rank in 0..4 {
            let mut job = host.job(100 + rank, &[("rank", &rank.to_string())], rank);
            for number in 0..30 {
                busy(
                    &mut job,
                    10,
                    FORK,
                    if number % 10 == 0 { 50 * MS } else { 0 },
                );
                step(&mut job, FP32);
            }
            job.exit();
        }
    });
    let report = store.json(&["report"]);
    let found = list(&report["findings"]);
    assert_kinds(found, &["no_tensor_cores", "loader_restarts"]);
    assert_eq!(number(&found[0]["per_step_ns"]).div_ceil(100 * US), 158);
    assert_says(&found[1], &["2 times, for 50.0 ms", "steps 10 and 20"], &[]);
}

#[test]
fn a_loader_that_restarts_for_each_evaluation_is_named() {
    let found = findings(|job| {
        for _ in 0..4 {
            (0..20).for_each(|_| step(job, BF16));
            busy(job, 20, FORK, 150 * MS);
            for _ in 0..10 {
                job.upload(21, 4096, "pinned");
                job.under(&frames(LINEAR), |job| job.launch(22, BF16, 6 * MS));
            }
            job.wait(23);
        }
    });
    assert_kinds(&found, &["loader_restarts"]);
    assert_says(
        &found[0],
        &["3 times", "inference steps 10, 20 and 30"],
        &["train.py:20"],
    );
}

#[test]
fn names_in_findings_stay_text() {
    let store = Store::of(|job| {
        let kernel = format!("sgemm{HOSTILE}");
        job.call(python(HOSTILE, "/app/own.py", 1), |job| {
            (0..30).for_each(|_| step(job, &kernel))
        });
    });
    assert_says(
        &store.json(&["report"])["findings"][0],
        &["<img"],
        &["<img"],
    );
    for format in ["text", "markdown", "html"] {
        let output = store.run(&["report", "--format", format]);
        assert!(!output.contains(['\x1b', '\u{9b}']) && !output.contains("¶\n"));
        assert!(format != "html" || !output.contains("<img"));
    }
}

#[test]
fn the_waits_and_gaps_of_an_autotuner_are_no_fault() {
    let found = findings(|job| {
        busy(
            job,
            3,
            &["backend_compile@jax/_src/compiler.py"],
            2 * SECOND,
        );
        job.under(&frames(&["xla::Autotuner::GetTunedConfig"]), |job| {
            for _ in 0..100 {
                job.launch(3, "xla_fp_comparison", 5 * MS);
                job.wait(3);
                job.compute(3, 3 * MS);
            }
        });
        (0..50).for_each(|_| job.launch(4, "fusion", MS));
    });
    assert_kinds(&found, &[]);
}

#[test]
fn a_checkpoint_that_no_sample_saw_is_still_one_stall() {
    let found = train(|job, number| {
        if number == 30 {
            job.under(&frames(SAVE), |job| job.upload(16, 4 << 30, "pageable"));
            job.sleep(500 * MS);
        }
    });
    assert_kinds(&found, &["stall"]);
}
