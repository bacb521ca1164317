//! Compares two recordings, or two selections from one store.

mod comparison;
mod side;
mod steps;

use std::collections::BTreeSet;

use gpufl_store::{ProfileType, Store};

use self::comparison::measures;
pub use self::comparison::{Comparison, Measure, Pair, Row};
pub use self::side::{Per, Side};
use self::steps::{Counted, Survey};
use crate::steps::LoopKind;
pub use crate::steps::Marker;
use crate::{Error, Match, Moment, Query, Source, StartProgress};

/// What to compare.
#[derive(Clone, Debug)]
pub struct Diff {
    /// The recording or store of A, and that of B.
    pub stores: [Store; 2],
    /// The filters of A alone, and those of B alone.
    pub filters: [SideFilters; 2],
    /// The profile to compare, and the filters of both sides.
    pub query: Query,
    /// What to divide by. Without it, the basis follows from the steps and the filters.
    pub per: Option<Per>,
    /// What marks a step. Without it, steps are found as for a report.
    pub step: Option<Marker>,
}

/// The filters of one side.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SideFilters {
    /// It replaces the query's start.
    pub since: Option<Moment>,
    /// It replaces the query's end.
    pub until: Option<Moment>,
    /// They are added to the query's conditions.
    pub matches: Vec<Match>,
}

impl Diff {
    /// Reads both sides and compares them. `warn` is told what is damaged or lost on either side.
    pub fn compare(
        &self,
        progress: StartProgress,
        mut warn: impl FnMut(&str),
    ) -> Result<Comparison, Error> {
        let mut sources = [self.open(0, progress)?, self.open(1, progress)?];
        let mut surveys = None;
        if self.per.is_none_or(|per| per == Per::Step) {
            let ([a, b], marker) = (&mut sources, self.step.as_ref());
            surveys = Some([Survey::read(a, marker)?, Survey::read(b, marker)?]);
        }
        let steps = surveys
            .as_ref()
            .map(|both| self.count_steps(&mut sources, both));
        let steps = steps.transpose()?.flatten();
        let mut read = |steps: Option<&[Counted; 2]>| {
            let mut side = |at: usize| {
                let missing = surveys.as_ref().map(|both| both[at].missing);
                Side::read(
                    &mut sources[at],
                    &self.query,
                    steps.map(|both| &both[at]),
                    missing,
                )
            };
            Ok((side(0)?, side(1)?))
        };
        let (a, b) = match read(steps.as_ref()) {
            // What the filters select may all lie outside the steps.
            Err(Error::EmptySelection(_)) if steps.is_some() => {
                let whole = read(None)?;
                if self.step.is_some() || self.per.is_some() {
                    let kind = self.query.profile_type;
                    return Err(Error::Usage(format!(
                        "a side has its selected {kind} only outside its steady steps: compare by --per total"
                    )));
                }
                whole
            }
            sides => sides?,
        };
        for (source, side) in sources.iter().zip([&a, &b]) {
            for note in source.damage_notes().into_iter().chain(side.missing.note()) {
                warn(&format!("{}: {note}", side.selection));
            }
        }
        let per = match a.steps {
            Some(_) => Per::Step,
            None => self.basis_without_steps([&a, &b])?,
        };
        let notes = surveys.map(|surveys| notes(&sources, &surveys, [&a, &b]));
        Ok(Comparison::new(a, b, per, notes.unwrap_or_default()))
    }

    fn open(&self, index: usize, progress: StartProgress) -> Result<Source, Error> {
        let (own, mut selection) = (&self.filters[index], self.query.selection.clone());
        selection.since = own.since.or(selection.since);
        selection.until = own.until.or(selection.until);
        selection.matches.extend(own.matches.iter().cloned());
        let source = Source::new(&self.stores[index], &selection)?.with_progress(progress);
        source.check_labels(&self.query.group_by)?;
        Ok(source)
    }

    /// The steps that the user has named, or else those of a loop that both sides have.
    fn count_steps(
        &self,
        sources: &mut [Source; 2],
        [a, b]: &[Survey; 2],
    ) -> Result<Option<[Counted; 2]>, Error> {
        let [a_source, b_source] = sources;
        if let Some(marker) = &self.step {
            return Ok(Some([
                a.count_marked(a_source, marker)?,
                b.count_marked(b_source, marker)?,
            ]));
        }
        let is_asked_for = self.per == Some(Per::Step);
        // A job allocates as it starts, and hardly at all in its steady state.
        let is_memory = self.query.profile_type == ProfileType::AllocBytes;
        // A range may mark a part of the step that the launches show, or several.
        if !is_asked_for && (is_memory || a.has_ranges() != b.has_ranges()) {
            return Ok(None);
        }
        let (in_a, in_b) = (
            a.kinds(a_source, is_asked_for),
            b.kinds(b_source, is_asked_for),
        );
        let kind = in_a.iter().copied().find(|kind| in_b.contains(kind));
        // A graph hides what kind of step it is.
        let is_same_loop = matches!(
            (&in_a[..], &in_b[..]),
            ([LoopKind::Other], [_]) | ([_], [LoopKind::Other])
        );
        let both = a
            .count(kind)
            .zip(b.count(kind))
            .filter(|_| kind.is_some() || is_same_loop);
        Ok(both.map(Into::into))
    }

    fn basis_without_steps(&self, sides: [&Side; 2]) -> Result<Per, Error> {
        let [a, b] = &self.filters;
        match self.per {
            Some(Per::Step) => Err(Error::Usage(
                "found no steps: name them by --step-range NAME or --step-kernel REGEX".into(),
            )),
            Some(per) => Ok(per),
            // The totals of two time ranges depend on where they were cut. More calls show per second
            // and slower calls show per call, so the basis with the greater change is taken.
            None if (a.since, a.until) != (b.since, b.until) => {
                let [second, call] = [Per::Second, Per::Call].map(|per| measures(sides, per).1);
                Ok(if call > second {
                    Per::Call
                } else {
                    Per::Second
                })
            }
            None if a.matches != b.matches => Ok(Per::Process),
            None => Ok(Per::Total),
        }
    }
}

/// What the steady steps do not show, so that a change outside them does not pass unseen.
fn notes(sources: &[Source; 2], surveys: &[Survey; 2], sides: [&Side; 2]) -> Vec<String> {
    const NAMED: usize = 3;
    let steady = (0..2).filter(|index| sides[*index].steady_state);
    let mut notes = Vec::from_iter(steady.filter_map(|at| surveys[at].left_out(["A", "B"][at])));
    let [in_a, mut new] = [0, 1].map(|index| surveys[index].operations(&sources[index]));
    let profile = &sides[1].profile;
    let compared = BTreeSet::from_iter(
        profile
            .samples
            .iter()
            .filter_map(|it| it.operation.as_ref()),
    );
    new.retain(|name| !in_a.contains(name) && !compared.contains(name));
    if profile.profile_type == ProfileType::GpuTime && sides[1].steady_state && !new.is_empty() {
        let short_names = sources[1].short_names();
        let names = Vec::from_iter(new.iter().take(NAMED).map(|name| short_names.get(name)));
        let more = if new.len() > NAMED { ", and more" } else { "" };
        notes.push(format!(
            "Outside its steady steps, B runs new work: {}{more}.",
            names.join(", ")
        ));
    }
    notes
}
