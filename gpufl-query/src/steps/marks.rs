//! Steps that the program marks with NVTX ranges, or that the user names.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;
use gpufl_store::{ProcessId, Table, range_path};

use super::candidates::{Candidate, Program};
use super::model::Marker;
use crate::Error;
use crate::math::intervals::Span;
use crate::selection::is_named;
use crate::source::Source;
use crate::source::columns::column;
use crate::source::rows::Rows;

/// The names of NVTX ranges that are taken for steps, best first.
const STEP_RANGES: [&str; 5] = ["train_step", "training_step", "iteration", "step", "iter"];

/// The ranges of one process that mark its steps.
pub struct Marks {
    pub name: String,
    /// On the CPU, in order.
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

/// The ranges called `wanted`, or else those with the best of the usual names that repeats.
pub fn read(source: &Source, marker: Option<&Marker>) -> Result<HashMap<ProcessId, Marks>, Error> {
    let rank = |domain: Option<&str>, name: &str| match marker {
        None => (STEP_RANGES.iter()).position(|step| step.eq_ignore_ascii_case(unnumbered(name))),
        Some(Marker::Range(wanted)) => {
            let path = range_path([(domain.unwrap_or_default(), name)]);
            (is_named(&path, wanted) || unnumbered(name) == wanted).then_some(0)
        }
        Some(Marker::Kernel(_)) => None,
    };
    let mut found = BTreeMap::<_, Marks>::new();
    source.each_batch(Table::Ranges, source.time_range, |batch| {
        let mut rows = Rows::new(source, Table::Ranges, batch);
        let (names, domains) = (
            column::<&str>(batch, "name"),
            column::<Option<&str>>(batch, "domain"),
        );
        for row in 0..batch.num_rows() {
            let name = names.map_or("", |names| names.get(row));
            if let Some(rank) = rank(domains.and_then(|all| all.get(row)), name)
                && rows.selects(row, source.time_range)
            {
                let marks = found
                    .entry((rows.origin(row).0.process, rank))
                    .or_insert_with(|| Marks {
                        name: unnumbered(name).into(),
                        spans: Vec::new(),
                    });
                marks.spans.push(rows.times.span(row));
            }
        }
        Ok::<_, Error>(())
    })?;
    found.retain(|_, marks| marker.is_some() || marks.spans.len() > 1);
    found.values_mut().for_each(|marks| marks.spans.sort());
    // The best comes last, and replaces the others.
    let found = found.into_iter().rev();
    Ok(found
        .map(|((process, _), marks)| (process, marks))
        .collect())
}

impl Marks {
    /// The loop, and the positions of each turn's launches. A turn runs up to the next range.
    pub fn cut(&self, program: &Program) -> Option<(Candidate, Vec<Range<usize>>)> {
        let launches = &program.sequence.launches;
        let position = |time| launches.partition_point(|launch| launch.launched < time);
        let mut turns = Vec::from_iter(self.spans.iter().map(|span| position(span.start)));
        turns.dedup();
        turns.retain(|at| *at < launches.len());
        let (last, closed) = (*turns.last()?, position(self.spans.last()?.end));
        let edges = [&turns[..], &[closed.max(last + 1)]].concat();
        let body = program.body(if turns.len() > 1 { &turns } else { &edges });
        // The range may hold only a part of a step, or be a mark, so the last step may go on after it.
        let usual = last - turns[turns.len().saturating_sub(2)];
        let rest = closed.max(last + 1)..(last + usual).min(launches.len());
        let rest = rest
            .take_while(|at| body.contains(&program.line_at(*at)))
            .count();
        let mut steps = Vec::from_iter(edges.windows(2).map(|edge| edge[0]..edge[1]));
        steps.last_mut()?.end += rest;
        Some((
            Candidate {
                turns,
                sites: 1,
                body,
            },
            steps,
        ))
    }
}
