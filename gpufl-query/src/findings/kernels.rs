//! Findings about kernels that a better precision or layout would shorten or remove.

use std::collections::BTreeSet;

use super::context::Context;
use super::evidence::{deepest, model_call};
use super::finding::{Candidate, FindingKind};
use crate::frames::SourceLine;
use crate::kernel_name::shorten;
use crate::math::sums::{group_by, heaviest, total};
use crate::pytorch::{Call, KernelClass, is_backward, is_pytorch};
use crate::source::Origin;
use crate::totals::Tally;
use crate::units::{count, duration, percent, share};

/// A shorter product is bound by latency or by memory, which tensor cores do not help.
const MIN_PRODUCT_NS: f64 = 50_000.0;
/// How cuBLAS and CUTLASS name products that take and multiply fp32.
const FP32: &[&str] = &["sgemm", "_f32f32_f32f32_"];
const NOT_FP32: &[&str] = &["tensorop", "tf32", "fp16", "bf16", "half"];
const TRANSPOSES: &[&str] = &["nchwToNhwc", "nhwcToNchw"];
/// cuDNN transposes a few tensors whatever their layout, such as images with three channels.
const MIN_TRANSPOSED_SHARE: f64 = 0.04;

/// Some of the kernels of one job.
struct Kernels<'a>(Vec<(&'a Origin, Tally)>);

impl<'a> Kernels<'a> {
    fn by_job(
        context: &Context<'a>,
        is_wanted: impl Fn(&Origin, &str, Tally) -> bool,
    ) -> Vec<Self> {
        let work = context.work().filter(|(origin, tally)| {
            (context.analysis.text(origin.operation))
                .is_some_and(|name| is_wanted(origin, &name, *tally))
        });
        let jobs = group_by(work.map(|site| (context.job(site.0.process), site)));
        jobs.into_values().map(Self).collect()
    }

    fn ns(&self, context: &Context) -> u64 {
        total(
            self.0
                .iter()
                .map(|(origin, time)| context.observed_ns(origin, *time)),
        )
    }

    /// A candidate whose evidence says what these kernels take, and where. Also the line to edit.
    fn candidate(
        &self,
        context: &Context,
        kind: FindingKind,
        saved_ns: u64,
        what: &str,
    ) -> Option<(Candidate, SourceLine)> {
        let analysis = context.analysis;
        let processes = BTreeSet::from_iter(self.0.iter().map(|(origin, _)| origin.process));
        let mut candidate = context.candidate(kind, saved_ns, processes);
        let mut stacks = Vec::from_iter(
            self.0
                .iter()
                .map(|(origin, time)| (analysis.frames(origin), time.value)),
        );
        // The forward pass decides what the backward pass runs.
        if !stacks.iter().all(|(frames, _)| is_backward(frames)) {
            stacks.retain(|(frames, _)| !is_backward(frames));
        }
        let lines = stacks
            .iter()
            .map(|(frames, ns)| (SourceLine::of(frames), *ns));
        let line = model_call(&stacks).or_else(|| heaviest(lines))?;
        let kernel = heaviest(
            self.0
                .iter()
                .map(|(origin, time)| (analysis.text(origin.operation), time.value)),
        )??;
        let (ns, whole_ns) = (self.ns(context), candidate.whole_ns);
        let amount = match context.mean_step_ns(&candidate.processes) {
            Some(step_ns) => format!(
                "{} of each step of {}",
                duration(share(ns, whole_ns).min(1.0) * step_ns as f64),
                duration(step_ns as f64)
            ),
            None => format!("{} of {}", duration(ns as f64), duration(whole_ns as f64)),
        };
        let place = deepest(&stacks, Some(&line))
            .map(|place| format!(", and they are chiefly from {place}"));
        candidate.evidence = format!(
            "{what} take {amount}. The heaviest is {}{}.",
            shorten(&kernel),
            place.unwrap_or_default()
        );
        candidate.source = Some(line.clone());
        Some((candidate, line))
    }

    fn is_pytorch(&self, context: &Context) -> bool {
        self.0
            .iter()
            .any(|(origin, _)| is_pytorch(context.analysis.frames(origin)))
    }
}

/// About how many times faster than fp32 the tensor cores of a GPU multiply, if it has any.
fn speed_up(context: &Context, origin: &Origin) -> Option<u64> {
    let analysis = context.analysis;
    let device = analysis
        .source
        .catalog
        .devices
        .get(&*analysis.text(origin.device)?)?;
    match (device.compute_major?, device.compute_minor.unwrap_or(0)) {
        (..7, _) => None,
        // Turing's GTX 16 and T-series workstation cards have the capability, and not the cores.
        (7, 5) if device.model.contains("GTX") => None,
        (7, _) | (8, 0) | (9 | 10, _) => Some(8),
        _ => Some(3),
    }
}

pub fn no_tensor_cores(context: &Context) -> Vec<Candidate> {
    let jobs = Kernels::by_job(context, |origin, name, time| {
        let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        // cuDNN picks such kernels for some shapes even where it may use tensor cores.
        let class = || KernelClass::of(name, &Call::of(context.analysis.frames(origin)).aten);
        has(FP32)
            && !has(NOT_FP32)
            && time.value as f64 >= MIN_PRODUCT_NS * time.count
            && speed_up(context, origin).is_some()
            && class() != KernelClass::Convolution
    });
    let candidate = |kernels: Kernels| {
        let saved = |(origin, time): &(&Origin, Tally)| {
            let ns = context.observed_ns(origin, *time);
            Some(ns - ns / speed_up(context, origin)?)
        };
        let saved_ns = total(kernels.0.iter().filter_map(saved));
        let what = "Matrix kernels in fp32, which use no tensor cores,";
        let (mut candidate, line) =
            kernels.candidate(context, FindingKind::NoTensorCores, saved_ns, what)?;
        candidate.advice = match kernels.is_pytorch(context) {
            true => format!(
                "Run {line} under torch.autocast(\"cuda\", torch.bfloat16), or call torch.set_float32_matmul_precision(\"high\") before it. Both round more coarsely."
            ),
            false => format!(
                "Let the products at {line} use TF32, bf16 or fp16, if their precision is enough."
            ),
        };
        Some(candidate)
    };
    jobs.into_iter().filter_map(candidate).collect()
}

pub fn layout_transposes(context: &Context) -> Vec<Candidate> {
    let jobs = Kernels::by_job(context, |_, name, _| {
        TRANSPOSES.iter().any(|part| name.contains(part))
    });
    let candidate = |kernels: Kernels| {
        let time: Tally = kernels.0.iter().map(|(_, time)| *time).sum();
        let what = "Transposes between NCHW and the NHWC that tensor cores need";
        let (mut candidate, line) = kernels.candidate(
            context,
            FindingKind::LayoutTransposes,
            kernels.ns(context),
            what,
        )?;
        let work = context
            .work()
            .filter(|(origin, _)| candidate.processes.contains(&origin.process));
        let share = share(time.value, total(work.map(|(_, tally)| tally.value)));
        candidate.evidence += &format!(
            " There were {}, with {} of the GPU time.",
            count(time.count),
            percent(share)
        );
        candidate.advice = match kernels.is_pytorch(context) {
            true => format!(
                "Convert the model and the input of {line} with .to(memory_format=torch.channels_last)."
            ),
            false => format!("Keep the tensors of {line} in NHWC."),
        };
        (share >= MIN_TRANSPOSED_SHARE).then_some(candidate)
    };
    jobs.into_iter().filter_map(candidate).collect()
}
