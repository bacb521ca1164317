//! Jobs that use NVML themselves, as JAX and NCCL do, while the shim first starts CUPTI.

use crate::sessions::debugged;
use crate::support::{Agent, Running, Session, python, script};

/// It starts CUDA, does what its argument says, and at a line of input prints how many have NVML open.
const JOB: &str = r#"
import ctypes, os, sys
sys.path.insert(0, os.path.dirname(sys.argv[1]))
import driver
nvml = ctypes.CDLL("libnvidia-ml.so.1")
def read(name):
    return ctypes.c_int.in_dll(nvml, name).value
print("ready", flush=True)
exec(sys.argv[2])
input()
driver.launch("late")
driver.finish()
print("users", read("nvmlSimUsers"), flush=True)
"#;

fn users_after(deed: &str) -> String {
    let session = debugged(Session::new());
    let mut command = session.command(&[&python("3.12"), "-c", JOB, &script("driver.py"), deed]);
    let mut job = Running::start(command.env("CUDA_SIM_NVML_INIT_NS", "2000000000"));
    job.expect("ready");
    let agent = Agent::of(&session, &job, &[]);
    agent.wait_for(1, "traced");
    job.send("");
    let output = job.finish().succeeded().stdout;
    assert_eq!(agent.stop().kernel_counts()["late"], 1);
    output.lines().last().unwrap().into()
}

#[test]
fn cupti_does_not_start_during_the_jobs_nvmlinit() {
    assert_eq!(users_after("nvml.nvmlInit_v2()"), "users 1");
}

#[test]
fn a_fork_waits_until_the_shim_has_opened_nvml_which_it_then_closes() {
    let forks = r#"
while not read("nvmlSimIsOpening"):
    os.sched_yield()
if os.fork() == 0:
    os._exit(read("nvmlSimIsOpening") or nvml.nvmlInit_v2())
assert os.wait()[1] == 0
"#;
    assert_eq!(users_after(forks), "users 0");
}
