//! The sections on GPU memory: out-of-memory errors, and the peak.

use gpufl_query::report::{Held, Memory, MemorySnapshot, OutOfMemory};
use gpufl_query::units::{self, counted, share};

use crate::document::{Block, Cell, Column, Document, Table};

/// A figure of which more than this is estimated is marked.
const ESTIMATED_SHARE: f64 = 0.01;

fn bytes(bytes: u64) -> String {
    units::bytes(bytes as f64)
}

/// The latest error in full, and then a row for each line that had any.
pub fn out_of_memory(document: &mut Document, memory: &Memory, rows: usize) {
    let Some(latest) = memory.out_of_memory.first() else {
        return;
    };
    let asked = ("Asked for", bytes(latest.requested_bytes));
    let errors = ("Errors", format!("{} at this line", latest.count));
    let mut blocks = snapshot(&latest.snapshot, "Line", [asked, errors], rows);
    if memory.out_of_memory.len() > 1 {
        let columns = [
            Column::name("Failed at"),
            Column::number("Pid"),
            Column::number("GPU"),
            Column::number("Errors"),
            Column::number("Asked for"),
            Column::number("Allocated"),
        ];
        let table = Table::of(columns, &memory.out_of_memory, rows, |error| {
            [
                Cell::line(&error.snapshot.source),
                Cell::id(error.snapshot.process_ref.pid),
                Cell::id(error.snapshot.device_index),
                Cell::count(error.count),
                Cell::bytes(error.requested_bytes),
                Cell::bytes(error.snapshot.allocated_bytes),
            ]
        });
        blocks.push(Block::Table(table));
    }
    if memory.peaks.is_empty() {
        blocks.extend(notes(memory));
    }
    document.section("Out of memory", blocks);
}

/// The highest peak in full, and then a row for each process and GPU.
pub fn peak(document: &mut Document, memory: &Memory, rows: usize) {
    let mut blocks = Vec::new();
    if let Some(highest) = memory.peaks.first() {
        blocks = snapshot(highest, "Reached at", [], rows);
    } else if !memory.out_of_memory.is_empty() {
        return;
    }
    if memory.peaks.len() > 1 {
        let columns = [
            Column::name("Process"),
            Column::number("Pid"),
            Column::number("GPU"),
            Column::number("Allocated"),
            Column::number("Reserved"),
            Column::name("Mostly from").optional(),
        ];
        blocks.push(Block::Table(Table::of(
            columns,
            &memory.peaks,
            rows,
            |peak| {
                [
                    Cell::text(&peak.process_ref.process),
                    Cell::id(peak.process_ref.pid),
                    Cell::id(peak.device_index),
                    Cell::bytes(peak.allocated_bytes),
                    Cell::bytes(peak.reserved_bytes),
                    Cell::maybe(peak.lines.first(), |line| Cell::line(&line.source)),
                ]
            },
        )));
    }
    document.section("Peak memory", blocks.into_iter().chain(notes(memory)));
}

/// The latest error, the highest peak and the notes, each in one line.
pub fn in_brief(memory: &Memory) -> impl Iterator<Item = Block> {
    let most = |snapshot: &MemorySnapshot| {
        let line = snapshot.lines.first();
        let text = line.map(|it| format!(", {} of it from {}", bytes(it.held.bytes), it.source));
        format!(
            "{} allocated{}",
            bytes(snapshot.allocated_bytes),
            text.unwrap_or_default()
        )
    };
    let error = memory.out_of_memory.first().map(|error: &OutOfMemory| {
        format!(
            "{} in {}: asked for {} with {}",
            counted(error.count, "out-of-memory error"),
            error.snapshot.source,
            bytes(error.requested_bytes),
            most(&error.snapshot)
        )
    });
    let peak = memory
        .peaks
        .first()
        .map(|peak| format!("Peak: {}", most(peak)));
    error
        .into_iter()
        .chain(peak)
        .map(Block::Message)
        .chain(notes(memory))
}

fn notes(memory: &Memory) -> impl Iterator<Item = Block> {
    memory.notes.iter().cloned().map(Block::Paragraph)
}

fn snapshot<const N: usize>(
    snapshot: &MemorySnapshot,
    line_title: &'static str,
    more: [(&'static str, String); N],
    rows: usize,
) -> Vec<Block> {
    let process = &snapshot.process_ref;
    let capacity = snapshot
        .device_bytes
        .map(|all| format!(" of the GPU's {}", bytes(all)));
    let mut facts = vec![(line_title, snapshot.source.full())];
    facts.extend(
        snapshot
            .module
            .as_deref()
            .map(|path| ("Module", path.into())),
    );
    facts.extend(more);
    facts.extend([
        ("Allocated", bytes(snapshot.allocated_bytes)),
        (
            "Reserved",
            bytes(snapshot.reserved_bytes) + &capacity.unwrap_or_default(),
        ),
        (
            "Process",
            format!(
                "{} ({}) on cuda:{}",
                process.process, process.pid, snapshot.device_index
            ),
        ),
        ("Time", snapshot.time.clone()),
    ]);
    let lines = snapshot
        .lines
        .iter()
        .map(|it| (Cell::line(&it.source), it.held));
    let modules = snapshot.modules.iter().map(|module| {
        let path = module.path.as_deref().unwrap_or("[no module]");
        (Cell::text(path), module.held)
    });
    vec![
        Block::Facts(facts),
        holders("Allocated by line", lines, snapshot.allocated_bytes, rows),
        holders(
            "Allocated in module",
            modules,
            snapshot.allocated_bytes,
            rows,
        ),
    ]
}

fn holders(
    title: &'static str,
    holders: impl Iterator<Item = (Cell, Held)>,
    whole: u64,
    rows: usize,
) -> Block {
    let columns = [
        Column::name(title),
        Column::number("Share"),
        Column::number("Bytes"),
        Column::number("In backward").optional(),
    ];
    Block::Table(Table::of(columns, holders, rows, |(name, held)| {
        let estimated = share(held.estimated_bytes, held.bytes) > ESTIMATED_SHARE;
        let backward = Some(held.backward_bytes).filter(|&bytes| bytes > 0);
        [
            name,
            Cell::share(share(held.bytes, whole)).estimated(estimated),
            Cell::bytes(held.bytes).estimated(estimated),
            Cell::maybe(backward, Cell::bytes).estimated(estimated),
        ]
    }))
}
