//! Forks, execs, mappings and exits, and the kernel's records of them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use gpufl_abi::text_field;
use gpufl_stacks::MapRecord;
use perf_event_open_sys::bindings::{
    PERF_RECORD_COMM, PERF_RECORD_EXIT, PERF_RECORD_FORK, PERF_RECORD_LOST,
    PERF_RECORD_MISC_COMM_EXEC, PERF_RECORD_MMAP2,
};

use super::shared_ring::SharedRing;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sideband {
    pub time: u64,
    /// Zero for a process outside our PID namespace.
    pub pid: u32,
    pub change: Change,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Forked {
        parent: u32,
    },
    ThreadStarted {
        tid: u32,
    },
    ThreadExited {
        tid: u32,
    },
    Exec {
        name: String,
    },
    Mapped(MapRecord),
    /// Its shim has opened a channel.
    Connected {
        name: String,
        ring: Arc<SharedRing>,
    },
    Disconnected,
    /// The buffer overflowed.
    Lost {
        count: u64,
    },
}

/// Parses the body of a record, which ends with its time.
pub(super) fn parse(kind: u32, misc: u16, body: &[u8]) -> Option<Sideband> {
    let (body, time) = body.split_last_chunk()?;
    let u32_at = |at: usize| Some(u32::from_ne_bytes(*body.get(at..)?.first_chunk()?));
    let u64_at = |at: usize| Some(u64::from_ne_bytes(*body.get(at..)?.first_chunk()?));
    let mut pid = u32_at(0)?;
    let change = match kind {
        PERF_RECORD_FORK if u32_at(8)? == pid => Change::Forked { parent: u32_at(4)? },
        PERF_RECORD_FORK => Change::ThreadStarted { tid: u32_at(8)? },
        PERF_RECORD_EXIT => Change::ThreadExited { tid: u32_at(8)? },
        PERF_RECORD_COMM if u32::from(misc) & PERF_RECORD_MISC_COMM_EXEC != 0 => Change::Exec {
            name: String::from_utf8_lossy(text_field(body.get(8..)?)).into_owned(),
        },
        PERF_RECORD_MMAP2 => {
            let mut record = MapRecord {
                start: u64_at(8)?,
                end: u64_at(8)?.saturating_add(u64_at(16)?),
                offset: u64_at(24)?,
                device: (u32_at(32)?, u32_at(36)?),
                inode: u64_at(40)?,
                generation: u64_at(48)?,
                path: OsStr::from_bytes(text_field(body.get(64..)?)).into(),
            };
            // Anonymous memory has its address here.
            if record.inode == 0 {
                record.offset = 0;
            }
            Change::Mapped(record)
        }
        PERF_RECORD_LOST => {
            pid = 0;
            Change::Lost { count: u64_at(8)? }
        }
        _ => return None,
    };
    Some(Sideband {
        time: u64::from_ne_bytes(*time),
        pid,
        change,
    })
}
