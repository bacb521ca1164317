//! The flags that look inside kernels.

use std::time::Duration;

use anyhow::{bail, ensure};
use gpufl_abi::engine::{DURATION_METRIC, Engine, EngineSettings};
use gpufl_abi::set_text_field;
use gpufl_store::Timestamp;

/// Short names, and the metrics that they stand for.
const SHORT_NAMES: [(&str, &str); 6] = [
    ("sm", "sm__throughput.avg.pct_of_peak_sustained_elapsed"),
    (
        "occupancy",
        "sm__warps_active.avg.pct_of_peak_sustained_active",
    ),
    ("l1", "l1tex__t_sector_hit_rate.pct"),
    ("l2", "lts__t_sector_hit_rate.pct"),
    (
        "dram",
        "dram__bytes_read.sum,dram__bytes_write.sum,dram__throughput.avg.pct_of_peak_sustained_elapsed",
    ),
    (
        "tensor",
        "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_active",
    ),
];
const DEFAULT_LAUNCHES: u32 = 5;

/// How long the agent samples at a time.
const BURST: Duration = Duration::from_millis(250);
const DEFAULT_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Inside kernels (one engine at a time)")]
pub struct EngineArgs {
    /// Sample where warps are, and why they wait
    #[arg(long)]
    pc_sampling: bool,
    /// Count each instruction's active lanes and memory sectors; kernels run much more slowly
    #[arg(long)]
    sass_metrics: bool,
    /// Replay launches for hardware counters: sm, occupancy, l1, l2, dram, tensor, or NVIDIA's
    /// names of metrics [default: those six]
    #[arg(long, value_name = "LIST", num_args = 0..=1, default_missing_value = "sm,occupancy,l1,l2,dram,tensor", value_parser = metrics)]
    counters: Option<String>,
    /// Replay only the first N launches of a kernel in each NVTX range; 0 replays all [default: 5]
    #[arg(long, value_name = "N", requires = "counters")]
    counter_launches: Option<u32>,
    /// Look only inside kernels whose demangled name matches this regular expression
    #[arg(long, value_name = "REGEX", value_parser = pattern)]
    kernel: Option<String>,
}

/// The metrics of a list, after the one that times a replay.
fn metrics(list: &str) -> anyhow::Result<String> {
    let mut metrics = vec![DURATION_METRIC];
    for name in list.split(',').map(str::trim) {
        let known = SHORT_NAMES.iter().find(|(short, _)| *short == name);
        // Which metrics there are depends on the GPU, so the shim checks the rest.
        let is_metric = name.contains("__")
            && name
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"._".contains(&byte));
        ensure!(
            known.is_some() || is_metric,
            "`{}` is not one of {}, nor a metric such as dram__bytes_read.sum. Put `--` before the command",
            gpufl_report::plain(name),
            SHORT_NAMES.map(|(short, _)| short).join(", ")
        );
        for metric in known.map_or(name, |(_, metrics)| metrics).split(',') {
            if !metrics.contains(&metric) {
                metrics.push(metric);
            }
        }
    }
    let (list, room) = (metrics.join(","), EngineSettings::default().metrics.len());
    ensure!(
        list.len() < room,
        "the metrics' names take {room} bytes or more; take them in several runs"
    );
    Ok(list)
}

/// Accepts what the shim will.
fn pattern(text: &str) -> anyhow::Result<String> {
    let room = EngineSettings::default().kernel.len() - 1;
    ensure!(
        (1..=room).contains(&text.len()),
        "give an expression of 1 to {room} bytes"
    );
    regex_lite::Regex::new(text)?;
    Ok(text.into())
}

impl EngineArgs {
    fn engine(&self) -> anyhow::Result<Option<Engine>> {
        Ok(
            match (self.pc_sampling, self.sass_metrics, self.counters.is_some()) {
                (false, false, false) => None,
                (true, false, false) => Some(Engine::PcSampling),
                (false, true, false) => Some(Engine::SassMetrics),
                (false, false, true) => Some(Engine::Counters),
                (true, true, _) => bail!(
                    "--pc-sampling and --sass-metrics cannot run together: CUPTI allows only one, and samples would show the patched code. Record once with each"
                ),
                (true, false, true) => bail!(
                    "--pc-sampling and --counters cannot run together: both need the GPU's counters to themselves. Record once with each"
                ),
                (false, true, true) => bail!(
                    "--sass-metrics and --counters cannot run together: the counters would measure the patched code. Record once with each"
                ),
            },
        )
    }

    /// The settings for a recording that begins after `delay`, or why there can be none.
    pub fn settings(
        &self,
        delay: Option<Duration>,
        is_running: bool,
    ) -> anyhow::Result<EngineSettings> {
        let engine = self.engine()?;
        ensure!(
            engine.is_some() || self.kernel.is_none(),
            "--kernel limits --pc-sampling, --sass-metrics or --counters, so give one of them. To see the times of some kernels, give it to `gpufl report`"
        );
        ensure!(
            !is_running || engine.is_none_or(|engine| engine == Engine::PcSampling),
            "--sass-metrics and --counters stop and rerun the GPU's work, so they cannot join a running process. Start it under `gpufl record`"
        );
        let mut settings = EngineSettings {
            engine: engine.map_or(0, |engine| engine as u32),
            counter_launches: self.counter_launches.unwrap_or(DEFAULT_LAUNCHES),
            starts_ns: delay.map_or(0, |delay| Timestamp::now().after(delay).0 as u64),
            ..EngineSettings::default()
        };
        set_text_field(
            &mut settings.kernel,
            self.kernel.as_deref().unwrap_or_default().as_bytes(),
        );
        set_text_field(
            &mut settings.metrics,
            self.counters.as_deref().unwrap_or_default().as_bytes(),
        );
        Ok(settings)
    }
}

/// The agent's settings for PC sampling, if it is `wanted`: one burst in each `interval`.
pub fn periodic_sampling(
    wanted: Option<bool>,
    interval: Option<Duration>,
) -> anyhow::Result<EngineSettings> {
    let interval = interval.unwrap_or(DEFAULT_INTERVAL);
    ensure!(
        interval >= 2 * BURST,
        "--pc-sampling-interval must be at least {:?}, twice the window",
        2 * BURST
    );
    Ok(EngineSettings {
        engine: if wanted == Some(true) {
            Engine::PcSampling as u32
        } else {
            0
        },
        window_ms: BURST.as_millis() as u32,
        period_ms: interval.as_millis().try_into().unwrap_or(u32::MAX),
        ..EngineSettings::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_names_expand_and_no_metric_comes_twice() {
        let list = metrics("l1, sm__cycles_active.sum,l1tex__t_sector_hit_rate.pct").unwrap();
        assert_eq!(
            list,
            "gpu__time_duration.sum,l1tex__t_sector_hit_rate.pct,sm__cycles_active.sum"
        );
        assert!(
            ["", "python", "l1,", "a__b c"]
                .iter()
                .all(|list| metrics(list).is_err())
        );
    }

    #[test]
    fn a_pattern_is_a_regular_expression_that_fits() {
        let (good, long) = ([r"^gemm_[[:digit:]]+\(", r"(?i)gemm_\d"], "a".repeat(5000));
        assert!(good.iter().all(|text| pattern(text).is_ok()));
        assert!(["", "(", &long].iter().all(|text| pattern(text).is_err()));
    }
}
