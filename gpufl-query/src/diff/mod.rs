//! Compares two recordings, or two selections from one store.

mod comparison;
mod side;

use std::path::PathBuf;
use std::slice;

use self::comparison::measures;
pub use self::comparison::{Comparison, Measure, Pair, Row};
pub use self::side::{Per, Side, Step};
use crate::{Error, Match, Moment, Query, Selection, Source, StartProgress};

/// What to compare.
#[derive(Clone, Debug)]
pub struct Diff {
    /// The recording or store of A, and that of B.
    pub dirs: [PathBuf; 2],
    /// The filters of A alone, and those of B alone.
    pub filters: [SideFilters; 2],
    /// The profile to compare, and the filters of both sides.
    pub query: Query,
    /// What to divide by. Without it, the basis follows from the steps and the filters.
    pub per: Option<Per>,
    /// What marks a step. Without it, NVTX ranges with the usual names are looked for.
    pub step: Option<Step>,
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
        let (mut a_source, mut a) = self.read_side(0, progress)?;
        let (mut b_source, mut b) = self.read_side(1, progress)?;
        let mut step = self.step.clone();
        if step.is_none() && self.per.is_none_or(|per| per == Per::Step) {
            let in_b = b.step_ranges(&mut b_source)?;
            let mut in_a = a.step_ranges(&mut a_source)?.into_iter();
            step = in_a.find(|name| in_b.contains(name)).map(Step::Range);
        }
        for (source, side) in [(&mut a_source, &mut a), (&mut b_source, &mut b)] {
            if let Some(step) = &step {
                self.count_whole_steps(source, side, step)?;
            }
            for note in source.damage_notes().into_iter().chain(side.missing.note()) {
                warn(&format!("{}: {note}", side.selection));
            }
            side.defect = source.defect();
        }
        let per = match step {
            Some(_) => Per::Step,
            None => self.basis_without_steps([&a, &b])?,
        };
        Ok(Comparison::new(a, b, per))
    }

    fn read_side(&self, index: usize, progress: StartProgress) -> Result<(Source, Side), Error> {
        let (own, mut selection) = (&self.filters[index], self.query.selection.clone());
        selection.since = own.since.or(selection.since);
        selection.until = own.until.or(selection.until);
        selection.matches.extend(own.matches.iter().cloned());
        let mut source =
            Source::open(slice::from_ref(&self.dirs[index]), &selection)?.with_progress(progress);
        source.check_labels(&self.query.group_by)?;
        let side = Side::read(&mut source, &self.query)?;
        Ok((source, side))
    }

    /// A time can cut a step in two, so each end that was given moves in to the start of a step.
    fn count_whole_steps(
        &self,
        source: &mut Source,
        side: &mut Side,
        step: &Step,
    ) -> Result<(), Error> {
        let whole = side.count_steps(source, step)?;
        let Selection { since, until, .. } = source.selection;
        let Some(whole) = whole.filter(|_| since.or(until).is_some()) else {
            return Ok(());
        };
        let (selection, period_ns) = (side.selection.clone(), side.step_period_ns);
        source.time_range.start = since.map_or(i64::MIN, |_| whole.start);
        source.time_range.end = until.map_or(i64::MAX, |_| whole.end);
        *side = Side::read(source, &self.query)?;
        side.count_steps(source, step)?;
        (side.selection, side.step_period_ns) = (selection, period_ns);
        Ok(())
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
