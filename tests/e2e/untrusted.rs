//! A user with no privileges feeds the probes bad input, beside a healthy job.

use gpufl_abi::VERSION;
use gpufl_abi::control::MAGIC;
use gpufl_tests::workload::Workload;

use crate::agent::SERVED;
use crate::support::{
    Agent, Recording, Session, assert_mentions, built, program, totals, wait_until,
};

/// Has `bad_input.c` carry out each request, and checks that the other job's profile is exact.
fn feed(session: Session, requests: &[&str]) -> Recording {
    let session = session.with_public_driver();
    let bad = Workload::program("bad_input.c").flags(&format!("-g -DVERSION={VERSION}"));
    let mut bad = session.serve_as_nobody(&built(bad));
    let session = session.with_installed_shim();
    let mut healthy = session.serve(&[&program("launches.c"), "serve"]);
    let store = session.path("store");
    let agent = Agent::adopt(
        Agent::spawn(&session, &store, &[&bad, &healthy], &[]),
        &store,
    );
    agent.wait_for(1, "traced");
    for request in requests {
        bad.send(request);
        for _ in 0..20 {
            healthy.ask("healthy 50");
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
        bad.expect("ok");
    }
    bad.finish().succeeded();
    let launches = 1000 * requests.len() as u64;
    wait_until("it has caught up", || agent.metric("processes") == 1.0);
    assert_mentions(&agent.get("/healthz"), &["200 OK"]);
    agent.assert_inside_memory_cap();

    let store = agent.stop();
    assert!(!store.run.stderr.contains("panicked"));
    let pid = healthy.pid().to_string();
    let profile = store.folded(&["--pid", &pid]).into_iter();
    let profile =
        profile.map(|(stack, ns)| (stack[stack.find(";main;").unwrap_or(0)..].to_owned(), ns));
    let expected = totals([(format!(";{SERVED};healthy"), launches * 1000)]);
    assert_eq!(totals(profile), expected);
    healthy.finish().succeeded();
    store
}

#[test]
fn wrong_versions_lengths_and_pointers_are_counted_one_by_one() {
    let store = feed(Session::new(), &["versions", "lengths", "pointers"]);
    assert_eq!(store.losses(), totals([("malformed_payload", 6 + 8 + 9)]));
    assert_eq!(store.kernel_counts(), totals([("healthy", 3000)]));
}

#[test]
fn any_values_in_records_leave_a_store_that_every_reader_opens() {
    let store = feed(Session::new(), &["values"]);
    assert!(store.losses()["malformed_payload"] > 0);
    assert!(!store.read("report", &[]).contains('\x1b'));
    store.read("report", &["--format", "html"]);
    store.read("export", &["--format", "ndjson"]);
    // A time can be no earlier than the boot, and no later than a minute from now.
    let uptime = std::fs::read_to_string("/proc/uptime").unwrap();
    let uptime = uptime.split(' ').next().unwrap();
    let strays = format!(
        "SELECT count(*) FROM kernels
         WHERE epoch(start) - epoch(now()) NOT BETWEEN -{uptime} - 60 AND 60"
    );
    assert_eq!(store.sql(&strays), ["0"]);
}

#[test]
fn a_flood_of_unique_names_fits_in_memory() {
    let store = feed(Session::new(), &["names"]);
    let flooded = store.sql("SELECT count(*) > 1000 FROM kernels WHERE name != 'healthy'");
    assert_eq!(flooded, ["true"]);
}

#[test]
fn a_flood_of_unique_stacks_fits_in_memory() {
    let store = feed(Session::new(), &["stacks"]);
    assert!(store.losses().values().sum::<u64>() >= 60_000);
}

#[test]
fn launches_from_malformed_files_do_no_harm() {
    let store = feed(Session::new(), &["files"]);
    assert_eq!(store.losses()["launch_without_record"], 300);
}

#[test]
fn an_older_or_newer_shim_is_refused_by_name_and_its_launches_are_still_seen() {
    for version in [VERSION - 1, VERSION + 1] {
        let session = Session::new().with_installed_shim();
        let path = session.variable("CUDA_INJECTION64_PATH");
        let mut shim = std::fs::read(path).unwrap();
        // The control block starts with a magic word and the version, and has no settings yet.
        let block = [&MAGIC[..], &VERSION.to_le_bytes(), &[0; 320]].concat();
        let at = shim.windows(block.len()).position(|bytes| bytes == block);
        shim[at.unwrap() + MAGIC.len()..][..2].copy_from_slice(&version.to_le_bytes());
        std::fs::write(path, shim).unwrap();

        let mut job = session.serve(&[&program("launches.c"), "serve"]);
        let agent = Agent::of(&session, &job, &[]);
        agent.wait_for(1, "failed");
        job.ask("untimed 10");
        let store = agent.stop();
        let why = store.sql("SELECT detail FROM coverage WHERE state = 'failed'");
        let named = [
            path,
            &format!("version {version}"),
            &format!("version {VERSION}"),
            "gpufl env",
        ];
        assert_mentions(&why.concat(), &named);
        assert_eq!(store.sql("SELECT count(*) FROM untimed_launches"), ["10"]);
        assert_eq!(job.finish().succeeded().stderr, "");
    }
}
