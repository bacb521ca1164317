//! Jobs that are not dumpable, and so cannot open their own `mem`, `environ` or `io` in `/proc`.

use crate::collectives::{finish_once_quiet, nccl};
use crate::no_root::{AS_NOBODY, for_nobody};
use crate::support::{Cgroup, Session, program, python, script, totals};

#[test]
fn without_ebpf_a_job_has_its_stacks_and_labels_under_any_filter() {
    let container = "0123456789abcdef".repeat(4);
    let cgroup = Cgroup::new(&format!("-docker-{container}.scope"))
        .expect("it needs version 2 of control groups, writable");
    for filter in [None, Some("sandbox"), Some("killing")] {
        let (session, gpufl, _) = for_nobody();
        let session = session.with("RANK", 3);
        let job = session.copy_in(program("no_root.c"));
        let mut words = Vec::from(AS_NOBODY);
        words.extend(filter.iter().flat_map(|filter| [&job, *filter]));
        words.extend([
            &gpufl,
            "record",
            "-o",
            "recording",
            "--",
            &job,
            "undumpable",
        ]);
        let mut record = cgroup.start(&session, &words);
        record.expect("ready");
        session.wait_for_kernels(&session.path("recording"), "step", 100);
        record.send("");
        let recording = session.recording(record.finish().succeeded());
        assert_eq!(
            recording.profile("launches"),
            totals([("main;undumpable;cuLaunchKernel;step", 100)])
        );
        let samples = recording.profile("cpu-time");
        let is_spinning = |stack: &String| stack.starts_with("main;undumpable;spin");
        assert!(samples.keys().any(is_spinning), "{samples:?}");
        assert_eq!(
            recording.sql("SELECT DISTINCT rank, container_id FROM processes"),
            [format!("3|{container}")]
        );
        recording.assert_nothing_lost();
    }
}

const DROPS_PRIVILEGES: &str = r#"
import ctypes, os, sys
sys.path.insert(0, os.path.dirname(sys.argv[1]))
import driver
nccl = ctypes.CDLL(sys.argv[2])
nccl.ncclCommInitRankConfig.restype = ctypes.c_void_p
world = ctypes.c_void_p(nccl.ncclCommInitRankConfig(2, ctypes.c_uint64(10), 0, 1))
os.setuid(65534)
assert not os.access("/proc/self/mem", os.R_OK)
def next_batch(depth):
    next_batch(depth - 1) if depth else sys.stdin.readline()
for line in ["ready", "ok"]:
    nccl.ncclAllReduce(ctypes.c_size_t(1000), 0, world, None)
    print(line, flush=True)
    next_batch(int(sys.argv[3]))
"#;

#[test]
fn a_quiet_rank_that_has_dropped_its_privileges_has_its_python_frames() {
    let (sandbox, python) = (program("no_root.c"), python("3.12"));
    let (driver, nccl) = (script("driver.py"), nccl());
    for (wrapper, depth) in [(&[][..], "300"), (&[&*sandbox, "killing"], "0")] {
        let session = Session::new().with_ebpf(true);
        let job = [
            wrapper,
            &[&python, "-c", DROPS_PRIVILEGES, &driver, &nccl, depth],
        ]
        .concat();
        let record = session.start_record(&[], &job);
        let recording = finish_once_quiet(&session, record, "next_batch");
        let leaves = recording.sql(
            "SELECT DISTINCT frames[-1].function, frames[-1].line
             FROM communicators JOIN stacks USING (stack_id) WHERE len(frames) > 0",
        );
        assert_eq!(leaves, ["next_batch|11"]);
        recording.assert_nothing_lost();
    }
}
