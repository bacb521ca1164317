//! Takes in what shims write to their [channels](gpufl_abi::channel), where there is no eBPF.

mod connection;

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use gpufl_abi::channel::Address;
use gpufl_abi::ring::PAGE_BYTES;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use tempfile::TempDir;

use self::connection::Connection;
use super::round::{Drained, ROUND_BYTES};
use crate::{descriptors, memory};

/// No shim can wake us, so this is the longest that a new stack waits to be taught.
const LOOK_MS: u16 = 2;
const FLAGS: SockFlag = SockFlag::SOCK_CLOEXEC.union(SockFlag::SOCK_NONBLOCK);

/// A socket in a folder that no other user can enter, and the shims that have connected to it.
pub struct Channels {
    listener: OwnedFd,
    _folder: TempDir,
    address: String,
    wakeups: Epoll,
    /// Whether a socket may have news.
    is_woken: bool,
    connections: Vec<Connection>,
}

impl Channels {
    pub fn listen(sample_period_ns: u64) -> anyhow::Result<Self> {
        memory::use_only_files();
        let listener = socket::socket(AddressFamily::Unix, SockType::SeqPacket, FLAGS, None)?;
        let bind = |parent: &Path| {
            let private = Permissions::from_mode(0o700);
            let mut builder = tempfile::Builder::new();
            let folder = (builder.prefix("gpufl-").permissions(private)).tempdir_in(parent)?;
            let path = fs::canonicalize(&folder)?.join("channel");
            let socket = path.to_str().context("its name is not UTF-8")?;
            socket::bind(listener.as_raw_fd(), &UnixAddr::new(socket)?)?;
            let address = Address {
                sample_period_ns,
                socket,
            };
            anyhow::Ok((folder, address.to_string()))
        };
        // A socket's path is short, and not every file system can hold one.
        let elsewhere = ["/tmp", "/var/tmp", "/dev/shm"].map(PathBuf::from);
        let (folder, address) = bind(&std::env::temp_dir())
            .or_else(|error| elsewhere.iter().find_map(|it| bind(it).ok()).ok_or(error))
            .context(
                "found no place for a socket; set TMPDIR to a local folder with a short path",
            )?;
        socket::listen(&listener, Backlog::MAXALLOWABLE)?;
        let wakeups = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        wakeups.add(&listener, on_change())?;
        Ok(Self {
            listener,
            _folder: folder,
            address,
            wakeups,
            is_woken: true,
            connections: Vec::new(),
        })
    }

    /// What a shim needs to connect.
    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn wait(&mut self, timeout_ms: u16) {
        let step = match self.connections.is_empty() {
            true => timeout_ms,
            false => LOOK_MS.min(timeout_ms),
        };
        let has_news = |connection: &Connection| connection.unread() >= PAGE_BYTES as u64;
        for _ in 0..timeout_ms / step {
            self.is_woken |= self.wakeups.wait(&mut [EpollEvent::empty(); 64], step) != Ok(0);
            if self.is_woken || self.connections.iter().any(has_news) {
                return;
            }
        }
    }

    /// With `is_full` the rings are left alone, and the shims count what they cannot take.
    pub fn drain(&mut self, is_full: bool) -> Drained {
        let mut drained = Drained::default();
        while descriptors::has_room_for_probes()
            && let Ok(socket) = self.accept()
        {
            self.connections.extend(Connection::new(socket));
        }
        // A process's old connection comes before its new one, and must be finished first.
        let (is_woken, mut unfinished) = (std::mem::take(&mut self.is_woken), Vec::new());
        let share = (ROUND_BYTES / self.connections.len().max(1)).max(ROUND_BYTES / 16);
        self.connections.retain_mut(|connection| {
            if is_woken {
                connection.check_socket();
            }
            let must_wait = is_full || unfinished.contains(&connection.pid);
            let unread_since = match must_wait {
                true => Some(0),
                false => connection.drain(share, &mut drained),
            };
            if let Some(time) = unread_since {
                drained.leave_unread(time);
                unfinished.push(connection.pid);
            }
            unread_since.is_some() || !connection.finish(&mut drained)
        });
        // Room that a round does not use would count against the backlog.
        drained.calls.0.shrink_to_fit();
        drained
    }

    fn accept(&self) -> io::Result<OwnedFd> {
        let socket = socket::accept4(&self.listener, FLAGS)?;
        self.wakeups.add(&socket, on_change())?;
        Ok(socket)
    }
}

fn on_change() -> EpollEvent {
    EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0)
}
