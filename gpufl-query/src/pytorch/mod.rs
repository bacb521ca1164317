//! GPU time in PyTorch's terms: by module, by operator and by class of kernel.

mod class;
mod fold;
mod operator;
mod stack;
mod tables;

pub use self::class::KernelClass;
pub(crate) use self::class::is_communication;
pub use self::fold::fold_repeated;
pub use self::operator::{Call, operator_name};
pub use self::stack::is_pytorch;
pub use self::tables::{Breakdown, ClassTime, ModuleTime, OperatorTime, Passes, PyTorchTotals};
