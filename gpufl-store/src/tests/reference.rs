//! The reference in `docs/schema.md` comes from the tables' declarations.

use std::fmt::Write;

use super::*;
use crate::column::Kind;

const MARK: &str = "<!-- Generated from gpufl-store/src/tables. To update: UPDATE_DOCS=1 cargo test -p gpufl-store -->\n";

fn reference() -> String {
    let mut text = String::new();
    for &table in Table::ALL {
        let tier = format!("{:?}", table.tier()).to_lowercase();
        writeln!(text, "\n### `{table}`\n\n{} Tier: {tier}.\n", table.doc()).unwrap();
        text.push_str("| Column | Type | Meaning |\n|---|---|---|\n");
        for column in &table.columns()[..table.columns().len() - 2] {
            let kind = match column.kind {
                Kind::Text => "string".into(),
                kind => format!("{kind:?}").to_lowercase(),
            };
            let mark = if column.nullable { "?" } else { "" };
            writeln!(
                text,
                "| `{}` | {kind}{mark} | {} |",
                column.name, column.doc
            )
            .unwrap();
        }
    }
    text
}

#[test]
fn the_docs_match_the_declarations() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/schema.md");
    let page = std::fs::read_to_string(&path).unwrap();
    let (prose, stored) = page.split_once(MARK).unwrap();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(path, format!("{prose}{MARK}{}", reference())).unwrap();
    }
    assert!(stored == reference(), "docs/schema.md is stale. {MARK}");
}

#[test]
fn a_table_with_a_time_starts_with_it() {
    for table in Table::ALL
        .iter()
        .filter(|table| table.time_column().is_some())
    {
        assert_eq!(table.columns()[0].kind, Kind::Timestamp, "{table}");
    }
}
