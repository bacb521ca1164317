//! Builds the stacks that are stored: symbolized, interleaved with Python's frames, and without the
//! driver's own frames.

use std::sync::Arc;

use gpufl_abi::api::APIS;
use gpufl_abi::call::Kind;
use gpufl_abi::control::SECTION;
use gpufl_abi::ring::{Event, Source, flags};
use gpufl_stacks::python::{Step, interleave};
use gpufl_stacks::{End, Location, Module, Symbolizer};
use gpufl_store::{Frame, FrameKind, Stack, StackId, joins};
use quick_cache::Weighter;
use quick_cache::unsync::Cache;

use super::blobs::Blobs;
use super::forward::Around;
use crate::step::{NativeStack, ProcessKey};

pub const TRUNCATED: &str = "[truncated]";
pub const UNWIND_FAILED: &str = "[unwind failed]";
pub const STACK_LOST: &str = "[stack lost]";
pub const LAUNCH_NOT_SEEN: &str = "[launch not seen]";
pub const CAPTURE_NOT_SEEN: &str = "[capture not seen]";

const AUTOGRAD_THREAD: &str = "torch::autograd::Engine::thread_init";
const AUTOGRAD_CALL: &str = "torch::autograd::Engine::execute";
/// The share of the memory for stacks that goes to single frames.
const FRAME_SHARE: usize = 8;

/// Why two stacks are joined.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Separator {
    Graph,
    Backward,
    Compiled,
}

impl Separator {
    fn marker(self) -> Frame {
        marker(match self {
            Self::Graph => joins::GRAPH,
            Self::Backward => joins::BACKWARD,
            Self::Compiled => joins::COMPILED,
        })
    }
}

/// An event's stack, and what can be told from it.
#[derive(Clone, Debug)]
pub struct NamedStack {
    pub stack: Stack,
    /// Whether a part of it was dropped on the way here.
    pub lost: bool,
    /// Whether it has any frame of the program's.
    pub found: bool,
    pub on_autograd_thread: bool,
    pub inside_backward: bool,
    /// Its size if it was built just now, and zero if it came from the cache.
    pub new_bytes: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    Event {
        process: ProcessKey,
        native: Option<u64>,
        python: u64,
        api: u16,
        flags: u8,
    },
    Joined(StackId, Separator, StackId),
    PythonOf(StackId),
    Gradient(StackId, Option<StackId>, StackId, bool),
}

#[derive(Clone)]
struct ByFrames;

impl Weighter<StackId, NamedStack> for ByFrames {
    fn weight(&self, _: &StackId, named: &NamedStack) -> u64 {
        (size_of::<(StackId, NamedStack)>() + bytes_of(named.stack.frames())) as u64
    }
}

/// The locations are held so that their address, which is the key, cannot be reused.
type Converted = (Arc<[Location]>, Arc<[Frame]>);

impl Weighter<usize, Converted> for ByFrames {
    fn weight(&self, _: &usize, (_, frames): &Converted) -> u64 {
        frames
            .iter()
            .map(|frame| {
                2 * (size_of::<Frame>()
                    + frame.function.len()
                    + frame.file.as_deref().map_or(0, str::len)) as u64
            })
            .sum()
    }
}

pub struct Stacks {
    symbolizer: Symbolizer,
    /// Each layer of a model has its own stacks. The ranks on a host have the same ones, and share them.
    ids: Cache<Key, StackId>,
    stacks: Cache<StackId, NamedStack, ByFrames>,
    /// Symbolized frames, cached so that stacks share their strings.
    frames: Cache<usize, Converted, ByFrames>,
    pub launch_not_seen: Stack,
    capture_not_seen: Stack,
}

/// The memory that a stack keeps alive. Names of ordinary length are shared by many stacks, so only a
/// module's path is counted whole.
fn bytes_of(frames: &[Frame]) -> usize {
    const ORDINARY: usize = 256;
    let text = |frame: &Frame| {
        let len = frame.function.len() + frame.file.as_deref().map_or(0, str::len);
        match frame.kind {
            FrameKind::Module => len,
            _ => len.saturating_sub(ORDINARY),
        }
    };
    size_of_val(frames) + frames.iter().map(text).sum::<usize>()
}

/// Whether Python gave the GPU work and has no frames, as when it did so before its interpreter was found.
/// A sample or a destructor's call can come from the evaluation loop while that has no frame.
fn lacks_python(event: &Event, native: &NativeStack, blobs: &Blobs) -> bool {
    let interpreter = blobs.interpreter.as_ref();
    event.python == 0
        && matches!(
            Kind::from_raw(event.call.kind),
            Some(Kind::Launch | Kind::GraphLaunch | Kind::Copy | Kind::Memset)
        )
        && interpreter.is_some_and(|it| native.frames.iter().any(|frame| it.evaluates(frame)))
}

fn is_python(frame: &Frame) -> bool {
    matches!(frame.kind, FrameKind::Python | FrameKind::Module)
}

fn marker(name: &str) -> Frame {
    Frame::new(FrameKind::Marker, name)
}

impl NamedStack {
    fn new(frames: Vec<Frame>, lost: bool) -> Self {
        let has = |function| frames.iter().any(|frame| &*frame.function == function);
        Self {
            lost,
            found: frames
                .iter()
                .rev()
                .skip(usize::from(lost))
                .any(|frame| frame.kind != FrameKind::Marker),
            on_autograd_thread: has(AUTOGRAD_THREAD),
            inside_backward: has(AUTOGRAD_CALL),
            new_bytes: bytes_of(&frames) as u32,
            stack: Stack::new(frames),
        }
    }
}

impl Stacks {
    pub fn new(bytes: usize) -> Self {
        Self {
            symbolizer: Symbolizer::new(),
            ids: Cache::new(bytes / 512),
            stacks: Cache::with_weighter(
                bytes / 4096,
                (bytes - bytes / FRAME_SHARE) as u64,
                ByFrames,
            ),
            frames: Cache::with_weighter(bytes / 2048, (bytes / FRAME_SHARE) as u64, ByFrames),
            launch_not_seen: Stack::new([marker(LAUNCH_NOT_SEEN)]),
            capture_not_seen: Stack::new([marker(CAPTURE_NOT_SEEN)]),
        }
    }

    fn get(&self, key: &Key) -> Option<NamedStack> {
        self.stacks.get(self.ids.get(key)?).cloned()
    }

    /// Returns the copy that is there already, if there is one.
    fn remember(&mut self, key: Key, named: NamedStack) -> NamedStack {
        let id = named.stack.id();
        self.ids.insert(key, id);
        self.stacks.get(&id).cloned().unwrap_or_else(|| {
            let new_bytes = 0;
            self.stacks.insert(
                id,
                NamedStack {
                    new_bytes,
                    ..named.clone()
                },
            );
            named
        })
    }

    /// The stack that `key` stands for. The second result is as [`NamedStack::new_bytes`].
    fn derive(&mut self, key: Key, frames: impl FnOnce() -> Vec<Frame>) -> (Stack, u32) {
        let named = (self.get(&key))
            .unwrap_or_else(|| self.remember(key, NamedStack::new(frames(), false)));
        (named.stack, named.new_bytes)
    }

    pub fn of_event(
        &mut self,
        process: ProcessKey,
        event: &Event,
        native: Option<&NativeStack>,
        blobs: &Blobs,
    ) -> NamedStack {
        let key = Key::Event {
            process,
            native: native.map(|native| native.id),
            python: event.python,
            api: event.call.api,
            flags: event.flags,
        };
        let recurs = native.is_none_or(|native| native.id != 0);
        if let Some(named) = self.get(&key).filter(|_| recurs) {
            return named;
        }
        let python = blobs
            .python(event)
            .filter(|_| event.flags & flags::PYTHON_LOST == 0);
        let lost = native.is_none_or(|it| lacks_python(event, it, blobs)) || python.is_none();
        let is_complete = python.as_ref().is_some_and(|python| !python.incomplete);
        let python = python.unwrap_or_default();
        let (own, end) = native.map_or((&[][..], End::Root), |native| {
            (without_driver(&native.frames, event.source), native.end)
        });

        let mut frames = Vec::from_iter(lost.then(|| marker(STACK_LOST)));
        for step in interleave(
            blobs.interpreter.as_deref(),
            own,
            end,
            python.raw,
            event.flags & flags::PYTHON_TRUNCATED != 0,
        ) {
            match step {
                Step::Native(index) => frames.extend_from_slice(&self.name(&own[index])),
                Step::Interpreter(index) => {
                    frames.extend(self.name(&own[index]).iter().map(|frame| Frame {
                        kind: FrameKind::Interpreter,
                        ..frame.clone()
                    }));
                }
                Step::Python(index) => {
                    frames.extend(python.frames[index].iter().flatten().cloned())
                }
                Step::Truncated => frames.push(marker(TRUNCATED)),
                Step::Failed => frames.push(marker(UNWIND_FAILED)),
            }
        }
        let api = APIS
            .get(usize::from(event.call.api))
            .filter(|api| !api.name.is_empty());
        frames.extend(api.map(|api| Frame::new(FrameKind::Native, api.name)));
        if event.source != Source::Sample as u8
            && let Some(model) = blobs.compiled_from(event, &frames)
            && !model.frames().is_empty()
        {
            frames.push(Separator::Compiled.marker());
            frames.extend_from_slice(model.frames());
        }
        let named = NamedStack::new(frames, lost);
        match recurs && is_complete {
            true => self.remember(key, named),
            false => named,
        }
    }

    /// `outer`, a marker, then `inner`. The second result is as [`NamedStack::new_bytes`].
    pub fn join(&mut self, outer: &Stack, between: Separator, inner: &Stack) -> (Stack, u32) {
        let key = Key::Joined(outer.id(), between, inner.id());
        self.derive(key, || {
            [outer.frames(), &[between.marker()], inner.frames()].concat()
        })
    }

    /// What a backward pass needs of a forward call's stack: its Python frames and modules. A compiled
    /// graph has one node, and its first kernel's line says nothing of the others.
    pub fn python_of(&mut self, stack: &Stack) -> (Stack, u32) {
        self.derive(Key::PythonOf(stack.id()), || {
            let compiled = Separator::Compiled.marker();
            let own = stack.frames().iter().take_while(|it| **it != compiled);
            own.filter(|it| is_python(it)).cloned().collect()
        })
    }

    /// A backward call's stack, with the forward pass's Python frames put before the engine's.
    pub fn with_forward(&mut self, backward: &Stack, forward: &Around) -> Stack {
        let frames = || {
            let (frames, forward) = (backward.frames(), forward.frames(backward.frames()));
            if forward.is_empty() {
                return frames.to_vec();
            }
            let markers = ([Separator::Backward.marker()], [marker(joins::GRADIENT)]);
            let (caller, engine) = match frames.iter().position(|frame| *frame == markers.0[0]) {
                Some(at) => (&frames[..at], &frames[at + 1..]),
                // The engine runs on its caller's thread, or the caller is not known.
                None => {
                    let is_call = |frame: &Frame| &*frame.function == AUTOGRAD_CALL;
                    frames.split_at(frames.iter().position(is_call).unwrap_or(0))
                }
            };
            [caller, &markers.0, &forward, &markers.1, engine].concat()
        };
        let key = Key::Gradient(
            backward.id(),
            forward.earlier.map(Stack::id),
            forward.later.id(),
            forward.is_newest,
        );
        self.derive(key, frames).0
    }

    /// The stack of a graph's node, from those of its launch and its capture where they were seen.
    pub fn of_node(&mut self, launch: Option<&Stack>, capture: Option<&Stack>) -> Stack {
        if let Some((launch, capture)) = launch.zip(capture) {
            return self.join(launch, Separator::Graph, capture).0;
        }
        let launch = launch.unwrap_or(&self.launch_not_seen).clone();
        let capture = capture.unwrap_or(&self.capture_not_seen).clone();
        self.join(&launch, Separator::Graph, &capture).0
    }

    /// The function that has the frame, then those inlined into it.
    fn name(&mut self, frame: &gpufl_stacks::Frame) -> Arc<[Frame]> {
        let locations = self.symbolizer.symbolize(frame);
        let key = Arc::as_ptr(&locations).addr();
        if let Some((_, frames)) = self.frames.get(&key) {
            return frames.clone();
        }
        let module: Option<Arc<str>> = frame.module.as_ref().map(|module| module.name().into());
        let convert = |location: &Location| Frame {
            kind: FrameKind::Native,
            function: location.function.as_str().into(),
            file: location.file.as_deref().map(Arc::from),
            line: location.line,
            module: module.clone(),
            inlined: location.inlined,
        };
        let frames: Arc<[Frame]> = locations.iter().rev().map(convert).collect();
        self.frames.insert(key, (locations, frames.clone()));
        frames
    }
}

/// Drops the frames between the program's call and the shim's probe.
fn without_driver(frames: &[gpufl_stacks::Frame], source: u8) -> &[gpufl_stacks::Frame] {
    let is_driver = |module: &Module| {
        crate::driver::is_libcuda(module.path())
            || module.name().starts_with("libcupti")
            || module
                .file()
                .is_some_and(|file| file.section(SECTION).is_some())
    };
    let inside = frames.iter().take_while(|frame| {
        source == Source::Shim as u8 && frame.module.as_deref().is_some_and(is_driver)
    });
    &frames[inside.count()..]
}
