//! The sinks' settings, which are the same in a config file and on the command line.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Deserializer};

use crate::secret::Secret;
use crate::{Error, values};

/// A kind of back end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SinkKind {
    /// Parca.
    Parca,
    /// Pyroscope.
    Pyroscope,
    /// OTLP profiles.
    Otlp,
    /// Arrow Flight.
    ArrowFlight,
    /// Object storage.
    Upload,
}

impl SinkKind {
    const ALL: [Self; 5] = [
        Self::Parca,
        Self::Pyroscope,
        Self::Otlp,
        Self::ArrowFlight,
        Self::Upload,
    ];

    /// Its key in a config file.
    pub fn name(self) -> &'static str {
        match self {
            Self::Parca => "parca",
            Self::Pyroscope => "pyroscope",
            Self::Otlp => "otlp",
            Self::ArrowFlight => "arrow_flight",
            Self::Upload => "upload",
        }
    }

    fn flag(self) -> String {
        format!("--{}", self.name().replace('_', "-"))
    }

    fn takes(self, option: &str) -> bool {
        let profiles = matches!(self, Self::Parca | Self::Pyroscope | Self::Otlp);
        match option {
            "labels" | "max_series" | "frames" | "idle" => profiles,
            "raw" => !profiles,
            "bearer_token_file" | "compression" | "max_request_bytes" => self != Self::Upload,
            "endpoint" | "region" => self == Self::Upload,
            _ => true,
        }
    }
}

impl fmt::Display for SinkKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Compression {
    Gzip,
    None,
}

/// A setting's value, from a flag's text.
trait FromText: Sized {
    fn from_text(text: &str) -> Result<Self, String>;
}

macro_rules! from_text {
    ($($type:ty => $parse:expr;)*) => {
        $(impl FromText for $type {
            fn from_text(text: &str) -> Result<Self, String> {
                $parse(text).map_err(|error| error.to_string())
            }
        })*
    };
}

from_text! {
    String => str::parse::<String>;
    PathBuf => str::parse::<PathBuf>;
    usize => str::parse::<usize>;
    bool => str::parse::<bool>;
    Compression => |text| <Compression as clap::ValueEnum>::from_str(text, false).or(Err("expected gzip or none"));
    Frames => |text| str::parse(text).map(Frames);
    Period => |text| match values::period(text) {
        Ok(duration) if duration.as_secs() <= 86_400 => Ok(Period(duration)),
        _ => Err("expected a time such as 10s, of at most 1 day"),
    };
    Vec<String> => |text: &str| Ok::<_, String>(text.split(',').map(str::trim).filter(|key| !key.is_empty()).map(String::from).collect());
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Period(pub Duration);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Frames(pub gpufl_query::View);

macro_rules! deserialize_from_text {
    ($($type:ty),*) => {
        $(impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                Self::from_text(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
            }
        })*
    };
}
deserialize_from_text!(Period, Frames);

macro_rules! options {
    ($($name:ident: $type:ty,)*) => {
        /// One sink's settings. `docs/backends.md` lists them.
        #[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub struct SinkConfig {
            /// It may hold a password by mistake.
            pub(crate) url: Option<Secret>,
            #[serde(default)]
            pub(crate) headers: BTreeMap<String, Secret>,
            $(pub(crate) $name: Option<$type>,)*
        }

        impl SinkConfig {
            fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
                match (key, key.strip_prefix("headers.")) {
                    (_, Some(name)) => drop(self.headers.insert(name.into(), Secret(value.into()))),
                    $((stringify!($name), _) => self.$name = Some(FromText::from_text(value)?),)*
                    _ => return Err(concat!("expected one of ", $(stringify!($name), ", ",)* "headers.NAME").into()),
                }
                Ok(())
            }

            fn given(&self) -> impl Iterator<Item = &'static str> {
                [$(self.$name.is_some().then_some(stringify!($name))),*].into_iter().flatten()
            }
        }
    };
}

options! {
    interval: Period,
    timeout: Period,
    compression: Compression,
    max_request_bytes: usize,
    ca_file: PathBuf,
    cert_file: PathBuf,
    key_file: PathBuf,
    bearer_token_file: PathBuf,
    username: String,
    password_file: PathBuf,
    tenant: String,
    labels: Vec<String>,
    max_series: usize,
    frames: Frames,
    idle: bool,
    raw: bool,
    endpoint: String,
    region: String,
}

impl SinkConfig {
    pub(crate) fn interval(&self) -> Duration {
        self.interval
            .map_or(Duration::from_secs(10), |period| period.0)
    }
}

/// The settings of every sink: in TOML, a table for each, such as `[sinks.parca]`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(transparent)]
pub struct SinksConfig(pub(crate) BTreeMap<SinkKind, SinkConfig>);

impl SinksConfig {
    /// Whether no sink is set.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Every file that the settings name.
    pub fn paths_mut(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let paths = self.0.values_mut().flat_map(|sink| {
            [
                &mut sink.ca_file,
                &mut sink.cert_file,
                &mut sink.key_file,
                &mut sink.bearer_token_file,
                &mut sink.password_file,
            ]
        });
        paths.flatten()
    }
}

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

/// Any of the texts may hold a secret.
impl fmt::Debug for SinkArgs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SinkArgs").finish_non_exhaustive()
    }
}

impl SinkArgs {
    /// The settings of `base` with these flags over them, checked as far as is possible offline.
    pub fn resolve(&self, mut base: SinksConfig) -> Result<SinksConfig, Error> {
        let urls = [
            &self.parca,
            &self.pyroscope,
            &self.otlp,
            &self.arrow_flight,
            &self.upload,
        ];
        for (kind, url) in SinkKind::ALL.into_iter().zip(urls) {
            if let Some(url) = url.as_ref().filter(|url| !url.is_empty()) {
                base.0.entry(kind).or_default().url = Some(Secret(url.clone()));
            }
        }
        for option in &self.sink_options {
            let parsed = option.split_once('=').and_then(|(name, value)| {
                let (sink, key) = name.split_once('.')?;
                let kind = SinkKind::ALL
                    .into_iter()
                    .find(|kind| kind.name() == sink.replace('-', "_"))?;
                Some((kind, key, value))
            });
            let Some((kind, key, value)) = parsed else {
                let sinks = SinkKind::ALL.map(SinkKind::name).join(", ");
                return Err(Error::Config(format!(
                    "--sink-option takes SINK.KEY=VALUE, where SINK is one of {sinks}"
                )));
            };
            let set = base.0.entry(kind).or_default().set(key, value);
            set.map_err(|problem| Error::Config(format!("--sink-option {kind}.{key}: {problem}")))?;
        }
        for (&kind, config) in &base.0 {
            if config.url.is_none() {
                return Err(Error::Config(format!(
                    "{kind} has settings but no address; add {} URL",
                    kind.flag()
                )));
            }
            if let Some(option) = config.given().find(|option| !kind.takes(option)) {
                return Err(Error::Config(format!("{kind} has no setting `{option}`")));
            }
            crate::sink::Sink::new(kind, config, 0)?;
        }
        Ok(base)
    }
}
