//! What an engine is asked to do.

use super::tools::{Outcome, Tools};

/// A launch that is about to be made, while no stream is being captured.
pub struct Launch<'a> {
    /// The kernel's mangled name. A graph has none.
    pub kernel: Option<&'a [u8]>,
    /// Whether `--kernel` and `--capture-range` select it.
    pub is_selected: bool,
    pub correlation: u32,
}

/// One engine in one context. Calls never overlap, in the whole process.
pub trait Engine: Send {
    /// On the launching thread. Sampling does not follow launches, and gets no such call.
    fn before_launch(&mut self, _: &Tools, _: &Launch) -> Outcome {
        Ok(())
    }

    /// On the same thread, whether or not the launch succeeded.
    fn after_launch(&mut self, _: &Tools) -> Outcome {
        Ok(())
    }

    /// Readies CUPTI for a flush, between launches.
    fn settle(&mut self, _: &Tools) {}

    /// Whether it has work for [`Engine::poll`].
    fn is_due(&self) -> bool {
        false
    }

    /// Whether it has closed itself, and a new one is to take its place at the next launch.
    fn is_spent(&self) -> bool {
        false
    }

    /// On the shim's thread, between launches, and never during a stream capture.
    fn poll(&mut self, _: &Tools) -> Outcome {
        Ok(())
    }

    /// Sends what it has.
    fn collect(&mut self, _: &Tools) -> Outcome {
        Ok(())
    }

    /// Sends the rest, as the process exits.
    fn finish(&mut self, tools: &Tools) -> Outcome {
        self.collect(tools)
    }

    /// Sends the rest, and gives the hardware back. It is the last call, also after a failure.
    fn close(&mut self, tools: &Tools) -> Outcome;
}
