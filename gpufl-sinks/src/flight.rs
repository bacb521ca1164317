//! Sends a store's batches by Arrow Flight. Each `DoPut` carries a run of one segment's rows, and
//! its success is the acknowledgement.

use std::collections::HashMap;

use arrow_flight::encode::{DictionaryHandling, FlightDataEncoderBuilder};
use arrow_flight::{FlightData, FlightDescriptor, PutResult};
use futures_util::{TryStreamExt, stream};
use gpufl_store::{Batches, FORMAT_VERSION, Part, RecordBatch, SegmentId};
use http::uri::PathAndQuery;
use tonic::Status;
use tonic::metadata::MetadataMap;

use crate::Error;
use crate::cursor::Position;
use crate::failure::{Failure, FailureKind};
use crate::net::{Endpoint, Grpc};
use crate::progress::Progress;

const DO_PUT: &str = "/arrow.flight.protocol.FlightService/DoPut";
/// About how much one call carries.
const CALL_BYTES: usize = 8 << 20;
/// Half of gRPC's usual limit, since the encoder only estimates.
const MESSAGE_BYTES: usize = 2 << 20;
const MIN_MESSAGE_BYTES: usize = 4 << 10;
/// Each reader holds a file open, and a collector's store can have thousands of open parts.
const MAX_READERS: usize = 64;

/// In an answer, the collector's [`gpufl_store::Replica::lookups_id`]. In a call, the last that the
/// sender was told.
pub(crate) const LOOKUPS_HEADER: &str = "gpufl-lookups";

pub(crate) fn lookups_id(metadata: &MetadataMap) -> Option<u64> {
    metadata.get(LOOKUPS_HEADER)?.to_str().ok()?.parse().ok()
}

/// Where a call's rows belong. Its path is `gpufl.v1`, table, date, file, offset, and `end` or `more`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Destination {
    pub segment: SegmentId,
    pub offset: u64,
    /// Whether the segment ends with this call.
    pub end: bool,
}

impl Destination {
    fn descriptor(self) -> FlightDescriptor {
        let ending = if self.end { "end" } else { "more" };
        let path = format!(
            "gpufl.v{FORMAT_VERSION}/{}/{}/{ending}",
            self.segment, self.offset
        );
        FlightDescriptor::new_path(path.split('/').map(String::from).collect())
    }

    /// The path is untrusted, so it is parsed into values, and none of its text becomes a file
    /// name.
    pub fn parse(descriptor: &FlightDescriptor) -> Option<Self> {
        let [version, table, date, file, offset, ending] = &descriptor.path[..] else {
            return None;
        };
        let version: u32 = version.strip_prefix("gpufl.v")?.parse().ok()?;
        let segment = SegmentId::parse(&format!("{table}/{date}/{file}"))?;
        let valid = version <= FORMAT_VERSION && ["end", "more"].contains(&ending.as_str());
        valid.then_some(Self {
            segment,
            offset: offset.parse().ok()?,
            end: ending == "end",
        })
    }
}

pub(crate) struct FlightSink {
    grpc: Grpc,
    message_bytes: usize,
    /// Readers that stand at the end of open parts, so that each pass decodes only what is new.
    readers: HashMap<(SegmentId, Option<u64>), Batches>,
}

impl FlightSink {
    pub fn new(endpoint: &Endpoint) -> Result<Self, Error> {
        let message_bytes = endpoint
            .config
            .max_request_bytes
            .map_or(MESSAGE_BYTES, |bytes| bytes / 2);
        let grpc = Grpc::new(endpoint, endpoint.gzip())?;
        Ok(Self {
            grpc,
            message_bytes: message_bytes.max(MIN_MESSAGE_BYTES),
            readers: HashMap::new(),
        })
    }

    pub async fn send(
        &mut self,
        endpoint: &Endpoint,
        part: &Part,
        progress: &mut Progress,
    ) -> Result<(), Failure> {
        let (segment, mut row) = (part.segment(), progress.position(part).row);
        let key = (segment, part.first_row());
        let mut reader = self
            .readers
            .remove(&key)
            .unwrap_or_else(|| part.whole_batches_from(row));
        loop {
            let (batches, at_end) = read_some(&mut reader)?;
            let rows: u64 = batches.iter().map(|batch| batch.num_rows() as u64).sum();
            let end = at_end && part.is_finished();
            if rows > 0 || end && row > 0 {
                let offset = part.first_row().unwrap_or(0) + row;
                let known = progress.cursor.lookups_id;
                let outcome = self
                    .put(
                        endpoint,
                        Destination {
                            segment,
                            offset,
                            end,
                        },
                        &batches,
                        &mut progress.cursor.lookups_id,
                    )
                    .await;
                if known.is_some() && known != progress.cursor.lookups_id {
                    self.readers.clear();
                    progress.cursor.forget_lookups();
                    progress.save();
                    return Err(Failure::transient(
                        "the collector's store was emptied, so stacks and processes will be sent again",
                    ));
                }
                row += rows;
                let recorded = progress.record_outcome(endpoint, outcome, rows, |cursor| {
                    cursor.set(
                        part,
                        Position {
                            row,
                            ..Position::default()
                        },
                    )
                });
                // Close the readers after a failure, or they would keep expired files on the disk
                // for as long as the outage lasts.
                recorded.inspect_err(|_| self.readers.clear())?;
            }
            if at_end {
                break;
            }
        }
        if !part.is_finished() {
            if self.readers.len() >= MAX_READERS {
                self.readers.clear();
            }
            self.readers.insert(key, reader);
        }
        Ok(())
    }

    async fn put(
        &mut self,
        endpoint: &Endpoint,
        to: Destination,
        batches: &[RecordBatch],
        lookups: &mut Option<u64>,
    ) -> Result<(), Failure> {
        let schema = (batches.first()).map_or(to.segment.table.schema(), RecordBatch::schema);
        loop {
            let encoder = FlightDataEncoderBuilder::new()
                .with_dictionary_handling(DictionaryHandling::Resend)
                .with_max_flight_data_size(self.message_bytes)
                .with_schema(schema.clone())
                .with_flight_descriptor(Some(to.descriptor()))
                .build(stream::iter(
                    batches.iter().cloned().map(Ok).collect::<Vec<_>>(),
                ));
            let messages: Vec<FlightData> =
                encoder.try_collect().await.map_err(Failure::blocked)?;
            let outcome = self.grpc.call(endpoint, async |mut client, request| {
                let codec = tonic_prost::ProstCodec::<FlightData, PutResult>::default();
                let mut request = request.map(|()| stream::iter(messages));
                if let Some(id) = *lookups {
                    request.metadata_mut().insert(LOOKUPS_HEADER, id.into());
                }
                let answer = client
                    .streaming(request, PathAndQuery::from_static(DO_PUT), codec)
                    .await;
                let metadata = answer
                    .as_ref()
                    .map_or_else(Status::metadata, |it| it.metadata());
                *lookups = lookups_id(metadata).or(*lookups);
                let mut answers = answer?.into_inner();
                while answers.message().await?.is_some() {}
                Ok(())
            });
            match outcome.await {
                Err(failure) if failure.kind == FailureKind::TooLarge => {
                    // What is still too large is a dictionary, which cannot be split. Keep the data
                    // until someone raises the server's limit.
                    if self.message_bytes <= MIN_MESSAGE_BYTES {
                        return Err(Failure::blocked(failure.message));
                    }
                    self.message_bytes /= 2;
                }
                outcome => return outcome,
            }
        }
    }
}

/// Reads the batches for one call, and says whether it reached the end.
fn read_some(reader: &mut Batches) -> Result<(Vec<RecordBatch>, bool), Failure> {
    let (mut batches, mut bytes) = (Vec::new(), 0);
    for batch in reader {
        let batch = batch?;
        // Measure each column's slice. All columns of a stream's batch share one buffer, so buffer
        // sizes would count it many times.
        let sizes = batch
            .columns()
            .iter()
            .map(|column| column.to_data().get_slice_memory_size());
        bytes += sizes.map(|size| size.unwrap_or(CALL_BYTES)).sum::<usize>();
        batches.push(batch);
        if bytes >= CALL_BYTES {
            return Ok((batches, false));
        }
    }
    Ok((batches, true))
}
