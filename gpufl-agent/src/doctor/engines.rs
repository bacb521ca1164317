//! Which engines a CUPTI has, told from its symbols so that it need not be loaded.

use std::path::Path;

use anyhow::{Context, ensure};
use gpufl_stacks::ObjectFile;

/// Each flag, the CUDA release that it needs, and a function that came with that release.
const ENGINES: [(&str, &str, &str); 3] = [
    ("--pc-sampling", "12.8", "cuptiActivityEnableHWTrace"),
    ("--sass-metrics", "12.3", "cuptiSassMetricsEnable"),
    ("--counters", "12.6", "cuptiRangeProfilerEnable"),
];

pub fn examine(cupti: anyhow::Result<String>) -> anyhow::Result<String> {
    let path = cupti
        .ok()
        .context("which there are depends on the job's own CUPTI")?;
    let library = ObjectFile::open(Path::new(&path))?;
    let (mut present, mut missing) = (Vec::new(), Vec::new());
    for (flag, release, function) in ENGINES {
        match library.dynamic_symbol(function) {
            Some(_) => present.push(flag),
            None => missing.push(format!("{flag} needs the CUPTI of CUDA {release} or later")),
        }
    }
    ensure!(
        missing.is_empty(),
        "{}; timing does not",
        missing.join("; ")
    );
    Ok(present.join(", "))
}
