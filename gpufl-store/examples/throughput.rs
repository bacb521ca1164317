//! Measures writing and scanning: `cargo run --release -p gpufl-store --example throughput -- DIR ROWS`.
//!
//! The rows imitate a training loop: a step of 600 launches of 80 kernels from 150 stacks, with
//! random jitter in every time.

use std::error::Error;
use std::time::Duration;

use gpufl_store::*;
use nix::sys::resource::{UsageWho, getrusage};
use nix::time::{ClockId, clock_gettime};
use xxhash_rust::xxh3::xxh3_64_with_seed;

const STEP: u64 = 600;

fn random(n: u64, seed: u64) -> u64 {
    xxh3_64_with_seed(&n.to_le_bytes(), seed)
}

fn cpu_time() -> nix::Result<Duration> {
    clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID).map(Duration::from)
}

fn write(directory: &str, rows: u64) -> Result<(), Box<dyn Error>> {
    let mut now = Timestamp::now();
    let options = WriterOptions {
        create_new: true,
        ..WriterOptions::default()
    };
    let mut writer = Writer::open(directory, Recording::new("node-1", "record", now), options)?;
    let id = ProcessId::new("node-1", 1, 0);
    let process = Process {
        id,
        pid: 1,
        name: "python".into(),
        start: now,
        labels: Labels::new(),
    };
    let device = Device {
        uuid: format!("GPU-{:036}", 1),
        ..Device::default()
    };
    let names: Vec<_> = (0..80)
        .map(|n| format!("{}{n}", "at::native::kernel<".repeat(n % 24 + 1)))
        .collect();
    let frame = |n: u64| Frame::new(FrameKind::Native, format!("function_{n}"));
    let stacks: Vec<_> = (0..150)
        .map(|n| Stack::new(Vec::from_iter((n..n + 50).map(frame))))
        .collect();
    let (mut launched, mut flushed) = (now, now);
    for n in 0..rows {
        let site = random(n % STEP, 1) % 150;
        let (name, shape) = (&names[site as usize % 80], random(site, 2) as u32);
        let duration = 2000 + random(site, 3) % 30_000;
        let duration = duration + random(n, 4) % (duration / 20);
        launched.0 += (8000 + random(site, 5) % 8000 + random(n, 6) % 2000) as i64;
        now = Timestamp(now.0.max(launched.0 + 4000) + 1000 + (random(n, 7) % 500) as i64);
        writer.push(&Kernel {
            start: now,
            duration_ns: Some(duration),
            name,
            mangled_name: name,
            stream: 7,
            attribution: Attribution::Exact,
            weight: 1.0,
            launched: Some(launched),
            tid: Some(1 + u32::from(n % STEP > 200)),
            correlation_id: (n * 3) as u32,
            range_path: Some(if n % STEP > 200 {
                "step > backward"
            } else {
                "step > forward"
            }),
            grid_x: shape % 4096,
            grid_y: 1 + shape % 3,
            grid_z: 1,
            block_x: 128 << (shape % 2),
            block_y: 1,
            block_z: 1,
            registers: 16 + shape % 200,
            static_shared_bytes: shape % 5 * 1024,
            dynamic_shared_bytes: shape % 7 * 8192,
            local_bytes: 0,
            shared_config_bytes: shape % 4 * 32768,
            graph_id: None,
            graph_node_id: None,
            process: &process,
            stack: &stacks[site as usize],
            device: &device,
        });
        now.0 += duration as i64;
        if now >= flushed.after(Duration::from_secs(1)) {
            writer.flush(now)?;
            flushed = now;
        }
    }
    Ok(writer.finish(now)?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [directory, rows] = &arguments[..] else {
        return Err("give a new directory and a number of rows".into());
    };
    let rows: u64 = rows.parse()?;
    let rate = |time: Duration| rows as f64 / time.as_secs_f64() / 1e6;
    write(directory, rows)?;
    let written = cpu_time()?;
    let peak_mb = getrusage(UsageWho::RUSAGE_SELF)?.max_rss() / 1024;
    println!(
        "write: {:.2} million rows per CPU second, at most {peak_mb} MB",
        rate(written)
    );

    let scan = Store::open(&[directory])?.scan(Table::Kernels);
    let scan = scan.columns(&[
        "start",
        "duration_ns",
        "name",
        "stack_id",
        "process_id",
        "weight",
    ]);
    let bytes: u64 = scan.parts()?.iter().map(Part::bytes).sum();
    println!("disk: {:.1} bytes per kernel", bytes as f64 / rows as f64);
    let read: usize = scan
        .batches()?
        .map(|batch| Ok(batch?.num_rows()))
        .sum::<Result<_>>()?;
    println!(
        "scan of {read} rows, six columns: {:.1} million per CPU second",
        rate(cpu_time()? - written)
    );
    Ok(())
}
