//! An HTTP client, which is made anew after each failure.

use std::cell::RefCell;

use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use reqwest::{Certificate, Client, Identity, Url};

use super::endpoint::{CONNECT_TIMEOUT, Endpoint, USER_AGENT, is_loopback};
use crate::Error;
use crate::error::chain;
use crate::failure::Failure;

const MAX_ANSWER_BYTES: usize = 64 * 1024;

pub(crate) struct Http {
    url: Url,
    client: RefCell<Option<Client>>,
}

impl Http {
    pub fn new(endpoint: &Endpoint, url: Url) -> Result<Self, Error> {
        Ok(Self {
            client: Some(Self::client(endpoint, &url)?).into(),
            url,
        })
    }

    /// A client for `url`, with the endpoint's certificates.
    pub fn client(endpoint: &Endpoint, url: &Url) -> Result<Client, Error> {
        let invalid = |error: reqwest::Error| Error::system("set up the connection", &error);
        let files = endpoint.tls_files()?;
        // A redirect would carry custom headers to another host.
        let mut builder = Client::builder()
            .user_agent(USER_AGENT)
            .connect_timeout(CONNECT_TIMEOUT)
            .redirect(reqwest::redirect::Policy::none());
        if is_loopback(url) {
            builder = builder.no_proxy();
        }
        if let Some(ca) = files.ca {
            builder = builder.tls_certs_only(Certificate::from_pem_bundle(&ca).map_err(invalid)?);
        } else if url.scheme() == "http" {
            // The system may have no roots to load.
            builder = builder.tls_certs_only([]);
        }
        if let Some((certificate, key)) = files.identity {
            builder = builder
                .identity(Identity::from_pem(&[certificate, key].join(&b'\n')).map_err(invalid)?);
        }
        builder.build().map_err(invalid)
    }

    /// Posts `body`, and returns the start of the response's body.
    pub async fn post(
        &self,
        endpoint: &Endpoint,
        content_type: &str,
        gzipped: bool,
        body: Vec<u8>,
    ) -> Result<Vec<u8>, Failure> {
        let client = self
            .client
            .take()
            .map_or_else(|| Self::client(endpoint, &self.url), Ok)?;
        self.client.replace(Some(client.clone()));
        let mut request = client
            .post(self.url.clone())
            .header(CONTENT_TYPE, content_type);
        if gzipped {
            request = request.header(CONTENT_ENCODING, "gzip");
        }
        let request = request.headers(endpoint.headers()?).body(body);
        let answer = endpoint.with_timeout(async {
            let mut response = request
                .send()
                .await
                .map_err(|error| Failure::transient(chain(&error.without_url())))?;
            let mut body = Vec::new();
            // The status already says whether the data was accepted, so a body that breaks off is
            // no error.
            while body.len() < MAX_ANSWER_BYTES
                && let Ok(Some(chunk)) = response.chunk().await
            {
                body.extend(chunk);
            }
            let is_page = response
                .headers()
                .get(CONTENT_TYPE)
                .is_some_and(|value| value.as_bytes().starts_with(b"text/html"));
            match response.status() {
                status if status.is_success() && is_page => Err(Failure::blocked(
                    "the server answered with a web page; check the URL",
                )),
                status if status.is_success() => Ok(body),
                status => Err(Failure::from_http(
                    endpoint.kind,
                    status,
                    response.headers(),
                    &String::from_utf8_lossy(&body),
                )),
            }
        });
        answer.await.inspect_err(|_| drop(self.client.take()))
    }
}
