//! Requests, their prefill and their decode steps.

use super::*;

const PROMPTS: [u64; 8] = [1, 1, 10, 1, 1, 1, 10, 1];

/// One pass and its sampling, under `generate`. Prefill's pass is at `line`, or else at decode's.
fn token(job: &mut Job, model: Model, line: u32) {
    let generate = |line| python("generate", "/app/generation.py", line);
    job.call(generate(line), |job| model.forward(job, 12));
    let sampler = Model {
        kernel_ns: 10 * US,
        ..model
    };
    sampler.launch(job, 12, &[generate(75)], "multinomial");
    job.now = job.done();
}

fn prefill(job: &mut Job, model: Model, length: u64, line: u32) {
    Model {
        kernel_ns: 10 * US,
        ..model
    }
    .launch(job, 11, &[], "randint");
    let (kernel_ns, gemm) = (length * 400 * US, "gemm_large");
    token(
        job,
        Model {
            kernel_ns,
            gemm,
            ..model
        },
        line,
    );
}

#[test]
fn a_request_is_a_prefill_and_its_decode_steps() {
    for (line, has_modules) in [(60, false), (70, false), (60, true)] {
        let model = Model {
            has_modules,
            ..MODEL
        };
        let store = script(8, |job, request| {
            job.sleep(request * 100 * MS);
            prefill(job, model, PROMPTS[request as usize], line);
            (0..31).for_each(|_| token(job, model, 70));
        });
        let report = store.json(&["report"]);
        assert_eq!(
            loops(&report),
            [("request", 8), ("decode", 248), ("prefill", 8)]
        );
        // The wait for a request is no part of it, and a long prompt is no stall.
        let [request, decode, prefill] = [0, 1, 2].map(|at| &report["steps"][at]);
        assert_near(&request["median_ns"], 18 * (400 + 31 * 200) * US);
        assert_near(&decode["max_ns"], 18 * 200 * US);
        assert_near(&prefill["median_ns"], 18 * 400 * US);
        assert_near(&prefill["max_ns"], 18 * 4 * MS);
        assert_near(&report["steady_state"]["idle_ns"], 2800 * MS);
    }
}

#[test]
fn requests_of_any_length_count_and_those_that_compile_are_not_steady() {
    let lengths = [20, 3, 50, 9, 31, 2, 17, 40, 12, 5];
    let store = script(10, |job, request| {
        prefill(job, MODEL, 1, 60);
        for _ in 0..lengths[request as usize] {
            if request == 0 {
                let cudnn = Frame::new(FrameKind::Native, "cudnnBackendFinalize");
                job.call(cudnn, |job| job.compute(12, 50 * MS));
            }
            token(job, MODEL, 70);
        }
    });
    let report = store.json(&["report"]);
    assert_eq!(
        loops(&report),
        [("request", 10), ("decode", 189), ("prefill", 10)]
    );
    let steady = [0, 1].map(|at| &report["steps"][at]["steady_count"]);
    assert_eq!(steady, [9, 169]);
    assert_mentions(&store.run(&["report"]), &["0-19", "compiling"]);
}

#[test]
fn requests_that_threads_serve_at_once_are_told_apart() {
    let store = script(4, |job, _| {
        let workers = [21, 22, 23].map(|tid| Model {
            tid: Some(tid),
            ..MODEL
        });
        workers.iter().for_each(|model| prefill(job, *model, 1, 60));
        for _ in 0..15 {
            workers.iter().for_each(|model| token(job, *model, 70));
        }
    });
    let report = store.json(&["report"]);
    assert_eq!(
        loops(&report),
        [("request", 12), ("decode", 180), ("prefill", 12)]
    );
    // Each token waits for those of the other threads.
    assert_near(&report["steps"][1]["median_ns"], 3 * 18 * 200 * US);
}

#[test]
fn epochs_of_inference_are_not_requests() {
    let store = script(5, |job, _| {
        job.launch(10, "zero", 10 * US);
        for _ in 0..12 {
            job.upload(11, 1 << 20, "pinned");
            MODEL.forward(job, 12);
            job.launch(13, "argmax", 10 * US);
        }
        job.wait(14);
    });
    assert_eq!(loops(&store.json(&["report"])), [("inference", 60)]);
}

#[test]
fn without_modules_only_names_tell_a_server_from_a_solver() {
    let served = [("request", 6), ("decode", 120), ("prefill", 6)];
    for (first, later, expected) in [
        ("BatchPrefillKernel", "BatchDecodeKernel", &served[..]),
        ("residual", "spmv", &[("other", 120)]),
    ] {
        let store = script(6, |job, _| {
            (0..LAYERS).for_each(|_| job.launch(10, first, 400 * US));
            for _ in 0..20 {
                (0..LAYERS).for_each(|_| job.launch(20, later, 100 * US));
                job.wait(21);
            }
        });
        assert_eq!(loops(&store.json(&["report"])), expected);
    }
}

#[test]
fn a_prefill_that_differs_only_by_a_branch_in_the_model_is_found() {
    let store = script(5, |job, _| {
        let mask = [
            python("generate", "/app/generation.py", 70),
            python("Net.forward", "/app/model.py", 19),
        ];
        MODEL.launch(job, 12, &mask, "triu");
        (0..11).for_each(|_| token(job, MODEL, 70));
    });
    assert_eq!(
        loops(&store.json(&["report"])),
        [("request", 5), ("decode", 50), ("prefill", 5)]
    );
}

#[test]
fn denoising_after_an_encoder_is_not_decoding() {
    let store = script(5, |job, _| {
        let encoder = [
            python("generate", "/app/generation.py", 50),
            python("Clip.forward", "/app/clip.py", 9),
        ];
        MODEL.launch(job, 12, &encoder, "gemm");
        (0..20).for_each(|_| token(job, MODEL, 70));
    });
    assert_eq!(loops(&store.json(&["report"])), [("inference", 100)]);
}

#[test]
fn a_quiet_server_of_equal_layers_is_bound_by_its_launches() {
    let store = script(12, |job, _| {
        sequential(job, 41, 400 * US);
        job.wait(42);
        for _ in 0..40 {
            sequential(job, 44, US);
            job.launch(44, "copy", US);
        }
        job.sleep(SECOND);
    });
    let report = store.json(&["report"]);
    let mut found = loops(&report);
    found.sort_unstable();
    assert_eq!(found, [("decode", 480), ("prefill", 12), ("request", 12)]);
    let prefill = list(&report["steps"])
        .iter()
        .find(|it| it["kind"] == "prefill");
    assert_eq!(prefill.unwrap()["source"]["line"], 41);
    assert_eq!(report["findings"][0]["title"], "Launch-bound decode");
}

#[test]
fn the_steps_of_a_server_without_tokens_leave_out_its_rests() {
    let run = |before: fn(&mut Job)| {
        let store = script(40, |job, request| {
            job.sleep(if request == 30 { 5 * SECOND } else { 50 * MS });
            before(job);
            job.upload(30, 4096, "pinned");
            MODEL.forward(job, 31);
            job.wait(32);
        });
        store.json(&["report"])["steps"][0].clone()
    };
    let served = run(|_| {});
    assert_near(&served["max_ns"], 18 * 200 * US);
    assert_eq!(list(&served["slow"]).len(), 0);
    let spun = run(|job| {
        let read = library("acquire_read", "vllm/distributed/shm_broadcast.py");
        job.call(read, |job| job.compute(29, 200 * MS));
    });
    assert_near(&spun["max_ns"], 18 * 200 * US);
    let loaded = run(|job| {
        let next = library("_next_data", "torch/utils/data/dataloader.py");
        job.call(next, |job| job.compute(29, MS));
    });
    assert_near(&loaded["median_ns"], 51 * MS + 18 * 200 * US);
}
