//! Wires the stages together, a thread for each: capture, track, join.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use gpufl_store::Writer;

use crate::capture::{Backlog, Capture, Claim, PerfEvents, Round, Watch};
use crate::clock::{self, Epoch, SECOND};
use crate::join::{self, Joiner};
use crate::metrics::{self, Totals};
use crate::probes::{LossCounters, Probes, Rings, Sizes, Tables};
use crate::shim::{Requests, Teacher};
use crate::step::{Item, Step};
use crate::track::{Attacher, Overview, Policy, Tracker};
use crate::{heap, priority};

/// How long a shim may take to answer a request for its records.
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);
/// How long the GPU gets to finish what was launched before the end.
const QUEUE_PATIENCE: Duration = Duration::from_millis(250);
/// A read of a job's file can block for ever.
const STOP_PATIENCE: Duration = Duration::from_secs(300);
/// Where jobs keep filling the rings, draining them must still end.
const LAST_ROUNDS: usize = 256;
/// How often free memory is given back, while processes are followed and while none is.
const BUSY_RELEASE_INTERVAL: u64 = 30 * SECOND;
const IDLE_RELEASE_INTERVAL: u64 = 2 * SECOND;

/// How much memory each stage may use.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    pub kernel: Sizes,
    /// Bytes on their way from capture to the store.
    pub backlog: usize,
    pub join: join::Limits,
}

impl Memory {
    /// For `record`, which must hold a burst of launches whose stacks are all new.
    pub const EXACT: Self = Self {
        kernel: Sizes {
            call_ring: 32 << 20,
            activity_ring: 16 << 20,
            windows: 1 << 17,
            budget_bytes: u64::MAX,
        },
        backlog: 96 << 20,
        join: join::Limits {
            waiting: 96 << 20,
            stacks: 32 << 20,
        },
    };
    /// For `agent`, which is always there.
    pub const LEAN: Self = Self {
        kernel: Sizes {
            call_ring: 32 << 20,
            activity_ring: 16 << 20,
            windows: 1 << 17,
            budget_bytes: 2 << 20,
        },
        backlog: 96 << 20,
        join: join::Limits {
            waiting: 48 << 20,
            stacks: 20 << 20,
        },
    };
}

/// The kernel's side, ready to run.
pub struct Prepared {
    pub attacher: Attacher,
    rings: Rings,
    tables: Tables,
    losses: LossCounters,
    perf: PerfEvents,
    memory: Memory,
}

#[derive(Default)]
struct Signals {
    /// When the recording was told to stop, or zero.
    until: AtomicU64,
    stop: AtomicBool,
}

pub struct Pipeline {
    signals: Arc<Signals>,
    threads: [JoinHandle<gpufl_store::Result<()>>; 3],
    pub overview: Arc<Mutex<Overview>>,
    pub totals: Arc<Mutex<Totals>>,
}

impl Prepared {
    /// With [`Watch::Children`], the calling thread must be the one that starts the program.
    pub fn new(memory: Memory, watch: &Watch, cpu_hertz: u32) -> anyhow::Result<Self> {
        heap::share();
        let ancestor = matches!(watch, Watch::Children).then(std::process::id);
        let period = SECOND.checked_div(cpu_hertz.into());
        let Probes {
            programs,
            rings,
            tables,
            losses,
        } = Probes::load(memory.kernel, ancestor, period.unwrap_or(0))?;
        let perf = PerfEvents::open(watch, period.map(|period| (programs.cpu_sample(), period)))?;
        Ok(Self {
            attacher: Attacher::new(programs),
            rings,
            tables,
            losses,
            perf,
            memory,
        })
    }

    /// Records what is launched after `delay`.
    pub fn start(
        self,
        policy: Policy,
        writer: Writer,
        delay: Duration,
        metrics_interval: Option<Duration>,
    ) -> anyhow::Result<Pipeline> {
        let (now, signals) = (clock::now(), Arc::new(Signals::default()));
        let (rounds, next_round) = mpsc::channel();
        let (steps, next_step) = mpsc::channel();
        let capture = Capture::new(self.rings, self.perf, Backlog::new(self.memory.backlog))?;
        let follows_clock = !policy.own_command;
        let limits = self.memory.join;
        let from = now.saturating_add(delay.as_nanos() as u64);
        let totals = Arc::<Mutex<Totals>>::default();
        let published = totals.clone();
        let readings = metrics::start_sampler(metrics_interval)?;

        let capturing = spawn("capture", &signals, move |signals| {
            priority::raise();
            priority::preempt_others();
            run_capture(capture, &rounds, signals);
            Ok(())
        })?;
        let tracker = Tracker::new(
            policy,
            self.attacher,
            self.tables,
            Teacher::start()?,
            self.losses,
            now,
        );
        let overview = tracker.overview();
        let tracking = spawn("track", &signals, move |signals| {
            priority::raise();
            run_tracker(
                tracker,
                &next_round,
                &steps,
                &readings,
                follows_clock,
                signals,
            );
            Ok(())
        })?;
        let joining = spawn("join", &signals, move |_| {
            run_joiner(Joiner::new(writer, limits, from, published), &next_step)
        })?;
        Ok(Pipeline {
            signals,
            threads: [capturing, tracking, joining],
            overview,
            totals,
        })
    }
}

impl Pipeline {
    /// A stage ends early only by a bug.
    pub fn has_failed(&self) -> bool {
        self.threads.iter().any(JoinHandle::is_finished)
    }

    /// Collects the records of what was launched until now, detaches, and finishes the files.
    pub fn stop(self) -> anyhow::Result<()> {
        self.signals.until.store(clock::now(), SeqCst);
        let addresses = self
            .overview
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .shims
            .clone();
        let timeout = 2 * (FLUSH_PATIENCE + QUEUE_PATIENCE);
        Requests::default().send(addresses, timeout, |address| {
            let flush = || address.open().is_ok_and(|shim| shim.flush(FLUSH_PATIENCE));
            // CUPTI keeps a buffer back while it has unfinished work. The first flush closes it.
            if flush() {
                thread::sleep(QUEUE_PATIENCE);
                flush();
            }
        });
        self.signals.stop.store(true, SeqCst);
        let start = Instant::now();
        while !self.threads.iter().all(JoinHandle::is_finished) {
            ensure!(
                start.elapsed() < STOP_PATIENCE,
                "the profiler is stuck, perhaps on a file system that does not answer. What it has stored can be read"
            );
            thread::sleep(Duration::from_millis(2));
        }
        let results = self.threads.map(|thread| {
            thread.join().map_err(|_| {
                anyhow!("a stage of the profiler crashed, so the recording may be incomplete")
            })
        });
        results
            .into_iter()
            .try_for_each(|result| result?.context("cannot finish the recording"))
    }
}

fn spawn<T: Send + 'static>(
    name: &str,
    signals: &Arc<Signals>,
    run: impl FnOnce(&Signals) -> T + Send + 'static,
) -> std::io::Result<JoinHandle<T>> {
    let signals = signals.clone();
    thread::Builder::new()
        .name(name.into())
        .spawn(move || run(&signals))
}

fn run_capture(mut capture: Capture, rounds: &mpsc::Sender<Round>, signals: &Signals) {
    let mut last_rounds = LAST_ROUNDS;
    while last_rounds > 0 {
        let stopping = signals.stop.load(SeqCst);
        let round = capture.drain();
        let (done, took_some) = (stopping && !round.partial, !round.is_empty());
        if rounds.send(round).is_err() || done {
            return;
        }
        last_rounds -= usize::from(stopping && took_some);
        capture.wait();
    }
}

fn run_tracker(
    mut tracker: Tracker,
    rounds: &mpsc::Receiver<Round>,
    steps: &mpsc::Sender<(Step, Option<Claim>)>,
    readings: &mpsc::Receiver<metrics::Reading>,
    follows_clock: bool,
    signals: &Signals,
) {
    let mut epoch = Epoch::measure();
    let mut complete = |step| {
        if follows_clock {
            epoch.follow(Epoch::measure());
        }
        let until = Some(signals.until.load(SeqCst)).filter(|&until| until != 0);
        Step {
            epoch,
            until,
            readings: readings.try_iter().collect(),
            ..step
        }
    };
    for mut round in rounds {
        let step = complete(tracker.track(&mut round));
        round.claim.resize(
            size_of::<Step>()
                + step
                    .items
                    .iter()
                    .map(|(_, item)| Item::bytes(item))
                    .sum::<usize>(),
        );
        if steps.send((step, Some(round.claim))).is_err() {
            return;
        }
    }
    drop(steps.send((complete(tracker.finish(clock::now())), None)));
}

fn run_joiner(
    mut joiner: Joiner,
    steps: &mpsc::Receiver<(Step, Option<Claim>)>,
) -> gpufl_store::Result<()> {
    let mut released = 0;
    for (mut step, claim) in steps {
        step.behind = claim.as_ref().is_some_and(Claim::is_backlog_deep);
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
