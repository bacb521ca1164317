//! A gRPC connection, which is made anew after each failure.

use std::cell::{Cell, RefCell};

use gpufl_proto::Message;
use http::uri::PathAndQuery;
use tonic::codec::CompressionEncoding;
use tonic::metadata::MetadataMap;
use tonic::transport::{self, Certificate, Channel, ClientTlsConfig, Identity};
use tonic::{Code, Request, Status};

use super::endpoint::{CONNECT_TIMEOUT, Endpoint, USER_AGENT};
use crate::Error;
use crate::failure::Failure;

pub(crate) struct Grpc {
    channel: RefCell<Option<Channel>>,
    gzip: Cell<bool>,
}

impl Grpc {
    pub fn new(endpoint: &Endpoint, gzip: bool) -> Result<Self, Error> {
        if endpoint.url.path() != "/" {
            return Err(Error::Config("a gRPC address has no path".into()));
        }
        settings(endpoint)?;
        Ok(Self {
            channel: RefCell::default(),
            gzip: gzip.into(),
        })
    }

    /// Runs `call` with a client, and a request that has only its headers.
    pub async fn call<T>(
        &self,
        endpoint: &Endpoint,
        call: impl AsyncFnOnce(tonic::client::Grpc<Channel>, Request<()>) -> Result<T, Status>,
    ) -> Result<T, Failure> {
        // A new channel finds a server that has moved, and certificates that were renewed.
        let channel = match self.channel.take() {
            Some(channel) => channel,
            None => settings(endpoint)?.connect_lazy(),
        };
        self.channel.replace(Some(channel.clone()));
        let mut client =
            tonic::client::Grpc::new(channel).accept_compressed(CompressionEncoding::Gzip);
        let gzip = self.gzip.get();
        if gzip {
            client = client.send_compressed(CompressionEncoding::Gzip);
        }
        let metadata = MetadataMap::from_headers(endpoint.headers()?);
        let request = Request::from_parts(metadata, Default::default(), ());
        let answer = endpoint.with_timeout(async {
            client
                .ready()
                .await
                .map_err(|error| Failure::transient(crate::error::chain(&error)))?;
            call(client, request).await.map_err(|status| {
                if gzip && status.code() == Code::Unimplemented && status.message().contains("gzip")
                {
                    self.gzip.set(false);
                    return Failure::transient("the server takes no gzip, so it is now off");
                }
                Failure::from_grpc(endpoint.kind, &status)
            })
        });
        answer.await.inspect_err(|_| drop(self.channel.take()))
    }

    pub async fn unary<Answer: Message + Default + 'static>(
        &self,
        endpoint: &Endpoint,
        method: &'static str,
        message: impl Message + 'static,
    ) -> Result<Answer, Failure> {
        let call = async |mut client: tonic::client::Grpc<Channel>, request: Request<()>| {
            let (method, codec) = (
                PathAndQuery::from_static(method),
                tonic_prost::ProstCodec::default(),
            );
            Ok(client
                .unary(request.map(|()| message), method, codec)
                .await?
                .into_inner())
        };
        self.call(endpoint, call).await
    }
}

fn settings(endpoint: &Endpoint) -> Result<transport::Endpoint, Error> {
    let invalid = |error: transport::Error| Error::system("set up the connection", &error);
    let settings = transport::Endpoint::from_shared(endpoint.url.to_string()).map_err(invalid)?;
    let settings = settings
        .user_agent(USER_AGENT)
        .map_err(invalid)?
        .connect_timeout(CONNECT_TIMEOUT);
    let files = endpoint.tls_files()?;
    if endpoint.url.scheme() != "https" {
        return Ok(settings);
    }
    let mut tls = match files.ca {
        Some(ca) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(ca)),
        None => ClientTlsConfig::new().with_native_roots(),
    };
    if let Some((certificate, key)) = files.identity {
        tls = tls.identity(Identity::from_pem(certificate, key));
    }
    settings.tls_config(tls).map_err(invalid)
}
