//! Servers, whose waits for requests are no fault.

use super::*;

/// Ten requests of 20 tokens, with a rest after each. The first and the third have new lengths.
fn serve(kernel_ns: u64, compile_ns: u64) -> Vec<Value> {
    let generate = frames(&["generate@transformers/generation/utils.py"]);
    findings(|job| {
        for request in 0..10 {
            job.upload(11, 512, "pinned");
            job.under(&generate, |job| {
                for _ in 0..20 {
                    busy(
                        job,
                        12,
                        CUDNN,
                        if request == 0 || request == 2 {
                            compile_ns
                        } else {
                            0
                        },
                    );
                    for _ in 0..30 {
                        job.sleep(30 * US);
                        forward(job, LINEAR, BF16, kernel_ns);
                    }
                    job.launch(12, "sample", kernel_ns);
                }
            });
            job.wait(13);
            job.sleep(80 * MS);
        }
    })
}

#[test]
fn decode_is_launch_bound_and_new_lengths_wait_for_cudnn() {
    let found = serve(3 * US, 40 * MS);
    assert_kinds(&found, &["launch_bound", "compiling"]);
    assert_eq!(found[0]["title"], "Launch-bound decode");
    assert_says(
        &found[0],
        &["31 operations"],
        &["train.py:12", "CUDA graph"],
    );
    assert_says(&found[1], &["cuDNN", "requests 0 and 2"], &["train.py:12"]);
}

#[test]
fn a_server_that_rests_between_requests_is_healthy() {
    assert_kinds(&serve(200 * US, 0), &[]);
}

/// Forty requests with no tokens. Each runs `before`, and then a pass of 20 ms under `layer`.
fn answer(layer: &[&str], kernel: &str, before: impl Fn(&mut Job, u64)) -> Vec<Value> {
    findings(|job| {
        for request in 0..40 {
            before(job, request);
            job.under(&frames(layer), |job| job.launch(12, kernel, 20 * MS));
            job.wait(13);
        }
    })
}

fn copy_after(job: &mut Job, rest_ns: u64) {
    job.sleep(rest_ns);
    job.compute(10, MS);
    job.upload(11, 4096, "pinned");
}

#[test]
fn rests_are_no_fault_however_a_request_begins_and_runs() {
    let in_graph = [&["[graph]"], LINEAR].concat();
    let in_jax = ["_call_behavior@grpc/_server.py", "Execute@libjax_common.so"];
    for layer in [LINEAR, &in_graph, &["enqueueV3@libnvinfer.so.10"], &in_jax] {
        for rest_ns in [10 * MS, 200 * MS] {
            assert_kinds(&answer(layer, BF16, |job, _| job.sleep(rest_ns)), &[]);
            assert_kinds(&answer(layer, BF16, |job, _| copy_after(job, rest_ns)), &[]);
        }
        let in_bursts = |job: &mut Job, request| copy_after(job, request % 3 / 2 * SECOND);
        assert_kinds(&answer(layer, BF16, in_bursts), &[]);
    }
}

#[test]
fn a_server_that_spins_for_its_requests_rests_too() {
    for spin in [
        "MessageQueue.acquire_read@vllm/distributed/device_communicators/shm_broadcast.py",
        "Scheduler.recv_requests@sglang/srt/managers/scheduler.py",
    ] {
        let before = |job: &mut Job, _| {
            busy(job, 10, &[spin], 200 * MS);
            copy_after(job, 0);
        };
        assert_kinds(&answer(LINEAR, BF16, before), &[]);
        let with_one_lull = |job: &mut Job, request| {
            busy(job, 10, &[spin], u64::from(request == 30) * SECOND);
        };
        assert_kinds(&answer(LINEAR, BF16, with_one_lull), &[]);
        let found = answer(LINEAR, FP32, before);
        assert_kinds(&found, &["no_tensor_cores"]);
        assert_eq!(number(&found[0]["per_step_ns"]) / MS, 17);
    }
}

#[test]
fn inference_can_still_be_starved_by_a_loader_or_by_its_own_code() {
    let from_loader = answer(LINEAR, BF16, |job, _| {
        busy(job, 10, &[NEXT], MS);
        copy_after(job, 50 * MS);
    });
    assert_kinds(&from_loader, &["starved_input"]);
    let decoding = answer(LINEAR, BF16, |job, _| {
        busy(job, 10, &["decode@PIL/Image.py"], 30 * MS);
        copy_after(job, 0);
    });
    assert_kinds(&decoding, &["starved_input"]);
}

#[test]
fn a_quiet_servers_rests_do_not_hide_what_its_requests_lose() {
    for layer in [LINEAR, &[&["[graph]"], LINEAR].concat()] {
        let found = answer(layer, FP32, |job, _| copy_after(job, SECOND));
        assert_kinds(&found, &["no_tensor_cores"]);
        assert_eq!(number(&found[0]["per_step_ns"]) / MS, 17);
    }
}
