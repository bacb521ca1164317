//! Gives source lines and stacks to the records of the engines that look inside kernels: PC
//! sampling, SASS metrics and hardware counters.

mod cubins;
mod executions;
mod function;
mod samples;

use std::collections::BTreeMap;

use gpufl_abi::batch::{Record, Tag};
use gpufl_abi::engine::{self as wire, DURATION_METRIC, Engine, Instruction};
use gpufl_store::{Bits, Process, Stack};

use self::cubins::Cubins;
use self::executions::Executions;
use self::function::{Function, Observed};
use self::samples::Samples;
use super::batch::Batch;
use super::launches::Site;
use super::operation::{Operation, Work};
use super::shared::Shared;
use crate::clock::SECOND;

const MAX_NAME_BYTES: usize = 256;
const MAX_ERROR_BYTES: usize = 2048;
const MAX_METRICS: usize = 512;
const MAX_WARNINGS: usize = 64;
/// How long a launch's counters wait for its record.
const COUNTER_TIMEOUT: u64 = 60 * SECOND;
const COUNTER_BYTES: usize = 64 + MAX_NAME_BYTES;

/// The metrics of a launch that was replayed, and when they were sent.
struct Counters {
    sent: u64,
    values: Vec<(Box<str>, f64)>,
}

#[derive(Default)]
pub struct Engines {
    /// Kernels are remembered only for a process that samples.
    is_sampled: bool,
    cubins: Cubins,
    executions: Executions,
    samples: Samples,
    /// By correlation id.
    counters: BTreeMap<u32, Counters>,
    counter_values: usize,
}

impl Engines {
    pub fn bytes(&self) -> usize {
        self.cubins.bytes()
            + self.executions.bytes()
            + self.samples.bytes()
            + self.counter_values * COUNTER_BYTES
    }

    /// Counts a kernel's time for PC samples, whether or not the kernel is stored, and returns its
    /// start and duration. A replayed kernel's record has neither, so they come from its counters.
    pub fn add_execution(
        &mut self,
        operation: &Operation,
        span: Option<(u64, u64)>,
    ) -> Option<(u64, u64)> {
        let Work::Kernel(kernel, name) = &operation.work else {
            return span;
        };
        if let Some(span) = span.filter(|_| self.is_sampled) {
            self.executions.add(
                Function {
                    device: kernel.execution.device,
                    name: name.clone(),
                },
                span,
                None,
            );
        }
        span.or_else(|| {
            let counters = self.counters.get(&kernel.execution.correlation)?;
            let duration = counters
                .values
                .iter()
                .find(|(metric, _)| **metric == *DURATION_METRIC)?
                .1 as u64;
            Some((counters.sent.checked_sub(duration)?, duration))
        })
    }

    /// Returns `None` for a malformed record.
    pub fn add_record(
        &mut self,
        record: &Record,
        batch: &mut Batch,
        process: &Process,
        shared: &mut Shared,
    ) -> Option<()> {
        match record.tag? {
            Tag::EngineState => self.store_state(
                &record.body().ok()?,
                record.text,
                batch.sent,
                process,
                shared,
            )?,
            Tag::CubinPart => self.cubins.add(&record.body().ok()?, record.text)?,
            Tag::PcSample => {
                let sample: wire::PcSample = record.body().ok()?;
                let observed = Observed::new(&sample.instruction, batch, shared)?;
                // This agent may have come after the engine started.
                self.is_sampled = true;
                self.samples
                    .add(observed, &sample, short_text(batch, sample.reason)?);
            }
            Tag::SassCounts => {
                let counts: wire::SassCounts = record.body().ok()?;
                self.store_sass(
                    &Observed::new(&counts.instruction, batch, shared)?,
                    &counts,
                    process,
                    shared,
                );
            }
            Tag::Counter => {
                let counter: wire::Counter = record.body().ok()?;
                let value = (
                    short_text(batch, counter.metric)?,
                    f64::from_bits(counter.value),
                );
                let counters = self
                    .counters
                    .entry(counter.correlation)
                    .or_insert(Counters {
                        sent: batch.sent,
                        values: Vec::new(),
                    });
                (counters.values.len() < MAX_METRICS).then(|| counters.values.push(value))?;
                self.counter_values += 1;
            }
            _ => return None,
        }
        Some(())
    }

    fn store_state(
        &mut self,
        state: &wire::EngineState,
        text: &[u8],
        sent: u64,
        process: &Process,
        shared: &mut Shared,
    ) -> Option<()> {
        let engine = Engine::from_raw(state.engine)?;
        self.is_sampled |= engine == Engine::PcSampling && state.is_on != 0;
        let error = (state.is_on == 0)
            .then(|| String::from_utf8_lossy(&text[..text.len().min(MAX_ERROR_BYTES)]));
        // Every rank of a job has the same error.
        if let Some(error) = &error
            && shared.warned.len() < MAX_WARNINGS
            && shared.warned.insert(error.to_string())
        {
            let (flag, pid) = (engine.name().replace('_', "-"), process.pid);
            tracing::warn!("--{flag} is off in process {pid}, and timing goes on: {error}");
        }
        shared.writer.push(&gpufl_store::EngineState {
            time: shared.clamped_timestamp(sent),
            engine: engine.name(),
            detail: error.as_deref(),
            process,
        });
        Some(())
    }

    fn store_sass(
        &mut self,
        observed: &Observed,
        counts: &wire::SassCounts,
        process: &Process,
        shared: &mut Shared,
    ) {
        let Some((start, duration_ns)) = observed.recorded(shared) else {
            return;
        };
        let (Instruction { cubin, offset, .. }, name) =
            (counts.instruction, &observed.function.name);
        let lines = self.cubins.lines(cubin, name, offset, &mut shared.catalog);
        let innermost = lines.last();
        // The store's integers are signed.
        let count = |count: u64| count.min(i64::MAX as u64);
        shared.writer.push(&gpufl_store::SassMetric {
            start: shared.epoch.timestamp(start),
            duration_ns,
            kernel: &name.readable,
            cubin: Bits(cubin),
            pc_offset: offset,
            function: innermost.map_or(&name.readable, |line| &line.function.readable),
            file: innermost.map(|line| &*line.file),
            line: innermost.map(|line| line.line),
            instructions: count(counts.executed),
            thread_instructions: count(counts.thread_executed),
            sectors: count(counts.sectors),
            ideal_sectors: count(counts.ideal_sectors),
            process,
            device: &observed.device,
        });
    }

    /// Credits a stored kernel's time to its stack for PC samples, and stores its counters.
    pub fn add_stack(
        &mut self,
        operation: &Operation,
        span: Option<(u64, u64)>,
        site: Option<&Site>,
        stack: &Stack,
        process: &Process,
        shared: &mut Shared,
    ) {
        let Work::Kernel(kernel, name) = &operation.work else {
            return;
        };
        if let Some(span) = span.filter(|_| self.is_sampled) {
            let function = Function {
                device: kernel.execution.device,
                name: name.clone(),
            };
            self.executions
                .add(function, span, Some(executions::Origin::new(stack, site)));
        }
        let Some(counters) = self.counters.remove(&kernel.execution.correlation) else {
            return;
        };
        self.counter_values -= counters.values.len();
        for (metric, value) in &counters.values {
            shared.writer.push(&gpufl_store::Counter {
                start: shared
                    .epoch
                    .timestamp(span.map_or(counters.sent, |(start, _)| start)),
                duration_ns: span.map(|(_, duration)| duration),
                kernel: &name.readable,
                metric,
                value: Some(*value).filter(|value| value.is_finite()),
                correlation_id: kernel.execution.correlation,
                range_path: site.and_then(|site| site.ranges.as_deref()),
                process,
                stack,
                device: &operation.device,
            });
        }
    }

    /// Stores the samples whose kernels are known by `now`. With `u64::MAX`, it stores all.
    pub fn flush(&mut self, now: u64, process: &Process, shared: &mut Shared) {
        self.samples
            .flush(now, &self.executions, &self.cubins, process, shared);
        self.executions.forget_old(now);
        for (_, expired) in self
            .counters
            .extract_if(.., |_, it| it.sent + COUNTER_TIMEOUT < now)
        {
            self.counter_values -= expired.values.len();
        }
    }

    /// Frees all its memory, and returns how many launches lost their counters. Samples are stored
    /// with the stacks and lines that are known by now.
    pub fn evict(&mut self, process: &Process, shared: &mut Shared) -> u64 {
        let lost = self.counters.len() as u64;
        self.flush(u64::MAX, process, shared);
        *self = Self {
            is_sampled: self.is_sampled,
            ..Self::default()
        };
        lost
    }
}

fn short_text(batch: &Batch, index: u32) -> Option<Box<str>> {
    batch
        .text(index)
        .filter(|text| text.len() <= MAX_NAME_BYTES)
        .map(Into::into)
}
