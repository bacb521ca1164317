//! The sections of a cubin that give its instructions their source lines.
//!
//! The shim sends only these, since they are a small part of the file, and the agent reads them.

wire_enum! {
    /// One of those sections.
    pub enum Section: u32 {
        /// The line programs.
        Lines = 0, ".debug_line";
        /// Their relocations, with addends.
        Rela = 1, ".rela.debug_line";
        /// Their relocations, as older compilers write them.
        Rel = 2, ".rel.debug_line";
        /// The names of inlined functions.
        InlinedNames = 3, ".debug_str";
        /// The symbols.
        Symbols = 4, ".symtab";
        /// Their names.
        SymbolNames = 5, ".strtab";
    }
}

/// Each [`Section`], by its number. One that is missing is empty.
pub type Sections<T> = [T; Section::ALL.len()];

/// The most bytes that one cubin's sections may have together.
pub const MAX_BYTES: usize = 8 << 20;

const MAGIC: &[u8] = b"\x7fELF\x02\x01";
const SECTION_HEADER_BYTES: usize = 64;

/// The little-endian number of `N` bytes at `offset`.
pub fn number<const N: usize>(bytes: &[u8], offset: usize) -> Option<u64> {
    let mut wide = [0; 8];
    wide[..N].copy_from_slice(bytes.get(offset..)?.get(..N)?);
    Some(u64::from_le_bytes(wide))
}

/// Finds the sections, or gives `None` for a cubin that has no line table.
pub fn sections(cubin: &[u8]) -> Option<Sections<&[u8]>> {
    cubin.starts_with(MAGIC).then_some(())?;
    let table = cubin.get(number::<8>(cubin, 0x28)? as usize..)?;
    let mut headers =
        (table.chunks_exact(SECTION_HEADER_BYTES)).take(number::<2>(cubin, 0x3c)? as usize);
    let contents = |header: &[u8]| {
        let rest = cubin.get(number::<8>(header, 0x18)? as usize..)?;
        rest.get(..number::<8>(header, 0x20)? as usize)
    };
    let names = contents(headers.clone().nth(number::<2>(cubin, 0x3e)? as usize)?)?;
    let mut found = Sections::<&[u8]>::default();
    headers.try_for_each(|header| {
        let name = crate::text_field(names.get(number::<4>(header, 0)? as usize..)?);
        if let Some(section) = Section::ALL
            .iter()
            .find(|section| section.name().as_bytes() == name)
        {
            found[*section as usize] = contents(header)?;
        }
        Some(())
    })?;
    (!found[Section::Lines as usize].is_empty()).then_some(found)
}
