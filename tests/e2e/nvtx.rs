//! NVTX through NVIDIA's own headers, from a program and two shared libraries.

use gpufl_tests::workload::Workload;

use crate::faults::cupti_calls;
use crate::support::{Agent, Session, assert_mentions, built, run, totals};

const PATHS: &str = "SELECT name, range_path, count(*) FROM kernels GROUP BY ALL";

pub fn annotated() -> String {
    let library = |source, name| Workload::library(source, name).build().unwrap();
    built(
        Workload::program("nvtx.c")
            .link(&library("nvtx_framework.c", "libframework.so"))
            .link(&library("nvtx_nccl.c", "libnccl.so")),
    )
}

#[test]
fn each_kernel_carries_the_ranges_open_at_its_launch() {
    let recording = Session::new().record(&[&annotated(), "training"]);
    assert_eq!(
        recording.sql_totals(PATHS),
        totals([
            ("before|null", 1),
            ("gemm|step > forward", 3),
            ("ncclDevKernel|step > ncclAllReduce@NCCL", 3),
            // NCCL's range was closed through the payload extension.
            ("update|step", 3),
            // Pushed ranges belong to their thread.
            ("load|null", 3),
            ("between|null", 3),
            ("after|null", 1),
        ])
    );
    assert_eq!(
        recording.sql_totals(
            "SELECT r.name, r.domain, r.depth, count(*) FROM ranges r JOIN kernels k USING (tid)
             WHERE epoch_ns(k.launched) - epoch_ns(r.start) BETWEEN 0 AND r.duration_ns GROUP BY ALL"
        ),
        totals([("step|null|0", 9), ("forward|null|1", 3), ("ncclAllReduce|NCCL|0", 3)])
    );
    assert_mentions(
        &recording.read("report", &[]),
        &["forward", "ncclAllReduce"],
    );
    let in_forward = recording.folded(&["--range", "forward"]);
    assert_eq!(in_forward.values().sum::<u64>(), 3 * 2000);
    recording.assert_nothing_lost();
}

#[test]
fn domains_nest_apart_from_one_another() {
    let recording = Session::new().record(&[&annotated(), "crossed"]);
    assert_eq!(
        recording.sql_totals(PATHS),
        totals([
            ("in_both|compute > read@io", 1),
            ("in_read|read@io", 1),
            ("in_neither|null", 1)
        ])
    );
}

#[test]
fn a_started_range_holds_its_threads_launches_until_any_thread_ends_it() {
    let recording = Session::new().record(&[&annotated(), "started"]);
    assert_eq!(
        recording.sql_totals(PATHS),
        totals([("inside|step", 30), ("load|null", 3), ("outside|null", 3)])
    );
    let in_steps = recording.folded(&["--range", "step"]);
    assert_eq!(in_steps.values().sum::<u64>(), 30 * 1000);
}

#[test]
fn ranges_that_opened_before_the_agent_came_are_whole() {
    let session = Session::new().with_installed_shim();
    let mut job = session.serve(&[&annotated(), "opens_early"]);
    let agent = Agent::of(&session, &job, &[]);
    agent.wait_for(1, "traced");
    job.send("");
    job.finish().succeeded();
    let store = agent.stop();
    assert_eq!(
        store.sql_totals(PATHS),
        totals([("inside|run > epoch", 1), ("outside|null", 1)])
    );
    assert_eq!(
        store.sql("SELECT name FROM ranges ORDER BY start"),
        ["run", "epoch"]
    );
}

#[test]
fn every_form_of_range_and_mark_is_stored() {
    let recording = Session::new().record(&[&annotated(), "forms"]);
    assert_eq!(
        recording.sql(
            "SELECT concat_ws(' ', name, kind, 'in ' || domain, 'as ' || category_name, hex(color),
                 'u' || payload_unsigned, 'i' || payload_signed, 'f' || payload_float,
                 if(depth > 0, 'nested', NULL), if(tid != end_tid, 'handed over', NULL))
             FROM ranges ORDER BY name"
        ),
        [
            "mark_a mark",
            "mark_domain mark in größe as own f0.5",
            "mark_ex mark as first FF00FF00",
            "mark_null_domain mark as второй i-7",
            "mark_w 🚀 mark",
            "push_ex push_pop u42 nested",
            "push_registered é push_pop in größe as própria",
            "push_w 層 push_pop",
            "start_across_threads start_end handed over",
            "start_domain start_end in größe",
            "start_ex start_end f1.5",
            "start_w ü start_end",
        ]
    );
}

#[test]
fn resource_names_join_to_kernels() {
    let recording = Session::new().record(&[&annotated(), "names"]);
    assert_eq!(
        recording.sql(
            "SELECT DISTINCT resource, n.name, id = CASE resource WHEN 'thread' THEN k.tid
                 WHEN 'stream' THEN k.stream WHEN 'device' THEN 0 ELSE 99 END
             FROM resource_names n, kernels k ORDER BY resource"
        ),
        [
            "device|left GPU|true",
            "other|queue lock|true",
            "stream|copy stream|true",
            "thread|trainer|true",
        ]
    );
}

#[test]
fn a_capture_range_limits_the_recording_to_what_is_launched_while_it_is_open() {
    let session = Session::new();
    let cases: [(&str, &[&str]); 4] = [
        ("forward", &["gemm"]),
        ("step", &["gemm", "ncclDevKernel", "update", "load"]),
        ("ncclAllReduce@NCCL", &["ncclDevKernel"]),
        ("never_opened", &[]),
    ];
    for (range, kernels) in cases {
        let recording =
            session.record_with(&["--capture-range", range], &[&annotated(), "training"]);
        let expected = totals(kernels.iter().map(|&kernel| (kernel, 3)));
        assert_eq!(recording.kernel_counts(), expected, "{range}");
        recording.assert_nothing_lost();
        if kernels.is_empty() {
            assert_mentions(&recording.run.stderr, &[range]);
        }
    }
}

#[test]
fn with_no_agent_annotations_start_nothing() {
    let session = Session::new().with_installed_shim();
    let log = session.path("calls");
    let session = session.with("CUDA_SIM_LOG", &log);
    for scenario in ["training", "forms", "names"] {
        let job = run(&mut session.command(&[&annotated(), scenario])).succeeded();
        assert_eq!((&*job.stdout, &*job.stderr), ("done\n", ""));
    }
    assert_eq!(cupti_calls(&log), [""; 0]);
}
