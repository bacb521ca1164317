//! `env`, `doctor`, `report` and `export`.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::support::{Session, assert_mentions, program, run};

#[test]
fn env_installs_a_shim_that_anyone_can_load_and_replaces_it_only_by_rename() {
    let session = Session::new().with_installed_shim();
    let shim = session.variable("CUDA_INJECTION64_PATH").to_owned();
    assert!(shim.starts_with(&session.path("shim")));
    assert_eq!(session.variable("NVTX_INJECTION64_PATH"), shim);
    assert_eq!(fs::metadata(&shim).unwrap().mode() & 0o006, 0o004);

    // A running job may have an older shim mapped. A second name stands for that mapping.
    let (current, held) = (fs::read(&shim).unwrap(), session.path("held"));
    let mut older = current.clone();
    older.extend(b"older");
    fs::remove_file(&shim).unwrap();
    fs::write(&shim, &older).unwrap();
    fs::hard_link(&shim, &held).unwrap();
    let session = session.with_installed_shim();
    assert!(fs::read(session.variable("CUDA_INJECTION64_PATH")).unwrap() == current);
    assert!(fs::read(held).unwrap() == older);
}

#[test]
fn env_quotes_its_paths_for_the_shell() {
    let session = Session::new();
    let directory = session.path("it's;`id`*");
    let exports = run(&mut session.gpufl(&["env", "--shim-dir", &directory])).succeeded();
    let script = format!(r#"{}ls "$CUDA_INJECTION64_PATH""#, exports.stdout);
    let listed = run(&mut session.command(&["sh", "-ec", &script])).succeeded();
    assert!(listed.stdout.starts_with(&directory), "{listed:?}");
}

#[test]
fn doctor_finds_the_driver_and_cupti() {
    let session = Session::new();
    let doctor = run(&mut session.gpufl(&["doctor"])).succeeded();
    assert_mentions(&doctor.stdout, &["libcupti.so.13", "13.0"]);
}

#[test]
fn doctor_names_the_fix_for_a_missing_cupti() {
    let session = Session::new().without_cupti();
    let nowhere = session.path("driver");
    let session = session.with("GPUFL_CUPTI_PATH", nowhere);
    let doctor = run(&mut session.gpufl(&["doctor"]));
    assert_mentions(&doctor.stdout, &["CUPTI", "GPUFL_CUPTI_PATH"]);
}

#[test]
fn doctor_says_why_a_process_is_not_traced() {
    let cases = [
        (Session::new(), "gpufl env"),
        (Session::new().with_installed_shim(), "agent"),
        (
            Session::new()
                .with_installed_shim()
                .with("GPUFL_OPT_OUT", 1),
            "GPUFL_OPT_OUT",
        ),
    ];
    for (session, advice) in cases {
        let job = session.serve(&[&program("launches.c"), "serve"]);
        let doctor = run(&mut Session::new().gpufl(&["doctor", "--pid", &job.pid().to_string()]));
        assert_mentions(&doctor.stdout, &[advice]);
        job.finish().succeeded();
    }
}

#[test]
fn the_summary_the_reports_and_the_flame_graph_show_the_same_run() {
    let session = Session::new();
    let recording = session.record(&[&program("launches.c"), "simple", "10"]);
    assert_mentions(&recording.run.stderr, &["add", "scale<float>"]);
    assert_mentions(&recording.read("report", &[]), &["scale<float>", "site_b"]);

    let report = recording.report();
    let mut kernels = report["kernels"].as_array().unwrap().iter();
    let add = kernels.find(|kernel| kernel["name"] == "add").unwrap();
    assert_eq!(
        (&add["count"], &add["total_ns"]),
        (&30.into(), &30_000.into())
    );

    let svg = session.path("flame.svg");
    let printed = recording.read("export", &["--format", "flamegraph", "-o", &svg]);
    assert_eq!(printed, "");
    let svg = fs::read_to_string(svg).unwrap();
    assert_mentions(&svg, &["<svg", "site_b", "scale&lt;float&gt;"]);
}

#[test]
fn a_kernel_name_stays_text() {
    let session = Session::new();
    let mut record = session.start_record(&[], &[&program("launches.c"), "serve"]);
    record.expect("ready");
    record.ask("a;b<script>\x1b[2J 1");
    let recording = session.recording(record.finish().succeeded());
    assert!(!recording.run.stderr.contains('\x1b'));
    assert!(!recording.read("report", &[]).contains('\x1b'));
    let svg = recording.read("export", &["--format", "flamegraph"]);
    assert!(svg.contains("b&lt;script&gt;") && !svg.contains('\x1b'));
    let (stack, _) = recording.profile("launches").pop_first().unwrap();
    assert_eq!(stack.split(';').count(), 5, "{stack}");
}

#[test]
fn bad_input_is_named() {
    let session = Session::new();
    let cases: [(&[&str], &str); 5] = [
        (&["report", "missing-folder"], "missing-folder"),
        (&["export", ".", "--format", "gif"], "folded"),
        (&["record", "--delay", "soon", "--", "true"], "soon"),
        (&["record", "--label", "no-value", "--", "true"], "no-value"),
        (&["doctor", "--pid", "2147483647"], "2147483647"),
    ];
    for (arguments, named) in cases {
        let refused = run(&mut session.gpufl(arguments)).failed();
        assert_mentions(&(refused.stdout + &refused.stderr), &[named]);
    }
}
