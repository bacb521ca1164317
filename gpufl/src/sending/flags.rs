//! The flags that choose back ends.

use std::fmt;

use anyhow::{Context, anyhow};
use gpufl_sinks::{SinkKind, Sinks, SinksConfig};

/// The flags that `record`, `agent` and `push` share.
#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Back ends", about = None, long_about = None)]
pub struct SinkArgs {
    /// Send profiles to Parca, such as http://localhost:7070
    #[arg(long, value_name = "URL", env = "GPUFL_PARCA", hide_env_values = true)]
    parca: Option<String>,
    /// Send profiles to Pyroscope, such as http://localhost:4040
    #[arg(
        long,
        value_name = "URL",
        env = "GPUFL_PYROSCOPE",
        hide_env_values = true
    )]
    pyroscope: Option<String>,
    /// Send OTLP profiles by gRPC, or by HTTP if URL ends in /v1development/profiles
    #[arg(long, value_name = "URL", env = "GPUFL_OTLP", hide_env_values = true)]
    otlp: Option<String>,
    /// Stream every table by Arrow Flight, as to `gpufl collect`
    #[arg(
        long,
        value_name = "URL",
        env = "GPUFL_ARROW_FLIGHT",
        hide_env_values = true
    )]
    arrow_flight: Option<String>,
    /// Copy finished Parquet files to s3://BUCKET/PREFIX
    #[arg(long, value_name = "URL", env = "GPUFL_UPLOAD", hide_env_values = true)]
    upload: Option<String>,
    /// A setting of one back end, such as parca.bearer_token_file=FILE, pyroscope.tenant=NAME,
    /// otlp.ca_file=FILE or upload.raw=true; may be repeated
    #[arg(long = "sink-option", value_name = "SINK.KEY=VALUE")]
    sink_options: Vec<String>,
}

/// Shows no values, since any of them may hold a secret.
impl fmt::Debug for SinkArgs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SinkArgs").finish_non_exhaustive()
    }
}

impl SinkArgs {
    /// Applies these flags to the config file's settings, and checks the result offline.
    pub fn resolve(&self, mut config: SinksConfig) -> anyhow::Result<SinksConfig> {
        let urls = [
            &self.parca,
            &self.pyroscope,
            &self.otlp,
            &self.arrow_flight,
            &self.upload,
        ];
        for (kind, url) in SinkKind::ALL.into_iter().zip(urls) {
            if let Some(url) = url.as_ref().filter(|url| !url.is_empty()) {
                config.set_url(kind, url);
            }
        }
        for option in &self.sink_options {
            let (kind, key, value) = split_option(option).with_context(|| {
                let sinks = SinkKind::ALL.map(SinkKind::name).join(", ");
                format!("--sink-option takes SINK.KEY=VALUE, where SINK is one of {sinks}")
            })?;
            config
                .set(kind, key, value)
                .map_err(|problem| anyhow!("--sink-option {kind}.{key}: {problem}"))?;
        }
        Sinks::check(&config)?;
        Ok(config)
    }
}

/// Splits `SINK.KEY=VALUE`.
fn split_option(option: &str) -> Option<(SinkKind, &str, &str)> {
    let (name, value) = option.split_once('=')?;
    let (sink, key) = name.split_once('.')?;
    Some((SinkKind::from_name(sink)?, key, value))
}
