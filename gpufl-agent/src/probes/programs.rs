//! The programs, each in the best form that the kernel takes, and their attachments.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, mpsc};

use anyhow::Context;
use aya::Ebpf;
use aya::programs::{PerfEvent, Program, ProgramError, UProbe};
use usdt::attach::{self, Links, Method, Target};

use super::{Plan, multi};

/// Closing a link waits for the kernel, but several can wait at once.
const CLOSERS: usize = 16;

/// What a uprobe does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    ShimCall,
    SymbolEntry,
    WaitReturn,
    ShimBatch,
}

/// The program of each [`Hook`], and whether it has a sleepable twin.
const UPROBES: [(&str, bool); 4] = [
    ("shim_call", true),
    ("symbol_entry", true),
    ("wait_return", true),
    ("shim_batch", false),
];

pub struct Programs {
    uprobes: Vec<OwnedFd>,
    cpu_sample: OwnedFd,
    pub method: Method,
    pub sleepable: bool,
    closer: mpsc::Sender<OwnedFd>,
}

/// Some probes. Dropping it detaches them, in the background.
#[derive(Debug)]
pub struct Attachment {
    links: Links,
    closer: mpsc::Sender<OwnedFd>,
}

impl Drop for Attachment {
    fn drop(&mut self) {
        for link in self.links.0.drain(..) {
            // With no closer left, the link closes here.
            drop(self.closer.send(link));
        }
    }
}

impl Programs {
    pub(super) fn load(ebpf: &mut Ebpf) -> anyhow::Result<Self> {
        let fell_back = |what: &'static str| {
            move |error: &anyhow::Error| tracing::debug!("no {what} uprobes: {error:#}")
        };
        let (uprobes, method, sleepable) = load_multi(ebpf)
            .inspect_err(fell_back("multi"))
            .map(|programs| (programs, Method::Multi, true))
            .or_else(|_| load_single(ebpf, true).map(|programs| (programs, Method::Single, true)))
            .inspect_err(fell_back("sleepable"))
            .or_else(|_| load_single(ebpf, false).map(|programs| (programs, Method::Single, false)))
            .context("the kernel refused gpufl's eBPF programs")?;

        let sample: &mut PerfEvent = program(ebpf, "cpu_sample")?.try_into()?;
        sample
            .load()
            .map_err(briefly)
            .context("the kernel refused gpufl's CPU sampler")?;
        let cpu_sample = sample.fd()?.as_fd().try_clone_to_owned()?;
        Ok(Self {
            uprobes,
            cpu_sample,
            method,
            sleepable,
            closer: start_closers()?,
        })
    }

    pub fn cpu_sample(&self) -> BorrowedFd<'_> {
        self.cpu_sample.as_fd()
    }

    /// Attaches to `file` in one process, or else in all. The file may have been deleted.
    pub fn attach(&self, file: &File, pid: Option<u32>, plan: &Plan) -> io::Result<Attachment> {
        let path = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
        let mut attachment = Attachment {
            links: Links(Vec::new()),
            closer: self.closer.clone(),
        };
        for (hook, sites) in &plan.hooks {
            let target = Target {
                path: &path,
                pid,
                sites,
                on_return: *hook == Hook::WaitReturn,
            };
            let links = attach::attach(self.uprobes[*hook as usize].as_fd(), self.method, target)?;
            attachment.links.0.extend(links.0);
        }
        Ok(attachment)
    }
}

fn program<'a>(ebpf: &'a mut Ebpf, name: &str) -> anyhow::Result<&'a mut Program> {
    ebpf.program_mut(name)
        .with_context(|| format!("the eBPF object has no program {name}"))
}

/// The verifier's log has thousands of lines, and its reason near the end.
fn briefly(error: ProgramError) -> anyhow::Error {
    let ProgramError::LoadError {
        io_error,
        verifier_log,
    } = error
    else {
        return error.into();
    };
    let log = verifier_log.to_string();
    let lines: Vec<_> = log
        .lines()
        .filter(|line| !line.starts_with("subprog "))
        .collect();
    anyhow::anyhow!(
        "{io_error}\n{}",
        lines[lines.len().saturating_sub(12)..].join("\n")
    )
}

/// Each program's name, and whether it is sleepable.
fn variants(sleepable: bool) -> impl Iterator<Item = (String, bool)> {
    UPROBES.into_iter().map(move |(name, has_twin)| {
        if sleepable && has_twin {
            (format!("{name}_s"), true)
        } else {
            (name.into(), false)
        }
    })
}

fn load_multi(ebpf: &Ebpf) -> anyhow::Result<Vec<OwnedFd>> {
    let loader = multi::Loader::new(ebpf)?;
    let smallest = loader.load(UPROBES[Hook::ShimBatch as usize].0, false)?;
    anyhow::ensure!(
        attach::multi_works(smallest.as_fd()),
        "the kernel has none that filter by process"
    );
    variants(true)
        .map(|(name, sleepable)| loader.load(&name, sleepable))
        .collect()
}

fn load_single(ebpf: &mut Ebpf, sleepable: bool) -> anyhow::Result<Vec<OwnedFd>> {
    let load = |(name, _): (String, bool)| {
        let uprobe: &mut UProbe = program(ebpf, &name)?.try_into()?;
        uprobe.load().map_err(briefly).context(name)?;
        Ok(uprobe.fd()?.as_fd().try_clone_to_owned()?)
    };
    variants(sleepable).map(load).collect()
}

fn start_closers() -> io::Result<mpsc::Sender<OwnedFd>> {
    let (sender, links) = mpsc::channel();
    let links = Arc::new(Mutex::new(links));
    for _ in 0..CLOSERS {
        let links = links.clone();
        let next = move || {
            links
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .recv()
                .ok()
        };
        std::thread::Builder::new()
            .name("detach".into())
            .stack_size(64 << 10)
            .spawn(move || std::iter::from_fn(next).for_each(drop))?;
    }
    Ok(sender)
}
