//! What every connection shares: the address, TLS, credentials, headers and the time-out.

use std::cell::RefCell;
use std::net::IpAddr;
use std::time::Duration;

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue};
use reqwest::Url;

use crate::config::Compression;
use crate::error::read;
use crate::failure::Failure;
use crate::secret::{CredentialSource, Credentials, REDACTED, Secret};
use crate::{Error, SinkConfig, SinkKind};

pub(super) const USER_AGENT: &str = concat!("gpufl/", env!("CARGO_PKG_VERSION"));
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_MESSAGE_CHARS: usize = 600;

/// One sink's server.
pub(crate) struct Endpoint {
    pub kind: SinkKind,
    pub url: Url,
    pub config: SinkConfig,
    /// The secrets last sent, which a server might echo.
    sent: RefCell<Vec<Secret>>,
}

/// The contents of PEM files.
pub(super) struct TlsFiles {
    pub ca: Option<Vec<u8>>,
    /// The certificate and the key.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
}

/// No error repeats `text`, which may hold a password.
pub(crate) fn parse_url(text: &str, schemes: &[&str], example: &str) -> Result<Url, String> {
    match Url::parse(text) {
        Ok(url) if !url.username().is_empty() || url.password().is_some() => Err(
            "the URL must not hold credentials; use the settings username and password_file".into(),
        ),
        Ok(url) if url.query().is_some() || url.fragment().is_some() => {
            Err("the URL must not have a query or a fragment".into())
        }
        Ok(url) if schemes.contains(&url.scheme()) && url.has_host() => Ok(url),
        _ => Err(format!("expected a URL such as {example}")),
    }
}

pub(crate) fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost"
        || host
            .parse::<IpAddr>()
            .is_ok_and(|address| address.is_loopback())
}

/// Makes ring the process's TLS provider, which `tonic` and `reqwest` both use.
#[allow(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but builds with just a C compiler"
)]
pub(crate) fn install_crypto_provider() {
    let _ = rustls::crypto::ring::default_provider().install_default();
}

impl Endpoint {
    pub fn new(kind: SinkKind, config: &SinkConfig) -> Result<Self, Error> {
        install_crypto_provider();
        let text = config.url.as_ref().map_or("", |url| &url.0);
        let web = &["http", "https"];
        let url = match kind {
            SinkKind::Upload => parse_url(text, &["s3"], "s3://bucket/prefix"),
            SinkKind::Parca => parse_url(text, web, "http://localhost:7070"),
            SinkKind::Pyroscope => parse_url(text, web, "http://localhost:4040"),
            SinkKind::Otlp => parse_url(text, web, "http://localhost:4317"),
            SinkKind::ArrowFlight => {
                let schemes = [
                    ("grpc://", "http://"),
                    ("grpc+tcp://", "http://"),
                    ("grpc+tls://", "https://"),
                ];
                let web_url = schemes
                    .iter()
                    .find_map(|(flight, web)| Some(format!("{web}{}", text.strip_prefix(flight)?)));
                parse_url(
                    web_url.as_deref().unwrap_or(text),
                    web,
                    "grpc://localhost:8815",
                )
            }
        };
        let url = url.map_err(Error::Config)?;
        if url.scheme() == "http" && (config.ca_file.is_some() || config.cert_file.is_some()) {
            return Err(Error::Config(
                "certificates need a URL that starts with https://".into(),
            ));
        }
        let endpoint = Self {
            kind,
            url,
            config: config.clone(),
            sent: RefCell::default(),
        };
        endpoint.headers()?;
        Ok(endpoint)
    }

    pub fn gzip(&self) -> bool {
        self.config.compression != Some(Compression::None)
    }

    pub fn credentials(&self) -> Result<Option<Credentials>, Error> {
        CredentialSource {
            variable_prefix: &format!("GPUFL_{}", self.kind.name().to_uppercase()),
            bearer_token_file: self.config.bearer_token_file.as_deref(),
            username: self.config.username.as_deref(),
            password_file: self.config.password_file.as_deref(),
        }
        .load()
    }

    /// Whether credentials would cross a network in the clear.
    pub fn exposes_credentials(&self) -> bool {
        self.url.scheme() == "http"
            && !is_loopback(&self.url)
            && matches!(self.credentials(), Ok(Some(_)))
    }

    /// The headers of the next request.
    pub fn headers(&self) -> Result<HeaderMap, Error> {
        let mut headers = HeaderMap::new();
        let mut add = |name: &str, value: &str| {
            // `tonic` takes only ASCII under these names.
            let value = HeaderValue::from_str(value)
                .ok()
                .filter(|value| value.to_str().is_ok());
            let (Ok(key), Some(mut value)) = (HeaderName::try_from(name), value) else {
                return Err(Error::Config(format!(
                    "the header {name:?} has an invalid name or value"
                )));
            };
            value.set_sensitive(true);
            headers.insert(key, value);
            Ok(())
        };
        let mut sent = Vec::new();
        for (name, value) in &self.config.headers {
            add(name, &value.0)?;
            sent.push(value.clone());
        }
        if let Some(tenant) = &self.config.tenant {
            add("x-scope-orgid", tenant)?;
        }
        if let Some(credentials) = self.credentials()? {
            sent.extend([credentials.header(), credentials.secret().clone()]);
            // S3 signs with them instead.
            if self.kind != SinkKind::Upload {
                add(AUTHORIZATION.as_str(), &credentials.header().0)?;
            }
        }
        self.sent.replace(sent);
        Ok(headers)
    }

    /// Has [`Self::sanitize`] remove one more secret, until the next [`Self::headers`].
    pub fn add_secret(&self, secret: Secret) {
        self.sent.borrow_mut().push(secret);
    }

    /// Makes a server's message safe to log: no secrets, no control characters, and not too long.
    pub fn sanitize(&self, message: &str) -> String {
        let mut message = message.to_owned();
        for Secret(secret) in self.sent.borrow().iter() {
            // The part after a scheme such as `Basic` may come back alone. A very short value is
            // skipped, since it would match all over the message.
            let parts = [
                secret.as_str(),
                secret.rsplit(' ').next().unwrap_or_default(),
            ];
            for part in parts.into_iter().filter(|part| part.len() >= 4) {
                message = message.replace(part, REDACTED);
            }
        }
        message
            .chars()
            .map(|c| if c.is_control() { ' ' } else { c })
            .take(MAX_MESSAGE_CHARS)
            .collect()
    }

    /// The limit for one request.
    pub fn timeout(&self) -> Duration {
        // An upload sends a whole file in one request, so it gets longer.
        let default = Duration::from_secs(if self.kind == SinkKind::Upload {
            120
        } else {
            30
        });
        self.config.timeout.map_or(default, |period| period.0)
    }

    /// Runs one request within the time-out.
    pub async fn with_timeout<T>(
        &self,
        request: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let timeout = self.timeout();
        let late = |_| Err(Failure::transient(format!("no answer in {timeout:?}")));
        tokio::time::timeout(timeout, request)
            .await
            .unwrap_or_else(late)
    }

    pub(super) fn tls_files(&self) -> Result<TlsFiles, Error> {
        let identity = match (&self.config.cert_file, &self.config.key_file) {
            (Some(certificate), Some(key)) => Some((read_pem(certificate)?, read_pem(key)?)),
            (None, None) => None,
            _ => return Err(Error::Config("cert_file and key_file go together".into())),
        };
        Ok(TlsFiles {
            ca: self.config.ca_file.as_deref().map(read_pem).transpose()?,
            identity,
        })
    }
}

/// The TLS libraries take a file with no PEM section for an empty list, and fail much later.
pub(crate) fn read_pem(path: &std::path::Path) -> Result<Vec<u8>, Error> {
    let bytes = read(path)?;
    match String::from_utf8_lossy(&bytes).contains("-----BEGIN ") {
        true => Ok(bytes),
        false => Err(Error::Config(format!(
            "{} is not a PEM file",
            path.display()
        ))),
    }
}
