//! Joining, replayed from made-up steps.
