//! Steps that the program marks with NVTX ranges, or that the user names.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;
use gpufl_store::{ProcessId, Table, Timestamp, range_path};
use regex::Regex;

use super::candidates::{Candidate, Program};
use super::cut::cut;
use super::model::Marker;
use crate::Error;
use crate::math::intervals::Span;
use crate::selection::is_named;
use crate::source::Source;
use crate::source::columns::{CachedColumn, column};
use crate::source::rows::Rows;

/// The names of NVTX ranges that are taken for steps, best first.
const STEP_RANGES: [&str; 6] = [
    "train_step",
    "training_step",
    "iteration",
    "step",
    "iter",
    "ProfilerStep",
];
/// The most marks that are kept. The log holds no more steps than this either.
const MAX_MARKS: usize = 1 << 20;

/// What marks the steps of one process.
#[derive(Default)]
pub struct Marks {
    /// The name of the ranges, unless the marks are kernels.
    pub range: Option<String>,
    /// Whether the user named them.
    pub is_named: bool,
    /// On the CPU, in order. A kernel's is the instant of its launch.
    spans: Vec<Span>,
}

/// A range's name without the number that a program may put at its end.
fn unnumbered(name: &str) -> &str {
    let bare = name.trim_end_matches(|it: char| it.is_ascii_digit());
    if bare == name {
        name
    } else {
        bare.trim_end_matches([' ', '_', '-', '#', ':', '='])
    }
}

/// What `marker` names, or else the ranges with the best of the usual names that repeats.
pub fn read(source: &Source, marker: Option<&Marker>) -> Result<HashMap<ProcessId, Marks>, Error> {
    let mut found = match marker {
        Some(Marker::Kernel(pattern)) => kernels(source, pattern)?,
        Some(Marker::Range(wanted)) => ranges(source, |domain, name| {
            (is_named(&range_path([(domain, name)]), wanted) || unnumbered(name) == wanted)
                .then_some(0)
        })?,
        None => ranges(source, |_, name| {
            (STEP_RANGES.iter()).position(|step| step.eq_ignore_ascii_case(unnumbered(name)))
        })?,
    };
    for marks in found.values_mut() {
        marks.is_named = marker.is_some();
        marks.spans.sort_unstable();
        // A framework may mark the step that the user has marked already.
        marks.spans.dedup_by(|inner, outer| inner.end <= outer.end);
    }
    found.retain(|_, marks| {
        marks.spans.len() < MAX_MARKS && (marks.is_named || marks.spans.len() > 1)
    });
    // The best comes last, and replaces the others.
    let found = found.into_iter().rev();
    Ok(found
        .map(|((process, _), marks)| (process, marks))
        .collect())
}

/// By process, and by how good their name is.
type Found = BTreeMap<(ProcessId, usize), Marks>;

fn ranges(source: &Source, rank: impl Fn(&str, &str) -> Option<usize>) -> Result<Found, Error> {
    let mut found = Found::new();
    source.each_batch(Table::Ranges, source.time_range, |batch| {
        let mut rows = Rows::new(source, Table::Ranges, batch);
        let (names, domains) = (
            column::<&str>(batch, "name"),
            column::<Option<&str>>(batch, "domain"),
        );
        for row in 0..batch.num_rows() {
            let name = names.map_or("", |names| names.get(row));
            let domain = domains.and_then(|domains| domains.get(row));
            if let Some(rank) = rank(domain.unwrap_or_default(), name)
                && rows.selects(row, source.time_range)
            {
                let marks = found.entry((rows.origin(row).0.process, rank)).or_default();
                marks.range.get_or_insert_with(|| unnumbered(name).into());
                marks.add(rows.times.span(row));
            }
        }
        Ok::<_, Error>(())
    })?;
    Ok(found)
}

fn kernels(source: &Source, pattern: &Regex) -> Result<Found, Error> {
    let mut found = Found::new();
    let columns = ["start", "launched", "name", "process_id", "recording_id"];
    for part in source.effective_parts(Table::Kernels, &columns)? {
        for batch in part.batches() {
            let batch = batch?;
            let mut rows = Rows::new(source, Table::Kernels, &batch);
            let mut names = CachedColumn::new(&batch, "name");
            let launches = column::<Option<Timestamp>>(&batch, "launched");
            for row in 0..batch.num_rows() {
                let start = rows.times.start(row);
                if names.get(row, |name| name.is_some_and(|name| pattern.is_match(name)))
                    && source.time_range.contains(start)
                    && !rows.is_duplicate(row)
                {
                    let launched = launches
                        .and_then(|all| all.get(row))
                        .map_or(start, |it| it.0);
                    let marks = found.entry((rows.origin(row).0.process, 0)).or_default();
                    marks.add(Span::lasting(launched, 0));
                }
            }
        }
    }
    Ok(found)
}

impl Marks {
    fn add(&mut self, span: Span) {
        self.spans
            .extend((self.spans.len() < MAX_MARKS).then_some(span));
    }

    /// Whether one of the ranges was open at `time`.
    pub fn contains(&self, time: i64) -> bool {
        let begun = &self.spans[..self.spans.partition_point(|span| span.start <= time)];
        begun.last().is_some_and(|span| span.contains(time))
    }

    /// The loop, and the positions of each turn's launches. A turn runs up to the next one.
    pub fn cut(&self, program: &Program) -> Option<(Candidate, Vec<Range<usize>>)> {
        let launches = &program.sequence.launches;
        let position = |time| launches.partition_point(|launch| launch.launched < time);
        let marked = self
            .spans
            .iter()
            .map(|span| position(span.start)..position(span.end));
        let mut marked = Vec::from_iter(marked.filter(|at| at.start < launches.len()));
        marked.dedup_by(|later, first| {
            (later.start == first.start)
                .then(|| first.end = later.end)
                .is_some()
        });
        let turns = Vec::from_iter(marked.iter().map(|at| at.start));
        let (first, last) = (*turns.first()?, marked.last()?.clone());
        let edges = [&turns[..], &[last.end.max(last.start + 1)]].concat();
        let body = program.body(if turns.len() > 1 { &turns } else { &edges });
        let candidate = Candidate {
            turns,
            sites: 1,
            has_layers: false,
            body,
        };

        // A mark, or a range around a small part of the step, does not say where the step begins.
        let inside: usize = marked.iter().map(|at| at.len()).sum();
        if marked.len() > 1 && inside * 2 < last.end - first {
            let steps = cut(program, &candidate);
            return Some((candidate, steps));
        }
        // What follows each of the other ranges follows the last one too.
        let between = marked
            .windows(2)
            .map(|pair| pair[1].start.saturating_sub(pair[0].end));
        let rest = last.end..launches.len().min(last.end + between.min().unwrap_or(0));
        let rest = rest
            .take_while(|at| candidate.runs(program.line_at(*at)))
            .count();
        let mut steps = Vec::from_iter(edges.windows(2).map(|edge| edge[0]..edge[1]));
        steps.last_mut()?.end = edges[edges.len() - 1].max(last.end + rest);
        Some((candidate, steps))
    }
}
