//! Reads which of the model's lines each line of `torch.compile`'s generated code came from.
//!
//! Inductor keeps that in each `CompiledFxGraph`, as pairs of a line and a traceback.

use std::fmt::Write;

use super::Objects;

const MAX_BYTES: usize = 1 << 20;
const MAX_TRACEBACK_BYTES: usize = 8192;

/// The name of the generated file, and then for each run of its lines: a NUL, the first line's number,
/// and a line `FILE:LINE[FUNCTION]` for each frame.
pub fn line_map(objects: &Objects, graph: u64) -> Option<String> {
    let attribute = |name| Some(objects.attribute(graph, name)?.1);
    let mut text = objects.name(attribute("cache_key")?)? + ".py";
    for entry in objects.list(attribute("cache_linemap")?)? {
        let [line, traceback] = objects.pair(entry)?;
        let _ = write!(text, "\0{}", objects.small_integer(line)?);
        let traceback = objects.string(traceback, MAX_TRACEBACK_BYTES);
        // A traceback also quotes the source, which must not leave the process.
        for frame in traceback.unwrap_or_default().lines().filter_map(frame) {
            text += &frame;
        }
        (text.len() <= MAX_BYTES).then_some(())?;
    }
    Some(text)
}

fn frame(line: &str) -> Option<String> {
    let (file, rest) = line
        .trim_start()
        .strip_prefix("File \"")?
        .split_once("\", line ")?;
    let (line, function) = rest.split_once(", in ")?;
    Some(format!("\n{file}:{line}[{function}]").replace('\0', " "))
}
