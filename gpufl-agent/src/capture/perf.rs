//! Perf events that report forks, execs, mappings and exits, and drive the CPU sampler.

use std::fs::File;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Context;
use nix::errno::Errno;
use nix::sys::mman::{self, MapFlags, ProtFlags};
use perf_event_open_sys::bindings::{
    self as perf, perf_event_attr, perf_event_header, perf_event_mmap_page,
};
use perf_event_open_sys::{ioctls, perf_event_open};

use super::sideband::{self, Sideband};
use crate::{descriptors, procfs};

/// The buffers of all CPUs together aim at this size.
const TOTAL_BYTES: usize = 2 << 20;
const MIN_BUFFER_BYTES: usize = 32 << 10;
/// Past this many events, one for each thread on each CPU, watching the whole host is cheaper.
const MAX_THREAD_EVENTS: u64 = 4096;

/// Whose events to watch.
#[derive(Clone, Debug)]
pub enum Watch {
    /// The next program that the calling thread starts, and its descendants. Later ones may be missed:
    /// the kernel can swap a parent's events for its child's, whose exec then uses up `enable_on_exec`.
    Children,
    /// These processes and their descendants.
    Processes(Vec<u32>),
    /// The folder of a version 2 control group.
    Cgroup(PathBuf),
    Host,
}

pub struct PerfEvents {
    /// One for each CPU.
    buffers: Vec<Buffer>,
    /// Further events, which write to those buffers.
    others: Vec<OwnedFd>,
}

impl PerfEvents {
    /// With a sampler, its program runs after each period of CPU time, in nanoseconds.
    pub fn open(watch: &Watch, sampler: Option<(BorrowedFd<'_>, u64)>) -> anyhow::Result<Self> {
        let cpus = aya::util::online_cpus()
            .map_err(|(path, error)| anyhow::Error::new(error).context(path))?;
        let mut attributes = attributes(sampler.map(|(_, period)| period));
        let cgroup: File;
        let (targets, flags) = match watch {
            Watch::Children => {
                attributes.set_inherit(1);
                attributes.set_disabled(1);
                attributes.set_enable_on_exec(1);
                (vec![0], 0)
            }
            Watch::Processes(pids) => {
                attributes.set_inherit(1);
                let is_descendant =
                    |&pid: &u32| procfs::lineage(pid).any(|(ancestor, _)| pids.contains(&ancestor));
                let threads: Vec<_> = procfs::processes()
                    .into_iter()
                    .filter(is_descendant)
                    .flat_map(procfs::threads)
                    .map(|tid| tid as i32)
                    .collect();
                let most = MAX_THREAD_EVENTS.min(descriptors::limit() / 4);
                if (threads.len() * cpus.len()) as u64 > most {
                    return Self::open(&Watch::Host, sampler);
                }
                (threads, 0)
            }
            Watch::Cgroup(folder) => {
                cgroup = File::open(folder)?;
                (vec![cgroup.as_raw_fd()], perf::PERF_FLAG_PID_CGROUP)
            }
            Watch::Host => (vec![-1], 0),
        };

        let bytes = (TOTAL_BYTES / cpus.len())
            .next_power_of_two()
            .max(MIN_BUFFER_BYTES)
            .max(page_bytes());
        let mut events = Self {
            buffers: Vec::new(),
            others: Vec::new(),
        };
        for cpu in cpus {
            let mut first: Option<Buffer> = None;
            for &target in &targets {
                let event = match open_event(&mut attributes, target, cpu, flags) {
                    Ok(event) => event,
                    Err(Errno::ESRCH) => continue,
                    // The kernel lacks the controller, or a version 1 hierarchy holds it.
                    Err(_) if flags != 0 => return Self::open(&Watch::Host, sampler),
                    Err(error) => {
                        return Err(error).context(
                            "cannot open a perf event; in a container, allow perf_event_open",
                        );
                    }
                };
                if let Some((program, _)) = sampler {
                    // SAFETY: both descriptors are open.
                    Errno::result(unsafe {
                        ioctls::SET_BPF(event.as_raw_fd(), program.as_raw_fd() as u32)
                    })?;
                }
                match &first {
                    None => {
                        first = Some(Buffer::map(event, bytes).context(
                            "cannot map a perf buffer; raise the limit on locked memory",
                        )?)
                    }
                    Some(buffer) => {
                        // SAFETY: both descriptors are open.
                        Errno::result(unsafe {
                            ioctls::SET_OUTPUT(event.as_raw_fd(), buffer.event.as_raw_fd())
                        })?;
                        events.others.push(event);
                    }
                }
            }
            events.buffers.extend(first);
        }
        Ok(events)
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.buffers.iter().map(|buffer| buffer.event.as_fd())
    }

    /// In order of time.
    ///
    /// A process can move between CPUs while they are read, so that a later record is found and an
    /// earlier one missed. Records from after the start are therefore left for the next call.
    pub(super) fn drain(&mut self) -> Vec<Sideband> {
        let (mut records, until) = (Vec::new(), crate::clock::now());
        for buffer in &mut self.buffers {
            buffer.drain(until, &mut records);
        }
        records.sort_by_key(|record| record.time);
        records
    }

    /// Whether records were left for the next call.
    pub(super) fn has_more(&self) -> bool {
        self.buffers.iter().any(|buffer| {
            let (head, tail) = buffer.positions();
            head.load(Ordering::Acquire) != tail.load(Ordering::Relaxed)
        })
    }
}

fn attributes(sample_period: Option<u64>) -> perf_event_attr {
    let mut attributes = perf_event_attr {
        type_: perf::PERF_TYPE_SOFTWARE,
        size: size_of::<perf_event_attr>() as u32,
        config: if sample_period.is_some() {
            perf::PERF_COUNT_SW_CPU_CLOCK
        } else {
            perf::PERF_COUNT_SW_DUMMY
        }
        .into(),
        sample_type: perf::PERF_SAMPLE_TIME.into(),
        clockid: libc::CLOCK_MONOTONIC,
        ..Default::default()
    };
    attributes.__bindgen_anon_1.sample_period = sample_period.unwrap_or(0);
    attributes.__bindgen_anon_2.wakeup_watermark = 1;
    attributes.set_watermark(1);
    attributes.set_use_clockid(1);
    attributes.set_sample_id_all(1);
    attributes.set_exclude_idle(1);
    attributes.set_mmap(1);
    attributes.set_mmap2(1);
    attributes.set_comm(1);
    attributes.set_comm_exec(1);
    attributes.set_task(1);
    attributes
}

fn open_event(
    attributes: &mut perf_event_attr,
    target: i32,
    cpu: u32,
    flags: u32,
) -> Result<OwnedFd, Errno> {
    // SAFETY: the attributes outlive the call, and nothing else owns the descriptor that it makes.
    unsafe {
        let descriptor = perf_event_open(
            attributes,
            target,
            cpu as i32,
            -1,
            (flags | perf::PERF_FLAG_FD_CLOEXEC).into(),
        );
        Errno::result(descriptor).map(|descriptor| OwnedFd::from_raw_fd(descriptor))
    }
}

/// It is 4, 16 or 64 KiB.
fn page_bytes() -> usize {
    // SAFETY: the call takes no pointers.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// An event, with its control page and the ring that follows.
struct Buffer {
    event: OwnedFd,
    control: NonNull<perf_event_mmap_page>,
    bytes: usize,
}

// SAFETY: the mapping belongs to the buffer, not to a thread.
unsafe impl Send for Buffer {}

impl Buffer {
    fn map(event: OwnedFd, bytes: usize) -> Result<Self, Errno> {
        let len = NonZeroUsize::new(page_bytes() + bytes).ok_or(Errno::EINVAL)?;
        // SAFETY: a new mapping overlaps nothing.
        let control = unsafe {
            mman::mmap(
                None,
                len,
                ProtFlags::PROT_READ | ProtFlags::PROT_WRITE,
                MapFlags::MAP_SHARED,
                &event,
                0,
            )
        }?;
        Ok(Self {
            event,
            control: control.cast(),
            bytes,
        })
    }

    /// How far the kernel has written, and how far we have read.
    fn positions(&self) -> (&AtomicU64, &AtomicU64) {
        let control = self.control.as_ptr();
        // SAFETY: the page is mapped while `self` lives, and the kernel treats both as atomics.
        unsafe {
            (
                AtomicU64::from_ptr(&raw mut (*control).data_head),
                AtomicU64::from_ptr(&raw mut (*control).data_tail),
            )
        }
    }

    /// Copies bytes that lie between the tail and the head.
    fn copy(&self, position: u64, len: usize, to: &mut Vec<u8>) {
        let start = position as usize % self.bytes;
        let before_wrap = len.min(self.bytes - start);
        to.clear();
        for (from, len) in [(start, before_wrap), (0, (len - before_wrap).min(start))] {
            // SAFETY: the range is inside the ring, and the kernel leaves it alone until the tail moves.
            to.extend(unsafe {
                std::slice::from_raw_parts(
                    self.control.cast::<u8>().as_ptr().add(page_bytes() + from),
                    len,
                )
            });
        }
    }

    fn drain(&mut self, until: u64, records: &mut Vec<Sideband>) {
        const HEADER: usize = size_of::<perf_event_header>();
        let (head, tail) = self.positions();
        let (end, mut position) = (head.load(Ordering::Acquire), tail.load(Ordering::Relaxed));
        let mut bytes = Vec::new();
        while position < end {
            self.copy(position, HEADER, &mut bytes);
            // SAFETY: there are `HEADER` bytes, and any bytes are a header.
            let header = unsafe { bytes.as_ptr().cast::<perf_event_header>().read_unaligned() };
            let size = usize::from(header.size).max(HEADER);
            self.copy(position + HEADER as u64, size - HEADER, &mut bytes);
            match sideband::parse(header.type_, header.misc, &bytes) {
                Some(record) if record.time > until => break,
                record => records.extend(record),
            }
            position += size as u64;
        }
        tail.store(position, Ordering::Release);
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and nothing refers to it any more.
        let _ = unsafe { mman::munmap(self.control.cast(), page_bytes() + self.bytes) };
    }
}
