//! The sections on SM, tensor-core and memory activity.

use gpufl_query::report::{GpuActivity, Report};

use super::gpu::device_cell;
use crate::document::{Block, Cell, Column, Document, Table};

const SHARED: &str = "A GPU's counters cannot be split between jobs, so these figures leave out \
    the time in which a job shared its GPU.";

pub fn section(document: &mut Document, report: &Report, rows: usize) {
    document.table("Activity", by_gpu(report, rows));
    let jobs = &report.job_activity;
    let is_shared = jobs.iter().any(|job| job.shared_ns > 0);
    // With one job on one GPU, the table would repeat the one above.
    if is_shared || jobs.len() > 1 || jobs.iter().any(|job| job.gpus > 1) {
        let note = is_shared.then(|| Block::Paragraph(SHARED.into()));
        let table = Block::Table(by_job(report, rows));
        document.section("Activity by job", note.into_iter().chain([table]));
    }
}

fn columns() -> [Column; 4] {
    ["SMs active", "Occupancy", "Tensor cores", "Bandwidth"].map(Column::number)
}

fn cells(activity: &GpuActivity) -> [Cell; 4] {
    let shares = [
        activity.sm_active_share,
        activity.sm_occupancy_share,
        activity.tensor_active_share,
        activity.memory_bandwidth_share,
    ];
    shares.map(|share| Cell::maybe(share, Cell::share))
}

fn by_gpu(report: &Report, rows: usize) -> Table {
    let [sm, occupancy, tensor, memory] = columns();
    let columns = [Column::word("GPU"), sm, occupancy, tensor, memory];
    let devices = report.devices.iter();
    let measured = devices.filter_map(|device| Some((device, device.activity?)));
    Table::of(columns, measured, rows, |(device, activity)| {
        let [sm, occupancy, tensor, memory] = cells(&activity);
        [device_cell(device), sm, occupancy, tensor, memory]
    })
}

fn by_job(report: &Report, rows: usize) -> Table {
    let [sm, occupancy, tensor, memory] = columns();
    let columns = [
        Column::name("Job"),
        Column::number("GPUs").optional(),
        sm,
        occupancy,
        tensor,
        memory,
        Column::number("Alone").optional(),
        Column::number("Shared"),
    ];
    Table::of(columns, &report.job_activity, rows, |job| {
        let [sm, occupancy, tensor, memory] = cells(&job.activity);
        let process = job.process_ref.as_ref().map(|it| {
            let short = format!("{} ({})", it.process, it.pid);
            Cell::shortened(&short, &format!("{short} on {}", it.host))
        });
        let time = |ns| Cell::maybe((ns > 0).then_some(ns), Cell::duration);
        [
            process.unwrap_or_else(|| Cell::maybe(job.job.as_ref(), Cell::text)),
            Cell::count(job.gpus as u64),
            sm,
            occupancy,
            tensor,
            memory,
            time(job.activity.measured_ns),
            time(job.shared_ns),
        ]
    })
}
