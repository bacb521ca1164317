//! `gpufl agent`.

mod routes;
mod server;
mod settings;

use std::net::TcpListener;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Context;
use gpufl_agent::labels::{self, LabelRules};
use gpufl_agent::{Mode, Prepared, Selection, nri, shim};
use gpufl_sinks::Sinks;
use gpufl_store::{Access, Labels, Limits, Recording, Retention, Timestamp, Writer, WriterOptions};

use self::settings::Settings;
use super::engines;
use super::signals::Signals;
use crate::sending::flags::SinkArgs;

const DAY: Duration = Duration::from_secs(86_400);
/// Long, since an agent pays for each wake-up all day.
const POLL: Duration = Duration::from_millis(200);
const DEFAULT_TIER_BYTES: u64 = 10_000_000_000;
const DEFAULT_CPU_FREQUENCY: u32 = 19;
const DEFAULT_METRICS_INTERVAL: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(before_help = "\
Examples:
  sudo gpufl agent --store /var/lib/gpufl --listen 9464
  sudo gpufl agent --store ./store --pid 4242 --duration 5m
  sudo gpufl agent --config /etc/gpufl/gpufl.toml")]
pub struct Agent {
    /// A TOML file whose keys are these flags' names, with underscores
    #[arg(long, value_name = "FILE", env = "GPUFL_CONFIG")]
    config: Option<PathBuf>,
    /// Check the settings, and exit
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    sinks: SinkArgs,
}

impl Agent {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let settings = self.settings.over(
            self.config
                .as_deref()
                .map(Settings::read)
                .transpose()?
                .unwrap_or_default(),
        );
        let store = settings
            .store
            .as_deref()
            .context("give a folder to write to: --store DIR, or `store` in the config file")?;
        let selection = Selection::new(&settings.pid, &settings.cgroup, &settings.name)?;
        let options = writer_options(&settings)?;
        let sinks = self.sinks.resolve(settings.sinks.clone())?;
        let engine =
            engines::periodic_sampling(settings.pc_sampling, settings.pc_sampling_interval)?;
        anyhow::ensure!(
            settings.opt_out_namespace.is_empty() || settings.nri_socket.is_some(),
            "--opt-out-namespace needs --nri-socket, by which the agent learns each pod's namespace"
        );
        if self.check {
            tracing::info!("the settings are valid");
            return Ok(ExitCode::SUCCESS);
        }

        let signals = Signals::block_for_stopping()?;
        gpufl_agent::raise_file_limit()?;
        let listener = settings.listen.map(|address| {
            TcpListener::bind(address).with_context(|| {
                format!("cannot listen on {address}; choose another with --listen")
            })
        });
        let listener = listener.transpose()?;
        let host = labels::host(&settings.label);
        let metrics_interval = settings
            .metrics_interval
            .unwrap_or(DEFAULT_METRICS_INTERVAL);
        let pods = nri::Pods::default();
        let mut prepared = Prepared::new(gpufl_agent::Settings {
            mode: Mode::Continuous {
                store: store.into(),
            },
            selection,
            budget: settings.max_overhead.unwrap_or_default(),
            delay: Duration::ZERO,
            cpu_frequency: settings.cpu_frequency.unwrap_or(DEFAULT_CPU_FREQUENCY),
            all_processes: settings.all_processes.unwrap_or(false),
            allocations: !settings.no_allocations.unwrap_or(false),
            memory: false,
            shapes: false,
            metrics_interval: Some(metrics_interval).filter(|interval| !interval.is_zero()),
            engine,
            labels: LabelRules {
                fixed: Labels::from_iter(settings.label),
                from_variables: Labels::from_iter(settings.label_from_env),
                pods: pods.clone(),
            },
        })?;
        let mut recording = Recording::new(host, "agent", Timestamp::now());
        recording.settings = prepared.settings().describe();
        let access = options.access;
        let writer = Writer::open(store, recording, options)?;
        crate::rollups::start(store, access)?;
        let sinks = Arc::new(Mutex::new(Some(Sinks::start(store, &sinks)?)));
        let shim_folder = settings.shim_dir.unwrap_or(shim::SYSTEM_FOLDER.into());
        prepared.provide_shim(&shim_folder);
        if let Some(socket) = settings.nri_socket {
            let plugin = nri::Settings {
                socket,
                shim_folder,
                opted_out_namespaces: settings.opt_out_namespace,
            };
            nri::start(plugin, pods)?;
        }
        let mut pipeline = prepared.start(writer)?;
        if let Some(listener) = listener {
            let address = listener.local_addr()?;
            server::start(listener, routes::router(pipeline.monitor(), sinks.clone()))?;
            tracing::info!("serving http://{address}/metrics");
        }
        tracing::info!("profiling into {}", store.display());

        let started = Instant::now();
        let duration = settings.duration.unwrap_or(Duration::MAX);
        while !pipeline.has_failed()
            && let Some(left) = duration.checked_sub(started.elapsed())
            && signals.next_within(left.min(POLL))?.is_none()
        {
            pipeline.renew_engine();
        }
        let stopped = pipeline.stop();
        let sinks = sinks.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(sinks) = sinks {
            super::sinks::finish(sinks, "the next agent on this store sends the rest");
        }
        stopped?;
        Ok(ExitCode::SUCCESS)
    }
}

fn writer_options(settings: &Settings) -> anyhow::Result<WriterOptions> {
    let group = |name: &String| {
        let by_name = nix::unistd::Group::from_name(name)
            .ok()
            .flatten()
            .map(|group| group.gid.as_raw());
        by_name.or(name.parse().ok()).with_context(|| {
            format!("there is no group {name:?}; make it with `groupadd {name}`, or give a number")
        })
    };
    let limits = |bytes: Option<u64>, age: Option<Duration>, days| Limits {
        bytes: bytes.or(Some(DEFAULT_TIER_BYTES)),
        age: age.or(Some(days * DAY)),
    };
    let retention = Retention {
        raw: limits(settings.raw_max_size, settings.raw_max_age, 2),
        summary: limits(settings.summary_max_size, settings.summary_max_age, 90),
    };
    let access = Access {
        group: settings.group.as_ref().map(group).transpose()?,
        ..Access::default()
    };
    Ok(WriterOptions {
        access,
        retention: Some(retention),
        line_of: Some(gpufl_query::fleet::line_of),
        ..WriterOptions::default()
    })
}
