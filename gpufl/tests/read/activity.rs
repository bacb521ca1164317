//! Activity by job, from the readings of each process.

use gpufl_store::{ProcessMetric, Timestamp};
use serde_json::{Value, json};

use crate::support::*;

/// A process whose readings each cover some seconds, with a tensor activity unless the GPU is shared.
fn run(mut job: Job, readings: &[(u64, Option<f64>)]) {
    job.launch(11, "gemm", MS);
    for &(seconds, tensor_active_percent) in readings {
        job.sleep(seconds * SECOND);
        job.host.writer.push(&ProcessMetric {
            time: Timestamp(job.now),
            memory_used_bytes: None,
            gpu_shared: Some(tensor_active_percent.is_none()),
            activity_ns: Some(seconds * SECOND),
            sm_active_percent: None,
            sm_occupancy_percent: None,
            tensor_active_percent,
            memory_bandwidth_percent: None,
            process: &job.process,
            device: &job.device,
        });
    }
    job.launch(11, "gemm", MS);
    job.exit();
}

#[test]
fn a_jobs_activity_is_a_mean_over_the_time_that_it_had_each_gpu_alone() {
    let store = Store::of_host(|host| {
        let job = [("job_id", "7")];
        // Two of its processes are on one GPU, and repeat its reading.
        run(host.job(100, &job, 0), &[(3, Some(100.0))]);
        run(host.job(101, &job, 0), &[(3, Some(100.0))]);
        run(host.job(102, &job, 1), &[(1, Some(0.0)), (5, None)]);
        let pod = [("namespace", "team"), ("pod", HOSTILE)];
        run(host.job(103, &pod, 2), &[(2, Some(25.0))]);
        run(host.job(104, &[], 3), &[(1, None)]);
    });
    let rows = |filter: &[&str]| {
        let report = store.json(&[&["report"], filter].concat());
        let row = |job: &Value| {
            let [alone, shared] = ["measured_ns", "shared_ns"].map(|ns| number(&job[ns]) / SECOND);
            json!([
                job["job"],
                job["pid"],
                job["gpus"],
                job["tensor_active_share"],
                alone,
                shared
            ])
        };
        Vec::from_iter(list(&report["job_activity"]).iter().map(row))
    };
    let expected = [
        json!(["7", null, 2, 0.75, 4, 5]),
        json!([format!("team/{HOSTILE}"), null, 1, 0.25, 2, 0]),
        json!([null, 104, 1, null, 0, 1]),
    ];
    assert_eq!(rows(&[]), expected);
    assert_eq!(rows(&["--match", "job_id=7"]), expected[..1]);
    let text = store.run(&["report"]);
    assert_mentions(&text, &["75.0%", "python (104)", "cannot be split"]);
    assert!(!text.contains('\x1b'));
}
