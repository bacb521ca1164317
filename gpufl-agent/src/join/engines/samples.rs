//! PC samples, which wait for the records of the kernels that they were taken in.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpufl_abi::engine::PcSample;
use gpufl_store::{Attribution, Bits, Contribution, Frame, FrameKind, ProfileType, Stack};

use super::cubins::{Cubins, Line};
use super::executions::{Executions, Origin, Shares};
use super::function::{Function, Observed};
use crate::clock::{MILLISECOND, SECOND};
use crate::join::shared::Shared;

/// How long CUPTI may take to hand a sample over.
const LAG: u64 = 200 * MILLISECOND;
/// How long the record of a kernel that has ended may take to arrive.
const RECORD_DELAY: u64 = 2 * SECOND;
/// How long samples wait for a kernel that has not ended.
const KERNEL_TIMEOUT: u64 = 30 * SECOND;

struct Sample {
    cubin: u64,
    offset: u32,
    count: u32,
    reason: Box<str>,
}

/// One function's samples in one stretch of time.
struct Group {
    observed: Observed,
    samples: Vec<Sample>,
    bytes: usize,
}

#[derive(Default)]
pub struct Samples {
    /// By the end of their time.
    groups: BTreeMap<(u64, Function), Group>,
    bytes: usize,
    splitter: Splitter,
}

impl Samples {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn add(&mut self, observed: Observed, sample: &PcSample, reason: Box<str>) {
        let mut bytes = 2 * size_of::<Sample>() + reason.len();
        let group = self
            .groups
            .entry((observed.end, observed.function.clone()))
            .or_insert_with(|| {
                bytes += 2 * size_of::<Group>() + observed.function.bytes();
                Group {
                    observed,
                    samples: Vec::new(),
                    bytes: 0,
                }
            });
        group.samples.push(Sample {
            cubin: sample.instruction.cubin,
            offset: sample.instruction.offset,
            count: sample.count,
            reason,
        });
        group.bytes += bytes;
        self.bytes += bytes;
    }

    pub fn flush(
        &mut self,
        now: u64,
        executions: &Executions,
        cubins: &Cubins,
        process: &gpufl_store::Process,
        shared: &mut Shared,
    ) {
        self.groups.retain(|(end, function), group| {
            if end + RECORD_DELAY > now {
                return true;
            }
            let (shares, is_sure) = match executions
                .shares(function, group.observed.start.saturating_sub(LAG)..=*end)
            {
                Some(shares) => (shares, true),
                None if end + KERNEL_TIMEOUT > now => return true,
                None => (
                    executions
                        .shares(function, 0..=u64::MAX)
                        .unwrap_or_else(|| not_seen(shared)),
                    false,
                ),
            };
            group.store(
                &shares,
                is_sure,
                &mut self.splitter,
                cubins,
                process,
                shared,
            );
            self.bytes -= group.bytes;
            false
        });
    }
}

fn not_seen(shared: &Shared) -> Shares {
    let mut shares = Shares {
        total_ns: 1,
        ..Shares::default()
    };
    shares.add(&Origin::new(&shared.stacks.launch_not_seen, None), 1);
    shares
}

/// The GPU's part of a stack: the kernel, its lines, and the reason.
fn device_frames(kernel: &str, lines: &[Line], reason: &str) -> Vec<Frame> {
    let located = lines.iter().enumerate().map(|(depth, line)| Frame {
        file: Some(line.file.clone()),
        line: Some(line.line),
        inlined: depth > 0,
        ..Frame::new(FrameKind::Device, &*line.function.readable)
    });
    let named = |name: &str| Frame::new(FrameKind::Device, name);
    [named(kernel)]
        .into_iter()
        .chain(located)
        .chain([named(&format!("[stall {reason}]"))])
        .collect()
}

impl Group {
    fn store(
        &self,
        shares: &Shares,
        is_sure: bool,
        splitter: &mut Splitter,
        cubins: &Cubins,
        process: &gpufl_store::Process,
        shared: &mut Shared,
    ) {
        let Some((start, duration_ns)) = self.observed.recorded(shared) else {
            return;
        };
        let (time, device, name) = (
            shared.epoch.timestamp(start),
            &*self.observed.device,
            &self.observed.function.name,
        );
        let weights: Vec<_> = shares.origins.values().map(|(_, ns)| *ns).collect();
        let kept_ns = weights.iter().fold(0u64, |sum, ns| sum.saturating_add(*ns));

        let mut by_line = BTreeMap::<_, (Vec<Line>, u64)>::new();
        for sample in &self.samples {
            let samples = splitter
                .split(sample.count.into(), &[kept_ns], shares.total_ns)
                .sum();
            if samples == 0 {
                continue;
            }
            let lines = cubins.lines(sample.cubin, name, sample.offset, &mut shared.catalog);
            let innermost = lines.last();
            shared.writer.push(&gpufl_store::PcSample {
                start: time,
                duration_ns,
                kernel: &name.readable,
                cubin: Bits(sample.cubin),
                pc_offset: sample.offset,
                function: innermost.map_or(&name.readable, |line| &line.function.readable),
                file: innermost.map(|line| &*line.file),
                line: innermost.map(|line| line.line),
                reason: &sample.reason,
                samples,
                process,
                device,
            });
            let place: Vec<(Arc<str>, u32)> = lines
                .iter()
                .map(|line| (line.file.clone(), line.line))
                .collect();
            by_line
                .entry((place, &*sample.reason))
                .or_insert((lines, 0))
                .1 += samples;
        }

        for ((_, reason), (lines, samples)) in by_line {
            let on_device = device_frames(&name.readable, &lines, reason);
            let parts = shares
                .origins
                .values()
                .zip(splitter.split(samples, &weights, kept_ns));
            for ((origin, _), samples) in parts.filter(|(_, samples)| *samples != 0) {
                let attribution = match origin.attribution {
                    Attribution::Exact if !is_sure || weights.len() > 1 => Attribution::Inferred,
                    attribution => attribution,
                };
                let (stack, range_path) = (
                    &Stack::new([origin.stack.frames(), &on_device].concat()),
                    origin.ranges.as_deref(),
                );
                shared.writer.push(&gpufl_store::Stall {
                    start: time,
                    kernel: &name.readable,
                    reason,
                    samples,
                    attribution,
                    range_path,
                    process,
                    stack,
                    device,
                });
                shared.writer.aggregate(&Contribution {
                    time,
                    profile_type: ProfileType::Stalls,
                    operation: Some(&name.readable),
                    range_path,
                    count: samples,
                    value: samples,
                    estimated: attribution == Attribution::Inferred,
                    process,
                    stack,
                    device: Some(device),
                });
            }
        }
    }
}

/// Divides whole samples by weight. The rounding threshold changes with each call, because with a
/// fixed one every single sample would go to the largest weight.
#[derive(Default)]
struct Splitter(u32);

impl Splitter {
    /// Two to the 32nd over the golden ratio, which spreads its multiples most evenly.
    const STRIDE: u32 = 0x9e37_79b9;

    /// The parts add up to `count` when the weights add up to `whole`.
    fn split<'a>(
        &mut self,
        count: u64,
        weights: &'a [u64],
        whole: u64,
    ) -> impl Iterator<Item = u64> + use<'a> {
        self.0 = self.0.wrapping_add(Self::STRIDE);
        let whole = u128::from(whole.max(1));
        let (bias, mut weight_so_far, mut given) = ((whole * u128::from(self.0)) >> 32, 0, 0);
        weights.iter().map(move |&weight| {
            weight_so_far = whole.min(weight_so_far + u128::from(weight));
            let due = ((weight_so_far * u128::from(count) + bias) / whole) as u64;
            due - std::mem::replace(&mut given, due)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Splitter;

    #[test]
    fn single_samples_are_shared_by_weight_and_none_is_lost() {
        let (mut splitter, mut sums) = (Splitter::default(), [0; 3]);
        for _ in 0..1000 {
            let parts: Vec<_> = splitter.split(1, &[70, 25, 5], 100).collect();
            assert_eq!(parts.iter().sum::<u64>(), 1);
            sums = std::array::from_fn(|index| sums[index] + parts[index]);
        }
        assert!(
            sums.iter()
                .zip([700, 250, 50])
                .all(|(sum, due)| sum.abs_diff(due) <= 3),
            "{sums:?}"
        );
        assert_eq!(
            splitter.split(u64::MAX, &[u64::MAX], u64::MAX).sum::<u64>(),
            u64::MAX
        );
    }
}
