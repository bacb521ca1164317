//! The Flight service, which has only `DoPut`.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use arrow_flight::decode::FlightRecordBatchStream;
use arrow_flight::error::FlightError;
use arrow_flight::flight_service_server::FlightService;
use arrow_flight::{Action, ActionType, Criteria, Empty, FlightData, FlightDescriptor, FlightInfo};
use arrow_flight::{
    HandshakeRequest, HandshakeResponse, PollInfo, PutResult, SchemaResult, Ticket,
};
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use gpufl_store::{FORMAT_VERSION, RecordBatch, Replica, Table, Timestamp};
use tonic::{Request, Response, Status, Streaming};

use crate::flight::{Destination, LOOKUPS_HEADER, lookups_id};

/// The store, until the collector has finished it.
#[derive(Clone)]
pub(super) struct SharedReplica(Arc<Mutex<Option<Replica>>>);

impl SharedReplica {
    pub fn new(replica: Replica) -> Self {
        Self(Arc::new(Mutex::new(Some(replica))))
    }

    pub fn lock(&self) -> MutexGuard<'_, Option<Replica>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `work` off the threads that serve the network.
    pub async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Replica) -> gpufl_store::Result<T> + Send + 'static,
    ) -> Result<T, Status> {
        let shared = self.clone();
        match tokio::task::spawn_blocking(move || shared.lock().as_mut().map(work)).await {
            Ok(Some(Ok(value))) => Ok(value),
            Ok(Some(Err(error @ gpufl_store::Error::Mismatch { .. }))) => {
                Err(Status::invalid_argument(error.to_string()))
            }
            Ok(Some(Err(error))) => {
                tracing::warn!("{error}");
                Err(Status::unavailable("the collector cannot write its store"))
            }
            Ok(None) | Err(_) => Err(Status::unavailable("the collector is stopping")),
        }
    }
}

type Answer<T> = Result<Response<T>, Status>;
type Answers<T> = BoxStream<'static, Result<T, Status>>;

fn only_do_put<T>() -> Answer<T> {
    Err(Status::unimplemented("gpufl collect takes only DoPut"))
}

/// Other clients may send plain strings, or name the parts of a list differently. A column that
/// we do not know stays as it is.
fn with_our_types(
    batch: &RecordBatch,
    table: Table,
) -> Result<RecordBatch, arrow_schema::ArrowError> {
    let (schema, options) = (
        table.schema(),
        arrow_cast::CastOptions {
            safe: false,
            ..Default::default()
        },
    );
    let sent = batch.schema_ref().fields().iter().zip(batch.columns());
    let columns = sent.map(|(field, column)| {
        let ours = schema.field_with_name(field.name()).unwrap_or(field);
        arrow_cast::cast_with_options(column, ours.data_type(), &options)
            .map(|column| (field.name(), column))
    });
    RecordBatch::try_from_iter(columns.collect::<Result<Vec<_>, _>>()?)
}

#[tonic::async_trait]
impl FlightService for SharedReplica {
    type DoPutStream = Answers<PutResult>;

    async fn do_put(&self, request: Request<Streaming<FlightData>>) -> Answer<Self::DoPutStream> {
        let mut lookups = lookups_id(request.metadata());
        let mut messages = request.into_inner();
        let first = messages.message().await?.unwrap_or_default();
        // Not `InvalidArgument`, which would have a newer agent drop its data.
        let to = first.flight_descriptor.as_ref().and_then(Destination::parse).ok_or_else(|| {
            Status::failed_precondition(format!(
                "expected the path gpufl.v{FORMAT_VERSION}, TABLE, date=DATE, RECORDING-SEQUENCE, OFFSET, end|more; \
                 if the sender is a newer gpufl, upgrade the collector"
            ))
        })?;
        // A client may send the descriptor by itself.
        let messages = stream::iter([Ok(first)])
            .chain(messages)
            .try_filter(|message| std::future::ready(!message.data_header.is_empty()));
        let mut batches =
            FlightRecordBatchStream::new_from_flight_data(messages.map_err(FlightError::from));
        let (segment, mut offset) = (to.segment, to.offset);
        while let Some(batch) = batches.next().await {
            let batch = match batch.and_then(|batch| Ok(with_our_types(&batch, segment.table)?)) {
                Ok(batch) => batch,
                Err(FlightError::Tonic(status)) => return Err(*status),
                Err(error) => return Err(Status::invalid_argument(error.to_string())),
            };
            let rows = batch.num_rows() as u64;
            let append = move |store: &mut Replica| {
                let now = Timestamp::now();
                let id = store.lookups_id(segment, now)?;
                if lookups.is_none_or(|known| known == id) {
                    store.append(segment, offset, &batch, now)?;
                }
                Ok(id)
            };
            let id = self.with(append).await?;
            if *lookups.get_or_insert(id) != id {
                let mut refusal = Status::failed_precondition("the store has lost its lookups");
                refusal.metadata_mut().insert(LOOKUPS_HEADER, id.into());
                return Err(refusal);
            }
            offset += rows;
        }
        if to.end {
            self.with(move |store| {
                store.seal(segment);
                Ok(())
            })
            .await?;
        }
        let mut response = Response::new(
            stream::iter([Ok(PutResult {
                app_metadata: offset.to_string().into(),
            })])
            .boxed(),
        );
        if let Some(id) = lookups {
            response.metadata_mut().insert(LOOKUPS_HEADER, id.into());
        }
        Ok(response)
    }

    type HandshakeStream = Answers<HandshakeResponse>;
    type ListFlightsStream = Answers<FlightInfo>;
    type DoGetStream = Answers<FlightData>;
    type DoExchangeStream = Answers<FlightData>;
    type DoActionStream = Answers<arrow_flight::Result>;
    type ListActionsStream = Answers<ActionType>;

    async fn handshake(
        &self,
        _: Request<Streaming<HandshakeRequest>>,
    ) -> Answer<Self::HandshakeStream> {
        only_do_put()
    }

    async fn list_flights(&self, _: Request<Criteria>) -> Answer<Self::ListFlightsStream> {
        only_do_put()
    }

    async fn get_flight_info(&self, _: Request<FlightDescriptor>) -> Answer<FlightInfo> {
        only_do_put()
    }

    async fn poll_flight_info(&self, _: Request<FlightDescriptor>) -> Answer<PollInfo> {
        only_do_put()
    }

    async fn get_schema(&self, _: Request<FlightDescriptor>) -> Answer<SchemaResult> {
        only_do_put()
    }

    async fn do_get(&self, _: Request<Ticket>) -> Answer<Self::DoGetStream> {
        only_do_put()
    }

    async fn do_exchange(
        &self,
        _: Request<Streaming<FlightData>>,
    ) -> Answer<Self::DoExchangeStream> {
        only_do_put()
    }

    async fn do_action(&self, _: Request<Action>) -> Answer<Self::DoActionStream> {
        only_do_put()
    }

    async fn list_actions(&self, _: Request<Empty>) -> Answer<Self::ListActionsStream> {
        only_do_put()
    }
}
