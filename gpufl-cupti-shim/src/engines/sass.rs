//! SASS metrics. CUPTI patches each kernel that runs while they are enabled, so they are switched at
//! the launches where the selection changes.

use std::ffi::CStr;

use cupti_sys::engines::sass::{
    self as sys, Config, Configure, Count, Data, Disable, Enable, FindMetric, Flush, Sass,
    Unconfigure, Value,
};
use gpufl_abi::engine::SassCounts;

use super::tools::{self, Context, Observations, Outcome, Tools, call};
use super::{Engine, Launch};
use crate::{clock, process};

/// In the order of [`SassCounts`]' fields.
const METRICS: [&CStr; 4] = [
    c"smsp__sass_inst_executed",
    c"smsp__sass_thread_inst_executed",
    c"smsp__sass_sectors_mem_global",
    c"smsp__sass_sectors_mem_global_ideal",
];
const COLLECT_NS: u64 = 2 * clock::SECOND;

struct Patcher {
    api: Sass,
    context: Context,
    ids: [u64; METRICS.len()],
    /// Since when counts have not been collected, while it is enabled.
    since_ns: Option<u64>,
}

pub fn open(tools: &Tools, context: Context) -> Outcome<Box<dyn Engine>> {
    let mut ids = [0; METRICS.len()];
    // SAFETY: the table is CUPTI's, the names are C strings, and `count` is the array's length.
    unsafe {
        let api = tools::functions(tools.client, Sass::resolve)?;
        let chip = tools.chip(context)?;
        for (id, name) in ids.iter_mut().zip(METRICS) {
            let found = call!(
                tools,
                api.find_metric,
                FindMetric {
                    chip,
                    name: name.as_ptr()
                }
            );
            *id = found
                .map_err(|trouble| format!("{}: {trouble}", name.to_string_lossy()))?
                .metric
                .id;
        }
        let mut configs = ids.map(|metric| Config {
            metric,
            granularity: sys::PER_GPU,
        });
        call!(
            tools,
            api.configure,
            Configure {
                count: configs.len(),
                configs: configs.as_mut_ptr(),
                device: context.device
            }
        )?;
        Ok(Box::new(Patcher {
            api,
            context,
            ids,
            since_ns: None,
        }))
    }
}

impl Patcher {
    /// The context must be current.
    fn read(&mut self, tools: &Tools) -> Outcome {
        let Some(since_ns) = &mut self.since_ns else {
            return Ok(());
        };
        let (context, now) = (self.context.handle(), clock::now());
        let mut out = Observations::new(tools, self.context, std::mem::replace(since_ns, now), now);
        // SAFETY: the context is alive.
        let Count {
            instructions,
            values: each,
            ..
        } = unsafe { call!(tools, self.api.count, Count { context }) }?;
        process::debug(format_args!("{instructions} SASS records of {each} values"));
        if instructions == 0 || each == 0 {
            return Ok(());
        }
        let room = each * METRICS.len();
        let mut values = vec![
            Value {
                metric: 0,
                value: 0
            };
            instructions * room
        ];
        // SAFETY: zeroes are valid.
        let empty = Data {
            size: size_of::<Data>(),
            ..unsafe { std::mem::zeroed() }
        };
        let mut records: Vec<_> = values
            .chunks_mut(room)
            .map(|room| Data {
                values: room.as_mut_ptr(),
                ..empty
            })
            .collect();
        let data = records.as_mut_ptr();
        // SAFETY: the arrays have at least the sizes that CUPTI asked for.
        unsafe {
            call!(
                tools,
                self.api.flush,
                Flush {
                    context,
                    instructions,
                    values: each,
                    data
                }
            )
        }?;
        for (record, values) in records.iter().zip(values.chunks(room)).take(6) {
            process::debug(format_args!(
                "TEMP {:?} {record:?} {:?}",
                self.ids,
                values
                    .iter()
                    .map(|v| (v.metric, v.value))
                    .collect::<Vec<_>>()
            ));
        }
        for (record, values) in records.iter().zip(values.chunks(room)) {
            let sum = |id| {
                let own = values.iter().filter(|value| value.metric == id);
                own.map(|value| value.value).sum()
            };
            let sums @ [executed, thread_executed, sectors, ideal_sectors] = self.ids.map(sum);
            // SAFETY: each record has a name of its own, which is the caller's to free.
            unsafe {
                if sums != [0; METRICS.len()] {
                    let name = tools::text(record.function);
                    out.add(
                        record.cubin.into(),
                        name,
                        record.offset,
                        |batch, instruction| {
                            let counts = SassCounts {
                                instruction,
                                executed,
                                thread_executed,
                                sectors,
                                ideal_sectors,
                            };
                            batch.event(&counts, b"")
                        },
                    );
                }
                libc::free(record.function.cast_mut().cast());
            }
        }
        Ok(())
    }

    fn disable(&mut self, tools: &Tools) -> Outcome {
        if self.since_ns.is_none() {
            return Ok(());
        }
        let read = self.read(tools);
        self.since_ns = None;
        // SAFETY: the context is alive.
        read.and(
            unsafe {
                call!(
                    tools,
                    self.api.disable,
                    Disable {
                        context: self.context.handle()
                    }
                )
            }
            .map(drop),
        )
    }
}

impl Engine for Patcher {
    fn before_launch(&mut self, tools: &Tools, launch: &Launch) -> Outcome {
        match self.since_ns {
            None if launch.is_selected => {
                // SAFETY: the context is alive.
                unsafe {
                    call!(
                        tools,
                        self.api.enable,
                        Enable {
                            context: self.context.handle(),
                            lazily: 1
                        }
                    )
                }?;
                self.since_ns = Some(clock::now());
                Ok(())
            }
            Some(since_ns) if !launch.is_selected || clock::now() >= since_ns + COLLECT_NS => {
                // Reading clears the counts, and must not race with the kernels that add to them.
                tools.synchronize();
                if launch.is_selected {
                    self.read(tools)
                } else {
                    self.disable(tools)
                }
            }
            _ => Ok(()),
        }
    }

    /// A kernel that is running during a flush would lose its times.
    fn settle(&mut self, tools: &Tools) {
        tools.inside(self.context, || tools.synchronize());
    }

    fn collect(&mut self, tools: &Tools) -> Outcome {
        tools.inside(self.context, || self.read(tools))
    }

    fn close(&mut self, tools: &Tools) -> Outcome {
        tools.inside(self.context, || {
            let disabled = self.disable(tools);
            // SAFETY: the block holds no pointer.
            disabled.and(
                unsafe {
                    call!(
                        tools,
                        self.api.unconfigure,
                        Unconfigure {
                            device: self.context.device
                        }
                    )
                }
                .map(drop),
            )
        })
    }
}
