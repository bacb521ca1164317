//! Compact indexes: which unit holds an address, and which function and line within it.

use std::ops::Range;

use gimli::{DebugInfoOffset, Dwarf, SectionId, Unit, UnitHeader, UnitOffset};

use super::sections::BoundedSections;
use crate::elf::Reader;

const MAX_UNITS: usize = 64 << 10;
const MAX_SPANS: usize = 128 << 10;
const MAX_ROWS: usize = 192 << 10;
/// gimli keeps a unit's abbreviations and file table in memory, at many times their size.
const HEADER_READ_LIMIT: u64 = 128 << 10;
const ROW_READ_LIMIT: u64 = 16 << 10;
const MAX_FILES: usize = 32 << 10;
/// An attribute can take no bytes, so the limit alone does not bound the time.
const MAX_ATTRIBUTES: usize = 64;
/// How many overlapping spans are looked at.
const MAX_CANDIDATES: usize = 8;

/// Address ranges, each with the offset of what describes it.
#[derive(Default)]
struct Spans(Vec<(Range<u64>, usize)>);

impl Spans {
    /// Returns whether there is room for more.
    fn push(&mut self, range: gimli::Range, offset: usize) -> bool {
        // The linker points discarded code at address zero.
        if range.begin != 0 && range.begin < range.end && self.0.len() < MAX_SPANS {
            self.0.push((range.begin..range.end, offset));
        }
        self.0.len() < MAX_SPANS
    }

    fn extend(&mut self, mut ranges: gimli::RangeIter<Reader<'_>>, offset: usize) {
        while let Ok(Some(range)) = ranges.next()
            && self.push(range, offset)
        {}
    }

    /// Units that share an inline function all claim it. The linker kept the first one's copy.
    fn finish(&mut self) {
        self.0
            .sort_unstable_by_key(|(range, offset)| (range.start, *offset));
        self.0.dedup_by_key(|(range, _)| range.clone());
        self.0.shrink_to_fit();
    }

    fn find(&self, address: u64) -> Option<usize> {
        let after = self.0.partition_point(|(range, _)| range.start <= address);
        let mut candidates = self.0[..after].iter().rev().take(MAX_CANDIDATES);
        candidates
            .find(|(range, _)| range.contains(&address))
            .map(|(_, offset)| *offset)
    }
}

/// The DWARF of one file, for one job.
pub(super) struct Parser<'a> {
    pub dwarf: Dwarf<Reader<'a>>,
    bounded: &'a BoundedSections<'a>,
}

impl<'a> Parser<'a> {
    pub fn new(bounded: &'a BoundedSections<'a>) -> Self {
        Self {
            dwarf: bounded.dwarf(),
            bounded,
        }
    }

    pub fn unit_at(&self, offset: usize) -> Option<Unit<Reader<'a>>> {
        self.unit(self.dwarf.unit_header(DebugInfoOffset(offset)).ok()?)
    }

    fn unit(&self, header: UnitHeader<Reader<'a>>) -> Option<Unit<Reader<'a>>> {
        self.bounded
            .get(SectionId::DebugAbbrev)
            .set_step_limit(HEADER_READ_LIMIT);
        self.bounded
            .get(SectionId::DebugLine)
            .set_step_limit(HEADER_READ_LIMIT);
        self.dwarf.unit(header).ok()
    }
}

/// Visits the entries that describe code, from `start` to the end of its children. `visit` also
/// gets the entry's depth below `start`, and returns whether to go on.
pub(super) fn for_each_code_entry<'a>(
    unit: &Unit<Reader<'a>>,
    start: Option<UnitOffset>,
    mut visit: impl FnMut(gimli::DebuggingInformationEntry<Reader<'a>>, isize) -> bool,
) -> Option<()> {
    let mut entries = unit.entries_raw(start).ok()?;
    loop {
        let (offset, depth) = (entries.next_offset(), entries.next_depth());
        if let Some(abbreviation) = entries.read_abbreviation().ok()? {
            let attributes =
                Some(abbreviation.attributes()).filter(|all| all.len() <= MAX_ATTRIBUTES)?;
            let is_code = matches!(
                abbreviation.tag(),
                gimli::DW_TAG_subprogram | gimli::DW_TAG_inlined_subroutine
            ) && attributes.iter().any(|attribute| {
                matches!(attribute.name(), gimli::DW_AT_low_pc | gimli::DW_AT_ranges)
            });
            if is_code && !visit(unit.entry(offset).ok()?, depth) {
                return Some(());
            }
            entries.skip_attributes(attributes).ok()?;
        }
        if entries.next_depth() <= 0 {
            return Some(());
        }
    }
}

/// A file's units.
pub(super) struct FileIndex {
    /// Sorted.
    offsets: Vec<usize>,
    spans: Spans,
}

impl FileIndex {
    pub fn build(parser: &Parser<'_>) -> Self {
        let mut spans = Spans::default();
        let mut listed = Vec::new();
        let mut sets = parser.dwarf.debug_aranges.headers();
        while listed.len() < MAX_UNITS
            && let Ok(Some(set)) = sets.next()
        {
            let offset = set.debug_info_offset().0;
            listed.push(offset);
            let mut entries = set.entries();
            while let Ok(Some(entry)) = entries.next()
                && spans.push(entry.range(), offset)
            {}
        }
        listed.sort_unstable();

        // Clang writes no `.debug_aranges`, so the ranges of units that are missing there are read
        // from the units.
        let mut offsets = Vec::new();
        let mut headers = parser.dwarf.units();
        while offsets.len() < MAX_UNITS
            && let Ok(Some(header)) = headers.next()
            && let Some(DebugInfoOffset(offset)) = header.debug_info_offset()
        {
            offsets.push(offset);
            if listed.binary_search(&offset).is_err()
                && let Some(unit) = parser.unit(header)
                && let Ok(ranges) = parser.dwarf.unit_ranges(&unit)
            {
                spans.extend(ranges, offset);
            }
        }
        spans.finish();
        Self { offsets, spans }
    }

    pub fn heap_bytes(&self) -> usize {
        size_of_val(&*self.offsets) + size_of_val(&*self.spans.0)
    }

    pub fn unit_at_address(&self, address: u64) -> Option<usize> {
        self.spans.find(address)
    }

    pub fn unit_around(&self, entry: DebugInfoOffset) -> Option<usize> {
        let after = self.offsets.partition_point(|&offset| offset <= entry.0);
        self.offsets[..after].last().copied()
    }
}

/// The place in the source of the code from an address on.
#[derive(Clone, Copy)]
pub(super) struct Row {
    address: u64,
    /// The index in the unit's file table, or [`Row::END`].
    pub file: u32,
    /// Zero where there is none.
    pub line: u32,
}

impl Row {
    const END: u32 = u32::MAX;
}

/// A unit's functions and lines.
pub(super) struct UnitIndex {
    functions: Spans,
    rows: Vec<Row>,
}

impl UnitIndex {
    pub fn build(parser: &Parser<'_>, unit: &Unit<Reader<'_>>) -> Self {
        let mut functions = Spans::default();
        for_each_code_entry(unit, None, |entry, _| {
            if entry.tag == gimli::DW_TAG_subprogram
                && let Ok(ranges) = parser.dwarf.die_ranges(unit, &entry)
            {
                functions.extend(ranges, entry.offset.0);
            }
            true
        });
        functions.finish();
        Self {
            functions,
            rows: read_rows(parser, unit),
        }
    }

    pub fn heap_bytes(&self) -> usize {
        size_of_val(&*self.functions.0) + size_of_val(&*self.rows)
    }

    pub fn function_at(&self, address: u64) -> Option<UnitOffset> {
        self.functions.find(address).map(UnitOffset)
    }

    pub fn row_at(&self, address: u64) -> Option<Row> {
        let after = self.rows.partition_point(|row| row.address <= address);
        self.rows[..after]
            .last()
            .copied()
            .filter(|row| row.file != Row::END)
    }
}

/// Only whole sequences are kept, since the last row of a cut one would have no end.
fn read_rows(parser: &Parser<'_>, unit: &Unit<Reader<'_>>) -> Vec<Row> {
    let mut rows: Vec<Row> = Vec::new();
    let Some(mut program) = unit.line_program.clone().map(|program| program.rows()) else {
        return rows;
    };
    let bounded = parser.bounded.get(SectionId::DebugLine);
    let mut sequence = 0;
    bounded.set_step_limit(ROW_READ_LIMIT);
    while rows.len() < MAX_ROWS
        && let Ok(Some((header, row))) = program.next_row()
        && header.file_names().len() <= MAX_FILES
    {
        bounded.set_step_limit(ROW_READ_LIMIT);
        // Of several rows for one address, the last counts.
        if rows[sequence..]
            .last()
            .is_some_and(|last| last.address == row.address())
        {
            rows.pop();
        }
        rows.push(Row {
            address: row.address(),
            file: if row.end_sequence() {
                Row::END
            } else {
                row.file_index() as u32
            },
            line: row.line().map_or(0, |line| line.get() as u32),
        });
        if row.end_sequence() {
            if rows[sequence].address == 0 {
                rows.truncate(sequence);
            }
            sequence = rows.len();
        }
    }
    rows.truncate(sequence);
    // One sequence may start where another ends.
    rows.sort_unstable_by_key(|row| (row.address, row.file != Row::END));
    rows.shrink_to_fit();
    rows
}
