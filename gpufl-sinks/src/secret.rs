//! Secrets come from a file or the environment, never from a flag, which `ps` would show.

use std::fmt;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::Error;

/// Text that `Debug` does not show.
#[derive(Clone, PartialEq, Eq, serde::Deserialize)]
#[serde(transparent)]
pub(crate) struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(REDACTED)
    }
}

pub(crate) const REDACTED: &str = "[redacted]";

/// How a client proves who it is.
#[derive(Clone, Debug)]
pub(crate) enum Credentials {
    Bearer(Secret),
    Basic(String, Secret),
}

/// Where to find credentials. An environment variable stands in for each field that is `None`.
#[derive(Debug)]
pub struct CredentialSource<'a> {
    /// The `PREFIX` of those variables.
    pub variable_prefix: &'a str,
    /// Or else `PREFIX_BEARER_TOKEN`.
    pub bearer_token_file: Option<&'a Path>,
    /// Or else `PREFIX_USERNAME`.
    pub username: Option<&'a str>,
    /// Or else `PREFIX_PASSWORD`.
    pub password_file: Option<&'a Path>,
}

impl CredentialSource<'_> {
    /// Reads them as they are now, so a file can be rotated.
    pub(crate) fn load(&self) -> Result<Option<Credentials>, Error> {
        let prefix = self.variable_prefix;
        let variable = |name| {
            std::env::var(format!("{prefix}_{name}"))
                .ok()
                .filter(|value| !value.is_empty())
        };
        let secret = |file: Option<&Path>, name| match file {
            Some(path) => read_secret(path).map(Some),
            None => Ok(variable(name).map(|value| Secret(value.trim().into()))),
        };
        let token = secret(self.bearer_token_file, "BEARER_TOKEN")?;
        let username = self
            .username
            .map(String::from)
            .or_else(|| variable("USERNAME"));
        let problem = match (token, username, secret(self.password_file, "PASSWORD")?) {
            (None, None, None) => return Ok(None),
            (Some(token), None, None) => return Ok(Some(Credentials::Bearer(token))),
            (None, Some(user), Some(password)) => {
                return Ok(Some(Credentials::Basic(user, password)));
            }
            (Some(_), ..) => {
                "give a bearer token, or a username and a password, but not both".into()
            }
            (None, Some(_), None) => {
                format!("the username needs a password file, or {prefix}_PASSWORD")
            }
            (None, None, Some(_)) => format!("the password needs a username, or {prefix}_USERNAME"),
        };
        Err(Error::Config(problem))
    }
}

fn read_secret(path: &Path) -> Result<Secret, Error> {
    let text = String::from_utf8(crate::error::read(path)?).unwrap_or_default();
    match text.trim() {
        text if text.is_empty() || text.contains(char::is_control) => Err(Error::Config(format!(
            "{} must hold one line of text",
            path.display()
        ))),
        text => Ok(Secret(text.into())),
    }
}

impl Credentials {
    /// The value of the `authorization` header.
    pub fn header(&self) -> Secret {
        Secret(match self {
            Self::Bearer(token) => format!("Bearer {}", token.0),
            Self::Basic(user, password) => {
                format!(
                    "Basic {}",
                    BASE64_STANDARD.encode(format!("{user}:{}", password.0))
                )
            }
        })
    }

    pub fn secret(&self) -> &Secret {
        let (Self::Bearer(secret) | Self::Basic(_, secret)) = self;
        secret
    }
}
