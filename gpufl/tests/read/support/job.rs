//! Writes recordings of made-up programs: one thread that feeds the queues of one GPU.

use std::collections::HashMap;
use std::path::Path;

use gpufl_store::*;

pub const US: u64 = 1_000;
pub const MS: u64 = 1_000_000;
pub const SECOND: u64 = 1_000_000_000;
/// 2025-03-01T12:00:00Z.
pub const START: i64 = 1_740_830_400 * SECOND as i64;

/// What a launch costs its thread.
pub const LAUNCH_NS: u64 = 5 * US;
/// From the start of a launch until an idle GPU begins the work.
pub const LATENCY_NS: u64 = 8 * US;
/// Between two operations that were both in the queue.
pub const SWITCH_NS: u64 = US / 2;
/// A launch blocks while its thread is this far ahead.
const QUEUE_NS: i64 = 50 * MS as i64;
const SAMPLE_NS: u64 = MS;

pub fn gpu(number: u32) -> Device {
    Device {
        uuid: format!(
            "GPU-{:08x}-0000-0000-0000-000000000000",
            0xa1b2_c300 + number
        ),
        model: "NVIDIA H100 80GB HBM3".into(),
        compute_major: Some(9),
        compute_minor: Some(0),
        memory_bytes: Some(80 << 30),
        sm_count: Some(132),
        warp_size: Some(32),
        max_threads_per_sm: Some(2048),
        max_blocks_per_sm: Some(32),
        registers_per_sm: Some(65536),
        shared_bytes_per_sm: Some(233_472),
        reserved_shared_bytes_per_block: Some(1024),
        driver_version: Some(13000),
    }
}

/// One recording.
pub struct Host {
    pub writer: Writer,
    name: String,
    start: i64,
    end: i64,
}

impl Host {
    pub fn new(store: &Path, name: &str) -> Self {
        Self::with(store, name, WriterOptions::default(), START)
    }

    pub fn with(store: &Path, name: &str, options: WriterOptions, start: i64) -> Self {
        let writer = Writer::open(
            store,
            Recording::new(name, "record", Timestamp(start)),
            options,
        )
        .unwrap();
        Self {
            writer,
            name: name.into(),
            start,
            end: start,
        }
    }

    /// A process that begins with the recording.
    pub fn job(&mut self, pid: u32, labels: &[(&str, &str)], device: u32) -> Job<'_> {
        let start = self.start;
        let process = Process {
            id: ProcessId::new(&self.name, pid, 0),
            pid,
            name: "python".into(),
            start: Timestamp(start),
            labels: labels
                .iter()
                .map(|(key, value)| ((*key).into(), (*value).into()))
                .collect(),
        };
        Job {
            host: self,
            process,
            device: gpu(device),
            now: start,
            stream: 0,
            blocks: 1056,
            weight: 1.0,
            callers: Vec::new(),
            free_at: [start; 2],
            covered_until: start,
            flushed: start,
            ranges: Vec::new(),
            path: None,
            stacks: HashMap::new(),
            calls: 0,
        }
    }

    pub fn finish(self) {
        self.writer.finish(Timestamp(self.end)).unwrap();
    }
}

/// A program. Each action takes the line of `train.py` that does it.
pub struct Job<'a> {
    pub host: &'a mut Host,
    pub process: Process,
    pub device: Device,
    /// The thread's clock.
    pub now: i64,
    pub stream: usize,
    pub blocks: u32,
    pub weight: f64,
    callers: Vec<Frame>,
    free_at: [i64; 2],
    pub covered_until: i64,
    flushed: i64,
    ranges: Vec<String>,
    path: Option<String>,
    stacks: HashMap<(u32, &'static str), Stack>,
    calls: u32,
}

pub fn python(function: &str, file: &str, line: u32) -> Frame {
    Frame {
        file: Some(file.into()),
        line: Some(line),
        ..Frame::new(FrameKind::Python, function)
    }
}

/// Frames that are written as `[marker]`, `native`, `native@library.so` or `function@package/file.py`.
pub fn frames(names: &[&str]) -> Vec<Frame> {
    let frame = |name: &&str| match name.split_once('@') {
        Some((function, file)) if file.ends_with(".py") => python(
            function,
            &format!("/venv/lib/python3.12/site-packages/{file}"),
            1,
        ),
        Some((function, library)) => Frame {
            module: Some(library.into()),
            ..Frame::new(FrameKind::Native, function)
        },
        None if name.starts_with('[') => Frame::new(FrameKind::Marker, *name),
        None => Frame::new(FrameKind::Native, *name),
    };
    names.iter().map(frame).collect()
}

impl Job<'_> {
    fn stack(&mut self, line: u32, api: &'static str) -> Stack {
        let callers = &self.callers;
        let stack = self.stacks.entry((line, api)).or_insert_with(|| {
            let native = |name| Frame::new(FrameKind::Native, name);
            let root = [
                native("main"),
                Frame::new(FrameKind::Interpreter, "_PyEval_EvalFrameDefault"),
            ];
            let leaf = [
                python(
                    "Module._call_impl",
                    "/venv/lib/python3.12/site-packages/torch/nn/modules/module.py",
                    1775,
                ),
                native("at::native::dispatch(at::Tensor const&)"),
                native(api),
            ];
            // Python goes no deeper than a caller that is native code.
            let in_native = callers
                .last()
                .is_some_and(|frame| frame.kind == FrameKind::Native);
            Stack::new(
                [
                    &root[..],
                    &[python("train", "/app/train.py", line)],
                    callers,
                    &leaf[usize::from(in_native)..],
                ]
                .concat(),
            )
        });
        stack.clone()
    }

    /// Runs `body` with one more frame under the line of `train.py`.
    pub fn call(&mut self, frame: Frame, body: impl FnOnce(&mut Self)) {
        self.under(&[frame], body);
    }

    /// The same with several frames, outermost first.
    pub fn under(&mut self, frames: &[Frame], body: impl FnOnce(&mut Self)) {
        let depth = self.callers.len();
        self.callers.extend_from_slice(frames);
        self.stacks.clear();
        body(self);
        self.callers.truncate(depth);
        self.stacks.clear();
    }

    /// Gives the GPU `ns` of work, and says when it was launched and when it began.
    fn enqueue(&mut self, ns: u64) -> (Option<Timestamp>, Timestamp) {
        let launched = self.now;
        let start =
            (self.free_at[self.stream] + SWITCH_NS as i64).max(launched + LATENCY_NS as i64);
        self.free_at[self.stream] = start + ns as i64;
        self.now = (launched + LAUNCH_NS as i64).max(start - QUEUE_NS);
        self.calls = self.calls.wrapping_add(1);
        (Some(Timestamp(launched)), Timestamp(start))
    }

    pub fn launch(&mut self, line: u32, name: &str, ns: u64) {
        self.launch_as(line, name, ns, |_| {});
    }

    /// Launches a kernel whose row `edit` may change.
    pub fn launch_as(&mut self, line: u32, name: &str, ns: u64, edit: impl FnOnce(&mut Kernel)) {
        let stack = self.stack(line, "cuLaunchKernel");
        self.launch_in(stack, name, ns, edit);
    }

    /// The same from a stack that is given whole.
    pub fn launch_in(&mut self, stack: Stack, name: &str, ns: u64, edit: impl FnOnce(&mut Kernel)) {
        let (launched, start) = self.enqueue(ns);
        let mut kernel = Kernel {
            start,
            duration_ns: Some(ns),
            name,
            mangled_name: name,
            stream: 7 + self.stream as u32,
            attribution: Attribution::Exact,
            weight: self.weight,
            launched,
            tid: Some(self.process.pid),
            correlation_id: self.calls,
            range_path: self.path.as_deref(),
            grid_x: self.blocks,
            grid_y: 1,
            grid_z: 1,
            block_x: 256,
            block_y: 1,
            block_z: 1,
            registers: 40,
            static_shared_bytes: 0,
            dynamic_shared_bytes: 4096,
            local_bytes: 0,
            shared_config_bytes: 65536,
            graph_id: None,
            graph_node_id: None,
            process: &self.process,
            stack: &stack,
            device: &self.device,
        };
        edit(&mut kernel);
        self.host.writer.push(&kernel);
    }

    /// Copies to the GPU, at 50 GB/s from `pinned` memory. From `pageable`, it blocks, at 10 GB/s.
    pub fn upload(&mut self, line: u32, bytes: u64, source: &str) {
        const API: &str = "cuMemcpyHtoDAsync";
        let ns = bytes / if source == "pinned" { 50 } else { 10 };
        let (stack, (launched, start)) = (self.stack(line, API), self.enqueue(ns));
        self.host.writer.push(&Transfer {
            start,
            duration_ns: Some(ns),
            direction: "host_to_device",
            bytes,
            source,
            destination: "device",
            stream: 7 + self.stream as u32,
            attribution: Attribution::Exact,
            weight: 1.0,
            launched,
            tid: Some(self.process.pid),
            correlation_id: self.calls,
            range_path: self.path.as_deref(),
            graph_id: None,
            graph_node_id: None,
            process: &self.process,
            stack: &stack,
            device: &self.device,
            peer: None,
        });
        if source == "pageable" {
            self.wait_in(line, API);
        }
    }

    pub fn wait(&mut self, line: u32) {
        self.wait_in(line, "cuStreamSynchronize");
    }

    fn wait_in(&mut self, line: u32, api: &'static str) {
        let (stack, start) = (self.stack(line, api), self.now);
        self.now = self.done() + 4 * US as i64;
        self.host.writer.push(&Wait {
            start: Timestamp(start),
            duration_ns: (self.now - start) as u64,
            api,
            tid: self.process.pid,
            correlation_id: None,
            range_path: self.path.as_deref(),
            weight: 1.0,
            process: &self.process,
            stack: &stack,
        });
    }

    pub fn allocate(&mut self, line: u32, bytes: u64) {
        self.memory_call(line, "cuMemAlloc", Some(bytes));
    }

    pub fn memory_call(&mut self, line: u32, api: &'static str, bytes: Option<u64>) {
        let stack = self.stack(line, api);
        self.host.writer.push(&Allocation {
            start: Timestamp(self.now),
            duration_ns: 20 * US,
            api,
            freed: api == "cuMemFree",
            address: Bits(0x7f00_0000_0000),
            bytes,
            memory: "device",
            tid: self.process.pid,
            range_path: self.path.as_deref(),
            weight: self.weight,
            process: &self.process,
            stack: &stack,
        });
        self.sleep(20 * US);
    }

    /// Spends `ns` off the CPU.
    pub fn sleep(&mut self, ns: u64) {
        self.now += ns as i64;
    }

    /// A CPU sample, `offset` from now.
    pub fn sample(&mut self, line: u32, offset: u64, period_ns: u64) {
        let stack = self.stack(line, "memcpy");
        self.host.writer.push(&CpuSample {
            time: Timestamp(self.now + offset as i64),
            period_ns,
            tid: self.process.pid,
            range_path: self.path.as_deref(),
            weight: 1.0,
            process: &self.process,
            stack: &stack,
        });
    }

    /// Spends `ns` on the CPU, with a sample in the middle of each millisecond.
    pub fn compute(&mut self, line: u32, ns: u64) {
        for offset in (SAMPLE_NS / 2..ns).step_by(SAMPLE_NS as usize) {
            self.sample(line, offset, SAMPLE_NS);
        }
        self.sleep(ns);
    }

    pub fn range(&mut self, name: &str, body: impl FnOnce(&mut Self)) {
        let path = |ranges: &[String]| {
            ranges
                .first()
                .map(|_| range_path(ranges.iter().map(|name| ("", name.as_str()))))
        };
        let start = self.now;
        self.ranges.push(name.into());
        self.path = path(&self.ranges);
        self.sleep(100);
        body(self);
        self.sleep(100);
        self.ranges.pop();
        self.path = path(&self.ranges);
        self.host.writer.push(&Range {
            start: Timestamp(start),
            duration_ns: (self.now - start) as u64,
            name,
            domain: None,
            kind: "push_pop",
            tid: self.process.pid,
            end_tid: self.process.pid,
            depth: self.ranges.len() as u32,
            category: None,
            category_name: None,
            color: None,
            payload_unsigned: None,
            payload_signed: None,
            payload_float: None,
            process: &self.process,
        });
    }

    /// A reading of the GPU. It runs at 60% of its clock if there is a reason.
    pub fn measure(&mut self, watts: f64, memory_bytes: u64, throttle_reasons: &str) {
        self.read_meters(watts, memory_bytes, throttle_reasons, None, None);
    }

    /// A reading that lists this many processes which the recording does not know.
    pub fn count_strangers(&mut self, count: u32) {
        self.read_meters(100.0, 0, "", Some(count), None);
    }

    /// A reading in which the GPU's memory was in use for this share of the time.
    pub fn measure_traffic(&mut self, percent: u32) {
        self.read_meters(100.0, 0, "", None, Some(percent));
    }

    fn read_meters(
        &mut self,
        watts: f64,
        memory_bytes: u64,
        throttle_reasons: &str,
        other_processes: Option<u32>,
        memory_utilization_percent: Option<u32>,
    ) {
        self.host.writer.push(&DeviceMetric {
            time: Timestamp(self.now),
            gpu_utilization_percent: Some(100),
            memory_utilization_percent,
            memory_used_bytes: Some(memory_bytes),
            power_watts: Some(watts),
            power_limit_watts: Some(700.0),
            energy_joules: None,
            temperature_celsius: Some(61),
            sm_clock_mhz: Some(if throttle_reasons.is_empty() {
                1980
            } else {
                1188
            }),
            max_sm_clock_mhz: Some(1980),
            memory_clock_mhz: None,
            throttle_reasons: Some(throttle_reasons),
            ecc_corrected: None,
            ecc_uncorrected: None,
            pcie_rx_bytes_per_second: None,
            pcie_tx_bytes_per_second: None,
            nvlink_rx_bytes: None,
            nvlink_tx_bytes: None,
            other_processes,
            activity_ns: None,
            sm_active_percent: None,
            sm_occupancy_percent: None,
            tensor_active_percent: None,
            memory_bandwidth_percent: None,
            parent_uuid: None,
            device: &self.device,
        });
    }

    /// When the thread and the GPU have both finished what they were given.
    pub fn done(&self) -> i64 {
        self.now.max(self.free_at[0]).max(self.free_at[1])
    }

    /// Records that the process has been in `state` since the last such row.
    pub fn cover(&mut self, state: &str, detail: Option<&str>) {
        let start = std::mem::replace(&mut self.covered_until, self.now);
        let duration_ns = (self.now - start) as u64;
        self.host.writer.push(&Coverage {
            start: Timestamp(start),
            duration_ns,
            state,
            detail,
            process: &self.process,
        });
        self.host.end = self.host.end.max(self.now);
    }

    pub fn flush(&mut self) {
        self.flushed = self.now;
        self.host.writer.flush(Timestamp(self.now)).unwrap();
    }

    pub fn flush_each_second(&mut self) {
        if self.now - self.flushed >= SECOND as i64 {
            self.flush();
        }
    }

    pub fn exit(mut self) {
        self.now = self.done();
        self.cover("traced", None);
    }
}
