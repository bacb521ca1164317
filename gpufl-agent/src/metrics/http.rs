//! Just enough of an HTTP server for a scraper and a health check: a few threads, and one short
//! request for each connection.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

const THREADS: usize = 4;
const MAX_REQUEST_BYTES: usize = 16 << 10;
/// For a whole request, and for each part of a response.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct Response {
    /// Such as `200 OK`.
    pub status: &'static str,
    pub body: String,
}

/// Answers each GET with what `route` makes of its path.
pub fn serve(
    listener: &TcpListener,
    route: impl Fn(&str) -> Response + Send + Sync + 'static,
) -> io::Result<()> {
    let route = Arc::new(route);
    for _ in 0..THREADS {
        let (listener, route) = (listener.try_clone()?, route.clone());
        std::thread::Builder::new()
            .name("http".into())
            .spawn(move || {
                for connection in listener.incoming() {
                    match connection {
                        Ok(mut connection) => drop(answer(&mut connection, &*route)),
                        // Out of descriptors, most likely.
                        Err(_) => std::thread::sleep(PATIENCE),
                    }
                }
            })?;
    }
    Ok(())
}

/// The method and the path, or `None` for a request that is malformed or too long.
fn read_request(connection: &mut TcpStream) -> io::Result<Option<(String, String)>> {
    let (start, mut bytes, mut len) = (Instant::now(), vec![0; MAX_REQUEST_BYTES], 0);
    loop {
        // A time-out of zero is an error, which ends the request.
        connection.set_read_timeout(Some(PATIENCE.saturating_sub(start.elapsed())))?;
        let count = connection.read(&mut bytes[len..])?;
        len += count;
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes[..len]) {
            Ok(httparse::Status::Complete(_)) => {
                return Ok(request
                    .method
                    .map(String::from)
                    .zip(request.path.map(String::from)));
            }
            Ok(httparse::Status::Partial) if count > 0 && len < bytes.len() => {}
            _ => return Ok(None),
        }
    }
}

fn answer(connection: &mut TcpStream, route: &dyn Fn(&str) -> Response) -> io::Result<()> {
    let request = read_request(connection)?;
    let Response { status, body } = match &request {
        Some((method, path)) if method == "GET" || method == "HEAD" => {
            route(path.split('?').next().unwrap_or(path))
        }
        Some(_) => Response {
            status: "405 Method Not Allowed",
            body: "use GET\n".into(),
        },
        None => Response {
            status: "400 Bad Request",
            body: "not an HTTP request\n".into(),
        },
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nX-Content-Type-Options: nosniff\r\n\
         Allow: GET, HEAD\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    let body = if request.is_some_and(|(method, _)| method == "HEAD") {
        ""
    } else {
        &body
    };
    connection.set_write_timeout(Some(PATIENCE))?;
    connection.write_all((head + body).as_bytes())
}
