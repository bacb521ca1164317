//! A sample as a path from root to leaf: groups, process, CPU frames, then the GPU operation.

use gpufl_store::{FrameKind, RANGE_SEPARATOR};
use serde::Serialize;

use crate::source::RANGE_KEY;
use crate::words::kernel_name::shorten;
use crate::{Sample, frames};

/// What a step of the path is, which decides its colour.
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
    /// Short, and with nothing that an edit or a rebuild shifts.
    Function,
}

pub fn path(sample: &Sample, group_by: &[String], naming: Naming) -> Vec<(Role, String)> {
    let mut steps = Vec::new();
    for key in group_by {
        match sample.labels.get(key) {
            Some(path) if key == RANGE_KEY => {
                steps.extend(
                    path.split(RANGE_SEPARATOR)
                        .map(|range| (Role::Process, format!("[{key}={range}]"))),
                );
            }
            Some(value) => steps.push((Role::Process, format!("[{key}={value}]"))),
            None => steps.push((Role::Process, format!("[no {key}]"))),
        }
    }
    steps.push((Role::Process, sample.process.to_string()));
    steps.extend(sample.stack.frames().iter().map(|frame| {
        let role = match frame.kind {
            FrameKind::Python => Role::Python,
            FrameKind::Native => Role::Native,
            FrameKind::Interpreter => Role::Interpreter,
            FrameKind::Marker => Role::Marker,
            FrameKind::Device => Role::Gpu,
        };
        let name = match naming {
            Naming::Full => frames::label(frame),
            Naming::Short => frames::short_label(frame),
            Naming::Function => frames::function_label(frame),
        };
        (role, name)
    }));
    if sample.estimated && naming != Naming::Function {
        let gpu = steps.partition_point(|(role, _)| *role != Role::Gpu);
        steps.insert(gpu, (Role::Marker, "[estimated]".into()));
    }
    if frames::ends_on_device(sample.stack.frames()) {
        return steps;
    }
    steps.extend(sample.operation.as_deref().map(|name| {
        let role = if name.starts_with("[idle") {
            Role::Marker
        } else {
            Role::Gpu
        };
        (
            role,
            if naming == Naming::Full {
                name.into()
            } else {
                shorten(name)
            },
        )
    }));
    steps
}
