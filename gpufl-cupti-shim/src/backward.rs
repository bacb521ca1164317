//! Reports each entry to PyTorch's `backward()` to the channel, as eBPF does from a probe.
//!
//! PyTorch reaches `Engine::execute` only through pointers that the loader fills in. They are pointed
//! at a stub, which reports the call and then jumps on. It leaves no frame on the stack.

use std::sync::atomic::{AtomicUsize, Ordering::Acquire, Ordering::SeqCst, fence};

use cupti_sys::Library;
use gpufl_abi::call::{Call, Kind, Registers};
use gpufl_abi::ring::Source;

use crate::{arch, channel, guard, loaded, nvtx, process, stacks};

const EXECUTE: &str = "_ZN5torch8autograd6Engine7executeERKSt6vectorINS0_4EdgeESaIS3_EERKS2_IN2at\
                       6TensorESaIS9_EEbbbS7_";
/// Its own class's table of virtual functions, and the subclass that Python uses.
const CALLERS: [&str; 2] = ["libtorch_cpu.so", "libtorch_python.so"];

static ORIGINAL: AtomicUsize = AtomicUsize::new(0);
/// How many of the [`CALLERS`] are done.
static HOOKED: AtomicUsize = AtomicUsize::new(0);

arch::entry_stub!(stub, on_entry);

/// Hooks whichever of PyTorch's libraries have come. It takes the loader's lock.
pub fn hook() -> Option<()> {
    loop {
        let index = HOOKED.load(SeqCst);
        let library = Library::loaded(CALLERS.get(index)?.as_ref())?;
        let original = library.symbol(EXECUTE)?.addr().get();
        ORIGINAL.store(original, SeqCst);
        loaded::redirect_references(&library, &[(original, stub as *const () as usize)]);
        HOOKED.store(index + 1, SeqCst);
        library.keep();
    }
}

/// Returns where the call goes on.
extern "C" fn on_entry(caller: &Registers) -> usize {
    if let Some(channel) = channel::current().filter(|_| !process::is_disowned()) {
        guard::catch(|| {
            let call = Call {
                ranges: nvtx::path_address(),
                ..stacks::new_call(Kind::Backward)
            };
            stacks::capture(channel, Source::Symbol, call, *caller);
        });
    }
    // The caller came here by a plain load of a pointer, which was written after this.
    fence(Acquire);
    ORIGINAL.load(SeqCst)
}
