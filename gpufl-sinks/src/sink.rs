//! One back end: its server, and the protocol that it speaks.

use gpufl_store::{Table, Tier};
use xxhash_rust::xxh3::xxh3_64;

use crate::flight::FlightSink;
use crate::net::Endpoint;
use crate::profiles::ProfileSink;
use crate::upload::UploadSink;
use crate::{Error, SinkConfig, SinkKind};

pub(crate) struct Sink {
    pub endpoint: Endpoint,
    pub protocol: Protocol,
}

pub(crate) enum Protocol {
    Profiles(Box<ProfileSink>),
    Flight(FlightSink),
    Upload(UploadSink),
}

impl Sink {
    /// Checks the settings, and touches no network. Profiles are moved in time by `shift_ns`.
    pub fn new(kind: SinkKind, config: &SinkConfig, shift_ns: i64) -> Result<Self, Error> {
        let new = || {
            let endpoint = Endpoint::new(kind, config)?;
            let protocol = match kind {
                SinkKind::ArrowFlight => Protocol::Flight(FlightSink::new(&endpoint)?),
                SinkKind::Upload => Protocol::Upload(UploadSink::new(&endpoint)?),
                _ => Protocol::Profiles(ProfileSink::new(&endpoint, shift_ns)?.into()),
            };
            Ok(Self { endpoint, protocol })
        };
        new().map_err(|error: Error| Error::Config(format!("{kind}: {error}")))
    }

    /// Lookups come first, so that what arrives can be joined.
    pub fn tables(&self) -> Vec<Table> {
        let raw = match self.protocol {
            Protocol::Profiles(_) => return vec![Table::Aggregates],
            Protocol::Flight(_) => self.endpoint.config.raw.unwrap_or(true),
            Protocol::Upload(_) => self.endpoint.config.raw.unwrap_or(false),
        };
        let tiers = [Tier::Lookup, Tier::Summary, Tier::Raw]
            .into_iter()
            .take(2 + usize::from(raw));
        // A collector makes its own rollups.
        let is_upload = matches!(self.protocol, Protocol::Upload(_));
        tiers
            .flat_map(|tier| {
                Table::ALL
                    .iter()
                    .copied()
                    .filter(move |table| table.tier() == tier)
            })
            .filter(|table| is_upload || !table.is_derived())
            .collect()
    }

    /// The name of the cursor's file. Each server, bucket and tenant has its own.
    pub fn state_name(&self) -> String {
        let Endpoint {
            kind, url, config, ..
        } = &self.endpoint;
        let [tenant, endpoint] =
            [&config.tenant, &config.endpoint].map(|text| text.as_deref().unwrap_or_default());
        let target = format!(
            "{}\n{tenant}\n{endpoint}",
            url.as_str().trim_end_matches('/')
        );
        format!("{kind}-{:016x}", xxh3_64(target.as_bytes()))
    }
}
