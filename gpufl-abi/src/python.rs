//! How eBPF and the shim walk a CPython thread's frames. The layout is data, so the same code serves
//! every version.

mod layouts;
mod symbols;
mod version;

pub use self::symbols::{Symbols, describe};
pub use self::version::{Unsupported, Version};

/// The most Python frames in a stack. The innermost are kept.
pub const MAX_FRAMES: usize = 256;
/// How many bytes eBPF reads from the start of a frame or a code object. Every offset into one
/// must leave room for its field.
pub const OBJECT_BYTES: usize = 192;
/// Where a code object has no version, this much of the end of its name, its file and its line table
/// tells it from another.
pub const DIGEST_BYTES: usize = 48;

/// The most bytes that are sent of a code object's name or file.
pub const MAX_STRING_BYTES: usize = 1024;

/// How many bytes of a function's name [`module_call_end`] gives.
pub const NAME_END_BYTES: usize = 16;

/// How a name of this length must end, if its function's first local is to be a [`Module`]. PyTorch
/// calls every module through one such function, and all code from `torch.compile` through the other.
/// A name has its class before it only from Python 3.11.
#[inline(always)]
pub const fn module_call_end(len: usize) -> Option<u128> {
    if len == "_wrapped_call_impl".len() || len == "Module._wrapped_call_impl".len() {
        Some(u128::from_le_bytes(*b"rapped_call_impl"))
    } else if len == "CompiledFxGraph.__call__".len() {
        Some(u128::from_le_bytes(*b"FxGraph.__call__"))
    } else {
        None
    }
}

/// The bits of a string's `state`, once it is shifted right by [`Layout::string_state_shift`].
pub mod string_state {
    /// Its characters follow it. Only a subclass of `str` keeps them elsewhere.
    pub const COMPACT: u64 = 1 << 5;
    /// They are all ASCII.
    pub const ASCII: u64 = 1 << 6;

    /// Bytes per character.
    #[inline(always)]
    pub const fn width(state: u64) -> u64 {
        state >> 2 & 7
    }
}

wire_enum! {
    /// How an interpreter links its frames, and ties them to the C stack.
    pub enum Style: u8 {
        /// 3.10: the thread points to a frame, and every frame has a `CFrame` of its own. The
        /// instruction is a 32-bit index of code units.
        CFramePerFrame = 1, "3.10";
        /// 3.11: the thread's `CFrame` points to a frame. A frame whose marker is not zero is the
        /// outermost of its `CFrame`.
        EntryFlag = 2, "3.11";
        /// 3.12: the thread's `CFrame` points to a frame. A frame whose marker is at least
        /// [`Layout::entry_marker`] lives on the C stack, and is not a Python frame.
        EntryFrameViaCFrame = 3, "3.12";
        /// From 3.13: as 3.12, but the thread points to the frame. From 3.15, every chain ends in
        /// a base frame, which is marked as an entry frame and lives in the thread's state.
        EntryFrame = 4, "3.13";
    }
}

record! {
    /// Where one process's interpreter keeps things. All but the addresses are byte offsets.
    pub struct Layout: 72 {
        /// The address of `_PyRuntime.interpreters.head`.
        pub interpreters_address: u64,
        /// The address of `PyCode_Type`. A frame that runs anything else is not reported.
        pub code_type_address: u64,
        /// A [`Style`], or zero in a process with no known interpreter.
        pub style: u8,
        /// See [`Style::EntryFrameViaCFrame`].
        pub entry_marker: u8,
        /// `PyInterpreterState.next`.
        pub interpreter_next: u16,
        /// `PyInterpreterState.threads.head`.
        pub interpreter_threads: u16,
        /// `PyThreadState.next`.
        pub thread_next: u16,
        /// `PyThreadState.thread_id`, which is the thread pointer.
        pub thread_id: u16,
        /// `PyThreadState.frame` or `current_frame`, in the styles that have one.
        pub thread_frame: u16,
        /// `PyThreadState.cframe`, in the styles that have one.
        pub thread_cframe: u16,
        /// `CFrame.current_frame`.
        pub cframe_frame: u16,
        /// `CFrame.previous`.
        pub cframe_previous: u16,
        /// A frame's `f_back` or `previous`.
        pub frame_previous: u16,
        /// A frame's `f_code` or `f_executable`. Its two low bits are ignored.
        pub frame_code: u16,
        /// A frame's `f_lasti`, `prev_instr` or `instr_ptr`.
        pub frame_instruction: u16,
        /// A frame's `is_entry` or `owner`: one byte.
        pub frame_marker: u16,
        /// A frame's `localsplus`. The two low bits of each are ignored. It may lie past [`OBJECT_BYTES`].
        pub frame_locals: u16,
        /// `co_qualname`, else `co_name`.
        pub code_name: u16,
        /// `co_filename`.
        pub code_file: u16,
        /// `co_linetable`.
        pub code_lines: u16,
        /// `co_firstlineno`.
        pub code_first_line: u16,
        /// `co_version`, 32 bits that differ between code objects, or zero where there is none.
        pub code_version: u16,
        /// `co_code_adaptive`, which an instruction pointer counts from. It may lie past
        /// [`OBJECT_BYTES`].
        pub code_instructions: u16,
        /// A string's `length`. Its `hash` follows.
        pub string_length: u16,
        /// A string's `state`, which has the bits of [`string_state`].
        pub string_state: u16,
        /// The characters of a compact ASCII string.
        pub string_ascii_data: u16,
        /// The characters of any other compact string.
        pub string_compact_data: u16,
        /// A bytes object's `ob_size`.
        pub bytes_length: u16,
        /// A bytes object's `ob_sval`.
        pub bytes_data: u16,
        /// Any object's `ob_type`.
        pub object_type: u16,
        /// A frame's `tlbc_index`, or zero where there is none. In a free-threaded build from 3.14,
        /// each thread runs its own copy of the bytecode, and these 32 bits say which. The first
        /// copy is `co_code_adaptive`.
        pub frame_tlbc_index: u8,
        /// How many bits higher than usual the [`string_state`] lies.
        pub string_state_shift: u8,
    }
}

/// `tp_flags` and `tp_dictoffset`, from the end of a class's [`Layout::header`].
pub const TYPE_FLAGS: u64 = 152;
const TYPE_DICT_OFFSET: u64 = 272;
/// The bit of `tp_flags` that puts the pointer to an instance's dict before its header.
const MANAGED_DICT: u64 = 1 << 4;

impl Layout {
    /// Where an instance of `class` points to its `__dict__`, if it does. `word` reads from the process.
    #[inline(always)]
    pub fn dict_pointer(
        &self,
        object: u64,
        class: u64,
        mut word: impl FnMut(u64) -> Option<u64>,
    ) -> Option<u64> {
        let (class, is_free_threaded) = (class.wrapping_add(self.header()), self.object_type != 8);
        let offset = match word(class.wrapping_add(TYPE_FLAGS))? & MANAGED_DICT {
            0 => Some(word(class.wrapping_add(TYPE_DICT_OFFSET))? as i64).filter(|&it| it > 0)?,
            _ if is_free_threaded => -8,
            _ => -24,
        };
        Some(object.wrapping_add_signed(offset))
    }

    /// The size of an object's header, which is longer in a free-threaded build.
    #[inline(always)]
    pub fn header(&self) -> u64 {
        u64::from(self.object_type) + 8
    }
}

/// How far before `co_code_adaptive` lies `co_tlbc`, which points to the array of copies.
pub const TLBC_BEFORE_INSTRUCTIONS: u16 = 8;
/// The offset of the first pointer in that array.
pub const TLBC_ENTRIES: u64 = 8;

record! {
    /// One Python frame.
    pub struct Frame: 16 {
        /// Names the code object: a hash of its address and of what tells it from an earlier one
        /// there. Its parts are sent once, as [`crate::ring::Blob`]s under this key.
        pub code: u64,
        /// The offset in bytes of the current instruction. It is negative before the first.
        pub instruction: i32,
        /// On the outermost frame of each call of the evaluation loop: how far above the stack
        /// pointer lies an address inside that call's C frame. Otherwise zero.
        pub anchor: u32,
    }
}

/// The bit of [`Frame::code`] that marks the functions of [`module_call_end`].
pub const CALLS_MODULE: u64 = 1 << 1;
/// The most modules in a stack. The innermost are kept.
pub const MAX_MODULES: usize = 32;

record! {
    /// The PyTorch module, or the compiled graph, that a frame calls.
    #[derive(Hash)]
    pub struct Module: 24 {
        /// Its address, or zero if that could not be read.
        pub address: u64,
        /// The address of its class, which outlives a module that is made for one call.
        pub class: u64,
        /// The word at its [`Layout::dict_pointer`], or zero. A new model often takes the addresses of an old
        /// one's modules, but not with the same dicts. It is no part of a stack's key, since a module that
        /// is made for one call would then give a new stack each time.
        pub dict: u64,
    }
}
