//! Compiles every offset, size and constant against NVIDIA's headers, which `cargo xtask setup`
//! installs.

use std::fmt::Display;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

const INCLUDES: [&str; 5] = [
    "cupti.h",
    "nvtx3/nvToolsExt.h",
    "nvtx3/nvToolsExtCuda.h",
    "nvtx3/nvToolsExtCudaRt.h",
    "stddef.h",
];

/// Functions whose parameters are read through another's layout, with the last field that is read.
const SAME_LAYOUT: &[(&str, usize, &str)] = &[
    (
        "cuMemAllocManaged cuMemAllocAsync cuMemAllocAsync_ptsz cuMemAllocFromPoolAsync \
         cuMemAllocFromPoolAsync_ptsz cuMemAllocHost_v2 cuMemHostAlloc",
        8,
        "bytesize",
    ),
    ("cuMemCreate", 8, "size"),
    ("cuMemcpyWithAttributesAsync", 16, "size"),
    ("cuMemFreeAsync cuMemFreeAsync_ptsz", 0, "dptr"),
    ("cuMemFreeHost", 0, "p"),
    ("cuMemRelease", 0, "handle"),
    (
        "cuMemcpyAsync cuMemcpyHtoD_v2 cuMemcpyDtoH_v2 cuMemcpyDtoD_v2 cuMemcpyHtoDAsync_v2 \
         cuMemcpyDtoHAsync_v2 cuMemcpyDtoDAsync_v2",
        16,
        "ByteCount",
    ),
    (
        "cuGraphInstantiate cuGraphInstantiate_v2 cuGraphInstantiateWithParams",
        0,
        "phGraphExec",
    ),
    ("cuGraphExecUpdate", 8, "hGraph"),
];

const AFTER_13_0: [&str; 5] = [
    "GetParamCount",
    "WithAttributesAsync",
    "cuGraphAddNode_v3",
    "ToCig",
    "Recapture",
];

fn claims() -> Vec<(String, u64)> {
    let mut claims = cupti_sys::header_claims();
    for (functions, offset, field) in SAME_LAYOUT {
        let claim = |function| {
            (
                format!("offsetof({function}_params, {field})"),
                *offset as u64,
            )
        };
        claims.extend(functions.split(' ').map(claim));
    }
    claims
}

/// Checks the claims, except those that name something in `newer`: those headers do not have it.
fn check(cuda: &str, extra_includes: &[&str], newer: &[&str]) {
    let mut claims = claims();
    claims.retain(|(expression, _)| !newer.iter().any(|name| expression.contains(name)));
    compile(cuda, "c", &[&INCLUDES, extra_includes].concat(), &claims);
}

fn compile(cuda: &str, language: &str, includes: &[&str], claims: &[(impl Display, u64)]) {
    let headers =
        Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../target/tools/{cuda}/include"));
    assert!(
        headers.join("cupti.h").exists(),
        "the {cuda} headers are missing: run `cargo xtask setup`"
    );
    let mut source = String::from("#include <assert.h>\n");
    for header in includes {
        source += &format!("#include <{header}>\n");
    }
    for (expression, value) in claims {
        let claim = format!("(unsigned long long)({expression}) == {value}ull");
        source += &format!("static_assert({claim}, \"{claim}\");\n");
    }
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-w", "-x", language, "-", "-I"])
        .arg(headers)
        .stdin(Stdio::piped())
        .spawn()
        .expect("cc must be installed");
    compiler
        .stdin
        .take()
        .unwrap()
        .write_all(source.as_bytes())
        .unwrap();
    assert!(
        compiler.wait().unwrap().success(),
        "the declarations differ from {cuda}'s headers"
    );
}

#[test]
fn declarations_match_cuda_12() {
    let newer = [
        "GRAPH_NODE_UPDATED",
        "_STATE",
        "StateData",
        "NVTX_EXT_",
        "NVTX3EXT_",
        "nvtxPayload",
        "NVTX_PAYLOAD_TYPE_EXT",
        "NVTX_PAYLOAD_ENTRY_",
        "NVTX_PAYLOAD_SCHEMA_",
        "nvtxExtModule",
        "cuGraphAddNode",
        "cuGraphExecNodeSetParams",
        "CUgraphNodeParams",
        "BatchAsync",
        "CaptureToGraph",
        "cuCtxSynchronize_v2",
        "cuCtxCreate_v4",
        "cuFuncLoad",
        "GetParamInfo",
        "cuModuleEnumerateFunctions",
        "cuGreenCtx",
    ];
    check("cuda12", &[], &[&newer[..], &AFTER_13_0].concat());
}

#[test]
fn declarations_match_cuda_13() {
    check("cuda13", &["nvtx3/nvToolsExtPayload.h"], &AFTER_13_0);
}

#[test]
fn declarations_match_the_newest_cuda() {
    check("newest", &["nvtx3/nvToolsExtPayload.h"], &[]);
}

#[test]
fn the_engines_declarations_match_cuda_13() {
    let includes = [
        "cupti.h",
        "cupti_pcsampling.h",
        "cupti_profiler_host.h",
        "cupti_range_profiler.h",
        "cupti_sass_metrics.h",
        "cupti_target.h",
    ];
    compile(
        "cuda13",
        "c++",
        &includes,
        &cupti_sys::engines::header_claims(),
    );
}
