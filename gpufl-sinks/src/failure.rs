//! Classifies a failed request by what to do about it.

use std::time::Duration;

use gpufl_proto::{Message, rpc};
use http::{HeaderMap, StatusCode};
use tonic::Code;

use crate::SinkKind;
use crate::error::chain;

/// The longest wait that a server may ask for.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);
/// Messages which show that an `Unknown` or `Internal` status is really an outage. tonic gives the
/// first four for a response that broke off or came from a proxy. Pyroscope's OTLP service gives
/// the rest, and by HTTP gives them with 500.
const OUTAGE_MESSAGES: [&str; 7] = [
    "protocol error",
    "grpc-status header missing",
    "Unexpected EOF",
    "Missing response message",
    "resource_exhausted: ",
    "unavailable: ",
    "deadline_exceeded: ",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FailureKind {
    /// An outage or a rate limit. Retry, after at least this long.
    Transient(Duration),
    /// The cause may be the server or the data. Retry after at least this long, and drop the data
    /// if it keeps failing.
    Unexplained(Duration),
    /// Nothing is wrong with the data, but someone must fix a setting or the server. Keep the data.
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
    pub kind: FailureKind,
    pub message: String,
}

impl Failure {
    pub fn transient(message: impl Into<String>) -> Self {
        Self {
            kind: FailureKind::Transient(Duration::ZERO),
            message: message.into(),
        }
    }

    pub fn blocked(message: impl ToString) -> Self {
        Self {
            kind: FailureKind::Blocked,
            message: message.to_string(),
        }
    }

    /// The least time before a retry.
    pub fn wait(&self) -> Duration {
        match self.kind {
            FailureKind::Transient(wait) | FailureKind::Unexplained(wait) => wait,
            _ => Duration::ZERO,
        }
    }

    pub fn from_http(sink: SinkKind, status: StatusCode, headers: &HeaderMap, body: &str) -> Self {
        let kind = match status.as_u16() {
            413 => FailureKind::TooLarge,
            // A server or a proxy answers 400 to plain HTTP on a TLS port. That is a wrong URL, not
            // bad data.
            400 if body.contains("HTTPS") => FailureKind::Blocked,
            400 | 422 => FailureKind::Refused,
            429 | 502..=504 => FailureKind::Transient(retry_after(headers)),
            500 if is_outage(body) => FailureKind::Transient(retry_after(headers)),
            408 | 409 | 425 | 500 | 505.. => match sink {
                SinkKind::Otlp => FailureKind::Refused,
                _ => FailureKind::Unexplained(retry_after(headers)),
            },
            _ => FailureKind::Blocked,
        };
        Self {
            kind: kind_from_message(body).unwrap_or(kind),
            message: format!("HTTP {status}: {}", body.trim()),
        }
    }

    pub fn from_grpc(sink: SinkKind, status: &tonic::Status) -> Self {
        let asked = retry_info(status.details());
        let wait = asked.unwrap_or_default().min(MAX_RETRY_AFTER);
        let wait = wait.max(retry_after(status.metadata().as_ref()));
        let cause = std::error::Error::source(status).map(chain);
        let is_outage = cause.is_some() || is_outage(status.message());
        let kind = match (status.code(), sink) {
            (Code::InvalidArgument, _) => FailureKind::Refused,
            (Code::Unauthenticated | Code::PermissionDenied | Code::Unimplemented, _) => {
                FailureKind::Blocked
            }
            (Code::Cancelled | Code::DeadlineExceeded | Code::Aborted, _)
            | (Code::OutOfRange | Code::Unavailable | Code::DataLoss, _) => {
                FailureKind::Transient(wait)
            }
            (Code::ResourceExhausted, _) if asked.is_some() || !wait.is_zero() => {
                FailureKind::Transient(wait)
            }
            _ if is_outage => FailureKind::Transient(wait),
            // OTLP forbids a retry on any other code. Parca says `Unknown` of data that it cannot use.
            (_, SinkKind::Otlp) | (Code::Unknown, SinkKind::Parca) => FailureKind::Refused,
            (Code::NotFound | Code::FailedPrecondition, _) => FailureKind::Blocked,
            _ => FailureKind::Unexplained(wait),
        };
        let message = format!(
            "gRPC {:?}: {}",
            status.code(),
            cause.as_deref().unwrap_or(status.message())
        );
        Self {
            kind: kind_from_message(status.message()).unwrap_or(kind),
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

fn is_outage(message: &str) -> bool {
    OUTAGE_MESSAGES.iter().any(|words| message.contains(words))
}

/// Classifies by the server's message. Status codes do not tell data that is too old from data that
/// is too large, and Pyroscope's OTLP service gives every error the code `Unknown`.
fn kind_from_message(message: &str) -> Option<FailureKind> {
    // Pyroscope uses one message for profiles that are too old and too new. One that is too new
    // will be accepted later. The two times in the message can be compared as text.
    let after = |words| Some(message.split_once(words)?.1);
    if let (Some(time), Some(end)) = (after("profile timestamp: "), after(" ends at "))
        && time > end
    {
        return Some(FailureKind::Transient(Duration::ZERO));
    }
    const PATTERNS: [(&str, FailureKind); 9] = [
        ("outside of ingestion window", FailureKind::TooOld),
        ("larger than max", FailureKind::TooLarge),
        ("larger than configured max", FailureKind::TooLarge),
        ("message length too large", FailureKind::TooLarge),
        ("size exceeds limit of", FailureKind::TooLarge),
        ("exceeds the size limit", FailureKind::TooLarge),
        ("exceeds maximum allowed size", FailureKind::TooLarge),
        ("exceeds the samples count limit", FailureKind::TooLarge),
        ("invalid_argument: ", FailureKind::Refused),
    ];
    PATTERNS
        .into_iter()
        .find(|(pattern, _)| message.contains(pattern))
        .map(|(_, kind)| kind)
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
            Failure::from_http(SinkKind::Otlp, StatusCode::TOO_MANY_REQUESTS, &headers, "").kind
        };
        assert_eq!(http("7"), FailureKind::Transient(Duration::from_secs(7)));
        assert_eq!(
            http("Fri, 01 Jan 2100 00:00:00 GMT"),
            FailureKind::Transient(MAX_RETRY_AFTER)
        );
        assert_eq!(
            http("Thu, 01 Jan 1970 00:00:00 GMT"),
            FailureKind::Transient(Duration::ZERO)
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
            Failure::from_grpc(SinkKind::Otlp, &status).kind,
            FailureKind::Transient(Duration::new(2, 5))
        );
    }

    #[test]
    fn only_the_past_is_too_old() {
        let at = |hour| {
            kind_from_message(&format!(
                "is outside of ingestion window (profile timestamp: 2026-01-01 {hour}:00:00 +0000 UTC, the ingestion \
             window starts at 2026-01-01 11:00:00 +0000 UTC and ends at 2026-01-01 12:10:00 +0000 UTC)"
            ))
        };
        assert_eq!(
            [at(10), at(13)],
            [FailureKind::TooOld, FailureKind::Transient(Duration::ZERO)].map(Some)
        );
    }

    const TRANSIENT: FailureKind = FailureKind::Transient(Duration::ZERO);
    const UNEXPLAINED: FailureKind = FailureKind::Unexplained(Duration::ZERO);

    #[test]
    fn http_statuses_are_sorted_by_the_protocol_s_rules() {
        for (sink, other) in [
            (SinkKind::Otlp, FailureKind::Refused),
            (SinkKind::Pyroscope, UNEXPLAINED),
        ] {
            let http = |code| {
                let status = StatusCode::from_u16(code).unwrap();
                Failure::from_http(sink, status, &HeaderMap::new(), "").kind
            };
            assert_eq!(
                [301, 401, 403, 404, 415, 501].map(http),
                [FailureKind::Blocked; 6]
            );
            assert_eq!([429, 502, 503, 504].map(http), [TRANSIENT; 4]);
            assert_eq!([408, 409, 500, 507].map(http), [other; 4]);
            assert_eq!(
                [400, 413].map(http),
                [FailureKind::Refused, FailureKind::TooLarge]
            );
        }
    }

    #[test]
    fn grpc_codes_are_sorted_by_the_protocol_s_rules() {
        let kinds = |status: tonic::Status| {
            [SinkKind::Otlp, SinkKind::Parca, SinkKind::ArrowFlight]
                .map(|sink| Failure::from_grpc(sink, &status).kind)
        };
        assert_eq!(
            kinds(tonic::Status::unknown("no")),
            [FailureKind::Refused, FailureKind::Refused, UNEXPLAINED]
        );
        for code in [Code::Internal, Code::ResourceExhausted] {
            assert_eq!(
                kinds(tonic::Status::new(code, "no")),
                [FailureKind::Refused, UNEXPLAINED, UNEXPLAINED]
            );
        }
        let reset = std::io::Error::from(std::io::ErrorKind::ConnectionReset);
        for outage in [
            tonic::Status::unavailable("starting"),
            tonic::Status::from_error(reset.into()),
            tonic::Status::unknown("resource_exhausted: push rate limit exceeded"),
        ] {
            assert_eq!(kinds(outage), [TRANSIENT; 3]);
        }
    }
}
