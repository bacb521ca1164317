//! The shim as other tools see it, and what it does when nobody listens.

use nix::sys::signal::Signal;

use crate::faults::cupti_calls;
use crate::governor::WINDOWS;
use crate::sessions::debugged;
use crate::support::{Running, Session, assert_mentions, program, run, totals, wait_until};

#[test]
fn the_shim_is_small_has_standard_probes_and_links_to_no_cuda_library() {
    let session = Session::new().with_installed_shim();
    let shim = session.variable("CUDA_INJECTION64_PATH");
    assert!(std::fs::metadata(shim).unwrap().len() < 2_000_000);

    let notes = run(&mut session.command(&["readelf", "--notes", shim])).succeeded();
    assert_eq!(notes.stderr, "");
    let words = ["NT_STAPSDT", "Provider: gpufl", "Name: call", "Name: batch"];
    assert_mentions(&notes.stdout, &words);
    assert!(!notes.stdout.contains("Semaphore: 0x0000000000000000"));

    let dynamic = run(&mut session.command(&["readelf", "--dynamic", shim])).succeeded();
    let needed = dynamic
        .stdout
        .lines()
        .filter(|line| line.contains("NEEDED"));
    let needed = needed.collect::<String>();
    assert!(
        needed.contains("libc.so") && !needed.contains("[libcu"),
        "{needed}"
    );
}

#[test]
fn bpftrace_switches_the_shim_on_and_reads_its_probes() {
    let session = Session::new().with_installed_shim();
    let log = session.path("calls");
    let session = session.with("CUDA_SIM_LOG", &log);
    let mut job = session.serve(&[&program("launches.c"), "serve"]);

    // A call's third byte is its kind, and 1 is a launch. A batch's second u32 counts its events.
    let shim = session.variable("CUDA_INJECTION64_PATH");
    let script = format!(
        r#"BEGIN {{ printf("attached\n"); }}
           usdt:{shim}:gpufl:call /1 == *(uint8 *)(arg0 + 2)/ {{ @launches = count(); }}
           usdt:{shim}:gpufl:batch /arg1 > 50 * 88/ {{ printf("batch\n"); }}"#
    );
    let pid = job.pid().to_string();
    let mut bpftrace = std::process::Command::new("bpftrace");
    let mut tracer = Running::start(bpftrace.args(["-q", "-B", "line", "-p", &pid, "-e", &script]));
    tracer.expect("attached");
    wait_until("the shim traces", || {
        cupti_calls(&log).contains(&"cuptiActivityFlushAll".into())
    });
    // A flush may split a request's records, but hardly those of every request.
    for _ in 0..3 {
        job.ask("seen 200");
    }
    tracer.expect("batch");
    // bpftrace ends with the job. It can miss a signal that comes while it prints.
    assert_eq!(job.finish().succeeded().stderr, "");
    assert_mentions(&tracer.finish().succeeded().stdout, &["@launches: 600\n"]);
}

#[test]
fn a_shim_that_was_given_no_budget_does_not_trace_a_busy_job_exactly() {
    let session = debugged(Session::new());
    let mut job = session.serve(&[&program("launches.c"), "serve"]);
    let shim = session.variable("CUDA_INJECTION64_PATH");
    let script = format!(
        "usdt:{shim}:gpufl:call {{ @calls = count(); }} usdt:{shim}:gpufl:batch {{ @batches = count(); }}"
    );
    let pid = job.pid().to_string();
    let mut bpftrace = std::process::Command::new("bpftrace");
    let _tracer = Running::start(bpftrace.args(["-q", "-p", &pid, "-e", &script]));
    wait_until("the shim turns to windows", || {
        job.ask("busy 5000");
        job.stderr().contains(WINDOWS)
    });
    job.finish().succeeded();
}

#[test]
fn a_process_outside_the_recording_never_starts_cupti() {
    let session = Session::new().with_installed_shim();
    let launches = program("launches.c");
    let mut record = session.start_record(&[], &[&launches, "serve"]);
    record.expect("ready");
    record.ask("inside 5");

    let log = session.path("calls");
    let mut outside = session.command(&[&launches, "ticks", "50"]);
    let outside = run(outside.env("CUDA_SIM_LOG", &log)).succeeded();
    assert_eq!((&*outside.stdout, &*outside.stderr), ("done\n", ""));
    assert_eq!(cupti_calls(&log), [""; 0]);

    let recording = session.recording(record.finish().succeeded());
    assert_eq!(recording.kernel_counts(), totals([("inside", 5)]));
}

#[test]
fn two_recordings_at_once_see_only_their_own_jobs() {
    let launches = program("launches.c");
    let sessions = [Session::new(), Session::new()];
    let mut records = [0, 1].map(|i| sessions[i].start_record(&[], &[&launches, "serve"]));
    records.iter_mut().for_each(|record| record.expect("ready"));
    records[0].ask("job_0 5");
    records[1].ask("job_1 5");
    for (i, record) in records.into_iter().enumerate() {
        let recording = sessions[i].recording(record.finish().succeeded());
        assert_eq!(recording.kernel_counts(), totals([(format!("job_{i}"), 5)]));
    }
}

#[test]
fn record_sets_no_breakpoint_in_a_process_outside_it() {
    let session = Session::new();
    // Other tests attach to their own processes only, but this leaves no doubt.
    let driver = session.copy_in(session.driver("libcuda.so.1"));
    let here = session.path("");
    let session = session.with("LD_LIBRARY_PATH", here);
    let job = [&program("launches.c"), "serve"];
    // A breakpoint gives the process its own copy of a page of code.
    let has_breakpoints = |process: &Running| {
        let maps = std::fs::read_to_string(format!("/proc/{}/smaps", process.pid())).unwrap();
        let is_code = |line: &str| line.contains(" r-xp ") && line.ends_with(&driver);
        let mut fields = maps.lines().skip_while(|line| !is_code(line));
        let copied = fields.find(|line| line.starts_with("Anonymous:")).unwrap();
        !copied.ends_with(" 0 kB")
    };
    let before = session.serve(&job);
    let script = r#"unset CUDA_INJECTION64_PATH LD_PRELOAD; "$0" burst 7; "$0" serve"#;
    let mut record = session.start_record(&[], &["sh", "-c", script, job[0]]);
    record.expect("done");
    record.expect("ready");
    let after = session.serve(&job);
    assert_eq!([&before, &after].map(has_breakpoints), [false, false]);

    let recording = session.recording(record.finish().succeeded());
    let seen = recording.sql("SELECT count(*) FROM untimed_launches");
    assert_eq!(seen, ["7"]);
}

#[test]
fn the_private_libcuda_unwinds_after_the_job_has_gone() {
    let session = Session::new();
    let script = r#"echo $$; read go; exec "$0" burst 6"#;
    let mut record = session.start_record(&[], &["sh", "-c", script, &program("launches.c")]);
    let stat = format!("/proc/{}/stat", record.line());
    record.signal(Signal::SIGSTOP);
    record.send("go");
    wait_until("the job has exited", || {
        std::fs::read_to_string(&stat).unwrap().contains(") Z ")
    });
    record.signal(Signal::SIGCONT);
    let recording = session.recording(record.finish().succeeded());
    assert_eq!(
        recording.profile("launches"),
        totals([("main;burst;cuLaunchKernel;empty", 6)])
    );
}
