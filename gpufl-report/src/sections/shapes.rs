//! The section on the shapes of matrix operators.

use gpufl_query::report::{Report, Shape};
use gpufl_query::total;
use gpufl_query::units::{duration, percent, share};

use crate::document::{Block, Cell, Column, Document, Table};

pub fn section(document: &mut Document, report: &Report, rows: usize) {
    let columns = [
        Column::name("Operator"),
        Column::name("Shapes"),
        Column::word("Type"),
        Column::number("GPU time"),
        Column::number("Calls").optional(),
        Column::number("TFLOP/s"),
        Column::number("Of peak"),
        Column::name("Line").optional(),
    ];
    let table = Table::of(columns, &report.shapes, rows, |row| {
        let operator = row.operator.trim_start_matches("_scaled_dot_product_");
        [
            Cell::shortened(operator, &row.operator),
            Cell::text(row.shapes.as_deref().unwrap_or("[not known]")),
            Cell::maybe(row.precision.as_deref(), Cell::text),
            Cell::duration(row.total_ns),
            Cell::maybe(row.count, Cell::count),
            Cell::maybe(row.flops_per_second, |rate| Cell::number(rate, teraflops)),
            Cell::maybe(row.peak_share, Cell::share),
            Cell::line(&row.source),
        ]
    });
    let summary = summary(&report.shapes, report.totals.gpu_time_ns).map(Block::Paragraph);
    document.section("Shapes", summary.into_iter().chain([Block::Table(table)]));
}

fn teraflops(rate: f64) -> String {
    match rate / 1e12 {
        tera if tera >= 99.95 => format!("{tera:.0}"),
        tera if tera >= 0.9995 => format!("{tera:.1}"),
        tera => format!("{tera:.3}"),
    }
}

fn summary(shapes: &[Shape], gpu_time_ns: u64) -> Option<String> {
    let time =
        |has: fn(&Shape) -> bool| total(shapes.iter().filter(|it| has(it)).map(|it| it.total_ns));
    let (known, rated) = (
        time(|it| it.flops.is_some()),
        time(|it| it.peak_share.is_some()),
    );
    let unknown = time(|it| it.flops.is_none());
    let mut sentences = Vec::new();
    if known > 0 {
        let flops: f64 = shapes.iter().filter_map(|it| it.flops).sum();
        let at_peak = shapes
            .iter()
            .filter_map(|it| Some(it.peak_share? * it.total_ns as f64));
        let against = match rated == known {
            true => format!(
                ", which is {} of the peak for their types.",
                percent(at_peak.sum::<f64>() / known as f64)
            ),
            false => ". The peak is not known for every GPU and type here.".into(),
        };
        sentences.push(format!(
            "These operators reached {} TFLOP/s in {} ({} of GPU time){against}",
            teraflops(flops * 1e9 / known as f64),
            duration(known as f64),
            percent(share(known, gpu_time_ns))
        ));
    }
    if unknown > 0 {
        sentences.push(format!(
            "Shapes are not known for {} of the operators' time: gpufl missed those calls, or cannot read these tensors or this version of PyTorch.",
            percent(share(unknown, total([known, unknown])))
        ));
    }
    (!sentences.is_empty()).then(|| sentences.join(" "))
}
