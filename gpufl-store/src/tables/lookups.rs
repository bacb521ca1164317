//! The tables that give ids their meaning, and their conversions to and from [`crate::lookup`].

use crate::{Device, Frame, Labels, Process, ProcessId, Recording, Stack, StackId, Timestamp};

table! {
    /// A CPU stack.
    Stacks: pub(crate) struct StackRow<'a>, StackColumns {
        /// The hash of its frames.
        stack_id: StackId,
        /// From root to leaf.
        frames: &'a [Frame],
    }
}

impl<'a> From<&'a Stack> for StackRow<'a> {
    fn from(stack: &'a Stack) -> Self {
        Self {
            stack_id: stack.id,
            frames: &stack.frames,
        }
    }
}

impl StackColumns<'_> {
    /// The stack in `row`.
    pub fn get(&self, row: usize) -> Stack {
        Stack {
            id: self.stack_id.get(row),
            frames: self.frames.get(row).into(),
        }
    }
}

table! {
    /// A process.
    Processes: pub(crate) struct ProcessRow<'a>, ProcessColumns {
        /// Its id, which no other process on any host has.
        process_id: ProcessId,
        /// Its pid, as gpufl saw it.
        pid: u32,
        /// Its name, never with arguments.
        name: &'a str,
        /// When it started.
        start: Timestamp,
        /// The workload, else the unit or script.
        service_name: Option<&'a str>,
        /// Its container.
        container_id: Option<&'a str>,
        /// Its Kubernetes pod.
        pod: Option<&'a str>,
        /// Its Kubernetes namespace.
        namespace: Option<&'a str>,
        /// Its scheduler's job.
        job_id: Option<&'a str>,
        /// Its rank in that job.
        rank: Option<&'a str>,
        /// All its labels: the six above, and the user's own.
        labels: &'a Labels,
    }
}

impl<'a> From<&'a Process> for ProcessRow<'a> {
    fn from(process: &'a Process) -> Self {
        let label = |key| process.labels.get(key).map(String::as_str);
        Self {
            process_id: process.id,
            pid: process.pid,
            name: &process.name,
            start: process.start,
            service_name: label("service_name"),
            container_id: label("container_id"),
            pod: label("pod"),
            namespace: label("namespace"),
            job_id: label("job_id"),
            rank: label("rank"),
            labels: &process.labels,
        }
    }
}

impl ProcessColumns<'_> {
    /// The process in `row`.
    pub fn get(&self, row: usize) -> Process {
        Process {
            id: self.process_id.get(row),
            pid: self.pid.get(row),
            name: self.name.get(row).into(),
            start: self.start.get(row),
            labels: self.labels.get(row),
        }
    }
}

table! {
    /// A GPU.
    Devices: pub(crate) struct DeviceRow<'a>, DeviceColumns {
        /// Its UUID, as `nvidia-smi -L` prints it.
        device_uuid: &'a str,
        /// Such as `NVIDIA H200`.
        model: &'a str,
        /// The compute capability's major version.
        compute_major: Option<u32>,
        /// The compute capability's minor version.
        compute_minor: Option<u32>,
        /// The size of its memory.
        memory_bytes: Option<u64>,
        /// Streaming multiprocessors (SMs).
        sm_count: Option<u32>,
        /// Threads in a warp.
        warp_size: Option<u32>,
        /// The most resident threads on an SM.
        max_threads_per_sm: Option<u32>,
        /// The most resident blocks on an SM.
        max_blocks_per_sm: Option<u32>,
        /// 32-bit registers on an SM.
        registers_per_sm: Option<u32>,
        /// Shared memory on an SM.
        shared_bytes_per_sm: Option<u32>,
        /// Shared memory that the driver adds to each block.
        reserved_shared_bytes_per_block: Option<u32>,
        /// The newest CUDA version that the driver supports, such as 13000.
        driver_version: Option<u32>,
    }
}

impl<'a> From<&'a Device> for DeviceRow<'a> {
    fn from(device: &'a Device) -> Self {
        Self {
            device_uuid: &device.uuid,
            model: &device.model,
            compute_major: device.compute_major,
            compute_minor: device.compute_minor,
            memory_bytes: device.memory_bytes,
            sm_count: device.sm_count,
            warp_size: device.warp_size,
            max_threads_per_sm: device.max_threads_per_sm,
            max_blocks_per_sm: device.max_blocks_per_sm,
            registers_per_sm: device.registers_per_sm,
            shared_bytes_per_sm: device.shared_bytes_per_sm,
            reserved_shared_bytes_per_block: device.reserved_shared_bytes_per_block,
            driver_version: device.driver_version,
        }
    }
}

impl DeviceColumns<'_> {
    /// The device in `row`.
    pub fn get(&self, row: usize) -> Device {
        Device {
            uuid: self.device_uuid.get(row).into(),
            model: self.model.get(row).into(),
            compute_major: self.compute_major.get(row),
            compute_minor: self.compute_minor.get(row),
            memory_bytes: self.memory_bytes.get(row),
            sm_count: self.sm_count.get(row),
            warp_size: self.warp_size.get(row),
            max_threads_per_sm: self.max_threads_per_sm.get(row),
            max_blocks_per_sm: self.max_blocks_per_sm.get(row),
            registers_per_sm: self.registers_per_sm.get(row),
            shared_bytes_per_sm: self.shared_bytes_per_sm.get(row),
            reserved_shared_bytes_per_block: self.reserved_shared_bytes_per_block.get(row),
            driver_version: self.driver_version.get(row),
        }
    }
}

table! {
    /// One run of `gpufl record` or `gpufl agent`.
    Recordings: pub(crate) struct RecordingRow<'a>, RecordingColumns {
        /// When it began.
        start: Timestamp,
        /// `record` or `agent`.
        mode: &'a str,
        /// The version of gpufl.
        gpufl_version: &'a str,
        /// What was on.
        settings: &'a Labels,
    }
}

impl<'a> From<&'a Recording> for RecordingRow<'a> {
    fn from(recording: &'a Recording) -> Self {
        Self {
            start: recording.start,
            mode: &recording.mode,
            gpufl_version: &recording.gpufl_version,
            settings: &recording.settings,
        }
    }
}

impl RecordingColumns<'_> {
    /// The recording in `row`, unless its id is not a UUID.
    pub fn get(&self, row: usize) -> Option<Recording> {
        Some(Recording {
            id: self.recording_id.get(row).parse().ok()?,
            host: self.host.get(row).into(),
            start: self.start.get(row),
            mode: self.mode.get(row).into(),
            gpufl_version: self.gpufl_version.get(row).into(),
            settings: self.settings.get(row),
        })
    }
}
