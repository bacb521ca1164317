//! The connection to a recorder that has no eBPF. [`gpufl_abi::channel`] describes it.
//!
//! There are no locks here, since signal handlers and forked children use it too.

use std::fs::File;
use std::io::IoSlice;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};

use gpufl_abi::channel::{Address, RING_BYTES, Ring};
use gpufl_abi::ring::{Blob, Content, Event, Header, Loss, MAX_BLOB};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{self, MapFlags, MmapAdvise, ProtFlags};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::socket::{
    self, AddressFamily, ControlMessage, MsgFlags, SockFlag, SockType, UnixAddr, sockopt,
};

use crate::descriptor::Descriptor;
use crate::{clock, control, process, stacks, thread};

/// Copied stacks leave the rest of the ring to events and batches, which are far smaller.
const STACK_LIMIT: u64 = RING_BYTES / 4 * 3;
const LENGTH: std::num::NonZeroUsize = std::num::NonZeroUsize::new(size_of::<Ring>()).unwrap();
const READ_WRITE: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

static RING: AtomicPtr<Ring> = AtomicPtr::new(null_mut());
static SERIAL: AtomicU64 = AtomicU64::new(0);
static SAMPLE_PERIOD_NS: AtomicU64 = AtomicU64::new(0);
static SOCKET: Descriptor = Descriptor::none();
/// The process's `/proc/self/mem`, while a channel is open or a snapshot is taken. A thread with a seccomp filter reads its stacks from it.
pub static MEMORY: Descriptor = Descriptor::none();
static IS_CHANGING: AtomicBool = AtomicBool::new(false);
static WAS_FORKED: AtomicBool = AtomicBool::new(false);

/// An open channel.
#[derive(Clone, Copy)]
pub struct Channel {
    ring: &'static Ring,
    /// Tells it from the process's earlier channels. It is never zero.
    pub serial: u64,
}

#[inline(always)]
pub fn current() -> Option<Channel> {
    // SAFETY: a ring's addresses stay mapped for good.
    let ring = unsafe { RING.load(Acquire).as_ref() }?;
    let serial = SERIAL.load(Relaxed);
    (ring.is_closed.load(Relaxed) == 0).then_some(Channel { ring, serial })
}

/// Most forked children have nothing to say, so one connects only when this is first asked.
#[inline]
pub fn is_open() -> bool {
    if WAS_FORKED.load(Relaxed) && WAS_FORKED.swap(false, Relaxed) {
        follow();
    }
    current().is_some()
}

pub fn sample_period_ns() -> u64 {
    SAMPLE_PERIOD_NS.load(Relaxed)
}

impl Channel {
    /// For what the thread `tid` sends now.
    pub fn header(self, tid: u32) -> Header {
        Header {
            tid,
            generation: self.ring.generation.load(Relaxed),
            time_ns: clock::monotonic(),
            ..Header::default()
        }
    }

    pub fn send_event(self, event: &mut Event) {
        event.header.content = Content::Event as u32;
        if !self.ring.write(bytemuck::bytes_of(event), b"", RING_BYTES) {
            self.ring.count_loss(Loss::CallRingFull, 1);
        }
    }

    /// Returns whether there was room.
    pub fn send(
        self,
        header: Header,
        content: Content,
        key: u64,
        detail: u32,
        bytes: &[u8],
    ) -> bool {
        let mut blob = Blob {
            header,
            key,
            len: bytes.len() as u32,
            detail,
        };
        blob.header.content = content as u32;
        let limit = match content {
            Content::StackPage => STACK_LIMIT,
            _ => RING_BYTES,
        };
        self.ring.write(bytemuck::bytes_of(&blob), bytes, limit)
    }

    pub fn send_batch(self, bytes: &[u8], events: u32) {
        if !self.send(self.header(0), Content::Batch, 0, 0, bytes) {
            self.ring.count_loss(Loss::ActivityRingFull, events.into());
        }
    }
}

/// Closes a channel whose recorder has gone, and opens the one that the control block names.
pub fn follow() {
    if IS_CHANGING.swap(true, Acquire) {
        return;
    }
    let has_ended = || current().is_none() || SOCKET.get().is_none_or(has_hung_up);
    if !RING.load(Relaxed).is_null() && has_ended() {
        close();
    }
    if RING.load(Relaxed).is_null()
        && control::has_channel()
        && let Some(address) = Address::parse(gpufl_abi::text_field(&control::channel()))
    {
        match open(address) {
            // The recorder is behind, or the program is out of descriptors for now.
            Ok(()) | Err(Errno::EAGAIN | Errno::EMFILE) => {}
            Err(error) => {
                process::debug(format_args!("no recorder at {}: {error}", address.socket));
                control::set_channel(b"");
            }
        }
    }
    IS_CHANGING.store(false, Release);
}

/// Leaves the channel to the parent, after a fork.
pub fn forget() {
    // The child has no copy of the ring.
    WAS_FORKED.store(!RING.swap(null_mut(), Relaxed).is_null(), Relaxed);
    close();
    IS_CHANGING.store(false, Relaxed);
}

fn open(address: Address) -> nix::Result<()> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let socket = socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None)?;
    socket::connect(socket.as_raw_fd(), &UnixAddr::new(address.socket)?)?;
    // Once the recorder has gone, anybody could make a socket at its path.
    if socket::getsockopt(&socket, sockopt::PeerCredentials)?.uid()
        != nix::unistd::geteuid().as_raw()
    {
        return Err(Errno::EACCES);
    }
    let greet = |text: &str, files: &[i32]| {
        let (text, files) = (
            [IoSlice::new(text.as_bytes())],
            [ControlMessage::ScmRights(files)],
        );
        socket::sendmsg::<()>(
            socket.as_raw_fd(),
            &text,
            &files,
            MsgFlags::MSG_NOSIGNAL,
            None,
        )
    };
    let (file, ring) = new_ring().inspect_err(|error| _ = greet(error.desc(), &[]))?;
    // `/proc/self` has no memory once the main thread has ended. This file outlives the thread that opens it.
    let memory = File::options()
        .read(true)
        .write(true)
        .open("/proc/thread-self/mem");
    let files = [Ok(file.as_raw_fd()), memory.as_ref().map(File::as_raw_fd)];
    let name = std::fs::read_to_string("/proc/self/comm").unwrap_or("\n".into());
    greet(&name, &Vec::from_iter(files.into_iter().flatten())).inspect_err(|_| release(ring))?;
    SOCKET.set(socket);
    if let Ok(memory) = memory {
        MEMORY.set(memory.into());
    }
    SAMPLE_PERIOD_NS.store(address.sample_period_ns, Relaxed);
    // The ids of an earlier recorder would name the wrong stacks.
    control::begin_stack_epoch();
    let serial = SERIAL.fetch_add(1, Relaxed) + 1;
    // SAFETY: a ring's addresses stay mapped for good.
    let ring = unsafe { ring.as_ref() };
    send_invocation(Channel { ring, serial });
    RING.store(std::ptr::from_ref(ring).cast_mut(), Release);
    Ok(())
}

/// Labels come from the arguments and variables, and a short program is gone before the recorder looks.
fn send_invocation(channel: Channel) -> Option<()> {
    let read = |name| std::fs::read(format!("/proc/thread-self/{name}")).ok();
    let stat = String::from_utf8_lossy(&read("stat")?).into_owned();
    // By its number in `proc_pid_stat(5)`. The name is the second.
    let field = |number: usize| {
        stat.rsplit_once(") ")?
            .1
            .split(' ')
            .nth(number - 3)?
            .parse()
            .ok()
    };
    let stack_start: u64 = field(28)?;
    // A process that is not dumpable cannot open its own `environ`, but is told where that lies.
    let variables = read("environ").or_else(|| {
        let (start, end) = (field(50)?, field(51)?);
        let mut block = vec![0; end.checked_sub(start)? as usize];
        stacks::checked_copy(thread::id(), start, &mut block).map(|()| block)
    })?;
    let mut bytes = read("cmdline")?;
    bytes.truncate(MAX_BLOB.checked_sub(variables.len())?);
    let (header, arguments) = (channel.header(0), bytes.len() as u32);
    bytes.extend(variables);
    (channel.send(header, Content::Invocation, stack_start, arguments, &bytes)).then_some(())
}

fn new_ring() -> nix::Result<(OwnedFd, NonNull<Ring>)> {
    // Linux would kill the program for a file past this limit.
    if getrlimit(Resource::RLIMIT_FSIZE)?.0 < LENGTH.get() as u64 {
        return Err(Errno::EFBIG);
    }
    let file = memfd_create("gpufl", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?;
    nix::unistd::ftruncate(&file, LENGTH.get() as i64)?;
    fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK))?;
    // SAFETY: the mapping is new, and the file cannot shrink under it.
    unsafe {
        let ring = mman::mmap(None, LENGTH, READ_WRITE, MapFlags::MAP_SHARED, &file, 0)?;
        for advice in [MmapAdvise::MADV_DONTFORK, MmapAdvise::MADV_DONTDUMP] {
            let _ = mman::madvise(ring, LENGTH.get(), advice);
        }
        let ring = ring.cast::<Ring>();
        ring.as_ref().since_ns.store(clock::monotonic(), Relaxed);
        Ok((file, ring))
    }
}

fn close() {
    if let Some(ring) = NonNull::new(RING.swap(null_mut(), Relaxed)) {
        release(ring);
    }
    SOCKET.close();
    MEMORY.close();
}

/// Frees a ring's memory. A thread may still be writing to it, so an empty one takes its place.
fn release(ring: NonNull<Ring>) {
    let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_FIXED | MapFlags::MAP_NORESERVE;
    // SAFETY: it replaces only our own mapping, and zeroes are a valid ring.
    let _ = unsafe { mman::mmap_anonymous(Some(ring.addr()), LENGTH, READ_WRITE, flags) };
}

fn has_hung_up(socket: BorrowedFd) -> bool {
    let mut watched = [nix::poll::PollFd::new(
        socket,
        nix::poll::PollFlags::empty(),
    )];
    nix::poll::poll(&mut watched, 0u8) == Ok(1)
}
