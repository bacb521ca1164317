//! `gpufl collect`: receives many agents' Flight streams into one store.

mod service;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use arrow_flight::flight_service_server::FlightServiceServer;
use gpufl_store::{Access, Limits, Replica, Retention, Timestamp, WriterOptions};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use ring::digest::{SHA256, digest};
use tokio::signal::unix::{SignalKind, signal};
use tonic::codec::CompressionEncoding;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Certificate, Identity, Server, ServerTlsConfig};
use tonic::{Request, Status};

use self::service::Shared;
use crate::net::{choose_crypto, read_pem};
use crate::secret::{CredentialSource, Credentials};
use crate::{Error, values};

const MAX_MESSAGE_BYTES: usize = 64 << 20;
const KEEPALIVE: Duration = Duration::from_secs(60);

/// Receive agents' Arrow Flight streams into one store
#[derive(Clone, Debug, clap::Args)]
#[command(after_help = "Examples:
  gpufl collect --listen 127.0.0.1:8815 --store fleet
  gpufl collect --listen 0.0.0.0:8815 --store fleet --bearer-token-file token \\
      --cert-file server.pem --key-file server.key")]
pub struct CollectArgs {
    /// A port on loopback, or ADDRESS:PORT. Off loopback, clients must authenticate
    #[arg(long, value_name = "ADDR", default_value = "8815", value_parser = values::address)]
    listen: SocketAddr,
    /// Where to write
    #[arg(long, value_name = "DIR")]
    store: PathBuf,
    /// The group that may read the store
    #[arg(long, value_name = "NAME")]
    group: Option<String>,

    /// The server's certificate chain, in PEM. It turns TLS on
    #[arg(
        long,
        value_name = "FILE",
        requires = "key_file",
        help_heading = "Security"
    )]
    cert_file: Option<PathBuf>,
    /// The server's private key, in PEM
    #[arg(
        long,
        value_name = "FILE",
        requires = "cert_file",
        help_heading = "Security"
    )]
    key_file: Option<PathBuf>,
    /// Require client certificates from this CA
    #[arg(
        long,
        value_name = "FILE",
        requires = "cert_file",
        help_heading = "Security"
    )]
    client_ca_file: Option<PathBuf>,
    /// Require the bearer token in this file, or else in GPUFL_COLLECT_BEARER_TOKEN
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    bearer_token_file: Option<PathBuf>,
    /// Require basic authentication as this user, or else as GPUFL_COLLECT_USERNAME
    #[arg(long, value_name = "NAME", help_heading = "Security")]
    username: Option<String>,
    /// That user's password, or else GPUFL_COLLECT_PASSWORD
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    password_file: Option<PathBuf>,

    /// Delete the oldest raw events past this size, such as 500GB [default: no limit]
    #[arg(long, value_name = "SIZE", value_parser = values::size, help_heading = "Retention")]
    raw_max_size: Option<u64>,
    /// Delete raw events older than this, such as 2d [default: no limit]
    #[arg(long, value_name = "D", value_parser = values::period, help_heading = "Retention")]
    raw_max_age: Option<Duration>,
    /// Delete the oldest aggregates and metrics past this size [default: no limit]
    #[arg(long, value_name = "SIZE", value_parser = values::size, help_heading = "Retention")]
    summary_max_size: Option<u64>,
    /// Delete aggregates and metrics older than this [default: no limit]
    #[arg(long, value_name = "D", value_parser = values::period, help_heading = "Retention")]
    summary_max_age: Option<Duration>,
}

impl CollectArgs {
    /// Serves until SIGINT or SIGTERM, then finishes the store. It prints its address on stderr.
    pub fn run(self) -> Result<(), Error> {
        let credentials = self.credentials()?;
        let server = self.server()?;
        // Every open segment of every agent takes descriptors.
        let _ = getrlimit(Resource::RLIMIT_NOFILE)
            .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
        let runtime =
            tokio::runtime::Runtime::new().map_err(|error| Error::system("start", &error))?;
        let incoming = runtime.block_on(async { TcpIncoming::bind(self.listen) });
        let incoming = incoming
            .map_err(|error| Error::system(format!("listen on {}", self.listen), &error))?;
        let store = Shared::new(Replica::open(
            &self.store,
            self.options()?,
            Timestamp::now(),
        )?);
        let served = runtime.block_on(serve(server, incoming, credentials, &store));
        // Calls that are cut off here were not acknowledged, and will be made again.
        runtime.shutdown_background();
        let replica = store.lock().take();
        replica.map_or(Ok(()), Replica::finish)?;
        served
    }

    fn credentials(&self) -> Result<Option<Credentials>, Error> {
        let source = CredentialSource {
            variables: "GPUFL_COLLECT",
            bearer_token_file: self.bearer_token_file.as_deref(),
            username: self.username.as_deref(),
            password_file: self.password_file.as_deref(),
        };
        let credentials = source.load()?;
        if !self.listen.ip().to_canonical().is_loopback() {
            if credentials.is_none() && self.client_ca_file.is_none() {
                return Err(Error::Config(format!(
                    "anyone who can reach {} could write to the store; add --bearer-token-file, \
                     --username with --password-file, or --client-ca-file",
                    self.listen
                )));
            }
            if self.cert_file.is_none() {
                tracing::warn!(
                    "credentials will cross the network unencrypted; add --cert-file and --key-file"
                );
            }
        }
        Ok(credentials)
    }

    fn server(&self) -> Result<Server, Error> {
        let server = Server::builder()
            .http2_keepalive_interval(Some(KEEPALIVE))
            .max_concurrent_streams(4);
        let (Some(certificate), Some(key)) = (&self.cert_file, &self.key_file) else {
            return Ok(server);
        };
        choose_crypto();
        let identity = Identity::from_pem(read_pem(certificate)?, read_pem(key)?);
        let mut tls = ServerTlsConfig::new().identity(identity).timeout(KEEPALIVE);
        if let Some(ca) = &self.client_ca_file {
            tls = tls.client_ca_root(Certificate::from_pem(read_pem(ca)?));
        }
        server
            .tls_config(tls)
            .map_err(|error| Error::system("set up TLS", &error))
    }

    fn options(&self) -> Result<WriterOptions, Error> {
        let gid = |name: &String| match nix::unistd::Group::from_name(name) {
            Ok(Some(group)) => Ok(group.gid.as_raw()),
            _ => name
                .parse()
                .map_err(|_| Error::Config(format!("there is no group {name:?}"))),
        };
        let limits = |bytes, age| Limits { bytes, age };
        let retention = Retention {
            raw: limits(self.raw_max_size, self.raw_max_age),
            summary: limits(self.summary_max_size, self.summary_max_age),
        };
        Ok(WriterOptions {
            access: Access {
                group: self.group.as_ref().map(gid).transpose()?,
                ..Access::default()
            },
            retention: (retention != Retention::default()).then_some(retention),
            ..WriterOptions::default()
        })
    }
}

async fn serve(
    mut server: Server,
    incoming: TcpIncoming,
    credentials: Option<Credentials>,
    store: &Shared,
) -> Result<(), Error> {
    // Comparing digests takes a time that says nothing about the secret.
    let expected =
        credentials.map(|credentials| digest(&SHA256, credentials.header().0.as_bytes()));
    let authenticate = move |request: Request<()>| {
        let given = request
            .metadata()
            .get("authorization")
            .map_or(&[][..], |value| value.as_bytes());
        match expected.is_none_or(|expected| expected.as_ref() == digest(&SHA256, given).as_ref()) {
            true => Ok(request),
            false => Err(Status::unauthenticated(
                "the credentials are missing or wrong",
            )),
        }
    };
    let service = FlightServiceServer::new(store.clone())
        .accept_compressed(CompressionEncoding::Gzip)
        .max_decoding_message_size(MAX_MESSAGE_BYTES);
    let failed = |error: std::io::Error| Error::system("start", &error);
    let mut interrupt = signal(SignalKind::interrupt()).map_err(failed)?;
    let mut terminate = signal(SignalKind::terminate()).map_err(failed)?;
    eprintln!("Listening on {}", incoming.local_addr().map_err(failed)?);
    let router = server.add_service(InterceptedService::new(service, authenticate));
    let upkeep = async {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            // A failure has been logged, and may pass.
            if store
                .with(|store| store.tick(Timestamp::now()))
                .await
                .is_err()
            {
                tokio::time::sleep(KEEPALIVE).await;
            }
        }
    };
    tokio::select! {
        served = router.serve_with_incoming(incoming.with_nodelay(Some(true))) => served.map_err(|error| Error::system("serve", &error)),
        () = upkeep => Ok(()),
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
    }
}
