//! Wraps one profile for Parca, Pyroscope or OTLP, and sends it.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use gpufl_proto::{Message, otlp, parca, pprof, pyroscope};
use gpufl_store::Labels;

use super::labels::SERVICE_NAME;
use crate::failure::{Failure, FailureKind};
use crate::net::{Endpoint, Grpc, Http};
use crate::{Error, SinkKind};

/// One profile, and what its request says about it.
pub(super) struct ProfileRequest {
    pub name: String,
    pub labels: Labels,
    pub profile: pprof::Profile,
    /// The same whenever the request is repeated.
    pub id: u128,
}

pub(super) enum Client {
    Parca(Grpc),
    Pyroscope(Http),
    OtlpGrpc(Grpc),
    OtlpHttp(Http),
}

impl Client {
    pub fn new(endpoint: &Endpoint) -> Result<Self, Error> {
        let mut url = endpoint.url.clone();
        Ok(match endpoint.kind {
            SinkKind::Parca => Self::Parca(Grpc::new(endpoint, false)?),
            SinkKind::Pyroscope => {
                url.set_path(&format!(
                    "{}{}",
                    endpoint.url.path().trim_end_matches('/'),
                    pyroscope::PUSH
                ));
                Self::Pyroscope(Http::new(endpoint, url)?)
            }
            _ if url.path() == "/" => Self::OtlpGrpc(Grpc::new(endpoint, endpoint.gzip())?),
            _ if url.path().ends_with("/profiles") => Self::OtlpHttp(Http::new(endpoint, url)?),
            _ => {
                let problem = format!(
                    "expected a URL with no path for gRPC, or one that ends in {} for HTTP",
                    otlp::HTTP_PATH
                );
                return Err(Error::Config(problem));
            }
        })
    }

    pub async fn send(&self, endpoint: &Endpoint, outgoing: ProfileRequest) -> Result<(), Failure> {
        let pack = |bytes: Vec<u8>| if endpoint.gzip() { gzip(&bytes) } else { bytes };
        let labels = |extra: &[(&str, &str)]| {
            let mut labels = outgoing.labels.clone();
            labels.insert("__name__".into(), outgoing.name.clone());
            labels.extend(
                extra
                    .iter()
                    .map(|&(name, value)| (name.into(), value.into())),
            );
            labels.into_iter()
        };
        let answer: otlp::ExportProfilesServiceResponse = match self {
            Self::Parca(grpc) => {
                let labels = labels(&[])
                    .map(|(name, value)| parca::Label { name, value })
                    .collect();
                let samples = vec![parca::RawSample {
                    raw_profile: pack(outgoing.profile.encode_to_vec()),
                }];
                let series = vec![parca::RawProfileSeries {
                    labels: Some(parca::LabelSet { labels }),
                    samples,
                }];
                let request = parca::WriteRawRequest {
                    series,
                    normalized: true,
                };
                return grpc.unary(endpoint, parca::WRITE_RAW, request).await;
            }
            Self::Pyroscope(http) => {
                let labels = labels(&[("__delta__", "false")])
                    .map(|(name, value)| pyroscope::LabelPair { name, value });
                let (raw_profile, id) = (
                    pack(outgoing.profile.encode_to_vec()),
                    format!("{:032x}", outgoing.id),
                );
                let samples = vec![pyroscope::RawSample { raw_profile, id }];
                let series = vec![pyroscope::RawProfileSeries {
                    labels: labels.collect(),
                    samples,
                }];
                let body = pyroscope::PushRequest { series }.encode_to_vec();
                return http
                    .post(endpoint, "application/proto", false, body)
                    .await
                    .map(drop);
            }
            Self::OtlpGrpc(grpc) => {
                grpc.unary(endpoint, otlp::EXPORT, to_otlp(outgoing))
                    .await?
            }
            Self::OtlpHttp(http) => {
                let body = pack(to_otlp(outgoing).encode_to_vec());
                let answer = http
                    .post(endpoint, "application/x-protobuf", endpoint.gzip(), body)
                    .await?;
                Message::decode(&*answer).unwrap_or_default()
            }
        };
        match answer
            .partial_success
            .filter(|partial| partial.rejected_profiles > 0)
        {
            Some(partial) => Err(Failure {
                kind: FailureKind::Refused,
                message: partial.error_message,
            }),
            None => Ok(()),
        }
    }
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder
        .write_all(bytes)
        .and_then(|()| encoder.finish())
        .expect("writing to memory cannot fail")
}

/// pprof's ids count from 1, and OTLP's tables start with a zero entry, so an id is an index.
fn to_otlp(
    ProfileRequest {
        name,
        labels,
        profile,
        id,
    }: ProfileRequest,
) -> otlp::ExportProfilesServiceRequest {
    fn table<T: Default>(entries: impl Iterator<Item = T>) -> Vec<T> {
        std::iter::once(T::default()).chain(entries).collect()
    }
    // Parca reads the function before the one that a line names. So each is there twice, and lines
    // name the second, which is right by either reading.
    let functions = profile.function.iter().flat_map(|function| [function; 2]);
    let line = |line: &pprof::Line| otlp::Line {
        function_index: 2 * line.function_id as i32,
        line: line.line,
    };
    let dictionary = otlp::ProfilesDictionary {
        mapping_table: table(profile.mapping.iter().map(|mapping| otlp::Mapping {
            filename_strindex: mapping.filename as i32,
        })),
        location_table: table(profile.location.iter().map(|location| otlp::Location {
            mapping_index: location.mapping_id as i32,
            lines: location.line.iter().map(line).collect(),
        })),
        function_table: table(functions.map(|function| otlp::Function {
            name_strindex: function.name as i32,
            system_name_strindex: function.system_name as i32,
            filename_strindex: function.filename as i32,
        })),
        stack_table: table(profile.sample.iter().map(|sample| otlp::Stack {
            location_indices: sample.location_id.iter().map(|&id| id as i32).collect(),
        })),
        link_table: table(std::iter::empty()),
        attribute_table: table(std::iter::empty()),
        string_table: profile.string_table,
    };
    let value_type = profile.period_type.map(|value_type| otlp::ValueType {
        type_strindex: value_type.r#type as i32,
        unit_strindex: value_type.unit as i32,
    });
    let samples = profile
        .sample
        .into_iter()
        .zip(1..)
        .map(|(sample, stack_index)| otlp::Sample {
            stack_index,
            values: sample.value,
        });
    let profiles = vec![otlp::Profile {
        sample_type: value_type,
        samples: samples.collect(),
        time_unix_nano: profile.time_nanos.max(0) as u64,
        duration_nano: profile.duration_nanos as u64,
        period_type: value_type,
        period: profile.period,
        profile_id: id.to_be_bytes().into(),
    }];
    let attributes = labels.into_iter().map(|(key, value)| otlp::KeyValue {
        // Both servers turn this back into `service_name`.
        key: if key == SERVICE_NAME {
            "service.name".into()
        } else {
            key
        },
        value: Some(otlp::AnyValue {
            string_value: Some(value),
        }),
    });
    // Parca names a profile after its scope.
    let scope = Some(otlp::InstrumentationScope {
        name,
        version: env!("CARGO_PKG_VERSION").into(),
    });
    let resource_profiles = vec![otlp::ResourceProfiles {
        resource: Some(otlp::Resource {
            attributes: attributes.collect(),
        }),
        scope_profiles: vec![otlp::ScopeProfiles { scope, profiles }],
    }];
    otlp::ExportProfilesServiceRequest {
        resource_profiles,
        dictionary: Some(dictionary),
    }
}
