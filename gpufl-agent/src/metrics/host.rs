//! The host's CPU and memory, from `/proc`.

#[derive(Clone, Copy, Debug)]
pub struct HostReading {
    /// Since the reading before.
    pub cpu_utilization_percent: Option<f64>,
    pub cpu_count: Option<u32>,
    pub memory_used_bytes: Option<u64>,
    pub memory_total_bytes: Option<u64>,
}

#[derive(Default)]
pub struct HostSampler {
    /// Idle and total ticks at the last reading.
    ticks: Option<(u64, u64)>,
}

impl HostSampler {
    pub fn read(&mut self) -> HostReading {
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        self.parse(&read("/proc/stat"), &read("/proc/meminfo"))
    }

    fn parse(&mut self, stat: &str, meminfo: &str) -> HostReading {
        // The fields after the eighth count guests' time a second time.
        let fields: Vec<u64> = stat
            .split_whitespace()
            .skip(1)
            .take(8)
            .map_while(|field| field.parse().ok())
            .collect();
        let ticks = fields
            .get(3..5)
            .map(|waiting| (waiting.iter().sum::<u64>(), fields.iter().sum::<u64>()));
        let busy = ticks
            .zip(std::mem::replace(&mut self.ticks, ticks))
            .and_then(|((idle, total), (idle_before, total_before))| {
                let elapsed = total
                    .checked_sub(total_before)
                    .filter(|&elapsed| elapsed > 0)?;
                Some(
                    100.0 * elapsed.saturating_sub(idle.saturating_sub(idle_before)) as f64
                        / elapsed as f64,
                )
            });
        let total = kibibytes(meminfo, "MemTotal");
        HostReading {
            cpu_utilization_percent: busy,
            cpu_count: (stat.lines().filter(|line| line.starts_with("cpu")).count() as u32)
                .checked_sub(1),
            memory_used_bytes: total
                .zip(kibibytes(meminfo, "MemAvailable"))
                .map(|(total, free)| total.saturating_sub(free)),
            memory_total_bytes: total,
        }
    }
}

/// The bytes in a line such as `MemTotal: 123 kB`.
pub fn kibibytes(text: &str, key: &str) -> Option<u64> {
    let value = text
        .lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?;
    Some(value.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn utilization_is_the_busy_share_between_two_readings() {
        let mut sampler = HostSampler::default();
        let first = sampler.parse(
            "cpu 10 0 10 80 0 0 0 0 9 9\ncpu0 1\ncpu1 1\n",
            "MemTotal: 4 kB\nMemAvailable: 1 kB\n",
        );
        assert_eq!(
            (
                first.cpu_utilization_percent,
                first.cpu_count,
                first.memory_used_bytes
            ),
            (None, Some(2), Some(3072))
        );
        assert_eq!(
            sampler
                .parse("cpu 30 0 20 140 10 0 0 0 99 9\n", "")
                .cpu_utilization_percent,
            Some(30.0)
        );
    }
}
