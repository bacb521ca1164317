//! The agent is killed, and others put files in its store.

use std::collections::BTreeSet;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::{Agent, Running, Session, assert_mentions, program, run, totals, wait_until};

const STORES: u64 = 4;
const KILLS_PER_STORE: u64 = 50;

fn files(session: &Session, store: &str) -> Vec<String> {
    let find = ["find", store, "-type", "f", "-printf", "%P\n"];
    let found = run(&mut session.command(&find)).succeeded().stdout;
    found.lines().map(String::from).collect()
}

/// The same for the same seed, and under `most` milliseconds.
fn moment(seed: impl Hash, most: u64) -> Duration {
    let mut hasher = DefaultHasher::new();
    seed.hash(&mut hasher);
    Duration::from_micros(hasher.finish() % (most * 1000))
}

fn kill_again_and_again(session: &Session, seed: u64) {
    let (launches, store) = (
        program("launches.c"),
        session.path(&format!("store-{seed}")),
    );
    let mut asked = session.serve(&[&launches, "serve"]);
    let busy = Running::start(&mut session.command(&[&launches, "ticks", "1000000"]));
    let mut kept = Vec::new();
    for life in 0..KILLS_PER_STORE {
        let process = Agent::spawn(session, &store, &[&asked, &busy], &[]);
        // While it starts, and recovers what the last one left.
        if life % 2 == 1 {
            sleep(moment((seed, life), 1000));
            process.signal(Signal::SIGKILL);
            process.wait();
            continue;
        }
        let agent = Agent::adopt(process, &store);
        if life % 10 == 0 {
            agent.wait_for(2, "traced");
            let name = format!("life_{life}");
            asked.ask(&format!("{name} 20000"));
            session.wait_for_kernels(&store, &format!("^{name}$"), 20_000);
            kept.push((name, 20_000));
        }
        // While it traces and writes. It flushes each second.
        sleep(moment((seed, life), 2200));
        agent.crash();
    }

    let agent = Agent::writing_to(session, &store, &[&asked, &busy]);
    let store = agent.stop();
    assert_eq!(asked.finish().succeeded().stderr, "");
    let mut counts = store.kernel_counts();
    let all: u64 = counts.values().sum();
    assert!(counts.remove("tick").is_some());
    assert_eq!(counts, totals(kept));
    assert_eq!(
        store.sql(
            "SELECT count(*), count(DISTINCT (pid, correlation_id, start)),
                 count(*) FILTER (stack_id NOT IN (SELECT stack_id FROM stacks)),
                 (SELECT sum(value) FROM aggregates WHERE profile_type = 'launches')
             FROM kernels"
        ),
        [format!("{all}|{all}|0|{all}")]
    );
    let mut orphans = files(session, &store.path);
    orphans.retain(|file| !file.ends_with(".parquet") || file.contains("/_"));
    assert_eq!(orphans, [""; 0]);
    busy.signal(Signal::SIGTERM);
    assert_eq!(busy.wait().stderr, "");
}

#[test]
fn two_hundred_kills_lose_only_the_last_moments_repeat_nothing_and_leave_no_orphans() {
    let session = &Session::new().with_installed_shim();
    std::thread::scope(|scope| {
        for seed in 0..STORES {
            scope.spawn(move || kill_again_and_again(session, seed));
        }
    });
}

#[test]
fn a_killed_record_has_its_true_coverage_and_says_that_it_was_cut_short() {
    let session = Session::new().with_installed_shim();
    let mut job = session.serve(&[&program("launches.c"), "serve"]);
    let (path, pid) = (session.path("recording"), job.pid().to_string());
    let mut record = Running::start(&mut session.gpufl(&["record", "-o", &path, "--pid", &pid]));
    record.wait_for_stderr("recording process");
    let report = || run(&mut session.gpufl(&["report", &path])).stdout;
    wait_until("kernels are stored", || {
        job.ask("work 10");
        report().contains("work")
    });
    assert!(!report().contains("cut short"));
    record.signal(Signal::SIGKILL);
    let recording = session.recording(record.wait());

    let text = recording.read("report", &[]);
    assert_mentions(&text, &["the recording is cut short"]);
    assert!(!text.contains("Nothing was lost"), "{text}");
    let events = recording.read("export", &["--format", "ndjson", "--table", "kernels"]);
    let rows = events.lines().map(|line| line.parse::<Value>().unwrap());
    let starts = rows.filter(|row| row["table"] == "kernels");
    let starts = BTreeSet::from_iter(starts.map(|row| row["start"].as_str().unwrap().to_owned()));
    let (first, last) = (starts.first().unwrap(), starts.last().unwrap());
    let flags = ["--format", "json", "--since", first, "--until", last];
    let between: Value = recording.read("report", &flags).parse().unwrap();
    assert_eq!(between["totals"]["unobserved_ns"], 0, "{text}");
    let diff = ["diff", &recording.path, &recording.path, "--threshold", "5"];
    assert_mentions(
        &run(&mut session.gpufl(&diff)).failed().stderr,
        &["was cut short"],
    );
}

#[test]
fn damaged_and_foreign_files_are_named_and_skipped_and_never_deleted() {
    let session = Session::new().with_installed_shim();
    let mut job = session.serve(&[&program("launches.c"), "serve"]);
    let store = session.path("store");
    let agent = Agent::writing_to(&session, &store, &[&job]);
    job.ask("sound 10");
    let recording = agent.stop();
    let store = &recording.path;

    let mut own = files(&session, store).into_iter();
    let own = own.find(|file| file.starts_with("kernels/")).unwrap();
    let bytes = fs::read(format!("{store}/{own}")).unwrap();
    let (folder, name) = own.rsplit_once('/').unwrap();
    // These have the names that another recording's files would have.
    let named_like_ours = |digit| format!("{digit}{}", &name[1..]);
    let planted = [
        (named_like_ours('a'), &bytes[..bytes.len() / 2]),
        (named_like_ours('b'), b"PAR1 and nothing else PAR1"),
        (named_like_ours('c'), b""),
        ("theirs.parquet".into(), b"not Parquet at all"),
        ("notes.txt".into(), b"keep me"),
    ];
    for (name, bytes) in &planted {
        fs::write(format!("{store}/{folder}/{name}"), bytes).unwrap();
    }
    assert_eq!(recording.kernel_counts(), totals([("sound", 10)]));
    let report = run(&mut session.gpufl(&["report", store])).succeeded();
    for (name, _) in &planted[..4] {
        assert_mentions(&format!("{}{}", report.stdout, report.stderr), &[name]);
    }

    let keep_nothing = ["--raw-max-size", "1B"];
    let agent = Agent::adopt(Agent::spawn(&session, store, &[&job], &keep_nothing), store);
    wait_until("retention deletes gpufl's own file", || {
        !fs::exists(format!("{store}/{own}")).unwrap()
    });
    let after = agent.stop();
    for (name, bytes) in planted {
        let path = format!("{}/{folder}/{name}", after.path);
        assert_eq!(fs::read(path).ok().as_deref(), Some(bytes), "{name}");
    }
}
