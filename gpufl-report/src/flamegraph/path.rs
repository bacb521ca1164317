//! A sample as a path from root to leaf: groups, process, CPU frames, then the GPU operation.

use gpufl_query::{RANGE_KEY, Sample, frames};
use gpufl_store::{Frame, FrameKind, RANGE_SEPARATOR};
use serde::Serialize;

/// The one marker in a path that is not a frame of its stack.
pub const ESTIMATED: &str = "[estimated]";

/// What a node of the path is, which decides its colour.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Process,
    Python,
    Native,
    Interpreter,
    Marker,
    Gpu,
}

/// How much of a name to keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Naming {
    Full,
    Short,
    /// Short, and without lines and offsets, which an edit or a rebuild would change.
    Function,
}

pub fn path(sample: &Sample, group_by: &[String], naming: Naming) -> Vec<(Role, String)> {
    let mut nodes = Vec::new();
    for key in group_by {
        match sample.labels.get(key) {
            Some(path) if key == RANGE_KEY => {
                nodes.extend(
                    path.split(RANGE_SEPARATOR)
                        .map(|range| (Role::Process, format!("[{key}={range}]"))),
                );
            }
            Some(value) => nodes.push((Role::Process, format!("[{key}={value}]"))),
            None => nodes.push((Role::Process, format!("[no {key}]"))),
        }
    }
    nodes.push((Role::Process, sample.process.to_string()));
    nodes.extend(sample.stack.frames().iter().map(|frame| {
        let role = match frame.kind {
            FrameKind::Python | FrameKind::Module => Role::Python,
            FrameKind::Native => Role::Native,
            FrameKind::Interpreter => Role::Interpreter,
            FrameKind::Marker => Role::Marker,
            FrameKind::Device => Role::Gpu,
        };
        let kernel = (role == Role::Gpu).then(|| Frame {
            function: sample.short_names.get(&frame.function).into(),
            ..frame.clone()
        });
        let short = kernel.as_ref().unwrap_or(frame);
        let name = match naming {
            Naming::Full => frames::label(frame),
            Naming::Short => frames::short_label(short),
            Naming::Function => frames::function_label(short),
        };
        (role, name)
    }));
    if sample.estimated && naming != Naming::Function {
        let gpu = nodes.partition_point(|(role, _)| *role != Role::Gpu);
        nodes.insert(gpu, (Role::Marker, ESTIMATED.into()));
    }
    // A stack that ends in device frames already names its kernel.
    if nodes.last().is_some_and(|(role, _)| *role == Role::Gpu) {
        return nodes;
    }
    nodes.extend(sample.operation.as_deref().map(|name| {
        let role = if name.starts_with("[idle") {
            Role::Marker
        } else {
            Role::Gpu
        };
        match naming {
            Naming::Full => (role, name.into()),
            _ => (role, sample.short_names.get(name)),
        }
    }));
    nodes
}
