//! Python frames, against each interpreter's own `traceback`.

use std::collections::BTreeMap;

use gpufl_tests::paths;
use gpufl_tests::workload::Workload;
use nix::sys::signal::Signal;

use crate::support::{
    Agent, Recording, Running, Session, assert_mentions, built, program, python, python_versions,
    run, script, text, totals,
};

fn record_frames(session: &Session, interpreter: &str) -> Recording {
    let library = Workload::library("plugin.c", "libplugin.so").flags("-DSITE=site_one");
    session.record(&[interpreter, &script("frames.py"), &built(library)])
}

/// What `driver.py` printed last: each stack by `traceback`, and its launches.
pub fn by_traceback(stdout: &str) -> BTreeMap<String, u64> {
    serde_json::from_str(stdout.lines().last().unwrap()).unwrap()
}

/// The stored Python frames of each row of `table`, in the same form.
pub fn stored_frames(recording: &Recording, table: &str) -> BTreeMap<String, u64> {
    recording.sql_totals(&format!(
        "SELECT array_to_string([format('{{}} ({{}}:{{}})', f.function, f.file, f.line)
                                 FOR f IN frames IF f.kind = 'python'] || [name], ';'), count(*)
         FROM {table} JOIN stacks USING (stack_id) GROUP BY 1"
    ))
}

fn check_against_traceback(session: &Session, interpreter: &str) {
    let recording = record_frames(session, interpreter);
    let expected = by_traceback(&recording.run.stdout);
    let stored = stored_frames(&recording, "kernels");
    let only_in = |a: &BTreeMap<String, u64>, b: &BTreeMap<String, u64>| {
        let differing = a
            .iter()
            .filter(|(stack, count)| b.get(*stack) != Some(count));
        Vec::from_iter(differing.map(|(stack, count)| format!("{stack} {count}"))).join("\n")
    };
    assert!(expected.len() > 60);
    assert!(
        stored == expected,
        "missing:\n{}\n\nunexpected:\n{}",
        only_in(&expected, &stored),
        only_in(&stored, &expected)
    );
    recording.assert_nothing_lost();

    // Python calls C, which calls Python, which calls the driver.
    let folded = recording.folded(&["--type", "launches"]);
    let stack = folded.keys().find(|s| s.ends_with(";called_back")).unwrap();
    let order = [
        ";<module> (",
        ";main (",
        ";through_native (",
        ";plugin_call_back;",
        "called_back (",
        ";launch (",
        ";ffi_call",
        ";cuLaunchKernel;",
    ];
    order.iter().fold(stack.as_str(), |rest, frame| {
        let found = rest.split_once(frame);
        found
            .unwrap_or_else(|| panic!("{frame} is out of place in {stack}"))
            .1
    });
    let broken = ["[truncated]", "[unwind failed]", "_PyEval_EvalFrame"];
    for stack in folded.keys() {
        assert!(!broken.iter().any(|frame| stack.contains(frame)), "{stack}");
    }
}

/// A launcher for a stripped copy of conda's libpython, and the home that it needs.
fn shared_and_stripped(version: &str) -> (String, String) {
    let home = paths::tool(&format!("python/{version}")).unwrap();
    let name = format!("libpython{version}.so.1.0");
    let library = home.join("lib").join(&name);
    let launcher = Workload::program("python_main.c")
        .flags("-Wl,-rpath,$ORIGIN")
        .link(&library)
        .then(&format!("strip -o {name} '{}'", library.display()));
    (built(launcher), text(home))
}

macro_rules! versions {
    ($($module:ident = $version:literal),*) => {$(
        mod $module {
            use super::*;

            #[test]
            fn static_build() {
                check_against_traceback(&Session::new(), &python($version));
            }

            #[test]
            fn shared_stripped_build() {
                let (launcher, home) = shared_and_stripped($version);
                check_against_traceback(&Session::new().with("PYTHONHOME", home), &launcher);
            }
        }
    )*};
}
versions!(
    v3_10 = "3.10",
    v3_11 = "3.11",
    v3_12 = "3.12",
    v3_13 = "3.13",
    v3_14 = "3.14",
    v3_13t = "3.13t",
    v3_14t = "3.14t"
);

/// conda-forge's 3.15 comes with no shared library.
#[test]
#[cfg(target_arch = "x86_64")]
fn v3_15_static_build() {
    check_against_traceback(&Session::new(), &python("3.15"));
}

#[test]
fn perf_trampolines_leave_the_stacks_as_they_are() {
    let session = Session::new();
    let library = built(Workload::library("plugin.c", "libplugin.so").flags("-DSITE=site_one"));
    let stacks = |session: Session, version, option| {
        let job = [
            &*python(version),
            option,
            &script("trampolines.py"),
            &library,
        ];
        let recording = session.record(&job);
        let expected = by_traceback(&recording.run.stdout);
        assert_eq!(
            stored_frames(&recording, "kernels"),
            expected,
            "{version} {option}"
        );
        let is_active = recording.run.stdout.starts_with("True");
        (is_active, recording.folded(&["--type", "launches"]))
    };
    let (_, plain) = stacks(Session::new(), "3.12", "-B");
    assert_eq!(
        stacks(Session::new(), "3.12", "-Xperf"),
        (true, plain.clone())
    );
    assert_eq!(
        stacks(session.with("PYTHONPERFSUPPORT", 1), "3.12", "-B"),
        (true, plain)
    );
    for version in python_versions().filter(|it| ["3.13", "3.14t", "3.15"].contains(it)) {
        let (_, plain) = stacks(Session::new(), version, "-B");
        for option in ["-Xperf", "-Xperf_jit"] {
            assert_eq!(
                stacks(Session::new(), version, option),
                (true, plain.clone())
            );
        }
    }
}

#[test]
fn the_distributions_build() {
    let (session, interpreter) = (Session::new(), "/usr/bin/python3");
    let supported = "import ctypes, sys; assert (3, 10) <= sys.version_info[:2] <= (3, 15)";
    run(&mut session.command(&[interpreter, "-c", supported])).succeeded();
    check_against_traceback(&session, interpreter);
}

fn start_forker(session: &Session, host: &Agent, version: &str, arguments: &[&str]) -> Running {
    let (interpreter, script) = (python(version), script("forked.py"));
    let job = [&[&*interpreter, &script], arguments].concat();
    let mut job = Running::start(&mut host.on_host(session, &job));
    job.expect("ready");
    job
}

/// The workers come and go before the agent can learn of them.
fn check_forked_workers(session: &Session, mut job: Running, agent: Agent) {
    // Once it has seen this later process, it has seen the parent start.
    let _later = Running::start(&mut agent.on_host(session, &[&program("launches.c"), "serve"]));
    agent.wait_for(1, "traced");
    let mut expected = BTreeMap::new();
    agent.frozen(|| {
        for name in ["first", "second", "orphan"] {
            job.send(name);
            expected.extend(by_traceback(&job.line()));
            job.expect("ok");
        }
    });
    assert_eq!(expected.len(), 3);
    assert_eq!(stored_frames(&agent.stop(), "kernels"), expected);
}

#[test]
fn forked_workers_have_frames_from_their_first_launch() {
    for (version, arguments) in [("3.11", &[][..]), ("3.14t", &[]), ("3.12", &["driver"])] {
        let session = Session::new().with_installed_shim();
        let agent = Agent::of_new_host(&session, &[]);
        let job = start_forker(&session, &agent, version, arguments);
        check_forked_workers(&session, job, agent);
    }
}

#[test]
fn forked_workers_of_a_parent_older_than_the_agent_have_frames() {
    let session = Session::new().with_installed_shim();
    let host = Agent::of_new_host(&session, &["--name", "^nothing$"]);
    let job = start_forker(&session, &host, "3.13", &[]);
    check_forked_workers(&session, job, host.another_on_host(&session));
}

#[test]
fn a_python_stack_beyond_the_limit_keeps_its_leaf_end() {
    let code = "import driver, sys\nsys.setrecursionlimit(9000)\n\
                def dive(n): return dive(n - 1) if n else driver.launch('deep')\n\
                dive(5000)";
    let session = Session::new().with("PYTHONPATH", script(""));
    let recording = session.record(&[&python("3.12"), "-c", code]);
    let (stack, _) = recording.folded(&[]).pop_first().unwrap();
    let (_, kept) = stack
        .split_once(";[truncated];dive (<string>:3);")
        .expect(&stack);
    assert!(kept.matches("dive (<string>:3);").count() >= 100, "{stack}");
    assert_mentions(
        kept,
        &["dive (<string>:3);launch (", ";cuLaunchKernel;deep"],
    );
}

#[test]
fn views_show_python_native_or_all_frames() {
    let session = Session::new();
    let mut record = session.start_record(&[], &[&python("3.12"), &script("serve.py")]);
    record.expect("ready");
    record.ask("work");
    let recording = session.recording(record.finish().succeeded());
    let view = |frames| {
        let folded = recording.folded(&["--frames", frames]);
        assert_eq!(folded.values().collect::<Vec<_>>(), [&1000]);
        let stack = folded.into_keys().next().unwrap();
        ["serve.py:", ";ffi_call", ";_PyEval_EvalFrameDefault"].map(|frame| stack.contains(frame))
    };
    assert_eq!(view("default"), [true, true, false]);
    assert_eq!(view("python"), [true, false, false]);
    assert_eq!(view("native")[..2], [false, true]);
    assert_eq!(view("all"), [true, true, true]);
}

/// Records a Python that starts, launches once and exits while `record` is stopped. It also gives the
/// launch's stack by `traceback`.
fn record_unheard(session: Session, python: &[&str]) -> (Recording, BTreeMap<String, u64>) {
    let session = session.with("PYTHONPATH", script(""));
    let shell = r#"echo ready; read line; "$@"; echo exited; read line"#;
    let code = "import driver\ndef first(): driver.launch('early')\nfirst()\ndriver.finish()";
    let job = [&["sh", "-c", shell, "sh"], python, &["-c", code]].concat();
    let mut record = session.start_record(&[], &job);
    record.expect("ready");
    record.signal(Signal::SIGSTOP);
    record.send("");
    let expected = by_traceback(&record.line());
    record.expect("exited");
    record.signal(Signal::SIGCONT);
    record.send("");
    (session.recording(record.finish().succeeded()), expected)
}

#[test]
fn a_process_that_starts_and_exits_before_gpufl_hears_of_it_has_its_frames() {
    for version in python_versions() {
        let (recording, expected) = record_unheard(Session::new(), &[&python(version)]);
        assert_eq!(stored_frames(&recording, "kernels"), expected, "{version}");
        recording.assert_nothing_lost();
    }
}

#[test]
fn without_the_shim_such_a_launch_counts_as_lost() {
    let unset = ["env", "-u", "CUDA_INJECTION64_PATH", &python("3.13")];
    let (recording, _) = record_unheard(Session::new().with_ebpf(true), &unset);
    assert_eq!(recording.losses(), totals([("stack_lost", 1)]));
}

#[test]
fn an_unknown_version_gives_native_frames_and_one_warning() {
    let session = Session::new();
    let real = python("3.13");
    let ask = [&real, "-c", "import sys; print(sys.hexversion)"];
    let version = run(&mut session.command(&ask)).succeeded().stdout;
    let version: u64 = version.trim().parse().unwrap();

    // The same interpreter, but wherever its version is stored it says 3.99.
    let mut image = std::fs::read(real).unwrap();
    for word in image.chunks_exact_mut(8) {
        if word == version.to_le_bytes() {
            word[2] = 99;
        }
    }
    std::fs::write(session.path("image"), image).unwrap();
    run(&mut session.command(&["install", "image", "python3"])).succeeded();
    let home = text(paths::tool("python/3.13").unwrap());
    let session = session.with("PYTHONHOME", home);

    let recording = record_frames(&session, &session.path("python3"));
    let launches = by_traceback(&recording.run.stdout).into_iter();
    let by_kernel = launches.map(|(stack, n)| (stack.rsplit(';').next().unwrap().to_owned(), n));
    assert_eq!(stored_frames(&recording, "kernels"), totals(by_kernel));
    for stack in recording.folded(&[]).keys() {
        assert_mentions(stack, &[";ffi_call", ";cuLaunchKernel;"]);
    }
    assert_eq!(recording.run.stderr.matches("3.99").count(), 1);
}
