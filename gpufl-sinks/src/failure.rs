//! Why a request failed, sorted by what to do about it.

use std::time::Duration;

use gpufl_proto::{Message, rpc};
use http::{HeaderMap, StatusCode};
use tonic::Code;

use crate::error::chain;

/// No server's word holds a sink back for longer.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// It may pass. Try again, no sooner than this.
    Passing(Duration),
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

    pub fn from_http(status: StatusCode, headers: &HeaderMap, body: &str) -> Self {
        let verdict = match status.as_u16() {
            413 => Verdict::TooLarge,
            // Not the plain text with which a server or a proxy turns away the wrong protocol.
            400 if body.contains("HTTPS") => Verdict::Blocked,
            400 | 422 => Verdict::Refused,
            408 | 409 | 425 | 429 | 500 | 502.. => Verdict::Passing(retry_after(headers)),
            _ => Verdict::Blocked,
        };
        Self {
            verdict: by_text(body).unwrap_or(verdict),
            message: format!("HTTP {status}: {}", body.trim()),
        }
    }

    pub fn from_grpc(status: &tonic::Status) -> Self {
        let wait = retry_info(status.details()).max(retry_after(status.metadata().as_ref()));
        let verdict = match status.code() {
            Code::InvalidArgument => Verdict::Refused,
            Code::Unauthenticated | Code::PermissionDenied | Code::Unimplemented => {
                Verdict::Blocked
            }
            Code::NotFound | Code::FailedPrecondition => Verdict::Blocked,
            _ => Verdict::Passing(wait.min(MAX_RETRY_AFTER)),
        };
        let cause = std::error::Error::source(status).map(chain);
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
    const SIGNS: [(&str, Verdict); 8] = [
        ("outside of ingestion window", Verdict::TooOld),
        ("larger than max", Verdict::TooLarge),
        ("larger than configured max", Verdict::TooLarge),
        ("message length too large", Verdict::TooLarge),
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

fn retry_info(details: &[u8]) -> Duration {
    let details = rpc::Status::decode(details).unwrap_or_default().details;
    let info = details
        .iter()
        .find(|detail| detail.type_url.ends_with("google.rpc.RetryInfo"));
    let delay = info
        .and_then(|info| rpc::RetryInfo::decode(&*info.value).ok()?.retry_delay)
        .unwrap_or_default();
    Duration::from_secs(delay.seconds.max(0) as u64)
        + Duration::from_nanos(delay.nanos.max(0) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_says_when_to_come_back() {
        let http = |value: &str| {
            let headers =
                HeaderMap::from_iter([(http::header::RETRY_AFTER, value.parse().unwrap())]);
            Failure::from_http(StatusCode::TOO_MANY_REQUESTS, &headers, "").verdict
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
            Failure::from_grpc(&status).verdict,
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

    #[test]
    fn only_a_fault_in_the_data_drops_it() {
        let http = |code| {
            Failure::from_http(StatusCode::from_u16(code).unwrap(), &HeaderMap::new(), "").verdict
        };
        assert_eq!(
            [301, 401, 403, 404, 415, 501].map(http),
            [Verdict::Blocked; 6]
        );
        assert_eq!(
            [408, 429, 500, 503].map(http),
            [Verdict::Passing(Duration::ZERO); 4]
        );
        assert_eq!([400, 413].map(http), [Verdict::Refused, Verdict::TooLarge]);
    }
}
