//! The read side's commands, run on recordings whose right answers are known.

mod activity;
mod diff;
mod findings;
mod findings_pytorch;
mod fixture;
mod fleet;
mod hangs;
mod idle;
mod incomplete;
mod modules;
mod names;
mod narrowing;
mod neighbours;
mod other_tools;
mod output;
mod page;
mod ranks;
mod selection;
mod steps;
mod support;
mod tensors;
mod top;
mod windows;
