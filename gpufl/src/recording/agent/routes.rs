//! What the agent serves over HTTP.

use std::sync::{Arc, Mutex, PoisonError};

use axum::Router;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use gpufl_agent::MetricKind::{Counter, Gauge};
use gpufl_agent::{Exposition, Monitor};
use gpufl_sinks::{SinkStatus, Sinks};

/// The `sinks` are taken out when the agent stops.
pub fn router(monitor: Monitor, sinks: Arc<Mutex<Option<Sinks>>>) -> Router {
    let for_health = monitor.clone();
    let health = async move || match for_health.health() {
        Ok(()) => text(StatusCode::OK, "ok\n"),
        Err(reason) => text(StatusCode::SERVICE_UNAVAILABLE, reason + "\n"),
    };
    let metrics = async move || {
        let sinks = sinks.lock().unwrap_or_else(PoisonError::into_inner);
        let statuses = sinks.as_ref().map(Sinks::status).unwrap_or_default();
        text(
            StatusCode::OK,
            monitor.metrics(|page| add_sinks(page, &statuses)),
        )
    };
    let not_found = async || text(StatusCode::NOT_FOUND, "try /metrics or /healthz\n");
    let not_allowed = async || text(StatusCode::METHOD_NOT_ALLOWED, "use GET\n");
    Router::new()
        .route("/healthz", get(health).fallback(not_allowed))
        .route("/metrics", get(metrics).fallback(not_allowed))
        .fallback_service(get(not_found).fallback(not_allowed))
}

fn text(status: StatusCode, body: impl Into<String>) -> Response {
    let headers = [
        (
            header::CONTENT_TYPE,
            "text/plain; version=0.0.4; charset=utf-8",
        ),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::ALLOW, "GET, HEAD"),
    ];
    (status, headers, body.into()).into_response()
}

fn add_sinks(page: &mut Exposition, sinks: &[SinkStatus]) {
    let label = |key: &str, value: &str| (key.to_owned(), value.to_owned());
    let sink = |status: &SinkStatus| label("sink", status.sink.name());
    let each = |value: fn(&SinkStatus) -> u64| {
        sinks
            .iter()
            .map(move |status| (vec![sink(status)], value(status) as f64))
    };
    let losses = sinks.iter().flat_map(|status| {
        (status.counters.losses())
            .map(|(reason, count)| (vec![sink(status), label("reason", reason)], count as f64))
    });
    page.add(
        "sink_sent_rows_total",
        Counter,
        "Rows that a back end has taken.",
        each(|status| status.counters.sent_rows),
    );
    page.add(
        "sink_failures_total",
        Counter,
        "Attempts that failed, and are retried.",
        each(|status| status.counters.failures),
    );
    page.add(
        "sink_up",
        Gauge,
        "Whether the last attempt succeeded.",
        each(|status| status.error.is_none().into()),
    );
    page.add(
        "sink_losses_total",
        Counter,
        "Rows and files that will never be sent.",
        losses,
    );
}
