//! Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::gpm::Activity;
use super::host;
use super::nvml::DeviceReading;
use super::totals::{ProcessTotals, Totals};
use crate::clock::SECOND;

type Labels = Vec<(String, String)>;
type Meter = fn(&DeviceReading) -> Option<f64>;
type Percent = fn(&Activity) -> Option<f64>;
type Total = fn(&ProcessTotals) -> f64;

/// The type of a Prometheus metric.
#[derive(Clone, Copy)]
pub enum Kind {
    /// It only grows.
    Counter,
    /// It goes up and down.
    Gauge,
}

#[rustfmt::skip]
const METERS: [(&str, Kind, &str, Meter); 16] = [
    ("utilization_ratio", Kind::Gauge, "Share of time in which a kernel ran.", |r| Some(f64::from(r.gpu_utilization_percent?) / 100.0)),
    ("memory_utilization_ratio", Kind::Gauge, "Share of time in which memory was read or written.", |r| Some(f64::from(r.memory_utilization_percent?) / 100.0)),
    ("memory_used_bytes", Kind::Gauge, "Memory in use.", |r| Some(r.memory_used_bytes? as f64)),
    ("memory_total_bytes", Kind::Gauge, "Memory in all.", |r| Some(r.device.memory_bytes? as f64)),
    ("power_watts", Kind::Gauge, "Power drawn.", |r| r.power_watts),
    ("power_limit_watts", Kind::Gauge, "The enforced power limit.", |r| r.power_limit_watts),
    ("energy_joules_total", Kind::Counter, "Energy used since the driver was loaded.", |r| r.energy_joules),
    ("temperature_celsius", Kind::Gauge, "Temperature of the chip.", |r| r.temperature_celsius.map(f64::from)),
    ("sm_clock_hertz", Kind::Gauge, "The SM clock.", |r| Some(f64::from(r.sm_clock_mhz?) * 1e6)),
    ("memory_clock_hertz", Kind::Gauge, "The memory clock.", |r| Some(f64::from(r.memory_clock_mhz?) * 1e6)),
    ("ecc_corrected_errors_total", Kind::Counter, "Memory errors that were corrected.", |r| Some(r.ecc_corrected? as f64)),
    ("ecc_uncorrected_errors_total", Kind::Counter, "Memory errors that were not corrected.", |r| Some(r.ecc_uncorrected? as f64)),
    ("pcie_receive_bytes_per_second", Kind::Gauge, "PCIe traffic to the GPU.", |r| Some(r.pcie_rx_bytes_per_second? as f64)),
    ("pcie_transmit_bytes_per_second", Kind::Gauge, "PCIe traffic from the GPU.", |r| Some(r.pcie_tx_bytes_per_second? as f64)),
    ("nvlink_receive_bytes_total", Kind::Counter, "NVLink data received.", |r| Some(r.nvlink_rx_bytes? as f64)),
    ("nvlink_transmit_bytes_total", Kind::Counter, "NVLink data sent.", |r| Some(r.nvlink_tx_bytes? as f64)),
];

/// The other meters of a MIG device are its parent's, and would be summed twice.
const MIG_METERS: [&str; 2] = ["memory_used_bytes", "memory_total_bytes"];

#[rustfmt::skip]
const ACTIVITY: [(&str, &str, Percent); 4] = [
    ("sm_active_ratio", "Share of SMs that were busy", |a| a.sm_active_percent),
    ("sm_occupancy_ratio", "Share of the most warps that were resident", |a| a.sm_occupancy_percent),
    ("tensor_active_ratio", "Share of time in which tensor cores worked", |a| a.tensor_active_percent),
    ("memory_bandwidth_ratio", "Share of the memory's peak bandwidth in use", |a| a.memory_bandwidth_percent),
];

#[rustfmt::skip]
const PER_PROCESS: [(&str, Kind, &str, Total); 5] = [
    ("gpu_time_seconds_total", Kind::Counter, "Time in kernels, copies and memsets.", |t| t.gpu_ns as f64 / SECOND as f64),
    ("launches_total", Kind::Counter, "Kernels launched.", |t| t.launches as f64),
    ("gpu_time_estimated_seconds_total", Kind::Counter, "The part of GPU time that was scaled up from windows.", |t| t.estimated_ns as f64 / SECOND as f64),
    ("overhead_ratio", Kind::Gauge, "What the shim reckons that tracing adds to the run time.", |t| f64::from(t.governed.overhead_ppm) / 1e6),
    ("over_budget", Kind::Gauge, "1 if the shim cannot hold --max-overhead.", |t| f64::from(t.governed.over_budget.min(1))),
];

/// A page of metrics in Prometheus's text format.
#[derive(Default)]
pub struct Exposition(pub(crate) String);

fn labels<const N: usize>(pairs: [(&str, &str); N]) -> Labels {
    pairs.map(|(key, value)| (key.into(), value.into())).into()
}

fn device_labels(reading: &DeviceReading) -> Labels {
    let mut all = labels([
        ("gpu_uuid", &reading.device.uuid),
        ("gpu_model", &reading.device.model),
    ]);
    all.extend((reading.parent_uuid.clone()).map(|uuid| ("gpu_parent_uuid".into(), uuid)));
    all
}

pub(super) fn process_labels(totals: &ProcessTotals) -> Labels {
    let mut all = labels([
        ("pid", &totals.process.pid.to_string()),
        ("process", &totals.process.name),
    ]);
    for (key, value) in &totals.process.labels {
        let key = key.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let key = if key.starts_with(|c: char| c.is_ascii_alphabetic()) {
            key
        } else {
            format!("label_{key}")
        };
        if all.iter().all(|(known, _)| *known != key) {
            all.push((key, value.clone()));
        }
    }
    all
}

impl Exposition {
    /// Adds a family, whose name gets gpufl's prefix.
    pub fn add(
        &mut self,
        name: &str,
        kind: Kind,
        help: &str,
        samples: impl IntoIterator<Item = (Labels, f64)>,
    ) {
        let kind = match kind {
            Kind::Counter => "counter",
            Kind::Gauge => "gauge",
        };
        let _ = writeln!(
            self.0,
            "# HELP gpufl_{name} {help}\n# TYPE gpufl_{name} {kind}"
        );
        for (labels, value) in samples {
            let escaped = |value: &str| {
                value
                    .replace('\\', r"\\")
                    .replace('"', r#"\""#)
                    .replace('\n', r"\n")
            };
            let pairs: Vec<_> = labels
                .iter()
                .map(|(key, value)| format!("{key}=\"{}\"", escaped(value)))
                .collect();
            let labels = if pairs.is_empty() {
                String::new()
            } else {
                format!("{{{}}}", pairs.join(","))
            };
            let _ = writeln!(self.0, "gpufl_{name}{labels} {value}");
        }
    }

    fn add_one(&mut self, name: &str, kind: Kind, help: &str, value: Option<f64>) {
        self.add(name, kind, help, value.map(|value| (Vec::new(), value)));
    }

    pub(crate) fn add_totals(&mut self, totals: &Totals) {
        // A program that execs itself is there twice for a moment, and a series must not be.
        let latest: BTreeMap<_, _> = totals
            .processes
            .iter()
            .map(|totals| (totals.process.pid, totals))
            .collect();
        let processes = || latest.values().filter(|totals| totals.state.is_some());
        for (name, kind, help, value) in PER_PROCESS {
            let samples = processes().map(|totals| (process_labels(totals), value(totals)));
            self.add(name, kind, help, samples);
        }

        let count = |state| {
            (
                labels([("state", state)]),
                processes()
                    .filter(|totals| totals.state == Some(state))
                    .count() as f64,
            )
        };
        self.add(
            "processes",
            Kind::Gauge,
            "GPU processes, by whether they are traced or why not.",
            crate::states::of_live_processes().map(count),
        );

        let mut losses: BTreeMap<_, _> = crate::losses::all().map(|reason| (reason, 0)).collect();
        losses.extend(&totals.losses);
        let losses = losses
            .into_iter()
            .map(|(reason, count)| (labels([("reason", reason)]), count as f64));
        self.add(
            "losses_total",
            Kind::Counter,
            "Events that were dropped, or kept in part.",
            losses,
        );

        if let Some(reading) = &totals.reading {
            self.add_devices(&reading.devices);
            self.add_activity(&reading.devices, &latest);
            self.add_one(
                "host_cpu_utilization_ratio",
                Kind::Gauge,
                "Busy share of the host's CPUs.",
                reading
                    .host
                    .cpu_utilization_percent
                    .map(|percent| percent / 100.0),
            );
            self.add_one(
                "host_memory_used_bytes",
                Kind::Gauge,
                "The host's memory in use.",
                reading.host.memory_used_bytes.map(|bytes| bytes as f64),
            );
        }
    }

    fn add_devices(&mut self, readings: &[DeviceReading]) {
        let of = device_labels;
        for (name, kind, help, meter) in METERS {
            self.add(
                &format!("device_{name}"),
                kind,
                help,
                readings
                    .iter()
                    .filter(|reading| reading.parent_uuid.is_none() || MIG_METERS.contains(&name))
                    .filter_map(|reading| Some((of(reading), meter(reading)?))),
            );
        }
        let whole_gpus = readings.iter().filter(|it| it.parent_uuid.is_none());
        let throttled = whole_gpus.flat_map(|reading| {
            let reasons = reading
                .throttle_reasons
                .iter()
                .flat_map(|reasons| reasons.split_terminator(','));
            reasons.map(move |reason| ([of(reading), labels([("reason", reason)])].concat(), 1.0))
        });
        self.add(
            "device_throttled",
            Kind::Gauge,
            "One for each reason that holds the clocks down.",
            throttled,
        );
        let used = readings.iter().flat_map(|reading| {
            let by_pid = reading.tenants.memory.iter();
            by_pid.filter_map(move |(pid, &bytes)| {
                Some((
                    [of(reading), labels([("pid", &pid.to_string())])].concat(),
                    bytes? as f64,
                ))
            })
        });
        self.add(
            "device_process_memory_bytes",
            Kind::Gauge,
            "Memory that a process uses on a GPU.",
            used,
        );
    }

    /// The activity of each GPU, and of each process whose job has a GPU to itself.
    fn add_activity(&mut self, readings: &[DeviceReading], by_pid: &BTreeMap<u32, &ProcessTotals>) {
        let known = |pid| by_pid.get(&pid).map(|totals| &totals.process);
        let mut tenants = Vec::new();
        for reading in readings {
            for totals in (reading.tenants.memory.keys()).filter_map(|pid| by_pid.get(pid)) {
                // A process's own label can be spelt like these once it is made valid.
                let (mut labels, device) = (process_labels(totals), device_labels(reading));
                labels.retain(|(key, _)| device.iter().all(|(taken, _)| taken != key));
                let is_shared = reading.is_shared(&totals.process, known);
                tenants.push(([labels, device].concat(), is_shared, reading.activity));
            }
        }
        for (name, help, percent) in ACTIVITY {
            let ratio = |activity: &Activity| Some(percent(activity)? / 100.0);
            let gpus = readings.iter();
            let gpus = gpus.filter_map(|it| Some((device_labels(it), ratio(&it.activity)?)));
            self.add(
                &format!("device_{name}"),
                Kind::Gauge,
                &format!("{help}."),
                gpus,
            );
            let alone = tenants.iter().filter(|(_, is_shared, _)| !is_shared);
            let alone =
                alone.filter_map(|(labels, _, activity)| Some((labels.clone(), ratio(activity)?)));
            let help = format!("{help}, on a GPU that the job has to itself.");
            self.add(&format!("job_{name}"), Kind::Gauge, &help, alone);
        }
        let shared = tenants.into_iter();
        self.add(
            "job_gpu_shared",
            Kind::Gauge,
            "1 if another job works on the process's GPU, so that activity cannot be split.",
            shared.map(|(labels, is_shared, _)| (labels, u8::from(is_shared).into())),
        );
    }

    /// What the agent itself costs.
    pub(crate) fn add_own_use(&mut self, map_entries: usize) {
        let cpu = nix::time::clock_gettime(nix::time::ClockId::CLOCK_PROCESS_CPUTIME_ID)
            .ok()
            .map(|time| std::time::Duration::from(time).as_secs_f64());
        let memory = host::kibibytes(
            &std::fs::read_to_string("/proc/self/smaps_rollup").unwrap_or_default(),
            // Each ring is mapped twice, and the resident size would count it twice.
            "Pss",
        );
        let files = std::fs::read_dir("/proc/self/fd")
            .ok()
            .map(|files| files.count() as f64);
        self.add_one(
            "agent_cpu_seconds_total",
            Kind::Counter,
            "The agent's own CPU time.",
            cpu,
        );
        self.add_one(
            "agent_resident_memory_bytes",
            Kind::Gauge,
            "The agent's own memory.",
            memory.map(|bytes| bytes as f64),
        );
        self.add_one(
            "agent_open_files",
            Kind::Gauge,
            "The agent's file descriptors.",
            files,
        );
        self.add_one(
            "agent_map_entries",
            Kind::Gauge,
            "Entries in the agent's eBPF maps.",
            Some(map_entries as f64),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_processes_text_stays_inside_its_labels() {
        let process = gpufl_store::Process {
            id: gpufl_store::ProcessId(1),
            pid: 7,
            name: "a\"} 1\n\\".into(),
            start: Default::default(),
            labels: [
                ("9.k/x".into(), "v".into()),
                ("pid".into(), "forged".into()),
            ]
            .into(),
        };
        let mut page = Exposition::default();
        let processes = vec![ProcessTotals {
            process,
            state: Some("traced"),
            gpu_ns: SECOND / 2,
            launches: 3,
            estimated_ns: 0,
            governed: Default::default(),
            communicators: Vec::new(),
        }];
        page.add_totals(&Totals {
            processes,
            ..Totals::default()
        });
        for line in [
            r#"gpufl_gpu_time_seconds_total{pid="7",process="a\"} 1\n\\",label_9_k_x="v"} 0.5"#,
            r#"gpufl_processes{state="traced"} 1"#,
            r#"gpufl_processes{state="no_shim"} 0"#,
            r#"gpufl_losses_total{reason="call_ring_full"} 0"#,
        ] {
            assert!(
                page.0.lines().any(|found| found == line),
                "{line} is not in {}",
                page.0
            );
        }
    }
}
