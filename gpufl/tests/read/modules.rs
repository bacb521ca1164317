//! GPU time by module, operator and class of kernel.

use gpufl_store::{Frame, FrameKind, Stack};
use serde_json::{Value, json};

use crate::support::*;

/// The frames of a call of the module at `path`.
fn module(path: &str, class: &str) -> Vec<Frame> {
    let forward = python(&format!("{class}.forward"), "/app/model.py", 5);
    vec![Frame::new(FrameKind::Module, path), forward]
}

fn layer(number: u32) -> Vec<Frame> {
    let path = format!("Net.layers.{number}");
    let mlp = module(&format!("{path}.mlp.0"), "Linear");
    [module("Net", "Net"), module(&path, "Block"), mlp].concat()
}

/// Three layers, of which each takes 1 ms forward and 2 ms backward.
pub fn training() -> Store {
    Store::of(|job| {
        let mut launch = |parts: &[Vec<Frame>], kernel, ns| {
            job.under(&parts.concat(), |job| job.launch(10, kernel, ns));
        };
        let (backward, gradient) = (frames(&["[backward]"]), frames(&["[gradient]"]));
        let linear = frames(&["at::_ops::linear::call", "at::_ops::addmm::call"]);
        let node = frames(&[
            "torch::autograd::generated::AddmmBackward0::apply",
            "at::_ops::mm::call",
        ]);
        for number in 0..3 {
            launch(&[layer(number), linear.clone()], "nvjet_tst", MS);
            let (backward, gradient) = (backward.clone(), gradient.clone());
            let parts = [backward, layer(number), gradient, node.clone()];
            launch(&parts, "nvjet_tst", 2 * MS);
        }
        launch(&[module("Net", "Net")], "triton_poi_fused_add_mul_0", MS);
        let accumulate = frames(&["torch::autograd::AccumulateGrad::apply"]);
        launch(&[backward, accumulate], "elementwise_kernel", 4 * MS);
        launch(&[], "mine", 6 * MS);
    })
}

/// Each row's `key`, with its forward and backward milliseconds.
fn passes(table: &Value, key: &str) -> Value {
    let ms = |row: &Value, field: &str| number(&row[field]) / MS;
    let row = |row: &Value| json!([row[key], ms(row, "forward_ns"), ms(row, "backward_ns")]);
    list(table).iter().map(row).collect()
}

#[test]
fn modules_include_their_children_and_their_backward_pass() {
    let report = training().json(&["report"]);
    let mut expected = vec![json!(["Net", 4, 6])];
    for number in 0..3 {
        expected.push(json!([format!("Net.layers.{number}"), 1, 2]));
        expected.push(json!([format!("Net.layers.{number}.mlp.0"), 1, 2]));
    }
    assert_eq!(passes(&report["modules"], "path"), json!(expected));
    let own = [0, 1, 2].map(|row| number(&report["modules"][row]["self_ns"]));
    assert_eq!(own, [MS, 0, 3 * MS]);
    assert_eq!(report["pytorch"]["outside_modules_ns"], 10 * MS);
    assert_eq!(report["pytorch"]["unlinked_backward_ns"], 4 * MS);
}

#[test]
fn operators_and_classes_each_add_up_to_the_whole() {
    let report = training().json(&["report"]);
    assert_eq!(
        passes(&report["operators"], "name"),
        json!([
            ["[no operator]", 6, 0],
            ["AddmmBackward0", 0, 6],
            ["AccumulateGrad", 0, 4],
            ["aten::linear", 3, 0],
            ["fused: add, mul", 1, 0],
        ])
    );
    assert_eq!(
        passes(&report["kernel_classes"], "class"),
        json!([["matrix", 3, 6], ["other", 6, 0], ["elementwise", 1, 4]])
    );
}

#[test]
fn repeated_layers_are_folded_and_what_is_missing_is_said() {
    let store = training();
    for format in ["text", "html"] {
        assert_mentions(
            &store.run(&["report", "--format", format]),
            &[
                "Net.layers.*.mlp.0 ×3",
                "10.0 ms (50.0%) of GPU time is outside",
                "4.00 ms (20.0%) is backward",
                "aten::linear",
                "Kernel classes",
            ],
        );
    }
    let markdown = store.run(&["report", "--format", "markdown"]);
    assert_mentions(&markdown, &["## Modules", "mlp.0 ×3", "AddmmBackward0"]);
}

#[test]
fn unlike_layers_of_a_sequence_stay_apart() {
    let store = Store::of(|job| {
        for (number, class) in ["Conv2d", "ReLU", "Conv2d", "Linear"].iter().enumerate() {
            let call = module(&format!("Sequential.{number}"), class);
            job.under(&call, |job| job.launch(10, "kernel", MS));
        }
    });
    let rows = ["Sequential.* ×2", "Sequential.1 ", "Sequential.3 "];
    assert_mentions(&store.run(&["report"]), &rows);
}

#[test]
fn a_path_that_a_stack_repeats_counts_once() {
    let store = Store::of(|job| {
        let [graph, backward, gradient] =
            ["[graph]", "[backward]", "[gradient]"].map(|marker| frames(&[marker]));
        let replay = [module("Net", "Net"), graph, layer(0)];
        job.under(&replay.concat(), |job| job.launch(10, "gemm", MS));
        let recomputed = [backward, layer(0), gradient, layer(0)];
        job.under(&recomputed.concat(), |job| job.launch(10, "gemm", 2 * MS));
    });
    let paths = ["Net", "Net.layers.0", "Net.layers.0.mlp.0"];
    assert_eq!(
        passes(&store.json(&["report"])["modules"], "path"),
        json!(paths.map(|path| json!([path, 1, 2])))
    );
}

#[test]
fn a_compiled_call_keeps_its_operator() {
    let store = Store::of(|job| {
        let mut stack = frames(&["at::_ops::mm_out::call", "cuLaunchKernel", "[compiled]"]);
        stack.push(python("forward", "/app/model.py", 9));
        job.launch_in(Stack::new(stack), "unheard_of", MS, |_| {});
    });
    let report = store.json(&["report"]);
    assert_eq!(report["operators"][0]["name"], "aten::mm");
    assert_eq!(report["kernel_classes"][0]["class"], "matrix");
    assert_eq!(report["lines"][0]["source"]["line"], 9);
}

#[test]
fn a_modules_name_stays_text() {
    let store = Store::of(|job| {
        let operator = frames(&[&format!("at::_ops::{HOSTILE}::call")]);
        let call = [module(HOSTILE, HOSTILE), operator].concat();
        job.under(&call, |job| job.launch(10, "gemm", MS));
    });
    for format in ["text", "markdown", "html"] {
        let output = store.run(&["report", "--format", format]);
        assert!(!output.contains(['\x1b', '\u{9b}']) && !output.contains("¶\n"));
        assert!(format != "html" || !output.contains("<img"));
    }
    assert_eq!(store.json(&["report"])["modules"][0]["path"], HOSTILE);
}

#[test]
fn a_job_without_pytorch_has_none_of_these_tables() {
    let store = Store::of(|job| job.launch(10, "gemm", MS));
    let (report, text) = (store.json(&["report"]), store.run(&["report"]));
    assert_eq!(report["pytorch"], Value::Null);
    assert_eq!(report["kernel_classes"], json!([]));
    assert!(!text.contains("Modules") && !text.contains("Operators"));
}

#[test]
fn an_older_recording_has_operators_and_says_that_it_has_no_modules() {
    let store = crate::fixture::open("../tests/fixtures/training");
    let report = store.json(&["report"]);
    let row = |table: &str, key: &str, name: &str| {
        let row = list(&report[table]).iter().find(|row| row[key] == name);
        ["forward_ns", "backward_ns"].map(|field| number(&row.unwrap()[field]))
    };
    // These were summed from the Parquet files with pyarrow.
    assert_eq!(row("operators", "name", "aten::linear"), [3_426_136, 0]);
    assert_eq!(row("kernel_classes", "class", "norm"), [578_109, 553_625]);
    let totals = &report["pytorch"];
    assert_eq!(totals["unlinked_backward_ns"], totals["backward_ns"]);
    let notes = ["No stack names a module", "is backward time"];
    assert_mentions(&store.run(&["report", "--format=markdown"]), &notes);
}
