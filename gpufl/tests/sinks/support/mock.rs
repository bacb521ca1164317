//! A server that speaks Parca, Pyroscope and OTLP, and misbehaves as a test tells it to.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use axum::body::{Body, Bytes};
use gpufl_proto::{Message, otlp, parca, pprof, pyroscope};
use http::{HeaderMap, Response};
use http_body_util::{BodyExt, Full};
use tokio::sync::watch;
use tonic::Code;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Certificate, Identity, Server, ServerTlsConfig};

use super::recording::{Folded, add_pprof};

/// Each way to send profiles: the sink, and the path of its URL.
pub const PROTOCOLS: [(&str, &str); 4] = [
    ("parca", ""),
    ("pyroscope", ""),
    ("otlp", ""),
    ("otlp", otlp::HTTP_PATH),
];

/// Runs `test` for every protocol at once, since each spends its time waiting.
pub fn for_each_protocol(test: impl Fn((&'static str, &'static str)) + Sync) {
    std::thread::scope(|scope| {
        for protocol in PROTOCOLS {
            let test = &test;
            scope.spawn(move || test(protocol));
        }
    });
}

#[derive(Clone, Debug)]
pub enum Reply {
    Accept,
    /// An HTTP status or a gRPC code, and a message.
    Fail(u16, Code, String),
    /// Come back in this many seconds.
    Limit(u32),
    /// Never answer.
    Hang,
    /// Store the profile, and never answer.
    AcceptAndHang,
    /// Store the profile, and answer at the next [`Mock::flush`], as Pyroscope 2 does every 500 ms.
    AcceptAtFlush,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub headers: HeaderMap,
    pub labels: BTreeMap<String, String>,
    pub profile: pprof::Profile,
    /// Without compression.
    pub bytes: usize,
    pub received: Instant,
    pub accepted: bool,
}

type Behaviour = dyn Fn(usize, &Request) -> Reply + Send + Sync;

/// Dropping it cuts its connections.
pub struct Mock {
    pub port: u16,
    scheme: &'static str,
    requests: Arc<Mutex<Vec<Request>>>,
    flushes: watch::Sender<()>,
    _runtime: tokio::runtime::Runtime,
}

impl Mock {
    /// `behaviour` gets each request and its number.
    pub fn start(behaviour: impl Fn(usize, &Request) -> Reply + Send + Sync + 'static) -> Self {
        Self::start_on(0, None, behaviour)
    }

    /// With a directory of certificates, it requires a client's.
    pub fn start_on(
        port: u16,
        certificates: Option<&Path>,
        behaviour: impl Fn(usize, &Request) -> Reply + Send + Sync + 'static,
    ) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let incoming = runtime
            .block_on(async { TcpIncoming::bind(([127, 0, 0, 1], port).into()) })
            .unwrap();
        let port = incoming.local_addr().unwrap().port();
        let mut server = Server::builder().accept_http1(true);
        if let Some(directory) = certificates {
            let read = |name| std::fs::read(directory.join(name)).unwrap();
            let tls = ServerTlsConfig::new()
                .identity(Identity::from_pem(read("server.pem"), read("server.key")));
            server = server
                .tls_config(tls.client_ca_root(Certificate::from_pem(read("ca.pem"))))
                .unwrap();
        }
        let requests = Arc::<Mutex<Vec<Request>>>::default();
        let (log, behaviour) = (requests.clone(), Arc::new(behaviour));
        let (flushes, flushed) = watch::channel(());
        let router =
            axum::Router::new().fallback(move |request| answer(request, log, behaviour, flushed));
        runtime.spawn(
            server
                .add_routes(router.into())
                .serve_with_incoming(incoming.with_nodelay(Some(true))),
        );
        Self {
            port,
            scheme: if certificates.is_some() {
                "https"
            } else {
                "http"
            },
            requests,
            flushes,
            _runtime: runtime,
        }
    }

    pub fn flags(&self, (sink, path): (&str, &str)) -> String {
        format!("--{sink} {}://127.0.0.1:{}{path}", self.scheme, self.port)
    }

    /// The same, for a test that depends on the order of requests.
    pub fn serial_flags(&self, protocol @ (sink, _): (&str, &str)) -> String {
        format!(
            "{} --sink-option {sink}.concurrency=1",
            self.flags(protocol)
        )
    }

    pub fn flush(&self) {
        self.flushes.send_replace(());
    }

    pub fn requests(&self) -> MutexGuard<'_, Vec<Request>> {
        self.requests.lock().unwrap()
    }

    pub fn totals(&self) -> Folded {
        totals(&self.requests())
    }
}

/// The sum of every profile that was accepted, copies included.
pub fn totals(requests: &[Request]) -> Folded {
    let mut folded = Folded::new();
    for request in requests.iter().filter(|request| request.accepted) {
        add_pprof(&mut folded, &request.labels["__name__"], &request.profile);
    }
    folded
}

async fn answer(
    request: axum::extract::Request,
    log: Arc<Mutex<Vec<Request>>>,
    behaviour: Arc<Behaviour>,
    mut flushed: watch::Receiver<()>,
) -> Response<Body> {
    let (head, body) = request.into_parts();
    let is_grpc = head.headers["content-type"] == "application/grpc";
    let Ok(body) = body.collect().await else {
        return Response::default();
    };
    let body = inflate(&body.to_bytes()[if is_grpc { 5 } else { 0 }..]);
    let (labels, profile) = decode(head.uri.path(), &body);
    let bytes = profile.encoded_len();
    let mut request = Request {
        headers: head.headers,
        labels,
        profile,
        bytes,
        received: Instant::now(),
        accepted: false,
    };
    let reply = {
        let mut log = log.lock().unwrap();
        let reply = behaviour(log.len(), &request);
        request.accepted = matches!(
            reply,
            Reply::Accept | Reply::AcceptAndHang | Reply::AcceptAtFlush
        );
        flushed.mark_unchanged();
        log.push(request);
        reply
    };
    if let Reply::AcceptAtFlush = reply {
        let _ = flushed.changed().await;
    }
    let (status, code, message) = match &reply {
        Reply::Accept | Reply::AcceptAtFlush if is_grpc => {
            let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
            let body =
                Full::new(Bytes::from_static(&[0; 5])).with_trailers(async { Some(Ok(trailers)) });
            return Response::builder()
                .header("content-type", "application/grpc")
                .body(Body::new(body))
                .unwrap();
        }
        Reply::Accept | Reply::AcceptAtFlush => return Response::default(),
        Reply::Hang | Reply::AcceptAndHang => std::future::pending().await,
        Reply::Limit(_) => (429, Code::ResourceExhausted, "slow down".into()),
        Reply::Fail(status, code, message) => (*status, *code, message.clone()),
    };
    let mut response = match is_grpc {
        true => tonic::Status::new(code, message).into_http(),
        false => Response::builder()
            .status(status)
            .body(message.into())
            .unwrap(),
    };
    if let Reply::Limit(seconds) = reply {
        let (name, value) = if is_grpc {
            ("grpc-retry-pushback-ms", 1000 * seconds)
        } else {
            ("retry-after", seconds)
        };
        response.headers_mut().insert(name, value.into());
    }
    response
}

pub fn inflate(bytes: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    flate2::read::GzDecoder::new(bytes)
        .read_to_end(&mut plain)
        .map_or_else(|_| bytes.into(), |_| plain)
}

fn decode(path: &str, body: &[u8]) -> (BTreeMap<String, String>, pprof::Profile) {
    let profile = |raw: &[u8]| pprof::Profile::decode(&*inflate(raw)).unwrap();
    match path {
        parca::WRITE_RAW => {
            let series = parca::WriteRawRequest::decode(body)
                .unwrap()
                .series
                .remove(0);
            let labels = series
                .labels
                .unwrap()
                .labels
                .into_iter()
                .map(|label| (label.name, label.value));
            (labels.collect(), profile(&series.samples[0].raw_profile))
        }
        pyroscope::PUSH => {
            let series = pyroscope::PushRequest::decode(body)
                .unwrap()
                .series
                .remove(0);
            let labels = series
                .labels
                .into_iter()
                .map(|label| (label.name, label.value));
            (
                labels.filter(|(name, _)| name != "__delta__").collect(),
                profile(&series.samples[0].raw_profile),
            )
        }
        otlp::EXPORT | otlp::HTTP_PATH => from_otlp(Message::decode(body).unwrap()),
        _ => panic!("no such method: {path}"),
    }
}

fn from_otlp(
    mut request: otlp::ExportProfilesServiceRequest,
) -> (BTreeMap<String, String>, pprof::Profile) {
    let (tables, mut resource) = (
        request.dictionary.unwrap(),
        request.resource_profiles.remove(0),
    );
    let mut scope = resource.scope_profiles.remove(0);
    let attributes = resource.resource.unwrap().attributes.into_iter();
    let labels = attributes.map(|pair| {
        (
            pair.key.replace("service.", "service_"),
            pair.value.unwrap().string_value.unwrap(),
        )
    });
    let labels = labels
        .chain([("__name__".into(), scope.scope.unwrap().name)])
        .collect();
    let source = scope.profiles.remove(0);
    let sample = source.samples.into_iter().map(|sample| pprof::Sample {
        location_id: tables.stack_table[sample.stack_index as usize]
            .location_indices
            .iter()
            .map(|&index| index as u64)
            .collect(),
        value: sample.values,
        label: Vec::new(),
    });
    let location = tables.location_table.iter().zip(0..).map(|(location, id)| {
        let line = location.lines.iter().map(|line| pprof::Line {
            function_id: line.function_index as u64,
            line: line.line,
        });
        pprof::Location {
            id,
            mapping_id: 0,
            line: line.collect(),
        }
    });
    let function = tables
        .function_table
        .iter()
        .zip(0..)
        .map(|(function, id)| pprof::Function {
            id,
            name: function.name_strindex.into(),
            system_name: 0,
            filename: function.filename_strindex.into(),
        });
    let (sample, location, function) = (sample.collect(), location.collect(), function.collect());
    let (string_table, time_nanos) = (tables.string_table, source.time_unix_nano as i64);
    (
        labels,
        pprof::Profile {
            sample,
            location,
            function,
            string_table,
            time_nanos,
            ..Default::default()
        },
    )
}
