//! Tests of the whole store. They are inside the crate for the sake of [`crate::fault`].

mod crashes;
mod files;
mod other_readers;
pub mod properties;
mod reference;
mod removal;
mod replica;
mod retention;
mod rows;
#[cfg(target_os = "linux")]
mod small_disk;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use crate::*;

const SECOND: i64 = 1_000_000_000;
const DAY: i64 = 86_400 * SECOND;
/// 2026-01-01T00:00:00Z.
const NEW_YEAR: i64 = 1_767_225_600 * SECOND;

fn at(seconds: i64) -> Timestamp {
    Timestamp(NEW_YEAR + seconds * SECOND)
}

/// The lookups that test rows use.
struct Fixture {
    process: Process,
    device: Device,
    stacks: Vec<Stack>,
}

const NAMES: [&str; 3] = ["gemm<float, 4>", "relu", "söft\nmax"];

impl Fixture {
    fn new() -> Self {
        let python = |line| Frame {
            file: Some("train.py".into()),
            line: Some(line),
            ..Frame::new(FrameKind::Python, "Block.forward")
        };
        let launch = Frame {
            module: Some("libcuda.so.1".into()),
            inlined: true,
            ..Frame::new(FrameKind::Native, "cuLaunchKernel")
        };
        let labels = [("rank", "3"), ("team", "vision")];
        Self {
            process: Process {
                id: ProcessId::new("boot", 42, 7),
                pid: 42,
                name: "python".into(),
                start: at(-5),
                labels: labels.map(|(key, value)| (key.into(), value.into())).into(),
            },
            device: Device {
                uuid: "GPU-1".into(),
                model: "H200".into(),
                sm_count: Some(132),
                ..Device::default()
            },
            stacks: (1..=7)
                .map(|line| Stack::new([python(line), launch.clone()]))
                .collect(),
        }
    }

    /// The kernel numbered `n`, which is its correlation id. It lasts `1000 + n` ns.
    fn kernel(&self, n: u32, start: Timestamp) -> Kernel<'_> {
        Kernel {
            start,
            duration_ns: Some(1000 + u64::from(n)),
            name: NAMES[n as usize % NAMES.len()],
            mangled_name: "_Z1k",
            stream: 7,
            attribution: Attribution::Exact,
            weight: 1.0,
            launched: Some(Timestamp(start.0.saturating_sub(5000))),
            tid: Some(43),
            correlation_id: n,
            range_path: n.is_multiple_of(2).then_some("step > forward"),
            grid_x: 1,
            grid_y: 2,
            grid_z: 3,
            block_x: 128,
            block_y: 1,
            block_z: 1,
            registers: 32,
            static_shared_bytes: 0,
            dynamic_shared_bytes: 0,
            local_bytes: 0,
            shared_config_bytes: 0,
            graph_id: None,
            graph_node_id: None,
            process: &self.process,
            stack: &self.stacks[n as usize % self.stacks.len()],
            device: &self.device,
        }
    }
}

fn writer_with(directory: &Path, now: Timestamp, options: WriterOptions) -> Writer {
    Writer::open(directory, Recording::new("node-1", "agent", now), options).unwrap()
}

fn writer(directory: &Path, now: Timestamp) -> Writer {
    writer_with(directory, now, WriterOptions::default())
}

/// Every append fills a segment.
fn tiny_segments() -> WriterOptions {
    WriterOptions {
        segment_bytes: 1,
        ..WriterOptions::default()
    }
}

/// Writes a finished recording of the kernels `numbers`, one a second from `start`.
fn record(directory: &Path, start: Timestamp, numbers: std::ops::Range<u32>) {
    let (fixture, mut writer) = (Fixture::new(), writer(directory, start));
    for (n, second) in numbers.zip(0..) {
        writer.push(&fixture.kernel(n, Timestamp(start.0 + second * SECOND)));
    }
    writer.finish(start).unwrap();
}

fn open(directory: &Path) -> Store {
    Store::unchecked(&[directory])
}

fn each<T>(scan: Scan, value: impl Fn(&RecordBatch, usize) -> T) -> Vec<T> {
    let batches = scan.batches().unwrap().map(Result::unwrap);
    batches
        .flat_map(|batch| {
            (0..batch.num_rows())
                .map(|row| value(&batch, row))
                .collect::<Vec<_>>()
        })
        .collect()
}

fn scan_numbers(scan: Scan) -> Vec<u32> {
    let number = |batch: &RecordBatch, row| KernelColumns::new(batch).correlation_id.get(row);
    let mut numbers = each(scan.columns(&["correlation_id"]), number);
    numbers.sort_unstable();
    numbers
}

/// The numbers of the stored kernels, in order.
fn numbers(store: &Store) -> Vec<u32> {
    scan_numbers(store.scan(Table::Kernels))
}

/// Count and value by profile type.
fn totals(store: &Store) -> BTreeMap<String, (u64, u64)> {
    let mut totals = BTreeMap::<_, (u64, u64)>::new();
    for (profile_type, count, value) in each(store.scan(Table::Aggregates), |batch, row| {
        let c = AggregateColumns::new(batch);
        (
            c.profile_type.get(row).to_owned(),
            c.count.get(row),
            c.value.get(row),
        )
    }) {
        let total = totals.entry(profile_type).or_default();
        *total = (total.0 + count, total.1 + value);
    }
    totals
}

/// How many rows of `table` the store says that it lost.
fn lost(store: &Store, table: Table) -> u64 {
    let counts = each(store.scan(Table::Losses), |batch, row| {
        let c = LossColumns::new(batch);
        c.count.get(row) * u64::from(c.detail.get(row) == Some(table.name()))
    });
    counts.iter().sum()
}

fn assert_aggregates_match(store: &Store, numbers: &[u32]) {
    let time = numbers.iter().map(|&n| 1000 + u64::from(n)).sum();
    let stored = totals(store).get("gpu-time").copied().unwrap_or_default();
    assert_eq!(stored, (numbers.len() as u64, time));
}

/// Every kernel and aggregate finds its stack, process and device in its own recording and date.
fn assert_joinable(store: &Store) {
    let keys = |table: Table, column: &str| {
        let mut keys = HashSet::new();
        for part in store.scan(table).columns(&[column]).parts().unwrap() {
            let segment = part.segment();
            for batch in part.batches().map(Result::unwrap) {
                let c = KernelColumns::new(&batch);
                keys.extend((0..batch.num_rows()).map(|row| {
                    let id = match column {
                        "stack_id" => c.stack_id.get(row).0.to_string(),
                        "process_id" => c.process_id.get(row).0.to_string(),
                        _ => c.device_uuid.get(row).to_owned(),
                    };
                    (segment.date, segment.recording, id)
                }));
            }
        }
        keys
    };
    let lookups = [
        (Table::Stacks, "stack_id"),
        (Table::Processes, "process_id"),
        (Table::Devices, "device_uuid"),
    ];
    for (lookup, column) in lookups {
        for table in [Table::Kernels, Table::Aggregates] {
            assert!(
                keys(table, column).is_subset(&keys(lookup, column)),
                "{table}.{column} dangles"
            );
        }
    }
}

/// Every file under `directory`.
fn files(directory: &Path) -> Vec<PathBuf> {
    let Ok(entries) = std::fs::read_dir(directory) else {
        return Vec::new();
    };
    let paths = entries.map(|entry| entry.unwrap().path());
    let mut files: Vec<_> = paths
        .flat_map(|path| {
            if path.is_dir() {
                files(&path)
            } else {
                vec![path]
            }
        })
        .collect();
    files.sort();
    files
}

fn assert_only_parquet(directory: &Path) {
    for file in files(directory) {
        assert_eq!(
            file.extension().unwrap(),
            "parquet",
            "{} was left",
            file.display()
        );
    }
}

/// Tests sync thousands of files, which is free in memory.
fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm")
        .or_else(|_| tempfile::tempdir())
        .unwrap()
}

/// Between fork and exec a child shares every lock, which makes a dropped writer look alive.
pub(crate) fn fork_lock() -> std::sync::MutexGuard<'static, ()> {
    static LOCK: std::sync::Mutex<()> = std::sync::Mutex::new(());
    LOCK.lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
