//! Jobs whose seccomp filter forbids `process_vm_readv`.

use crate::support::{Session, program, python, script, totals};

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
