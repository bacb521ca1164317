//! The maps. The agent sets the sizes of the rings and of the tree when it loads them.

use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, LruHashMap, RingBuf};
use gpufl_abi::maps::{CheckGroup, Config, Edge, EdgeKey, Process, SentKey, Thread, ThreadKey};
use gpufl_abi::python::Layout;
use gpufl_abi::ring::LossKey;

#[unsafe(no_mangle)]
// SAFETY: `Config` is plain integers.
pub static CONFIG: Config = unsafe { core::mem::zeroed() };

/// Reads one field of [`CONFIG`], which the compiler must not take for zero.
macro_rules! config {
    ($($field:ident).+) => {
        $crate::memory::volatile(&$crate::maps::CONFIG.$($field).+)
    };
}
pub(crate) use config;

#[map]
pub static CALLS: RingBuf = RingBuf::with_byte_size(1 << 20, 0);
#[map]
pub static ACTIVITY: RingBuf = RingBuf::with_byte_size(1 << 20, 0);

#[map]
pub static PROCESSES: HashMap<u32, Process> = HashMap::with_max_entries(8192, 0);
/// For a process that is not yet in [`PROCESSES`], by where its stack starts. A fork keeps that.
#[map]
pub static INTERPRETERS: LruHashMap<u64, Layout> = LruHashMap::with_max_entries(8192, 0);
#[map]
pub static EDGES: HashMap<EdgeKey, Edge> = HashMap::with_max_entries(1, 0);
#[map]
pub static CHECK_GROUPS: Array<CheckGroup> = Array::with_max_entries(1, 0);

#[map]
pub static THREADS: LruHashMap<ThreadKey, Thread> = LruHashMap::with_max_entries(16384, 0);
#[map]
pub static SENT: LruHashMap<SentKey, u8> = LruHashMap::with_max_entries(32768, 0);
/// For a thread and an address: the hash of the page that the agent keeps, and when it was sent.
#[map]
pub static KEPT_PAGES: LruHashMap<[u64; 2], [u64; 2]> = LruHashMap::with_max_entries(8192, 0);
/// For a stream or an event: the stream on which its graph capture began, and when.
#[map]
pub static CAPTURED: LruHashMap<u64, [u64; 2]> = LruHashMap::with_max_entries(8192, 0);
#[map]
pub static LOSSES: HashMap<LossKey, u64> = HashMap::with_max_entries(8192, 0);
/// For a process and a ring, named by its loss, or zero for stack pages: the period, and the
/// bytes added in it.
#[map]
pub static USAGE: LruHashMap<LossKey, [u64; 2]> = LruHashMap::with_max_entries(4096, 0);
