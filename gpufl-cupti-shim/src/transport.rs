//! All that leaves the process goes through here, as two USDT probes.

use gpufl_abi::call::CallProbe;

usdt::probe!(gpufl:call(address));
usdt::probe!(gpufl:batch(address, len));

/// Whether an agent has selected this process.
#[inline]
pub fn listening() -> bool {
    cfg!(test) || batch::enabled()
}

/// Reports a call, and has the calling thread's stack taken.
#[inline(always)]
pub fn send_call(probe: &CallProbe) {
    #[cfg(test)]
    sent::CALLS.with_borrow_mut(|calls| calls.push(probe.call));
    if call::enabled() {
        call::fire(std::ptr::from_ref(probe).expose_provenance());
    }
}

pub fn send_batch(bytes: &[u8]) {
    #[cfg(test)]
    let _ = sent::BATCHES.try_with(|batches| batches.borrow_mut().push(bytes.to_vec()));
    if batch::enabled() {
        batch::fire(bytes.as_ptr().expose_provenance(), bytes.len());
    }
}

/// What a test's thread has sent.
#[cfg(test)]
pub mod sent {
    use std::cell::RefCell;

    use gpufl_abi::call::Call;

    thread_local! {
        pub static CALLS: RefCell<Vec<Call>> = const { RefCell::new(Vec::new()) };
        pub static BATCHES: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
    }
}
