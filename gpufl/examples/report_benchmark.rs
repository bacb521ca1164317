//! Times `gpufl report` over stores of made-up kernels.
//!
//! `taskset -c 0,1 cargo run --release --example report_benchmark`

#[allow(dead_code)]
#[path = "../tests/read/support/job.rs"]
mod job;

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;
use std::{env, fs};

use clap::Parser;
use gpufl_query::{Selection, Source, View};
use gpufl_report::Screen;
use gpufl_report::report::{self, Format, Settings};
use gpufl_store::WriterOptions;

use self::job::{Host, START};

/// A step launches this many kernels, each from its own line, as a model of some dozen layers does.
const SITES: u64 = 1000;
const KERNEL_NAMES: u64 = 200;

/// Times `gpufl report` over stores of made-up kernels
#[derive(Parser)]
struct Arguments {
    /// The sizes of the stores, in millions of kernels
    #[arg(default_values_t = [10, 100])]
    millions: Vec<u64>,
    /// Keep the stores here, and use those that are here already
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
    /// Time the HTML report instead, and leave it beside each store
    #[arg(long, requires = "keep")]
    html: bool,
    /// Measure one store in this process, whose peak memory is then the report's
    #[arg(long, hide = true)]
    measure: Option<PathBuf>,
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments = Arguments::parse();
    if let Some(store) = arguments.measure {
        let kernels = arguments.millions[0] * 1_000_000;
        return measure(&store, kernels, arguments.html);
    }
    let scratch = tempfile::tempdir()?;
    println!("{} cores", std::thread::available_parallelism()?);
    for millions in arguments.millions {
        let store = arguments
            .keep
            .as_deref()
            .unwrap_or(scratch.path())
            .join(format!("{millions}m"));
        if !store.exists() {
            eprintln!("Writing {millions} million kernels");
            write(&store, millions * 1_000_000);
        }
        let mut child = Command::new(env::current_exe()?);
        if arguments.html {
            child.arg("--html").arg("--keep").arg(&store);
        }
        if !child
            .arg(millions.to_string())
            .arg("--measure")
            .arg(&store)
            .status()?
            .success()
        {
            return Err("the report failed".into());
        }
    }
    Ok(())
}

/// A training loop with uneven durations, a gap after each kernel, and two streams that overlap.
fn write(store: &Path, kernels: u64) {
    let names = Vec::from_iter((0..KERNEL_NAMES).map(|n| {
        format!("void at::native::elementwise_kernel<128, 4, at::native::Functor{n}<c10::BFloat16> >(int)")
    }));
    let mut host = Host::with(store, "node1", WriterOptions::default(), START);
    let mut job = host.job(100, &[], 0);
    let mut random = 1u64;
    for _ in 0..kernels / SITES {
        job.range("step", |job| {
            job.upload(10, 1 << 20, "pinned");
            for site in 0..SITES {
                random = random
                    .wrapping_mul(6364136223846793005)
                    .wrapping_add(1442695040888963407);
                let usual_ns = 2000 + site * 37 % 40_000;
                job.stream = usize::from(site % 16 == 0);
                job.blocks = 64 << (site % 7);
                job.launch(
                    100 + site as u32,
                    &names[(site % KERNEL_NAMES) as usize],
                    usual_ns + (random >> 33) % (usual_ns / 4),
                );
            }
            job.wait(20);
            job.compute(21, 1_000_000);
        });
        job.flush_each_second();
    }
    job.exit();
    host.finish();
}

fn measure(store: &Path, kernels: u64, html: bool) -> Result<(), Box<dyn Error>> {
    let settings = Settings {
        format: if html { Format::Html } else { Format::Json },
        rows: None,
        frames: View::Default,
        group_by: Vec::new(),
        source: None,
        screen: Screen::of(Some(std::io::stdout())),
    };
    let began = Instant::now();
    let source = Source::open(&[store.into()], &Selection::default())?;
    let text = report::render(source, &settings)?;
    let seconds = began.elapsed().as_secs_f64();

    let status = fs::read_to_string("/proc/self/status")?;
    let peak = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))
        .ok_or("no VmHWM")?;
    let peak_mb = peak.trim_end_matches("kB").trim().parse::<f64>()? * 1024.0 / 1e6;
    if html {
        fs::write(store.with_extension("html"), text)?;
    } else {
        let report: serde_json::Value = serde_json::from_str(&text)?;
        let counted = &report["totals"]["kernel_count"];
        if *counted != kernels {
            return Err(format!("the report counts {counted} of {kernels} kernels").into());
        }
    }
    let each_ns = seconds * 1e9 / kernels as f64;
    println!(
        "{kernels:>11} kernels: {seconds:6.2} s, {each_ns:4.0} ns each, {peak_mb:4.0} MB at most"
    );
    Ok(())
}
