//! Finds the frames that explain some time, and the line that the user would edit.

use std::sync::Arc;

use foldhash::HashMap;
use gpufl_store::{Frame, FrameKind};

use crate::frames::{
    SourceLine, is_api, is_informative, is_user_code, short_label, without_compiled,
};
use crate::math::sums::{heaviest, sum_by, total};
use crate::pytorch::Call;

/// Stacks, each with its weight.
pub type Stacks<'a> = [(&'a [Frame], u64)];

/// A function, whatever its line.
fn function(frame: &Frame) -> (&str, Option<&str>) {
    (&frame.function, frame.file.as_deref())
}

/// The deepest frames that hold half the weight, or failing that a fifth. `line` is not repeated.
pub fn deepest(stacks: &Stacks, line: Option<&SourceLine>) -> Option<String> {
    let whole = total(stacks.iter().map(|(_, weight)| *weight));
    // By function: its weight, and the last stack that added to it, since recursion counts once.
    let mut inclusive = HashMap::<_, (u64, usize)>::default();
    for (index, (frames, weight)) in stacks.iter().enumerate() {
        for frame in *frames {
            let (sum, last) = inclusive.entry(function(frame)).or_insert((*weight, index));
            if std::mem::replace(last, index) != index {
                *sum = sum.saturating_add(*weight);
            }
        }
    }
    [2, 5].into_iter().find_map(|parts| {
        let least = whole.div_ceil(parts);
        let is_heavy = |frame: &Frame| inclusive[&function(frame)].0 >= least;
        let (python, native) = deepest_of(stacks, is_heavy)?;
        let python = python.and_then(|frame| heaviest_line(stacks, frame));
        let operator = operator(stacks, least);
        // The operator is a better name than any of the functions that make it up.
        let native = native.filter(|it| operator.is_none() || !it.function.starts_with("at::"));
        let name =
            |frame: &Frame| (line != Some(&SourceLine::at(frame))).then(|| short_label(frame));
        let names = [
            native.and_then(name),
            operator,
            python.as_ref().and_then(name),
        ];
        let names = names.into_iter().flatten();
        names.reduce(|inner, outer| format!("{inner} under {outer}"))
    })
}

/// The deepest of the heavy Python frames, and the deepest heavy native frame below that.
fn deepest_of<'a>(
    stacks: &Stacks<'a>,
    is_heavy: impl Fn(&Frame) -> bool,
) -> Option<(Option<&'a Frame>, Option<&'a Frame>)> {
    let is_python = |frame: &&Frame| frame.kind == FrameKind::Python;
    let paths = stacks.iter().map(|&(frames, weight)| {
        // What a launch or a wait calls inside CUDA is the same for all of them.
        let is_call = without_compiled(frames)
            .last()
            .is_some_and(|leaf| is_api(&leaf.function));
        let is_wanted = |frame: &&Frame| {
            is_heavy(frame) && is_informative(frame, frames) && (is_python(frame) || !is_call)
        };
        (Vec::from_iter(frames.iter().filter(is_wanted)), weight)
    });
    let (path, _) = paths.max_by_key(|(path, weight)| {
        let depth = path.iter().copied().filter(is_python).count();
        (
            depth,
            path.len(),
            *weight,
            path.last().map(|it| function(it)),
        )
    })?;
    let native = path.last().copied().filter(|frame| !is_python(frame));
    Some((path.into_iter().rfind(is_python), native))
}

fn heaviest_line(stacks: &Stacks, wanted: &Frame) -> Option<Frame> {
    let line = heaviest(stacks.iter().filter_map(|(frames, weight)| {
        let frame = frames.iter().rfind(|it| function(it) == function(wanted))?;
        Some((frame.line, *weight))
    }))?;
    Some(Frame {
        line,
        ..wanted.clone()
    })
}

fn operator(stacks: &Stacks, least: u64) -> Option<String> {
    let names = stacks
        .iter()
        .filter_map(|(frames, weight)| Some((Call::of(frames).name("")?, u128::from(*weight))));
    let mut sums = sum_by(names).into_iter();
    sums.find(|(_, sum)| *sum >= least.into())
        .map(|(name, _)| name)
}

/// A sentence that begins with `words`, if there is more to name than `line`.
pub fn mostly(words: &str, stacks: &Stacks, line: Option<&SourceLine>) -> String {
    deepest(stacks, line).map_or_else(String::new, |place| format!(" {words} {place}."))
}

/// The user's line that calls the model, which is where its precision, layout and compiling are chosen.
pub fn model_call(stacks: &Stacks) -> Option<SourceLine> {
    let is_forward = |frame: &Frame| {
        frame.kind == FrameKind::Python && frame.function.rsplit('.').next() == Some("forward")
    };
    heaviest(stacks.iter().filter_map(|(frames, weight)| {
        // After a marker, the stack is that of an earlier forward pass or of a capture.
        let call = without_compiled(frames)
            .rsplit(|frame| frame.kind == FrameKind::Marker)
            .find(|part| part.iter().any(is_forward))?;
        // A wrapper's `forward`, such as DDP's, may call the user's step, and that the model.
        let own = |frame: &&Frame| frame.kind == FrameKind::Python && is_user_code(frame, frames);
        let callers = call
            .iter()
            .filter(own)
            .take_while(|frame| !is_forward(frame));
        Some((SourceLine::at(callers.last()?), *weight))
    }))
}

/// Whether a frame's function, file or library has one of `parts` in its name.
pub fn mentions(frame: &Frame, parts: &[&str]) -> bool {
    let names: [Option<&Arc<str>>; 3] = [
        Some(&frame.function),
        frame.file.as_ref(),
        frame.module.as_ref(),
    ];
    (names.into_iter().flatten()).any(|name| parts.iter().any(|part| name.contains(part)))
}

/// Whether a frame iterates over a `DataLoader`. Importing PyTorch runs that file too.
pub fn is_loader(frame: &Frame) -> bool {
    let method = frame.function.rsplit('.').next().unwrap_or_default();
    matches!(
        method,
        "__iter__" | "__next__" | "_get_iterator" | "_next_data"
    ) && mentions(frame, &["torch/utils/data/dataloader.py"])
}
