//! Mappings, native unwinding, Python frames and symbols.
