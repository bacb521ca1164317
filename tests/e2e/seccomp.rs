//! How stacks are read under a seccomp filter that forbids `process_vm_readv`, and on a fiber.

use nix::sys::signal::Signal;

use crate::collectives::{finish_once_quiet, native_rank};
use crate::support::{Running, Session, gpufl_binary, program, python, script, text, totals};

const TWO_THREADS: &str = r#"
import os, sys, threading
sys.path.insert(0, os.path.dirname(sys.argv[1]))
import driver
def step(kernel):
    for _ in range(20):
        driver.launch(kernel)
step("on_main")
thread = threading.Thread(target=step, args=["on_thread"])
thread.start()
thread.join()
driver.finish()
"#;

fn expect_whole_stacks(has_ebpf: bool, filter: &str) {
    for version in ["3.12", "3.14t"] {
        let (sandbox, python, driver) =
            (program("no_root.c"), python(version), script("driver.py"));
        let job = [&sandbox, filter, &python, "-c", TWO_THREADS, &driver];
        let recording = Session::new().with_ebpf(has_ebpf).record(&job);
        let whole = recording.sql_totals(
            "SELECT name, count(*) FROM kernels JOIN stacks USING (stack_id)
             WHERE list_has_all([f.function FOR f IN frames], ['step', 'ffi_call']) GROUP BY 1",
        );
        assert_eq!(whole, totals([("on_main", 20), ("on_thread", 20)]));
        recording.assert_nothing_lost();
    }
}

#[test]
fn with_ebpf_a_python_job_lives_under_a_filter_that_kills() {
    expect_whole_stacks(true, "killing");
}

#[test]
fn without_ebpf_a_job_has_its_stacks_under_a_filter_that_refuses() {
    expect_whole_stacks(false, "refusing");
}

#[test]
fn without_ebpf_a_job_has_its_stacks_under_a_filter_that_kills() {
    expect_whole_stacks(false, "killing");
}

/// Starts `record` itself under a filter that kills, as a service's or a container's would hold it.
fn start_filtered_record(session: &Session, job: &[&str]) -> Running {
    let gpufl = text(gpufl_binary());
    let mut command = session.command(&[&program("no_root.c"), "killing", &gpufl]);
    command.args(["record", "-o", &session.path("recording"), "--"]);
    Running::start(command.args(job))
}

#[test]
fn a_recorder_lives_under_a_filter_that_kills_when_it_looks_for_the_modules_of_an_ended_job() {
    let (session, python) = (Session::new().with_ebpf(false), python("3.12"));
    let job = r#"echo ready; read _; echo | "$@" >/dev/null; echo ok"#;
    let job = ["sh", "-c", job, "sh", &python, &script("modules.py")];
    let mut record = start_filtered_record(&session, &job);
    record.expect("ready");
    record.signal(Signal::SIGSTOP);
    record.ask("");
    record.signal(Signal::SIGCONT);
    let recording = session.recording(record.finish().succeeded());
    assert_eq!(recording.kernel_counts()["Net"], 2);
}

/// Its launches and its quiet rank must have their frames on the fiber.
fn expect_fiber_stacks(session: &Session, record: Running) {
    let recording = finish_once_quiet(session, record, "read_line");
    let counts = recording.sql_totals(
        "WITH on_fiber AS (
             SELECT stack_id FROM stacks
             WHERE list_has_all([f.function FOR f IN frames], ['fiber_main', 'serves']))
         SELECT 'kernels', count(*) FROM kernels SEMI JOIN on_fiber USING (stack_id)
         UNION SELECT 'quiet', count(DISTINCT pid) FROM communicators SEMI JOIN on_fiber USING (stack_id)",
    );
    assert_eq!(counts, totals([("kernels", 20), ("quiet", 1)]));
    recording.assert_nothing_lost();
}

#[test]
fn a_fibers_stack_is_read_up_to_its_guard_page() {
    for has_ebpf in [true, false] {
        let session = Session::new().with_ebpf(has_ebpf);
        let record = session.start_record(&[], &[&native_rank(), "fiber"]);
        expect_fiber_stacks(&session, record);
    }
}

#[test]
fn a_fiber_has_its_stacks_where_the_recorder_too_is_under_a_filter_that_kills() {
    let session = Session::new().with_ebpf(false);
    let record = start_filtered_record(&session, &[&native_rank(), "fiber"]);
    expect_fiber_stacks(&session, record);
}

#[test]
fn before_linux_5_14_a_fibers_stack_under_a_filter_is_counted_as_lost() {
    let (sandbox, session) = (program("no_root.c"), Session::new().with_ebpf(false));
    let mut record = session.start_record(&[], &[&sandbox, "before_5_14", &native_rank(), "fiber"]);
    record.expect("ready");
    record.ask("");
    record.send("");
    let recording = session.recording(record.finish().succeeded());
    assert_eq!(recording.sql("SELECT count(*) FROM kernels"), ["20"]);
    assert_eq!(recording.losses(), totals([("stack_lost", 20)]));
}

/// In a free-threaded Python, this child's main thread runs a copy of the bytecode, which only a checked read can find.
const FORKED_BY_A_THREAD: &str = r#"
import os, sys, threading
sys.path.insert(0, os.path.dirname(sys.argv[1]))
def fork():
    if pid := os.fork():
        os._exit(os.waitpid(pid, 0)[1] != 0)
    import driver
    print("ready", flush=True)
    for line in sys.stdin:
        for _ in range(10):
            driver.launch("in_child")
        assert driver.cuda.cuCtxSynchronize() == 0
        print("ok", flush=True)
    os._exit(0)
threading.Thread(target=fork).start()
"#;

#[test]
fn with_ebpf_a_child_that_a_thread_has_forked_lives_under_a_filter_that_kills() {
    let (sandbox, python, driver) = (program("no_root.c"), python("3.14t"), script("driver.py"));
    let job = [
        &sandbox,
        "killing",
        &python,
        "-c",
        FORKED_BY_A_THREAD,
        &driver,
    ];
    let session = Session::new().with_ebpf(true);
    let mut record = session.start_record(&[], &job);
    record.expect("ready");
    // By the time that a launch is stored, its stack has long been taught.
    for count in [10, 20, 30] {
        record.ask("");
        session.wait_for_kernels(&session.path("recording"), "in_child", count);
    }
    session
        .recording(record.finish().succeeded())
        .assert_nothing_lost();
}
