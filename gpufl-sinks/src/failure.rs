//! Why a request failed, sorted by what to do about it.

use std::time::Duration;

use gpufl_proto::{Message, rpc};
use http::{HeaderMap, StatusCode};
use tonic::Code;

use crate::SinkKind;
use crate::error::chain;

/// No server's word holds a sink back for longer.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);
/// Words that show an outage behind the code `Unknown` or `Internal`. tonic has the first four for
/// an answer that broke off or came from a proxy, and Pyroscope's OTLP service the rest.
const OUTAGES: [&str; 7] = [
    "protocol error",
    "grpc-status header missing",
    "Unexpected EOF",
    "Missing response message",
    "resource_exhausted: ",
    "unavailable: ",
    "deadline_exceeded: ",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// It may pass. Try again, no sooner than this.
    Passing(Duration),
    /// The fault may be the server's or the data's. Try again likewise, but not for ever.
    Unexplained(Duration),
    /// Nothing is wrong with the data, but someone must mend a setting or the server. Keep the data.
    Blocked,
    /// Send less at a time.
    TooLarge,
    /// The server takes nothing this old. Count the data, and go on.
    TooOld,
    /// The server will never take this data. Count it, and go on.
    Refused,
}

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub verdict: Verdict,
    pub message: String,
}

impl Failure {
    pub fn passing(message: impl Into<String>) -> Self {
        Self {
            verdict: Verdict::Passing(Duration::ZERO),
            message: message.into(),
        }
    }

    pub fn blocked(message: impl ToString) -> Self {
        Self {
            verdict: Verdict::Blocked,
            message: message.to_string(),
        }
    }

    pub fn from_http(kind: SinkKind, status: StatusCode, headers: &HeaderMap, body: &str) -> Self {
        let verdict = match status.as_u16() {
            413 => Verdict::TooLarge,
            // Not the plain text with which a server or a proxy turns away the wrong protocol.
            400 if body.contains("HTTPS") => Verdict::Blocked,
            400 | 422 => Verdict::Refused,
            429 | 502..=504 => Verdict::Passing(retry_after(headers)),
            408 | 409 | 425 | 500 | 505.. => match kind {
                SinkKind::Otlp => Verdict::Refused,
                _ => Verdict::Unexplained(retry_after(headers)),
            },
            _ => Verdict::Blocked,
        };
        Self {
            verdict: by_text(body).unwrap_or(verdict),
            message: format!("HTTP {status}: {}", body.trim()),
        }
    }

    pub fn from_grpc(kind: SinkKind, status: &tonic::Status) -> Self {
        let asked = retry_info(status.details());
        let wait = asked.unwrap_or_default().min(MAX_RETRY_AFTER);
        let wait = wait.max(retry_after(status.metadata().as_ref()));
        let cause = std::error::Error::source(status).map(chain);
        let is_outage =
            cause.is_some() || OUTAGES.iter().any(|sign| status.message().contains(sign));
        let verdict = match (status.code(), kind) {
            (Code::InvalidArgument, _) => Verdict::Refused,
            (Code::Unauthenticated | Code::PermissionDenied | Code::Unimplemented, _) => {
                Verdict::Blocked
            }
            (Code::Cancelled | Code::DeadlineExceeded | Code::Aborted, _)
            | (Code::OutOfRange | Code::Unavailable | Code::DataLoss, _) => Verdict::Passing(wait),
            (Code::ResourceExhausted, _) if asked.is_some() || !wait.is_zero() => {
                Verdict::Passing(wait)
            }
            _ if is_outage => Verdict::Passing(wait),
            // OTLP forbids a retry on any other code. Parca says `Unknown` of data that it cannot use.
            (_, SinkKind::Otlp) | (Code::Unknown, SinkKind::Parca) => Verdict::Refused,
            (Code::NotFound | Code::FailedPrecondition, _) => Verdict::Blocked,
            _ => Verdict::Unexplained(wait),
        };
        let message = format!(
            "gRPC {:?}: {}",
            status.code(),
            cause.as_deref().unwrap_or(status.message())
        );
        Self {
            verdict: by_text(status.message()).unwrap_or(verdict),
            message,
        }
    }
}

impl From<gpufl_store::Error> for Failure {
    fn from(error: gpufl_store::Error) -> Self {
        Self::blocked(error)
    }
}

impl From<crate::Error> for Failure {
    fn from(error: crate::Error) -> Self {
        Self::blocked(error)
    }
}

/// Codes do not tell these apart, and Pyroscope's OTLP service gives every error the code `Unknown`.
fn by_text(message: &str) -> Option<Verdict> {
    // A profile that is ahead of Pyroscope's window will come into it. Its times sort as text.
    let after = |words| Some(message.split_once(words)?.1);
    if let (Some(time), Some(end)) = (after("profile timestamp: "), after(" ends at "))
        && time > end
    {
        return Some(Verdict::Passing(Duration::ZERO));
    }
    const SIGNS: [(&str, Verdict); 9] = [
        ("outside of ingestion window", Verdict::TooOld),
        ("larger than max", Verdict::TooLarge),
        ("larger than configured max", Verdict::TooLarge),
        ("message length too large", Verdict::TooLarge),
        ("size exceeds limit of", Verdict::TooLarge),
        ("exceeds the size limit", Verdict::TooLarge),
        ("exceeds maximum allowed size", Verdict::TooLarge),
        ("exceeds the samples count limit", Verdict::TooLarge),
        ("invalid_argument: ", Verdict::Refused),
    ];
    SIGNS
        .into_iter()
        .find(|(sign, _)| message.contains(sign))
        .map(|(_, verdict)| verdict)
}

fn retry_after(headers: &HeaderMap) -> Duration {
    let header = |name| headers.get(name)?.to_str().ok();
    let date = |text| {
        let time = jiff::fmt::rfc2822::DateTimeParser::new()
            .parse_timestamp(text)
            .ok()?;
        jiff::Timestamp::now().duration_until(time).try_into().ok()
    };
    let seconds = header("retry-after").and_then(|text| {
        text.parse()
            .ok()
            .map(Duration::from_secs)
            .or_else(|| date(text))
    });
    let pushback = header("grpc-retry-pushback-ms")
        .and_then(|text| text.parse().ok())
        .map(Duration::from_millis);
    seconds
        .max(pushback)
        .unwrap_or_default()
        .min(MAX_RETRY_AFTER)
}

fn retry_info(details: &[u8]) -> Option<Duration> {
    let details = rpc::Status::decode(details).unwrap_or_default().details;
    let info = details
        .iter()
        .find(|detail| detail.type_url.ends_with("google.rpc.RetryInfo"));
    let info = rpc::RetryInfo::decode(&*info?.value).ok()?;
    let delay = info.retry_delay.unwrap_or_default();
    let seconds = Duration::from_secs(delay.seconds.max(0) as u64);
    Some(seconds + Duration::from_nanos(delay.nanos.max(0) as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_says_when_to_come_back() {
        let http = |value: &str| {
            let headers =
                HeaderMap::from_iter([(http::header::RETRY_AFTER, value.parse().unwrap())]);
            Failure::from_http(SinkKind::Otlp, StatusCode::TOO_MANY_REQUESTS, &headers, "").verdict
        };
        assert_eq!(http("7"), Verdict::Passing(Duration::from_secs(7)));
        assert_eq!(
            http("Fri, 01 Jan 2100 00:00:00 GMT"),
            Verdict::Passing(MAX_RETRY_AFTER)
        );
        assert_eq!(
            http("Thu, 01 Jan 1970 00:00:00 GMT"),
            Verdict::Passing(Duration::ZERO)
        );

        let info = rpc::RetryInfo {
            retry_delay: Some(rpc::Duration {
                seconds: 2,
                nanos: 5,
            }),
        };
        let any = rpc::Any {
            type_url: "type.googleapis.com/google.rpc.RetryInfo".into(),
            value: info.encode_to_vec(),
        };
        let details = rpc::Status {
            details: vec![any],
            message: String::new(),
        }
        .encode_to_vec();
        let status =
            tonic::Status::with_details(Code::ResourceExhausted, "slow down", details.into());
        assert_eq!(
            Failure::from_grpc(SinkKind::Otlp, &status).verdict,
            Verdict::Passing(Duration::new(2, 5))
        );
    }

    #[test]
    fn only_the_past_is_too_old() {
        let at = |hour| {
            by_text(&format!(
                "is outside of ingestion window (profile timestamp: 2026-01-01 {hour}:00:00 +0000 UTC, the ingestion \
             window starts at 2026-01-01 11:00:00 +0000 UTC and ends at 2026-01-01 12:10:00 +0000 UTC)"
            ))
        };
        assert_eq!(
            [at(10), at(13)],
            [Verdict::TooOld, Verdict::Passing(Duration::ZERO)].map(Some)
        );
    }

    const AT_ONCE: Verdict = Verdict::Passing(Duration::ZERO);
    const UNEXPLAINED: Verdict = Verdict::Unexplained(Duration::ZERO);

    #[test]
    fn http_statuses_are_sorted_by_the_protocol_s_rules() {
        for (kind, other) in [
            (SinkKind::Otlp, Verdict::Refused),
            (SinkKind::Pyroscope, UNEXPLAINED),
        ] {
            let http = |code| {
                let status = StatusCode::from_u16(code).unwrap();
                Failure::from_http(kind, status, &HeaderMap::new(), "").verdict
            };
            assert_eq!(
                [301, 401, 403, 404, 415, 501].map(http),
                [Verdict::Blocked; 6]
            );
            assert_eq!([429, 502, 503, 504].map(http), [AT_ONCE; 4]);
            assert_eq!([408, 409, 500, 507].map(http), [other; 4]);
            assert_eq!([400, 413].map(http), [Verdict::Refused, Verdict::TooLarge]);
        }
    }

    #[test]
    fn grpc_codes_are_sorted_by_the_protocol_s_rules() {
        let verdicts = |status: tonic::Status| {
            [SinkKind::Otlp, SinkKind::Parca, SinkKind::ArrowFlight]
                .map(|kind| Failure::from_grpc(kind, &status).verdict)
        };
        assert_eq!(
            verdicts(tonic::Status::unknown("no")),
            [Verdict::Refused, Verdict::Refused, UNEXPLAINED]
        );
        for code in [Code::Internal, Code::ResourceExhausted] {
            assert_eq!(
                verdicts(tonic::Status::new(code, "no")),
                [Verdict::Refused, UNEXPLAINED, UNEXPLAINED]
            );
        }
        let reset = std::io::Error::from(std::io::ErrorKind::ConnectionReset);
        for outage in [
            tonic::Status::unavailable("starting"),
            tonic::Status::from_error(reset.into()),
            tonic::Status::unknown("resource_exhausted: push rate limit exceeded"),
        ] {
            assert_eq!(verdicts(outage), [AT_ONCE; 3]);
        }
    }
}
