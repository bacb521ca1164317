//! PC sampling, in continuous mode: kernels overlap as usual, and graphs are seen, but a sample says
//! only which function it is in, and not which launch.
//!
//! A sampler that is enabled slows a job by 3% even while it is stopped, so each window has its own.

use std::ffi::c_char;
use std::ptr::null;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cupti_sys::cupti::Version;
use cupti_sys::engines::sampling::{
    self as sys, Attribute, Configure, CountReasons, Data, Disable, Enable, GetData, GetReasons,
    Pc, Sampling, Stall, Start, Stop,
};
use gpufl_abi::batch::DropReason;
use gpufl_abi::engine::PcSample;

use super::engine::Engine;
use super::observations::Observations;
use super::tools::{self, Context, Outcome, Tools, call};
use crate::{Map, clock, control, driver, losses, new_map, process};

/// The first that samples beside kernel tracing.
const CUDA_12_8: Version = Version(26);
/// Each SM takes a sample every two to the power of this many cycles: some 30,000 a second.
const PERIOD: u64 = 16;
/// The job waits while the samples of a window are decoded, so those are 16 times fewer.
const WINDOW_PERIOD: u64 = 20;
/// Windows may take this part of the overhead budget.
pub const BUDGET_SHARE: f64 = 0.5;
const HARDWARE_BYTES: u64 = 32 << 20;
/// A window fills less than half of this, and a larger buffer takes longer to set up.
const WINDOW_HARDWARE_BYTES: u64 = 8 << 20;
const SCRATCH_BYTES: u64 = 16 << 20;
/// Blackwell is reported to give no samples once the period or the hardware's buffer is set.
const FIRST_UNTUNABLE_MAJOR: u16 = 10;
/// At the end, CUPTI discards what does not fit in the buffer that it was configured with.
const INSTRUCTIONS: usize = 16 << 10;
/// The most stall reasons that a GPU has. Buffers are made before it can be asked.
const REASONS: usize = 128;
const COLLECT_NS: u64 = 500 * clock::MILLISECOND;
const MAX_READS: usize = 64;

const STALL_PREFIX: &[u8] = b"smsp__pcsamp_warps_issue_stalled_";
/// These count a part of the same samples again.
const SUBSET_SUFFIX: &[u8] = b"_not_issued";

/// When the next window may open, by the batch clock, or zero before the first. It outlives sessions.
static NEXT_WINDOW_NS: AtomicU64 = AtomicU64::new(0);

pub fn is_window_due() -> bool {
    clock::now() >= NEXT_WINDOW_NS.load(Relaxed)
}

/// Memory that CUPTI writes to, from threads of its own too. So it is reached only by pointers.
struct Buffer {
    data: *mut Data,
    pcs: *mut [Pc],
    stalls: *mut [Stall],
}

// SAFETY: it owns all that it points to.
unsafe impl Send for Buffer {}

impl Buffer {
    fn new() -> Self {
        // SAFETY: zeroes are valid for all three, and each instruction's stalls lie in the array.
        unsafe {
            let stalls = Box::into_raw(
                Box::<[Stall]>::new_zeroed_slice(INSTRUCTIONS * REASONS).assume_init(),
            );
            let pc = |index| Pc {
                size: size_of::<Pc>(),
                stalls: stalls.cast::<Stall>().add(index * REASONS),
                ..std::mem::zeroed()
            };
            let pcs = Box::into_raw((0..INSTRUCTIONS).map(pc).collect::<Box<[Pc]>>());
            let data = Data {
                size: size_of::<Data>(),
                capacity: INSTRUCTIONS,
                pcs: pcs.cast(),
                ..std::mem::zeroed()
            };
            Self {
                data: Box::into_raw(Box::new(data)),
                pcs,
                stalls,
            }
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: each came from a box, and CUPTI has been told to stop using them.
        drop(unsafe {
            (
                Box::from_raw(self.data),
                Box::from_raw(self.pcs),
                Box::from_raw(self.stalls),
            )
        });
    }
}

struct Sampler {
    api: Sampling,
    context: Context,
    /// The one that CUPTI keeps. It is leaked if CUPTI cannot be made to let go.
    lent: Option<Buffer>,
    own: Buffer,
    reasons: Map<u32, Vec<u8>>,
    /// The window's length and period, unless it samples without a break.
    windows: Option<(u64, u64)>,
    is_sampling: bool,
    /// Since when samples have not been collected, or when the last window opened.
    since_ns: u64,
    /// For how long opening and closing held the job up.
    stall_ns: u64,
}

pub fn open(tools: &Tools, context: Context) -> Outcome<Box<dyn Engine>> {
    tools.require(CUDA_12_8, "12.8 update 1")?;
    let [window_ns, period_ns] = [tools.settings.window_ms, tools.settings.period_ms]
        .map(|ms| u64::from(ms) * clock::MILLISECOND);
    // Allocating between the next two calls is reported to make the second fail.
    let mut sampler = Box::new(Sampler {
        // SAFETY: the table is CUPTI's.
        api: unsafe { tools::functions(tools.client, Sampling::resolve) }?,
        context,
        lent: Some(Buffer::new()),
        own: Buffer::new(),
        reasons: new_map(),
        windows: (period_ns != 0).then_some((window_ns, period_ns)),
        is_sampling: period_ns == 0,
        stall_ns: 0,
        since_ns: clock::now(),
    });
    let is_tunable = driver::describe(context.device).0.compute_major < FIRST_UNTUNABLE_MAJOR;
    // SAFETY: the context is alive.
    unsafe {
        call!(
            tools,
            sampler.api.enable,
            Enable {
                context: context.handle()
            }
        )
    }?;
    match sampler.configure(tools, is_tunable) {
        Ok(()) => {
            sampler.stall_ns = clock::now() - sampler.since_ns;
            Ok(sampler)
        }
        Err(trouble) => {
            let _ = sampler.disable(tools);
            Err(trouble)
        }
    }
}

impl Sampler {
    fn configure(&mut self, tools: &Tools, is_tunable: bool) -> Outcome {
        let context = self.context.handle();
        let mut attributes = [
            (
                sys::BUFFER,
                self.lent
                    .as_ref()
                    .map_or(0, |lent| lent.data.expose_provenance() as u64),
            ),
            (sys::MODE, sys::CONTINUOUS),
            (sys::START_STOP, self.windows.is_some().into()),
            (sys::SCRATCH_BYTES, SCRATCH_BYTES),
            (sys::PERIOD, self.windows.map_or(PERIOD, |_| WINDOW_PERIOD)),
            (
                sys::HARDWARE_BYTES,
                self.windows
                    .map_or(HARDWARE_BYTES, |_| WINDOW_HARDWARE_BYTES),
            ),
        ]
        .map(|(kind, value)| Attribute {
            kind,
            status: 0,
            value: [value, 0, 0],
        });
        let (used, mut count) = (attributes.len() - if is_tunable { 0 } else { 2 }, 0);
        // SAFETY: the arrays have as many entries as CUPTI is told, and each name has its full size.
        unsafe {
            call!(
                tools,
                self.api.configure,
                Configure {
                    context,
                    count: used,
                    attributes: attributes.as_mut_ptr()
                }
            )?;
            call!(
                tools,
                self.api.count_reasons,
                CountReasons {
                    context,
                    count: &raw mut count
                }
            )?;
            if !(1..=REASONS).contains(&count) {
                return Err(format!(
                    "{} knows {count} stall reasons for this GPU. Use a newer CUPTI",
                    tools.client.title
                ));
            }
            let (mut indices, mut names) = (vec![0; count], vec![[0u8; sys::NAME_BYTES]; count]);
            let mut pointers: Vec<*mut c_char> = names
                .iter_mut()
                .map(|name| name.as_mut_ptr().cast())
                .collect();
            call!(
                tools,
                self.api.get_reasons,
                GetReasons {
                    context,
                    count,
                    indices: indices.as_mut_ptr(),
                    names: pointers.as_mut_ptr()
                }
            )?;
            for (index, name) in indices.into_iter().zip(&names) {
                let name = gpufl_abi::text_field(name)
                    .strip_prefix(STALL_PREFIX)
                    .filter(|name| !name.ends_with(SUBSET_SUFFIX));
                self.reasons.extend(name.map(|name| (index, name.into())));
            }
        }
        Ok(())
    }

    fn read(&mut self, tools: &Tools) -> Outcome {
        let now = clock::now();
        let mut out = Observations::new(tools, self.context, self.since_ns, now);
        if self.windows.is_none() {
            self.since_ns = now;
        }
        for _ in 0..MAX_READS {
            // SAFETY: the buffer is ours again once the call returns.
            unsafe {
                call!(
                    tools,
                    self.api.get_data,
                    GetData {
                        context: self.context.handle(),
                        data: self.own.data
                    }
                )?;
                self.send(&self.own, &mut out);
                if (*self.own.data).remaining == 0 {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Sends a buffer's samples, and empties it.
    ///
    /// # Safety
    /// CUPTI must have finished with the buffer.
    unsafe fn send(&self, buffer: &Buffer, out: &mut Observations) {
        // SAFETY: by the caller's promise.
        let (data, pcs) = unsafe { (&mut *buffer.data, &mut *buffer.pcs) };
        losses::count(
            DropReason::PcSamples,
            std::mem::take(&mut data.dropped_samples),
        );
        for pc in pcs.iter_mut().take(std::mem::take(&mut data.count)) {
            // SAFETY: CUPTI keeps its names, and each instruction has room for this many stalls.
            let (function, stalls) = unsafe {
                (
                    tools::text(std::mem::replace(&mut pc.function, null())),
                    std::slice::from_raw_parts(pc.stalls, pc.stall_count.min(REASONS)),
                )
            };
            for stall in stalls.iter().filter(|stall| stall.samples != 0) {
                let Some(reason) = self.reasons.get(&stall.reason) else {
                    continue;
                };
                out.add(
                    pc.cubin,
                    function,
                    pc.offset as u32,
                    |batch, instruction| {
                        let reason = batch.name_of(reason)?;
                        batch.event(
                            &PcSample {
                                instruction,
                                reason,
                                count: stall.samples,
                            },
                            b"",
                        )
                    },
                );
            }
        }
    }

    fn open_window(&mut self, tools: &Tools) -> Outcome {
        let (context, started) = (self.context.handle(), clock::monotonic());
        // SAFETY: the context is alive.
        unsafe { call!(tools, self.api.start, Start { context }) }?;
        self.stall_ns += clock::monotonic() - started;
        (self.is_sampling, self.since_ns) = (true, clock::now());
        Ok(())
    }

    fn close_window(&mut self, tools: &Tools) -> Outcome {
        self.is_sampling = false;
        let started = clock::monotonic();
        // SAFETY: the context is alive.
        unsafe {
            call!(
                tools,
                self.api.stop,
                Stop {
                    context: self.context.handle()
                }
            )
        }?;
        self.read(tools)?;
        self.disable(tools)?;
        self.stall_ns += clock::monotonic() - started;
        process::debug(format_args!(
            "a window took {} µs to open and close",
            self.stall_ns / 1000
        ));
        if NEXT_WINDOW_NS.load(Relaxed) == 0 {
            // Only the first window takes much longer to open than to close.
            self.stall_ns = 2 * (clock::monotonic() - started);
        }
        NEXT_WINDOW_NS.fetch_max(self.since_ns.saturating_add(self.interval_ns()), Relaxed);
        Ok(())
    }

    /// From one window to the next.
    fn interval_ns(&self) -> u64 {
        let affordable = |budget| (self.stall_ns as f64 / (budget * BUDGET_SHARE)) as u64;
        let asked_ns = self.windows.map_or(u64::MAX, |(_, period_ns)| period_ns);
        control::budget().map_or(0, affordable).max(asked_ns)
    }

    fn disable(&mut self, tools: &Tools) -> Outcome {
        let Some(lent) = self.lent.take().map(std::mem::ManuallyDrop::new) else {
            return Ok(());
        };
        // SAFETY: the context is alive, and after the call CUPTI's threads are gone.
        unsafe {
            call!(
                tools,
                self.api.disable,
                Disable {
                    context: self.context.handle()
                }
            )?;
            let lent = std::mem::ManuallyDrop::into_inner(lent);
            self.send(
                &lent,
                &mut Observations::new(tools, self.context, self.since_ns, clock::now()),
            );
        }
        Ok(())
    }
}

impl Engine for Sampler {
    fn is_due(&self) -> bool {
        let passed = clock::now().saturating_sub(self.since_ns);
        match self.windows {
            None => passed >= COLLECT_NS,
            Some((window_ns, _)) if self.is_sampling => passed >= window_ns,
            Some(_) => self.lent.is_some(),
        }
    }

    fn is_spent(&self) -> bool {
        self.lent.is_none() && is_window_due()
    }

    fn poll(&mut self, tools: &Tools) -> Outcome {
        match (self.is_due(), self.is_sampling) {
            (false, _) => Ok(()),
            (true, true) => self.collect(tools),
            (true, false) => tools.inside(self.context, || self.open_window(tools)),
        }
    }

    fn collect(&mut self, tools: &Tools) -> Outcome {
        tools.inside(self.context, || match self.windows {
            None => self.read(tools),
            Some(_) if self.is_sampling => self.close_window(tools),
            Some(_) => Ok(()),
        })
    }

    /// CUPTI holds the latest samples back until it is disabled.
    fn finish(&mut self, tools: &Tools) -> Outcome {
        self.close(tools)
    }

    fn close(&mut self, tools: &Tools) -> Outcome {
        let collected = self.collect(tools);
        self.disable(tools).and(collected)
    }
}
