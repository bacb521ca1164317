//! What engines do in CUPTI's callbacks: follow contexts, modules and launches.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::atomic::Ordering::SeqCst;

use cupti_sys::callback::{self, ApiData, ResourceData};
use cupti_sys::engines::common::{self as sys, LaunchExParams, LaunchParams};
use gpufl_abi::engine::Engine as Kind;

use super::engine::Launch;
use super::{Engines, GENERATION, cubins};
use crate::gate::Gate;
use crate::{capture_range, guard, thread};

impl Engines {
    /// # Safety
    /// `data` must belong to the resource callback `id`.
    pub unsafe fn on_resource(&self, id: u32, data: &ResourceData) {
        match id {
            callback::CONTEXT_CREATED if self.runs(Kind::PcSampling) => {
                self.in_turn(|runner| self.is_on().then(|| runner.open(data.context)));
            }
            callback::CONTEXT_DESTROYED => {
                GENERATION.fetch_add(1, SeqCst);
                self.in_turn(|runner| {
                    if let Some(index) = runner.position(data.context) {
                        runner.remove(index, |engine, tools| engine.close(tools));
                    }
                });
            }
            sys::MODULE_LOADED | sys::MODULE_USED if !self.runs(Kind::Counters) => {
                // SAFETY: for these ids the descriptor is a module, whose cubin lasts for the callback.
                unsafe {
                    (data.descriptor.cast::<sys::Module>().as_ref()).map(|it| cubins::note(it))
                };
            }
            _ => {}
        }
    }

    /// A launch keeps its turn until [`Self::after_call`], since CUPTI can deadlock on two at once.
    ///
    /// # Safety
    /// `data` must describe a call of the function `id`, which is beginning.
    #[inline(never)]
    pub unsafe fn before_call(&self, id: u32, data: &ApiData, correlation: u32, gate: &Gate) {
        // SAFETY: the id says what the parameters are.
        let function = unsafe {
            match id {
                _ if self.runs(Kind::PcSampling) || data.context.is_null() => return,
                sys::LAUNCH | sys::LAUNCH_PTSZ | sys::COOPERATIVE | sys::COOPERATIVE_PTSZ => {
                    (data.params.cast::<LaunchParams>().as_ref()).map(|params| params.function)
                }
                sys::LAUNCH_EX | sys::LAUNCH_EX_PTSZ => {
                    (data.params.cast::<LaunchExParams>().as_ref()).map(|params| params.function)
                }
                sys::GRAPH_LAUNCH | sys::GRAPH_LAUNCH_PTSZ => None,
                _ => return,
            }
        };
        // Another thread's kernel may be replayed for long. Past the timeout, this one runs unmeasured.
        if guard::wait_for(|| self.try_take_turn()).is_none() {
            return;
        }
        self.launcher.store(thread::id(), SeqCst);
        if gate.is_capturing() {
            return;
        }
        self.in_turn(|runner| {
            let index = runner.open(data.context);
            runner.launching = Some(index);
            runner.with(index, |engine, tools| {
                // SAFETY: the handle is the one that the program is about to launch.
                let kernel = function.map(|function| unsafe { tools.kernel_name(function) });
                let is_selected = !capture_range::is_outside()
                    && kernel.map_or(tools.filter.selects_all(), |name| {
                        tools.filter.selects(name)
                    });
                let launch = Launch {
                    kernel,
                    is_selected,
                    correlation,
                };
                engine.before_launch(tools, &launch)
            });
        });
    }

    /// Any call returns, whether or not it succeeded.
    #[inline(always)]
    pub fn after_call(&self) {
        if self.launcher.load(SeqCst) == thread::id() {
            self.launcher.store(0, SeqCst);
            self.in_turn(|runner| {
                if let Some(index) = runner.launching.take() {
                    runner.with(index, |engine, tools| engine.after_launch(tools));
                }
            });
            self.turn.store(0, SeqCst);
        }
    }

    /// After a launch, sets sampling up in a context that is older than the engine. If other threads are
    /// launching, a later launch tries again.
    #[inline(always)]
    pub fn sample_in(&self, context: *mut c_void, gate: &Gate) {
        thread_local! {
            /// The generation and the context in which this thread last saw that sampling was set up.
            static SAMPLED: Cell<(u32, usize)> = const { Cell::new((0, 0)) };
        }
        if !self.runs(Kind::PcSampling) || context.is_null() {
            return;
        }
        let here = (GENERATION.load(SeqCst), context.addr());
        if SAMPLED.get() != here && self.turn.load(SeqCst) == 0 {
            self.in_turn(|runner| {
                if runner.position(context).is_none() {
                    let _hold = gate
                        .hold_entries(0)
                        .filter(|_| self.is_on() && !gate.is_capturing())?;
                    runner.open(context);
                }
                SAMPLED.set(here);
                Some(())
            });
        }
    }
}
