//! Findings about kernels that a better precision or layout would shorten or remove.

use std::collections::BTreeSet;

use super::context::Context;
use super::evidence::{deepest, model_call};
use super::finding::{Candidate, FindingKind};
use crate::frames::{SourceLine, is_backward};
use crate::kernel_name::rounds_fp32;
use crate::math::sums::{group_by, heaviest, total};
use crate::pytorch::{Call, KernelClass, is_pytorch};
use crate::source::Origin;
use crate::totals::Tally;
use crate::units::{count, duration, percent, share};

/// A shorter product is bound by latency or by memory, which tensor cores do not help.
const MIN_PRODUCT_NS: f64 = 50_000.0;
/// How cuBLAS and CUTLASS name products that take and multiply fp32.
const FP32: &[&str] = &["sgemm", "_f32f32_f32f32_"];
/// Words in the names of GPUs that have compute capability 7.5, and no tensor cores.
const TURING_WITHOUT_CORES: &[&str] = &[
    "GTX", "MX450", "MX550", "T400", "T500", "T550", "T600", "T1000", "T1200", "T2000",
];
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
        if !stacks.iter().all(|(frames, _)| is_backward(*frames)) {
            stacks.retain(|(frames, _)| !is_backward(*frames));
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
            analysis.source.short_names().get(&kernel),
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

/// The compute capability of a GPU that has tensor cores.
fn tensor_cores(context: &Context, origin: &Origin) -> Option<(u32, u32)> {
    let analysis = context.analysis;
    let device = analysis
        .source
        .catalog
        .devices
        .get(&*analysis.text(origin.device)?)?;
    let capability = (device.compute_major?, device.compute_minor.unwrap_or(0));
    let lacks_them = device
        .model
        .split(' ')
        .any(|word| TURING_WITHOUT_CORES.contains(&word));
    (capability.0 >= 7 && !lacks_them).then_some(capability)
}

/// About how many times faster than fp32 those multiply.
fn speed_up(context: &Context, origin: &Origin) -> Option<u64> {
    Some(match tensor_cores(context, origin)? {
        (7, _) | (8, 0) | (9 | 10, _) => 8,
        _ => 3,
    })
}

pub fn no_tensor_cores(context: &Context) -> Vec<Candidate> {
    let jobs = Kernels::by_job(context, |origin, name, time| {
        // cuDNN picks such kernels for some shapes even where it may use tensor cores.
        let class = || KernelClass::of(name, &Call::of(context.analysis.frames(origin)).aten);
        FP32.iter().any(|part| name.contains(part))
            && !rounds_fp32(name)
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
        // TF32 and bf16 came with compute capability 8.0.
        let mut gpus = kernels
            .0
            .iter()
            .filter_map(|(origin, _)| tensor_cores(context, origin));
        let has_only_fp16 = gpus.any(|(major, _)| major < 8);
        candidate.advice = match kernels.is_pytorch(context) {
            true if has_only_fp16 => format!(
                "Run {line} under torch.autocast(\"cuda\", torch.float16), which rounds more coarsely. To train so, use torch.amp.GradScaler."
            ),
            false if has_only_fp16 => {
                format!("Let the products at {line} use fp16, if its precision is enough.")
            }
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
