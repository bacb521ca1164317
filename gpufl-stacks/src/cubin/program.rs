//! Runs a cubin's line programs.

use std::sync::Arc;

use foldhash::HashMap;
use gimli::{DebugLine, DebugLineOffset, EndianSlice, LineProgramHeader, LittleEndian, Reader};

/// Its operands are the number of an earlier row of the sequence, from 1, and a name's offset.
const INLINED_CALL: gimli::DwLne = gimli::DwLne(0x90);
const MAX_ROWS: usize = 1 << 20;
const MAX_FILES: usize = 1 << 12;
const MAX_PATH_BYTES: usize = 1 << 10;

type Bytes<'a> = EndianSlice<'a, LittleEndian>;
type Header<'a> = LineProgramHeader<Bytes<'a>>;

/// A place in a cubin's code: a section, and an offset in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub section: u16,
    pub offset: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Row {
    pub place: Place,
    /// An index into the files. It is `None` past the end of a sequence.
    pub file: Option<u32>,
    pub line: u32,
    /// The index of the row that this one was inlined at, and the offset of its function's name.
    pub inlined: Option<(u32, u32)>,
}

/// The output of all programs.
#[derive(Default)]
pub(super) struct LineTable {
    pub files: Vec<Arc<str>>,
    pub rows: Vec<Row>,
}

/// Runs every program, up to the first that is malformed.
pub(super) fn run_all(section: &[u8], relocations: &HashMap<usize, Place>) -> LineTable {
    let mut lines = LineTable::default();
    let mut offset = 0;
    while let Ok(program) =
        DebugLine::new(section, LittleEndian).program(DebugLineOffset(offset), 8, None, None)
    {
        let header = program.header();
        let mut machine = Machine {
            section,
            header,
            relocations,
            files: HashMap::default(),
            lines: &mut lines,
        };
        if machine.run().is_none() {
            break;
        }
        offset += header.unit_length() + usize::from(header.format().initial_length_size());
    }
    lines
}

struct Machine<'a> {
    section: &'a [u8],
    header: &'a Header<'a>,
    relocations: &'a HashMap<usize, Place>,
    /// From the program's file numbers to ours.
    files: HashMap<u64, Option<u32>>,
    lines: &'a mut LineTable,
}

impl Machine<'_> {
    fn run(&mut self) -> Option<()> {
        let mut input = self.header.raw_program_buf();
        while !input.is_empty() {
            self.sequence(&mut input)?;
        }
        Some(())
    }

    fn sequence(&mut self, input: &mut Bytes) -> Option<()> {
        let header = self.header;
        let first_row = self.lines.rows.len() as u32;
        let (mut row, mut file) = (
            Row {
                line: 1,
                ..Row::default()
            },
            1,
        );
        let advance = |row: &mut Row, steps: u64| {
            let bytes = steps.wrapping_mul(header.minimum_instruction_length().into());
            row.place.offset = row.place.offset.wrapping_add(bytes);
        };
        loop {
            let opcode = input.read_u8().ok()?;
            if let Some(special) = opcode.checked_sub(header.opcode_base()) {
                advance(&mut row, special.checked_div(header.line_range())?.into());
                let step = i32::from(header.line_base()) + i32::from(special % header.line_range());
                row.line = row.line.wrapping_add_signed(step);
                self.emit(row, Some(file))?;
                continue;
            }
            match gimli::DwLns(opcode) {
                gimli::DwLns(0) => {
                    let length = input.read_uleb128().ok()?;
                    let mut operands = input.split(length as usize).ok()?;
                    match operands.read_u8().map(gimli::DwLne) {
                        Ok(gimli::DW_LNE_end_sequence) => return self.emit(row, None),
                        Ok(gimli::DW_LNE_set_address) => {
                            let at = operands.offset_from(Bytes::new(self.section, LittleEndian));
                            // With no relocation, the rows go to section 0, which holds no function.
                            row.place = self.relocations.get(&at).copied().unwrap_or_default();
                            row.place.offset =
                                row.place.offset.wrapping_add(operands.read_u64().ok()?);
                        }
                        Ok(INLINED_CALL) => {
                            let caller = operands.read_uleb128_u32().ok()?.checked_sub(1);
                            let name = operands.read_uleb128_u32().ok()?;
                            row.inlined =
                                caller.map(|caller| (first_row.saturating_add(caller), name));
                        }
                        _ => {}
                    }
                }
                gimli::DW_LNS_copy => self.emit(row, Some(file))?,
                gimli::DW_LNS_advance_pc => advance(&mut row, input.read_uleb128().ok()?),
                gimli::DW_LNS_advance_line => {
                    row.line = row.line.wrapping_add(input.read_sleb128().ok()? as u32)
                }
                gimli::DW_LNS_set_file => file = input.read_uleb128().ok()?,
                gimli::DW_LNS_const_add_pc => advance(
                    &mut row,
                    (255 - header.opcode_base())
                        .checked_div(header.line_range())?
                        .into(),
                ),
                gimli::DW_LNS_fixed_advance_pc => {
                    row.place.offset = row.place.offset.wrapping_add(input.read_u16().ok()?.into())
                }
                _ => {
                    for _ in 0..*header
                        .standard_opcode_lengths()
                        .get(usize::from(opcode) - 1)?
                    {
                        input.read_uleb128().ok()?;
                    }
                }
            }
        }
    }

    fn emit(&mut self, row: Row, file: Option<u64>) -> Option<()> {
        let file = file.and_then(|file| self.file(file));
        (self.lines.rows.len() < MAX_ROWS).then(|| self.lines.rows.push(Row { file, ..row }))
    }

    fn file(&mut self, number: u64) -> Option<u32> {
        let (header, files) = (self.header, &mut self.lines.files);
        let entry = header.file(number)?;
        *self.files.entry(number).or_insert_with(|| {
            let text = |value| match value {
                gimli::AttributeValue::String::<Bytes>(text) if text.len() <= MAX_PATH_BYTES => {
                    Some(text.to_string_lossy())
                }
                _ => None,
            };
            let name = text(entry.path_name()).filter(|_| files.len() < MAX_FILES)?;
            files.push(match entry.directory(header).and_then(text) {
                Some(folder) if !name.starts_with('/') && !folder.is_empty() => {
                    format!("{}/{name}", folder.trim_end_matches('/')).into()
                }
                _ => name.into(),
            });
            Some(files.len() as u32 - 1)
        })
    }
}
