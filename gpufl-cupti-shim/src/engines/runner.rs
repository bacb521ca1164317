//! Runs one kind of engine in each context. One that fails is closed and reported.

use std::ffi::c_void;

use gpufl_abi::engine::{Engine as Kind, EngineState};

use super::engine::Engine;
use super::tools::{Context, Outcome, Tools};
use super::{counters, sampling, sass};
use crate::batch::Batch;
use crate::process;

pub struct Runner {
    pub kind: Kind,
    pub tools: Tools,
    /// By the context's handle. `None` where it failed, so that it is not tried again.
    pub engines: Vec<(usize, Option<Box<dyn Engine>>)>,
    /// The index of the engine that is in a launch.
    pub launching: Option<usize>,
}

pub fn report(kind: Kind, outcome: Outcome) {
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
    pub fn is_due(&self) -> bool {
        (self.engines.iter()).any(|(_, engine)| engine.as_ref().is_some_and(|it| it.is_due()))
    }

    pub fn position(&self, context: *mut c_void) -> Option<usize> {
        self.engines
            .iter()
            .position(|(known, _)| *known == context.addr())
    }

    /// The index of a context's engine, which is opened if the context is new.
    pub fn open(&mut self, handle: *mut c_void) -> usize {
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

    pub fn with(&mut self, index: usize, work: impl FnOnce(&mut dyn Engine, &Tools) -> Outcome) {
        let slot = &mut self.engines[index].1;
        if let Some(engine) = slot
            && let Err(trouble) = work(&mut **engine, &self.tools)
        {
            let _ = engine.close(&self.tools);
            *slot = None;
            report(self.kind, Err(trouble));
        }
    }

    pub fn each(&mut self, work: impl Fn(&mut dyn Engine, &Tools) -> Outcome) {
        (0..self.engines.len()).for_each(|index| self.with(index, &work));
    }

    pub fn remove(&mut self, index: usize, last: fn(&mut dyn Engine, &Tools) -> Outcome) {
        if let (_, Some(mut engine)) = self.engines.swap_remove(index)
            && let Err(trouble) = last(&mut *engine, &self.tools)
        {
            report(self.kind, Err(trouble));
        }
    }
}
