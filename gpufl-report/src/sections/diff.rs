//! Arranges a comparison into a document.

use gpufl_query::diff::{Comparison, Row, Side};
use gpufl_query::units::{self, change, counted, duration};

use crate::document::{Block, Cell, Column, Document, Subject, Table};

fn amount(unit: &str) -> fn(f64) -> String {
    match unit {
        "nanoseconds" => duration,
        "bytes" => units::bytes,
        _ => units::decimal,
    }
}

pub fn comparison(comparison: &Comparison, rows: usize) -> Document {
    let (Comparison { a, b, per, .. }, unit) = (comparison, comparison.unit);
    let profile_type = comparison.profile_type;
    let mut document = Document::new(
        format!(
            "B against A: {} {}",
            change(comparison.change),
            per.phrase()
        ),
        format!("Profile type {profile_type}. Impact is a row's part of its overall change."),
    );
    let describe = |side: &Side| {
        let noun = if side.steady_state {
            "steady step"
        } else {
            "step"
        };
        let steps = side
            .steps
            .map(|steps| format!(", {}", counted(steps, noun)))
            .unwrap_or_default();
        let (total, calls) = (amount(unit)(side.total as f64), counted(side.calls, "call"));
        format!(
            "{}: {total} in {calls} over {}{steps}",
            side.selection,
            duration(side.seconds * 1e9)
        )
    };
    let columns = [
        Column::word("Measure"),
        Column::number("A"),
        Column::number("B"),
        Column::number("Change"),
    ];
    let measures = Table::of(columns, &comparison.measures, usize::MAX, |measure| {
        let format = amount(match measure.of {
            "elapsed" => "nanoseconds",
            "calls" => "count",
            _ => unit,
        });
        [
            Cell::text(format!("{} {}", measure.of, measure.per.phrase())),
            Cell::number(measure.a, format),
            Cell::number(measure.b, format),
            Cell::number(measure.change, change),
        ]
    });
    document.section(
        "Overall",
        [
            Block::Facts(vec![("A", describe(a)), ("B", describe(b))]),
            Block::Table(measures),
        ],
    );

    document.section(
        "Notes",
        comparison.notes.iter().cloned().map(Block::Paragraph),
    );

    let table = |title, list: &[Row], name: &dyn Fn(&str) -> Cell| {
        let [a, b, growth, impact] = ["A", "B", "Change", "Impact"].map(Column::number);
        let [a_count, b_count] =
            ["Calls in A", "Calls in B"].map(|title| Column::number(title).optional());
        let [title, group] = [title, "Group"].map(Column::name);
        let columns = [title, group, a, b, growth, impact, a_count, b_count];
        Table::of(columns, list, rows, |row| {
            let value = |value| {
                Cell::maybe(value, |value| Cell::number(value, amount(unit)))
                    .estimated(row.estimated)
            };
            let growth = match (row.change, row.b) {
                (Some(growth), _) => Cell::number(growth, change).estimated(row.estimated),
                (None, Some(_)) => Cell::text("new"),
                (None, None) => Cell::text("gone"),
            };
            [
                name(&row.name),
                Cell::labels(&row.labels),
                value(row.a),
                value(row.b),
                growth,
                Cell::number(row.impact, change).estimated(row.estimated),
                Cell::count(row.a_count),
                Cell::count(row.b_count),
            ]
        })
    };
    let per = per.phrase();
    let kernel = |name: &str| Cell::operation(&comparison.short_names, name);
    let kernels = table("Kernel", &comparison.kernels, &kernel);
    document.table(&format!("By kernel, {per}"), kernels);
    let functions = table("Function", &comparison.functions, &|name| {
        Cell::text(name).about(Subject::Function(name.into()))
    });
    document.table(&format!("By function, {per}"), functions);
    document
}
