//! Finds the process's interpreter, and a thread's innermost Python frame. None of it needs the GIL.

mod walk;

use std::ffi::c_int;
use std::sync::OnceLock;

use cupti_sys::Library;
use gpufl_abi::python::{self, Layout, Style, Symbols};

pub use self::walk::{Frames, Start, Walk};
use super::memory::{Memory, Plain};

/// The most interpreters and thread states that are tried.
const MAX_STATES: usize = 1024;

static INTERPRETER: OnceLock<Interpreter> = OnceLock::new();

pub struct Interpreter {
    pub layout: Layout,
    /// There are none unless its symbols are global.
    functions: Option<Functions>,
}

struct Functions {
    is_initialized: unsafe extern "C" fn() -> c_int,
    main_interpreter: unsafe extern "C" fn() -> u64,
    thread_state: unsafe extern "C" fn() -> u64,
}

#[inline(always)]
pub fn interpreter() -> Option<&'static Interpreter> {
    INTERPRETER.get()
}

/// Takes the layout that an agent found. This and [`find`] take the loader's lock.
pub fn adopt(layout: &Layout) {
    if layout.style != 0 && interpreter().is_none() {
        let _ = INTERPRETER.set(Interpreter {
            layout: *layout,
            functions: Functions::of(layout),
        });
    }
}

/// Looks for an interpreter without an agent's help, so that even the first launch has its frames.
pub fn find() {
    // Listing the loaded libraries would take a lock that a forked child never gets back.
    let in_library = || {
        let mut names = (10..=15)
            .flat_map(|minor| ["", "t"].map(|abi| format!("libpython3.{minor}{abi}.so.1.0")));
        names.find_map(|name| Library::loaded(name.as_ref()))
    };
    if interpreter().is_none()
        && let Some(library) = Library::program()
            .filter(|program| program.symbol("Py_GetVersion").is_some())
            .or_else(in_library)
        && let Ok((_, layout)) = python::describe(&Loaded(library))
    {
        adopt(&layout);
    }
}

struct Loaded(Library);

impl Symbols for Loaded {
    fn address(&self, name: &str) -> Option<u64> {
        Some(self.0.symbol(name)?.as_ptr().expose_provenance() as u64)
    }

    fn constant(&self, name: &str, bytes: &mut [u8]) -> Option<()> {
        // SAFETY: the variable is at least that long, and its library is held open.
        unsafe { Plain::new() }.copy(self.address(name)?, bytes)
    }
}

impl Functions {
    fn of(layout: &Layout) -> Option<Self> {
        let program = Library::program()?;
        if program.symbol("PyCode_Type")?.addr().get() as u64 != layout.code_type_address {
            return None;
        }
        if let Some(libpython) = crate::loaded::library_of(layout.code_type_address as usize) {
            libpython.keep();
        }
        // SAFETY: these are the signatures in CPython's headers, and its library stays loaded.
        unsafe {
            Some(Self {
                is_initialized: program.function("Py_IsInitialized")?,
                main_interpreter: program.function("PyInterpreterState_Main")?,
                thread_state: program.function("PyGILState_GetThisThreadState")?,
            })
        }
    }
}

impl Interpreter {
    /// The main thread's start, and the means to follow it with plain loads. A thread's frames do not
    /// change while it is in C code, and each keeps its code object alive. There is none during shutdown,
    /// or beside a subinterpreter.
    ///
    /// # Safety
    /// It must be called on the main thread, under a frame of the interpreter. When Python shuts down,
    /// it frees the frames of every other thread, even while they run C code.
    #[inline(always)]
    pub unsafe fn main_thread(&self) -> Option<(Plain, Start)> {
        let functions = self.functions.as_ref()?;
        // SAFETY: the functions take no arguments, and the state is this thread's own.
        unsafe {
            let mut memory = Plain::new();
            // A new interpreter goes to the head of the list, and has thread states of its own.
            let is_alone = (functions.is_initialized)() != 0
                && memory.field(self.layout.interpreters_address, 0)
                    == Some((functions.main_interpreter)());
            let start = self.start(&mut memory, is_alone.then(|| (functions.thread_state)())?)?;
            Some((memory, start))
        }
    }

    /// The calling thread's state, which may have been freed. A search can miss it, since a thread that
    /// ends breaks the list of states.
    pub fn own_state(&self) -> Option<u64> {
        // SAFETY: it takes no arguments, and only reads a thread-local.
        Some(unsafe { (self.functions.as_ref()?.thread_state)() }).filter(|&it| it != 0)
    }

    /// The start of the thread whose `pthread_self()` is `id`, if it runs Python. `last` remembers its state.
    pub fn search(&self, memory: &mut impl Memory, id: u64, last: &mut u64) -> Option<Start> {
        let layout = &self.layout;
        let (mut interpreter, mut state) = (memory.field(layout.interpreters_address, 0)?, *last);
        for step in 0..MAX_STATES {
            if memory.field(state, layout.thread_id) == Some(id)
                && let Some(start) = self.start(memory, state).filter(|it| it.frame != 0)
            {
                *last = state;
                return Some(start);
            }
            state = match step == 0 || state == 0 {
                true => {
                    let first = memory.field(interpreter, layout.interpreter_threads)?;
                    interpreter = memory.field(interpreter, layout.interpreter_next)?;
                    first
                }
                false => memory.field(state, layout.thread_next)?,
            };
        }
        None
    }

    #[inline(always)]
    fn start(&self, memory: &mut impl Memory, state: u64) -> Option<Start> {
        let layout = &self.layout;
        let style = Style::from_raw(layout.style)?;
        let cframe = match style {
            Style::EntryFrame => 0,
            _ => memory.field(state, layout.thread_cframe)?,
        };
        let mut frame = match style {
            Style::CFramePerFrame | Style::EntryFrame => {
                memory.field(state, layout.thread_frame)?
            }
            _ => memory.field(cframe, layout.cframe_frame)?,
        };
        // A Python frame always has an entry frame before it. An idle state has only its base frame.
        if style == Style::EntryFrame && memory.field(frame, layout.frame_previous) == Some(0u64) {
            frame = 0;
        }
        Some(Start { frame, cframe })
    }
}
