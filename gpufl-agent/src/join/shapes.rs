//! Joins the operands of PyTorch's matrix operators to the kernels that each call launched.
//!
//! Nothing reports the end of a call. But a launch's stack says which operator it was in, and its
//! call is then the last one that its thread entered. That holds under autocast too, which enters
//! the operator again with the operands that it has cast.
//!
//! Most launches come in batches, by another ring than the operands. So a kernel waits here until
//! the operands of its time must have arrived.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;

use foldhash::HashMap;
use gpufl_abi::control::Tracing;
use gpufl_abi::torch::Operands;
use gpufl_store::{Frame, FrameKind, OperatorKernel, Process, Stack, StackId};
use quick_cache::unsync::Cache;

use super::launches::Site;
use super::operation::{self, Operation};
use super::shared::Shared;
use super::waiting::{Carrier, Kernel};
use crate::clock::SECOND;
use crate::operators::{OPERATORS, Operator, Work};

/// By this long after a launch, its operands have arrived, or their loss has been counted.
const DELAY: u64 = SECOND / 2;
/// A call is kept for this long, and for as long as it is among its thread's last [`MIN_CALLS`].
/// A GPU's queue holds fewer than those, however slowly it moves.
const RETENTION: u64 = 3 * DELAY;
const MIN_CALLS: usize = 4096;
/// A thread that has made no call for this long has probably ended.
const THREAD_TIMEOUT: u64 = 120 * SECOND;
const CALL_BYTES: usize = size_of::<OperatorCall>() + 4 * size_of::<usize>();
const WORK_BYTES: usize = size_of::<Work>() + 96;
const CACHE_ITEMS: usize = 4096;

/// One call of an operator.
#[derive(Debug)]
pub struct OperatorCall {
    time: u64,
    operator: &'static Operator,
    work: Option<Rc<Work>>,
    /// Whether `work` was made for this call, which keeps it alive after the cache has dropped it.
    owns_work: bool,
    /// See [`Operands::refused`].
    refused: u32,
    /// Once the thread's next call has come: whether none can have been lost between the two.
    is_followed: Cell<Option<bool>>,
    carrier: Carrier,
}

impl OperatorCall {
    fn bytes(&self) -> usize {
        CALL_BYTES + usize::from(self.owns_work) * WORK_BYTES
    }
}

/// The call in which a graph node was captured, and that node's first id.
#[derive(Clone, Debug)]
pub struct Captured {
    operator: &'static Operator,
    call: Option<Rc<OperatorCall>>,
    node: u64,
}

impl Captured {
    /// About how much memory it keeps alive.
    pub const BYTES: u32 = (size_of::<Self>() + CALL_BYTES + WORK_BYTES) as u32;
}

struct Waiting {
    operator: &'static Operator,
    captured: Option<Captured>,
    kernel: Kernel,
}

#[derive(Default)]
pub struct Shapes {
    /// By thread, oldest first.
    calls: HashMap<u32, VecDeque<Rc<OperatorCall>>>,
    call_bytes: usize,
    waiting: Vec<Waiting>,
    /// It is made at the first call, which most processes never have.
    caches: Option<Box<Caches>>,
    /// Whether the call ring has refused any record of the process.
    pub has_losses: bool,
    is_paused: bool,
    /// When the last pause ended. The probes were off until a little after that.
    resumed: u64,
}

struct Caches {
    operators: Cache<StackId, Option<&'static Operator>>,
    work: Cache<[u8; size_of::<Operands>()], Option<Rc<Work>>>,
}

/// The probed operator whose own work a launch with these frames is.
fn operator_of(frames: &[Frame]) -> Option<&'static Operator> {
    let is_native = |frame: &&Frame| frame.kind == FrameKind::Native;
    // The model's lines behind compiled code come after the driver's function.
    let from_driver = frames.iter().rev().skip_while(|frame| !is_native(frame));
    let mut inner = Vec::new();
    for frame in from_driver.take_while(is_native) {
        let name = frame.function.strip_prefix("at::_ops::");
        let Some(name) = name.and_then(|name| name.strip_suffix("::call")) else {
            continue;
        };
        if let Some(operator) = OPERATORS.iter().find(|it| it.overload == name) {
            return (inner.into_iter().all(|it| operator.delegates_to(it))).then_some(operator);
        }
        inner.push(name);
    }
    None
}

impl Shapes {
    pub fn enter(&mut self, tid: u32, time: u64, operands: &Operands) {
        let Some(operator) = OPERATORS.get(operands.operator as usize) else {
            return;
        };
        let caches = self.caches.get_or_insert_with(|| {
            Box::new(Caches {
                operators: Cache::new(CACHE_ITEMS),
                work: Cache::new(CACHE_ITEMS),
            })
        });
        let key = bytemuck::cast(*operands);
        let cached = caches.work.get(&key).cloned();
        let owns_work = cached.is_none();
        let work = cached.unwrap_or_else(|| {
            let work = operator.work(operands).map(Rc::new);
            caches.work.insert(key, work.clone());
            work
        });
        let calls = self.calls.entry(tid).or_default();
        if let Some(last) = calls.back() {
            last.is_followed.set(Some(last.refused == operands.refused));
        }
        let call = OperatorCall {
            time,
            operator,
            work,
            owns_work,
            refused: operands.refused,
            is_followed: Cell::new(None),
            carrier: Carrier::default(),
        };
        self.call_bytes += call.bytes();
        calls.push_back(Rc::new(call));
    }

    pub fn note_state(&mut self, state: &str, since: u64) {
        if std::mem::replace(&mut self.is_paused, state == Tracing::Paused.name()) {
            self.resumed = since;
        }
    }

    fn operator(&mut self, stack: &Stack) -> Option<&'static Operator> {
        let operators = &mut self.caches.as_mut()?.operators;
        operators.get(&stack.id()).copied().unwrap_or_else(|| {
            let operator = operator_of(stack.frames());
            operators.insert(stack.id(), operator);
            operator
        })
    }

    fn call_at(&self, site: &Site, operator: &Operator) -> Option<&Rc<OperatorCall>> {
        let calls = self.calls.get(&site.tid)?;
        let earlier = calls.partition_point(|call| call.time <= site.time);
        calls.get(earlier.checked_sub(1)?).filter(|call| {
            let spans_pause = (call.time..site.time).contains(&self.resumed);
            call.operator.overload == operator.overload && !spans_pause
        })
    }

    /// For a node that was made at `site`. That comes by the same ring as operands, so after them.
    pub fn capture(&mut self, node: u64, site: &Site) -> Option<Captured> {
        let operator = self.operator(&site.stack)?;
        Some(Captured {
            operator,
            call: self.call_at(site, operator).cloned(),
            node,
        })
    }

    /// Whether the process has called any operator.
    pub fn is_in_use(&self) -> bool {
        self.caches.is_some()
    }

    /// Keeps an operation if it is a kernel of an operator. `stack` is the one it is stored with.
    pub fn add(
        &mut self,
        operation: &Operation,
        span: (u64, u64),
        site: &Site,
        stack: &Stack,
        captured: Option<Captured>,
    ) {
        let operation::Work::Kernel(_, name) = &operation.work else {
            return;
        };
        let operator = captured.as_ref().map(|captured| captured.operator);
        // A window's edge can cut a call in two.
        let Some(operator) =
            (operator.or_else(|| self.operator(&site.stack))).filter(|_| site.weight == 1)
        else {
            return;
        };
        self.waiting.push(Waiting {
            operator,
            captured,
            kernel: Kernel::new(operation, name, span, (site, stack)),
        });
    }

    /// Stores the kernels that have waited long enough, given that all events up to `now` have come.
    pub fn flush(&mut self, now: u64, process: &Process, shared: &mut Shared) {
        let is_due = |it: &mut Waiting| it.kernel.site.time < now.saturating_sub(DELAY);
        let mut waiting = std::mem::take(&mut self.waiting);
        for due in waiting.extract_if(.., is_due) {
            self.store(&due, process, shared);
        }
        self.waiting = waiting;
        self.calls.retain(|_, calls| {
            let older = |age| calls.partition_point(|call| call.time < now.saturating_sub(age));
            let count = match older(THREAD_TIMEOUT) {
                all if all == calls.len() => all,
                _ => older(RETENTION).min(calls.len().saturating_sub(MIN_CALLS)),
            };
            self.call_bytes -= calls.drain(..count).map(|it| it.bytes()).sum::<usize>();
            !calls.is_empty()
        });
    }

    fn store(&self, waiting: &Waiting, process: &Process, shared: &mut Shared) {
        let kernel = &waiting.kernel;
        let (call, id) = match &waiting.captured {
            Some(captured) => (captured.call.as_ref(), captured.node),
            None => (
                self.call_at(&kernel.site, waiting.operator),
                kernel.correlation.into(),
            ),
        };
        let call = call.filter(|call| call.is_followed.get().unwrap_or(!self.has_losses));
        let work = call.and_then(|call| call.work.as_deref());
        let is_carrier = call.is_some_and(|call| call.carrier.claim(id));
        shared.writer.push(&OperatorKernel {
            start: shared.epoch.timestamp(kernel.span.0),
            duration_ns: kernel.span.1,
            name: &kernel.name.readable,
            operator: waiting.operator.name(),
            shapes: work.map(|work| work.shapes.as_str()),
            dtype: work.map(|work| work.dtype),
            flops: work.map(|work| if is_carrier { work.flops } else { 0 }),
            correlation_id: kernel.correlation,
            range_path: kernel.site.ranges.as_deref(),
            process,
            stack: &kernel.site.stack,
            device: &kernel.device,
        });
    }

    pub fn bytes(&self) -> usize {
        self.call_bytes + size_of_val(&self.waiting[..])
    }

    /// Forgets every call, and stores the waiting kernels without shapes. Returns how many they were.
    pub fn evict(&mut self, process: &Process, shared: &mut Shared) -> u64 {
        (self.calls, self.call_bytes) = Default::default();
        let count = self.waiting.len();
        self.flush(u64::MAX, process, shared);
        count as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Frames are operators' names, `[markers]`, or `py` for a line of Python.
    fn operator(frames: &str) -> Option<&'static str> {
        let frames = frames.split(' ').map(|name| match name {
            "py" => Frame::new(FrameKind::Python, "forward"),
            "launch" => Frame::new(FrameKind::Native, "cuLaunchKernel"),
            _ if name.starts_with('[') => Frame::new(FrameKind::Marker, name),
            _ => Frame::new(FrameKind::Native, &*format!("at::_ops::{name}::call")),
        });
        operator_of(&Vec::from_iter(frames)).map(Operator::name)
    }

    #[test]
    fn a_launch_is_an_operators_work_unless_other_code_lies_between() {
        assert_eq!(operator("py linear addmm launch"), Some("addmm"));
        assert_eq!(operator("py mm_out launch [compiled] py py"), Some("mm"));
        assert_eq!(
            operator("convolution cudnn_convolution launch"),
            Some("convolution")
        );
        assert_eq!(
            operator("convolution _convolution add__Tensor launch"),
            None
        );
        // As where a subclass of Tensor multiplies with a kernel of its own.
        assert_eq!(operator("py mm py launch"), None);
    }
}
