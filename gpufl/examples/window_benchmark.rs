//! Times `gpufl report` on the same 14 s, in a store that has only those and in larger ones.
//!
//! `cargo build --release && cargo run --release --example window_benchmark -- target/release/gpufl`

#[allow(dead_code)]
#[path = "../tests/read/support/job.rs"]
mod job;

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use clap::Parser;
use gpufl_store::{Timestamp, WriterOptions};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use self::job::{Host, MS, SECOND, START, US};

const WINDOW: i64 = 14 * SECOND as i64;
const HOUR: i64 = 3600 * SECOND as i64;
const SITES: u32 = 500;
const RUNS: usize = 5;

/// Times `gpufl report` on the same 14 s, in stores of several sizes and shapes
#[derive(Parser)]
struct Arguments {
    /// The binaries to time
    #[arg(required = true)]
    gpufl: Vec<PathBuf>,
    /// How many times as large the other stores are
    #[arg(long, default_value_t = 100)]
    times: i64,
    /// Keep the stores here, and use those that are here already
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
}

/// A host, a start and a length.
type Recording = (i64, i64, i64);

fn main() -> Result<(), Box<dyn Error>> {
    let Arguments { gpufl, times, keep } = Arguments::parse();
    let scratch = tempfile::tempdir()?;
    let around = || (0..times).map(|n| n - times / 2);
    let shapes: [(&str, Vec<Recording>); 4] = [
        ("alone", vec![(0, START, WINDOW)]),
        (
            "longer",
            vec![(0, START - times / 2 * WINDOW, times * WINDOW)],
        ),
        (
            "more-recordings",
            Vec::from_iter(around().map(|n| (0, START + n * HOUR, WINDOW))),
        ),
        (
            "more-hosts",
            Vec::from_iter(around().map(|n| (n, START, WINDOW))),
        ),
    ];
    for (name, recordings) in shapes {
        let store = keep.as_deref().unwrap_or(scratch.path()).join(name);
        if !store.exists() {
            recordings.into_iter().for_each(|it| write(&store, it));
        }
        for gpufl in &gpufl {
            let mut runs = (0..RUNS)
                .map(|_| report(gpufl, &store))
                .collect::<Result<Vec<_>, _>>()?;
            runs.sort();
            let (cpu, kernels) = runs[RUNS / 2];
            println!(
                "{name:16} {cpu:10.0?} of CPU for {kernels} kernels, {}",
                gpufl.display()
            );
        }
    }
    Ok(())
}

fn write(store: &Path, (host, start, length): Recording) {
    let mut host = Host::with(
        store,
        &format!("node{host}"),
        WriterOptions::default(),
        start,
    );
    let mut job = host.job(100, &[], 0);
    while job.now < start + length {
        for site in 0..SITES {
            job.launch(100 + site, "gemm", (100 + u64::from(site)) * US);
        }
        job.wait(20);
        job.compute(21, 25 * MS);
        job.cover("traced", None);
        job.flush_each_second();
    }
    host.finish();
}

/// The CPU time of one report, which other load disturbs less than its wall time, and its kernels.
fn report(gpufl: &Path, store: &Path) -> Result<(Duration, u64), Box<dyn Error>> {
    let cpu = || {
        let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
        let micros = (usage.user_time() + usage.system_time()).num_microseconds();
        nix::Result::Ok(Duration::from_micros(micros as u64))
    };
    let [since, until] = [START, START + WINDOW].map(|time| Timestamp(time).to_string());
    let before = cpu()?;
    let output = Command::new(gpufl)
        .arg("report")
        .arg(store)
        .args([
            "--format=json",
            "--match=host=node0",
            "--since",
            &since,
            "--until",
            &until,
        ])
        .output()?;
    let spent = cpu()? - before;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into());
    }
    let report: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    Ok((
        spent,
        report["totals"]["kernel_count"]
            .as_u64()
            .ok_or("no kernels")?,
    ))
}
