//! What a source says of itself: its filters, its damage, and why a selection is wrong or empty.

use std::collections::BTreeSet;

use super::Source;
use super::catalog::{Catalog, RANGE_KEY};
use crate::Error;
use crate::math::intervals::Span;
use crate::time::readable;

impl Source {
    /// Refuses a label key, in the selection or in `group_by`, that nothing has. It is probably a typo.
    pub fn check_labels(&self, group_by: &[String]) -> Result<(), Error> {
        // The selected time may lack a label that is no typo.
        (self.check_labels_in(&self.catalog, group_by))
            .or_else(|_| self.check_labels_in(&Catalog::load(&self.store.whole())?, group_by))
    }

    fn check_labels_in(&self, catalog: &Catalog, group_by: &[String]) -> Result<(), Error> {
        let known = catalog.keys();
        let matched = self.selection.label_keys();
        let mut keys = matched.chain(
            group_by
                .iter()
                .map(String::as_str)
                .filter(|key| *key != RANGE_KEY),
        );
        match keys.find(|key| !known.contains(key)) {
            Some(key) => Err(Error::Usage(format!(
                "nothing in {} has the label `{key}`. The labels are: {}",
                self.title,
                Vec::from_iter(known).join(", ")
            ))),
            None => Ok(()),
        }
    }

    /// Notes on a killed writer, on missing raw events, and on each file that could not be read.
    pub fn damage_notes(&self) -> Vec<String> {
        let missing = self.damaged_until.map(|time| {
            format!(
                "Some raw events before {} are missing or damaged, so the totals up to then come from the aggregates.",
                readable(time)
            )
        });
        let files = self.store.skipped().into_iter();
        let files = files.map(|file| format!("Skipped {}: {}.", file.path.display(), file.reason));
        let killed = self.cut_short_at.map(|time| {
            format!(
                "gpufl was killed at about {}, so the recording is cut short there, and its last second may be missing.",
                readable(time)
            )
        });
        killed.into_iter().chain(missing).chain(files).collect()
    }

    /// Says so if what has been read so far had a missing or damaged file, or was cut short.
    pub(crate) fn defect(&self) -> Option<String> {
        if self.damaged_until.is_some() || !self.damaged_segments().is_empty() {
            return Some(format!("{} has missing or damaged files", self.title));
        }
        self.cut_short_at
            .map(|_| format!("{} was cut short", self.title))
    }

    /// The filters in force, as options.
    pub(crate) fn filters(&self) -> Vec<String> {
        let (selection, Span { start, end }) = (&self.selection, self.time_range);
        let (since, until) = (selection.since, selection.until);
        let mut options = Vec::new();
        options.extend(since.map(|_| format!("--since {}", readable(start))));
        options.extend(until.map(|_| format!("--until {}", readable(end))));
        options.extend(selection.pids.iter().map(|pid| format!("--pid {pid}")));
        options.extend(
            selection
                .kernel
                .iter()
                .map(|name| format!("--kernel {name}")),
        );
        options.extend(selection.range.iter().map(|name| format!("--range {name}")));
        options.extend(selection.matches.iter().map(|m| format!("--match {m}")));
        options
    }

    /// The directories and the filters, as they would be typed.
    pub fn describe(&self) -> String {
        [vec![self.title.clone()], self.filters()]
            .concat()
            .join(" ")
    }

    /// The error for a selection that holds no `what`, with what there is to choose from.
    pub fn nothing_selected(&self, what: &str) -> Error {
        const SHOWN: usize = 12;
        let filters = self.filters();
        let mut text = format!("found no {what} in {}", self.title);
        if filters.is_empty() {
            text += ". `gpufl report` shows what it holds, and why a process was not traced";
        } else {
            text += &format!(" with {}. Widen the filters", filters.join(" "));
        }

        let then = if self.time_range == Span::ALL {
            ""
        } else {
            " in that time"
        };
        if self.time_range != Span::ALL
            && let Ok(Some(began)) = self.start()
        {
            text += &format!(". The recording began at {}", readable(began));
        }
        let matched = self.selection.label_keys();
        let by_pid = self.selection.pids.first().map(|_| "pid");
        for key in matched.chain(by_pid).collect::<BTreeSet<_>>() {
            let mut values = Vec::from_iter(self.catalog.values(key));
            if values.len() > SHOWN {
                values.splice(SHOWN.., ["…".into()]);
            }
            text += &match values.as_slice() {
                [] => format!(". Nothing has a {key}{then}"),
                _ => format!(". Values of {key}{then}: {}", values.join(", ")),
            };
        }
        Error::EmptySelection(text)
    }
}
