//! The tables about GPUs and kernels.

use gpufl_query::report::{Configuration, Device, Quantiles, Report, Resource};
use gpufl_query::units::{self, counted, duration, share};

use crate::document::{Block, Cell, Column, Subject, Table};

pub(super) fn device_cell(device: &Device) -> Cell {
    Cell::shortened(&device.name, &device.device_uuid)
}

pub fn devices(report: &Report, rows: usize) -> Table {
    let columns = [
        Column::word("GPU"),
        Column::name("Model"),
        Column::name("Host").optional(),
        Column::number("Busy share"),
        Column::number("Busy"),
        Column::number("Selected"),
        Column::number("Idle"),
        Column::number("Unobserved"),
    ];
    Table::of(columns, &report.devices, rows, |device| {
        let selected =
            (device.selected_busy_ns != device.busy_ns).then_some(device.selected_busy_ns);
        [
            device_cell(device),
            Cell::text(&device.model),
            Cell::text(&device.host),
            Cell::maybe(device.busy_share, Cell::share).estimated(device.estimated),
            Cell::duration(device.busy_ns).estimated(device.estimated),
            Cell::maybe(selected, Cell::duration).estimated(device.estimated),
            Cell::duration(device.idle_ns).estimated(device.estimated),
            Cell::duration(device.unobserved_ns),
        ]
    })
}

/// The median, P90, P99, minimum and maximum.
fn quantiles(all: Option<Quantiles>) -> [Cell; 5] {
    let values = all.map(|q| [q.median_ns, q.p90_ns, q.p99_ns, q.min_ns, q.max_ns]);
    std::array::from_fn(|at| Cell::maybe(values, |values| Cell::duration(values[at])))
}

pub fn kernel_summary(report: &Report) -> Option<Block> {
    let totals = &report.totals;
    let mut text = format!(
        "{} in {}",
        counted(totals.kernel_count, "execution"),
        duration(totals.kernel_ns as f64)
    );
    text += &format!(": mean {}", duration(totals.kernel_mean_ns? as f64));
    if totals.kernel_duration.is_some() {
        let named = ["median", "P90", "P99", "min", "max"]
            .into_iter()
            .zip(quantiles(totals.kernel_duration));
        text.extend(named.map(|(name, cell)| format!(", {name} {}", cell.text)));
    }
    Some(Block::Paragraph(format!(
        "{}{text}.",
        if totals.estimated { "~" } else { "" }
    )))
}

pub fn kernels(report: &Report, rows: usize) -> Table {
    let columns = [
        Column::name("Kernel"),
        Column::number("Share"),
        Column::number("Total"),
        Column::number("Count"),
        Column::number("Mean"),
        Column::number("Median").optional(),
        Column::number("P90").optional(),
        Column::number("P99").optional(),
        Column::number("Min").optional(),
        Column::number("Max").optional(),
    ];
    Table::of(columns, &report.kernels, rows, |kernel| {
        let [median, p90, p99, min, max] =
            quantiles(kernel.duration).map(|cell| cell.estimated(kernel.estimated));
        let mark = if kernel.instrumented {
            "[instrumented] "
        } else {
            ""
        };
        [
            Cell::shortened(&format!("{mark}{}", kernel.short_name), &kernel.name)
                .about(Subject::Operation(kernel.name.to_string())),
            Cell::share(share(kernel.total_ns, report.totals.gpu_time_ns))
                .estimated(kernel.estimated),
            Cell::duration(kernel.total_ns).estimated(kernel.estimated),
            Cell::count(kernel.count).estimated(kernel.estimated),
            Cell::maybe(kernel.mean_ns, Cell::duration).estimated(kernel.estimated),
            median,
            p90,
            p99,
            min,
            max,
        ]
    })
}

fn dimensions(sides: [u32; 3]) -> Cell {
    let used = sides.iter().rposition(|side| *side != 1).unwrap_or(0) + 1;
    let texts = sides.map(|side| side.to_string());
    let volume = sides.into_iter().map(f64::from).product();
    Cell::number(volume, |_| texts[..used].join("×"))
}

/// Each kernel in the launch configuration that took most of its time.
pub fn configurations(report: &Report, rows: usize) -> Table {
    let columns = [
        Column::name("Kernel"),
        Column::number("Grid"),
        Column::number("Block"),
        Column::number("Occupancy"),
        Column::word("Limit"),
        Column::number("Waves"),
        Column::number("Regs").optional(),
        Column::number("Shared").optional(),
        Column::number("Local").optional(),
        Column::number("Variants").optional(),
    ];
    let kernels = report.kernels.iter();
    let launched = kernels.filter(|kernel| !kernel.configurations.is_empty());
    Table::of(columns, launched, rows, |kernel| {
        let usual @ Configuration { occupancy, .. } = &kernel.configurations[0];
        let variants = kernel.configurations.iter();
        let variants = variants.filter(|other| other.device_uuid == usual.device_uuid);
        let limit = occupancy.map(|occupancy| match occupancy.limited_by {
            Resource::Warps => "warps",
            Resource::Registers => "registers",
            Resource::SharedMemory => "shared",
            Resource::Blocks => "blocks",
        });
        [
            Cell::operation(&report.short_names, &kernel.name),
            dimensions(usual.grid),
            dimensions(usual.block),
            Cell::maybe(*occupancy, |occupancy| Cell::share(occupancy.theoretical)),
            Cell::maybe(limit, Cell::text),
            Cell::maybe(*occupancy, |occupancy| {
                Cell::number(occupancy.waves_per_sm, units::decimal)
            }),
            Cell::count(usual.registers.into()),
            Cell::bytes(
                u64::from(usual.static_shared_bytes) + u64::from(usual.dynamic_shared_bytes),
            ),
            Cell::bytes(usual.local_bytes.into()),
            Cell::count(variants.count() as u64),
        ]
    })
}

pub fn queue_delay(report: &Report, rows: usize) -> Table {
    let [median, p90, p99, min, max] = ["Median", "P90", "P99", "Min", "Max"].map(Column::number);
    let devices = report.devices.iter();
    let known = devices.filter(|device| device.queue_delay.is_some());
    let columns = [Column::word("GPU"), median, p90, p99, min, max];
    Table::of(columns, known, rows, |device| {
        let [median, p90, p99, min, max] = quantiles(device.queue_delay);
        [device_cell(device), median, p90, p99, min, max]
    })
}

pub fn ranks(report: &Report, rows: usize) -> Table {
    let columns = [
        Column::word("Rank"),
        Column::name("Job").optional(),
        Column::name("Host"),
        Column::number("PID"),
        Column::number("Compute"),
        Column::number("NCCL"),
        Column::number("Overlap"),
        Column::number("NCCL hidden"),
    ];
    Table::of(columns, &report.ranks, rows, |rank| {
        [
            Cell::maybe(rank.rank.as_ref(), Cell::text),
            Cell::maybe(rank.job_id.as_ref(), Cell::text),
            Cell::text(&rank.process_ref.host),
            Cell::id(rank.process_ref.pid),
            Cell::duration(rank.compute_ns),
            Cell::duration(rank.collective_ns),
            Cell::duration(rank.overlap_ns),
            Cell::share(share(rank.overlap_ns, rank.collective_ns)),
        ]
    })
}

pub fn power(report: &Report, rows: usize) -> Table {
    let columns = [
        Column::word("GPU"),
        Column::name("Measured on"),
        Column::number("Mean"),
        Column::number("Peak"),
        Column::number("Energy"),
        Column::number("Throttled"),
        Column::name("Reasons").optional(),
        Column::number("Peak memory").optional(),
        Column::number("Hottest").optional(),
    ];
    let devices = report.devices.iter();
    let measured = devices.filter(|device| device.readings != Default::default());
    let watts = |value| Cell::number(value, |watts| format!("{watts:.0} W"));
    Table::of(columns, measured, rows, |device| {
        let readings = &device.readings;
        let reasons = readings
            .throttle_reasons
            .keys()
            .cloned()
            .reduce(|all, reason| format!("{all}, {reason}"));
        [
            device_cell(device),
            Cell::maybe(readings.parent_uuid.as_ref(), Cell::text),
            Cell::maybe(readings.mean_power_watts, watts),
            Cell::maybe(readings.max_power_watts, watts),
            Cell::maybe(readings.energy_joules, |joules| {
                Cell::number(joules, units::energy)
            }),
            Cell::maybe(readings.throttled_ns, Cell::duration),
            Cell::maybe(reasons, Cell::text),
            Cell::maybe(readings.max_memory_used_bytes, Cell::bytes),
            Cell::maybe(readings.max_temperature_celsius, |degrees| {
                Cell::number(degrees.into(), |c| format!("{c} °C"))
            }),
        ]
    })
}
