//! Parses times as people type them, and formats them for messages and JSON.

use std::str::FromStr;

use jiff::tz::TimeZone;
use jiff::{Span, SpanRelativeTo, Timestamp, civil};

/// A point in time, as given to `--since` or `--until`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    /// Nanoseconds since the Unix epoch.
    At(i64),
    /// Nanoseconds after the recording's start.
    AfterStart(i64),
}

impl Moment {
    /// Nanoseconds since the Unix epoch, in a recording that began at `start`.
    pub(crate) fn resolve(self, start: i64) -> i64 {
        match self {
            Self::At(at) => at,
            Self::AfterStart(offset) => start.saturating_add(offset),
        }
    }

    fn parse(text: &str, now: Timestamp, zone: &TimeZone) -> Option<Self> {
        let at = |time: Timestamp| i64::try_from(time.as_nanosecond()).ok().map(Self::At);
        let local = |time: civil::DateTime| at(zone.to_timestamp(time).ok()?);
        let today = zone.to_datetime(now).date();
        match text {
            "now" => return at(now),
            "today" => return local(today.into()),
            "yesterday" => return local(today.yesterday().ok()?.into()),
            _ => {}
        }
        if let Some(offset) = text.strip_prefix('+') {
            return parse_length(offset).ok().map(Self::AfterStart);
        }
        if let Ok(time) = text.parse::<Timestamp>() {
            return at(time);
        }
        if let Ok(time) = text.parse::<civil::DateTime>() {
            return local(time);
        }
        // Without the colon, a bare `10` would pass for ten o'clock.
        if text.contains(':') {
            let padded = if text.find(':') == Some(1) {
                format!("0{text}")
            } else {
                text.into()
            };
            return local(today.to_datetime(padded.parse().ok()?));
        }
        let ago = parse_length(text.trim_start_matches('-').trim_end_matches(" ago")).ok()?;
        let now = i64::try_from(now.as_nanosecond()).ok()?;
        Some(Self::At(now.saturating_sub(ago)))
    }
}

impl FromStr for Moment {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text.trim(), Timestamp::now(), &TimeZone::system()).ok_or_else(|| {
            "expected a time such as 10m (ago), +60s (after the recording's start), 14:30, \
             \"2025-03-01 14:30\" (local) or 2025-03-01T14:30:00Z"
                .into()
        })
    }
}

/// The nanoseconds in a length of time such as `90s`, `1.5h` or `2d 3h`.
pub fn parse_length(text: &str) -> Result<i64, String> {
    text.parse::<Span>()
        .and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()))
        .ok()
        .and_then(|duration| i64::try_from(duration.as_nanos()).ok())
        .filter(|ns| *ns >= 0)
        .ok_or_else(|| "expected a length of time with its unit, such as 500ms, 30s or 2h".into())
}

fn timestamp(ns: i64) -> Timestamp {
    // Every `i64` of nanoseconds is within jiff's range.
    Timestamp::from_nanosecond(ns.into()).unwrap_or(Timestamp::UNIX_EPOCH)
}

/// Nanoseconds since the epoch, in RFC 3339 with no digit lost.
pub fn rfc3339(ns: i64) -> String {
    format!("{:.9}", timestamp(ns))
}

/// Nanoseconds since the epoch, to the second, in a form that `--since` takes back.
pub fn readable(ns: i64) -> String {
    format!("{:.0}", timestamp(ns))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Option<Moment> {
        let now = "2025-03-01T12:00:00Z".parse().unwrap();
        Moment::parse(text, now, &TimeZone::fixed(jiff::tz::offset(2)))
    }

    #[test]
    fn times_are_taken_as_people_type_them() {
        for (text, expected) in [
            ("now", "2025-03-01T12:00:00Z"),
            ("10m", "2025-03-01T11:50:00Z"),
            ("-10m", "2025-03-01T11:50:00Z"),
            ("1.5h ago", "2025-03-01T10:30:00Z"),
            ("2d", "2025-02-27T12:00:00Z"),
            ("2025-01-02T03:04:05+01:00", "2025-01-02T02:04:05Z"),
            ("2025-01-02 03:04", "2025-01-02T01:04:00Z"),
            ("2025-01-02", "2025-01-01T22:00:00Z"),
            ("9:30", "2025-03-01T07:30:00Z"),
            ("yesterday", "2025-02-27T22:00:00Z"),
        ] {
            assert_eq!(
                readable(parse(text).expect(text).resolve(0)),
                expected,
                "{text}"
            );
        }
        assert_eq!(parse("+60s"), Some(Moment::AfterStart(60_000_000_000)));
    }

    #[test]
    fn a_guess_is_refused() {
        for text in [
            "",
            "10",
            "+10",
            "soon",
            "2025-13-01",
            "9999-01-01",
            "25:00",
            "3 months",
        ] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
