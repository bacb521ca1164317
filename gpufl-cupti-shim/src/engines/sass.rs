//! SASS metrics. CUPTI patches each kernel that runs while they are enabled, so they are switched at
//! the launches where the selection changes.

use std::collections::BTreeMap;
use std::ffi::CStr;

use cupti_sys::engines::sass::{
    self as sys, Config, Configure, Count, Data, Disable, Enable, FindMetric, Flush, Sass,
    Unconfigure, Value,
};
use gpufl_abi::engine::SassCounts;

use super::engine::{Engine, Launch};
use super::observations::Observations;
use super::tools::{self, Context, Outcome, Tools, call};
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
    fn read(&self, tools: &Tools, since_ns: u64) -> Outcome {
        let (context, now) = (self.context.handle(), clock::now());
        let mut out = Observations::new(tools, self.context, since_ns, now);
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
        let mut values = vec![
            Value {
                metric: 0,
                value: 0
            };
            instructions * each
        ];
        // SAFETY: zeroes are valid.
        let empty = Data {
            size: size_of::<Data>(),
            ..unsafe { std::mem::zeroed() }
        };
        let mut records: Vec<_> = values
            .chunks_mut(each)
            .map(|room| Data {
                values: room.as_mut_ptr(),
                ..empty
            })
            .collect();
        let data = records.as_mut_ptr();
        // SAFETY: the arrays have the sizes that CUPTI asked for.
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

        // An instruction has a record for each metric.
        let mut sums = BTreeMap::<_, [u64; METRICS.len()]>::new();
        for (record, values) in records.iter().zip(values.chunks(each)) {
            // SAFETY: the name is a C string until it is freed below.
            let place = (
                record.cubin,
                unsafe { tools::text(record.function) },
                record.offset,
            );
            for Value { metric, value } in values.iter().filter(|value| value.value != 0) {
                if let Some(index) = self.ids.iter().position(|id| id == metric) {
                    sums.entry(place).or_default()[index] += value;
                }
            }
        }
        for ((cubin, name, offset), [executed, thread_executed, sectors, ideal_sectors]) in sums {
            out.add(cubin.into(), name, offset, |batch, instruction| {
                let counts = SassCounts {
                    instruction,
                    executed,
                    thread_executed,
                    sectors,
                    ideal_sectors,
                };
                batch.event(&counts, b"")
            });
        }
        for record in records {
            // SAFETY: each record has a name of its own, which is the caller's to free.
            unsafe { libc::free(record.function.cast_mut().cast()) };
        }
        Ok(())
    }

    /// A kernel whose counts were read is not counted again until it is patched anew, so every reading
    /// ends here.
    fn disable(&mut self, tools: &Tools) -> Outcome {
        let Some(since_ns) = self.since_ns.take() else {
            return Ok(());
        };
        let read = self.read(tools, since_ns);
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
        if (self.since_ns)
            .is_some_and(|since_ns| !launch.is_selected || clock::now() >= since_ns + COLLECT_NS)
        {
            // Reading must not race with the kernels that add to the counts.
            tools.synchronize();
            self.disable(tools)?;
        }
        if self.since_ns.is_none() && launch.is_selected {
            let context = self.context.handle();
            // SAFETY: the context is alive.
            unsafe { call!(tools, self.api.enable, Enable { context, lazily: 1 }) }?;
            self.since_ns = Some(clock::now());
        }
        Ok(())
    }

    /// A kernel that is running during a flush would lose its times.
    fn settle(&mut self, tools: &Tools) {
        tools.inside(self.context, || tools.synchronize());
    }

    fn collect(&mut self, tools: &Tools) -> Outcome {
        tools.inside(self.context, || self.disable(tools))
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
