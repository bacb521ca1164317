//! Arranges a report into a document: which sections, in what order, with what columns.

mod activity;
pub mod diff;
pub mod gpu;
mod inside;
mod memory;
pub mod nccl;
pub mod program;
mod pytorch;
pub mod recording;
mod shapes;
pub mod steps;

use gpufl_query::report::{Finding, LoopKind, Report};
use gpufl_query::units::{counted, duration, percent};

use crate::document::{Block, Cell, Document};

pub const FINDINGS: &str = "Findings";
pub const IDLE_TIME: &str = "Idle time";

/// The document of a report on `title`, with at most `rows` rows in each table.
pub fn report(report: &Report, title: &str, rows: usize) -> Document {
    let mut document = Document::new(title.into(), subtitle(report));
    nccl::hangs(&mut document, report, rows);
    let mut findings: Vec<_> = report.findings.iter().map(callout).collect();
    if findings.is_empty() {
        findings.push(Block::Paragraph(match report.totals.gpu_time_ns {
            _ if !report.hangs.is_empty() || report.late_rank.is_some() => {
                "Nothing else stands out.".into()
            }
            0 => "No GPU time was recorded. Coverage, below, says whether each process was traced."
                .into(),
            _ => "Nothing stands out.".into(),
        }));
    }
    document.section(FINDINGS, findings);
    document.section("Notes", report.notes.iter().cloned().map(Block::Paragraph));
    memory::out_of_memory(&mut document, &report.memory, rows);
    document.section("Steps", steps::loops(report, rows));
    document.table("Slow steps", steps::slow(report, rows));
    document.table("Phases", steps::phases(report));
    document.table("GPUs", gpu::devices(report, rows));
    activity::section(&mut document, report, rows);
    document.table("Groups", recording::groups(report, rows));
    document.table("Source lines", program::lines(report, rows));
    pytorch::sections(&mut document, report, rows);
    document.table(IDLE_TIME, program::idle(report, rows));
    document.table("Ranges", program::ranges(report, rows));
    let kernels = Block::Table(gpu::kernels(report, rows));
    document.section(
        "Kernels",
        gpu::kernel_summary(report).into_iter().chain([kernels]),
    );
    shapes::section(&mut document, report, rows);
    document.table("Occupancy", gpu::configurations(report, rows));
    inside::sections(&mut document, report, rows);
    document.section("Stacks", program::stacks(report, rows));
    document.table("Launches", program::launches(report, rows));
    document.table("Copies", program::transfers(report, rows));
    document.table("Waits", program::waits(report, rows));
    memory::peak(&mut document, &report.memory, rows);
    document.table("Allocations", program::allocations(report, rows));
    document.table("Queue delay", gpu::queue_delay(report, rows));
    document.table("Collectives", nccl::collectives(report, rows));
    document.table("Ranks", gpu::ranks(report, rows));
    document.table("Power", gpu::power(report, rows));
    document.table("Processes", recording::processes(report, rows));
    document.section("Coverage", recording::coverage(report, rows));
    document.section("Losses", [recording::losses(report)]);
    document.section("Recording", recording::recordings(report, rows));
    document
}

fn subtitle(report: &Report) -> String {
    let hosts = foldhash::HashSet::from_iter(
        report
            .processes
            .iter()
            .map(|process| &process.process_ref.host),
    );
    let mut text = format!(
        "{} from {}: {} on {} and {}",
        duration(report.wall_ns as f64),
        recording::to_second(&report.start),
        counted(report.processes.len() as u64, "process"),
        counted(hosts.len() as u64, "host"),
        counted(report.devices.len() as u64, "GPU"),
    );
    if !report.filters.is_empty() {
        text += &format!(", selected by {}", report.filters.join(" "));
    }
    text
}

/// The share of the time in which GPUs were busy: in the steady state, and in all.
fn busy(report: &Report) -> (Option<Cell>, Cell) {
    let totals = &report.totals;
    let rough = report.devices.iter().any(|device| device.estimated);
    let all = totals.busy_share.filter(|_| totals.busy_ns > 0);
    let steady = report.steady_state.as_ref();
    (
        steady.map(|it| Cell::maybe(it.busy_share, Cell::share).estimated(rough)),
        Cell::maybe(all, Cell::share).estimated(rough),
    )
}

/// The figures that matter most, each under its name. The step comes first, since a fix that
/// shortens its kernels leaves the GPU less busy.
pub fn headlines(report: &Report) -> Vec<(&'static str, String)> {
    let totals = &report.totals;
    let rough = report.devices.iter().any(|device| device.estimated);
    let mut cells = Vec::new();
    if let Some((main, median, gpu_time)) = steps::main_loop(report) {
        let names = match main.kind {
            LoopKind::Request => ["Median request", "GPU time a request"],
            _ => ["Median step", "GPU time a step"],
        };
        cells.extend(names.into_iter().zip([median, gpu_time]));
    }
    match busy(report) {
        (Some(steady), all) => cells.extend([("GPU busy", steady), ("Busy in all phases", all)]),
        (None, all) => cells.push(("GPU busy", all)),
    }
    cells.extend([
        (
            "GPU time",
            Cell::duration(totals.gpu_time_ns).estimated(totals.estimated),
        ),
        ("Idle", Cell::duration(totals.idle_ns).estimated(rough)),
        (
            "Kernels",
            Cell::count(totals.kernel_count).estimated(totals.estimated),
        ),
        (
            "Median kernel",
            Cell::maybe(totals.kernel_duration, |all| Cell::duration(all.median_ns))
                .estimated(totals.estimated),
        ),
        ("CPU waits", Cell::duration(totals.wait_ns)),
    ]);
    Vec::from_iter(cells.into_iter().map(|(name, cell)| (name, cell.text)))
}

fn stake(finding: &Finding) -> String {
    let (all, share) = (duration(finding.at_stake_ns as f64), percent(finding.share));
    match finding.per_step_ns {
        Some(ns) => format!(
            "{} a step at stake ({share}), {all} in all",
            duration(ns as f64)
        ),
        None if finding.one_off => format!("{all} at stake ({share}), one-off"),
        None => format!("{all} at stake ({share})"),
    }
}

/// A finding in one line.
pub fn finding_in_brief(finding: &Finding) -> String {
    let place = finding.source.as_ref().map(|line| format!(" in {line}"));
    format!(
        "{}{}: {}",
        finding.title,
        place.unwrap_or_default(),
        stake(finding)
    )
}

fn callout(finding: &Finding) -> Block {
    let line = finding.source.iter().map(|line| ("Line", line.full()));
    let facts = line.chain([
        ("Evidence", finding.evidence.clone()),
        ("Fix", finding.advice.clone()),
    ]);
    Block::Callout {
        title: finding.title.into(),
        stake: stake(finding),
        facts: facts.collect(),
    }
}

/// The few lines that `gpufl record` prints when the job ends.
pub fn summary(report: &Report, title: &str) -> Document {
    const ROWS: usize = 3;
    let totals = &report.totals;
    let step = steps::main_loop(report).map(|(main, median, gpu_time)| {
        let (noun, median, gpu_time) = (main.kind.noun(), median.text, gpu_time.text);
        format!("Each {noun} takes {median}, with {gpu_time} of GPU time. In all, ")
    });
    let mut subtitle = format!(
        "{}{} in {} of GPU time",
        step.unwrap_or_default(),
        counted(totals.kernel_count, "kernel"),
        duration(totals.gpu_time_ns as f64)
    );
    if totals.busy_ns > 0 && totals.busy_share.is_some() {
        subtitle += &match busy(report) {
            (Some(steady), _) => format!(", busy {} of the steady state", steady.text),
            (None, all) => format!(", busy {} of the traced time", all.text),
        };
    }
    if totals.untimed_launches > 0 {
        subtitle += &format!(
            "; {} with no GPU record",
            counted(totals.untimed_launches, "launch")
        );
    }
    let mut document = Document::new(format!("gpufl recorded {title}"), subtitle);
    let hangs = report.hangs.iter().take(ROWS).map(nccl::in_brief);
    let hangs = hangs.chain(report.late_rank.iter().map(nccl::late_rank));
    let findings = report.findings.iter().take(ROWS).map(finding_in_brief);
    document.section(FINDINGS, hangs.chain(findings).map(Block::Message));
    document.section("Steps", steps::loops(report, ROWS));
    document.table("Source lines", program::lines(report, ROWS));
    document.table("Kernels", gpu::kernels(report, ROWS));
    document.section("Memory", memory::in_brief(&report.memory));
    let untraced = recording::untraced(report, 2 * ROWS);
    document.section("Not traced", untraced.into_iter().map(Block::Message));
    document.section(
        "Losses",
        (!report.losses.is_empty()).then(|| recording::losses(report)),
    );
    document
}
