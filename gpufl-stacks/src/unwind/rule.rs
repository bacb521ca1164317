//! How to get from a frame to its caller.

use gimli::Register;
use gpufl_abi::maps::SLOT_FRAME_POINTER;

use super::expression::Program;
use super::value::{Inputs, Value};
use crate::End;
use crate::x86_64::{
    CALLEE_SAVED, FRAME_POINTER, FRAME_RECORD_BYTES, INSTRUCTION_POINTER, REGISTER_COUNT,
    SAVED_FRAME_POINTER, SAVED_RETURN_ADDRESS, STACK_ALIGNMENT, STACK_POINTER, StubFrame,
};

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
    pub kind: StepKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StepKind {
    Call,
    /// The caller was interrupted, so its address is not a return address.
    Signal,
    /// No table covers the code, and it is assumed to keep a frame pointer.
    Guess,
}

impl Step {
    pub fn out_of_stub(frame: StubFrame) -> Self {
        let mut saved = vec![(INSTRUCTION_POINTER, Saved::AtCfa(SAVED_RETURN_ADDRESS))];
        if frame == StubFrame::FramePointer {
            saved.push((FRAME_POINTER, Saved::AtCfa(SAVED_FRAME_POINTER)));
        }
        let bytes = match frame {
            StubFrame::Empty => -SAVED_RETURN_ADDRESS,
            StubFrame::Padding | StubFrame::FramePointer => FRAME_RECORD_BYTES,
        };
        Self {
            cfa: Cfa::Register(STACK_POINTER, bytes),
            saved: saved.into(),
            kind: StepKind::Call,
        }
    }
}

impl Rule {
    pub fn frame_pointer() -> Self {
        Self::Step(Step {
            cfa: Cfa::Register(FRAME_POINTER, FRAME_RECORD_BYTES),
            saved: Box::new([
                (FRAME_POINTER, Saved::AtCfa(SAVED_FRAME_POINTER)),
                (INSTRUCTION_POINTER, Saved::AtCfa(SAVED_RETURN_ADDRESS)),
            ]),
            kind: StepKind::Guess,
        })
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
pub(super) struct State([Value; REGISTER_COUNT]);

impl State {
    pub fn initial(ip: u64) -> Self {
        let mut state = Self([Value::Unknown; REGISTER_COUNT]);
        state.set(INSTRUCTION_POINTER, Value::Constant(ip));
        state.set(STACK_POINTER, Value::Stack(0));
        state.set(FRAME_POINTER, Value::slot(SLOT_FRAME_POINTER));
        state
    }

    fn get(&self, register: Register) -> Value {
        *self
            .0
            .get(usize::from(register.0))
            .unwrap_or(&Value::Unknown)
    }

    fn set(&mut self, register: Register, value: Value) {
        if let Some(place) = self.0.get_mut(usize::from(register.0)) {
            *place = value;
        }
    }

    /// The CFA, as an offset from the initial stack pointer.
    pub fn cfa(&self, step: &Step, inputs: &mut Inputs<'_>) -> Result<u32, End> {
        let value = match &step.cfa {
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
        let mut caller = Self([Value::Unknown; REGISTER_COUNT]);
        if step.kind != StepKind::Guess {
            for register in CALLEE_SAVED {
                caller.set(register, self.get(register));
            }
        }
        for (register, saved) in &step.saved {
            let value = self.restore(*register, saved, cfa, inputs);
            caller.set(*register, value.unwrap_or(Value::Unknown));
        }
        let ip = inputs.number(caller.get(INSTRUCTION_POINTER))?;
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
