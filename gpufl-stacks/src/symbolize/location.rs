//! The result of symbolizing.

/// A function that was running at a frame's address.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Location {
    /// The demangled name, without parameters. Where there is none: `library+0xoffset`, with the
    /// offset in the file, or `[anonymous]`.
    pub function: String,
    /// The source file.
    pub file: Option<String>,
    /// The line in it.
    pub line: Option<u32>,
    /// Whether the function was inlined into the next.
    pub inlined: bool,
}
