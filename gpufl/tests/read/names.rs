//! Kernels and frames have names that tell them apart and mean something, in every format.

use std::collections::BTreeSet;

use crate::fixture::open;
use crate::support::*;

const TRAINING: &str = "../tests/fixtures/training";
const PRODUCTS: [&str; 4] = [
    "vectorized_elementwise_kernel<float, MulFunctor> [AUnaryFunctor]",
    "vectorized_elementwise_kernel<float, MulFunctor> [BinaryFunctor]",
    "vectorized_elementwise_kernel<BFloat16, MulFunctor, float> [AUnaryFunctor]",
    "vectorized_elementwise_kernel<BFloat16, MulFunctor, float> [BinaryFunctor]",
];

/// The lines of a section of a text report, without its title and its headings.
fn rows<'a>(report: &'a str, title: &str) -> Vec<&'a str> {
    let (_, rest) = report.split_once(&format!("\n{title}\n")).unwrap();
    let lines = rest.lines().take_while(|line| !line.is_empty());
    lines.skip(1).collect()
}

#[test]
fn each_kernel_of_a_real_run_has_a_short_name_of_its_own() {
    let store = open(TRAINING);
    let short_names = |filters: &[&str]| {
        let report = store.json(&[&["report"], filters].concat());
        let kernels = list(&report["kernels"]).iter();
        Vec::from_iter(kernels.map(|it| it["short_name"].as_str().unwrap().to_owned()))
    };
    let all = short_names(&[]);
    assert_eq!((all.len(), BTreeSet::from_iter(&all).len()), (40, 40));
    assert!(all.iter().all(|name| name.len() <= 100), "{all:#?}");
    assert!(PRODUCTS.iter().all(|it| all.contains(&(*it).into())));
    // A filter renames nothing.
    assert_eq!(
        short_names(&["--kernel", "AUnaryFunctor<float"]),
        PRODUCTS[..1]
    );
}

#[test]
fn every_format_uses_those_names() {
    let store = open(TRAINING);
    let text = |words: &[&str]| {
        store.run(&[words, &["-o", "out"]].concat());
        let bytes = std::fs::read(store.beside("out")).unwrap();
        let text = String::from_utf8_lossy(&bytes).replace('\\', "");
        text.replace("&lt;", "<").replace("&gt;", ">")
    };
    for words in [
        &["report", "--format", "markdown", "--top", "100"][..],
        &["export", "--format", "perfetto"],
        &["export", "--format", "flamegraph", "--kernel", "MulFunctor"],
        &[
            "diff", "run1", "--per", "total", "--format", "markdown", "--top", "100",
        ],
        &[
            "diff",
            "run1",
            "--per",
            "total",
            "--format",
            "flamegraph",
            "--kernel",
            "MulFunctor",
        ],
    ] {
        let text = text(words);
        assert!(PRODUCTS.iter().all(|it| text.contains(it)), "{words:?}");
    }
}

#[test]
fn a_narrow_table_still_tells_kernels_apart() {
    let store = open(TRAINING);
    for columns in ["70", "80", "100", "120"] {
        let mut command = store.command(&["report", "--top", "100"]);
        let report = stdout(command.env("COLUMNS", columns).output().unwrap());
        let rows = rows(&report, "Occupancy");
        let names = rows.iter().map(|row| row.trim_start().split("  ").next());
        assert_eq!(BTreeSet::from_iter(names).len(), 40, "{rows:#?}");
    }
}

#[test]
fn a_kernel_that_replaces_its_namesake_has_another_name_in_a_diff() {
    let [before, after] = [64, 128].map(|tile| {
        Store::of(|job| job.launch(10, &format!("void gemm<ns::Tile<{tile}> >(int)"), MS))
    });
    for format in ["text", "flamegraph"] {
        let diff = before.run(&["diff", &after.text_path(), "--format", format]);
        assert_mentions(&diff, &[" [128]"]);
        assert_eq!(diff.contains(" [64]"), format == "text");
    }
}

#[test]
fn idle_and_cpu_time_stand_under_no_address() {
    let store = open(TRAINING);
    let report = store.json(&["report"]);
    let functions = list(&report["idle"]).iter();
    let functions = Vec::from_iter(functions.map(|it| it["source"]["function"].as_str().unwrap()));
    assert!(functions.iter().all(|name| !name.contains("+0x")));
    assert!(functions.contains(&"Py_FinalizeEx"), "{functions:#?}");
    for kind in ["gpu-idle", "cpu-time"] {
        let sum = |frames, part| store.sum(&["--type", kind, "--frames", frames], &[part]);
        assert_eq!(sum("default", "+0x"), 0, "{kind}");
        assert!(sum("all", "python3.12+0x21cb5d") > 0, "{kind}");
        assert!(sum("default", "Py_FinalizeEx") > 500 * MS, "{kind}");
        assert!(sum("default", "libcuda.so") > 0, "{kind}");
        assert_eq!(sum("default", "libcuda.so"), sum("all", "libcuda.so"));
        let diff = store.run(&["diff", "run1", "--type", kind, "--per", "total"]);
        assert_mentions(&diff, &["Py_FinalizeEx"]);
    }
}
