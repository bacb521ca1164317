//! Reports each call with its stack: by a key if an agent knows the stack, or else by the probe.
//!
//! The probe costs a PyTorch launch over 10 µs, mostly for eBPF's checked reads. Here the same values
//! are read with plain loads. [`gpufl_abi::recognition`] describes how the shim learns which. For the
//! channel, `capture` takes the probe's place.

mod capture;
mod inbox;
mod mappings;
mod memory;
mod native;
mod python;
mod sampler;
mod snapshot;

use std::cell::Cell;
use std::sync::{Mutex, Once, RwLock};

use gpufl_abi::batch::KnownCall;
use gpufl_abi::call::{Call, CallProbe, Kind, Registers, flags::NO_STACK};
use gpufl_abi::mix;
use gpufl_abi::recognition::KEY_ARGUMENT;
use gpufl_abi::ring::{Event, Source};

use self::capture::{Capturer, Python};
pub use self::inbox::Inbox;
pub use self::mappings::{send_new as send_new_mappings, while_unloading};
pub use self::memory::checked_copy;
use self::native::{Found, Patterns};
use self::python::Walk;
pub use self::python::find as find_python;
pub use self::snapshot::send as send_snapshot;
use crate::batch::Batch;
use crate::channel::{self, Channel};
use crate::thread::ThreadStack;
use crate::{arch, autograd, control, guard, nvtx, process, thread, transport};

/// A thread that copies its stack spends at most one part in this many on looking at its mappings.
const THRIFT: u64 = 20;

/// What agents have taught. It outlives sessions, so that a window begins with its stacks known.
struct Taught {
    /// The control block's `stack_epoch` for which this holds.
    epoch: u64,
    patterns: Patterns,
}

static TAUGHT: RwLock<Taught> = RwLock::new(Taught {
    epoch: 0,
    patterns: Patterns::new(),
});

/// The calls that wait for the next batch.
static PENDING: Mutex<Batch> = Mutex::new(Batch::new());

#[derive(Clone, Copy)]
struct Thread {
    /// Part of each key, so that a key also tells the agent which thread made the call.
    serial: u64,
    stack: ThreadStack,
    is_main: bool,
}

impl Thread {
    #[inline(always)]
    fn current() -> Self {
        thread_local! {
            static CURRENT: Cell<Option<Thread>> = const { Cell::new(None) };
        }
        CURRENT.get().unwrap_or_else(|| {
            let thread = Self {
                serial: thread::serial(),
                stack: thread::stack(),
                is_main: thread::id() == std::process::id(),
            };
            CURRENT.set(Some(thread));
            thread
        })
    }
}

#[inline(always)]
pub fn new_call(kind: Kind) -> Call {
    Call {
        version: gpufl_abi::VERSION,
        kind: kind as u8,
        ..Call::default()
    }
}

/// Reports a call by the probe. It is inlined, since every frame here is one more to unwind.
#[inline(always)]
pub fn report_by_probe(call: Call) {
    send(call, arch::registers());
}

#[inline(always)]
fn send(call: Call, registers: Registers) {
    let interpreter = python::interpreter().filter(|_| call.flags & NO_STACK == 0);
    let layout = interpreter.map_or(0, |it| (&raw const it.layout).expose_provenance() as u64);
    transport::send_call(&CallProbe {
        call,
        registers,
        layout,
    });
    if let Some(channel) = channel::current() {
        capture(channel, Source::Shim, call, registers);
    }
}

/// Takes CPU samples of the calling thread, if a channel wants them.
#[inline(always)]
pub fn sample_this_thread() {
    if let Some(channel) = channel::current() {
        sampler::start(channel, thread::stack);
    }
}

/// Reports a call that returned at `ended_ns`, by the monotonic clock. Its kind must have a stack key.
#[inline(always)]
pub fn report(mut call: Call, ended_ns: u64) {
    sample_this_thread();
    let registers = arch::registers();
    let key = stack_key(&registers);
    call.args[KEY_ARGUMENT] = key.unwrap_or(0);
    match key.is_some_and(inbox::is_confirmed) {
        true => add_to_batch(call, ended_ns),
        false => send(call, registers),
    }
}

/// `registers` must be those of a frame that is still on this thread's stack.
#[inline(always)]
fn recognize(registers: &Registers, thread: Thread) -> Option<(Found, Python)> {
    let taught = TAUGHT.try_read().ok()?;
    if taught.patterns.is_empty() || taught.epoch != control::stack_epoch() {
        return None;
    }
    let found = taught.patterns.find(registers, thread.stack)?;
    if !found.has_python {
        return Some((found, Python::Absent));
    }
    let interpreter = python::interpreter().filter(|_| thread.is_main);
    // SAFETY: this is the main thread, and its stack has the interpreter's frames.
    Some(
        match interpreter.and_then(|it| unsafe { it.main_thread() }) {
            Some((memory, start)) => (found, Python::At(memory, start)),
            None => (found, Python::Unknown),
        },
    )
}

#[inline(never)]
fn stack_key(registers: &Registers) -> Option<u64> {
    let thread = Thread::current();
    let (found, python) = recognize(registers, thread)?;
    let frames = match python {
        Python::Absent => 0,
        Python::At(mut memory, start) => {
            let (layout, memory) = (&python::interpreter()?.layout, &mut memory);
            let sp = registers.sp;
            let (hash, is_whole) = Walk { layout, memory, sp }.run(start, None);
            is_whole.then_some(hash)?
        }
        Python::Unknown => return None,
    };
    Some(mix(mix(found.id, thread.serial), frames) | 1)
}

/// Writes a call to the channel, with its stacks. `registers` are as for [`recognize`].
#[inline(never)]
pub fn capture(channel: Channel, source: Source, call: Call, registers: Registers) {
    thread_local! {
        static CAPTURER: Cell<Option<Box<Capturer>>> = const { Cell::new(None) };
    }
    let thread = Thread::current();
    let mut event = Event {
        header: channel.header(thread::id()),
        call,
        registers,
        source: source as u8,
        ..Event::default()
    };
    if call.flags & NO_STACK != 0 {
        return channel.send_event(&mut event);
    }
    let (known, python) = recognize(&registers, thread)
        .map_or(([0; 2], Python::Unknown), |(found, python)| {
            (found.known, python)
        });
    if known[0] == event.header.generation {
        event.known_stack = known[1];
    }
    if event.known_stack == 0 {
        mappings::send_new(channel, THRIFT);
        event.header = channel.header(event.header.tid);
        // The recorder teaches each stack that it is sent, and the copying goes on until that is taken in.
        inbox::wake_reader();
    }
    // A thread's own goes before the exit handlers run, and those may launch.
    let own = CAPTURER.try_with(Cell::take).ok().flatten();
    let mut capturer = own.unwrap_or_else(|| Capturer::new(thread.stack));
    if let Some(state) = python::interpreter().and_then(python::Interpreter::own_state) {
        capturer.python_state = state;
    }
    capturer.send(channel, &mut event, python);
    let _ = CAPTURER.try_with(|own| own.set(Some(capturer)));
}

#[inline(never)]
fn add_to_batch(call: Call, ended_ns: u64) {
    static FIRST: Once = Once::new();
    FIRST.call_once(|| process::debug(format_args!("calls from known stacks now skip the probe")));
    nvtx::with_path(|hash, text| {
        guard::lock(&PENDING).add(|batch| {
            let ranges = match hash {
                0 => 0,
                _ => batch.name(hash, || text)?.into(),
            };
            let call = Call { ranges, ..call };
            batch.event(&KnownCall { call, ended_ns }, b"")
        });
    });
}

/// Sends the calls that wait for a batch.
pub fn flush() {
    // A thread that exits from a signal handler may hold the lock for good.
    if let Some(mut pending) = guard::lock_with_timeout(&PENDING) {
        pending.send();
    }
}

/// Takes in the patterns that agents have written since the last call.
pub fn learn(inbox: &mut Inbox) {
    // The next agent knows none of the keys.
    if !transport::listening()
        && let Ok(mut taught) = TAUGHT.write()
    {
        taught.patterns = Patterns::new();
    }
    let epoch = control::stack_epoch();
    let mut patterns = inbox.take_new(epoch).peekable();
    // New stacks are the sign of a PyTorch that was imported during the session.
    if patterns.peek().is_some() {
        autograd::find();
    }
    for pattern in patterns {
        // This takes the loader's lock, so it comes before ours.
        python::adopt(&pattern.python);
        let Ok(mut taught) = TAUGHT.write() else {
            return;
        };
        if taught.epoch != epoch {
            (taught.epoch, taught.patterns) = (epoch, Patterns::new());
        }
        taught.patterns.insert(&pattern);
    }
}
