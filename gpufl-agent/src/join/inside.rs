//! Takes what the engines see inside kernels, and gives it source lines and stacks.

mod cubins;
mod executions;
mod samples;

use std::collections::BTreeMap;
use std::rc::Rc;

use gpufl_abi::batch::{Record, Tag};
use gpufl_abi::engine::{self as wire, DURATION_METRIC, Engine, Instruction};
use gpufl_store::{Bits, Device, Stack};

use self::cubins::Cubins;
use self::executions::Executions;
use self::samples::Samples;
use super::Shared;
use super::activity::Context;
use super::launches::Site;
use super::operation::{KernelName, Operation, Work};
use super::process::Process;
use crate::clock::SECOND;
use crate::losses;

const MAX_NAME_BYTES: usize = 256;
const MAX_TROUBLE_BYTES: usize = 2048;
const MAX_METRICS: usize = 512;
const MAX_WARNINGS: usize = 64;
/// How long a launch's counters wait for its record.
const COUNTER_PATIENCE: u64 = 60 * SECOND;
const COUNTER_BYTES: usize = 64 + MAX_NAME_BYTES;

/// A function on one GPU.
#[derive(Clone)]
struct Function {
    device: u32,
    name: Rc<KernelName>,
}

impl Function {
    fn bytes(&self) -> usize {
        size_of::<Self>() + self.name.mangled.len() + self.name.readable.len()
    }
}

impl Ord for Function {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        (self.device, &self.name.mangled).cmp(&(other.device, &other.name.mangled))
    }
}

impl PartialOrd for Function {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Function {}

/// An [`Instruction`], with its batch's names and our clock.
struct Observed {
    function: Function,
    device: Rc<Device>,
    start: u64,
    end: u64,
}

/// The metrics of a launch that was replayed, and when they were sent.
struct Counted {
    sent: u64,
    values: Vec<(Box<str>, f64)>,
}

#[derive(Default)]
pub struct Inside {
    /// Kernels are remembered only for a process that samples.
    is_sampled: bool,
    cubins: Cubins,
    executions: Executions,
    samples: Samples,
    /// By correlation id.
    counted: BTreeMap<u32, Counted>,
    counted_values: usize,
}

impl Inside {
    pub fn bytes(&self) -> usize {
        self.cubins.bytes()
            + self.executions.bytes()
            + self.samples.bytes()
            + self.counted_values * COUNTER_BYTES
    }

    /// Sees each operation before it is stored or left out, and returns its start and duration. The
    /// record of a kernel that was replayed has neither, but its counters do.
    pub fn time(&mut self, operation: &Operation, span: Option<(u64, u64)>) -> Option<(u64, u64)> {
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
            let counted = self.counted.get(&kernel.execution.correlation)?;
            let duration = counted
                .values
                .iter()
                .find(|(metric, _)| **metric == *DURATION_METRIC)?
                .1 as u64;
            Some((counted.sent.checked_sub(duration)?, duration))
        })
    }
}

fn short_text(context: &Context, index: u32) -> Option<Box<str>> {
    context
        .text(index)
        .filter(|text| text.len() <= MAX_NAME_BYTES)
        .map(Into::into)
}

impl Observed {
    fn new(instruction: &Instruction, context: &mut Context, shared: &mut Shared) -> Option<Self> {
        let end = context.time(instruction.end_ns);
        Some(Self {
            function: Function {
                device: instruction.device,
                name: context.kernel_name(instruction.function, shared)?,
            },
            device: context.device(instruction.device)?,
            start: context.time(instruction.start_ns).min(end),
            end,
        })
    }

    /// The part of its time that is being recorded, as a start and a duration.
    fn recorded(&self, shared: &Shared) -> Option<(u64, u64)> {
        let start = self.start.max(shared.window.start);
        Some((start, self.end.min(shared.window.end).checked_sub(start)?))
    }
}

impl Process {
    /// Returns `None` for a record that makes no sense.
    pub(super) fn engine_record(
        &mut self,
        record: &Record,
        context: &mut Context,
        shared: &mut Shared,
    ) -> Option<()> {
        let inside = &mut self.inside;
        match record.tag? {
            Tag::EngineState => {
                self.engine_state(&record.body().ok()?, record.text, context.sent, shared)?
            }
            Tag::CubinPart => inside.cubins.add(&record.body().ok()?, record.text)?,
            Tag::PcSample => {
                let sample: wire::PcSample = record.body().ok()?;
                let observed = Observed::new(&sample.instruction, context, shared)?;
                // This agent may have come after the engine started.
                inside.is_sampled = true;
                inside
                    .samples
                    .add(observed, &sample, short_text(context, sample.reason)?);
            }
            Tag::SassCounts => {
                let counts: wire::SassCounts = record.body().ok()?;
                self.store_sass(
                    &Observed::new(&counts.instruction, context, shared)?,
                    &counts,
                    shared,
                );
            }
            Tag::Counter => {
                let counter: wire::Counter = record.body().ok()?;
                let value = (
                    short_text(context, counter.metric)?,
                    f64::from_bits(counter.value),
                );
                let counted = inside
                    .counted
                    .entry(counter.correlation)
                    .or_insert(Counted {
                        sent: context.sent,
                        values: Vec::new(),
                    });
                (counted.values.len() < MAX_METRICS).then(|| counted.values.push(value))?;
                inside.counted_values += 1;
            }
            _ => return None,
        }
        Some(())
    }

    fn engine_state(
        &mut self,
        state: &wire::EngineState,
        text: &[u8],
        sent: u64,
        shared: &mut Shared,
    ) -> Option<()> {
        let engine = Engine::from_raw(state.engine)?;
        self.inside.is_sampled |= engine == Engine::PcSampling && state.is_on != 0;
        let trouble = (state.is_on == 0)
            .then(|| String::from_utf8_lossy(&text[..text.len().min(MAX_TROUBLE_BYTES)]));
        // Every rank of a job has the same trouble.
        if let Some(trouble) = &trouble
            && shared.warned.len() < MAX_WARNINGS
            && shared.warned.insert(trouble.to_string())
        {
            let (flag, pid) = (engine.name().replace('_', "-"), self.row.pid);
            tracing::warn!("--{flag} is off in process {pid}, and timing goes on: {trouble}");
        }
        shared.writer.push(&gpufl_store::EngineState {
            time: shared
                .epoch
                .timestamp(sent.max(shared.window.start).min(shared.window.end)),
            engine: engine.name(),
            detail: trouble.as_deref(),
            process: &self.row,
        });
        Some(())
    }

    fn store_sass(&mut self, observed: &Observed, counts: &wire::SassCounts, shared: &mut Shared) {
        let Some((start, duration_ns)) = observed.recorded(shared) else {
            return;
        };
        let (Instruction { cubin, offset, .. }, name) =
            (counts.instruction, &observed.function.name);
        let lines = self
            .inside
            .cubins
            .lines(cubin, name, offset, &mut shared.catalog);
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
            process: &self.row,
            device: &observed.device,
        });
    }

    /// Sees each operation that is stored, with its whole stack.
    pub(super) fn place_inside(
        &mut self,
        operation: &Operation,
        span: Option<(u64, u64)>,
        site: Option<&Site>,
        stack: &Stack,
        shared: &mut Shared,
    ) {
        let (inside, Work::Kernel(kernel, name)) = (&mut self.inside, &operation.work) else {
            return;
        };
        if let Some(span) = span.filter(|_| inside.is_sampled) {
            let function = Function {
                device: kernel.execution.device,
                name: name.clone(),
            };
            inside
                .executions
                .add(function, span, Some(executions::Origin::new(stack, site)));
        }
        let Some(counted) = inside.counted.remove(&kernel.execution.correlation) else {
            return;
        };
        inside.counted_values -= counted.values.len();
        for (metric, value) in &counted.values {
            shared.writer.push(&gpufl_store::Counter {
                start: shared
                    .epoch
                    .timestamp(span.map_or(counted.sent, |(start, _)| start)),
                duration_ns: span.map(|(_, duration)| duration),
                kernel: &name.readable,
                metric,
                value: Some(*value).filter(|value| value.is_finite()),
                correlation_id: kernel.execution.correlation,
                range_path: site.and_then(|site| site.ranges.as_deref()),
                process: &self.row,
                stack,
                device: &operation.device,
            });
        }
    }

    /// Stores the samples whose kernels are known by `now`. With `u64::MAX`, it stores all.
    pub(super) fn settle_inside(&mut self, now: u64, shared: &mut Shared) {
        let Inside {
            cubins,
            executions,
            samples,
            counted,
            counted_values,
            ..
        } = &mut self.inside;
        samples.settle(now, executions, cubins, &self.row, shared);
        executions.forget_old(now);
        let expired = counted.extract_if(.., |_, counted| counted.sent + COUNTER_PATIENCE < now);
        *counted_values -= expired
            .map(|(_, counted)| counted.values.len())
            .sum::<usize>();
    }

    /// Frees all its memory. Samples keep what stacks and lines are known by now.
    pub(super) fn shed_inside(&mut self, shared: &mut Shared) {
        self.lose(losses::PENDING_LIMIT, self.inside.counted.len() as u64);
        self.settle_inside(u64::MAX, shared);
        self.inside = Inside {
            is_sampled: self.inside.is_sampled,
            ..Inside::default()
        };
    }
}
