//! Opens the directories and `s3://` URLs that a reading command is given.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use gpufl_query::Error::Usage;
use gpufl_sinks::{SinkKind, SinksConfig};
use gpufl_store::Store;
use tempfile::TempDir;

#[derive(clap::Args)]
#[command(next_help_heading = "Object storage", about = None, long_about = None)]
pub struct Stores {
    /// A setting as for --upload, such as endpoint=URL, region=NAME or ca_file=FILE; may be repeated
    #[arg(long = "s3-option", value_name = "KEY=VALUE")]
    s3_options: Vec<String>,
    /// Keep the files that are fetched here, and use them again [default: delete them at the end]
    #[arg(long, value_name = "DIR", env = "GPUFL_CACHE")]
    cache: Option<PathBuf>,
    #[arg(skip)]
    scratch: OnceCell<TempDir>,
}

impl Stores {
    /// The result can be read for as long as `self` lives.
    pub fn open(&self, locations: &[PathBuf]) -> anyhow::Result<Store> {
        let stores = locations.iter().map(|location| {
            match location
                .to_str()
                .filter(|it| it.contains("://") && !location.exists())
            {
                Some(url) => Ok(gpufl_sinks::open_bucket(
                    url,
                    &self.config()?,
                    self.cache()?,
                )?),
                None => Ok(Store::open(&[location])?),
            }
        });
        Ok(Store::join(&stores.collect::<anyhow::Result<Vec<_>>>()?))
    }

    fn config(&self) -> anyhow::Result<SinksConfig> {
        let mut config = SinksConfig::default();
        for option in &self.s3_options {
            let Some((key, value)) = option.split_once('=') else {
                bail!(Usage(
                    "--s3-option takes KEY=VALUE, such as region=eu-west-1".into()
                ));
            };
            (config.set(SinkKind::Upload, key, value))
                .map_err(|problem| Usage(format!("--s3-option {key}: {problem}")))?;
        }
        Ok(config)
    }

    fn cache(&self) -> anyhow::Result<&Path> {
        self.cache.as_deref().map_or_else(|| self.scratch(), Ok)
    }

    /// A folder that lasts as long as `self`.
    pub fn scratch(&self) -> anyhow::Result<&Path> {
        if let Some(made) = self.scratch.get() {
            return Ok(made.path());
        }
        let made =
            super::scratch::create().context("cannot make a temporary folder; set TMPDIR")?;
        Ok(self.scratch.get_or_init(|| made).path())
    }
}
