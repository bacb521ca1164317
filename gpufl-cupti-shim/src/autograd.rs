//! Asks PyTorch which autograd node a call belongs to, so that the agent can put backward work under
//! its forward line. The functions that it calls read thread-local variables, and take no lock. One also
//! adds a reference to the node, which is given back at once.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::AcqRel};

use cupti_sys::Library;
use gpufl_abi::call::Autograd;

/// How a version of PyTorch lays out a `torch::autograd::Node`, in words.
struct Layout {
    /// A function whose parameters show how nodes are counted, and so which base class they have.
    symbol: &'static str,
    sequence: usize,
    thread: usize,
    /// Which word of a pointer to a node leads to the node's count of references.
    counter: usize,
}

const LAYOUTS: [Layout; 2] = [
    // `std::shared_ptr`, as in PyTorch 2.11.
    Layout {
        symbol: "_ZN5torch8autograd4impl20set_grad_accumulatorERKN2at6TensorESt8weak_ptrINS0_4NodeEE",
        sequence: 3,
        thread: 6,
        counter: 1,
    },
    // `c10::intrusive_ptr`, as in PyTorch 2.13.
    Layout {
        symbol: "_ZN5torch8autograd4impl20set_grad_accumulatorERKN2at6TensorEN3c1018weak_intrusive_ptr\
                 INS0_4NodeENS6_6detail34intrusive_target_default_null_typeIS8_EEEE",
        sequence: 2,
        thread: 5,
        counter: 0,
    },
];

/// C++ returns a smart pointer through memory. C does so only for a struct that is this large.
#[repr(C)]
struct NodePointer([MaybeUninit<*mut u64>; 3]);

struct Torch {
    layout: &'static Layout,
    next_sequence: unsafe extern "C" fn() -> u64,
    thread: unsafe extern "C" fn() -> u64,
    current_node: unsafe extern "C" fn() -> NodePointer,
}

/// It is `None` for a version that is not known.
static TORCH: OnceLock<Option<Torch>> = OnceLock::new();

/// Looks for PyTorch, unless it was found. That can search the file system, so it is for rare moments.
pub fn find() {
    // Listing the loaded libraries would take a lock that a forked child never gets back.
    if TORCH.get().is_none()
        && let Some(library) = Library::loaded("libtorch_cpu.so".as_ref())
    {
        let _ = TORCH.set(Torch::in_library(&library));
        library.keep();
    }
}

/// The calling thread's [`Autograd`], as a call's argument. `window` is zero for an exact call.
#[inline(never)]
pub fn position(window: u64) -> u64 {
    thread_local! {
        /// At the thread's last call: the window, and the number that its next node would have.
        static LAST: Cell<(u64, u64)> = const { Cell::new((0, 0)) };
    }
    let Some(Some(torch)) = TORCH.get() else {
        return 0;
    };
    // SAFETY: the functions take no arguments, and the library stays loaded.
    unsafe {
        let next = (torch.next_sequence)();
        let (last_window, last) = LAST.replace((window, next));
        // At a window's first call, the newest node may be long past.
        let created = match next > last && window == last_window {
            true => Autograd::id((torch.thread)(), next - 1),
            false => 0,
        };
        bytemuck::cast(Autograd {
            created,
            evaluating: torch.evaluating(),
        })
    }
}

impl Torch {
    fn in_library(library: &Library) -> Option<Self> {
        // SAFETY: these are the signatures in PyTorch's headers.
        unsafe {
            Some(Self {
                layout: (LAYOUTS.iter()).find(|it| library.symbol(it.symbol).is_some())?,
                next_sequence: library.function("_ZN2at15sequence_number4peekEv")?,
                thread: library.function("_ZN2at14RecordFunction15currentThreadIdEv")?,
                current_node: library.function("_ZN5torch8autograd16get_current_nodeEv")?,
            })
        }
    }

    /// The id of the node that this thread is evaluating, or zero.
    fn evaluating(&self) -> u32 {
        // SAFETY: the layout is this library's. The engine holds two references to the node while it
        // evaluates it, so ours is never the last, and giving it back only lowers the count.
        unsafe {
            let NodePointer(pointer) = (self.current_node)();
            let node = pointer[0].assume_init();
            if node.is_null() {
                return 0;
            }
            let (sequence, thread) = (
                *node.add(self.layout.sequence),
                *node.add(self.layout.thread),
            );
            // Either count follows a pointer to a vtable.
            let count = pointer[self.layout.counter].assume_init().add(1);
            AtomicU32::from_ptr(count.cast()).fetch_sub(1, AcqRel);
            // The nodes that add up a parameter's gradients have the highest number, and no forward.
            match sequence {
                u64::MAX => 0,
                _ => Autograd::id(thread, sequence),
            }
        }
    }
}
