//! All that leaves the process goes through here, as two USDT probes or by the channel.

use gpufl_abi::call::CallProbe;

use crate::channel;

usdt::probe!(gpufl:call(address));
usdt::probe!(gpufl:batch(address, len));

/// Whether an agent has selected this process.
#[inline]
pub fn listening() -> bool {
    cfg!(test) || batch::enabled() || channel::is_open()
}

/// Reports a call to eBPF, which takes the calling thread's stack.
#[inline(always)]
pub fn send_call(probe: &CallProbe) {
    #[cfg(test)]
    sent::CALLS.with_borrow_mut(|calls| calls.push(probe.call));
    if call::enabled() {
        call::fire(std::ptr::from_ref(probe).expose_provenance());
    }
}

pub fn send_batch(bytes: &[u8], events: u32) {
    #[cfg(test)]
    let _ = sent::BATCHES.try_with(|batches| batches.borrow_mut().push(bytes.to_vec()));
    if batch::enabled() {
        batch::fire(bytes.as_ptr().expose_provenance(), bytes.len());
    }
    if let Some(channel) = channel::current() {
        channel.send_batch(bytes, events);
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
