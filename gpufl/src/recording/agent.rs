//! `gpufl agent`.

mod cgroup;
mod routes;
mod settings;

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Context;
use gpufl_sinks::Sinks;
use gpufl_store::{Access, Labels, Limits, Recording, Retention, Timestamp, Writer, WriterOptions};

use self::routes::Routes;
use self::settings::Settings;
use super::engines::Lease;
use super::signals::Signals;
use crate::sending::flags::SinkArgs;
use gpufl_agent::capture::Watch;
use gpufl_agent::labels::{self, LabelRules};
use gpufl_agent::metrics::{self, nvml::GpuSampler};
use gpufl_agent::pipeline::{Memory, Prepared};
use gpufl_agent::track::{Attacher, Policy, Selection};
use gpufl_agent::{clock, shim};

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
        let (selection, watch) = scope(&settings)?;
        let options = writer_options(&settings)?;
        let sinks = self.sinks.resolve(settings.sinks.clone())?;
        let mut lease = Lease::of_windows(settings.pc_sampling, settings.pc_sampling_interval)?;
        if self.check {
            tracing::info!("the settings are valid");
            return Ok(ExitCode::SUCCESS);
        }

        let signals = Signals::block_for_stopping()?;
        super::raise_file_limit()?;
        let listener = settings.listen.map(|address| {
            TcpListener::bind(address).with_context(|| {
                format!("cannot listen on {address}; choose another with --listen")
            })
        });
        let listener = listener.transpose()?;
        let cpu_frequency = settings.cpu_frequency.unwrap_or(DEFAULT_CPU_FREQUENCY);
        let mut prepared = Prepared::new(Memory::LEAN, &watch, cpu_frequency)?;
        let no_allocations = settings.no_allocations.unwrap_or(false);
        let mut recording =
            Recording::new(labels::host(&settings.label), "agent", Timestamp::now());
        recording.settings = super::recorded_settings(no_allocations, cpu_frequency);
        let budget = settings.max_overhead.unwrap_or_default();
        (recording.settings).insert("max_overhead".into(), budget.to_string());
        recording.settings.extend(lease.recorded());
        let writer = Writer::open(store, recording, options)?;
        let sinks = Arc::new(Mutex::new(Some(Sinks::start(store, &sinks)?)));
        // The jobs that --pid names have started already, with whichever shim they have.
        if !matches!(watch, Watch::Processes(_)) {
            let folder = settings.shim_dir.as_deref();
            let attacher = selection.is_everything().then_some(&mut prepared.attacher);
            provide_shim(folder.unwrap_or(shim::SYSTEM_FOLDER.as_ref()), attacher);
        }
        let metrics_interval = Some(
            settings
                .metrics_interval
                .unwrap_or(DEFAULT_METRICS_INTERVAL),
        )
        .filter(|interval| !interval.is_zero());
        if let Some(Err(reason)) = metrics_interval.map(|_| GpuSampler::new()) {
            tracing::warn!("device metrics are off: {reason}");
        }

        let policy = Policy {
            budget,
            selection,
            own_command: false,
            shared_store: Some(store.into()),
            symbols: true,
            allocations: !no_allocations,
            all_processes: settings.all_processes.unwrap_or(false),
            labels: LabelRules {
                fixed: Labels::from_iter(settings.label),
                from_variables: Labels::from_iter(settings.label_from_env),
            },
        };
        let pipeline = prepared.start(policy, writer, Duration::ZERO, metrics_interval)?;
        if let Some(listener) = listener {
            let routes = Routes {
                started: clock::now(),
                totals: pipeline.totals.clone(),
                overview: pipeline.overview.clone(),
                sinks: sinks.clone(),
            };
            metrics::serve(&listener, move |path| routes.get(path))?;
            tracing::info!("serving http://{}/metrics", listener.local_addr()?);
        }
        tracing::info!("profiling into {}", store.display());

        let started = Instant::now();
        let duration = settings.duration.unwrap_or(Duration::MAX);
        while !pipeline.has_failed()
            && let Some(left) = duration.checked_sub(started.elapsed())
            && signals.next_within(left.min(POLL))?.is_none()
        {
            lease.renew(&pipeline);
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

fn scope(settings: &Settings) -> anyhow::Result<(Selection, Watch)> {
    for &pid in &settings.pid {
        super::running_process(pid)?;
    }
    let cgroups = settings
        .cgroup
        .iter()
        .map(|given| cgroup::resolve(given))
        .collect::<anyhow::Result<Vec<_>>>()?;
    let (folders, names): (Vec<_>, Vec<_>) = cgroups
        .into_iter()
        .map(|cgroup| (cgroup.folder, cgroup.name))
        .unzip();
    let watch = match (&settings.pid[..], &folders[..], &settings.name[..]) {
        ([_, ..], [], []) => Watch::Processes(settings.pid.clone()),
        ([], [folder], []) => Watch::Cgroup(cgroup::lasting(folder).into()),
        _ => Watch::Host,
    };
    Ok((
        Selection {
            pids: settings.pid.clone(),
            cgroups: names,
            names: settings.name.clone(),
            ..Selection::default()
        },
        watch,
    ))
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
        ..WriterOptions::default()
    })
}

/// Installs the shim. An `attacher` attaches to it by its path, and so traces every new job from its
/// first launch.
fn provide_shim(folder: &Path, attacher: Option<&mut Attacher>) {
    match (shim::install(folder, Default::default()), attacher) {
        (Err(error), _) => tracing::warn!("{error:#}. Jobs need a copy of their own"),
        (Ok(library), Some(attacher)) => {
            if let Err(error) = attacher.share_shim(&library) {
                tracing::warn!("a job's first launches may be missed: {error:#}");
            }
        }
        (Ok(_), None) => {}
    }
}
