//! Writes pages, which the functions in `python/browser.py` then use in Chromium.

use super::sources::write_old;
use super::{long_run, straggling};
use crate::output::hostile;
use crate::support::*;
use crate::{modules, tensors};

/// Writes `report.html` beside the store, and runs these functions on it.
#[track_caller]
fn browse(store: &Store, options: &[&str], functions: &[&str]) {
    store.run(&[&["report", "-o", "report.html"], options].concat());
    let chromium = installed("chromium");
    let arguments = [&[chromium.to_str().unwrap()], functions].concat();
    assert_eq!(
        store.python("browser.py", &arguments).trim(),
        functions.join(" ")
    );
}

#[test]
fn a_training_run_can_be_explored() {
    let functions = [
        "tables",
        "details",
        "flame_graph",
        "timeline",
        "keyboard",
        "phone",
    ];
    browse(
        &Store::of_host(sample::training),
        &["--top", "3"],
        &functions,
    );
}

#[test]
fn a_long_run_says_which_times_it_has() {
    browse(&long_run(200, 1500, 150), &[], &["long_run"]);
}

#[test]
fn modules_and_operators_can_be_found() {
    browse(&modules::training(), &[], &["modules"]);
}

#[test]
fn source_lines_show_their_costs() {
    let store = Store::of(|job| {
        tensors::peak(job, &[(4, None, 3)]);
        for _ in 0..20 {
            job.compute(3, 200 * MS);
            job.upload(3, 1 << 20, "pinned");
            job.launch(4, "gemm", 15 * MS);
        }
    });
    let code = "def train():\n  for batch in data:\n    x = load(batch)\n    model(x)  # </script><img src=x>\n";
    write_old(&store.beside("code/train.py"), code);
    browse(&store, &["--source", "code"], &["source"]);
}

#[test]
fn the_map_of_ranks_shows_the_slow_one() {
    browse(&straggling(), &[], &["ranks"]);
}

#[test]
fn a_comparison_shows_what_grew() {
    let run = |gemm_ns, last: &'static str| {
        Store::of(|job| {
            job.launch(10, "gemm", gemm_ns);
            job.call(python("head", "/app/model.py", 5), |job| {
                job.launch(11, last, MS)
            });
        })
    };
    let (before, after) = (run(10 * MS, "old"), run(15 * MS, "new"));
    before.run(&["diff", &after.text_path(), "-o", "diff.html"]);
    browse(&before, &[], &["comparison"]);
}

#[test]
fn names_stay_text_in_every_view() {
    let store = Store::of_host(hostile);
    store.run(&["export", "-o", "flame.svg"]);
    store.run(&["diff", "run1", "-o", "diff.html"]);
    browse(&store, &["--group-by", "rank"], &["hostile_names"]);
}
