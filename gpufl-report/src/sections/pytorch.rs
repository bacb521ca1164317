//! The tables in PyTorch's terms: modules, operators and classes of kernel.

use gpufl_query::report::{Breakdown, Passes, PyTorchTotals, Report, fold_repeated};
use gpufl_query::units::{duration, percent, share};

use crate::document::{Block, Cell, Column, Document, Subject, Table};

/// Adding gradients to parameters has no forward operator, so a little is always unlinked.
const MIN_UNLINKED_SHARE: f64 = 0.01;

pub fn sections(document: &mut Document, report: &Report, rows: usize) {
    let (breakdown, whole_ns) = (&report.breakdown, report.totals.gpu_time_ns);
    let Some(totals) = &breakdown.pytorch else {
        return;
    };
    let table = Block::Table(modules(breakdown, whole_ns, rows));
    let notes = missing(breakdown, totals, whole_ns).map(Block::Paragraph);
    document.section("Modules", [table].into_iter().chain(notes));
    document.table("Operators", operators(report, rows));
    document.table("Kernel classes", classes(report, rows));
}

/// The share, the total, and the two passes. Without a backward pass, the total says it all.
fn time_cells(time: Passes, whole_ns: u64) -> [Cell; 4] {
    let pass = |ns| Cell::maybe((time.backward_ns > 0).then_some(ns), Cell::duration);
    let cells = [
        Cell::share(share(time.total_ns(), whole_ns)),
        Cell::duration(time.total_ns()),
        pass(time.forward_ns),
        pass(time.backward_ns),
    ];
    cells.map(|cell| cell.estimated(time.estimated))
}

fn modules(breakdown: &Breakdown, whole_ns: u64, rows: usize) -> Table {
    let columns = [
        Column::name("Module"),
        Column::number("Share"),
        Column::number("GPU time"),
        Column::number("Forward"),
        Column::number("Backward"),
        Column::number("Own").optional(),
        Column::name("Class").optional(),
    ];
    let folded = fold_repeated(&breakdown.modules);
    Table::of(columns, folded, rows, |(module, paths)| {
        let [share, total, forward, backward] = time_cells(module.time, whole_ns);
        let own = Cell::duration(module.self_ns).estimated(module.time.estimated);
        let title = match paths.len() {
            1 => module.path.to_string(),
            copies => format!("{} ×{copies}", module.path),
        };
        let path = Cell::text(&title).about(Subject::Modules { title, paths });
        let class = Cell::maybe(module.class.as_deref(), Cell::text);
        [path, share, total, forward, backward, own, class]
    })
}

/// What the table of modules leaves out.
fn missing(breakdown: &Breakdown, totals: &PyTorchTotals, whole_ns: u64) -> Option<String> {
    let amount = |ns: u64| format!("{} ({})", duration(ns as f64), percent(share(ns, whole_ns)));
    let outside = amount(totals.outside_modules_ns);
    let mut sentences = Vec::new();
    if breakdown.modules.is_empty() {
        sentences.push(format!(
            "No stack names a module, so {outside} of GPU time has none. Either the job calls no nn.Module, or the gpufl that recorded it could not read them."
        ));
    } else if totals.outside_modules_ns > 0 {
        sentences.push(format!("{outside} of GPU time is outside every module."));
    }
    if share(totals.unlinked_backward_ns, whole_ns) >= MIN_UNLINKED_SHARE {
        sentences.push(format!(
            "{} is backward time whose forward operator is not known, so it stands at the call of backward().",
            amount(totals.unlinked_backward_ns)
        ));
    }
    (!sentences.is_empty()).then(|| sentences.join(" "))
}

fn operators(report: &Report, rows: usize) -> Table {
    let (breakdown, whole_ns) = (&report.breakdown, report.totals.gpu_time_ns);
    let columns = [
        Column::name("Operator"),
        Column::number("Share"),
        Column::number("GPU time"),
        Column::number("Count").optional(),
        Column::name("Mostly"),
    ];
    Table::of(columns, &breakdown.operators, rows, |row| {
        let [share, total, ..] = time_cells(row.time, whole_ns);
        let count = Cell::count(row.time.count).estimated(row.time.estimated);
        let kernel = Cell::operation(&report.short_names, &row.operation);
        let name = Cell::text(&row.name).about(Subject::Operator(row.name.clone()));
        [name, share, total, count, kernel]
    })
}

fn classes(report: &Report, rows: usize) -> Table {
    let (breakdown, whole_ns) = (&report.breakdown, report.totals.gpu_time_ns);
    let columns = [
        Column::word("Class"),
        Column::number("Share"),
        Column::number("GPU time"),
        Column::number("Forward"),
        Column::number("Backward"),
        Column::name("Mostly").optional(),
    ];
    Table::of(columns, &breakdown.kernel_classes, rows, |row| {
        let [share, total, forward, backward] = time_cells(row.time, whole_ns);
        let (class, kernel) = (
            Cell::text(row.class.name()),
            Cell::operation(&report.short_names, &row.operation),
        );
        [class, share, total, forward, backward, kernel]
    })
}
