//! Sends records about instructions that were observed in one stretch of time.

use gpufl_abi::engine::Instruction;

use super::cubins;
use super::tools::{Context, Tools};
use crate::batch::{Batch, Full};
use crate::driver;

pub struct Observations<'a> {
    tools: &'a Tools,
    batch: Batch,
    shared: Instruction,
    last_cubin: Option<u64>,
}

impl<'a> Observations<'a> {
    pub fn new(tools: &'a Tools, context: Context, start_ns: u64, end_ns: u64) -> Self {
        let shared = Instruction {
            start_ns,
            end_ns,
            device: context.device,
            ..Instruction::default()
        };
        Self {
            tools,
            batch: Batch::new(),
            shared,
            last_cubin: None,
        }
    }

    /// Has `write` add a record, if `--kernel` selects the function.
    pub fn add(
        &mut self,
        cubin: u64,
        function: &[u8],
        offset: u32,
        write: impl Fn(&mut Batch, Instruction) -> Result<(), Full>,
    ) {
        if !self.tools.filter.selects(function) {
            return;
        }
        if self.last_cubin.replace(cubin) != Some(cubin) {
            cubins::announce(self.tools, cubin, &mut self.batch);
        }
        let shared = self.shared;
        self.batch.add(|batch| {
            batch.device(shared.device, || driver::describe(shared.device))?;
            let function = batch.name_of(function)?;
            write(
                batch,
                Instruction {
                    cubin,
                    offset,
                    function,
                    ..shared
                },
            )
        });
    }
}

impl Drop for Observations<'_> {
    fn drop(&mut self) {
        self.batch.send();
    }
}
