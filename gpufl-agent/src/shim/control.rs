//! The control block of a shim in a live process.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use gpufl_abi::channel::Address;
use gpufl_abi::control::{Control, MAGIC, SECTION, Tracing};
use gpufl_abi::engine::EngineSettings;
use gpufl_abi::recognition::{Inbox, Pattern, key_slot};
use gpufl_stacks::{AddressSpace, FileCache, Mapping, ObjectFile};

use crate::{memory, procfs, watchdog};

/// Where a process has its control block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ControlAddress {
    pub pid: u32,
    pub(super) address: u64,
}

impl ControlAddress {
    /// Given the mapping of the shim's code.
    pub fn new(pid: u32, mapping: &Mapping, object: &ObjectFile) -> Option<Self> {
        let text = object.section(".text")?;
        let loaded_text = mapping
            .start
            .wrapping_add(text.offset.wrapping_sub(mapping.offset));
        Some(Self {
            pid,
            address: loaded_text
                .wrapping_sub(text.address)
                .wrapping_add(object.section(SECTION)?.address),
        })
    }

    /// Those of every shim that the process has loaded.
    pub fn find(pid: u32) -> io::Result<Vec<Self>> {
        let find = move || {
            let mut space = AddressSpace::new(procfs::live_task(pid), &FileCache::new());
            space.read_proc_maps(0)?;
            Ok(space
                .mappings(0)
                .filter_map(|mapping| Self::new(pid, mapping, &*space.open(mapping)?))
                .collect())
        };
        watchdog::run(pid, find).unwrap_or(Err(io::ErrorKind::TimedOut.into()))
    }

    /// The descriptor stays with this program, even if the process execs or its pid is reused.
    pub fn open(self) -> io::Result<LiveShim> {
        self.open_through(self.pid)
            .or_else(|_| self.open_through(procfs::live_task(self.pid)))
    }

    fn open_through(self, task: u32) -> io::Result<LiveShim> {
        let memory = memory::open(task)?;
        let shim = LiveShim {
            pid: self.pid,
            memory,
            address: self.address,
        };
        shim.read()?;
        Ok(shim)
    }
}

pub struct LiveShim {
    pub pid: u32,
    memory: Arc<File>,
    address: u64,
}

impl LiveShim {
    pub fn read(&self) -> io::Result<Control> {
        let mut control = Control::default();
        self.memory
            .read_exact_at(bytemuck::bytes_of_mut(&mut control), self.address)?;
        // What the shim did before it wrote this is then seen too.
        fence(Ordering::Acquire);
        if control.magic != MAGIC || control.version != gpufl_abi::VERSION {
            return Err(io::Error::other(
                "its shim is of another version. Restart it with the one from `gpufl env`",
            ));
        }
        Ok(control)
    }

    /// The state, and the shim's explanation of it.
    pub fn status(&self) -> io::Result<(Option<Tracing>, String)> {
        // One read may take the words in any order, and the detail must not be older than the state.
        let (tracing, status) = (self.read()?.status.tracing, self.read()?.status);
        Ok((
            Tracing::from_raw(tracing),
            String::from_utf8_lossy(gpufl_abi::text_field(&status.detail)).into_owned(),
        ))
    }

    fn write(&self, offset: usize, value: u64) -> io::Result<()> {
        self.memory
            .write_all_at(&value.to_ne_bytes(), self.address + offset as u64)
    }

    /// Until a time in UTC. Zero resumes.
    pub fn pause_until(&self, unix_ns: u64) -> io::Result<()> {
        self.write(offset_of!(Control, requests.paused_until_ns), unix_ns)
    }

    /// In millionths of the job's run time.
    pub(super) fn set_budget(&self, ppm: u64) -> io::Result<()> {
        self.write(offset_of!(Control, requests.budget_ppm), ppm)
    }

    /// Sets every budget aside until a time in UTC.
    pub(super) fn stay_exact_until(&self, unix_ns: u64) -> io::Result<()> {
        self.write(offset_of!(Control, requests.exact_until_ns), unix_ns)
    }

    /// Writes a pattern to the inbox, for the epoch that holds now.
    pub(super) fn teach(&self, mut pattern: Pattern) -> io::Result<()> {
        pattern.epoch = self.read()?.requests.stack_epoch;
        pattern.checksum = pattern.digest();
        let offset = offset_of!(Inbox, patterns) + pattern.slot() * size_of::<Pattern>();
        self.write_inbox(offset, bytemuck::bytes_of(&pattern))
    }

    pub(super) fn confirm(&self, key: u64) -> io::Result<()> {
        let offset = offset_of!(Inbox, keys) + key_slot(key) * size_of::<u64>();
        self.write_inbox(offset, &key.to_ne_bytes())
    }

    fn write_inbox(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        match self.read()?.status.inbox {
            0 => Err(io::Error::other("its shim has not opened its inbox")),
            inbox => (self.memory).write_all_at(bytes, inbox.wrapping_add(offset as u64)),
        }
    }

    pub(super) fn forget_stacks(&self) -> io::Result<()> {
        // The time is a value that no agent has written before.
        self.write(
            offset_of!(Control, requests.stack_epoch),
            crate::clock::now(),
        )
    }

    pub(super) fn greet(&self) -> io::Result<()> {
        self.write(offset_of!(Control, requests.newcomer), crate::clock::now())
    }

    /// Has the shim connect to us, unless it has a recorder. The first byte goes last, so that it never
    /// sees a part of the address.
    pub fn offer_channel(&self, channel: &str) -> io::Result<()> {
        let taken = self.read()?.settings.channel;
        let taken = Address::parse(gpufl_abi::text_field(&taken));
        if let Some(taken) = taken.filter(|it| Path::new(it.socket).exists()) {
            let is_ours = taken.to_string() == channel;
            return is_ours
                .then_some(())
                .ok_or(io::Error::other("it is being recorded already"));
        }
        let address = self.address + offset_of!(Control, settings.channel) as u64;
        let text = [channel.as_bytes(), b"\0"].concat();
        let (first, rest) = text.split_at(1);
        self.memory.write_all_at(rest, address + 1)?;
        fence(Ordering::Release);
        self.memory.write_all_at(first, address)
    }

    /// The engine itself goes last, so that the shim never starts it with other settings.
    pub fn set_engine(&self, settings: &EngineSettings) -> io::Result<()> {
        let address = self.address + offset_of!(Control, settings.engine) as u64;
        let (engine, rest) = bytemuck::bytes_of(settings).split_at(size_of::<u32>());
        (self.memory).write_all_at(rest, address + engine.len() as u64)?;
        fence(Ordering::Release);
        self.memory.write_all_at(engine, address)
    }

    /// Asks for the shim's records, and waits until they are sent. Returns whether it traces.
    pub fn flush(self, timeout: Duration) -> bool {
        let tracing = |control: &Control| {
            matches!(
                Tracing::from_raw(control.status.tracing),
                Some(Tracing::Traced | Tracing::OutsideCapture)
            )
        };
        let asked = self.read().ok().filter(tracing).is_some_and(|control| {
            let next = control.requests.flush.wrapping_add(1);
            self.write(offset_of!(Control, requests.flush), next)
                .is_ok()
        });
        if asked {
            Self::wait(vec![self], timeout, |control| {
                !tracing(control) || control.status.flushed == control.requests.flush
            });
        }
        asked
    }

    /// Waits until each shim is `done` or gone, and returns those that are neither.
    pub fn wait(
        mut shims: Vec<Self>,
        timeout: Duration,
        done: impl Fn(&Control) -> bool,
    ) -> Vec<Self> {
        let start = Instant::now();
        loop {
            shims.retain(|shim| shim.read().is_ok_and(|control| !done(&control)));
            if shims.is_empty() || start.elapsed() > timeout {
                return shims;
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}
