//! The read side's commands, run on recordings whose right answers are known.

mod diff;
mod findings;
mod fixture;
mod idle;
mod incomplete;
mod other_tools;
mod output;
mod selection;
mod support;
mod tensors;
mod top;
