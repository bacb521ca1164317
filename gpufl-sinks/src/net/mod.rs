//! Connections to a sink's server, by gRPC or HTTP.

mod endpoint;
mod grpc;
mod http_client;
pub(crate) mod s3;

pub(crate) use self::endpoint::{Endpoint, install_crypto_provider, read_pem};
pub(crate) use self::grpc::Grpc;
pub(crate) use self::http_client::Http;
