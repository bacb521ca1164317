//! PyTorch's modules appear in stacks, and backward and compiled work stands under the model's lines.

use std::collections::BTreeMap;

use nix::sys::signal::Signal;

use crate::recognition::{record_rounds, take_rounds};
use crate::support::{
    Agent, Recording, Running, Session, line_of, program, python, python_versions, pytorch, run,
    script, totals, wait_until,
};

/// A stack's modules, as `modules.py` names its kernels.
const PATHS: &str = "array_to_string([f.function FOR f IN frames IF f.kind = 'module'], '/')";

fn assert_all_named(recording: &Recording, rounds: u64, case: &str) {
    let stored = recording.sql_totals(&format!(
        "SELECT name || ' = ' || {PATHS}, count(*) FROM kernels JOIN stacks USING (stack_id) GROUP BY 1"
    ));
    let layers = [0, 2, 199].map(|n| format!("Net/Net.layers.{n}/Net.layers.{n}.größe"));
    let paths = layers.iter().map(String::as_str).chain(["Net", "Net/Loss"]);
    let expected = totals(paths.map(|path| (format!("{path} = {path}"), 2 * rounds)));
    assert_eq!(stored, expected, "{case}");
}

/// Each round of `modules.py` has three such kernels on each of two threads.
fn wait_for_rounds(session: &Session, rounds: u64) {
    session.wait_for_kernels(&session.path("recording"), "größe", 6 * rounds);
}

/// Records `modules.py`, and stops gpufl once it has named the model. Gives the rounds so far too.
fn stop_once_named(version: &str) -> (Session, Running, u64) {
    let session = Session::new().with("GPUFL_SHIM_DEBUG", 1);
    let mut record = session.start_record(&[], &[&python(version), &script("modules.py")]);
    record.expect("ready");
    let rounds = take_rounds(&mut record, "");
    wait_for_rounds(&session, rounds);
    record.signal(Signal::SIGSTOP);
    (session, record, rounds)
}

/// Calls the model from its other line, until such a call is stored with its paths.
fn wait_until_named_elsewhere(session: &Session, record: &mut Running) {
    let store = session.path("recording");
    let export = ["export", "--format=folded", "--kernel=größe", &store];
    let line = format!("modules.py:{})", line_of("modules.py", "elsewhere"));
    wait_until("it is named", || {
        record.ask("elsewhere");
        let folded = run(&mut session.gpufl(&export)).stdout;
        (folded.lines()).any(|it| it.contains(&line) && it.contains(";Net.layers.0;"))
    });
}

#[test]
fn modules_are_named_by_their_paths_in_every_python() {
    for version in python_versions() {
        let job = [&*python(version), &script("modules.py")];
        let (recording, rounds) = record_rounds(Session::new(), &job, "");
        assert_all_named(&recording, rounds, version);
    }
}

#[test]
fn the_last_calls_of_a_model_have_its_names_while_it_goes_and_afterwards() {
    for (version, last, ends) in [
        ("3.10", "empty", false),
        ("3.14", "empty elsewhere", false),
        ("3.10", "collect", false),
        ("3.14t", "collect elsewhere", false),
        ("3.12", "elsewhere", true),
    ] {
        let (session, mut record, rounds) = stop_once_named(version);
        record.ask(last);
        if ends {
            record.send("exit");
            record.wait_for_stderr("exited");
        }
        record.signal(Signal::SIGCONT);
        if !ends {
            wait_for_rounds(&session, rounds + 1);
        }
        let recording = session.recording(record.finish().succeeded());
        assert_all_named(&recording, rounds + 1, &format!("{version} {last}"));
    }
}

/// Records `torch_model.py`, and gives how many steps it took.
fn train(version: &str, step: &str) -> (Recording, u64) {
    let [a, b, c, d] = pytorch(version);
    let job = [&*a, &b, &c, &d, &script("torch_model.py"), step];
    let (recording, rounds) = record_rounds(Session::new(), &job, "");
    (recording, 10 * rounds)
}

/// GPU time by pass, then the innermost module and the script's innermost line. In the backward
/// pass, those are the forward's.
fn time_by_place(recording: &Recording) -> BTreeMap<String, u64> {
    recording.sql_totals(
        "WITH cut AS (SELECT *, list_position([f.function FOR f IN frames], '[gradient]') AS gradient
                      FROM kernels JOIN stacks USING (stack_id)),
              own AS (SELECT *, frames[:coalesce(gradient, -1)] AS before FROM cut)
         SELECT concat_ws(' ', if(gradient IS NULL, 'forward', 'backward'),
                          [f.function FOR f IN before IF f.kind = 'module'][-1],
                          [f.line FOR f IN before IF f.file LIKE '%torch_model.py'][-1]),
                sum(duration_ns) FROM own GROUP BY 1",
    )
}

/// Each product has two of the same size going backward.
fn expected_time(steps: u64) -> BTreeMap<String, u64> {
    let products = [
        ("Net.layers.0.up", "up", 16),
        ("Net.layers.0.down", "down", 16),
        ("Net.layers.1.up", "up", 32),
        ("Net.layers.1.down", "down", 32),
        ("Net", "head", 2),
    ];
    totals(products.into_iter().flat_map(|(path, line, width)| {
        let place = format!("{path} {}", line_of("torch_model.py", line));
        let ns = steps * 4 * 8 * width;
        [
            (format!("forward {place}"), ns),
            (format!("backward {place}"), 2 * ns),
        ]
    }))
}

#[test]
fn backward_time_stands_under_its_forward_line_and_module() {
    for (version, step) in [("2.10", "plain"), ("2.13", "threaded"), ("2.13", "wrapped")] {
        let (recording, steps) = train(version, step);
        assert_eq!(time_by_place(&recording), expected_time(steps), "{version}");
    }
}

#[test]
fn a_checkpoint_keeps_its_modules_paths_and_times() {
    for step in ["checkpointed", "reentrant"] {
        let (recording, steps) = train("2.10", step);
        let paths = "SELECT DISTINCT unnest([f.function FOR f IN frames IF f.kind = 'module'])
                     FROM kernels JOIN stacks USING (stack_id) ORDER BY 1";
        let expected = "Net Net.layers.0 Net.layers.0.down Net.layers.0.up \
                        Net.layers.1 Net.layers.1.down Net.layers.1.up";
        assert_eq!(recording.sql(paths).join(" "), expected, "{step}");

        // Each product runs once more, and has two gradients.
        let report = recording.report();
        let backward_ns = |path: &str| {
            let mut rows = report["modules"].as_array().unwrap().iter();
            rows.find(|it| it["path"] == path).unwrap()["backward_ns"]
                .as_u64()
                .unwrap()
                / steps
        };
        let [net, first, second, up, down] = [
            "",
            ".layers.0",
            ".layers.1",
            ".layers.0.up",
            ".layers.0.down",
        ]
        .map(|path| backward_ns(&format!("Net{path}")));
        assert_eq!(
            [net, first, up],
            [first + second + 2 * 64, up + down, 3 * 512],
            "{step}"
        );
    }
}

#[test]
fn a_node_that_launched_nothing_stands_under_the_frames_around_it() {
    let (recording, steps) = train("2.13", "silent");
    let forward = recording.sql(
        "SELECT format('{} {}', last.function, coalesce(last.line, 0)), count(*) FROM (
           SELECT frames[list_position([f.function FOR f IN frames], '[gradient]') - 1] AS last
           FROM kernels JOIN stacks USING (stack_id) WHERE duration_ns = 32) GROUP BY 1",
    );
    assert_eq!(forward, [format!("silent 0|{steps}")]);
}

/// Launches by the innermost of the frames that a compiler gave.
fn launches_by_compiled_line(recording: &Recording) -> BTreeMap<String, u64> {
    recording.sql_totals(
        "SELECT format('{} {}', frames[-1].function, frames[-1].line), count(*)
         FROM kernels JOIN stacks USING (stack_id)
         WHERE list_contains([f.function FOR f IN frames], '[compiled]') GROUP BY 1",
    )
}

#[test]
fn compiled_kernels_stand_under_the_lines_of_the_copy_that_runs() {
    // The second run finds its graphs in the cache that the first has filled.
    let (shared, own) = (Session::new(), script("torch_model.py"));
    let copy = shared.path("second.py");
    std::fs::write(
        &copy,
        format!("\n{}", std::fs::read_to_string(&own).unwrap()),
    )
    .unwrap();
    for (file, shift) in [(own, 0), (copy, 1)] {
        let [a, b, c, d] = pytorch("2.10");
        let session = Session::new().with("TORCHINDUCTOR_CACHE_DIR", shared.path("inductor"));
        let (recording, rounds) = record_rounds(session, &[&a, &b, &c, &d, &file, "compiled"], "");
        let products = [("up", 60), ("down", 60), ("head", 30)];
        let line = |name| format!("forward {}", line_of("torch_model.py", name) + shift);
        let expected = totals(products.map(|(name, count)| (line(name), count * rounds)));
        assert_eq!(launches_by_compiled_line(&recording), expected);
        let files = "SELECT DISTINCT frames[-1].file FROM stacks
                     WHERE list_contains([f.function FOR f IN frames], '[compiled]')";
        assert_eq!(recording.sql(files), [file]);
    }
}

#[test]
fn jax_kernels_stand_under_the_lines_in_their_ranges() {
    let recording = Session::new().record(&[&program("nvtx_xla.c")]);
    let expected = totals([("layer 7", 100), ("loss 21", 100)]);
    assert_eq!(launches_by_compiled_line(&recording), expected);
    let folded = recording.folded(&["--type", "launches"]);
    let whole = ";[compiled];<module> (/m.py:30);loss (/m.py:20);layer (/m.py:7);fusion";
    assert!(folded.keys().any(|it| it.ends_with(whole)), "{folded:?}");
    let paths = recording.sql("SELECT DISTINCT range_path FROM kernels");
    assert_eq!(paths, ["XlaModule@TSL > Thunk@TSL"]);
}

#[test]
fn every_layer_of_a_deep_model_has_its_backward_work() {
    let (session, [a, b, c, d]) = (Session::new(), pytorch("2.10"));
    let mut record =
        session.start_record(&[], &[&a, &b, &c, &d, &script("torch_model.py"), "deep"]);
    record.expect("ready");
    record.ask("");
    let time = time_by_place(&session.recording(record.finish().succeeded()));
    let backward = time
        .iter()
        .filter(|it| it.0.starts_with("backward Sequential."));
    assert_eq!(
        Vec::from_iter(backward.map(|it| *it.1)),
        [10 * 2 * 256; 3000]
    );
}

#[test]
fn a_model_that_is_replaced_in_place_never_has_its_old_names() {
    let session = Session::new().with_installed_shim();
    let mut job = session.serve(&[&python("3.12"), &script("modules.py")]);
    let agent = Agent::of(&session, &job, &[]);
    agent.wait_for(1, "traced");
    let export = ["export", "--format", "folded", "-o", "-", agent.store()];
    for (request, path) in [("", "Net.layers.0"), ("rename", "Net.stack.0")] {
        job.ask(request);
        wait_until(path, || {
            job.ask("");
            run(&mut session.gpufl(&export))
                .stdout
                .contains(&format!(";{path};"))
        });
    }
    job.ask("swap");
    job.ask("");
    let misnamed = agent.stop().sql(&format!(
        "SELECT DISTINCT name, {PATHS} AS paths FROM kernels JOIN stacks USING (stack_id)
         WHERE paths NOT IN (name, '')"
    ));
    assert_eq!(misnamed, [""; 0]);
}

#[test]
fn a_model_that_has_gone_before_it_is_read_never_has_the_names_of_another() {
    // Each keeps an instance's dict in another place.
    for version in ["3.10", "3.12", "3.14t"] {
        let (session, mut record, rounds) = stop_once_named(version);
        record.ask("swap renew elsewhere");
        record.ask("swap renew");
        record.signal(Signal::SIGCONT);
        wait_for_rounds(&session, rounds + 2);
        // The model that stays gets its paths, also where it has the stacks of the one that had gone.
        wait_until_named_elsewhere(&session, &mut record);
        let stored = session.recording(record.finish().succeeded()).sql(&format!(
            "SELECT DISTINCT if({PATHS} = name, 'right', coalesce(nullif({PATHS}, ''), 'none'))
             FROM kernels JOIN stacks USING (stack_id) WHERE name LIKE '%größe' ORDER BY 1"
        ));
        assert_eq!(stored, ["Net/Module/Module", "none", "right"], "{version}");
    }
}

#[test]
fn models_that_come_and_go_in_one_round_go_by_their_classes_beside_one_that_stays() {
    let (session, mut record, rounds) = stop_once_named("3.12");
    record.ask("brief");
    record.signal(Signal::SIGCONT);
    wait_for_rounds(&session, rounds + 1);
    wait_until_named_elsewhere(&session, &mut record);
    let stored = session.recording(record.finish().succeeded()).sql(&format!(
        "SELECT {PATHS}, count(*) FROM kernels JOIN stacks USING (stack_id)
         WHERE name IN ('Net/Net.a', 'Net/Net.b') GROUP BY 1"
    ));
    assert_eq!(stored, ["Net/Module|5"]);
}
