//! `gpufl collect`: receives many agents' Flight streams into one store.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::anyhow;
use gpufl_sinks::{Collector, CollectorConfig, CredentialSource};
use gpufl_store::{Access, Limits, Replica, Retention, Timestamp, WriterOptions};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::values;

/// Receive agents' Arrow Flight streams into one store
#[derive(Clone, Debug, clap::Args)]
#[command(after_help = "Examples:
  gpufl collect --listen 127.0.0.1:8815 --store fleet
  gpufl collect --listen 0.0.0.0:8815 --store fleet --bearer-token-file token \\
      --cert-file server.pem --key-file server.key")]
pub struct Collect {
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

impl Collect {
    /// Serves until SIGINT or SIGTERM, then finishes the store. It prints its address on stderr.
    pub fn run(self) -> anyhow::Result<ExitCode> {
        // Every open segment of every agent takes descriptors.
        let _ = getrlimit(Resource::RLIMIT_NOFILE)
            .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
        let collector = Collector::bind(&CollectorConfig {
            listen: self.listen,
            identity: self.cert_file.as_deref().zip(self.key_file.as_deref()),
            client_ca_file: self.client_ca_file.as_deref(),
            credentials: CredentialSource {
                variable_prefix: "GPUFL_COLLECT",
                bearer_token_file: self.bearer_token_file.as_deref(),
                username: self.username.as_deref(),
                password_file: self.password_file.as_deref(),
            },
        })?;
        let options = self.options()?;
        let access = options.access;
        let replica = Replica::open(&self.store, options, Timestamp::now())?;
        crate::rollups::start(&self.store, access)?;
        collector.serve(replica, |address| eprintln!("Listening on {address}"))?;
        Ok(ExitCode::SUCCESS)
    }

    fn options(&self) -> anyhow::Result<WriterOptions> {
        let gid = |name: &String| match nix::unistd::Group::from_name(name) {
            Ok(Some(group)) => Ok(group.gid.as_raw()),
            _ => name
                .parse()
                .map_err(|_| anyhow!("there is no group {name:?}")),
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
