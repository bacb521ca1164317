//! Hashes the main thread's Python frames, with plain loads and without the GIL.
//!
//! A thread's frames do not change while it is in a driver call, and each keeps its code object
//! alive. The hash covers all that eBPF reads to tell one Python stack from another.

use std::ffi::c_int;

use gpufl_abi::mix;
use gpufl_abi::python::{DIGEST_BYTES, Layout, MAX_FRAMES, Style, module_call_end, string_state};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// CPython's layout, and three of its functions that need no GIL.
pub struct Interpreter {
    layout: Layout,
    is_initialized: unsafe extern "C" fn() -> c_int,
    main_interpreter: unsafe extern "C" fn() -> u64,
    thread_state: unsafe extern "C" fn() -> u64,
}

/// # Safety
/// `object` must be alive, and have a `T` at `offset`.
#[inline(always)]
unsafe fn field<T>(object: u64, offset: u16) -> T {
    // SAFETY: by the caller's promise.
    unsafe { std::ptr::with_exposed_provenance::<T>(object as usize + usize::from(offset)).read() }
}

impl Interpreter {
    /// The interpreter that `layout` describes, if its symbols are global.
    pub fn find(layout: &Layout) -> Option<Self> {
        if layout.style == 0 {
            return None;
        }
        let program = cupti_sys::Library::program()?;
        let code_type = program.symbol("PyCode_Type")?.addr().get();
        if code_type as u64 != layout.code_type_address {
            return None;
        }
        // SAFETY: these are the signatures in CPython's headers. The functions are called only
        // under a frame of the interpreter, so its library is still loaded then.
        unsafe {
            Some(Self {
                layout: *layout,
                is_initialized: program.function("Py_IsInitialized")?,
                main_interpreter: program.function("PyInterpreterState_Main")?,
                thread_state: program.function("PyGILState_GetThisThreadState")?,
            })
        }
    }

    /// Folds the calling thread's frames into `hash`. It gives `None` for a stack that is too deep, and
    /// where the frames are not certain: during shutdown, beside a subinterpreter, or in a thread-local
    /// copy of the bytecode, whose address may later hold other instructions.
    ///
    /// # Safety
    /// It must be called on the main thread, whose frames no other thread frees.
    #[inline(always)]
    pub unsafe fn hash_frames(&self, mut hash: u64) -> Option<u64> {
        let layout = &self.layout;
        let style = Style::from_raw(layout.style)?;
        // SAFETY: each pointer is one that the interpreter follows when this thread returns to it.
        unsafe {
            let mut frame = self.innermost_frame(style)?;
            for _ in 0..MAX_FRAMES {
                if frame == 0 {
                    return Some(hash);
                }
                // It says where each call of the evaluation loop begins.
                let marker = match style {
                    Style::CFramePerFrame => 0,
                    _ => field::<u8>(frame, layout.frame_marker),
                };
                hash = mix(hash, marker.into());
                if style < Style::EntryFrameViaCFrame || marker < layout.entry_marker {
                    let tlbc_index = layout.frame_tlbc_index.into();
                    if tlbc_index != 0 && field::<u32>(frame, tlbc_index) != 0 {
                        return None;
                    }
                    let instruction = match style {
                        Style::CFramePerFrame => {
                            field::<u32>(frame, layout.frame_instruction).into()
                        }
                        _ => field(frame, layout.frame_instruction),
                    };
                    let code = field::<u64>(frame, layout.frame_code) & !3;
                    hash = self.hash_code(mix(hash, instruction), code)?;
                    if self.calls_module(code) {
                        // The frames further in show its class.
                        hash = mix(hash, field::<u64>(frame, layout.frame_locals) & !3);
                    }
                }
                frame = field(frame, layout.frame_previous);
            }
        }
        None
    }

    /// # Safety
    /// As for [`Self::hash_frames`].
    #[inline(always)]
    unsafe fn innermost_frame(&self, style: Style) -> Option<u64> {
        let layout = &self.layout;
        // SAFETY: the functions take no arguments, and the state is this thread's own.
        unsafe {
            // A new interpreter goes to the head of the list, and has thread states of its own.
            let is_alone =
                || field::<u64>(layout.interpreters_address, 0) == (self.main_interpreter)();
            let state = ((self.is_initialized)() != 0 && is_alone()).then(|| (self.thread_state)());
            let state = state.filter(|&state| state != 0)?;
            Some(match style {
                Style::CFramePerFrame | Style::EntryFrame => field(state, layout.thread_frame),
                _ => field(field(state, layout.thread_cframe), layout.cframe_frame),
            })
        }
    }

    /// A freed code object's address is soon reused. `co_version` tells the two apart, and where there
    /// is none, their names and line tables do.
    ///
    /// # Safety
    /// `code` must be zero, or what a live frame runs.
    #[inline(always)]
    unsafe fn hash_code(&self, hash: u64, code: u64) -> Option<u64> {
        let layout = &self.layout;
        // SAFETY: the frame keeps the object alive, and a code object keeps its parts alive.
        unsafe {
            if code == 0 || field::<u64>(code, layout.object_type) != layout.code_type_address {
                return None;
            }
            let hash = mix(hash, code);
            let first_line = u64::from(field::<u32>(code, layout.code_first_line)) << 32;
            let version =
                (layout.code_version != 0).then(|| field::<u32>(code, layout.code_version));
            if let Some(version @ 1..) = version {
                return Some(mix(hash, first_line | u64::from(version)));
            }
            let lines = field(code, layout.code_lines);
            let parts = [
                self.characters(field(code, layout.code_name))?,
                self.characters(field(code, layout.code_file))?,
                bytes(lines, layout.bytes_data, field(lines, layout.bytes_length)),
            ];
            Some(parts.iter().fold(mix(hash, first_line), |hash, part| {
                let tail = &part[part.len().saturating_sub(DIGEST_BYTES)..];
                xxh3_64_with_seed(tail, mix(hash, part.len() as u64))
            }))
        }
    }

    /// Whether it is a function through which PyTorch calls a module.
    ///
    /// # Safety
    /// `code` must be a live code object.
    #[inline(always)]
    unsafe fn calls_module(&self, code: u64) -> bool {
        let layout = &self.layout;
        // SAFETY: a code object keeps its name alive.
        unsafe {
            let name = field(code, layout.code_name);
            module_call_end(field(name, layout.string_length)).is_some_and(|end| {
                (self.characters(name)).is_some_and(|name| name.ends_with(&end.to_le_bytes()))
            })
        }
    }

    /// # Safety
    /// `string` must be a `str` that lasts for `'a`.
    unsafe fn characters<'a>(&self, string: u64) -> Option<&'a [u8]> {
        let layout = &self.layout;
        // SAFETY: by the caller's promise. A compact string holds its characters.
        unsafe {
            let state = field::<u32>(string, layout.string_state);
            let state = u64::from(state.checked_shr(layout.string_state_shift.into())?);
            let data = match state & string_state::ASCII {
                0 => layout.string_compact_data,
                _ => layout.string_ascii_data,
            };
            let len =
                field::<usize>(string, layout.string_length) * string_state::width(state) as usize;
            (state & string_state::COMPACT != 0).then(|| bytes(string, data, len))
        }
    }
}

/// # Safety
/// `object` must last for `'a`, and have `len` bytes at `offset`.
unsafe fn bytes<'a>(object: u64, offset: u16, len: usize) -> &'a [u8] {
    let start = std::ptr::with_exposed_provenance(object as usize + usize::from(offset));
    // SAFETY: by the caller's promise.
    unsafe { std::slice::from_raw_parts(start, len) }
}
