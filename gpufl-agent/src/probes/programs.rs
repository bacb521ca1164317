//! The programs, each in the best form that the kernel takes, and their attachments.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::Context;
use aya::Ebpf;
use aya::programs::{PerfEvent, Program, ProgramError, UProbe};
use gpufl_stacks::ObjectFile;
use usdt::attach::{self, Method, Target};

use super::links::{Links, Registry};
use super::mappers::Mappers;
use super::plan::{Hook, Plan};
use super::{multi, turns};

/// The program of each [`Hook`], and whether it has a sleepable variant.
const UPROBES: [(&str, bool); 6] = [
    ("shim_call", true),
    ("symbol_entry", true),
    ("wait_return", true),
    ("shim_batch", false),
    ("operator_entry", false),
    ("launch_return", false),
];

pub struct Programs {
    uprobes: Vec<OwnedFd>,
    cpu_sample: OwnedFd,
    pub method: Method,
    pub sleepable: bool,
    pub mappers: Mappers,
    links: Registry,
}

/// One process, and a live thread of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scope {
    pub pid: u32,
    pub task: u32,
}

/// Some probes. Dropping it detaches them, in the background.
#[derive(Debug, Default)]
pub struct Attachment {
    links: Option<Links>,
    /// Those that work only as long as the scope's thread lives.
    task_links: Option<Links>,
    scope: Option<Scope>,
}

impl Attachment {
    pub fn scope(&self) -> Option<Scope> {
        self.scope
    }
}

impl Programs {
    pub(super) fn load(ebpf: &mut Ebpf, object: &[u8]) -> anyhow::Result<Self> {
        let fell_back = |what: &'static str| {
            move |error: &anyhow::Error| tracing::debug!("no {what} uprobes: {error:#}")
        };
        let (uprobes, method, sleepable) = load_multi(ebpf, object)
            .inspect_err(fell_back("multi"))
            .map(|programs| (programs, Method::Multi, true))
            .or_else(|_| load_single(ebpf, true).map(|programs| (programs, Method::Single, true)))
            .inspect_err(fell_back("sleepable"))
            .or_else(|_| load_single(ebpf, false).map(|programs| (programs, Method::Single, false)))
            .context("the kernel refused gpufl's eBPF programs")?;

        let sample: &mut PerfEvent = program(ebpf, "cpu_sample")?.try_into()?;
        sample
            .load()
            .map_err(shorten_verifier_log)
            .context("the kernel refused gpufl's CPU sampler")?;
        let cpu_sample = sample.fd()?.as_fd().try_clone_to_owned()?;
        let mappers = Mappers::default();
        Ok(Self {
            uprobes,
            cpu_sample,
            method,
            sleepable,
            links: Registry::start(&mappers)?,
            mappers,
        })
    }

    pub fn cpu_sample(&self) -> BorrowedFd<'_> {
        self.cpu_sample.as_fd()
    }

    /// Attaches to `object` in one process, or else in all. The file may have been deleted. Call it
    /// again with the same attachment when the scope's thread has exited.
    pub fn attach(
        &self,
        attachment: &mut Attachment,
        object: &ObjectFile,
        scope: Option<Scope>,
        plan: &Plan,
    ) -> io::Result<()> {
        let file = object.file().ok_or(io::ErrorKind::InvalidInput)?;
        let path = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
        let (pid, task) = scope.map(|scope| (scope.pid, scope.task)).unzip();
        let inode = file.metadata()?.ino();
        let add = |links: &mut Links, pid, with_program: bool| {
            for (hook, sites) in &plan.hooks {
                let target = Target {
                    path: &path,
                    pid,
                    sites,
                    on_return: matches!(hook, Hook::WaitReturn | Hook::LaunchReturn),
                };
                let program = self.uprobes[*hook as usize].as_fd();
                let added = match with_program {
                    true => attach::attach(program, self.method, target),
                    false => attach::arm(target),
                };
                links.descriptors.extend(added?.0);
            }
            io::Result::Ok(())
        };
        attachment.scope = scope;
        let is_multi = self.method == Method::Multi;
        let links = match &mut attachment.links {
            Some(links) => links,
            none => {
                let mut links = self.links.begin((pid, object.id(), plan.purpose), inode);
                if is_multi {
                    self.mappers.wait(inode, task);
                    add(&mut links, pid, true)?;
                }
                none.insert(links)
            }
        };
        if !is_multi || task != pid {
            let mut task_links = links.for_perf_events();
            self.mappers.wait(inode, task);
            turns::open(|| add(&mut task_links, task, !is_multi))?;
            attachment.task_links = Some(task_links);
        }
        Ok(())
    }
}

fn program<'a>(ebpf: &'a mut Ebpf, name: &str) -> anyhow::Result<&'a mut Program> {
    ebpf.program_mut(name)
        .with_context(|| format!("the eBPF object has no program {name}"))
}

/// The verifier's log has thousands of lines, and its reason near the end.
fn shorten_verifier_log(error: ProgramError) -> anyhow::Error {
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
    UPROBES.into_iter().map(move |(name, has_variant)| {
        if sleepable && has_variant {
            (format!("{name}_s"), true)
        } else {
            (name.into(), false)
        }
    })
}

fn load_multi(ebpf: &Ebpf, object: &[u8]) -> anyhow::Result<Vec<OwnedFd>> {
    let loader = multi::Loader::new(ebpf, object)?;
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
        uprobe.load().map_err(shorten_verifier_log).context(name)?;
        Ok(uprobe.fd()?.as_fd().try_clone_to_owned()?)
    };
    variants(sleepable).map(load).collect()
}
