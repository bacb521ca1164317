//! Where the probes on PyTorch's allocator and operators go.

use gpufl_abi::call::Kind;
use gpufl_abi::maps::{Cookie, Signature};
use gpufl_stacks::ObjectFile;
use usdt::attach::Site;

use super::plan::{Hook, Plan, Purpose};
use crate::arch;
use crate::operators::OPERATORS;

const REPORT_BLOCK: &str = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE";
const REPORT_OUT_OF_MEMORY: &str = "_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE";

impl Plan {
    pub fn blocks(libc10: &ObjectFile) -> Self {
        allocator(libc10, Purpose::Blocks, REPORT_BLOCK, Kind::Block)
    }

    pub fn out_of_memory(libc10: &ObjectFile) -> Self {
        let (purpose, kind) = (Purpose::OutOfMemory, Kind::OutOfMemory);
        allocator(libc10, purpose, REPORT_OUT_OF_MEMORY, kind)
    }

    pub fn operators(libtorch: &ObjectFile) -> Self {
        let sites = (0..).zip(OPERATORS).filter_map(|(index, operator)| {
            let cookie = bytemuck::cast(operator.cookie(index));
            entry(libtorch, &operator.symbol(), cookie)
        });
        Self {
            purpose: Purpose::Operators,
            hooks: vec![(Hook::OperatorEntry, sites.collect())],
        }
    }
}

fn allocator(libc10: &ObjectFile, purpose: Purpose, symbol: &str, kind: Kind) -> Plan {
    let cookie = Cookie {
        kind: kind as u8,
        signature: Signature::Allocator as u8,
        ..Cookie::default()
    };
    let sites = Vec::from_iter(entry(libc10, symbol, bytemuck::cast(cookie)));
    Plan {
        purpose,
        hooks: vec![(Hook::SymbolEntry, sites)],
    }
}

fn entry(library: &ObjectFile, symbol: &str, cookie: u64) -> Option<Site> {
    let offset = library.dynamic_symbol(symbol)?.offset?;
    let mut code = [0; 16];
    library.read_at(offset, &mut code).ok()?;
    Some(Site {
        offset: offset + arch::cheapest_entry(&code) as u64,
        semaphore_offset: None,
        cookie,
    })
}
