//! Copies finished files to S3, under the names that they have in the store.

use std::path::Path;

use gpufl_store::Part;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::client::{HttpClient, HttpConnector};
use object_store::{ClientOptions, ObjectStoreExt, RetryConfig};

use crate::Error;
use crate::cursor::Position;
use crate::error::chain;
use crate::failure::Failure;
use crate::net::{Endpoint, Http, parse_url};
use crate::progress::Progress;
use crate::secret::{Credentials, Secret};

pub(crate) struct UploadSink {
    prefix: object_store::path::Path,
    /// Made anew after each failure, with the credentials of that time.
    bucket: Option<AmazonS3>,
}

/// Gives `object_store` our client, since its own takes no client certificate.
#[derive(Debug)]
struct Connector(reqwest::Client);

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.0.clone()))
    }
}

impl UploadSink {
    pub fn new(endpoint: &Endpoint) -> Result<Self, Error> {
        let prefix = object_store::path::Path::from_url_path(endpoint.url.path());
        let prefix = prefix.map_err(|error| Error::Config(error.to_string()))?;
        Ok(Self {
            prefix,
            bucket: Some(bucket(endpoint)?),
        })
    }

    pub async fn send(
        &mut self,
        endpoint: &Endpoint,
        path: &Path,
        part: &Part,
        rows: u64,
        progress: &mut Progress,
    ) -> Result<(), Failure> {
        let contents =
            crate::error::read(path).map_err(|error| Failure::transient(error.to_string()))?;
        // Parsing keeps the `=` of `date=`, which joining would be free to escape.
        let key = object_store::path::Path::parse(format!(
            "{}/{}",
            self.prefix,
            part.relative_path().display()
        ));
        let key = key.map_err(Failure::blocked)?;
        let bucket = self.bucket.take().map_or_else(|| bucket(endpoint), Ok)?;
        endpoint
            .with_timeout(async { bucket.put(&key, contents.into()).await.map_err(failure) })
            .await?;
        self.bucket = Some(bucket);
        progress.record_outcome(endpoint, Ok(()), rows, |cursor| {
            cursor.set(
                part,
                Position {
                    done: true,
                    ..Position::default()
                },
            )
        })
    }
}

fn bucket(endpoint: &Endpoint) -> Result<AmazonS3, Error> {
    let config = &endpoint.config;
    // The worker does the retrying, so `object_store` must not.
    let mut builder = AmazonS3Builder::from_env()
        .with_bucket_name(endpoint.url.host_str().unwrap_or_default())
        .with_retry(RetryConfig {
            max_retries: 0,
            ..RetryConfig::default()
        })
        .with_client_options(
            ClientOptions::new()
                .with_allow_http(true)
                .with_default_headers(endpoint.headers()?),
        );
    if let Some(url) = &config.endpoint {
        builder = builder.with_config(AmazonS3ConfigKey::S3Endpoint, url.trim_end_matches('/'));
    }
    if let Some(region) = &config.region {
        builder = builder.with_region(region);
    }
    match endpoint.credentials()? {
        Some(Credentials::Basic(id, secret)) => {
            builder = builder
                .with_access_key_id(id)
                .with_secret_access_key(secret.0)
        }
        Some(Credentials::Bearer(_)) => {
            return Err(Error::Config(
                "S3 takes an access key, not a bearer token".into(),
            ));
        }
        None => {}
    }
    for key in [AmazonS3ConfigKey::SecretAccessKey, AmazonS3ConfigKey::Token] {
        builder
            .get_config_value(&key)
            .into_iter()
            .for_each(|secret| endpoint.add_secret(Secret(secret)));
    }
    let server = [AmazonS3ConfigKey::S3Endpoint, AmazonS3ConfigKey::Endpoint]
        .iter()
        .find_map(|key| builder.get_config_value(key));
    let server = match server {
        Some(url) => parse_url(
            &url,
            &["http", "https"],
            "https://s3.example.com for the endpoint",
        )
        .map_err(Error::Config)?,
        None => endpoint.url.clone(),
    };
    let builder = builder.with_http_connector(Connector(Http::client(endpoint, &server)?));
    builder
        .build()
        .map_err(|error| Error::Config(endpoint.sanitize(&chain(&error))))
}

/// S3 never refuses a file for its contents, so no error drops a file.
fn failure(error: object_store::Error) -> Failure {
    use object_store::Error::{NotFound, PermissionDenied, Unauthenticated};
    match error {
        NotFound { .. } | PermissionDenied { .. } | Unauthenticated { .. } => {
            Failure::blocked(chain(&error))
        }
        _ => Failure::transient(chain(&error)),
    }
}
