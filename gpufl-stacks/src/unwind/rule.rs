//! How to get from a frame to its caller.

use gimli::Register;
use gpufl_abi::maps::SLOT_FRAME_POINTER;

use super::expression::Program;
use super::value::{Inputs, Value};
use crate::arch::{
    CALLEE_SAVED, FRAME_POINTER, INSTRUCTION_POINTER, LINK_REGISTER, RECORD_ENDS_FRAME,
    REGISTER_COUNT, STACK_ALIGNMENT, STACK_POINTER,
};
use crate::stub::{SignalReturn, StubFrame};
use crate::{End, Registers};

/// A frame pointer points to a *record*: the caller's frame pointer, and then the return address.
const RECORD_BYTES: i64 = 16;

/// Where the canonical frame address is: the caller's stack pointer.
#[derive(Debug)]
pub(super) enum Cfa {
    Register(Register, i64),
    Computed(Program),
}

/// Where the caller's value of a register is.
#[derive(Debug)]
pub(super) enum Saved {
    Nowhere,
    AtCfa(i64),
    IsCfa(i64),
    InRegister(Register),
    AtComputed(Program),
    IsComputed(Program),
}

#[derive(Debug)]
pub(super) enum Rule {
    /// The thread's outermost frame.
    Root,
    /// The file has a rule that cannot be followed.
    Unsupported,
    Step(Step),
}

#[derive(Debug)]
pub(super) struct Step {
    pub cfa: Cfa,
    pub saved: Box<[(Register, Saved)]>,
    /// The register whose restored value is where the caller goes on.
    pub return_address: Register,
    pub kind: StepKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StepKind {
    Call,
    /// The caller was interrupted, so its address is not a return address.
    Signal,
    /// No table covers the code, so its frame is assumed.
    Guess,
}

impl Step {
    pub fn out_of_stub(frame: StubFrame) -> Self {
        let on_stack = (INSTRUCTION_POINTER, Saved::AtCfa(-8));
        let (bytes, saved) = match (frame, LINK_REGISTER) {
            (StubFrame::Empty, Some(link)) => {
                (0, vec![(INSTRUCTION_POINTER, Saved::InRegister(link))])
            }
            (StubFrame::Empty, None) => (8, vec![on_stack]),
            (StubFrame::Padding, _) => (RECORD_BYTES, vec![on_stack]),
            (StubFrame::FramePointer, _) => {
                let frame_pointer = (FRAME_POINTER, Saved::AtCfa(-RECORD_BYTES));
                (RECORD_BYTES, vec![on_stack, frame_pointer])
            }
        };
        Self {
            cfa: Cfa::Register(STACK_POINTER, bytes),
            saved: saved.into(),
            return_address: INSTRUCTION_POINTER,
            kind: StepKind::Call,
        }
    }

    fn place_of(&self, register: Register) -> Option<&Saved> {
        let (_, place) = self.saved.iter().find(|(it, _)| *it == register)?;
        Some(place)
    }

    /// The offset of the frame's record from its CFA, if it has one.
    fn record(&self) -> Option<i64> {
        match [FRAME_POINTER, self.return_address].map(|register| self.place_of(register)) {
            [Some(&Saved::AtCfa(first)), Some(&Saved::AtCfa(second))] => {
                (first.wrapping_add(8) == second).then_some(first)
            }
            _ => None,
        }
    }
}

impl Rule {
    pub fn frame_pointer() -> Self {
        Self::Step(Step {
            cfa: Cfa::Register(FRAME_POINTER, RECORD_BYTES),
            kind: StepKind::Guess,
            ..Step::out_of_stub(StubFrame::FramePointer)
        })
    }

    /// A guess that the function has not yet saved anything.
    pub fn frameless() -> Self {
        let step = Step::out_of_stub(StubFrame::Empty);
        let kept = (FRAME_POINTER, Saved::InRegister(FRAME_POINTER));
        Self::Step(Step {
            saved: step.saved.into_iter().chain([kept]).collect(),
            kind: StepKind::Guess,
            ..step
        })
    }

    pub fn out_of_signal(frame: &SignalReturn) -> Self {
        let offset = |register: Register| frame.registers + 8 * i64::from(register.0);
        let saved = (0..REGISTER_COUNT as u16).map(Register).map(|register| {
            let place = Program::address(STACK_POINTER, offset(register));
            (register, Saved::AtComputed(place))
        });
        Self::Step(Step {
            cfa: Cfa::Computed(Program::load(STACK_POINTER, offset(STACK_POINTER))),
            saved: saved.collect(),
            return_address: INSTRUCTION_POINTER,
            kind: StepKind::Signal,
        })
    }

    pub fn is_guess(&self) -> bool {
        matches!(self, Self::Step(step) if step.kind == StepKind::Guess)
    }

    /// Whether the return address is still in the link register.
    pub fn needs_link(&self) -> bool {
        matches!(self, Self::Step(step)
            if LINK_REGISTER == Some(step.return_address) && step.place_of(step.return_address).is_none())
    }

    pub fn heap_bytes(&self) -> usize {
        let Self::Step(step) = self else { return 0 };
        let programs = step.saved.iter().map(|(_, saved)| match saved {
            Saved::AtComputed(program) | Saved::IsComputed(program) => program.heap_bytes(),
            _ => 0,
        });
        let cfa = match &step.cfa {
            Cfa::Computed(program) => program.heap_bytes(),
            Cfa::Register(..) => 0,
        };
        size_of_val(&*step.saved) + programs.sum::<usize>() + cfa
    }
}

/// The registers of one frame.
#[derive(Clone)]
pub(super) struct State {
    values: [Value; REGISTER_COUNT],
    /// Whether the stack pointer may be too low, since the callee's frame was guessed.
    is_approximate: bool,
}

impl State {
    const UNKNOWN: Self = Self {
        values: [Value::Unknown; REGISTER_COUNT],
        is_approximate: false,
    };

    pub fn initial(registers: &Registers) -> Self {
        let mut state = Self::UNKNOWN;
        state.set(INSTRUCTION_POINTER, Value::Constant(registers.ip));
        state.set(STACK_POINTER, Value::Stack(0));
        state.set(FRAME_POINTER, Value::slot(SLOT_FRAME_POINTER));
        if let Some((register, link)) = LINK_REGISTER.zip(registers.link) {
            state.set(register, Value::Constant(link & gpufl_abi::address_mask()));
        }
        state
    }

    fn get(&self, register: Register) -> Value {
        let value = self.values.get(usize::from(register.0));
        *value.unwrap_or(&Value::Unknown)
    }

    fn set(&mut self, register: Register, value: Value) {
        if let Some(place) = self.values.get_mut(usize::from(register.0)) {
            *place = value;
        }
    }

    /// What the link register holds, if there is one and it is known.
    pub fn link(&self, inputs: &mut Inputs<'_>) -> Option<u64> {
        inputs.number(self.get(LINK_REGISTER?)).ok()
    }

    /// The return address in the record that the frame pointer points to.
    pub fn recorded_return(&self, inputs: &mut Inputs<'_>) -> Option<u64> {
        let slot = inputs.stack_offset(self.get(FRAME_POINTER).plus(8)).ok()?;
        inputs.number(Value::slot(slot)).ok()
    }

    /// The CFA, as an offset from the initial stack pointer.
    pub fn cfa(&self, step: &Step, inputs: &mut Inputs<'_>) -> Result<u32, End> {
        let value = match &step.cfa {
            Cfa::Register(STACK_POINTER, _)
                if self.is_approximate
                    && let Some(record) = step.record() =>
            {
                self.get(FRAME_POINTER).plus(record.wrapping_neg() as u64)
            }
            Cfa::Register(register, offset) => self.get(*register).plus(*offset as u64),
            Cfa::Computed(program) => program.run(None, |register| self.get(register), inputs)?,
        };
        let cfa = inputs.stack_offset(value)?;
        let is_plausible = step.kind != StepKind::Guess || cfa % STACK_ALIGNMENT == 0;
        is_plausible.then_some(cfa).ok_or(End::Failed)
    }

    /// Becomes the caller's state, and returns the caller's instruction pointer.
    pub fn step(&mut self, step: &Step, cfa: u32, inputs: &mut Inputs<'_>) -> Result<u64, End> {
        let cfa = Value::Stack(cfa.into());
        let mut caller = Self::UNKNOWN;
        if step.kind == StepKind::Guess {
            caller.is_approximate = !RECORD_ENDS_FRAME;
        } else {
            for register in CALLEE_SAVED.into_iter().chain(LINK_REGISTER) {
                caller.set(register, self.get(register));
            }
        }
        for (register, saved) in &step.saved {
            let value = self.restore(*register, saved, cfa, inputs);
            caller.set(*register, value.unwrap_or(Value::Unknown));
        }
        let ip = inputs.number(caller.get(step.return_address))?;
        // The call has overwritten the caller's own.
        if let Some(link) = LINK_REGISTER.filter(|_| step.kind != StepKind::Signal) {
            caller.set(link, Value::Unknown);
        }
        caller.set(INSTRUCTION_POINTER, Value::Constant(ip));
        caller.set(STACK_POINTER, cfa);
        *self = caller;
        Ok(ip)
    }

    fn restore(
        &self,
        register: Register,
        saved: &Saved,
        cfa: Value,
        inputs: &mut Inputs<'_>,
    ) -> Result<Value, End> {
        let get = |register| self.get(register);
        let address = match saved {
            Saved::Nowhere => return Ok(Value::Unknown),
            Saved::IsCfa(offset) => return Ok(cfa.plus(*offset as u64)),
            Saved::InRegister(other) => return Ok(get(*other)),
            Saved::IsComputed(program) => return program.run(Some(cfa), get, inputs),
            Saved::AtCfa(offset) => cfa.plus(*offset as u64),
            Saved::AtComputed(program) => program.run(Some(cfa), get, inputs)?,
        };
        match address {
            // In an epilogue, tables still name the slot of a register that has been popped.
            Value::Stack(offset) if (offset as i64) < 0 && register != INSTRUCTION_POINTER => {
                Ok(get(register))
            }
            _ => inputs.stack_offset(address).map(Value::slot),
        }
    }
}
