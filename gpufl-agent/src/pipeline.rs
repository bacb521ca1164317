//! Wires the stages together, a thread for each: capture, track, inspect, join.

use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use gpufl_store::Writer;
use nix::unistd::{Pid, gettid};

use crate::capture::{
    Backlog, Capture, Channels, KernelBuffers, Packers, PerfEvents, Reservation, Transport,
    Waiting, Watch,
};
use crate::clock::{self, Epoch, SECOND};
use crate::inspect::{Feedback, Inspector};
use crate::join::{self, Joiner};
use crate::metrics::{self, Totals, nvml};
use crate::monitor::Monitor;
use crate::priority::{Boost, Rank};
use crate::probes::{LossCounters, Probes, Sizes, Tables, requirements};
use crate::settings::{Mode, Settings};
use crate::shim::{self, EngineLease, Requests, ShimWriter};
use crate::step::Step;
use crate::track::{Attacher, Tracker};
use crate::{heap, priority};

/// How long a shim may take to answer a request for its records.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the GPU gets to finish what was launched before the end.
const GPU_QUEUE_DELAY: Duration = Duration::from_millis(250);
/// How long the stages get to finish. They may never, since a read of a job's file can block.
const STOP_TIMEOUT: Duration = Duration::from_secs(300);
/// The most rounds after a stop. Jobs that run on would otherwise keep capture going for ever.
const LAST_ROUNDS: usize = 256;
/// How often free memory is given back, while processes are followed and while none is.
const BUSY_RELEASE_INTERVAL: u64 = 30 * SECOND;
const IDLE_RELEASE_INTERVAL: u64 = 2 * SECOND;

const EXACT_LIMITS: join::Limits = join::Limits {
    waiting: 96 << 20,
    stacks: 96 << 20,
};
const CONTINUOUS_LIMITS: join::Limits = join::Limits {
    waiting: 48 << 20,
    stacks: 48 << 20,
};
/// The most bytes on their way from capture to the store.
const BACKLOG_BYTES: usize = 96 << 20;
/// An exact recording must hold a burst of launches whose stacks are all new, so it has no budget.
const EXACT_SIZES: Sizes = Sizes {
    call_ring: 32 << 20,
    activity_ring: 16 << 20,
    check_groups: 1 << 17,
    budget_bytes: u64::MAX,
};
const CONTINUOUS_SIZES: Sizes = Sizes {
    budget_bytes: 2 << 20,
    ..EXACT_SIZES
};

/// A step on its way, with its share of the backlog. The last has none.
type Queued = (Step, Option<Reservation>);

/// A recording that is ready for events, and has not started.
pub struct Prepared {
    pub(crate) attacher: Attacher,
    transport: Transport,
    maps: Option<(Tables, LossCounters)>,
    limits: join::Limits,
    settings: Settings,
}

#[derive(Default)]
struct StopFlags {
    /// When the recording was told to stop, or zero.
    until: AtomicU64,
    stop: AtomicBool,
}

/// A running recording.
pub struct Pipeline {
    flags: Arc<StopFlags>,
    threads: [JoinHandle<gpufl_store::Result<()>>; 4],
    monitor: Monitor,
    lease: EngineLease,
}

impl Prepared {
    /// Loads the eBPF programs, and opens the perf events that report processes.
    pub fn new(settings: Settings) -> anyhow::Result<Self> {
        heap::share();
        let (sizes, limits) = match settings.mode {
            Mode::Continuous { .. } => (CONTINUOUS_SIZES, CONTINUOUS_LIMITS),
            _ => (EXACT_SIZES, EXACT_LIMITS),
        };
        let (watch, ancestor) = match settings.is_own_command() {
            true => (Watch::Children, Some(std::process::id())),
            false => (settings.selection.watch(), None),
        };
        let period = SECOND.checked_div(settings.cpu_frequency.into());
        let Probes {
            programs,
            rings,
            tables,
            losses,
        } = Probes::load(sizes, ancestor, period.unwrap_or(0))?;
        let perf = PerfEvents::open(&watch, period.map(|period| (programs.cpu_sample(), period)))?;
        Ok(Self {
            attacher: Attacher::new(Some(programs)),
            transport: Transport::Ebpf(Box::new(KernelBuffers::new(rings, perf)?)),
            maps: Some((tables, losses)),
            limits,
            settings,
        })
    }

    /// Needs no privileges. It records the processes of this user whose shims are given its
    /// [`Prepared::channel`], and ignores the selection.
    pub fn without_ebpf(mut settings: Settings) -> anyhow::Result<Self> {
        heap::share();
        (settings.shapes, settings.memory) = (false, false);
        if !requirements::has_quiet_cpu_timers() {
            settings.cpu_frequency = 0;
        }
        let period = SECOND.checked_div(settings.cpu_frequency.into());
        Ok(Self {
            attacher: Attacher::new(None),
            transport: Transport::Channels(Channels::listen(period.unwrap_or(0))?),
            maps: None,
            limits: EXACT_LIMITS,
            settings,
        })
    }

    /// The address that shims must connect to, if there is no eBPF.
    pub fn channel(&self) -> Option<&str> {
        match &self.transport {
            Transport::Channels(channels) => Some(channels.address()),
            Transport::Ebpf(_) => None,
        }
    }

    /// The settings that it was made with.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Installs the shim in `folder` for jobs that start later, and logs a warning if that fails.
    /// If every process is selected, it also attaches there, to trace each from its first launch.
    pub fn provide_shim(&mut self, folder: &Path) {
        // Jobs that are selected by pid have started already, with whichever shim they have.
        if matches!(self.settings.selection.watch(), Watch::Processes(_)) {
            return;
        }
        match shim::install(folder, Default::default()) {
            Err(error) => tracing::warn!("{error:#}. Jobs need a copy of their own"),
            Ok(library) if self.settings.selection.is_everything() => {
                if let Err(error) = self.attacher.share_shim(&library) {
                    tracing::warn!("a job's first launches may be missed: {error:#}");
                }
            }
            Ok(_) => {}
        }
    }

    /// Starts the stages, which write to `writer` until [`Pipeline::stop`].
    pub fn start(self, writer: Writer) -> anyhow::Result<Pipeline> {
        let Self {
            settings, limits, ..
        } = self;
        if matches!(settings.mode, Mode::Continuous { .. })
            && let Some(Err(reason)) = settings.metrics_interval.map(|_| nvml::open())
        {
            tracing::warn!("device metrics are off: {reason}");
        }
        let (now, flags) = (clock::now(), Arc::new(StopFlags::default()));
        let (rounds, next_round) = mpsc::channel();
        let (tracked, next_tracked) = mpsc::channel();
        let (feedback, next_feedback) = mpsc::channel();
        let (steps, next_step) = mpsc::channel();
        let capture = Capture::new(self.transport, Backlog::new(BACKLOG_BYTES));
        let packers = Packers::start()?;
        let lease = EngineLease::new(settings.engine);
        let follows_clock = !settings.is_own_command();
        let from = now.saturating_add(settings.delay.as_nanos() as u64);
        let totals = Arc::<Mutex<Totals>>::default();
        let published = totals.clone();
        // An engine takes the GPU's counters for itself.
        let reads_activity = gpufl_abi::engine::Engine::from_raw(settings.engine.engine).is_none();
        let readings = metrics::start_sampler(settings.metrics_interval, reads_activity)?;

        let tracker_thread = Arc::new(OnceLock::new());
        let started = tracker_thread.clone();
        let capturing = spawn("capture", &flags, move |flags| {
            priority::raise();
            if priority::set_rank(gettid(), Rank::Capture) {
                heap::inherit_priority();
            }
            run_capture(capture, &packers, &rounds, &tracker_thread, flags);
            Ok(())
        })?;
        let tracker = Tracker::new(
            settings,
            self.attacher,
            self.maps,
            ShimWriter::start()?,
            now,
        );
        let status = tracker.status();
        let tracking = spawn("track", &flags, move |flags| {
            priority::raise();
            started.get_or_init(gettid);
            run_tracker(
                tracker,
                &next_round,
                &tracked,
                &next_feedback,
                &readings,
                follows_clock,
                flags,
            );
            Ok(())
        })?;
        let inspecting = spawn("inspect", &flags, move |_| {
            priority::raise();
            run_inspector(&next_tracked, &steps, &feedback);
            Ok(())
        })?;
        let joining = spawn("join", &flags, move |_| {
            run_joiner(Joiner::new(writer, limits, from, published), &next_step)
        })?;
        Ok(Pipeline {
            flags,
            threads: [capturing, tracking, inspecting, joining],
            monitor: Monitor::new(totals, status),
            lease,
        })
    }
}

impl Pipeline {
    /// A handle by which other threads read its health and metrics.
    pub fn monitor(&self) -> Monitor {
        self.monitor.clone()
    }

    /// Keeps the engine on in processes that have no [`Injection`](crate::Injection). Call it
    /// several times a second.
    pub fn renew_engine(&mut self) {
        self.lease.renew(|| self.monitor.shims());
    }

    /// Whether a stage has ended early, which only a bug can cause.
    pub fn has_failed(&self) -> bool {
        self.threads.iter().any(JoinHandle::is_finished)
    }

    /// Leaves out whatever is launched from now on.
    pub(crate) fn record_no_more(&self) {
        let _ = (self.flags.until).compare_exchange(0, clock::now(), SeqCst, SeqCst);
    }

    /// Collects the records of what was launched until now, detaches, and finishes the files.
    pub fn stop(self) -> anyhow::Result<()> {
        self.record_no_more();
        let timeout = 2 * (FLUSH_TIMEOUT + GPU_QUEUE_DELAY);
        Requests::default().send(self.monitor.shims(), timeout, |address| {
            let flush = || address.open().is_ok_and(|shim| shim.flush(FLUSH_TIMEOUT));
            // CUPTI holds a buffer back while any of its kernels is still running. The first flush
            // stops new ones from entering it, and the second collects it.
            if flush() {
                thread::sleep(GPU_QUEUE_DELAY);
                flush();
            }
        });
        self.flags.stop.store(true, SeqCst);
        let start = Instant::now();
        while !self.threads.iter().all(JoinHandle::is_finished) {
            ensure!(
                start.elapsed() < STOP_TIMEOUT,
                "the profiler is stuck, perhaps on a file system that does not answer. What it has stored can be read"
            );
            thread::sleep(Duration::from_millis(2));
        }
        let results = self.threads.map(|thread| {
            thread.join().map_err(|_| {
                anyhow!("a stage of the profiler crashed, so the recording may be incomplete")
            })
        });
        heap::release();
        results
            .into_iter()
            .try_for_each(|result| result?.context("cannot finish the recording"))
    }
}

fn spawn<T: Send + 'static>(
    name: &str,
    flags: &Arc<StopFlags>,
    run: impl FnOnce(&StopFlags) -> T + Send + 'static,
) -> std::io::Result<JoinHandle<T>> {
    let flags = flags.clone();
    thread::Builder::new()
        .name(name.into())
        .spawn(move || run(&flags))
}

fn run_capture(
    mut capture: Capture,
    packers: &Packers,
    rounds: &mpsc::Sender<Waiting>,
    tracker: &OnceLock<Pid>,
    flags: &StopFlags,
) {
    let (mut last_rounds, mut boost) = (LAST_ROUNDS, Boost::default());
    while last_rounds > 0 {
        let stopping = flags.stop.load(SeqCst);
        let round = capture.drain();
        let (done, took_some) = (
            stopping && round.drained.unread_since.is_none(),
            !round.drained.is_empty(),
        );
        let (now, is_deep) = (round.now, round.reservation.is_backlog_deep());
        let round = Waiting::new(round);
        if boost.is_worth_packing(now) {
            packers.offer(&round);
        }
        if rounds.send(round).is_err() || done {
            return;
        }
        if let Some(&tracker) = tracker.get()
            && let Some(preempts) = boost.update(is_deep, now)
        {
            priority::set_rank(
                tracker,
                if preempts {
                    Rank::Backlog
                } else {
                    Rank::Ordinary
                },
            );
        }
        last_rounds -= usize::from(stopping && took_some);
        capture.wait();
    }
}

fn run_tracker(
    mut tracker: Tracker,
    rounds: &mpsc::Receiver<Waiting>,
    steps: &mpsc::Sender<Queued>,
    feedback: &mpsc::Receiver<Feedback>,
    readings: &mpsc::Receiver<metrics::Reading>,
    follows_clock: bool,
    flags: &StopFlags,
) {
    let mut epoch = Epoch::measure();
    let mut complete = |step| {
        if follows_clock {
            epoch.follow(Epoch::measure());
        }
        let until = Some(flags.until.load(SeqCst)).filter(|&until| until != 0);
        Step {
            epoch,
            until,
            readings: readings.try_iter().collect(),
            ..step
        }
    };
    for mut round in rounds.iter().filter_map(Waiting::take) {
        feedback.try_iter().for_each(|it| tracker.take_feedback(it));
        let step = complete(tracker.track(&mut round));
        round.reservation.resize(step.bytes());
        if steps.send((step, Some(round.reservation))).is_err() {
            return;
        }
    }
    drop(steps.send((complete(tracker.finish(clock::now())), None)));
}

fn run_inspector(
    tracked: &mpsc::Receiver<Queued>,
    steps: &mpsc::Sender<Queued>,
    feedback: &mpsc::Sender<Feedback>,
) {
    let mut inspector = Inspector::default();
    for (mut step, mut reservation) in tracked {
        for news in inspector.inspect(&mut step) {
            // The tracker ends first.
            let _ = feedback.send(news);
        }
        (reservation.iter_mut()).for_each(|it| it.resize(step.bytes()));
        if steps.send((step, reservation)).is_err() {
            return;
        }
    }
}

fn run_joiner(mut joiner: Joiner, steps: &mpsc::Receiver<Queued>) -> gpufl_store::Result<()> {
    let mut released = 0;
    for (mut step, reservation) in steps {
        step.behind = reservation
            .as_ref()
            .is_some_and(Reservation::is_backlog_deep);
        let now = step.now;
        joiner.join(step);
        let interval = match joiner.is_idle() {
            true => IDLE_RELEASE_INTERVAL,
            false => BUSY_RELEASE_INTERVAL,
        };
        if now >= released + interval {
            released = now;
            heap::release();
        }
    }
    joiner.finish()
}
