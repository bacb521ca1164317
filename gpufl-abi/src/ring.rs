//! What the eBPF programs send to the agent.
