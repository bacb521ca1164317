//! Attaching an eBPF program to sites in a file, with their semaphores and cookies.
//!
//! The kernel raises a semaphore in each process that the attachment covers, including those that
//! map the file later, and lowers it when the last [`Links`] closes, even after a crash.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use perf_event_open_sys::bindings::{PERF_FLAG_FD_CLOEXEC, perf_event_attr};

const BPF_LINK_CREATE: libc::c_int = 28;
const BPF_PERF_EVENT: u32 = 41;
/// The attach type that a program must be loaded with for [`Method::Multi`].
pub const BPF_TRACE_UPROBE_MULTI: u32 = 48;
const UPROBE_PMU_TYPE: &str = "/sys/bus/event_source/devices/uprobe/type";
/// Both kinds of link use this bit for a return probe.
const RETURN_PROBE: u32 = 1;
const SEMAPHORE_SHIFT: u32 = 32;

/// One instruction to probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    /// Its offset in the file.
    pub offset: u64,
    /// The offset of its semaphore in the file.
    pub semaphore_offset: Option<u64>,
    /// What `bpf_get_attach_cookie` returns there.
    pub cookie: u64,
}

impl crate::Probe {
    /// The probe's site.
    pub fn site(&self, cookie: u64) -> Site {
        Site {
            offset: self.offset,
            semaphore_offset: self.semaphore_offset,
            cookie,
        }
    }
}

/// Which kernel interface to use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// A perf event and a link for each site. It needs Linux 5.15.
    Single,
    /// One link for all sites, which is quicker to close.
    Multi,
}

/// What to attach to.
#[derive(Clone, Copy, Debug)]
pub struct Target<'a> {
    /// The file.
    pub path: &'a Path,
    /// One process, or else every process that maps the file.
    pub pid: Option<u32>,
    /// The sites.
    pub sites: &'a [Site],
    /// Whether the sites are functions' entries, and the program runs when they return.
    pub on_return: bool,
}

/// An attachment. Closing each of its descriptors can block for a tenth of a second.
#[derive(Debug)]
pub struct Links(pub Vec<OwnedFd>);

/// Attaches a program of the type `kprobe`.
pub fn attach(program: BorrowedFd<'_>, method: Method, target: Target<'_>) -> io::Result<Links> {
    let path = CString::new(target.path.as_os_str().as_bytes())?;
    let links = match method {
        Method::Multi if !target.sites.is_empty() => vec![link_all(program, &path, target)?],
        _ => target
            .sites
            .iter()
            .map(|site| link_one(program, &path, target, site))
            .collect::<io::Result<_>>()?,
    };
    Ok(Links(links))
}

/// Sets the breakpoints and raises the semaphores, and runs no program. `pid` may be any thread.
///
/// The kernel finds a process's memory through the thread that `pid` names, and [`Method::Multi`]
/// takes only the main thread. Once that has exited, its links fire only where the sites are armed.
pub fn arm(target: Target<'_>) -> io::Result<Links> {
    let path = CString::new(target.path.as_os_str().as_bytes())?;
    let events = (target.sites.iter()).map(|site| open_event(&path, target, site));
    Ok(Links(events.collect::<io::Result<_>>()?))
}

/// Whether [`Method::Multi`] works, given a program that was loaded for it.
///
/// The first kernels that had it matched `pid` against one thread, not the process. The fix also
/// began to refuse a negative pid, which tells them apart.
pub fn multi_works(program: BorrowedFd<'_>) -> bool {
    let sites = [Site {
        offset: 0,
        semaphore_offset: None,
        cookie: 0,
    }];
    let error = |pid| {
        link_all(
            program,
            c"/",
            Target {
                path: Path::new("/"),
                pid,
                sites: &sites,
                on_return: false,
            },
        )
        .err()?
        .raw_os_error()
    };
    error(None) == Some(libc::EBADF) && error(Some(u32::MAX)) == Some(libc::EINVAL)
}

/// `bpf_attr` for `BPF_LINK_CREATE`.
#[repr(C)]
struct LinkCreate<T> {
    program: u32,
    target: u32,
    attach_type: u32,
    flags: u32,
    details: T,
}

#[repr(C)]
struct MultiDetails {
    path: u64,
    offsets: u64,
    semaphore_offsets: u64,
    cookies: u64,
    count: u32,
    flags: u32,
    pid: u32,
    padding: u32,
}

fn link_all(
    program: BorrowedFd<'_>,
    path: &std::ffi::CStr,
    target: Target<'_>,
) -> io::Result<OwnedFd> {
    let column = |field: fn(&Site) -> u64| target.sites.iter().map(field).collect::<Vec<_>>();
    let (offsets, cookies) = (column(|site| site.offset), column(|site| site.cookie));
    let semaphores = column(|site| site.semaphore_offset.unwrap_or(0));
    let details = MultiDetails {
        path: path.as_ptr() as u64,
        offsets: offsets.as_ptr() as u64,
        semaphore_offsets: semaphores.as_ptr() as u64,
        cookies: cookies.as_ptr() as u64,
        count: offsets.len() as u32,
        flags: if target.on_return { RETURN_PROBE } else { 0 },
        pid: target.pid.unwrap_or(0),
        padding: 0,
    };
    create_link(program, 0, BPF_TRACE_UPROBE_MULTI, details)
}

fn link_one(
    program: BorrowedFd<'_>,
    path: &std::ffi::CStr,
    target: Target<'_>,
    site: &Site,
) -> io::Result<OwnedFd> {
    // The link holds the event open.
    let event = open_event(path, target, site)?;
    create_link(
        program,
        event.as_raw_fd() as u32,
        BPF_PERF_EVENT,
        site.cookie,
    )
}

fn open_event(path: &std::ffi::CStr, target: Target<'_>, site: &Site) -> io::Result<OwnedFd> {
    let semaphore = u32::try_from(site.semaphore_offset.unwrap_or(0)).map_err(io::Error::other)?;
    let pmu = std::fs::read_to_string(UPROBE_PMU_TYPE)
        .map_err(|error| io::Error::new(error.kind(), format!("{UPROBE_PMU_TYPE}: {error}")))?;
    let mut attributes = perf_event_attr {
        type_: pmu.trim().parse().map_err(io::Error::other)?,
        size: size_of::<perf_event_attr>() as u32,
        config: u64::from(semaphore) << SEMAPHORE_SHIFT
            | u64::from(if target.on_return { RETURN_PROBE } else { 0 }),
        ..Default::default()
    };
    attributes.__bindgen_anon_3.uprobe_path = path.as_ptr() as u64;
    attributes.__bindgen_anon_4.probe_offset = site.offset;
    // An event for all processes needs a CPU, but the program runs on every one. The event must
    // never be inherited: the kernel would read our path from the process that forks.
    let (pid, cpu) = target.pid.map_or((-1, 0), |pid| (pid as libc::pid_t, -1));
    // SAFETY: the attributes and the path outlive the call.
    let event = unsafe {
        perf_event_open_sys::perf_event_open(
            &mut attributes,
            pid,
            cpu,
            -1,
            PERF_FLAG_FD_CLOEXEC.into(),
        )
    };
    owned(event.into())
}

fn create_link<T>(
    program: BorrowedFd<'_>,
    target: u32,
    attach_type: u32,
    details: T,
) -> io::Result<OwnedFd> {
    let request = LinkCreate {
        program: program.as_raw_fd() as u32,
        target,
        attach_type,
        flags: 0,
        details,
    };
    // SAFETY: the request has the size given, and the kernel checks the addresses in it.
    owned(unsafe {
        libc::syscall(
            libc::SYS_bpf,
            BPF_LINK_CREATE,
            &raw const request,
            size_of_val(&request),
        )
    })
}

fn owned(result: libc::c_long) -> io::Result<OwnedFd> {
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the system call just made this descriptor, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(result as i32) })
}
