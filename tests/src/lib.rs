//! End-to-end tests, the simulated driver and GPU workloads.
