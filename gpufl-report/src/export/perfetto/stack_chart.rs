//! Draws each thread's stack over time, as nested slices.
//!
//! gpufl does not see calls and returns. It sees the stack at each launch, wait, allocation and CPU
//! sample. So a frame is drawn from where it is first seen until a stack without it is seen.

use std::collections::BTreeMap;
use std::io;

use foldhash::HashMap;
use gpufl_query::View;
use gpufl_query::frames::{is_informative, label, short_label, without_capture, without_compiled};
use gpufl_query::rows::{Row, Span, column};
use gpufl_store::{Frame, FrameKind, ProcessId, RecordBatch, Stack, StackId, Table, Timestamp};

use super::tracks::Tracks;
use super::writer::{Argument, Slice};

/// The tables whose rows show a thread's stack.
pub const TABLES: [Table; 7] = [
    Table::Kernels,
    Table::Transfers,
    Table::GraphReplays,
    Table::Syncs,
    Table::Allocations,
    Table::UntimedLaunches,
    Table::CpuSamples,
];
/// A launch's own duration is not stored. It is drawn at most this long.
const LAUNCH_NS: u64 = 20_000;
/// A thread that is unseen for longer was asleep or not traced, so none of its frames is drawn.
const MAX_UNSEEN_NS: u64 = 10_000_000;

/// One look at a thread's stack.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Sighting {
    /// The time that it stands for.
    span: Span,
    stack: StackId,
    kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    /// A call that is known to have lasted for the whole span.
    Call,
    Launch,
    Sample,
}

/// The sightings of each thread.
#[derive(Default)]
pub struct StackChart(BTreeMap<(ProcessId, u32), Vec<Sighting>>);

impl StackChart {
    /// Adds rows of one of [`TABLES`].
    pub fn add(&mut self, table: Table, batch: &RecordBatch, rows: &[Row]) {
        let tids = column::<Option<u32>>(batch, "tid");
        let launched = column::<Option<Timestamp>>(batch, "launched");
        let periods = column::<u64>(batch, "period_ns");
        let sighting = |row: &Row| {
            let (kind, span) = if let Some(periods) = periods {
                let period = periods.get(row.index);
                (Kind::Sample, Span::lasting(row.span.start, period))
            } else if Table::GPU_WORK.contains(&table) {
                let time = launched?.get(row.index)?.0;
                (Kind::Launch, Span::lasting(time, LAUNCH_NS))
            } else if row.span.is_empty() {
                (Kind::Launch, Span::lasting(row.span.start, LAUNCH_NS))
            } else {
                (Kind::Call, row.span)
            };
            let (thread, stack) = (tids?.get(row.index)?, row.origin.stack?);
            Some(((row.origin.process, thread), Sighting { span, stack, kind }))
        };
        for (thread, sighting) in rows.iter().filter_map(sighting) {
            let all = self.0.entry(thread).or_default();
            // All the work of one graph has one launch.
            if all.last().is_none_or(|last| last.span != sighting.span) {
                all.push(sighting);
            }
        }
    }

    pub fn write(
        self,
        tracks: &mut Tracks,
        stacks: &HashMap<StackId, Stack>,
        view: View,
    ) -> io::Result<()> {
        let mut drawn = HashMap::default();
        let frames_of = |stack| stacks.get(&stack).map_or(&[][..], Stack::frames);
        for ((process, tid), sightings) in self.0 {
            // Libraries start many threads of their own, whose tracks would bury the streams.
            let is_programs = |it: &Sighting| {
                it.kind != Kind::Sample || frames_of(it.stack).iter().any(is_python)
            };
            if !sightings.iter().any(is_programs) {
                continue;
            }
            let thread = tracks.thread(process, tid)?;
            let track = tracks.child(thread, "Stack", None)?;
            let mut open: Vec<&Frame> = Vec::new();
            let mut seen_until = i64::MIN;
            for Sighting { span, stack, kind } in one_after_another(sightings) {
                let is_sample = kind == Kind::Sample;
                let frames = drawn
                    .entry((stack, is_sample))
                    .or_insert_with(|| drawn_frames(frames_of(stack), view, is_sample));
                let shared = match span.start.abs_diff(seen_until) > MAX_UNSEEN_NS {
                    true => 0,
                    false => open
                        .iter()
                        .zip(&*frames)
                        .take_while(|(a, b)| a == b)
                        .count(),
                };
                for _ in open.drain(shared..) {
                    tracks.writer.end(track, seen_until)?;
                }
                for frame in &frames[shared..] {
                    let (name, full_name) = (short_label(frame), label(frame));
                    let full_name = (name != full_name).then_some(Argument::Text(&full_name));
                    let slice = Slice {
                        category: "stack",
                        name: &name,
                        arguments: Vec::from_iter(full_name.map(|text| ("name", text))),
                        ..Slice::default()
                    };
                    tracks.writer.begin(track, span.start, &slice)?;
                    open.push(frame);
                }
                seen_until = span.end;
            }
            for _ in open {
                tracks.writer.end(track, seen_until)?;
            }
        }
        Ok(())
    }
}

/// The sightings in order, with none overlapping. A call hides those inside it, and any other
/// sighting ends where the next begins.
fn one_after_another(mut sightings: Vec<Sighting>) -> Vec<Sighting> {
    sightings.sort_by_key(|it| (it.span.start, it.kind != Kind::Call));
    sightings.dedup_by(|next, last| {
        if last.kind != Kind::Call {
            last.span.end = last.span.end.min(next.span.start);
        }
        next.span.start < last.span.end
    });
    sightings.retain(|it| !it.span.is_empty());
    sightings
}

fn is_python(frame: &Frame) -> bool {
    matches!(frame.kind, FrameKind::Python | FrameKind::Module)
}

/// A stack up to the first module that it imports. A track is as tall as its deepest stack, and
/// imports nest several times deeper than a model does.
fn without_inner_imports(stack: &[Frame]) -> &[Frame] {
    let mut is_importing = false;
    let module = stack.iter().position(|frame| {
        is_importing |= frame.file.as_deref() == Some("<frozen importlib._bootstrap>");
        is_importing && &*frame.function == "<module>"
    });
    module.map_or(stack, |at| &stack[..=at])
}

/// The Python frames, or the native ones where there are none. A sample also has the native function
/// that it found running. Plumbing would triple the slices, so only [`View::All`] has it.
fn drawn_frames(stack: &[Frame], view: View, is_sample: bool) -> Vec<&Frame> {
    let stack = without_compiled(without_capture(stack));
    if view == View::All {
        return stack.iter().collect();
    }
    let stack = without_inner_imports(stack);
    let in_python = view == View::Python || view == View::Default && stack.iter().any(is_python);
    let is_drawn = |frame: &&Frame| match frame.kind {
        FrameKind::Marker => true,
        FrameKind::Module => in_python,
        _ => is_python(frame) == in_python && is_informative(frame, stack),
    };
    let mut frames = Vec::from_iter(stack.iter().filter(is_drawn));
    if is_sample && in_python && view == View::Default {
        let mut below = stack.iter().rev().take_while(|frame| !is_python(frame));
        frames.extend(below.find(|frame| is_informative(frame, stack)));
    }
    frames
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_hides_its_samples_and_a_launch_cuts_a_sample_short() {
        let sighting = |(start, end, kind)| Sighting {
            span: Span { start, end },
            stack: StackId(0),
            kind,
        };
        let seen = [
            (30, 40, Kind::Sample),
            (20, 30, Kind::Sample),
            (20, 35, Kind::Call),
            (4, 6, Kind::Launch),
            (4, 6, Kind::Launch),
            (0, 10, Kind::Sample),
        ];
        let drawn = [
            (0, 4, Kind::Sample),
            (4, 6, Kind::Launch),
            (20, 35, Kind::Call),
        ];
        assert_eq!(
            one_after_another(seen.map(sighting).into()),
            drawn.map(sighting)
        );
    }
}
