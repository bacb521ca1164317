//! Sums GPU time by module, operator and class.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::AddAssign;
use std::sync::Arc;

use gpufl_store::{Frame, ProfileType};
use serde::Serialize;

use super::class::KernelClass;
use super::operator::{Call, operator_name};
use super::stack;
use crate::analysis::Analysis;
use crate::frames::is_backward;
use crate::math::sums::{group_by, heaviest, ranked};
use crate::totals::Tally;

const NO_OPERATOR: &str = "[no operator]";

/// The GPU time of the processes that use PyTorch. Its lists have the greatest first.
#[derive(Debug, Default, Serialize)]
pub struct Breakdown {
    /// The sums, which say how much the tables miss. There are none without PyTorch.
    pub pytorch: Option<PyTorchTotals>,
    /// By module.
    pub modules: Vec<ModuleTime>,
    /// By operator.
    pub operators: Vec<OperatorTime>,
    /// By class of kernel.
    pub kernel_classes: Vec<ClassTime>,
}

/// GPU time, split between the forward and the backward pass.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Passes {
    /// All that is not in a backward pass.
    pub forward_ns: u64,
    /// What a backward pass launched, including what it recomputed.
    pub backward_ns: u64,
    /// The number of GPU operations.
    pub count: u64,
    /// Whether any was weighted, or has an inferred stack.
    pub estimated: bool,
}

impl Passes {
    /// Both passes together.
    pub fn total_ns(&self) -> u64 {
        self.forward_ns.saturating_add(self.backward_ns)
    }
}

impl AddAssign for Passes {
    fn add_assign(&mut self, other: Self) {
        self.forward_ns = self.forward_ns.saturating_add(other.forward_ns);
        self.backward_ns = self.backward_ns.saturating_add(other.backward_ns);
        self.count = self.count.saturating_add(other.count);
        self.estimated = self.estimated || other.estimated;
    }
}

/// The sums over the processes that use PyTorch.
#[derive(Debug, Default, Serialize)]
pub struct PyTorchTotals {
    /// All their GPU time.
    #[serde(flatten)]
    pub time: Passes,
    /// The time that is under no module.
    pub outside_modules_ns: u64,
    /// The backward time whose forward operator is not known.
    pub unlinked_backward_ns: u64,
}

/// The GPU time of one module, with that of the modules it called.
#[derive(Clone, Debug, Default, Serialize)]
pub struct ModuleTime {
    /// The class of the outermost module, then the attributes that lead to this one.
    pub path: Arc<str>,
    /// The class that defines its `forward`. Python 3.10 does not say.
    pub class: Option<Arc<str>>,
    /// Its time.
    #[serde(flatten)]
    pub time: Passes,
    /// The part that is in no deeper module.
    pub self_ns: u64,
}

/// The GPU time of one operator.
#[derive(Debug, Serialize)]
pub struct OperatorTime {
    /// The outermost ATen operator, the autograd node, or the operators of a compiled kernel.
    pub name: String,
    /// Its time.
    #[serde(flatten)]
    pub time: Passes,
    /// Its heaviest kernel.
    pub operation: Arc<str>,
}

/// The GPU time of one class of kernel.
#[derive(Debug, Serialize)]
pub struct ClassTime {
    /// The class.
    pub class: KernelClass,
    /// Its time.
    #[serde(flatten)]
    pub time: Passes,
    /// Its heaviest kernel.
    pub operation: Arc<str>,
}

/// One kernel's time under one stack.
struct Site<'a> {
    frames: &'a [Frame],
    kernel: Arc<str>,
    time: Passes,
}

impl Breakdown {
    pub(crate) fn new(analysis: &Analysis) -> Self {
        let sites = sites(analysis);
        if sites.is_empty() {
            return Self::default();
        }
        let operators = sum_sites(&sites, |site| operator_name(site.frames, &site.kernel));
        let operators = operators.map(|(name, time, operation)| OperatorTime {
            name: name.unwrap_or(NO_OPERATOR.into()),
            time,
            operation,
        });
        let classes = sum_sites(&sites, |site| {
            KernelClass::of(&site.kernel, &Call::of(site.frames).aten)
        });
        let classes = classes.map(|(class, time, operation)| ClassTime {
            class,
            time,
            operation,
        });
        Self {
            pytorch: Some(totals(&sites)),
            modules: modules(&sites),
            operators: ranked(operators, |row| row.time.total_ns()),
            kernel_classes: ranked(classes, |row| row.time.total_ns()),
        }
    }
}

fn sites(analysis: &Analysis) -> Vec<Site<'_>> {
    let work = analysis.totals().profile(ProfileType::GpuTime);
    let mut processes = foldhash::HashSet::default();
    for (origin, _) in work.clone() {
        if !processes.contains(&origin.process) && stack::is_pytorch(analysis.frames(origin)) {
            processes.insert(origin.process);
        }
    }
    let work = work.filter(|(origin, _)| processes.contains(&origin.process));
    Vec::from_iter(work.map(|(origin, tally)| {
        let frames = analysis.frames(origin);
        Site {
            frames,
            kernel: analysis.text(origin.operation).unwrap_or_default(),
            time: passes(tally, is_backward(frames)),
        }
    }))
}

fn passes(tally: Tally, is_backward: bool) -> Passes {
    Passes {
        forward_ns: if is_backward { 0 } else { tally.value },
        backward_ns: if is_backward { tally.value } else { 0 },
        count: tally.events(),
        estimated: tally.estimated,
    }
}

/// The time of each key, and its heaviest kernel.
fn sum_sites<K: Ord>(
    sites: &[Site],
    key: impl Fn(&Site) -> K,
) -> impl Iterator<Item = (K, Passes, Arc<str>)> {
    let groups = group_by(sites.iter().map(|site| (key(site), site)));
    groups.into_iter().map(|(key, sites)| {
        let mut time = Passes::default();
        sites.iter().for_each(|site| time += site.time);
        let kernels = sites
            .iter()
            .map(|site| (&site.kernel, site.time.total_ns()));
        (key, time, heaviest(kernels).cloned().unwrap_or_default())
    })
}

fn totals(sites: &[Site]) -> PyTorchTotals {
    let (mut time, mut outside, mut unlinked) = <(Passes, Passes, Passes)>::default();
    for site in sites {
        time += site.time;
        if stack::modules(site.frames).next().is_none() {
            outside += site.time;
        }
        if !stack::has_forward(site.frames) {
            unlinked += site.time;
        }
    }
    PyTorchTotals {
        time,
        outside_modules_ns: outside.total_ns(),
        unlinked_backward_ns: unlinked.backward_ns,
    }
}

fn modules(sites: &[Site]) -> Vec<ModuleTime> {
    let mut rows = BTreeMap::<&str, ModuleTime>::new();
    for site in sites {
        // A graph's two stacks, a checkpoint and recursion all repeat a path.
        let mut counted = BTreeSet::<&str>::new();
        let mut innermost = None;
        for (module, forward) in stack::owners(site.frames) {
            let row = rows.entry(&module.function).or_insert_with(|| ModuleTime {
                path: module.function.clone(),
                ..ModuleTime::default()
            });
            if counted.insert(&module.function) {
                row.time += site.time;
            }
            // The greatest, so that the order of the sites does not matter.
            let class = forward.and_then(|forward| forward.function.rsplit('.').nth(1));
            let class = class.filter(|class| *class != "<locals>");
            if class > row.class.as_deref() {
                row.class = class.map(Arc::from);
            }
            innermost = Some(&*module.function);
        }
        if let Some(row) = innermost.and_then(|path| rows.get_mut(path)) {
            row.self_ns = row.self_ns.saturating_add(site.time.total_ns());
        }
    }
    for site in sites.iter().filter(|it| stack::is_in_checkpoint(it.frames)) {
        let Some((outermost, _)) = stack::owners(site.frames).next() else {
            continue;
        };
        for (end, _) in outermost.function.match_indices('.') {
            if let Some(row) = rows.get_mut(&outermost.function[..end]) {
                row.time += site.time;
            }
        }
    }
    ranked(rows.into_values(), |row| row.time.total_ns())
}
