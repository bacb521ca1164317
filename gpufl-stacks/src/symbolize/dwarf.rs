//! Files, lines and inlined functions.
//!
//! The `addr2line` crate keeps every unit of a file parsed, and never frees what it has looked at.
//! Here only compact indexes stay, in caches of a fixed size, and the rest is parsed per lookup.

mod sections;
mod units;

use std::path::PathBuf;
use std::sync::Arc;

use gimli::{AttributeValue, DebuggingInformationEntry, Reader as _, Unit, UnitOffset};

use self::sections::{MAX_INFLATED_BYTES, Sections};
use self::units::{FileIndex, Parser, UnitIndex, for_each_code_entry};
use super::location::Location;
use crate::cache::Cache;
use crate::demangle::function_name;
use crate::elf::Reader;
use crate::{FileId, ObjectFile};

/// How much of each section may be read to index a file, or a unit.
const INDEX_READ_LIMIT: u64 = 64 << 20;
/// How much of each section may be read for one address.
const LOOKUP_READ_LIMIT: u64 = 4 << 20;
const UNIT_CACHE_BYTES: usize = 8 << 20;
const MAX_INLINE_DEPTH: usize = 64;
const MAX_REFERENCES: usize = 4;
const MAX_PATH_BYTES: usize = 4096;

pub(super) struct DebugInfo {
    files: Cache<FileId, Option<Arc<(Sections, FileIndex)>>>,
    units: Cache<(FileId, usize), Option<Arc<UnitIndex>>>,
}

impl DebugInfo {
    pub fn new() -> Self {
        Self {
            files: Cache::new(2 * MAX_INFLATED_BYTES as usize),
            units: Cache::new(UNIT_CACHE_BYTES),
        }
    }

    /// The functions at `address`, innermost first. A name that DWARF lacks is empty.
    pub fn locations(&mut self, file: &ObjectFile, address: u64) -> Option<Vec<Location>> {
        let (sections, index) = &*self
            .files
            .get_or_insert_with(file.cache_key(), || index_file(file))?;
        let unit_offset = index.unit_at_address(address)?;
        let unit_index = self
            .units
            .get_or_insert_with((file.cache_key(), unit_offset), || {
                let bounded = sections.open(file, INDEX_READ_LIMIT);
                let parser = Parser::new(&bounded);
                let index = parser
                    .unit_at(unit_offset)
                    .map(|unit| UnitIndex::build(&parser, &unit));
                let bytes = index.as_ref().map_or(0, UnitIndex::heap_bytes);
                (index.map(Arc::new), bytes)
            })?;

        let bounded = sections.open(file, LOOKUP_READ_LIMIT);
        let parser = Parser::new(&bounded);
        let unit = parser.unit_at(unit_offset)?;
        let lookup = Lookup {
            parser: &parser,
            index,
            unit: &unit,
        };
        Some(lookup.locations(&unit_index, address))
    }
}

fn index_file(file: &ObjectFile) -> (Option<Arc<(Sections, FileIndex)>>, usize) {
    let Some(sections) = Sections::load(file) else {
        return (None, 0);
    };
    let index = FileIndex::build(&Parser::new(&sections.open(file, INDEX_READ_LIMIT)));
    let bytes = sections.heap_bytes() + index.heap_bytes();
    (Some(Arc::new((sections, index))), bytes)
}

#[derive(Clone, Copy)]
struct Lookup<'a, 'file> {
    parser: &'a Parser<'file>,
    index: &'a FileIndex,
    unit: &'a Unit<Reader<'file>>,
}

impl<'file> Lookup<'_, 'file> {
    fn locations(self, unit_index: &UnitIndex, address: u64) -> Vec<Location> {
        let function = unit_index.function_at(address);
        let row = unit_index.row_at(address);
        let mut file = row.map(|row| u64::from(row.file));
        let mut line = row.map(|row| u64::from(row.line));
        let location =
            |entry: Option<UnitOffset>, file: Option<u64>, line: Option<u64>, inlined| Location {
                function: entry
                    .and_then(|entry| self.name(entry, MAX_REFERENCES))
                    .map_or_else(String::new, |name| function_name(&name)),
                file: file.and_then(|file| self.path(file)),
                line: line
                    .and_then(|line| line.try_into().ok())
                    .filter(|&line| line != 0),
                inlined,
            };
        let mut locations = Vec::new();
        let calls = function.map(|function| self.inlined_calls(function, address));
        for call in calls.iter().flatten().rev() {
            locations.push(location(Some(call.offset), file, line, true));
            file = match call.attr_value(gimli::DW_AT_call_file) {
                Some(AttributeValue::FileIndex(file)) => Some(file),
                _ => None,
            };
            line = call
                .attr_value(gimli::DW_AT_call_line)
                .and_then(|line| line.udata_value());
        }
        locations.push(location(function, file, line, false));
        locations
    }

    /// The inlined calls in `function` that hold `address`, outermost first.
    fn inlined_calls(
        self,
        function: UnitOffset,
        address: u64,
    ) -> Vec<DebuggingInformationEntry<Reader<'file>>> {
        let mut calls = Vec::new();
        let mut innermost_depth = 0;
        for_each_code_entry(self.unit, Some(function), |entry, depth| {
            if !calls.is_empty() && depth <= innermost_depth {
                return false;
            }
            if entry.tag == gimli::DW_TAG_inlined_subroutine && self.holds(&entry, address) {
                innermost_depth = depth;
                calls.push(entry);
            }
            calls.len() < MAX_INLINE_DEPTH
        });
        calls
    }

    fn holds(self, entry: &DebuggingInformationEntry<Reader<'file>>, address: u64) -> bool {
        self.parser
            .dwarf
            .die_ranges(self.unit, entry)
            .is_ok_and(|mut ranges| {
                std::iter::from_fn(|| ranges.next().ok()?)
                    .any(|range| (range.begin..range.end).contains(&address))
            })
    }

    /// The linkage name if there is one, since only that is qualified.
    fn name(self, offset: UnitOffset, references: usize) -> Option<String> {
        let entry = self.unit.entry(offset).ok()?;
        let first = |names: &[gimli::DwAt]| names.iter().find_map(|&name| entry.attr_value(name));
        if let Some(name) = first(&[
            gimli::DW_AT_linkage_name,
            gimli::DW_AT_MIPS_linkage_name,
            gimli::DW_AT_name,
        ]) {
            return self.string(name);
        }
        let references = references.checked_sub(1)?;
        match first(&[gimli::DW_AT_abstract_origin, gimli::DW_AT_specification])? {
            AttributeValue::UnitRef(offset) => self.name(offset, references),
            // Link-time optimization inlines across units.
            AttributeValue::DebugInfoRef(offset) => {
                let unit = self.parser.unit_at(self.index.unit_around(offset)?)?;
                let offset = offset.to_unit_offset(&unit.header)?;
                Lookup {
                    unit: &unit,
                    ..self
                }
                .name(offset, references)
            }
            _ => None,
        }
    }

    fn path(self, file: u64) -> Option<String> {
        let header = self.unit.line_program.as_ref()?.header();
        let file = header.file(file)?;
        // Directory 0 is the unit's own. An absolute part replaces those before it.
        let base = self.unit.comp_dir.map(AttributeValue::String);
        let directory = file
            .directory(header)
            .filter(|_| file.directory_index() != 0);
        let directories = [base, directory].into_iter().flatten();
        let mut path: PathBuf = directories.filter_map(|part| self.string(part)).collect();
        path.push(self.string(file.path_name())?);
        path.into_os_string()
            .into_string()
            .ok()
            .filter(|path| path.len() <= MAX_PATH_BYTES)
    }

    fn string(self, value: AttributeValue<Reader<'file>>) -> Option<String> {
        let text = self.parser.dwarf.attr_string(self.unit, value).ok()?;
        Some(text.to_string_lossy().ok()?.into_owned())
    }
}
