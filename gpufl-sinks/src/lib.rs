//! Sends a store to back ends.
