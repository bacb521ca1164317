//! Copies finished files to S3, under the names that they have in the store.

use std::path::Path;

use gpufl_store::Part;
use object_store::ObjectStoreExt;
use object_store::aws::AmazonS3;

use crate::Error;
use crate::cursor::Position;
use crate::failure::Failure;
use crate::net::{Endpoint, s3};
use crate::progress::Progress;

/// The worker does the retrying, so `object_store` must not.
const RETRIES: usize = 0;

pub(crate) struct UploadSink {
    prefix: object_store::path::Path,
    /// Made anew after each failure, with the credentials of that time.
    bucket: Option<AmazonS3>,
}

impl UploadSink {
    pub fn new(endpoint: &Endpoint) -> Result<Self, Error> {
        Ok(Self {
            prefix: s3::prefix(endpoint)?,
            bucket: Some(s3::client(endpoint, RETRIES)?),
        })
    }

    pub async fn send(
        &mut self,
        endpoint: &Endpoint,
        path: &Path,
        part: &Part,
        rows: u64,
        progress: &mut Progress,
    ) -> Result<(), Failure> {
        let contents =
            crate::error::read(path).map_err(|error| Failure::transient(error.to_string()))?;
        let key = s3::key(&self.prefix, &part.relative_path()).map_err(Failure::blocked)?;
        let bucket = (self.bucket.take()).map_or_else(|| s3::client(endpoint, RETRIES), Ok)?;
        endpoint
            .with_timeout(async { bucket.put(&key, contents.into()).await.map_err(failure) })
            .await?;
        self.bucket = Some(bucket);
        progress.record_outcome(endpoint, Ok(()), rows, |cursor| {
            cursor.set(
                part,
                Position {
                    done: true,
                    ..Position::default()
                },
            )
        })
    }
}

/// S3 never refuses a file for its contents, so no error drops a file.
fn failure(error: object_store::Error) -> Failure {
    use object_store::Error::{NotFound, PermissionDenied, Unauthenticated};
    match error {
        NotFound { .. } | PermissionDenied { .. } | Unauthenticated { .. } => {
            Failure::blocked(s3::explain(&error))
        }
        _ => Failure::transient(s3::explain(&error)),
    }
}
