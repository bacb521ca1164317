//! The report's sections on memory and on shapes.

use gpufl_store::*;
use serde_json::json;

use crate::support::job::{Job, MS, SECOND, python};
use crate::support::{Store, assert_mentions, list};

const GIB: u64 = 1 << 30;

fn stack(line: u32, module: Option<&str>) -> Stack {
    let module = module.map(|path| Frame::new(FrameKind::Module, path));
    let outer = module
        .as_ref()
        .map(|_| Frame::new(FrameKind::Module, "Net"));
    let frames = [outer, module, Some(python("train", "/app/train.py", line))];
    Stack::new(Vec::from_iter(frames.into_iter().flatten()))
}

/// A peak that is held by these lines and modules, with their GiB.
pub fn peak(job: &mut Job, holders: &[(u32, Option<&str>, u64)]) {
    let (time, process) = (Timestamp(job.now), &job.process);
    for &(line, module, size) in holders {
        job.host.writer.push(&MemoryHolder {
            time,
            device_index: 0,
            bytes: size * GIB,
            estimated_bytes: 0,
            process,
            stack: &stack(line, module),
        });
    }
    job.host.writer.push(&MemorySnapshot {
        time,
        device_index: 0,
        allocated_bytes: holders.iter().map(|holder| holder.2 * GIB).sum(),
        reserved_bytes: 70 * GIB,
        requested_bytes: None,
        interrupted: false,
        process,
        stack: &stack(1, None),
        device: Some(&job.device),
    });
    job.launch(1, "add", MS);
    job.sleep(2 * SECOND);
}

/// A product of 10¹² FLOPs.
fn product(job: &mut Job, line: u32, kernel: &str, dtype: &str, ns: u64) {
    job.launch(line, kernel, ns);
    job.host.writer.push(&OperatorKernel {
        start: Timestamp(job.now),
        duration_ns: ns,
        name: kernel,
        operator: "mm",
        shapes: Some("[5000, 10000] x [10000, 10000]"),
        dtype: Some(dtype),
        flops: Some(1_000_000_000_000),
        correlation_id: 1,
        range_path: None,
        process: &job.process,
        stack: &stack(line, None),
        device: &job.device,
    });
}

#[test]
fn the_peak_is_the_highest_in_the_selected_time_by_line_and_innermost_module() {
    let store = Store::of(|job| {
        peak(job, &[(10, None, 60)]);
        peak(
            job,
            &[
                (10, None, 5),
                (20, Some("Net.a"), 7),
                (20, Some("Net.b"), 9),
            ],
        );
        peak(job, &[(10, None, 5)]);
    });
    let whole = &store.json(&["report"])["memory"]["peaks"][0];
    assert_eq!(whole["allocated_bytes"], 60 * GIB);
    assert_eq!(whole["modules"], json!([]));

    let later = &store.json(&["report", "--since", "2025-03-01T12:00:01Z"])["memory"]["peaks"][0];
    let sizes = |rows, pointer| {
        let rows = list(&later[rows]).iter();
        json!(Vec::from_iter(
            rows.map(|row| (row.pointer(pointer), &row["bytes"]))
        ))
    };
    assert_eq!(
        sizes("lines", "/source/line"),
        json!([[20, 16 * GIB], [10, 5 * GIB]])
    );
    let modules = json!([["Net.b", 9 * GIB], ["Net.a", 7 * GIB], [null, 5 * GIB]]);
    assert_eq!(sizes("modules", "/path"), modules);
}

#[test]
fn a_name_of_a_module_stays_text() {
    let store = Store::of(|job| peak(job, &[(1, Some("<img src=x>\x1b[2J"), 1)]));
    for format in ["text", "markdown", "html"] {
        let shown = store.run(&["report", "--format", format]);
        assert_mentions(&shown, &["img src=x"]);
        assert!(!shown.contains('\x1b'), "{format}");
        assert!(format == "text" || !shown.contains(" <img") && !shown.contains("><img"));
    }
}

#[test]
fn only_a_nearly_full_gpu_brings_the_advice_to_record_memory() {
    for (used, advised) in [(76 * GIB, true), (60 * GIB, false)] {
        let store = Store::of(|job| {
            job.launch(1, "add", 10 * MS);
            job.sleep(MS);
            job.measure(300.0, used, "");
            job.wait(2);
        });
        assert_eq!(store.run(&["report"]).contains("--memory"), advised);
    }
}

fn products(job: &mut Job) {
    job.measure(300.0, GIB, "");
    product(job, 1, "cutlass_80_simt_sgemm_256x128", "float32", 25 * MS);
    product(
        job,
        2,
        "sm90_xmma_gemm_f32f32_tf32f32_f32",
        "float32",
        20 * MS,
    );
    product(job, 3, "a_name_that_says_nothing", "float32", 4 * MS);
    product(job, 4, "nvjet_tst_128x256", "bfloat16", 2 * MS);
    job.wait(5);
}

#[test]
fn each_product_is_held_against_the_peak_of_the_precision_that_it_ran_in() {
    let report = Store::of(products).json(&["report"]);
    let rows = list(&report["shapes"]).iter().map(|row| {
        let teraflops = row["flops_per_second"].as_f64().unwrap() / 1e12;
        let percent = (100.0 * row["peak_share"].as_f64().unwrap()).round();
        (row["precision"].as_str().unwrap(), teraflops, percent)
    });
    let expected = [
        ("float32", 40.0, 60.0),
        ("tf32", 50.0, 9.0),
        ("tf32", 250.0, 47.0),
        ("bfloat16", 500.0, 47.0),
    ];
    assert_eq!(Vec::from_iter(rows), expected);
}

#[test]
fn an_unknown_gpu_has_rates_and_no_share() {
    let store = Store::of(|job| {
        job.device.compute_major = Some(14);
        products(job);
    });
    let first = &store.json(&["report"])["shapes"][0];
    assert_eq!(
        (&first["flops_per_second"], &first["peak_share"]),
        (&json!(40e12), &json!(null))
    );
    assert_mentions(&store.run(&["report"]), &["peak is not known"]);
}
