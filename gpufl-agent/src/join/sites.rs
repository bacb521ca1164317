//! Finds where each call of a process was made: its thread, its stack and its NVTX ranges.

use std::sync::Arc;

use gpufl_abi::call::{AUTOGRAD_ARGUMENT, Autograd, Kind};
use gpufl_abi::ring::{Blob, Event, Source};
use gpufl_stacks::python::Interpreter;
use gpufl_store::{Attribution, Stack};

use super::backward::Backward;
use super::blobs::Blobs;
use super::forward::Forward;
use super::launches::Site;
use super::rows::Rows;
use super::stacks::{Separator, Stacks};
use crate::clock::SECOND;
use crate::losses;
use crate::step::{NativeStack, ProcessKey};

/// When the call began, and how long it took.
pub fn span(event: &Event) -> (u64, u64) {
    let lag = u64::from((event.header.time_ns as u32).wrapping_sub(event.call.ended_ns));
    let ended = event
        .header
        .time_ns
        .saturating_sub(if event.call.ended_ns != 0 && lag < SECOND {
            lag
        } else {
            0
        });
    let duration = event.call.duration_ns.min(ended);
    (ended - duration, duration)
}

fn autograd(event: &Event) -> Autograd {
    let is_memory = matches!(
        Kind::from_raw(event.call.kind),
        Some(Kind::Alloc | Kind::Free)
    );
    match event.source == Source::Shim as u8 && !is_memory {
        true => bytemuck::cast(event.call.args[AUTOGRAD_ARGUMENT]),
        false => Autograd::default(),
    }
}

pub struct Sites {
    key: ProcessKey,
    blobs: Blobs,
    backward: Backward,
    forward: Forward,
}

impl Sites {
    pub fn new(key: ProcessKey) -> Self {
        Self {
            key,
            blobs: Blobs::default(),
            backward: Backward::default(),
            forward: Forward::default(),
        }
    }

    pub fn add_blob(&mut self, blob: &Blob, bytes: Box<[u8]>) {
        self.blobs.add(blob, bytes);
    }

    pub fn set_interpreter(&mut self, interpreter: Arc<Interpreter>) {
        self.blobs.interpreter = Some(interpreter);
    }

    /// As [`Self::find`], but it counts a stack that was lost.
    pub fn resolve(
        &mut self,
        event: &Event,
        native: Option<&NativeStack>,
        rows: &mut Rows,
        stacks: &mut Stacks,
    ) -> (Site, u32) {
        let (site, bytes, is_lost) = self.find(event, native, stacks);
        rows.lose(losses::STACK_LOST, is_lost.into());
        (site, bytes)
    }

    /// The event's site, the bytes that were allocated for it, and whether its stack was lost. A call on
    /// an autograd thread is put under the stack that called `backward()`.
    pub fn find(
        &mut self,
        event: &Event,
        native: Option<&NativeStack>,
        stacks: &mut Stacks,
    ) -> (Site, u32, bool) {
        let named = stacks.of_event(self.key, event, native, &self.blobs);
        let tid = event.header.tid;
        let attribution = if named.found {
            Attribution::Exact
        } else {
            Attribution::None
        };
        let (autograd, ranges) = (autograd(event), self.blobs.ranges(event));
        let mut site = Site {
            time: span(event).0,
            tid,
            stack: named.stack,
            attribution,
            ranges: ranges.map(|(path, _)| path.clone()),
            weight: event.call.weight.max(1),
            window: match event.call.weight {
                0 | 1 => 0,
                _ => event.call.args[0] as u32,
            },
            autograd_node: autograd.evaluating,
        };
        if autograd.created != 0 && named.found {
            let (python, bytes) = stacks.python_of(&site.stack);
            (self.forward).add(autograd.created, python, site.window, bytes);
        }
        let mut bytes = named.new_bytes;
        if let Some((_, model)) = ranges.filter(|(_, model)| !model.frames().is_empty())
            && event.source != Source::Sample as u8
        {
            (site.stack, bytes) = stacks.join(&site.stack, Separator::Compiled, model);
        }
        if !named.on_autograd_thread {
            if !named.inside_backward && !named.lost && event.source != Source::Sample as u8 {
                self.backward.leave(tid, site.time);
            }
        } else if let Some((caller, is_ambiguous)) = self.backward.caller_at(site.time) {
            (site.stack, bytes) = stacks.join(&caller.stack, Separator::Backward, &site.stack);
            site.ranges = match (&caller.ranges, site.ranges) {
                (Some(outer), Some(inner)) => {
                    Some(format!("{outer}{}{inner}", gpufl_store::RANGE_SEPARATOR).into())
                }
                (outer, inner) => inner.or_else(|| outer.clone()),
            };
            if is_ambiguous {
                site.attribution = Attribution::Inferred;
            }
        }
        let path_bytes = site.ranges.as_deref().map_or(0, str::len) as u32;
        (site, bytes + path_bytes, named.lost)
    }

    /// The stack alone, of an event that is no call.
    pub fn stack_of(&self, event: &Event, native: &NativeStack, stacks: &mut Stacks) -> Stack {
        stacks
            .of_event(self.key, event, Some(native), &self.blobs)
            .stack
    }

    /// A backward call's site, under the forward line that caused it, if that is known. Ask only once
    /// the call's record has come: until then, the forward call may be waiting in the shim's batch.
    pub fn under_forward(&self, site: &Site, stacks: &mut Stacks) -> Option<Site> {
        let forward = self.forward.around(site.autograd_node, site.window)?;
        Some(Site {
            stack: stacks.with_forward(&site.stack, &forward),
            ..site.clone()
        })
    }

    pub fn enter_backward(
        &mut self,
        event: &Event,
        native: Option<&NativeStack>,
        rows: &mut Rows,
        stacks: &mut Stacks,
    ) {
        // A call from an autograd thread, as in checkpointing, is part of the pass that is running.
        let named = stacks.of_event(self.key, event, native, &self.blobs);
        if !named.on_autograd_thread {
            let (site, _) = self.resolve(event, native, rows, stacks);
            self.backward.enter(site);
        }
    }
}
