//! Runs the HTTP server on a thread of its own, with one request for each connection.
//!
//! It drives hyper itself, because `axum::serve` bounds neither a client's time nor their number.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

/// Each takes a file descriptor, of which profiling leaves only a few free for the store.
const MAX_CONNECTIONS: usize = 32;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// For the request and its response together. Prometheus gives up after as long.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_secs(1);

pub fn start(listener: std::net::TcpListener, router: Router) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    listener.set_nonblocking(true)?;
    let listener = runtime.block_on(async { TcpListener::from_std(listener) })?;
    let thread = std::thread::Builder::new().name("http".into());
    thread.spawn(move || runtime.block_on(serve(listener, router)))?;
    Ok(())
}

async fn serve(listener: TcpListener, router: Router) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(REQUEST_TIMEOUT)
        .max_buf_size(MAX_REQUEST_BYTES)
        .keep_alive(false)
        .half_close(true)
        .title_case_headers(true)
        .auto_date_header(false);
    let mut open = VecDeque::<JoinHandle<_>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors, most likely.
            tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        // The oldest connection makes room, so that idle ones cannot keep a health check waiting.
        open.retain(|task| !task.is_finished());
        if open.len() >= MAX_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
        let service = TowerToHyperService::new(router.clone());
        let connection = http.serve_connection(TokioIo::new(stream), service);
        open.push_back(tokio::spawn(tokio::time::timeout(
            CONNECTION_TIMEOUT,
            connection,
        )));
        // Answer the requests that have arrived before a burst of connections can push them out.
        tokio::task::yield_now().await;
    }
}
