//! The DWARF expressions that unwind tables use: for PLT entries, realigned stacks and signal
//! frames. gimli's evaluator works on numbers, and would lose where each came from.

use gimli::{Encoding, Expression, Operation, Register};

use super::value::{Inputs, Value};
use crate::End;
use crate::elf::Reader;

const MAX_OPERATIONS: usize = 24;

#[derive(Clone, Copy, Debug)]
enum Op {
    Constant(u64),
    Register(Register, i64),
    Load,
    Drop,
    Pick(u8),
    Plus,
    Arithmetic(fn(u64, u64) -> u64),
}

/// An expression with no branches.
#[derive(Clone, Debug)]
pub(super) struct Program(Box<[Op]>);

impl Program {
    /// `None` if the expression is long, or does what no unwind table needs.
    pub fn compile(expression: Expression<Reader<'_>>, encoding: Encoding) -> Option<Self> {
        let mut operations = expression.operations(encoding);
        let mut program = Vec::new();
        while let Some(operation) = operations.next().ok()? {
            let op = match operation {
                Operation::Nop => continue,
                Operation::UnsignedConstant { value } => Op::Constant(value),
                Operation::SignedConstant { value } => Op::Constant(value as u64),
                Operation::RegisterOffset {
                    register, offset, ..
                } => Op::Register(register, offset),
                Operation::Deref {
                    size: 8,
                    space: false,
                    ..
                } => Op::Load,
                Operation::Drop => Op::Drop,
                Operation::Pick { index } => Op::Pick(index),
                Operation::Plus => Op::Plus,
                Operation::PlusConstant { value } => {
                    program.push(Op::Constant(value));
                    Op::Plus
                }
                Operation::Minus => {
                    program.extend([Op::Constant(u64::MAX), Op::Arithmetic(u64::wrapping_mul)]);
                    Op::Plus
                }
                Operation::Mul => Op::Arithmetic(u64::wrapping_mul),
                Operation::And => Op::Arithmetic(|a, b| a & b),
                Operation::Or => Op::Arithmetic(|a, b| a | b),
                Operation::Shl => Op::Arithmetic(|a, b| a.unbounded_shl(b.min(64) as u32)),
                Operation::Shr => Op::Arithmetic(|a, b| a.unbounded_shr(b.min(64) as u32)),
                Operation::Ge => Op::Arithmetic(|a, b| (a as i64 >= b as i64).into()),
                Operation::Lt => Op::Arithmetic(|a, b| ((a as i64) < b as i64).into()),
                _ => return None,
            };
            program.push(op);
            if program.len() > MAX_OPERATIONS {
                return None;
            }
        }
        Some(Self(program.into()))
    }

    /// A register plus an offset.
    pub fn address(register: Register, offset: i64) -> Self {
        Self([Op::Register(register, offset)].into())
    }

    /// What is stored at that address.
    pub fn load(register: Register, offset: i64) -> Self {
        Self([Op::Register(register, offset), Op::Load].into())
    }

    pub fn heap_bytes(&self) -> usize {
        size_of_val(&*self.0)
    }

    /// Runs the program. A register's rule starts with the CFA on the stack.
    pub fn run(
        &self,
        cfa: Option<Value>,
        register: impl Fn(Register) -> Value,
        inputs: &mut Inputs<'_>,
    ) -> Result<Value, End> {
        let mut stack = Vec::from_iter(cfa);
        for op in &self.0 {
            let mut pop = || stack.pop().ok_or(End::Failed);
            let result = match *op {
                Op::Constant(value) => Value::Constant(value),
                Op::Register(number, offset) => register(number).plus(offset as u64),
                Op::Load => Value::slot(inputs.stack_offset(pop()?)?),
                Op::Drop => {
                    pop()?;
                    continue;
                }
                Op::Pick(depth) => *stack.iter().nth_back(depth.into()).ok_or(End::Failed)?,
                Op::Plus => match (pop()?, pop()?) {
                    (Value::Constant(number), other) => other.plus(number),
                    (base @ Value::Stack(_), other) => base.plus(inputs.number(other)?),
                    (right, left) => left.plus(inputs.number(right)?),
                },
                Op::Arithmetic(apply) => match (pop()?, pop()?) {
                    // The result would depend on where the stack lies, which no check can state.
                    (Value::Stack(_), _) | (_, Value::Stack(_)) => Value::Unknown,
                    (right, left) => {
                        Value::Constant(apply(inputs.number(left)?, inputs.number(right)?))
                    }
                },
            };
            stack.push(result);
        }
        stack.pop().ok_or(End::Failed)
    }
}
