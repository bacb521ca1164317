//! Recordings to send, and their profiles as `gpufl-query` reads them from the raw events.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use gpufl_proto::pprof;
use gpufl_store::*;

/// Values by `TYPE;FRAME;FRAME...`, where a frame reads `name file:line`.
pub type Folded = BTreeMap<String, u64>;

pub fn add(
    folded: &mut Folded,
    profile_type: &str,
    frames: impl Iterator<Item = String>,
    value: u64,
) {
    let key = std::iter::once(profile_type.replace('-', "_"))
        .chain(frames)
        .collect::<Vec<_>>()
        .join(";");
    *folded.entry(key).or_default() += value;
}

pub fn add_pprof(folded: &mut Folded, profile_type: &str, profile: &pprof::Profile) {
    let text = |index: i64| &profile.string_table[index as usize];
    let locations: BTreeMap<_, _> = profile
        .location
        .iter()
        .map(|location| (location.id, location))
        .collect();
    let functions: BTreeMap<_, _> = profile
        .function
        .iter()
        .map(|function| (function.id, function))
        .collect();
    for sample in &profile.sample {
        let frames = sample.location_id.iter().rev().map(|id| {
            let line = locations[id].line[0];
            let function = functions[&line.function_id];
            format!(
                "{} {}:{}",
                text(function.name),
                text(function.filename),
                line.line
            )
        });
        add(folded, profile_type, frames, sample.value[0] as u64);
    }
}

/// The profiles of these types, under the `key=value` conditions `matches`.
pub fn expected_of(store: &Path, types: &[ProfileType], matches: &[String]) -> Folded {
    let mut folded = Folded::new();
    for &profile_type in types {
        let mut query = gpufl_query::Query::new(profile_type);
        query.selection.matches = matches
            .iter()
            .map(|condition| condition.parse().unwrap())
            .collect();
        for sample in gpufl_query::profile(&[store.into()], &query)
            .unwrap()
            .samples
        {
            let frames = sample.stack.frames().iter().map(|frame| {
                format!(
                    "{} {}:{}",
                    frame.function,
                    frame.file.as_deref().unwrap_or_default(),
                    frame.line.unwrap_or(0)
                )
            });
            let bare = |name: &str| format!("{name} :0");
            let frames = [bare(&sample.process)]
                .into_iter()
                .chain(frames)
                .chain(sample.operation.as_deref().map(bare));
            add(&mut folded, profile_type.name(), frames, sample.value);
        }
    }
    folded
}

/// The types that the store derives.
pub const TYPES: [ProfileType; 6] = {
    use ProfileType::*;
    [
        GpuTime,
        Launches,
        SyncWait,
        TransferBytes,
        AllocBytes,
        CpuTime,
    ]
};

pub fn expected(store: &Path) -> Folded {
    let folded = expected_of(store, &TYPES, &[]);
    assert!(!folded.is_empty());
    folded
}

/// Every row of `table`, as text, in a fixed order.
pub fn rows(store: &Path, table: Table) -> Vec<String> {
    let mut rows = Vec::new();
    for batch in Store::unchecked(&[store])
        .scan(table)
        .batches()
        .unwrap()
        .map(Result::unwrap)
    {
        // Without a database of time zones, Arrow can show a time only as a number.
        let plain = |column: &_| arrow_cast::cast(column, &arrow_schema::DataType::Int64).unwrap();
        let columns = batch
            .columns()
            .iter()
            .map(|column| match column.data_type().is_temporal() {
                true => plain(column),
                false => column.clone(),
            });
        let columns: Vec<_> = columns.collect();
        let text = |row| {
            columns
                .iter()
                .map(|column| arrow_cast::display::array_value_to_string(column, row).unwrap())
                .collect::<Vec<_>>()
        };
        rows.extend((0..batch.num_rows()).map(|row| text(row).join("|")));
    }
    rows.sort();
    rows
}

fn process(rank: u32, start: Timestamp) -> Process {
    let labels = [
        ("service_name", "train"),
        ("rank", &rank.to_string()),
        ("app.kubernetes.io/part-of", "llm"),
    ];
    Process {
        id: ProcessId::new("boot", 100 + rank, 0),
        pid: 100 + rank,
        name: "python".into(),
        start,
        labels: labels.map(|(key, value)| (key.into(), value.into())).into(),
    }
}

/// A job of two ranks, with a clock of its own that starts half an hour ago.
pub struct Job {
    pub writer: Writer,
    pub now: Timestamp,
    processes: Vec<Process>,
    device: Device,
}

impl Job {
    pub fn start(store: &Path, options: WriterOptions) -> Self {
        Self::start_at(
            Timestamp::now().before(Duration::from_secs(1800)),
            store,
            options,
        )
    }

    pub fn start_at(time: Timestamp, store: &Path, options: WriterOptions) -> Self {
        // Not across midnight, so that the number of files is the same on every run.
        let minutes = Duration::from_secs(600);
        let time = if time.after(minutes).date() == time.date() {
            time
        } else {
            time.before(minutes)
        };
        let now = Timestamp(time.0 - time.0 % AGGREGATE_INTERVAL.as_nanos() as i64);
        Self {
            writer: Writer::open(store, Recording::new("node-1", "agent", now), options).unwrap(),
            now,
            processes: vec![process(0, now), process(1, now)],
            device: Device {
                uuid: "GPU-1".into(),
                model: "NVIDIA H200".into(),
                ..Device::default()
            },
        }
    }

    pub fn with_ranks(mut self, ranks: u32) -> Self {
        self.processes = Vec::from_iter((0..ranks).map(|rank| process(rank, self.now)));
        self
    }

    pub fn relabel_rank(&mut self, index: usize, rank: &str) {
        (self.processes[index].labels).insert("rank".into(), rank.into());
        self.writer.note_new_labels();
    }

    /// Records an interval: in each rank, `kernels` distinct kernels and one event of each other kind.
    pub fn step(&mut self, kernels: u32) -> &mut Self {
        let stack = |line| {
            Stack::new([
                Frame {
                    file: Some("train.py".into()),
                    line: Some(line),
                    ..Frame::new(FrameKind::Python, "Block.forward")
                },
                Frame::new(FrameKind::Interpreter, "_PyEval_EvalFrameDefault"),
                Frame {
                    module: Some("libtorch.so".into()),
                    ..Frame::new(FrameKind::Native, "at::add<float>(int)")
                },
                Frame::new(FrameKind::Native, "cuLaunchKernel"),
            ])
        };
        let (start, device, writer) = (self.now, &self.device, &mut self.writer);
        let (api, tid, range_path, weight, attribution) =
            ("cu", 1, Some("step"), 1.0, Attribution::Exact);
        for process in &self.processes {
            for n in 0..kernels {
                writer.push(&Kernel {
                    start,
                    duration_ns: Some(u64::from(1000 + n + process.pid)),
                    name: &format!("void gemm<float, {n}>(float*)"),
                    mangled_name: "_Z4gemm",
                    stream: 7,
                    attribution,
                    weight,
                    launched: None,
                    tid: None,
                    correlation_id: n,
                    range_path,
                    grid_x: 1,
                    grid_y: 1,
                    grid_z: 1,
                    block_x: 32,
                    block_y: 1,
                    block_z: 1,
                    registers: 8,
                    static_shared_bytes: 0,
                    dynamic_shared_bytes: 0,
                    local_bytes: 0,
                    shared_config_bytes: 0,
                    graph_id: None,
                    graph_node_id: None,
                    process,
                    stack: &stack(10 + n % 3),
                    device,
                });
            }
            let stack = &stack(20);
            writer.push(&Transfer {
                start,
                duration_ns: Some(200),
                direction: "host_to_device",
                bytes: 4096,
                source: "pinned",
                destination: "device",
                stream: 7,
                attribution,
                weight,
                launched: None,
                tid: None,
                correlation_id: 0,
                range_path,
                graph_id: None,
                graph_node_id: None,
                process,
                stack,
                device,
                peer: None,
            });
            writer.push(&Wait {
                start,
                duration_ns: 77,
                api,
                tid,
                correlation_id: None,
                range_path,
                weight,
                process,
                stack,
            });
            writer.push(&Allocation {
                start,
                duration_ns: 1,
                api,
                freed: false,
                address: Bits(1),
                bytes: Some(512),
                memory: "device",
                tid,
                range_path,
                weight,
                process,
                stack,
            });
            writer.push(&CpuSample {
                time: start,
                period_ns: 9,
                tid,
                range_path,
                weight,
                process,
                stack,
            });
        }
        self.now = start.after(2 * AGGREGATE_INTERVAL);
        writer.flush(self.now).unwrap();
        self
    }

    pub fn finish(self) {
        self.writer.finish(self.now).unwrap();
    }
}

/// A finished recording of `steps` intervals, each of which makes twelve profiles.
pub fn finished(steps: u32, kernels: u32) -> tempfile::TempDir {
    finished_with_ranks(2, steps, kernels)
}

/// The same with six profiles for each of `ranks`.
pub fn finished_with_ranks(ranks: u32, steps: u32, kernels: u32) -> tempfile::TempDir {
    let store = super::scratch();
    let mut job = Job::start(store.path(), WriterOptions::default()).with_ranks(ranks);
    for _ in 0..steps {
        job.step(kernels);
    }
    job.finish();
    store
}

/// The recording from a real GPU, where a cursor can be kept.
pub fn copy_of_fixture() -> tempfile::TempDir {
    let (copy, fixture) = (
        super::scratch(),
        super::source("../tests/fixtures/training/."),
    );
    let mut cp = std::process::Command::new("cp");
    super::expect(true, cp.arg("-r").arg(fixture).arg(copy.path()));
    copy
}
