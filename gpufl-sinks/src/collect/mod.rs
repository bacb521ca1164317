//! Receives many agents' Flight streams into one store.

mod service;

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use arrow_flight::flight_service_server::FlightServiceServer;
use gpufl_store::{Replica, Timestamp};
use ring::digest::{SHA256, digest};
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};
use tonic::codec::CompressionEncoding;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Certificate, Identity, Server, ServerTlsConfig};
use tonic::{Request, Status};

use self::service::SharedReplica;
use crate::Error;
use crate::net::{install_crypto_provider, read_pem};
use crate::secret::{CredentialSource, Credentials};

const MAX_MESSAGE_BYTES: usize = 64 << 20;
const KEEPALIVE: Duration = Duration::from_secs(60);

/// Where a collector listens, and whom it lets in.
#[derive(Debug)]
pub struct CollectorConfig<'a> {
    /// Off loopback, clients must have credentials or a certificate.
    pub listen: SocketAddr,
    /// The PEM files of the server's certificate chain and of its key. They turn TLS on.
    pub identity: Option<(&'a Path, &'a Path)>,
    /// With TLS, require client certificates from the CA in this PEM file.
    pub client_ca_file: Option<&'a Path>,
    /// The credentials that clients must send, if any are set.
    pub credentials: CredentialSource<'a>,
}

/// A Flight server that has its port, and does not serve yet.
pub struct Collector {
    server: Server,
    incoming: TcpIncoming,
    credentials: Option<Credentials>,
    runtime: Runtime,
}

impl Collector {
    /// Checks the settings, and binds the port.
    pub fn bind(config: &CollectorConfig<'_>) -> Result<Self, Error> {
        let (credentials, server) = (config.credentials()?, config.server()?);
        let runtime = Runtime::new().map_err(|error| Error::system("start", &error))?;
        let incoming = runtime
            .block_on(async { TcpIncoming::bind(config.listen) })
            .map_err(|error| Error::system(format!("listen on {}", config.listen), &error))?;
        Ok(Self {
            server,
            incoming,
            credentials,
            runtime,
        })
    }

    /// Fills `replica` until SIGINT or SIGTERM, and then finishes it. `on_ready` gets the address
    /// once those signals are handled.
    pub fn serve(self, replica: Replica, on_ready: impl FnOnce(SocketAddr)) -> Result<(), Error> {
        let store = SharedReplica::new(replica);
        let serving = serve(
            self.server,
            self.incoming,
            self.credentials,
            &store,
            on_ready,
        );
        let served = self.runtime.block_on(serving);
        // Calls that are cut off here were not acknowledged, so their senders repeat them.
        self.runtime.shutdown_background();
        let replica = store.lock().take();
        replica.map_or(Ok(()), Replica::finish)?;
        served
    }
}

impl CollectorConfig<'_> {
    fn credentials(&self) -> Result<Option<Credentials>, Error> {
        let credentials = self.credentials.load()?;
        if !self.listen.ip().to_canonical().is_loopback() {
            if credentials.is_none() && self.client_ca_file.is_none() {
                return Err(Error::Config(format!(
                    "anyone who can reach {} could write to the store; add --bearer-token-file, \
                     --username with --password-file, or --client-ca-file",
                    self.listen
                )));
            }
            if self.identity.is_none() {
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
        let Some((certificate, key)) = self.identity else {
            return Ok(server);
        };
        install_crypto_provider();
        let identity = Identity::from_pem(read_pem(certificate)?, read_pem(key)?);
        let mut tls = ServerTlsConfig::new().identity(identity).timeout(KEEPALIVE);
        if let Some(ca) = self.client_ca_file {
            tls = tls.client_ca_root(Certificate::from_pem(read_pem(ca)?));
        }
        server
            .tls_config(tls)
            .map_err(|error| Error::system("set up TLS", &error))
    }
}

async fn serve(
    mut server: Server,
    incoming: TcpIncoming,
    credentials: Option<Credentials>,
    store: &SharedReplica,
    on_ready: impl FnOnce(SocketAddr),
) -> Result<(), Error> {
    // Digests are compared, so that the time taken reveals nothing about the secret.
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
    on_ready(incoming.local_addr().map_err(failed)?);
    let router = server.add_service(InterceptedService::new(service, authenticate));
    let maintenance = async {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            // `with` has logged the failure. Wait longer, so that a lasting one does not flood the log.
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
        () = maintenance => Ok(()),
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
    }
}
