//! Turns registers and a copy of the stack into frames.
//!
//! gpufl has its own unwinder because it needs more than the frames. Copying and unwinding a stack
//! at every launch is too slow, so each distinct stack is unwound once, and recognized after that.
//! To make this possible, the unwinder reports every stack slot that its result depended on, with
//! the value that it found there: [`Stack::checks`]. The agent hands those checks to eBPF and to the
//! shim, which compare the same slots at each later launch, and send only an id if all match.
//!
//! An unwinder that computes on plain numbers cannot give such a list. It reads saved registers
//! that never matter, and whose values differ from call to call. And it cannot tell a return
//! address, which must match exactly, from a saved frame pointer, which must match relative to the
//! stack pointer. So registers here are [symbolic](value::Value), and a slot is read only when its
//! value is needed. gimli still parses the tables.

mod expression;
mod rule;
mod table;
mod value;

use std::sync::Arc;

use self::rule::{Rule, State, Step, StepKind};
use self::table::Tables;
use self::value::Inputs;
use crate::arch::LINK_REGISTER;
use crate::cache::Cache;
use crate::python::Interpreter;
use crate::{AddressSpace, End, FileId, Frame, MAX_FRAMES, Mapping, Missing, Registers, Stack};

const RULE_CACHE_BYTES: usize = 8 << 20;

/// Unwinds by `.eh_frame`, and by frame pointers where no table covers the code. It caches rules by
/// file, so one unwinder should serve all processes.
pub struct Unwinder {
    tables: Tables,
    rules: Cache<(FileId, u64), Arc<Rule>>,
    frame_pointer: Arc<Rule>,
}

impl Default for Unwinder {
    fn default() -> Self {
        Self::new()
    }
}

impl Unwinder {
    /// An unwinder with empty caches.
    pub fn new() -> Self {
        Self {
            tables: Tables::new(),
            rules: Cache::new(RULE_CACHE_BYTES),
            frame_pointer: Arc::new(Rule::frame_pointer()),
        }
    }

    /// Unwinds a stack that was taken at `time`. `memory` gives the eight bytes at an offset from
    /// `registers.sp`, if they were copied. The trampolines of the process's `interpreter` are crossed,
    /// and give no frames.
    pub fn unwind(
        &mut self,
        space: &AddressSpace,
        interpreter: Option<&Interpreter>,
        time: u64,
        registers: Registers,
        mut memory: impl FnMut(u32) -> Option<u64>,
    ) -> Stack {
        let mut inputs = Inputs {
            registers,
            memory: &mut memory,
            checks: Vec::new(),
            missing: None,
        };
        let mut frames = Vec::new();
        let (Ok(end) | Err(end)) = self.walk(space, interpreter, time, &mut inputs, &mut frames);
        Stack {
            frames,
            end,
            checks: inputs.checks,
            missing: inputs.missing,
        }
    }

    fn walk(
        &mut self,
        space: &AddressSpace,
        interpreter: Option<&Interpreter>,
        time: u64,
        inputs: &mut Inputs<'_>,
        frames: &mut Vec<Frame>,
    ) -> Result<End, End> {
        let mut address = inputs.registers.ip;
        let mut state = State::initial(&inputs.registers);
        let mut is_return = false;
        let mut sp = 0;
        while frames.len() < MAX_FRAMES {
            // A call may be the last instruction of its function.
            let code = address.saturating_sub(is_return.into());
            let mapping = space.find(time, code);
            if mapping.is_none() {
                inputs.missing.get_or_insert(Missing::Mapping(address));
                if !frames.is_empty() {
                    return Err(End::Failed);
                }
            }
            let trampoline = interpreter.zip(mapping).and_then(|(interpreter, mapping)| {
                let frame = (interpreter.trampolines?).frame_at(mapping, address, is_return)?;
                let calls_python = frames.last().is_some_and(|callee| interpreter.owns(callee));
                (!is_return || calls_python).then(|| Step::out_of_stub(frame))
            });
            if let Some(step) = trampoline {
                // Other generated code may lie at such an address, so the caller must be in a file.
                let mut caller = state.clone();
                let cfa = caller.cfa(&step, inputs)?;
                if let Ok(next) = caller.step(&step, cfa, inputs)
                    && (space.find(time, next.saturating_sub(1)))
                        .is_some_and(|it| it.module.is_some())
                {
                    (state, address, is_return, sp) = (caller, next, true, cfa);
                    continue;
                }
            }
            let mut rule = self.rule_or_guess(space, mapping, code, &mut inputs.missing);
            if !is_return {
                rule = self.for_interrupted(rule, space, time, &state, inputs);
            }
            let in_file = mapping.filter(|mapping| mapping.module.is_some());
            let frame = frames.push_mut(Frame {
                address,
                module: in_file.and_then(|mapping| mapping.module.clone()),
                offset: in_file.map_or(address, |mapping| mapping.offset_of(address)),
                is_return,
                stack: sp..sp,
            });
            let step = match &*rule {
                Rule::Root => return Ok(End::Root),
                Rule::Unsupported => return Err(End::Failed),
                Rule::Step(step) => step,
            };
            let cfa = state.cfa(step, inputs)?;
            // Only an interrupted function can have nothing on the stack, as `vfork` does. With a link
            // register, one may also borrow room in its caller's frame, as libffi does.
            if cfa < sp || (cfa == sp && is_return && LINK_REGISTER.is_none()) {
                return Err(End::Failed);
            }
            frame.stack.end = cfa;
            // No call precedes a signal trampoline, nor the instruction that a signal interrupts.
            is_return = step.kind != StepKind::Signal;
            frame.is_return &= is_return;
            address = state.step(step, cfa, inputs)?;
            sp = cfa;
            if address == 0 && step.kind == StepKind::Call {
                return Ok(End::Root);
            }
        }
        Err(End::Truncated)
    }

    /// With a link register, a function that was interrupted may have nothing on the stack.
    fn for_interrupted(
        &mut self,
        rule: Arc<Rule>,
        space: &AddressSpace,
        time: u64,
        state: &State,
        inputs: &mut Inputs<'_>,
    ) -> Arc<Rule> {
        if !(rule.needs_link() || rule.is_guess()) {
            return rule;
        }
        match state.link(inputs) {
            // Its caller is lost, but the frame pointer leads on from there.
            None => self.frame_pointer.clone(),
            // Code with no table, as in the PLT and the vDSO, has no frame unless it has made a record, or
            // a call. After a call, the link register leads back into such code.
            Some(link) if rule.is_guess() && state.recorded_return(inputs) != Some(link) => {
                let call = link.saturating_sub(1);
                let caller =
                    self.rule_or_guess(space, space.find(time, call), call, &mut inputs.missing);
                match caller.is_guess() {
                    true => rule,
                    false => Arc::new(Rule::frameless()),
                }
            }
            Some(_) => rule,
        }
    }

    fn rule_or_guess(
        &mut self,
        space: &AddressSpace,
        mapping: Option<&Mapping>,
        address: u64,
        missing: &mut Option<Missing>,
    ) -> Arc<Rule> {
        let rule = mapping.and_then(|mapping| self.rule(space, mapping, address, missing));
        rule.unwrap_or_else(|| self.frame_pointer.clone())
    }

    fn rule(
        &mut self,
        space: &AddressSpace,
        mapping: &Mapping,
        address: u64,
        missing: &mut Option<Missing>,
    ) -> Option<Arc<Rule>> {
        let file = space.open(mapping)?;
        let offset = mapping.offset_of(address);
        let key = file.cache_key();
        let rule = self.rules.get_or_insert_with((key, offset), || {
            match self.tables.rule(&file, offset) {
                Some(rule) => {
                    let bytes = size_of_val(&rule) + rule.heap_bytes();
                    (Arc::new(rule), bytes)
                }
                None => (self.frame_pointer.clone(), 0),
            }
        });
        // The file may have tables that could not be read, so a guess could name the wrong caller.
        if file.cache_key() != key {
            missing.get_or_insert(Missing::File);
            return Some(Arc::new(Rule::Unsupported));
        }
        Some(rule)
    }
}
