//! The shapes of PyTorch's matrix operators, and their FLOP/s.
//!
//! The stand-in for cuBLAS takes a nanosecond for each multiplication that PyTorch really asks of
//! it. So a count of FLOPs is right if it is twice the kernels' time.

use std::collections::BTreeMap;

use gpufl_tests::paths;
use gpufl_tests::workload::Workload;
use serde_json::json;

use crate::support::{
    Recording, Session, assert_mentions, built, line_of, python, script, text, totals,
};

/// The command that runs a scenario of `products.py`.
pub fn products(version: &str, arguments: &[&str]) -> Vec<String> {
    let blas = built(Workload::library("blas_split.c", "libsplitblas.so"));
    let preload = format!(r#"LD_PRELOAD="$LD_PRELOAD {blas}" exec "$0" "$@""#);
    let python = text(paths::tool(&format!("torch/{version}/bin/python3")).unwrap());
    let command = ["sh", "-c", &preload, &python, &script("products.py")];
    (command.iter().chain(arguments).map(|&word| word.into())).collect()
}

pub fn words(command: &[String]) -> Vec<&str> {
    command.iter().map(String::as_str).collect()
}

fn record(version: &str, arguments: &[&str]) -> Recording {
    Session::new().record(&words(&products(version, arguments)))
}

/// The calls of each operator and shape. Every kernel must be among them, with the right FLOPs.
#[track_caller]
fn calls(recording: &Recording) -> BTreeMap<String, u64> {
    let report = recording.report();
    let rows = report["shapes"].as_array().unwrap();
    let mut total_ns = 0;
    for row in rows {
        let ns = row["total_ns"].as_u64().unwrap();
        assert_eq!(row["flops"].as_f64(), Some(2.0 * ns as f64), "{row}");
        total_ns += ns;
    }
    assert_eq!(report["totals"]["kernel_ns"], total_ns);
    recording.assert_nothing_lost();
    totals(rows.iter().map(|row| {
        let [operator, shapes] = ["operator", "shapes"].map(|key| row[key].as_str().unwrap());
        (
            format!("{operator} {shapes}"),
            row["count"].as_u64().unwrap(),
        )
    }))
}

#[test]
fn each_matrix_operator_has_its_shapes_and_its_share_of_the_peak() {
    for version in ["2.10", "2.13"] {
        let recording = record(version, &["operators"]);
        let expected = [
            "mm [20, 30] x [30, 40]",
            "mm [21, 30] x [30, 40]",
            "addmm [22, 30] x [30, 40]",
            "addmm [23, 30] x [30, 40]",
            "addmm [24, 30] x [30, 40]",
            "bmm [1, 25, 30] x [1, 30, 40]",
            "_addmm_activation [27, 30] x [30, 40]",
            "mm [28, 30] x [30, 40]",
            "mm [28, 40] x [40, 30]",
        ];
        assert_eq!(calls(&recording), totals(expected.map(|call| (call, 1))));

        let report = recording.report();
        let smallest = report["shapes"].as_array().unwrap().last().unwrap();
        assert_eq!(smallest["source"]["line"], line_of("products.py", "mm"));
        assert_eq!(smallest["precision"], "float32");
        // The simulated GPU has an H100's SMs and clock.
        let peak = 132.0 * 256.0 * 1980e6;
        assert_eq!(smallest["peak_share"], 2e9 / peak);
        for format in ["text", "markdown", "html"] {
            let shown = recording.read("report", &["--format", format]);
            assert_mentions(&shown, &["Shapes", "reached 0.002 TFLOP/s", "bmm"]);
        }
    }
}

#[test]
fn convolutions_count_their_strides_padding_and_wanted_gradients() {
    let expected = [
        "convolution [3, 4, 17, 12] x [6, 4, 3, 5]",
        "convolution_backward [3, 4, 17, 12] x [6, 4, 3, 5]",
        "convolution [1, 4, 9, 9] x [6, 4, 3, 5]",
        "convolution_backward [1, 4, 9, 9] x [6, 4, 3, 5]",
        "convolution [2, 6, 5, 5] x [6, 4, 3, 5]",
    ];
    let recording = record("2.13", &["convolutions"]);
    assert_eq!(calls(&recording), totals(expected.map(|call| (call, 1))));
}

#[test]
fn launches_that_come_in_batches_get_the_shape_of_their_own_call() {
    let recording = record("2.10", &["varying", "3000"]);
    let expected = (2..9).map(|rows| (format!("mm [{rows}, 8] x [8, 8]"), 3000));
    assert_eq!(calls(&recording), totals(expected));
}

#[test]
fn each_replay_of_a_graph_has_the_shapes_that_were_captured() {
    let recording = record("2.13", &["graph"]);
    let expected = [("mm [20, 30] x [30, 40]", 3), ("mm [50, 30] x [30, 40]", 3)];
    assert_eq!(calls(&recording), totals(expected));
    let line = &recording.report()["shapes"][0]["source"]["line"];
    assert_eq!(*line, line_of("products.py", "captured"));
}

#[test]
fn copies_are_left_out_casts_are_followed_and_unreadable_tensors_get_no_shape() {
    let library = built(Workload::library("torch_mm.cpp", "libtorch_cpu.so"));
    let program = "import ctypes, probed, sys
torch = ctypes.CDLL(sys.argv[1])
probed.wait_for_probe(torch, '_ZN2at4_ops2mm4callERKNS_6TensorES4_')
torch.multiply()";
    let session = Session::new().with("PYTHONPATH", script(""));
    let recording = session.record(&[&python("3.12"), "-c", program, &library]);
    let report = recording.report();
    let rows = report["shapes"].as_array().unwrap().iter();
    let rows = rows.map(|row| ["shapes", "dtype", "flops", "total_ns"].map(|key| &row[key]));
    let expected = json!([
        [null, null, null, 3000],
        ["[2, 3] x [3, 5]", "bfloat16", 60.0, 1000],
        ["[2, 3] x [3, 5]", "float32", 60.0, 1000],
    ]);
    assert_eq!(json!(Vec::from_iter(rows)), expected);
    assert_mentions(&recording.read("report", &[]), &["60.0%", "[not known]"]);
}

#[test]
fn only_the_recorded_process_is_probed() {
    let session = Session::new();
    let mut bystander = session.serve(&words(&products("2.10", &["bystander"])));
    let mut recorded = session.start_record(&[], &words(&products("2.10", &["report_probe"])));
    recorded.expect("ready");
    for (job, answer) in [(&mut recorded, "probed"), (&mut bystander, "not probed")] {
        job.send("");
        job.expect(answer);
    }
    recorded.finish().succeeded();
}
