//! The engines that look inside kernels. One kind runs at most, with an [`Engine`] for each context.
//!
//! While none is asked for, all that this module costs is [`is_on`] in each callback. An engine that
//! fails is closed and reported, and tracing goes on.

mod callbacks;
mod counters;
mod cubins;
mod filter;
mod lull;
mod sampling;
mod sass;
mod tools;

use std::ffi::c_void;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use gpufl_abi::engine::{Engine as Kind, EngineState};

pub use self::callbacks::on_callback;
use self::lull::Lull;
use self::tools::{Context, Outcome, Tools};
use crate::batch::Batch;
use crate::cupti::Client;
use crate::governor::meter;
use crate::{control, guard, process};

/// A launch that is about to be made, while no stream is being captured.
struct Launch<'a> {
    /// The kernel's mangled name. A graph has none.
    kernel: Option<&'a [u8]>,
    /// Whether `--kernel` and `--capture-range` select it.
    is_selected: bool,
    correlation: u32,
}

/// One engine in one context. Calls never overlap, in the whole process.
trait Engine: Send {
    /// On the launching thread. Sampling does not follow launches, and gets no such call.
    fn before_launch(&mut self, _: &Tools, _: &Launch) -> Outcome {
        Ok(())
    }

    /// On the same thread, whether or not the launch succeeded.
    fn after_launch(&mut self, _: &Tools) -> Outcome {
        Ok(())
    }

    /// Readies CUPTI for a flush or a switch, in a lull.
    fn settle(&mut self, _: &Tools) {}

    /// Whether CUPTI would now refuse to enable kernels' records, which must therefore stay on.
    fn holds_kernels(&self) -> bool {
        false
    }

    /// Whether it has work for [`Engine::poll`].
    fn is_due(&self) -> bool {
        false
    }

    /// Whether it has closed itself, and a new one is to take its place at the next launch.
    fn is_spent(&self) -> bool {
        false
    }

    /// On the shim's thread, in a lull, and never during a stream capture.
    fn poll(&mut self, _: &Tools) -> Outcome {
        Ok(())
    }

    /// Sends what it has.
    fn collect(&mut self, _: &Tools) -> Outcome {
        Ok(())
    }

    /// Sends the rest, as the process exits.
    fn finish(&mut self, tools: &Tools) -> Outcome {
        self.collect(tools)
    }

    /// Sends the rest, and gives the hardware back. It is the last call, also after a failure.
    fn close(&mut self, tools: &Tools) -> Outcome;
}

struct Runner {
    kind: Kind,
    tools: Tools,
    /// By the context's handle. `None` where it failed, so that it is not tried again.
    engines: Vec<(usize, Option<Box<dyn Engine>>)>,
}

static RUNNER: Mutex<Option<Runner>> = Mutex::new(None);
/// The kind that runs, or zero.
static RUNNING: AtomicU32 = AtomicU32::new(0);
/// The kind that was last asked for, whether or not it could start.
static ASKED: AtomicU32 = AtomicU32::new(0);
/// Whether kernels' records are on, without which no sampler is opened. It falls only under `RUNNER`.
static HAS_KERNELS: AtomicBool = AtomicBool::new(false);

#[inline(always)]
pub fn is_on() -> bool {
    RUNNING.load(Relaxed) != 0
}

/// Starts or stops what the control block asks for. `subscriber` is our live subscription.
pub fn follow(client: &'static Client, subscriber: *mut c_void) {
    let wanted = control::engine();
    if wanted.map_or(0, |kind| kind as u32) == ASKED.load(Relaxed) {
        return;
    }
    stop();
    let Some((kind, mut slot)) = wanted.zip(RUNNER.try_lock().ok()) else {
        return;
    };
    ASKED.store(kind as u32, Relaxed);
    match Tools::new(client).and_then(|tools| callbacks::enable(&tools, subscriber).map(|()| tools))
    {
        Ok(tools) => {
            cubins::announce_again();
            lull::reset();
            *slot = Some(Runner {
                kind,
                tools,
                engines: Vec::new(),
            });
            RUNNING.store(kind as u32, Relaxed);
        }
        Err(trouble) => report(kind, Err(trouble)),
    }
}

/// Does `work` with CUPTI on the shim's thread, once that is safe. If an engine is on and the job's
/// calls leave no lull, it is not done. `is_urgent` waits longer for one.
pub fn when_safe<T>(is_urgent: bool, work: impl FnOnce() -> T) -> Option<T> {
    if !is_on() {
        return Some(work());
    }
    let _lull = match is_urgent {
        true => Lull::insist()?,
        false => Lull::find(lull::BRIEFLY)?,
    };
    drive(|engine, tools| {
        engine.settle(tools);
        Ok(())
    });
    Some(work())
}

/// Kernels' records are on, so a sampler may be opened.
pub fn offer_kernels() {
    HAS_KERNELS.store(true, Relaxed);
}

/// Whether kernels' records may go off. If so, no sampler is opened until they are offered again.
pub fn release_kernels() -> bool {
    let Some(slot) = guard::lock_patiently(&RUNNER) else {
        return false;
    };
    let mut engines = slot.iter().flat_map(|runner| &runner.engines);
    let are_held = engines.any(|(_, engine)| engine.as_ref().is_some_and(|it| it.holds_kernels()));
    HAS_KERNELS.fetch_and(are_held, Relaxed);
    !are_held
}

/// Lets the engines do what is due.
pub fn poll() {
    if !is_on() {
        return;
    }
    let mut is_due = false;
    if let Ok(Some(runner)) = RUNNER.try_lock().as_deref_mut() {
        let before = runner.engines.len();
        (runner.engines).retain(|(_, engine)| !engine.as_ref().is_some_and(|it| it.is_spent()));
        if runner.engines.len() != before {
            callbacks::look_again();
        }
        is_due = (runner.engines.iter())
            .any(|(_, engine)| engine.as_ref().is_some_and(|it| it.is_due()));
    }
    if is_due {
        when_safe(false, || drive(|engine, tools| engine.poll(tools)));
    }
}

/// Has the engines send what they have.
pub fn collect() {
    if is_on() {
        when_safe(true, || drive(|engine, tools| engine.collect(tools)));
    }
}

fn drive(work: fn(&mut dyn Engine, &Tools) -> Outcome) {
    let slot = guard::lock_patiently(&RUNNER);
    if let Some(Some(runner)) = slot.filter(|_| !callbacks::is_capturing()).as_deref_mut() {
        runner.each(work);
    }
}

/// Closes every engine, while the subscription still stands.
pub fn stop() {
    end(|engine, tools| engine.close(tools));
}

/// Sends the rest, as the process exits.
pub fn finish() {
    end(|engine, tools| engine.finish(tools));
}

/// CUPTI must not be called again: it has shut itself down, or this is a forked child.
pub fn abandon() {
    RUNNING.store(0, Relaxed);
}

fn end(last: fn(&mut dyn Engine, &Tools) -> Outcome) {
    ASKED.store(0, Relaxed);
    if !is_on() {
        return;
    }
    let _lull = Lull::insist();
    // The lock comes first: a thread that holds it for a launch needs that launch's exit.
    let slot = guard::lock_patiently(&RUNNER);
    RUNNING.store(0, Relaxed);
    if let Some(mut runner) = slot.and_then(|mut slot| slot.take()) {
        while !runner.engines.is_empty() {
            runner.remove(0, last);
        }
    }
    meter::note_sampling(0.0);
}

fn report(kind: Kind, outcome: Outcome) {
    let state = EngineState {
        engine: kind as u32,
        is_on: outcome.is_ok().into(),
    };
    let detail = outcome.err().unwrap_or_default();
    process::debug(format_args!(
        "{}: {}",
        kind.name(),
        if detail.is_empty() { "on" } else { &detail }
    ));
    let mut batch = Batch::new();
    batch.add(|batch| batch.event(&state, detail.as_bytes()));
    batch.send();
}

impl Runner {
    fn position(&self, context: *mut c_void) -> Option<usize> {
        self.engines
            .iter()
            .position(|(known, _)| *known == context.addr())
    }

    /// The index of a context's engine, which is opened if the context is new.
    fn open(&mut self, handle: *mut c_void) -> usize {
        self.position(handle).unwrap_or_else(|| {
            let tools = &self.tools;
            let opened = Context::new(tools, handle).and_then(|context| match self.kind {
                Kind::PcSampling => sampling::open(tools, context),
                Kind::SassMetrics => sass::open(tools, context),
                Kind::Counters => counters::open(tools, context),
            });
            report(self.kind, opened.as_ref().map(drop).map_err(String::clone));
            self.engines.push((handle.addr(), opened.ok()));
            self.engines.len() - 1
        })
    }

    fn with(&mut self, index: usize, work: impl FnOnce(&mut dyn Engine, &Tools) -> Outcome) {
        let slot = &mut self.engines[index].1;
        if let Some(engine) = slot
            && let Err(trouble) = work(&mut **engine, &self.tools)
        {
            let _ = engine.close(&self.tools);
            *slot = None;
            report(self.kind, Err(trouble));
        }
    }

    fn each(&mut self, work: impl Fn(&mut dyn Engine, &Tools) -> Outcome) {
        (0..self.engines.len()).for_each(|index| self.with(index, &work));
    }

    fn remove(&mut self, index: usize, last: fn(&mut dyn Engine, &Tools) -> Outcome) {
        if let (_, Some(mut engine)) = self.engines.swap_remove(index)
            && let Err(trouble) = last(&mut *engine, &self.tools)
        {
            report(self.kind, Err(trouble));
        }
    }
}
