//! `gpufl record` with no privileges. The tests of other topics run that way too, in a second pass.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use gpufl_tests::workload::Workload;
use nix::sys::signal::Signal;

use crate::agent::SERVED;
use crate::sessions::{CUPTI_12_8, CUPTI_13};
use crate::support::{
    NO_CAPABILITIES, NOBODY, Running, Session, assert_mentions, built, gpufl_binary, program,
    python, run, script, text, totals, wait_until,
};

pub const AS_NOBODY: [&str; 4] = [
    "setpriv",
    "--reuid=65534",
    "--regid=65534",
    "--clear-groups",
];
const BURST: &str = "main;burst;cuLaunchKernel;empty";

fn session() -> Session {
    Session::new().with_ebpf(false)
}

/// It also has the shim say what it does.
fn with_own_tmpdir(session: Session) -> Session {
    let folder = session.path("");
    session.with("TMPDIR", folder).with("GPUFL_SHIM_DEBUG", 1)
}

/// Gives the session's folder to nobody, with copies of gpufl and `launches.c`.
pub fn for_nobody() -> (Session, String, String) {
    let session = session().with_public_driver();
    chown(session.path(""), Some(NOBODY), Some(NOBODY)).unwrap();
    let copies = (
        session.public_gpufl(),
        session.copy_in(program("launches.c")),
    );
    (session, copies.0, copies.1)
}

#[test]
fn it_records_as_nobody_in_a_container_and_says_in_one_line_what_it_cannot_see() {
    let (session, gpufl, launches) = for_nobody();
    let container = ["unshare", "--pid", "--net", "--kill-child", "--mount-proc"];
    let sandbox = [&*session.copy_in(program("no_root.c")), "sandbox"];
    let record = [
        &gpufl,
        "record",
        "-o",
        "recording",
        "--",
        &launches,
        "burst",
        "5000",
    ];
    let words = [&container[..], &AS_NOBODY, &sandbox, &record].concat();
    let recording = session.recording(run(&mut session.command(&words)).succeeded());
    assert_eq!(recording.profile("launches"), totals([(BURST, 5000)]));
    recording.assert_nothing_lost();
    let messages = recording.run.stderr.lines();
    let messages = Vec::from_iter(messages.filter(|line| line.starts_with("gpufl: ")));
    assert_eq!(messages.len(), 1, "{messages:?}");
    assert_mentions(messages[0], &["without eBPF", "shapes"]);

    let doctor = run(&mut session.command(&[&AS_NOBODY[..], &[&gpufl, "doctor"]].concat()));
    assert_mentions(&doctor.stdout, &["CAP_", "sudo", "works without eBPF"]);
}

#[test]
fn root_with_no_ebpf_records_for_the_user_who_ran_sudo() {
    let (session, gpufl, launches) = for_nobody();
    let session = session.with("SUDO_UID", NOBODY).with("SUDO_GID", NOBODY);
    let sandbox = [&*program("no_root.c"), "sandbox"];
    let record = [
        &gpufl,
        "record",
        "-o",
        "recording",
        "--",
        &launches,
        "burst",
        "7",
    ];
    let finished = run(&mut session.command(&[&sandbox[..], &record].concat()));
    let recording = session.recording(finished.succeeded());
    assert_eq!(recording.profile("launches"), totals([(BURST, 7)]));
}

#[test]
fn a_cupti_that_may_miss_waits_is_named_in_the_report() {
    for (version, may_miss) in [(CUPTI_13, false), (CUPTI_12_8, true)] {
        let recording =
            (session().with_cupti(version)).record(&[&program("launches.c"), "burst", "1"]);
        let report = recording.read("report", &[]);
        assert_eq!(
            report.contains("cudaDeviceSynchronize"),
            may_miss,
            "{report}"
        );
    }
}

/// The shim must ask Python for the state, as this list is too long for its own search.
#[test]
fn the_oldest_of_many_threads_has_its_python_frames_with_both_transports() {
    let code = r#"
import os, sys, threading
sys.path.insert(0, os.path.dirname(sys.argv[1]))
import driver
start, end = threading.Event(), threading.Event()
def first():
    start.wait()
    driver.launch("last_in_the_list")
    end.set()
for target in [first] + [end.wait] * 2100:
    threading.Thread(target=target).start()
start.set()
"#;
    let job = [&*python("3.14t"), "-c", code, &script("driver.py")];
    let has_frame = "SELECT list_contains([f.function FOR f IN frames], 'first')
                     FROM kernels JOIN stacks USING (stack_id)";
    for has_ebpf in [true, false] {
        let recording = Session::new().with_ebpf(has_ebpf).record(&job);
        assert_eq!(recording.sql(has_frame), ["true"], "{has_ebpf}");
    }
}

#[test]
fn both_transports_give_the_same_rows_and_frames() {
    let plugin = Workload::library("plugin.c", "libplugin.so").flags("-DSITE=site_one");
    let jobs = [
        vec![python("3.12"), script("frames.py"), built(plugin)],
        vec![program("graphs.c"), "split".into()],
        vec![program("launches.c"), "threads".into(), "100".into()],
    ];
    for job in jobs {
        let job = Vec::from_iter(job.iter().map(String::as_str));
        let [with, without] = [true, false].map(|has_ebpf| {
            let recording = Session::new().with_ebpf(has_ebpf).record(&job);
            let rows = "SELECT name, stack_id, attribution, count(*), sum(duration_ns) FROM kernels
                        GROUP BY ALL ORDER BY ALL";
            recording.sql(rows)
        });
        assert!(!with.is_empty());
        assert_eq!(with, without, "{job:?}");
    }
}

#[test]
fn flags_that_need_ebpf_are_refused_before_the_job_starts() {
    let session = session();
    for flag in ["--memory", "--all-processes"] {
        let refused = session.start_record(&[flag], &["echo"]).finish().failed();
        assert_eq!(refused.stdout, "");
        assert_mentions(&refused.stderr, &[flag, "CAP_", "sudo"]);
        assert!(!Path::new(&session.path("recording")).exists());
    }
}

#[test]
fn it_joins_a_running_job_that_has_the_shim_and_names_one_that_has_not() {
    let serve = |session: &Session| {
        session.serve(&[&NO_CAPABILITIES[..], &[&program("launches.c"), "serve"]].concat())
    };
    let record = |session: &Session, job: &Running| {
        let pid = job.pid().to_string();
        Running::start(&mut session.gpufl(&["record", "-o", "recording", "--pid", &pid]))
    };
    let plain = session();
    let refused = record(&plain, &serve(&plain)).wait().failed();
    assert_mentions(&refused.stderr, &["no shim", "sudo"]);

    let session = session().with_installed_shim().with("GPUFL_SHIM_DEBUG", 1);
    let mut job = serve(&session);
    for turn in 1..=2 {
        job.ask("unseen 5");
        let recorder = record(&session, &job);
        wait_until("it traces", || {
            job.stderr().matches("]: traced").count() == turn
        });
        job.ask("seen 500");
        recorder.signal(Signal::SIGINT);
        let recording = session.recording(recorder.wait().succeeded());
        assert_eq!(
            recording.profile("launches"),
            totals([(format!("{SERVED};seen"), 500)])
        );
        wait_until("it has left CUPTI", || {
            job.stderr().matches("]: idle").count() > turn
        });
    }
}

#[test]
fn the_job_never_waits_for_a_stopped_recorder_and_every_loss_is_counted() {
    const LAUNCHES: u64 = 400_000;
    let session = session();
    let mut record = session.start_record(&[], &[&program("launches.c"), "serve"]);
    record.expect("ready");
    record.signal(Signal::SIGSTOP);
    record.ask(&format!("many {LAUNCHES}"));
    record.signal(Signal::SIGCONT);
    let recording = session.recording(record.finish().succeeded());
    let (stored, losses) = (recording.kernel_counts()["many"], recording.losses());
    assert!(stored < LAUNCHES);
    assert!(
        stored + losses["activity_ring_full"] >= LAUNCHES,
        "{stored} {losses:?}"
    );
}

#[test]
fn workers_that_are_gone_before_the_recorder_looks_have_their_labels() {
    let script_of_shell = r#"kill -STOP $PPID; for rank in 0 1; do echo work | RANK=$rank "$@"; done; kill -CONT $PPID"#;
    let (python, worker) = (python("3.12"), script("serve.py"));
    let recording = session().record(&["sh", "-c", script_of_shell, "sh", &python, &worker]);
    let labels = "SELECT DISTINCT service_name, rank::INT
                  FROM kernels JOIN processes USING (process_id) ORDER BY 2";
    assert_eq!(recording.sql(labels), ["serve.py|0", "serve.py|1"]);
}

#[test]
fn a_job_whose_recorder_is_killed_leaves_cupti_and_frees_the_ring() {
    let session = with_own_tmpdir(session());
    let script = r#"echo $$; exec "$0" serve"#;
    let mut record = session.start_record(&[], &["sh", "-c", script, &program("launches.c")]);
    let maps = format!("/proc/{}/maps", record.line());
    let has_ring = || fs::read_to_string(&maps).unwrap().contains("memfd:gpufl");
    record.expect("ready");
    record.ask("before 5");
    assert!(has_ring());
    record.signal(Signal::SIGKILL);
    wait_until("it has left CUPTI", || record.stderr().contains("]: idle"));
    assert!(!has_ring());
    record.ask("after 5");
    record.finish();
}

#[test]
fn no_other_user_can_feed_the_recorder_or_get_a_jobs_memory() {
    let (session, _, launches) = for_nobody();
    let session = with_own_tmpdir(session);
    let gpufl = [&*text(gpufl_binary()), "record", "-o", "recording", "--"];
    let record = [&*program("no_root.c"), "sandbox"];
    let record = [&record[..], &gpufl, &["sh", "-c", "echo $LD_PRELOAD; cat"]].concat();
    let mut recorder = Running::start(&mut session.command(&record));
    let shim = recorder.line();
    let folders = fs::read_dir(session.path("")).unwrap().flatten();
    let socket = folders
        .map(|it| it.path().join("channel"))
        .find(|it| it.exists())
        .unwrap();
    let job = [&AS_NOBODY[..], &[&launches, "burst", "3"]].concat();
    let as_other = || run(session.command(&job).env("CUDA_INJECTION64_PATH", &shim)).succeeded();
    assert_mentions(&as_other().stderr, &["no recorder", "EACCES"]);

    // Even with the way open, each side refuses the other.
    for path in [socket.parent().unwrap(), &socket] {
        fs::set_permissions(path, PermissionsExt::from_mode(0o777)).unwrap();
    }
    assert_mentions(&as_other().stderr, &["no recorder", "EACCES"]);
    let greet = "import socket, sys
peer = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
peer.connect(sys.argv[1])
assert peer.recv(1) == b''";
    let greet = ["python3", "-c", greet, socket.to_str().unwrap()];
    run(&mut session.command(&[&AS_NOBODY[..], &greet].concat())).succeeded();
    assert!(
        !session
            .recording(recorder.finish().succeeded())
            .has_table("processes")
    );
}

#[test]
fn a_job_that_scribbles_on_its_ring_spoils_only_its_own_profile() {
    let script = r#"for seed in 1 2 3 4; do "$0" scribbles $seed; done; "$1" burst 100"#;
    let job = [
        "sh",
        "-ec",
        script,
        &program("no_root.c"),
        &program("launches.c"),
    ];
    assert_eq!(session().record(&job).profile("launches")[BURST], 100);
}

#[test]
fn a_job_with_a_limit_on_file_size_runs_and_is_named() {
    let job = [
        "sh",
        "-c",
        r#"ulimit -f 1000; "$0" burst 3"#,
        &program("launches.c"),
    ];
    let recording = session().record(&job);
    assert_mentions(&recording.run.stderr, &["is not recorded", "ulimit -f"]);
    assert_eq!(recording.losses(), totals([("process_not_followed", 1)]));
}

#[test]
fn cpu_samples_cut_no_system_call_short() {
    let recording = session().record(&[&program("no_root.c"), "naps"]);
    let profile = recording.profile("cpu-time").into_iter();
    let napping = profile.filter(|(stack, _)| stack.starts_with("main;naps"));
    let seconds = napping.map(|(_, ns)| ns).sum::<u64>() as f64 / 1e9;
    assert!((0.5..1.1).contains(&seconds), "{seconds}");
}

#[test]
fn a_programs_own_handler_gets_no_stream_of_samples() {
    for (when, most) in [("first", 0), ("later", 1)] {
        let recording = session().record(&[&program("no_root.c"), "handles", when]);
        let signals: u32 = recording
            .run
            .stdout
            .lines()
            .next()
            .unwrap()
            .parse()
            .unwrap();
        assert!(signals <= most, "{when}: {signals}");
        assert_eq!(recording.has_table("cpu_samples"), when == "later");
    }
}
