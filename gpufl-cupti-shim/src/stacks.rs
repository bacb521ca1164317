//! Reports each call with its stack: by a key if an agent knows the stack, or else by the probe.
//!
//! The probe costs a PyTorch launch over 10 µs, mostly for eBPF's checked reads. Here the same values
//! are read with plain loads. [`gpufl_abi::recognition`] describes how the shim learns which.

mod inbox;
mod native;
mod python;

use std::cell::Cell;
use std::sync::{Mutex, Once, RwLock};

use gpufl_abi::batch::KnownCall;
use gpufl_abi::call::{Call, CallProbe, Kind, Registers};
use gpufl_abi::mix;
use gpufl_abi::recognition::KEY_ARGUMENT;

pub use self::inbox::Inbox;
use self::native::{Patterns, ThreadStack};
use self::python::Interpreter;
use crate::batch::Batch;
use crate::{autograd, control, guard, nvtx, process, thread, transport, x86_64};

/// What agents have taught. It outlives sessions, so that a window begins with its stacks known.
struct Taught {
    /// The control block's `stack_epoch` for which this holds.
    epoch: u64,
    patterns: Patterns,
    interpreter: Option<Interpreter>,
}

static TAUGHT: RwLock<Taught> = RwLock::new(Taught {
    epoch: 0,
    patterns: Patterns::new(),
    interpreter: None,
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
                stack: ThreadStack::current(),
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
    let registers = x86_64::registers();
    transport::send_call(&CallProbe { call, registers });
}

/// Reports a call that returned at `ended_ns`, by the monotonic clock. Its kind must have a stack key.
#[inline(always)]
pub fn report(mut call: Call, ended_ns: u64) {
    let registers = x86_64::registers();
    let key = stack_key(&registers);
    call.args[KEY_ARGUMENT] = key.unwrap_or(0);
    match key.is_some_and(inbox::is_confirmed) {
        true => add_to_batch(call, ended_ns),
        false => transport::send_call(&CallProbe { call, registers }),
    }
}

/// `registers` must be those of a frame that is still on this thread's stack.
#[inline(never)]
fn stack_key(registers: &Registers) -> Option<u64> {
    let taught = TAUGHT.try_read().ok()?;
    if taught.patterns.is_empty() || taught.epoch != control::stack_epoch() {
        return None;
    }
    let thread = Thread::current();
    let found = taught.patterns.find(registers, thread.stack)?;
    let mut key = mix(found.id, thread.serial);
    if found.has_python {
        // When Python shuts down, it frees the frames of every thread but the main one, even while
        // they run C code. So only eBPF, whose reads cannot fault, may follow theirs.
        let interpreter = taught.interpreter.as_ref().filter(|_| thread.is_main)?;
        // SAFETY: this is the main thread.
        key = unsafe { interpreter.hash_frames(key) }?;
    }
    Some(key | 1)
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
        let interpreter = Interpreter::find(&pattern.python);
        let Ok(mut taught) = TAUGHT.write() else {
            return;
        };
        if taught.epoch != epoch {
            (taught.epoch, taught.patterns, taught.interpreter) = (epoch, Patterns::new(), None);
        }
        taught.interpreter = taught.interpreter.take().or(interpreter);
        taught.patterns.insert(&pattern);
    }
}
