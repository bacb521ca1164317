//! `gpufl record`.

mod child;
mod output;
mod sentinel;
mod session;
mod user;

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use gpufl_abi::control::{Settings, flags};
use gpufl_agent::labels::{self, LabelRules};
use gpufl_agent::{Budget, Injection, Invited, Mode, Prepared, Selection, procfs};
use gpufl_sinks::Sinks;
use gpufl_store::{Access, Recording, Timestamp, Writer, WriterOptions};

use self::child::Child;
use self::sentinel::SignalSentinel;
use self::session::Session;
use self::user::User;
use super::engines::EngineArgs;
use super::signals::Signals;
use crate::sending::flags::SinkArgs;
use crate::values;

const METRICS_INTERVAL: Duration = Duration::from_millis(250);
const OFFER_INTERVAL: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
#[command(before_help = "\
Examples:
  gpufl record -- python train.py
  gpufl record -o run-%r --delay 30s --duration 10s -- python train.py
  sudo gpufl record --memory -- python train.py
  gpufl record --capture-range step -- ./server
  gpufl record --pid 4242 --duration 10s")]
pub struct Record {
    /// A new folder for the recording; %h, %p and %r become host, pid and rank [default: gpufl-DATE-TIME-%h-%p]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Profile this running process and its descendants, until it exits or Ctrl-C
    #[arg(long, value_name = "N", conflicts_with_all = ["command", "capture_range"])]
    pid: Option<u32>,
    /// Start and stop in step with the process that runs this, as the Python package does
    #[arg(long, hide = true, requires = "pid")]
    invited: bool,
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
    /// Find what holds PyTorch's GPU memory at its peak and at out-of-memory errors; slows each allocation
    #[arg(long)]
    memory: bool,
    /// Do not read the shapes of PyTorch's matrix operators
    #[arg(long)]
    no_shapes: bool,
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
        let user = User::find()?;
        let file_limit = gpufl_agent::raise_file_limit()?;
        match self.pid {
            Some(pid) if self.invited => self.accompany(pid, user),
            Some(pid) => self.attach(pid, user),
            None => self.launch(user, file_limit),
        }
    }

    fn launch(self, mut user: User, file_limit: (u64, u64)) -> anyhow::Result<ExitCode> {
        let program = match user.find_program(&self.command[0]) {
            Ok(program) => program,
            Err(error) => return Ok(child::not_started(&self.command[0], &error)),
        };
        let signals = Signals::block_for_child()?;
        let shim_settings = self.shim_settings()?;
        // Once the perf events are open, the command must be the next program that we start.
        let sentinel = SignalSentinel::start();
        let probe_driver = self.capture_range.is_none();
        let mut prepared = self.prepare(Mode::Command { probe_driver }, &mut user)?;
        let mut injection = Injection::new(&mut prepared, shim_settings)?;
        if probe_driver {
            injection.add_drivers(&mut prepared, &program, user.variable("LD_LIBRARY_PATH"));
        }
        for (name, value) in injection.variables(user.variable("LD_PRELOAD")) {
            user.environment.insert(name.into(), value);
        }

        let session = self.start(prepared, &user)?;
        let mut child = match Child::spawn(
            &program,
            &self.command,
            &user,
            &signals,
            sentinel,
            file_limit,
            &injection,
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
        drop(injection);
        Ok(status
            .filter(|status| whole || !status.success())
            .map_or(ExitCode::FAILURE, child::exit_like))
    }

    fn attach(self, pid: u32, mut user: User) -> anyhow::Result<ExitCode> {
        let started = procfs::running_process(pid)?.start_ticks;
        let signals = Signals::block_for_stopping()?;
        let prepared = self.prepare(Mode::Attach, &mut user)?;
        let channel = prepared.channel().map(String::from);
        let offer = || {
            channel
                .as_ref()
                .map_or(Ok(()), |it| gpufl_agent::offer_channel(pid, it))
        };
        offer()?;
        let mut session = self.start(prepared, &user)?;
        tracing::info!("recording process {pid}; press Ctrl-C to stop");
        let is_running = || {
            procfs::Stat::read(pid).is_some_and(|stat| !stat.dead && stat.start_ticks == started)
        };
        let mut offered = Instant::now();
        while is_running() && !session.is_over() && signals.next()?.is_none() {
            session.pipeline.renew_engine();
            if offered.elapsed() > OFFER_INTERVAL {
                // It is for new descendants, and the process may have ended.
                (_, offered) = (offer(), Instant::now());
            }
        }
        Ok(exit_code(session.finish()))
    }

    /// It prints the channel for the process to pass to its shim, waits for a line, prints `ready`, and
    /// records until the next line.
    fn accompany(self, pid: u32, mut user: User) -> anyhow::Result<ExitCode> {
        let started = procfs::running_process(pid)?.start_ticks;
        let signals = Signals::block_for_stopping()?;
        let prepared = self.prepare(Mode::Invited { pid }, &mut user)?;
        let channel = prepared.channel().unwrap_or_default().to_owned();
        let mut session = self.start(prepared, &user)?;
        let (line, lines) = mpsc::channel();
        std::thread::spawn(move || std::io::stdin().lines().try_for_each(|_| line.send(())));
        let mut invited = (|| {
            writeln!(std::io::stdout(), "{channel}")?;
            lines.recv().context("the process has withdrawn")?;
            let invited = Invited::wait(&session.pipeline, pid, &channel)?;
            writeln!(std::io::stdout(), "ready")?;
            anyhow::Ok(invited)
        })();
        let Ok(shim) = &mut invited else {
            session.pipeline.stop()?;
            return invited.map(|_| ExitCode::FAILURE);
        };
        // Its forks keep the pipe open.
        while procfs::Stat::read(pid).is_some_and(|it| !it.dead && it.start_ticks == started)
            && lines.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout)
            && !session.is_over()
            && signals.next_within(Duration::ZERO)?.is_none()
        {
            session.pipeline.renew_engine();
        }
        shim.finish(&session.pipeline);
        Ok(exit_code(session.finish()))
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

    /// Uses eBPF where it may.
    fn prepare(&self, mode: Mode, user: &mut User) -> anyhow::Result<Prepared> {
        let settings = self.settings(mode)?;
        let cause = match Prepared::new(settings.clone()) {
            Ok(prepared) => return Ok(prepared),
            Err(cause) => cause,
        };
        for (flag, is_given) in [
            ("--memory", self.memory),
            ("--all-processes", self.all_processes),
        ] {
            ensure!(
                !is_given,
                "{flag} needs eBPF, so leave it out or fix this: {cause:#}"
            );
        }
        tracing::debug!("{cause:#}");
        user.assume()?;
        let prepared = Prepared::without_ebpf(settings)?;
        let cpu_time = match prepared.settings().cpu_frequency {
            0 => "CPU time",
            _ => "the CPU time of threads that never call CUDA",
        };
        tracing::info!(
            "recording without eBPF, so it cannot see shapes, out-of-memory errors or {cpu_time}"
        );
        Ok(prepared)
    }

    fn settings(&self, mode: Mode) -> anyhow::Result<gpufl_agent::Settings> {
        Ok(gpufl_agent::Settings {
            mode,
            selection: Selection::new(&[self.pid.unwrap_or_else(std::process::id)], &[], &[])?,
            budget: Budget::Off,
            delay: self.delay.unwrap_or_default(),
            cpu_frequency: self.cpu_frequency,
            all_processes: self.all_processes,
            allocations: !self.no_allocations,
            memory: self.memory,
            shapes: !self.no_shapes,
            metrics_interval: Some(METRICS_INTERVAL),
            engine: self.engine_settings()?,
            labels: LabelRules {
                fixed: self.labels.iter().cloned().collect(),
                from_variables: self.labels_from_env.iter().cloned().collect(),
                ..LabelRules::default()
            },
        })
    }

    fn start(&self, prepared: Prepared, user: &User) -> anyhow::Result<Session> {
        let host = labels::host(&self.labels);
        let names = output::Names {
            host: &host,
            pid: self.pid.unwrap_or_else(std::process::id),
            rank: labels::rank(|name| user.variable(name)?.to_str()),
        };
        let folder = output::folder(self.output.as_deref(), &names)?;
        let mut recording = Recording::new(&host, "record", Timestamp::now());
        recording.settings = prepared.settings().describe();
        recording.settings.extend(
            self.capture_range
                .clone()
                .map(|name| ("capture_range".into(), name)),
        );
        (recording.settings).extend(prepared.channel().map(|_| ("ebpf".into(), "false".into())));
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
        let delay = self.delay.unwrap_or_default();
        let pipeline = prepared.start(writer)?;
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

fn exit_code(is_whole: bool) -> ExitCode {
    ExitCode::from(u8::from(!is_whole))
}
