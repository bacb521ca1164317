//! An S3 client, for uploading and for reading back, and what its errors mean.

use std::env;
use std::path::Path;

use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::client::{HttpClient, HttpConnector};
use object_store::path::Path as Key;
use object_store::{ClientOptions, RetryConfig};

use super::endpoint::{Endpoint, parse_url};
use super::http_client::Http;
use crate::Error;
use crate::error::chain;
use crate::secret::{Credentials, Secret};

const EXPORT_PROFILE: &str = "gpufl reads neither AWS_PROFILE nor ~/.aws, so run \
    `eval \"$(aws configure export-credentials --format env)\"`";

/// Gives `object_store` our client, since its own takes no client certificate.
#[derive(Debug)]
struct Connector(reqwest::Client);

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.0.clone()))
    }
}

/// The store's place in its bucket.
pub(crate) fn prefix(endpoint: &Endpoint) -> Result<Key, Error> {
    Key::from_url_path(endpoint.url.path()).map_err(|error| Error::Config(error.to_string()))
}

/// Parsing keeps the `=` of `date=`, which joining would be free to escape.
pub(crate) fn key(prefix: &Key, path: &Path) -> Result<Key, object_store::path::Error> {
    Key::parse(format!("{prefix}/{}", path.display()))
}

/// Refuses to pass over the profile that the user has chosen, and act as the machine's role.
pub(crate) fn check_profile(endpoint: &Endpoint) -> Result<(), Error> {
    let is_set = |name| env::var_os(name).is_some_and(|value| !value.is_empty());
    if is_set("AWS_PROFILE") && !is_set("AWS_ACCESS_KEY_ID") && endpoint.credentials()?.is_none() {
        let problem =
            format!("there is a profile but no access key: {EXPORT_PROFILE}, or unset it");
        return Err(Error::Config(problem));
    }
    Ok(())
}

pub(crate) fn client(endpoint: &Endpoint, max_retries: usize) -> Result<AmazonS3, Error> {
    let config = &endpoint.config;
    let mut builder = AmazonS3Builder::from_env()
        .with_bucket_name(endpoint.url.host_str().unwrap_or_default())
        .with_retry(RetryConfig {
            max_retries,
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

/// The cause and the fix, before the library's words, which are long and may be cut.
pub(crate) fn explain(error: &object_store::Error) -> String {
    let message = chain(error);
    let says = |words: &[&str]| words.iter().any(|it| message.contains(it));
    let advice = if says(&["/latest/api/token", "/latest/meta-data/"]) {
        format!(
            "found no credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. {EXPORT_PROFILE}"
        )
    } else if says(&[
        "configured region",
        "AuthorizationHeaderMalformed",
        "PermanentRedirect",
    ]) {
        "the bucket is in another region: set AWS_REGION or `region`, which default to us-east-1"
            .into()
    } else if says(&["NoSuchBucket"]) {
        "there is no such bucket: check the URL, and AWS_ENDPOINT_URL or `endpoint`".into()
    } else if says(&["401 Unauthorized", "403 Forbidden", "ExpiredToken"]) {
        "the server refuses the credentials: check the access key and its rights to the bucket"
            .into()
    } else if says(&["error sending request"]) {
        "cannot reach the server: check AWS_ENDPOINT_URL or `endpoint`, and `ca_file` for a private CA".into()
    } else {
        return message;
    };
    format!("{advice} ({message})")
}
