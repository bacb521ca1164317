//! Runs the real `gpufl` binary, shim and eBPF programs against the simulated driver, and checks
//! what a user would see. `docs/testing.md` says how to run these and how to add one.

mod agent;
mod backward;
mod building;
mod commands;
mod crashes;
mod crowds;
mod defaults;
mod endings;
mod faults;
mod governor;
mod graphs;
mod handover;
mod inside;
mod launches;
mod main_thread;
mod memory;
mod modules;
mod no_shim;
mod nvtx;
mod operations;
mod pressure;
mod privileges;
mod probes;
mod python;
mod recognition;
mod record;
mod sessions;
mod simulator;
mod sinks;
mod stacks;
mod stuck;
mod support;
mod tables;
mod untrusted;
mod whole_host;
