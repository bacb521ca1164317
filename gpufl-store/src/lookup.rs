//! What rows refer to. A row borrows these, and the writer stores each before its first use.

use std::collections::BTreeMap;
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

use crate::{FrameKind, ProcessId, StackId, Timestamp};

/// Keys and values.
pub type Labels = BTreeMap<String, String>;

/// One frame of a [`Stack`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    /// What it is.
    pub kind: FrameKind,
    /// The demangled or qualified name, `library+0xoffset`, or a marker in brackets.
    pub function: Arc<str>,
    /// The source file.
    pub file: Option<Arc<str>>,
    /// The line in it.
    pub line: Option<u32>,
    /// The executable or library.
    pub module: Option<Arc<str>>,
    /// Whether the compiler inlined it into the frame before.
    pub inlined: bool,
}

impl Frame {
    /// A frame that has only a name.
    pub fn new(kind: FrameKind, function: impl Into<Arc<str>>) -> Self {
        let function = function.into();
        Self {
            kind,
            function,
            file: None,
            line: None,
            module: None,
            inlined: false,
        }
    }
}

/// CPU frames from root to leaf, and their hash. Clones share the frames.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stack {
    pub(crate) id: StackId,
    pub(crate) frames: Arc<[Frame]>,
}

impl Stack {
    /// Hashes `frames`. Keep the result for as long as rows may use it.
    pub fn new(frames: impl Into<Arc<[Frame]>>) -> Self {
        let frames = frames.into();
        // Ids outlive releases, so these bytes are part of the format.
        let mut hash = Xxh3::new();
        for frame in frames.iter() {
            let (file, module) = (frame.file.as_deref(), frame.module.as_deref());
            for text in [Some(frame.kind.name()), Some(&frame.function), file, module] {
                hash.update(
                    &text
                        .map_or(u64::MAX, |text| text.len() as u64)
                        .to_le_bytes(),
                );
                hash.update(text.unwrap_or_default().as_bytes());
            }
            hash.update(&frame.line.map_or(u64::MAX, u64::from).to_le_bytes());
            hash.update(&[frame.inlined.into()]);
        }
        Self {
            id: StackId(hash.digest() as i64),
            frames,
        }
    }

    /// The same for the same frames, everywhere.
    pub fn id(&self) -> StackId {
        self.id
    }

    /// From root to leaf.
    pub fn frames(&self) -> &[Frame] {
        &self.frames
    }
}

/// A process. It is stored as it is at its first use on each date, and after [`Writer::note_new_labels`](crate::Writer::note_new_labels).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Process {
    /// Its id.
    pub id: ProcessId,
    /// Its pid, as the agent sees it.
    pub pid: u32,
    /// Its name, never with arguments.
    pub name: String,
    /// When it started.
    pub start: Timestamp,
    /// `service_name`, `container_id`, `pod`, `namespace`, `job_id`, `rank`, and the user's own.
    pub labels: Labels,
}

impl Process {
    /// The job that it is a part of: its `job_id`, or else its pod as `namespace/pod`.
    pub fn job(&self) -> Option<String> {
        let label = |key| self.labels.get(key);
        label("job_id").cloned().or_else(|| {
            let pod = label("pod")?;
            Some(label("namespace").map_or(pod.clone(), |namespace| format!("{namespace}/{pod}")))
        })
    }
}

/// A GPU. What the driver did not tell is `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Device {
    /// As `nvidia-smi -L` prints it.
    pub uuid: String,
    /// Such as `NVIDIA H200`.
    pub model: String,
    /// The compute capability's major version.
    pub compute_major: Option<u32>,
    /// The compute capability's minor version.
    pub compute_minor: Option<u32>,
    /// The size of its memory.
    pub memory_bytes: Option<u64>,
    /// Streaming multiprocessors (SMs).
    pub sm_count: Option<u32>,
    /// Threads in a warp.
    pub warp_size: Option<u32>,
    /// The most resident threads on an SM.
    pub max_threads_per_sm: Option<u32>,
    /// The most resident blocks on an SM.
    pub max_blocks_per_sm: Option<u32>,
    /// 32-bit registers on an SM.
    pub registers_per_sm: Option<u32>,
    /// Shared memory on an SM.
    pub shared_bytes_per_sm: Option<u32>,
    /// Shared memory that the driver adds to each block.
    pub reserved_shared_bytes_per_block: Option<u32>,
    /// The newest CUDA version that the driver supports, such as 13000.
    pub driver_version: Option<u32>,
}

/// One run of `gpufl record` or `gpufl agent`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Recording {
    /// Its id.
    pub id: crate::RecordingId,
    /// The host's name.
    pub host: String,
    /// When it began.
    pub start: Timestamp,
    /// `record` or `agent`.
    pub mode: String,
    /// The version of gpufl.
    pub gpufl_version: String,
    /// What was on, and anything else that explains the data.
    pub settings: Labels,
}

impl Recording {
    /// A recording by this version of gpufl, with a new id.
    pub fn new(host: impl Into<String>, mode: impl Into<String>, start: Timestamp) -> Self {
        Self {
            id: crate::RecordingId::new(start),
            host: host.into(),
            start,
            mode: mode.into(),
            gpufl_version: env!("CARGO_PKG_VERSION").into(),
            settings: Labels::new(),
        }
    }
}
