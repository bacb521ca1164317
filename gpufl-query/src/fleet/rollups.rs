//! Keeps a store's rollups, and chooses between them and the files that they sum.
//!
//! A rollup names its files, and stands in for them only while all of them are there. So rollups save
//! time, and a ranking is the same with any of them, or none.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use foldhash::HashMap;
use gpufl_store::{Access, Part, Rollups, Store, Table, Timestamp};

use super::sums::{self, SOURCES};
use crate::Error;
use crate::losses::LOOKAHEAD_NS;
use crate::math::intervals::Span;
use crate::scan::in_order;

/// A rollup has the files that end in one such period. With a longer one a ranking opens fewer files, and
/// sums more aggregates at the edges of its time.
const PERIOD_NS: i64 = 1_200_000_000_000;
/// A file is finished within this time of its last row.
const LAG_NS: i64 = 60_000_000_000;

/// What covers some time once.
pub struct Cover {
    pub rollups: Vec<Part>,
    /// The files that those leave, grouped as rollups would have them, with the end of each group's period.
    pub rest: Vec<(i64, Vec<Part>)>,
}

impl Cover {
    /// `list` gives the files of a table that may have rows in a time.
    pub fn of(
        time: Span,
        list: impl Fn(Table, Span, &[&str]) -> Result<Vec<Part>, Error>,
    ) -> Result<Self, Error> {
        let mut rest = HashMap::default();
        for (table, columns) in SOURCES {
            let lookahead = i64::from(table == Table::Losses) * LOOKAHEAD_NS;
            let time = Span::new(time.start, time.end.saturating_add(lookahead));
            let parts = list(table, time, columns)?.into_iter();
            rest.extend(parts.map(|part| (part.name(), part)));
        }
        let (all, mut rollups) = (list(Table::Rollups, time, &[])?, Vec::new());
        Part::fetch(&all)?;
        let load = |_: &Part| 1.0 / 64.0;
        let outline = |part: &Part| Ok(part.outline()?);
        in_order(&all, load, outline, |index, outline| {
            if let Some(outline) = outline
                && (outline.time).is_none_or(|(from, to)| from.0 >= time.start && to.0 <= time.end)
                && outline.sources.iter().all(|name| rest.contains_key(name))
                && !outline.sources.is_empty()
            {
                outline.sources.iter().for_each(|it| drop(rest.remove(it)));
                rollups.push(all[index].clone());
            }
        })?;

        let rest = Vec::from_iter(rest.into_values());
        Part::fetch(&rest)?;
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        in_order(&rest, load, outline, |index, outline| {
            let end = outline.and_then(|it| it.time).map_or(i64::MAX, |it| it.1.0);
            let segment = rest[index].segment();
            let key = (segment.recording, segment.date, period_end(end));
            groups.entry(key).or_default().push(rest[index].clone());
        })?;
        let rest = groups.into_iter().map(|((.., end), parts)| (end, parts));
        Ok(Self {
            rollups,
            rest: rest.collect(),
        })
    }
}

fn period_end(time: i64) -> i64 {
    time.saturating_add(PERIOD_NS - time.rem_euclid(PERIOD_NS))
}

/// How long after `now` [`roll_up`] may next have work.
pub fn next_roll_up(now: Timestamp) -> Duration {
    Duration::from_nanos((period_end(now.0 - LAG_NS) + LAG_NS).abs_diff(now.0))
}

/// Adds the rollups that today's and yesterday's files lack, unless another process is at it.
pub fn roll_up(folder: &Path, access: Access, now: Timestamp) -> Result<(), Error> {
    let store = Store::unchecked(&[folder]);
    let dates = now.before(Duration::from_secs(86_400)).date()..=now.date();
    let mut due = Cover::of(Span::ALL, |table, _, columns| {
        let scan = store.scan(table).columns(columns);
        Ok(scan.dates(dates.clone()).parts()?)
    })?
    .rest;
    due.retain(|(end, _)| *end <= now.0 - LAG_NS);
    if due.is_empty() {
        return Ok(());
    }
    let Some(mut rollups) = Rollups::lock(folder, access)? else {
        return Ok(());
    };
    for (_, parts) in due {
        let rollup = sums::of(&parts, Span::ALL)?;
        if check_whole(&store, &parts).is_ok() {
            rollups.add(&rollup)?;
        }
    }
    Ok(())
}

/// Fails if one of `parts` could not be read to its end, since the work that it held would pass for idle time.
pub fn check_whole(store: &Store, parts: &[Part]) -> Result<(), Error> {
    let mut skipped = store.skipped().into_iter();
    match skipped.find(|file| parts.iter().any(|it| file.segment == Some(it.segment()))) {
        None => Ok(()),
        Some(file) => Err(Error::Store(gpufl_store::Error::Unreadable {
            path: file.path,
            reason: format!("{}. It is damaged: move it out of the store", file.reason),
        })),
    }
}
