//! `gpufl record` as a wrapper: the job cannot tell that it is there.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::support::{
    Finished, NOBODY, Session, assert_mentions, gpufl_binary, program, python, run, script, text,
    totals, wait_until,
};

/// The status as a shell shows it, where death by a signal is 128 plus its number.
fn shell_status(finished: &Finished) -> i32 {
    let status = finished.status;
    status.code().or(status.signal().map(|n| 128 + n)).unwrap()
}

#[test]
fn input_output_and_status_pass_through() {
    let session = Session::new();
    let job = r#"read line; echo "out $line $1"; echo err >&2; exit 42"#;
    let mut record = session.start_record(&[], &["sh", "-c", job, "sh", "--delay a*"]);
    record.send("in");
    let finished = record.finish();
    assert_eq!(finished.stdout, "out in --delay a*\n");
    assert_mentions(&finished.stderr, &["err\n"]);
    assert_eq!(finished.status.code(), Some(42));
    // A job that never used the GPU still leaves a recording that opens.
    assert!(session.recording(finished).kernel_counts().is_empty());
}

#[test]
fn the_job_inherits_no_descriptors_and_no_signal_settings() {
    let session = Session::new();
    // One shell starts both, so that both begin with the same state. The job must not fork, since dash
    // then clears its signal mask.
    let job = "echo /proc/self/fd/*; exec grep ^Sig[BI] /proc/self/status";
    let both = r#"start='env --ignore-signal=HUP --block-signal=USR1'
                  $start sh -c "$1"; echo; $start "$0" record -- sh -c "$1""#;
    let gpufl = text(gpufl_binary());
    let both = run(&mut session.command(&["sh", "-c", both, &gpufl, job])).succeeded();
    let (alone, recorded) = both.stdout.trim_end().split_once("\n\n").unwrap();
    assert_mentions(alone, &["SigBlk:\t0000000000000200"]);
    assert_eq!(recorded, alone);
}

#[test]
fn signals_reach_the_job() {
    let session = Session::new();
    let job = r#"for s in HUP INT QUIT USR1 USR2; do trap "echo $s" $s; done
                 trap "exit 7" TERM; echo ready; while :; do sleep 0.05; done"#;
    // A shell cannot trap what it inherits as ignored, as it does when the tests run in the background.
    let mut record = session.start_record(&[], &["env", "--default-signal", "sh", "-c", job]);
    record.expect("ready");
    use Signal::*;
    for signal in [SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2] {
        record.signal(signal);
        record.expect(&signal.as_str()[3..]);
    }
    record.signal(SIGTERM);
    assert_eq!(record.finish().status.code(), Some(7));
}

#[test]
fn a_signal_to_the_whole_group_reaches_the_job_once() {
    let session = Session::new();
    let job = "import signal, sys\n\
               signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])\n\
               print('ready', flush=True)\n\
               signal.sigwait([signal.SIGTERM])\n\
               sys.exit(6 if signal.sigtimedwait([signal.SIGTERM], 0.5) else 5)";
    let mut record = session.start_record(&[], &[&python("3.12"), "-c", job]);
    record.expect("ready");
    killpg(Pid::from_raw(record.pid() as i32), Signal::SIGTERM).unwrap();
    assert_eq!(record.wait().status.code(), Some(5));
}

#[test]
fn on_a_terminal_the_job_reads_keys_and_gets_one_interrupt() {
    let session = Session::new();
    let job = "import signal, sys\n\
               signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])\n\
               print('hello', input('name?'), flush=True)\n\
               signal.sigwait([signal.SIGINT])\n\
               sys.exit(6 if signal.sigtimedwait([signal.SIGINT], 0.5) else 5)";
    let (python, gpufl) = (python("3.12"), text(gpufl_binary()));
    let words = [
        &python,
        &script("terminal.py"),
        &gpufl,
        "record",
        "--",
        &python,
        "-c",
        job,
    ];
    let finished = run(&mut session.command(&words));
    assert_eq!(finished.status.code(), Some(5), "{finished:?}");
}

#[test]
fn a_job_that_a_signal_kills_is_still_recorded() {
    let session = Session::new();
    let mut record = session.start_record(&[], &[&program("launches.c"), "serve"]);
    record.expect("ready");
    record.ask("work 9");
    record.signal(Signal::SIGTERM);
    let recording = session.recording(record.wait());
    assert_eq!(shell_status(&recording.run), 128 + Signal::SIGTERM as i32);
    assert_eq!(recording.kernel_counts(), totals([("work", 9)]));
}

#[test]
fn the_job_outlives_a_killed_gpufl() {
    let session = Session::new().with("GPUFL_SHIM_DEBUG", 1);
    let mut record = session.start_record(&[], &[&program("launches.c"), "serve"]);
    record.expect("ready");
    record.ask("watched 100");
    record.signal(Signal::SIGKILL);
    wait_until("the shim has left CUPTI", || {
        record.ask("alone 100");
        record.stderr().contains("session ended")
    });
    record.ask("alone 100");
    assert_eq!(record.finish().stdout, "done\n");
}

#[test]
fn inside_a_container_it_records_as_the_first_process() {
    let session = Session::new().with_ebpf(true);
    let (gpufl, launches) = (text(gpufl_binary()), program("launches.c"));
    let container = ["unshare", "--pid", "--kill-child", "--mount-proc"];
    let record = [&gpufl, "record", "-o", "recording", "--"];
    let words = [&container, &record[..], &[&launches, "burst", "6"]].concat();
    let recording = session.recording(run(&mut session.command(&words)).succeeded());
    let stack = "main;burst;cuLaunchKernel;empty";
    assert_eq!(recording.profile("launches"), totals([(stack, 6)]));
    recording.assert_nothing_lost();
}

#[test]
fn a_command_that_does_not_exist_is_named() {
    let session = Session::new();
    let finished = session
        .start_record(&[], &["no-such-program"])
        .finish()
        .failed();
    assert_eq!(finished.status.code(), Some(127));
    assert_mentions(&finished.stderr, &["no-such-program"]);
    assert!(!Path::new(&session.path("recording")).exists());
}

/// Copies what an ordinary user needs into a directory that is theirs, and gives gpufl's path.
fn prepare_for_nobody(session: &Session) -> String {
    session.copy_in(session.driver("libcuda.so.1"));
    session.copy_in(session.driver("libcupti.so.13"));
    session.copy_in(program("launches.c"));
    chown(session.path(""), Some(NOBODY), Some(NOBODY)).unwrap();
    session.copy_in(gpufl_binary())
}

#[test]
fn under_sudo_the_job_runs_as_the_user_in_their_environment() {
    let session = Session::new().with_ebpf(true);
    let gpufl = prepare_for_nobody(&session);
    let here = session.path("");
    let session = session
        .without("GPUFL_CUPTI_PATH")
        .with("LD_LIBRARY_PATH", &here)
        .with("PATH", format!("{here}:/usr/bin:/bin"))
        .with("HOME", "/home/user");
    // The real sudo resets the environment. Only its record of who called it is overridden, since
    // letting another user call it would mean changing this machine's configuration.
    let shell = format!(
        r#"sudo env SUDO_UID={NOBODY} SUDO_GID={NOBODY} SUDO_USER=nobody "$0" record -o recording \
               -- sh -c 'id -u; id -G; echo $HOME; grep CapEff /proc/self/status; launches burst 4'
           exit $?"#
    );
    let finished = run(&mut session.command(&["sh", "-c", &shell, &gpufl])).succeeded();
    assert_eq!(
        finished.stdout,
        format!("{NOBODY}\n{NOBODY}\n/home/user\nCapEff:\t0000000000000000\ndone\n")
    );
    let others = [
        "find",
        "recording",
        "!",
        "-uid",
        "65534",
        "-o",
        "-perm",
        "/o+r",
    ];
    assert_eq!(run(&mut session.command(&others)).succeeded().stdout, "");
    assert_eq!(
        fs::metadata(session.path("recording")).unwrap().gid(),
        NOBODY
    );

    let mut report = as_nobody(&session, &[&gpufl, "report", "recording"]);
    assert_mentions(&run(&mut report).succeeded().stdout, &["empty"]);
    let counts = session.recording(finished).kernel_counts();
    assert_eq!(counts, totals([("empty", 4)]));
}

fn as_nobody(session: &Session, words: &[&str]) -> std::process::Command {
    let ids = [format!("--reuid={NOBODY}"), format!("--regid={NOBODY}")];
    session.command(&[&["setpriv", &ids[0], &ids[1], "--clear-groups"], words].concat())
}

#[test]
fn it_never_overwrites_a_recording() {
    let session = Session::new();
    let first = session.start_record(&[], &[&program("launches.c"), "burst", "6"]);
    let first = first.finish().succeeded();
    let second = session
        .start_record(&[], &["echo", "started"])
        .finish()
        .failed();
    assert_eq!(second.stdout, "");
    assert_mentions(&second.stderr, &[&session.path("recording")]);
    let counts = session.recording(first).kernel_counts();
    assert_eq!(counts, totals([("empty", 6)]));
}

#[test]
fn with_no_output_flag_each_recording_gets_a_new_directory() {
    let session = Session::new();
    for _ in 0..2 {
        run(&mut session.gpufl(&["record", "--", "true"])).succeeded();
    }
    assert_eq!(fs::read_dir(session.path("")).unwrap().count(), 2);
}

#[test]
fn the_output_name_expands_host_pid_and_rank() {
    let session = Session::new().with("RANK", 5);
    let job = ["sh", "-c", "echo $PPID $$"];
    let record = run(session.gpufl(&["record", "-o", "%h_%r_%p", "--"]).args(job)).succeeded();
    let host = nix::unistd::gethostname().unwrap();
    let made = fs::read_dir(session.path("")).unwrap().next().unwrap();
    let made = made.unwrap().file_name().into_string().unwrap();
    let pid = made.strip_prefix(&format!("{}_5_", host.display()));
    let mut pids = record.stdout.split_whitespace();
    assert!(pids.any(|own| Some(own) == pid), "{made}");
}

#[test]
fn delay_and_duration_bound_what_is_recorded() {
    const DELAY: Duration = Duration::from_secs(2);
    const DURATION: Duration = Duration::from_secs(3);
    let (session, launches) = (Session::new(), program("launches.c"));
    let earliest_start = Instant::now();
    let flags = ["--delay", "2s", "--duration", "3s"];
    let mut record = session.start_record(&flags, &[&launches, "serve"]);
    record.expect("ready");
    let latest_start = Instant::now();

    // The clock started between those two instants. A launch is judged only if that settles which
    // side of each edge it was on, so that a slow machine cannot fail the test.
    let (mut inside, mut outside) = (Vec::new(), Vec::new());
    let margin = Duration::from_millis(300);
    for step in 0.. {
        let at_least = latest_start.elapsed();
        record.ask(&format!("step_{step} 1"));
        let at_most = earliest_start.elapsed();
        if at_most < DELAY || at_least > DELAY + DURATION + margin {
            outside.push(format!("step_{step}"));
        } else if at_least > DELAY + margin && at_most < DELAY + DURATION {
            inside.push(format!("step_{step}"));
        }
        if at_least > DELAY + DURATION + margin {
            break;
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    let recording = session.recording(record.finish().succeeded());
    let counts = recording.kernel_counts();
    assert!(!counts.is_empty());
    assert!(inside.iter().all(|k| counts.contains_key(k)), "{counts:?}");
    assert!(
        outside.iter().all(|k| !counts.contains_key(k)),
        "{counts:?}"
    );
    assert_eq!(recording.run.stdout, "done\n");
    recording.assert_nothing_lost();
}

#[test]
fn arguments_and_environment_are_never_stored() {
    let session = Session::new().with("TOKEN", "s3cr3t-in-environment");
    let launches = program("launches.c");
    let recording = session.record(&[&launches, "simple", "5", "s3cr3t-in-arguments"]);
    let tables = fs::read_dir(&recording.path).unwrap().flatten();
    let tables = tables.filter_map(|table| table.file_name().into_string().ok());
    let tables = tables.filter(|table| recording.has_table(table));
    let dumps = tables.map(|table| format!("SELECT t::VARCHAR FROM {table} t"));
    let everything = recording.sql(&dumps.collect::<Vec<_>>().join(" UNION ALL "));
    let everything = everything.concat();
    assert!(everything.contains("site_a") && !everything.contains("s3cr3t"));
}
