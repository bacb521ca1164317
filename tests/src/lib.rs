//! The simulated driver and the workloads that run on it, built on demand and kept under `target/`.

mod cache;
pub mod paths;
pub mod sim;
pub mod workload;
