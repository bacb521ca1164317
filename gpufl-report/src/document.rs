//! What a report says, apart from how it looks. Text, Markdown and HTML all render this.
//!
//! Strings here are raw. Each renderer escapes them for its own medium.

use std::sync::Arc;

use gpufl_query::frames::SourceLine;
use gpufl_query::report::{LoopKind, ProcessRef, SlowStep};
use gpufl_query::{ShortNames, units};
use gpufl_store::Labels;

/// A titled list of sections.
#[derive(Debug)]
pub struct Document {
    pub title: String,
    pub subtitle: String,
    pub sections: Vec<Section>,
}

/// One topic.
#[derive(Debug)]
pub struct Section {
    pub title: String,
    pub blocks: Vec<Block>,
}

/// A part of a section.
#[derive(Debug)]
pub enum Block {
    Paragraph(String),
    /// A paragraph that is never broken, so that its paths and commands can be copied.
    Message(String),
    /// Pairs of a name and its value.
    Facts(Vec<(&'static str, String)>),
    Table(Table),
    /// A finding.
    Callout {
        title: String,
        stake: String,
        facts: Vec<(&'static str, String)>,
    },
    /// A call stack, leaf first.
    Stack {
        heading: String,
        frames: Vec<String>,
    },
}

impl Document {
    pub fn new(title: String, subtitle: String) -> Self {
        Self {
            title,
            subtitle,
            sections: Vec::new(),
        }
    }

    pub fn table(&mut self, title: &str, table: Table) {
        self.section(title, [Block::Table(table)]);
    }

    /// Adds a section, without its empty tables, unless that leaves nothing.
    pub fn section(&mut self, title: &str, blocks: impl IntoIterator<Item = Block>) {
        let blocks: Vec<_> = blocks
            .into_iter()
            .filter(|block| !matches!(block, Block::Table(table) if table.rows.is_empty()))
            .collect();
        if !blocks.is_empty() {
            self.sections.push(Section {
                title: title.into(),
                blocks,
            });
        }
    }
}

/// How a column behaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Left-aligned text of any length, which may be cut to fit.
    Name,
    /// Left-aligned and short.
    Word,
    /// Right-aligned.
    Number,
}

/// A column's heading and behaviour.
#[derive(Clone, Copy, Debug)]
pub struct Column {
    pub title: &'static str,
    pub kind: Kind,
    /// Whether a narrow terminal may do without it.
    pub optional: bool,
}

impl Column {
    const fn new(title: &'static str, kind: Kind) -> Self {
        Self {
            title,
            kind,
            optional: false,
        }
    }

    pub const fn name(title: &'static str) -> Self {
        Self::new(title, Kind::Name)
    }

    pub const fn word(title: &'static str) -> Self {
        Self::new(title, Kind::Word)
    }

    pub const fn number(title: &'static str) -> Self {
        Self::new(title, Kind::Number)
    }

    pub const fn optional(self) -> Self {
        Self {
            optional: true,
            ..self
        }
    }
}

/// Rows under headings.
#[derive(Debug)]
pub struct Table {
    pub columns: Vec<Column>,
    pub rows: Vec<Vec<Cell>>,
    /// How many more rows there are.
    pub omitted: usize,
}

impl Table {
    /// The line that says how many rows were left out, if any were.
    pub fn omitted_note(&self) -> Option<String> {
        (self.omitted > 0).then(|| format!("… and {} more", units::count(self.omitted as f64)))
    }

    /// A table of the first `limit` items, less the columns in which no item has a value.
    pub fn of<T, const N: usize>(
        columns: [Column; N],
        items: impl IntoIterator<Item = T>,
        limit: usize,
        row: impl Fn(T) -> [Cell; N],
    ) -> Self {
        let mut items = items.into_iter();
        let rows: Vec<_> = items.by_ref().take(limit).map(row).collect();
        let used: [bool; N] = std::array::from_fn(|at| rows.iter().any(|row| !row[at].is_none()));
        fn keep<V, const N: usize>(values: [V; N], used: [bool; N]) -> Vec<V> {
            let kept = values.into_iter().zip(used).filter(|(_, used)| *used);
            kept.map(|(value, _)| value).collect()
        }
        Self {
            columns: keep(columns, used),
            omitted: items.count(),
            rows: rows.into_iter().map(|row| keep(row, used)).collect(),
        }
    }
}

/// What a cell names. In HTML, the cell links to its detail.
#[derive(Clone, Debug)]
pub enum Subject {
    Line(SourceLine),
    /// A function in a comparison.
    Function(String),
    /// A kernel, a copy, or a cause of idle time.
    Operation(String),
    Operator(String),
    Range(String),
    Modules {
        title: String,
        paths: Vec<Arc<str>>,
    },
    /// By its place in the report's steps.
    Loop(usize),
    /// By its loop's kind, its process and its number.
    Step(LoopKind, ProcessRef, usize),
}

impl Subject {
    pub fn step(kind: LoopKind, slow: &SlowStep) -> Self {
        Self::Step(kind, slow.process_ref.clone(), slow.step)
    }
}

/// One value in a table.
#[derive(Clone, Debug, Default)]
pub struct Cell {
    pub text: String,
    /// The number to sort by.
    pub value: Option<f64>,
    /// The whole of a shortened text.
    pub full: Option<String>,
    /// Whether the value is a share of one, which can be drawn as a bar.
    pub is_share: bool,
    pub subject: Option<Subject>,
}

impl Cell {
    const NONE: &str = "-";

    pub fn text(text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            ..Self::default()
        }
    }

    pub fn shortened(short: &str, full: &str) -> Self {
        Self {
            full: (short != full).then(|| full.into()),
            ..Self::text(short)
        }
    }

    pub fn line(line: &SourceLine) -> Self {
        Self::shortened(&line.to_string(), &line.full()).about(Subject::Line(line.clone()))
    }

    pub fn operation(names: &ShortNames, name: &str) -> Self {
        Self::shortened(&names.get(name), name).about(Subject::Operation(name.into()))
    }

    pub fn labels(labels: &Labels) -> Self {
        Self::maybe(key_values(labels), Self::text)
    }

    pub fn number(value: f64, format: impl Fn(f64) -> String) -> Self {
        Self {
            value: Some(value),
            ..Self::text(format(value))
        }
    }

    pub fn duration(ns: u64) -> Self {
        Self::number(ns as f64, units::duration)
    }

    pub fn bytes(bytes: u64) -> Self {
        Self::number(bytes as f64, units::bytes)
    }

    pub fn count(count: u64) -> Self {
        Self::number(count as f64, units::count)
    }

    /// A number that is shown without separators, such as a pid.
    pub fn id(id: u32) -> Self {
        Self::number(id.into(), |id| id.to_string())
    }

    pub fn share(share: f64) -> Self {
        Self {
            is_share: true,
            ..Self::number(share, units::percent)
        }
    }

    /// The cell of a value that may not be known.
    pub fn maybe<T>(value: Option<T>, cell: impl FnOnce(T) -> Self) -> Self {
        value.map_or_else(|| Self::text(Self::NONE), cell)
    }

    pub fn about(self, subject: Subject) -> Self {
        Self {
            subject: Some(subject),
            ..self
        }
    }

    /// Marks it with `~` if it is an estimate.
    pub fn estimated(mut self, estimated: bool) -> Self {
        if estimated && !self.is_none() {
            self.text.insert(0, '~');
        }
        self
    }

    fn is_none(&self) -> bool {
        self.text == Self::NONE
    }
}

/// Labels as `key=value`, if there are any.
pub fn key_values(labels: &Labels) -> Option<String> {
    labels
        .iter()
        .map(|(key, value)| format!("{key}={value}"))
        .reduce(|all, pair| format!("{all} {pair}"))
}
