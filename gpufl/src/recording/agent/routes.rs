//! What the agent serves over HTTP.

use std::sync::{Arc, Mutex, PoisonError};

use gpufl_sinks::Sinks;

use gpufl_agent::clock::{self, SECOND};
use gpufl_agent::metrics::{Exposition, Response, Totals};
use gpufl_agent::track::Overview;

/// An agent that has stored nothing for this long is stuck.
const STALLED: u64 = 60 * SECOND;

pub struct Routes {
    pub started: u64,
    pub totals: Arc<Mutex<Totals>>,
    pub overview: Arc<Mutex<Overview>>,
    /// They are taken out when the agent stops.
    pub sinks: Arc<Mutex<Option<Sinks>>>,
}

impl Routes {
    pub fn get(&self, path: &str) -> Response {
        let totals = self
            .totals
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone();
        let unhealthy = |body| Response {
            status: "503 Service Unavailable",
            body,
        };
        match path {
            "/metrics" => {
                let mut page = Exposition::default();
                page.add_totals(&totals);
                let sinks = self.sinks.lock().unwrap_or_else(PoisonError::into_inner);
                page.add_sinks(&sinks.as_ref().map(Sinks::status).unwrap_or_default());
                page.add_own_use(
                    self.overview
                        .lock()
                        .unwrap_or_else(PoisonError::into_inner)
                        .map_entries,
                );
                Response {
                    status: "200 OK",
                    body: page.0,
                }
            }
            "/healthz" => match totals.store_error {
                Some(error) => unhealthy(format!("{error}\n")),
                None if clock::now() > totals.updated.max(self.started) + STALLED => {
                    unhealthy("the agent has stalled\n".into())
                }
                None => Response {
                    status: "200 OK",
                    body: "ok\n".into(),
                },
            },
            _ => Response {
                status: "404 Not Found",
                body: "try /metrics or /healthz\n".into(),
            },
        }
    }
}
