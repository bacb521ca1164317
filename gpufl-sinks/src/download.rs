//! Reads a store from where `upload` put it.

use std::io;
use std::ops::Range;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use gpufl_store::{Bucket, Store};
use object_store::aws::AmazonS3;
use object_store::path::Path as Key;
use object_store::{ObjectStore, ObjectStoreExt};
use tokio::runtime::Runtime;
use xxhash_rust::xxh3::xxh3_64;

use crate::net::{Endpoint, s3};
use crate::{Error, SinkKind, SinksConfig};

const RETRIES: usize = 2;

/// Opens the store at an `s3://` URL, with the settings that `config` has for `upload`. The files
/// that are read go into a folder of `cache`, and are not fetched again while they are there.
pub fn open_bucket(url: &str, config: &SinksConfig, cache: &Path) -> Result<Store, Error> {
    let mut config = config.clone();
    config.set_url(SinkKind::Upload, url);
    let config = &config.0[&SinkKind::Upload];
    config.check(SinkKind::Upload)?;
    let endpoint = Endpoint::new(SinkKind::Upload, config)?;
    s3::check_profile(&endpoint)?;
    let folder = cache.join(format!(
        "{:016x}",
        xxh3_64(url.trim_end_matches('/').as_bytes())
    ));
    // Stacks name the code of everyone in the fleet.
    let created = std::fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&folder);
    created.map_err(|error| Error::system(format!("make {}", folder.display()), &error))?;
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(2).enable_all().build();
    let bucket = S3Bucket {
        runtime: runtime.map_err(|error| Error::system("start a thread", &error))?,
        client: s3::client(&endpoint, RETRIES)?,
        prefix: s3::prefix(&endpoint)?,
        timeout: endpoint.timeout(),
        endpoint: endpoint.into(),
    };
    Ok(Store::open_bucket(url, Arc::new(bucket), folder)?)
}

struct S3Bucket {
    runtime: Runtime,
    client: AmazonS3,
    prefix: Key,
    timeout: Duration,
    endpoint: Mutex<Endpoint>,
}

impl std::fmt::Debug for S3Bucket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("S3Bucket").finish_non_exhaustive()
    }
}

impl S3Bucket {
    fn call<T>(&self, request: impl Future<Output = object_store::Result<T>>) -> io::Result<T> {
        let limited = async { tokio::time::timeout(self.timeout, request).await };
        let answer = self.runtime.block_on(limited).map_err(|_| {
            let timeout = self.timeout;
            io::Error::other(format!(
                "no answer in {timeout:?}; check the endpoint, or raise `timeout`"
            ))
        });
        answer?.map_err(|error| {
            let endpoint = self.endpoint.lock().unwrap_or_else(PoisonError::into_inner);
            io::Error::other(endpoint.sanitize(&s3::explain(&error)))
        })
    }
}

impl Bucket for S3Bucket {
    fn list(&self, folder: &Path) -> io::Result<Vec<(String, u64)>> {
        let folder = s3::key(&self.prefix, folder).map_err(io::Error::other)?;
        let found = self.call(self.client.list_with_delimiter(Some(&folder)))?;
        let folders = found.common_prefixes.into_iter().map(|key| (key, 0));
        let objects = found.objects.into_iter().map(|it| (it.location, it.size));
        let entries = folders.chain(objects).filter(|(key, _)| *key != folder);
        Ok(Vec::from_iter(entries.filter_map(|(key, size)| {
            Some((key.filename()?.into(), size))
        })))
    }

    fn read(&self, object: &Path, range: Range<u64>) -> io::Result<Vec<u8>> {
        let key = s3::key(&self.prefix, object).map_err(io::Error::other)?;
        Ok(self.call(self.client.get_range(&key, range))?.into())
    }
}
