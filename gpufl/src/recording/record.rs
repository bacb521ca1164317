//! `gpufl record`.

mod child;
pub mod driver;
mod output;
mod private_driver;
mod private_shim;
mod session;
mod user;
mod witness;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use gpufl_abi::control::{Settings, flags};
use gpufl_sinks::Sinks;
use gpufl_store::{Access, Recording, Timestamp, Writer, WriterOptions};

use self::child::Child;
use self::private_driver::PrivateDriver;
use self::private_shim::PrivateShim;
use self::session::Session;
use self::user::User;
use self::witness::Witness;
use super::engines::{EngineArgs, Lease};
use super::signals::Signals;
use crate::sending::flags::SinkArgs;
use crate::values;
use gpufl_agent::budget::Budget;
use gpufl_agent::capture::Watch;
use gpufl_agent::labels::{self, LabelRules};
use gpufl_agent::pipeline::{Memory, Prepared};
use gpufl_agent::track::{Policy, Selection};
use gpufl_agent::{procfs, shim};

const METRICS_INTERVAL: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
#[command(before_help = "\
Examples:
  sudo gpufl record -- python train.py
  sudo gpufl record -o run-%r --delay 30s --duration 10s -- python train.py
  sudo gpufl record --capture-range step -- ./server
  sudo gpufl record --pid 4242 --duration 10s")]
pub struct Record {
    /// A new folder for the recording; %h, %p and %r become host, pid and rank [default: gpufl-DATE-TIME-%h-%p]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Profile this running process and its descendants, until it exits or Ctrl-C
    #[arg(long, value_name = "N", conflicts_with_all = ["command", "capture_range"])]
    pid: Option<u32>,
    /// Leave out what is launched before this much time has passed
    #[arg(long, value_name = "D", value_parser = values::duration)]
    delay: Option<Duration>,
    /// Stop recording after this long; the command runs on
    #[arg(long, value_name = "D", value_parser = values::period)]
    duration: Option<Duration>,
    /// Record only while this NVTX range is open: NAME, or NAME@DOMAIN
    #[arg(long, value_name = "NAME")]
    capture_range: Option<String>,
    /// Do not record allocations and frees
    #[arg(long)]
    no_allocations: bool,
    /// CPU samples a second for each busy thread; 0 takes none
    #[arg(long, value_name = "HZ", default_value = "97", value_parser = values::frequency)]
    cpu_frequency: u32,
    /// Also sample the CPU time of descendants that use no GPU
    #[arg(long)]
    all_processes: bool,
    /// Add a label to every process
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = labels::parse_pair)]
    labels: Vec<(String, String)>,
    /// Add a label from each process's own environment
    #[arg(long = "label-from-env", value_name = "KEY=VARIABLE", value_parser = labels::parse_variable)]
    labels_from_env: Vec<(String, String)>,
    /// The command and its arguments
    #[arg(
        value_name = "CMD",
        trailing_var_arg = true,
        required_unless_present = "pid"
    )]
    command: Vec<OsString>,
    #[command(flatten)]
    sinks: SinkArgs,
    #[command(flatten)]
    engines: EngineArgs,
}

impl Record {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        self.engine_settings()?;
        gpufl_agent::probes::requirements::check()?;
        let user = User::find()?;
        let file_limit = super::raise_file_limit()?;
        match self.pid {
            Some(pid) => self.attach(pid, &user),
            None => self.launch(user, file_limit),
        }
    }

    fn launch(self, mut user: User, file_limit: (u64, u64)) -> anyhow::Result<ExitCode> {
        let program = match user.find_program(&self.command[0]) {
            Ok(program) => program,
            Err(error) => return Ok(child::not_started(&self.command[0], &error)),
        };
        let signals = Signals::block_for_child()?;
        let shim = PrivateShim::install(self.shim_settings()?)?;
        // Once the perf events are open, the command must be the next program that we start.
        let witness = Witness::start();
        let mut prepared = Prepared::new(Memory::EXACT, &Watch::Children, self.cpu_frequency)?;
        prepared
            .attacher
            .share_shim(&shim.path)
            .context("cannot attach to the shim")?;
        let mut drivers = Vec::new();
        if self.capture_range.is_none() {
            for path in driver::candidates(&program, user.variable("LD_LIBRARY_PATH")) {
                let mut share = || {
                    let copy = PrivateDriver::copy(&path, shim.folder())?;
                    prepared.attacher.share_driver(&copy.path).map(|()| copy)
                };
                match share() {
                    Ok(copy) => drivers.push(copy),
                    Err(error) => tracing::debug!("cannot attach to {}: {error:#}", path.display()),
                }
            }
        }
        for (name, value) in shim::variables(&shim.path, user.variable("LD_PRELOAD")) {
            user.environment.insert(name.into(), value);
        }

        let session = self.start(
            prepared,
            &user,
            Selection {
                pids: vec![std::process::id()],
                ..Selection::default()
            },
        )?;
        let mut child = match Child::spawn(
            &program,
            &self.command,
            &user,
            &signals,
            witness,
            file_limit,
            &drivers,
        ) {
            Ok(child) => child,
            Err(error) => {
                session.pipeline.stop()?;
                return Ok(child::not_started(&self.command[0], &error));
            }
        };
        let early = child.wait(&signals, || session.is_over())?;
        let (status, whole) = std::thread::scope(|scope| {
            // Signals must still be passed on while the files are being finished.
            let finishing = scope.spawn(|| session.finish());
            let status =
                early.map_or_else(|| child.wait(&signals, || false), |status| Ok(Some(status)));
            status.map(|status| (status, finishing.join().unwrap_or(false)))
        })?;
        drop((drivers, shim));
        Ok(status
            .filter(|status| whole || !status.success())
            .map_or(ExitCode::FAILURE, child::exit_like))
    }

    fn attach(self, pid: u32, user: &User) -> anyhow::Result<ExitCode> {
        let started = super::running_process(pid)?.start_ticks;
        let signals = Signals::block_for_stopping()?;
        let prepared = Prepared::new(
            Memory::EXACT,
            &Watch::Processes(vec![pid]),
            self.cpu_frequency,
        )?;
        let session = self.start(
            prepared,
            user,
            Selection {
                pids: vec![pid],
                ..Selection::default()
            },
        )?;
        tracing::info!("recording process {pid}; press Ctrl-C to stop");
        let is_running = || {
            procfs::Stat::read(pid).is_some_and(|stat| !stat.dead && stat.start_ticks == started)
        };
        let mut lease = Lease::new(self.engine_settings()?);
        while is_running() && !session.is_over() && signals.next()?.is_none() {
            lease.renew(&session.pipeline);
        }
        Ok(if session.finish() {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        })
    }

    fn engine_settings(&self) -> anyhow::Result<gpufl_abi::engine::EngineSettings> {
        self.engines.settings(self.delay, self.pid.is_some())
    }

    fn shim_settings(&self) -> anyhow::Result<Settings> {
        let mut settings = Settings {
            flags: if self.no_allocations {
                flags::NO_ALLOCATIONS
            } else {
                0
            },
            engine: self.engine_settings()?,
            ..Settings::default()
        };
        settings.flags |= flags::EXACT;
        if let Some(name) = &self.capture_range {
            let room = settings.capture_range.len() - 1;
            ensure!(
                (1..=room).contains(&name.len()),
                "--capture-range needs a name of 1 to {room} bytes"
            );
            gpufl_abi::set_text_field(&mut settings.capture_range, name.as_bytes());
        }
        Ok(settings)
    }

    fn start(
        &self,
        prepared: Prepared,
        user: &User,
        selection: Selection,
    ) -> anyhow::Result<Session> {
        let host = labels::host(&self.labels);
        let names = output::Names {
            host: &host,
            pid: self.pid.unwrap_or_else(std::process::id),
            rank: labels::rank(|name| user.variable(name)?.to_str()),
        };
        let folder = output::folder(self.output.as_deref(), &names)?;
        let mut recording = Recording::new(&host, "record", Timestamp::now());
        recording.settings = super::recorded_settings(self.no_allocations, self.cpu_frequency);
        recording.settings.extend(
            self.capture_range
                .clone()
                .map(|name| ("capture_range".into(), name)),
        );
        recording.settings.extend(self.engines.recorded());
        let access = Access {
            owner: user.ids.as_ref().map(|ids| ids.uid.as_raw()),
            group: user.ids.as_ref().map(|ids| ids.gid.as_raw()),
            ..Access::default()
        };
        let sinks = self.sinks.clone().resolve(Default::default())?;
        let writer = Writer::open(
            &folder,
            recording,
            WriterOptions {
                create_new: true,
                access,
                ..WriterOptions::default()
            },
        )?;

        let sinks = Sinks::start(&folder, &sinks)?;
        let policy = Policy {
            budget: Budget::Off,
            selection,
            own_command: self.pid.is_none(),
            shared_store: None,
            symbols: self.capture_range.is_none(),
            allocations: !self.no_allocations,
            all_processes: self.all_processes,
            labels: LabelRules {
                fixed: self.labels.iter().cloned().collect(),
                from_variables: self.labels_from_env.iter().cloned().collect(),
            },
        };
        let delay = self.delay.unwrap_or_default();
        let pipeline = prepared.start(policy, writer, delay, Some(METRICS_INTERVAL))?;
        let deadline = self
            .duration
            .and_then(|duration| Instant::now().checked_add(delay.saturating_add(duration)));
        Ok(Session {
            pipeline,
            sinks,
            folder,
            deadline,
            capture_range: self.capture_range.clone(),
        })
    }
}
