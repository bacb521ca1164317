//! The stack keys of one process, by which its shim reports calls without a probe.
//! [`gpufl_abi::recognition`] describes the exchange.

use foldhash::{HashMap, HashSet};
use gpufl_abi::batch::KnownCall;
use gpufl_abi::call::Kind;
use gpufl_abi::recognition::{self, KEY_ARGUMENT, Pattern};
use gpufl_abi::ring::{Event, Header, Source, flags};
use gpufl_stacks::python::Interpreter;
use gpufl_stacks::{Check, End};

use crate::step::NativeStack;

/// How often a stack must have come to be taught, and a key to be confirmed.
const RECURRENCES: u32 = 4;
const ENTRY_BYTES: usize = 64;

/// What the shim is to be told about an event.
#[derive(Debug, PartialEq, Eq)]
pub enum KeyAction {
    /// Teach it the event's native stack.
    Teach,
    Confirm(u64),
}

/// What eBPF found at the calls that had one key.
#[derive(Clone, Copy, PartialEq, Eq)]
struct KeyedStack {
    tid: u32,
    known_stack: u32,
    python: u64,
}

/// The keys of one generation.
#[derive(Default)]
pub struct Keys {
    /// The stack of each key, and how often the key has come. A key that has come with two
    /// different stacks is ambiguous, and has none.
    stacks: HashMap<u64, (Option<KeyedStack>, u32)>,
    /// How often each native stack has come with no key.
    unrecognized: HashMap<u32, u32>,
    /// How often each has come as a copy.
    copies: HashMap<u32, u32>,
    /// The hashes of the range paths that `join` has been given.
    pub range_paths: HashSet<u64>,
}

/// A write to the shim can be lost, so it is made again each time that the count doubles.
fn is_due(count: &mut u32) -> bool {
    *count = count.saturating_add(1);
    *count >= RECURRENCES && count.is_power_of_two()
}

impl Keys {
    /// Learns from an event of this generation.
    pub fn note(&mut self, event: &Event) -> Option<KeyAction> {
        let is_whole = event.known_stack != 0 && event.flags & flags::PYTHON_LOST == 0;
        let has_key = Kind::from_raw(event.call.kind).is_some_and(Kind::has_stack_key);
        if event.source != Source::Shim as u8 || !is_whole || !has_key {
            return None;
        }
        let key = event.call.args[KEY_ARGUMENT];
        if key == 0 {
            let count = self.unrecognized.entry(event.known_stack).or_default();
            return is_due(count).then_some(KeyAction::Teach);
        }
        let seen = KeyedStack {
            tid: event.header.tid,
            known_stack: event.known_stack,
            python: event.python,
        };
        let (stack, count) = self.stacks.entry(key).or_insert((Some(seen), 0));
        stack.take_if(|stack| *stack != seen);
        (stack.is_some() && is_due(count)).then_some(KeyAction::Confirm(key))
    }

    /// Counts a copy of a stack from a channel, and says whether to teach it.
    pub fn note_copy(&mut self, id: u32) -> bool {
        let count = self.copies.entry(id).or_default();
        *count = count.saturating_add(1);
        count.is_power_of_two()
    }

    /// The event that the probe would have sent for a call, if its key is one of these.
    pub fn event(&self, known: &KnownCall, header: Header) -> Option<Event> {
        let stack = self.stacks.get(&known.call.args[KEY_ARGUMENT])?.0?;
        Some(Event {
            header: Header {
                tid: stack.tid,
                ..header
            },
            call: known.call,
            known_stack: stack.known_stack,
            python: stack.python,
            source: Source::Shim as u8,
            ..Event::default()
        })
    }

    /// The shim has been told to forget its stacks.
    pub fn teach_again(&mut self) {
        self.unrecognized.clear();
        self.copies.clear();
    }

    pub fn bytes(&self) -> usize {
        let counts = self.unrecognized.len() + self.copies.len();
        (self.stacks.len() + counts + self.range_paths.len()) * ENTRY_BYTES
    }
}

/// What the shim needs to recognize a stack, unless that is too deep. The first check is of the
/// instruction pointer.
pub fn pattern(
    checks: &[Check],
    stack: &NativeStack,
    interpreter: Option<&Interpreter>,
) -> Option<Box<Pattern>> {
    let (ip, checks) = checks.split_first()?;
    let may_run_python = |interpreter: &&Interpreter| {
        stack.end != End::Root || stack.frames.iter().any(|frame| interpreter.owns(frame))
    };
    let mut pattern = Box::new(Pattern {
        ip: ip.expected,
        count: checks.len() as u64,
        python: (interpreter.filter(may_run_python).map(|it| it.layout)).unwrap_or_default(),
        ..Pattern::default()
    });
    for (place, check) in pattern
        .checks
        .get_mut(..checks.len())?
        .iter_mut()
        .zip(checks)
    {
        *place = recognition::Check {
            expected: check.expected,
            slot: check.slot,
            relative: check.relative.into(),
        };
    }
    Some(pattern)
}

#[cfg(test)]
mod tests {
    use gpufl_abi::call::Call;

    use super::*;

    fn launch(key: u64, python: u64) -> Event {
        Event {
            call: Call {
                kind: Kind::Launch as u8,
                args: [0, key, 0],
                ..Call::default()
            },
            source: Source::Shim as u8,
            known_stack: 3,
            python,
            ..Event::default()
        }
    }

    fn replies(keys: &mut Keys, event: Event, times: u32) -> Vec<(u32, KeyAction)> {
        Vec::from_iter((1..=times).filter_map(|count| Some((count, keys.note(&event)?))))
    }

    fn python_of(keys: &Keys, key: u64) -> Option<u64> {
        let known = KnownCall {
            call: launch(key, 0).call,
            ended_ns: 0,
        };
        Some(keys.event(&known, Header::default())?.python)
    }

    #[test]
    fn a_stack_that_keeps_coming_is_taught_and_then_confirmed_ever_more_rarely() {
        let mut keys = Keys::default();
        let taught = [4, 8, 16].map(|count| (count, KeyAction::Teach));
        assert_eq!(replies(&mut keys, launch(0, 5), 31), taught);
        let confirmed = [4, 8].map(|count| (count, KeyAction::Confirm(9)));
        assert_eq!(replies(&mut keys, launch(9, 5), 15), confirmed);
        assert_eq!([9, 11].map(|key| python_of(&keys, key)), [Some(5), None]);
    }

    #[test]
    fn a_key_that_has_stood_for_two_stacks_stands_for_none() {
        let mut keys = Keys::default();
        keys.note(&launch(9, 5));
        assert_eq!(replies(&mut keys, launch(9, 7), 100), []);
        assert_eq!(python_of(&keys, 9), None);
    }
}
