//! Chooses a series' labels, makes them valid for every server, and bounds how many sets there are.

use std::collections::HashMap;

use gpufl_store::{Labels, ProfileType, Timestamp};
use xxhash_rust::xxh3::xxh3_64;

/// Pyroscope takes 30, and adds some of its own.
const MAX_LABELS: usize = 22;
const MAX_NAME_BYTES: usize = 256;
const MAX_VALUE_BYTES: usize = 1024;
/// Sent only on request: each has a new value for every process or range.
const UNBOUNDED: [&str; 4] = ["container_id", "pid", "process", "range"];
const SERIES_LIFETIME_NS: u64 = 3600 * 1_000_000_000;

pub(super) const SERVICE_NAME: &str = "service_name";

/// The labels of `all` that are `wanted`, under valid names. `service_name` is always there.
pub(super) fn choose(all: &Labels, wanted: Option<&[String]>, estimated: bool) -> Labels {
    let is_wanted = |key: &String| match wanted {
        Some(wanted) => {
            key == SERVICE_NAME
                || wanted
                    .iter()
                    .any(|name| valid_name(name) == valid_name(key))
        }
        None => !UNBOUNDED.contains(&key.as_str()),
    };
    let mut candidates: Vec<_> = all
        .iter()
        .filter(|(key, value)| is_wanted(key) && !value.trim().is_empty())
        .collect();
    // If names collide or there are too many, prefer `service_name` and `host`, and then names that
    // were valid already.
    candidates.sort_by_key(|(key, _)| {
        (
            ![SERVICE_NAME, "host"].contains(&key.as_str()),
            valid_name(key) != **key,
        )
    });
    let mut labels = Labels::new();
    if estimated {
        labels.insert("estimated".into(), "true".into());
    }
    for (key, value) in candidates {
        if labels.len() < MAX_LABELS {
            let value = value.trim();
            labels
                .entry(valid_name(key))
                .or_insert_with(|| value[..value.floor_char_boundary(MAX_VALUE_BYTES)].into());
        }
    }
    labels
        .entry(SERVICE_NAME.into())
        .or_insert_with(|| "unknown".into());
    labels
}

/// A Prometheus label name that is not reserved.
fn valid_name(name: &str) -> String {
    let safe = name
        .chars()
        .take(MAX_NAME_BYTES)
        .map(|c| if c.is_ascii_alphanumeric() { c } else { '_' });
    let safe: String = safe.collect();
    let usable = safe.starts_with(|c: char| !c.is_ascii_digit()) && !safe.starts_with("__");
    if usable {
        safe
    } else {
        format!("label_{safe}")
    }
}

/// The series of the last hour of data.
pub(super) struct ActiveSeries {
    limit: usize,
    last_used: HashMap<u64, Timestamp>,
}

impl ActiveSeries {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            last_used: HashMap::new(),
        }
    }

    /// The labels to send. Past the limit, a new series gets the labels of an overflow series, so
    /// that totals stay right.
    pub fn admit(&mut self, profile_type: ProfileType, labels: &Labels, time: Timestamp) -> Labels {
        let key = xxh3_64(format!("{profile_type}{labels:?}").as_bytes());
        if !self.last_used.contains_key(&key) && self.last_used.len() >= self.limit {
            self.last_used
                .retain(|_, used| used.0.abs_diff(time.0) < SERIES_LIFETIME_NS);
            if self.last_used.len() >= self.limit {
                let mut rest = labels.clone();
                rest.retain(|key, _| ["host", "estimated"].contains(&key.as_str()));
                rest.insert(SERVICE_NAME.into(), "gpufl_overflow".into());
                return rest;
            }
        }
        self.last_used.insert(key, time);
        labels.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(pairs: &[(&str, &str)]) -> Labels {
        pairs
            .iter()
            .map(|&(key, value)| (key.into(), value.into()))
            .collect()
    }

    #[test]
    fn names_are_made_valid_and_stay_unique() {
        let all = labels(&[
            ("a-b", "1"),
            ("a.b", "2"),
            ("a_b", "3"),
            ("9é", "4"),
            ("__name__", "5"),
            ("empty", " "),
            ("pid", "6"),
        ]);
        let expected = [
            ("a_b", "3"),
            ("label_9_", "4"),
            ("label___name__", "5"),
            (SERVICE_NAME, "unknown"),
        ];
        assert_eq!(choose(&all, None, false), labels(&expected));
        let expected = [
            ("estimated", "true"),
            ("pid", "6"),
            (SERVICE_NAME, "unknown"),
        ];
        assert_eq!(choose(&all, Some(&["pid".into()]), true), labels(&expected));
    }

    #[test]
    fn labels_are_bounded_in_number_and_size() {
        let mut all: Labels = (0..50)
            .map(|n| (format!("a{n}"), "€".repeat(900)))
            .collect();
        all.insert(SERVICE_NAME.into(), "train".into());
        let chosen = choose(&all, None, false);
        assert_eq!(
            (chosen.len(), chosen["a0"].len(), &*chosen[SERVICE_NAME]),
            (MAX_LABELS, 1023, "train")
        );
    }

    #[test]
    fn series_past_the_limit_share_one_until_others_retire() {
        let mut active = ActiveSeries::new(1);
        let mut admit = |name, time| {
            let labels = labels(&[(SERVICE_NAME, name)]);
            active.admit(ProfileType::GpuTime, &labels, Timestamp(time))[SERVICE_NAME].clone()
        };
        let admitted = [
            admit("a", 0),
            admit("b", 1),
            admit("a", 2),
            admit("b", 2 + SERIES_LIFETIME_NS as i64),
        ];
        assert_eq!(admitted, ["a", "gpufl_overflow", "a", "b"]);
    }
}
