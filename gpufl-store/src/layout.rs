//! Where files lie and what they are called: `TABLE/date=DATE/RECORDING-SEQUENCE.parquet`.
//!
//! An unfinished file's name starts with `_`, which Spark, Trino and pyarrow take as "not data".

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use crate::error::Context;
use crate::{Date, RecordingId, Result, Table};

/// A run of one writer's rows. Rows are only appended to it, and keep their positions when it rolls
/// into Parquet, so a segment and an offset name one row for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SegmentId {
    /// Its table.
    pub table: Table,
    /// The date of all its rows.
    pub date: Date,
    /// Its writer.
    pub recording: RecordingId,
    /// Counts that writer's segments of that table, from 0.
    pub sequence: u64,
}

impl SegmentId {
    /// The inverse of `Display`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.splitn(3, '/');
        let table = Table::from_name(parts.next()?)?;
        let date = parse_date(parts.next()?)?;
        let file = FileId::parse(table, date, parts.next()?)?;
        file.first_row.is_none().then_some(file.segment)
    }
}

/// Its Parquet file's path in the store, less the extension.
impl fmt::Display for SegmentId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stem = FileId::from(*self).stem();
        write!(f, "{}/{}/{stem}", self.table, date_name(self.date))
    }
}

/// A segment's file, or in a [`crate::Replica`] the file of its rows from `first_row` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct FileId {
    pub segment: SegmentId,
    pub first_row: Option<u64>,
}

impl From<SegmentId> for FileId {
    fn from(segment: SegmentId) -> Self {
        Self {
            segment,
            first_row: None,
        }
    }
}

impl FileId {
    pub fn stem(&self) -> String {
        let SegmentId {
            recording,
            sequence,
            ..
        } = self.segment;
        match self.first_row {
            None => format!("{recording}-{sequence:06}"),
            Some(row) => format!("{recording}-{sequence:06}-{row}"),
        }
    }

    fn parse(table: Table, date: Date, stem: &str) -> Option<Self> {
        let (recording, rest) = stem.split_at_checked(uuid::fmt::Hyphenated::LENGTH)?;
        let mut numbers = rest
            .strip_prefix('-')?
            .split('-')
            .map(|number| number.parse().ok());
        let (recording, sequence) = (recording.parse().ok()?, numbers.next()??);
        let segment = SegmentId {
            table,
            date,
            recording,
            sequence,
        };
        let id = Self {
            segment,
            first_row: numbers.next().flatten(),
        };
        (id.stem() == stem).then_some(id)
    }

    pub fn parquet_name(&self) -> String {
        format!("{}.parquet", self.stem())
    }

    /// Within its store.
    pub fn parquet_path(&self) -> PathBuf {
        self.directory(Path::new("")).join(self.parquet_name())
    }

    pub fn stream_name(&self) -> String {
        format!("_{}.arrows", self.stem())
    }

    /// The Parquet file, while it is written. Only that of a rollup exists without the stream.
    pub fn draft_name(&self) -> String {
        format!("_{}.tmp", self.stem())
    }

    pub fn directory(&self, root: &Path) -> PathBuf {
        partition(root, self.segment.table, self.segment.date)
    }
}

pub(crate) fn date_name(date: Date) -> String {
    format!("date={date}")
}

pub(crate) fn parse_date(name: &str) -> Option<Date> {
    Date::parse(name.strip_prefix("date=")?)
}

pub(crate) fn partition(root: &Path, table: Table, date: Date) -> PathBuf {
    root.join(table.name()).join(date_name(date))
}

/// The forms in which a file was seen. Both exist for a moment as it rolls.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Forms {
    pub parquet: bool,
    pub stream: bool,
}

/// The files of some partitions.
#[derive(Debug, Default)]
pub(crate) struct Listing {
    pub files: BTreeMap<FileId, Forms>,
    pub dates: Vec<Date>,
    /// What does not have one of our names.
    pub foreign: Vec<PathBuf>,
}

impl Listing {
    /// Lists the partitions of `table` that are `wanted`.
    pub fn of(root: &Path, table: Table, wanted: impl Fn(Date) -> bool) -> Result<Self> {
        Self::by(root, table, wanted, &|folder| names(&root.join(folder)))
    }

    /// The same, where `names` lists a folder within the store.
    pub fn by(
        root: &Path,
        table: Table,
        wanted: impl Fn(Date) -> bool,
        names: &dyn Fn(&Path) -> Result<Vec<OsString>>,
    ) -> Result<Self> {
        let mut listing = Self::default();
        let directory = Path::new(table.name());
        for name in names(directory)? {
            match name.to_str().and_then(parse_date) {
                Some(date) if wanted(date) => {
                    // List twice. If a stream is rolled into Parquet during one pass, that pass can
                    // miss both files. The Parquet file then exists before the second pass begins.
                    let folder = directory.join(name);
                    let both = [names(&folder)?, names(&folder)?].concat();
                    listing.add(&root.join(folder), table, date, both);
                }
                Some(_) => {}
                None => listing.foreign.push(root.join(directory).join(name)),
            }
        }
        Ok(listing)
    }

    fn add(&mut self, directory: &Path, table: Table, date: Date, mut both: Vec<OsString>) {
        self.dates.push(date);
        both.sort_unstable();
        both.dedup();
        for name in both {
            let named = |prefix, suffix| {
                let stem = name.to_str()?.strip_prefix(prefix)?.strip_suffix(suffix)?;
                FileId::parse(table, date, stem)
            };
            if let Some(id) = named("", ".parquet") {
                self.files.entry(id).or_default().parquet = true;
            } else if let Some(id) = named("_", ".arrows") {
                self.files.entry(id).or_default().stream = true;
            } else if named("_", ".tmp").is_none() {
                self.foreign.push(directory.join(name));
            }
        }
    }
}

pub(crate) fn names(directory: &Path) -> Result<Vec<OsString>> {
    let list = || -> std::io::Result<Vec<_>> {
        fs::read_dir(directory)?
            .map(|entry| Ok(entry?.file_name()))
            .collect()
    };
    match list() {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(Vec::new())
        }
        names => names.doing("list", directory),
    }
}
