//! Source lines of GPU instructions, from the line table that `-lineinfo` puts in a cubin.
//!
//! It differs from ordinary DWARF in two ways. Every function starts at address zero, so only a
//! relocation says which one a sequence describes. And there is no `.debug_info`: an opcode of
//! NVIDIA's own says which function a row was inlined from, and at which earlier row. `gimli` shows
//! neither an instruction's place nor that state, so it reads the headers and this module runs the
//! programs.

mod program;

use std::sync::Arc;

use foldhash::HashMap;
use gpufl_abi::cubin::{Section, Sections, number};
use gpufl_abi::text_field;

use self::program::{LineTable, Place, Row};

const SYMBOL_BYTES: usize = 24;
const FUNCTION_TYPE: u8 = 2;
const MAX_INLINE_DEPTH: usize = 32;
const MAX_NAME_BYTES: usize = 16 << 10;

/// A line of a device function.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceLine {
    /// The mangled name of the function that was inlined here, or `None` for the one that was asked about.
    pub inlined: Option<String>,
    /// The source file.
    pub file: Arc<str>,
    /// The line in it.
    pub line: u32,
}

/// One cubin's line table. The bytes are untrusted, and what cannot be read has no lines.
#[derive(Debug, Default)]
pub struct CubinLines {
    /// Keyed by a hash of the name. Many symbols can point into one very long string, so copies of
    /// the names could take unbounded memory.
    functions: HashMap<u64, Place>,
    files: Vec<Arc<str>>,
    rows: Vec<Row>,
    /// Indices of the rows, by place.
    order: Vec<u32>,
    inlined_names: Vec<u8>,
}

fn name_at(names: &[u8], offset: usize) -> Option<&[u8]> {
    let rest = names.get(offset..)?;
    Some(text_field(&rest[..rest.len().min(MAX_NAME_BYTES)]))
}

fn hash(name: &[u8]) -> u64 {
    std::hash::BuildHasher::hash_one(&foldhash::quality::FixedState::default(), name)
}

fn symbol_place(symbol: &[u8]) -> Option<Place> {
    Some(Place {
        section: number::<2>(symbol, 6)? as u16,
        offset: number::<8>(symbol, 8)?,
    })
}

impl CubinLines {
    /// Reads the sections that [`gpufl_abi::cubin::sections`] finds.
    pub fn parse(sections: Sections<&[u8]>) -> Self {
        let section = |which: Section| sections[which as usize];
        let symbols = || section(Section::Symbols).chunks_exact(SYMBOL_BYTES);
        let function = |symbol: &[u8]| {
            let name = name_at(
                section(Section::SymbolNames),
                number::<4>(symbol, 0)? as usize,
            )?;
            Some((hash(name), symbol_place(symbol)?))
        };
        let relocation = |entry: &[u8]| {
            let mut place = symbol_place(symbols().nth(number::<4>(entry, 12)? as usize)?)?;
            place.offset = place
                .offset
                .wrapping_add(number::<8>(entry, 16).unwrap_or(0));
            Some((number::<8>(entry, 0)? as usize, place))
        };
        let entries = section(Section::Rela)
            .chunks_exact(24)
            .chain(section(Section::Rel).chunks_exact(16));
        let relocations = entries.filter_map(relocation).collect();

        let LineTable { files, rows } = program::run_all(section(Section::Lines), &relocations);
        let mut order = Vec::from_iter(0..rows.len() as u32);
        // A lookup takes the last row at a place. Where one sequence ends and another starts, that
        // must be the start, so ends are sorted first.
        order.sort_by_key(|&index| {
            let row = &rows[index as usize];
            (row.place, row.file.is_some())
        });
        Self {
            functions: symbols()
                .filter(|symbol| symbol[4] & 0xf == FUNCTION_TYPE)
                .filter_map(function)
                .collect(),
            files,
            rows,
            order,
            inlined_names: section(Section::InlinedNames).into(),
        }
    }

    /// The lines of the instruction at `offset` in a function: its own line first, then those of
    /// the functions that were inlined there.
    pub fn lines(&self, mangled_function: &[u8], offset: u64) -> Vec<DeviceLine> {
        let mut row = self.row_at(mangled_function, offset);
        let mut lines = Vec::new();
        while let Some(Row {
            file: Some(file),
            line,
            inlined,
            ..
        }) = row.filter(|_| lines.len() < MAX_INLINE_DEPTH)
        {
            let name = inlined
                .map(|(_, name)| name_at(&self.inlined_names, name as usize).unwrap_or_default());
            lines.push(DeviceLine {
                inlined: name.map(|name| String::from_utf8_lossy(name).into()),
                file: self.files[file as usize].clone(),
                line,
            });
            row = inlined.and_then(|(caller, _)| self.rows.get(caller as usize).copied());
        }
        lines.reverse();
        lines
    }

    fn row_at(&self, function: &[u8], offset: u64) -> Option<Row> {
        let start = self.functions.get(&hash(function))?;
        let place = Place {
            offset: start.offset.checked_add(offset)?,
            ..*start
        };
        let after = self
            .order
            .partition_point(|&index| self.rows[index as usize].place <= place);
        let row = self.rows[self.order[after.checked_sub(1)?] as usize];
        (row.place.section == place.section).then_some(row)
    }

    /// About how much memory it takes.
    pub fn heap_bytes(&self) -> usize {
        let files: usize = self.files.iter().map(|file| file.len() + 32).sum();
        files
            + self.functions.len() * 48
            + size_of_val(&self.rows[..])
            + size_of_val(&self.order[..])
            + self.inlined_names.len()
    }
}
