//! Activity counters by GPU and by job, MIG devices, MPS clients and throttle reasons.

use serde_json::{Value, json};

use crate::support::{Agent, Cgroup, Recording, Session, assert_mentions, program, wait_until};

const ACTIVITY: &str =
    "sm_active_percent, sm_occupancy_percent, tensor_active_percent, memory_bandwidth_percent";

/// Watches a process for each of `jobs`, until the counters have been read with all of them known.
/// NVML lists `listed`, in which `A` and `B` stand for their pids. It gives `/metrics` and the store.
fn watch(session: Session, jobs: &[&str], listed: &str) -> (String, Recording) {
    let mut session = session.with_installed_shim();
    let cgroup = Cgroup::new("").expect("this test needs version 2 control groups");
    let (mut running, mut listed) = (Vec::new(), listed.to_owned());
    for (job, letter) in jobs.iter().zip(["A", "B"]) {
        session = session.with("SLURM_JOB_ID", job);
        let process = cgroup.serve(&session, &[&program("launches.c"), "serve"]);
        listed = listed.replace(letter, &process.pid().to_string());
        running.push(process);
    }
    let session = session.with("CUDA_SIM_NVML_PID", listed);
    let agent = Agent::of_cgroup(&session, &cgroup, &["--metrics-interval", "200ms"]);
    agent.wait_for(jobs.len() as u32, "traced");
    // The report covers the time from the first launch to the last, so readings must lie between.
    for round in 1..=3 {
        running.iter_mut().for_each(|job| job.ask("work 1"));
        let launches = (round * jobs.len()) as f64;
        wait_until("they are counted", || {
            agent.metric("launches_total") == launches
        });
    }
    (agent.get("/metrics"), agent.stop())
}

/// The values of the series of one metric whose labels hold `part`.
fn series(page: &str, name: &str, part: &str) -> Vec<f64> {
    let start = format!("gpufl_{name}{{");
    let lines = page.lines();
    let lines = lines.filter(|line| line.starts_with(&start) && line.contains(part));
    Vec::from_iter(lines.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()))
}

/// Each job's name, its tensor activity, and whether it ever shared its GPU.
fn by_job(store: &Recording) -> Value {
    let mut jobs = store.report()["job_activity"].as_array().unwrap().clone();
    jobs.sort_by_key(|job| job["job"].to_string());
    let summary = |job: &Value| {
        json!([
            job["job"],
            job["tensor_active_share"],
            job["shared_ns"] != 0
        ])
    };
    jobs.iter().map(summary).collect()
}

#[test]
fn a_job_that_has_a_gpu_to_itself_gets_its_activity() {
    let session = Session::new().with("CUDA_SIM_NVML_IDLE_PID", 5_000_002);
    let (page, store) = watch(session, &["7"], "A 5000002");
    assert_eq!(series(&page, "device_sm_active_ratio", ""), [0.75, 0.76]);
    for (name, ratio) in [
        ("job_sm_active_ratio", 0.75),
        ("job_sm_occupancy_ratio", 0.375),
        ("job_tensor_active_ratio", 0.5),
        ("job_memory_bandwidth_ratio", 0.25),
        ("job_gpu_shared", 0.0),
    ] {
        assert_eq!(series(&page, name, "job_id=\"7\""), [ratio], "{name}");
    }
    let stored = |table| {
        store.sql(&format!(
            "SELECT DISTINCT device_uuid[-1], {ACTIVITY} FROM {table} WHERE activity_ns > 1e8 ORDER BY 1"
        ))
    };
    let first = "0|75.0|37.5|50.0|25.0";
    assert_eq!(stored("device_metrics"), [first, "1|76.0|37.5|50.0|25.0"]);
    assert_eq!(stored("process_metrics"), [first]);
    assert_eq!(by_job(&store), json!([["7", 0.5, false]]));
    assert_mentions(&store.read("report", &[]), &["Tensor cores", "37.5%"]);
}

#[test]
fn the_activity_of_a_shared_gpu_is_no_jobs_own() {
    for (jobs, listed) in [(&["7", "8"][..], "A B"), (&["7"], "A 5000001")] {
        let (page, store) = watch(Session::new(), jobs, listed);
        assert_eq!(series(&page, "device_tensor_active_ratio", ""), [0.5; 2]);
        assert!(series(&page, "job_tensor_active_ratio", "").is_empty());
        assert_eq!(series(&page, "job_gpu_shared", ""), vec![1.0; jobs.len()]);
        let expected = jobs.iter().map(|job| json!([job, null, true]));
        assert_eq!(by_job(&store), Value::from_iter(expected));
        assert_mentions(&store.read("report", &[]), &["cannot be split"]);
    }
}

#[test]
fn mps_clients_have_their_memory_and_their_server_is_no_stranger() {
    let session = Session::new().with("CUDA_SIM_MPS", 1);
    let (page, store) = watch(session, &["7", "7"], "A B");
    assert_eq!(series(&page, "job_tensor_active_ratio", ""), [0.5; 2]);
    let query = "SELECT count(DISTINCT pid), min(memory_used_bytes) FROM process_metrics";
    assert_eq!(store.sql(query), ["2|1073741824"]);
    let query =
        "SELECT arg_max(other_processes, time) FROM device_metrics WHERE device_uuid[-1] = '0'";
    assert_eq!(store.sql(query), ["0"]);
}

#[test]
fn a_mig_job_has_its_instances_activity_and_its_gpus_power() {
    // The stranger is in another GPU instance.
    let (page, store) = watch(
        Session::new().with("CUDA_SIM_MIG", 1),
        &["7"],
        "A 5000001@2",
    );
    let report = store.report();
    let device = &report["devices"][0];
    let uuid = "51510000-0000-4000-8000-0000000000";
    assert_eq!(device["device_uuid"], format!("MIG-{uuid}a0"));
    assert_eq!(device["parent_uuid"], format!("GPU-{uuid}00"));
    assert_eq!(device["max_power_watts"], 250.5);
    assert_eq!(device["max_memory_used_bytes"], 1 << 30);
    assert_eq!(device["activity"]["tensor_active_share"], 0.25);
    assert_eq!(by_job(&store), json!([["7", 0.25, false]]));

    let of_instances = series(&page, "device_tensor_active_ratio", "gpu_parent_uuid");
    assert_eq!(of_instances, [0.25, 0.25, 0.125]);
    assert_eq!(series(&page, "device_power_watts", ""), [250.5; 2]);
    let held = series(&page, "device_process_memory_bytes", "");
    assert_eq!(held.len(), 2, "each process is on one device");
}

#[test]
fn the_compute_instances_of_one_gpu_instance_share_its_counters() {
    let (_, store) = watch(
        Session::new().with("CUDA_SIM_MIG", 1),
        &["7"],
        "A 5000001@1",
    );
    assert_eq!(by_job(&store), json!([["7", null, true]]));
}

#[test]
fn without_counters_the_other_meters_are_read() {
    let session = Session::new()
        .with("CUDA_SIM_NVML_REFUSE", "GpmSampleGet")
        .with("CUDA_SIM_NVML_POLICY_LIMITS", 1);
    let (page, store) = watch(session, &["7"], "A");
    assert!(series(&page, "device_sm_active_ratio", "").is_empty());
    let query =
        format!("SELECT DISTINCT activity_ns, {ACTIVITY}, throttle_reasons FROM device_metrics");
    assert_eq!(
        store.sql(&query),
        ["null|null|null|null|null|board_limit,reliability"]
    );
    assert_eq!(by_job(&store), json!([]));
    assert!(!store.read("report", &[]).contains("Tensor cores"));
}
