//! One process's channel. Linux says which process it is, and nothing that it writes is trusted.

use std::fs::File;
use std::io::IoSliceMut;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, bail};
use gpufl_abi::ring::{Content, Header, Loss};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{self, ControlMessageOwned, MsgFlags, sockopt};

use crate::capture::round::{Drained, Record, Records};
use crate::capture::shared_ring::SharedRing;
use crate::capture::sideband::{Change, Sideband};
use crate::clock;
use crate::memory::LentMemory;

pub struct Connection {
    pub pid: u32,
    socket: OwnedFd,
    ring: Option<Arc<SharedRing>>,
    _memory: Option<LentMemory>,
    /// When the process was found to have exited, or to have run another program.
    ended: Option<u64>,
}

impl Connection {
    /// It is `None` for another user's process, or one outside our PID namespace.
    pub fn new(socket: OwnedFd) -> Option<Self> {
        let peer = socket::getsockopt(&socket, sockopt::PeerCredentials).ok()?;
        let is_ours = peer.uid() == nix::unistd::geteuid().as_raw() && peer.pid() > 0;
        let mut new = is_ours.then(|| Self {
            pid: peer.pid() as u32,
            socket,
            ring: None,
            _memory: None,
            ended: None,
        })?;
        new.check_socket();
        Some(new)
    }

    pub fn unread(&self) -> u64 {
        self.ring.as_ref().map_or(0, |ring| ring.unread())
    }

    pub fn check_socket(&mut self) {
        let mut watched = [PollFd::new(self.socket.as_fd(), PollFlags::empty())];
        if poll(&mut watched, 0u8) == Ok(1) {
            self.ended.get_or_insert_with(clock::now);
        }
    }

    /// The program's name, once the greeting has come.
    fn take_greeting(&mut self) -> anyhow::Result<Option<String>> {
        let (mut text, mut space) = ([0; 256], nix::cmsg_space!([i32; 2]));
        let mut parts = [IoSliceMut::new(&mut text)];
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let message = match socket::recvmsg::<()>(
            self.socket.as_raw_fd(),
            &mut parts,
            Some(&mut space),
            flags,
        ) {
            Err(Errno::EAGAIN) => return Ok(None),
            other => other?,
        };
        let mut files = Vec::new();
        for part in message.cmsgs()? {
            if let ControlMessageOwned::ScmRights(new) = part {
                // SAFETY: the descriptors are new.
                files.extend(new.into_iter().map(|it| unsafe { File::from_raw_fd(it) }));
            }
        }
        let (len, mut files) = (message.bytes, files.into_iter());
        let text = String::from_utf8_lossy(&text[..len]);
        let Some(ring) = files.next() else {
            bail!("it cannot share memory ({text:?}). Check its `ulimit -f`, `-n` and `-v`");
        };
        self.ring = Some(Arc::new(
            SharedRing::map(&ring).context("cannot map its channel")?,
        ));
        self._memory = files.next().map(|file| LentMemory::new(self.pid, file));
        Ok(Some(text.strip_suffix('\n').unwrap_or(&text).into()))
    }

    /// Takes about `bytes`. If there may be more, returns the time of the last record that was taken.
    pub fn drain(&mut self, bytes: usize, to: &mut Drained) -> Option<u64> {
        let pid = self.pid;
        if self.ring.is_none() {
            match self.take_greeting() {
                Ok(name) => to
                    .sideband
                    .extend(name.zip(self.ring.clone()).map(|(name, ring)| {
                        let (time, change) = (
                            ring.since_ns.load(Relaxed),
                            Change::Connected { name, ring },
                        );
                        Sideband { time, pid, change }
                    })),
                Err(error) => {
                    tracing::warn!("process {pid} is not recorded: {error:#}");
                    to.refused += 1;
                    self.ended = Some(0);
                }
            }
        }
        let ring = self.ring.as_ref()?;
        let (end, mut copy, mut taken, mut time) = (self.ended.is_some(), Vec::new(), 0, 0);
        while taken < bytes && ring.read(end, |record| record.clone_into(&mut copy)) {
            taken += copy.len().max(1);
            match add(pid, &mut copy, to) {
                Some(sent) => time = sent,
                None if copy.is_empty() => {}
                None => ring.count_loss(Loss::Malformed, 1),
            }
            copy.clear();
        }
        to.losses.extend(
            ring.take_losses()
                .map(|(reason, count)| (pid, reason, count.min(u32::MAX.into()))),
        );
        (taken >= bytes).then_some(time)
    }

    /// Reports the end of a connection that has been drained, and returns whether it has one.
    pub fn finish(&self, to: &mut Drained) -> bool {
        if let Some(time) = self.ended.filter(|_| self.ring.is_some()) {
            let (pid, change) = (self.pid, Change::Disconnected);
            to.sideband.push(Sideband { time, pid, change });
        }
        self.ended.is_some()
    }
}

/// Returns the record's time, or `None` if it is malformed.
fn add(pid: u32, record: &mut [u8], to: &mut Drained) -> Option<u64> {
    let start = record.get_mut(..size_of::<Header>())?;
    let header = Header {
        pid,
        ..bytemuck::pod_read_unaligned(start)
    };
    start.copy_from_slice(bytemuck::bytes_of(&header));
    match Records::split(record)
        .filter(|&(_, len)| len == record.len())?
        .0
    {
        Record::Blob(_, line) if header.content == Content::Mapping as u32 => {
            let (time, change) = (
                header.time_ns,
                Change::Mapped(gpufl_stacks::parse_maps(line).next()?),
            );
            to.sideband.push(Sideband { time, pid, change });
        }
        _ => to.calls.0.extend(&*record),
    }
    Some(header.time_ns)
}

impl Drop for Connection {
    /// Only a shim that has started CUDA has a thread to watch its socket.
    fn drop(&mut self) {
        self.ring
            .iter()
            .for_each(|it| it.is_closed.store(1, Relaxed));
    }
}
