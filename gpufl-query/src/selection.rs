//! The filters that every reader shares.

use std::fmt;
use std::str::FromStr;

use gpufl_store::RANGE_SEPARATOR;
use regex::Regex;

use crate::Moment;

/// Which events to read. The default selects them all.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// Only what began from this time on.
    pub since: Option<Moment>,
    /// Only what began before this time.
    pub until: Option<Moment>,
    /// Only these processes, unless it is empty.
    pub pids: Vec<u32>,
    /// Only GPU operations whose demangled name matches.
    pub kernel: Option<Regex>,
    /// Only what was called inside this NVTX range: `NAME`, `NAME@DOMAIN` or `OUTER > INNER`.
    pub range: Option<String>,
    /// Only where the labels meet these conditions.
    pub matches: Vec<Match>,
}

/// A condition on a label, parsed from `key=value` or `key!=value`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Match {
    pub(crate) key: String,
    value: String,
    equal: bool,
}

impl FromStr for Match {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (key, value) = text.split_once('=').unwrap_or_default();
        let (key, equal) = key
            .strip_suffix('!')
            .map_or((key, true), |key| (key, false));
        if key.is_empty() {
            return Err("expected KEY=VALUE or KEY!=VALUE, such as rank=0");
        }
        Ok(Self {
            key: key.into(),
            value: value.into(),
            equal,
        })
    }
}

impl fmt::Display for Match {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}{}={}",
            self.key,
            if self.equal { "" } else { "!" },
            self.value
        )
    }
}

impl Selection {
    /// The labels that it tests.
    pub(crate) fn label_keys(&self) -> impl Iterator<Item = &str> {
        self.matches.iter().map(|condition| condition.key.as_str())
    }

    /// Whether the conditions hold for the keys that `applies` accepts. Several `key=value` on one key
    /// are alternatives. A missing label counts as empty.
    pub(crate) fn labels_match(
        &self,
        applies: impl Fn(&str) -> bool,
        label: impl Fn(&str) -> Option<String>,
    ) -> bool {
        self.matches
            .iter()
            .filter(|condition| applies(&condition.key))
            .all(|condition| {
                let value = label(&condition.key).unwrap_or_default();
                let wanted = |other: &Match| {
                    other.equal && other.key == condition.key && other.value == value
                };
                if condition.equal {
                    self.matches.iter().any(wanted)
                } else {
                    condition.value != value
                }
            })
    }

    pub(crate) fn operation_matches(&self, name: Option<&str>) -> bool {
        self.kernel
            .as_ref()
            .is_none_or(|pattern| name.is_some_and(|name| pattern.is_match(name)))
    }

    pub(crate) fn range_matches(&self, path: Option<&str>) -> bool {
        let Some(wanted) = &self.range else {
            return true;
        };
        let wanted: Vec<_> = wanted.split(RANGE_SEPARATOR).collect();
        let open: Vec<_> = path
            .into_iter()
            .flat_map(|path| path.split(RANGE_SEPARATOR))
            .collect();
        open.windows(wanted.len()).any(|run| {
            run.iter()
                .zip(&wanted)
                .all(|(range, name)| is_named(range, name))
        })
    }
}

/// Whether `range`, which may end in `@domain`, is what a user means by `name`.
pub fn is_named(range: &str, name: &str) -> bool {
    range == name || range.rsplit_once('@').is_some_and(|(bare, _)| bare == name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_of_one_key_are_alternatives() {
        let holds = |conditions: &[&str]| {
            let matches = conditions
                .iter()
                .map(|text| text.parse().unwrap())
                .collect();
            let selection = Selection {
                matches,
                ..Selection::default()
            };
            selection.labels_match(|_| true, |key| (key == "rank").then(|| "1".into()))
        };
        assert!(holds(&["rank=0", "rank=1"]) && holds(&["rank!=0", "pod="]));
        assert!(!holds(&["rank=1", "pod=a"]) && !holds(&["rank!=0", "rank!=1"]));
        assert!("rank".parse::<Match>().is_err() && "!=1".parse::<Match>().is_err());
    }

    #[test]
    fn a_range_is_found_at_any_depth_by_its_whole_name() {
        let inside = |name: &str| {
            let selection = Selection {
                range: Some(name.into()),
                ..Selection::default()
            };
            selection.range_matches(Some("step > backward > reduce@NCCL"))
        };
        assert!(
            ["step", "reduce", "reduce@NCCL", "backward > reduce"]
                .into_iter()
                .all(inside)
        );
        assert!(
            !["ste", "NCCL", "step > reduce", "reduce@x"]
                .into_iter()
                .any(inside)
        );
    }
}
