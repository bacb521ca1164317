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
