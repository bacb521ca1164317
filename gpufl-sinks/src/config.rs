//! The sinks' settings, which are the same in a config file and on the command line.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroU8;
use std::path::PathBuf;
use std::time::Duration;

use gpufl_query::{View, parse_length};
use serde::{Deserialize, Deserializer};

use crate::Error;
use crate::secret::Secret;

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
    /// Every kind.
    pub const ALL: [Self; 5] = [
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

    /// The inverse of [`Self::name`], which also takes `-` for `_`.
    pub fn from_name(name: &str) -> Option<Self> {
        let name = name.replace('-', "_");
        Self::ALL.into_iter().find(|kind| kind.name() == name)
    }

    fn takes(self, option: &str) -> bool {
        let profiles = matches!(self, Self::Parca | Self::Pyroscope | Self::Otlp);
        match option {
            "concurrency" | "labels" | "max_series" | "frames" | "idle" => profiles,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Compression {
    Gzip,
    None,
}

/// A setting's value, parsed from text.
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
    NonZeroU8 => |text: &str| text.parse().map_err(|_| "expected a number from 1 to 255");
    bool => str::parse::<bool>;
    Compression => |text| match text {
        "gzip" => Ok(Compression::Gzip),
        "none" => Ok(Compression::None),
        _ => Err("expected gzip or none"),
    };
    Frames => |text| str::parse(text).map(Frames);
    Period => |text| match parse_length(text).map(|ns| Duration::from_nanos(ns.max(0) as u64)) {
        Ok(period) if !period.is_zero() && period.as_secs() <= 86_400 => Ok(Period(period)),
        _ => Err("expected a time such as 10s, of at most 1 day"),
    };
    Vec<String> => |text: &str| Ok::<_, String>(text.split(',').map(str::trim).filter(|key| !key.is_empty()).map(String::from).collect());
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Period(pub Duration);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Frames(pub View);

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
            /// A secret, since a user may put a password in it by mistake.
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
    concurrency: NonZeroU8,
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
    /// Checks that there is an address, and that every setting applies to this kind of sink.
    pub(crate) fn check(&self, kind: SinkKind) -> Result<(), Error> {
        if self.url.is_none() {
            let flag = kind.name().replace('_', "-");
            return Err(Error::Config(format!(
                "{kind} has settings but no address; add --{flag} URL"
            )));
        }
        match self.given().find(|option| !kind.takes(option)) {
            Some(option) => Err(Error::Config(format!("{kind} has no setting `{option}`"))),
            None => Ok(()),
        }
    }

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

    /// Sets a sink's address.
    pub fn set_url(&mut self, kind: SinkKind, url: &str) {
        self.0.entry(kind).or_default().url = Some(Secret(url.into()));
    }

    /// Sets one of a sink's other settings from text. The error says what was expected, and never
    /// repeats the value.
    pub fn set(&mut self, kind: SinkKind, key: &str, value: &str) -> Result<(), String> {
        self.0.entry(kind).or_default().set(key, value)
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
