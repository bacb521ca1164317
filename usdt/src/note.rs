//! Finding the probes of an ELF file, in `.note.stapsdt`.

use std::fs::File;
use std::os::unix::fs::FileExt;

use object::elf::{FileHeader64, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};
use object::{LittleEndian, ReadCache, ReadCacheOps, ReadRef};

const NOTE_OWNER: &[u8] = b"stapsdt";
const NOTE_TYPE: u32 = 3;
/// The most bytes read for one table or section. Real ones have a few kilobytes.
const MAX_READ: u64 = 8 << 20;

/// Why a file's probes cannot be listed.
#[derive(Debug, thiserror::Error)]
pub enum NoteError {
    /// The file is not a well-formed ELF file for this machine.
    #[error("not a well-formed 64-bit little-endian ELF file: {0}")]
    Elf(#[from] object::Error),
    /// A note is cut short.
    #[error("a probe's note is cut short")]
    Truncated,
    /// A probe or its semaphore lies outside the file's segments.
    #[error(
        "the probe {0:?} lies outside the file's segments; attach to the program, not to its debug file"
    )]
    Unmapped(String),
}

/// One site of a probe.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Probe {
    /// Its provider.
    pub provider: String,
    /// Its name.
    pub name: String,
    /// Its argument specs, for [`crate::parse_arguments`].
    pub arguments: String,
    /// The offset of its instruction in the file.
    pub offset: u64,
    /// The offset of its semaphore in the file, if it has one.
    pub semaphore_offset: Option<u64>,
}

/// Lists a file's probes.
pub fn probes<'a>(file: impl ReadRef<'a>) -> Result<Vec<Probe>, NoteError> {
    let file = Capped(file);
    let header = FileHeader64::<LittleEndian>::parse(file)?;
    let endian = header.endian()?;
    let sections = header.sections(endian, file)?;
    let Some((_, notes)) = sections.section_by_name(endian, b".note.stapsdt") else {
        return Ok(Vec::new());
    };
    let base = sections
        .section_by_name(endian, b".stapsdt.base")
        .map(|(_, base)| base.sh_addr(endian));
    let segments: Vec<_> = header
        .program_headers(endian, file)?
        .iter()
        .filter(|segment| segment.p_type(endian) == PT_LOAD)
        .take(256)
        .collect();
    let file_offset = |address: u64| {
        segments.iter().find_map(|segment| {
            let inside = address
                .checked_sub(segment.p_vaddr(endian))
                .filter(|&inside| inside < segment.p_filesz(endian))?;
            segment.p_offset(endian).checked_add(inside)
        })
    };

    let mut probes = Vec::new();
    for note in notes.notes(endian, file)?.into_iter().flatten() {
        let note = note?;
        if note.name() == NOTE_OWNER && note.n_type(endian).0 == NOTE_TYPE {
            probes.push(parse_note(note.desc(), base, file_offset)?);
        }
    }
    Ok(probes)
}

/// As [`probes`], by `pread`, so that the file may shrink and its descriptor be shared.
pub fn probes_in_file(file: &File) -> Result<Vec<Probe>, NoteError> {
    probes(&ReadCache::new(Positioned { file, position: 0 }))
}

struct Positioned<'a> {
    file: &'a File,
    position: u64,
}

impl ReadCacheOps for Positioned<'_> {
    fn len(&mut self) -> Result<u64, ()> {
        self.file
            .metadata()
            .map(|metadata| metadata.len())
            .map_err(drop)
    }

    fn seek(&mut self, position: u64) -> Result<u64, ()> {
        self.position = position;
        Ok(position)
    }

    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, ()> {
        let count = self.file.read_at(buffer, self.position).map_err(drop)?;
        self.position += count as u64;
        Ok(count)
    }

    fn read_exact(&mut self, buffer: &mut [u8]) -> Result<(), ()> {
        self.file
            .read_exact_at(buffer, self.position)
            .map_err(drop)?;
        self.position += buffer.len() as u64;
        Ok(())
    }
}

/// Parses the body of one note, given the address of `.stapsdt.base` and a way to turn addresses
/// into file offsets.
pub fn parse_note(
    mut body: &[u8],
    base: Option<u64>,
    file_offset: impl Fn(u64) -> Option<u64>,
) -> Result<Probe, NoteError> {
    let mut address = || {
        let (bytes, rest) = body.split_first_chunk().ok_or(NoteError::Truncated)?;
        body = rest;
        Ok::<_, NoteError>(u64::from_le_bytes(*bytes))
    };
    let (site, linked_base, semaphore) = (address()?, address()?, address()?);
    let mut text = || {
        let text = std::ffi::CStr::from_bytes_until_nul(body).map_err(|_| NoteError::Truncated)?;
        body = &body[text.count_bytes() + 1..];
        Ok::<_, NoteError>(text.to_string_lossy().into_owned())
    };
    let (provider, name, arguments) = (text()?, text()?, text()?);

    // A tool such as prelink may have moved the sections, and left the notes as they were.
    let moved = base
        .filter(|_| linked_base != 0)
        .map_or(0, |base| base.wrapping_sub(linked_base));
    let locate = |address: u64| {
        file_offset(address.wrapping_add(moved))
            .ok_or_else(|| NoteError::Unmapped(format!("{provider}:{name}")))
    };
    let offset = locate(site)?;
    let semaphore_offset = (semaphore != 0).then(|| locate(semaphore)).transpose()?;
    Ok(Probe {
        provider,
        name,
        arguments,
        offset,
        semaphore_offset,
    })
}

/// Refuses large reads, so that a malformed header cannot make us load a whole file.
#[derive(Clone, Copy)]
struct Capped<R>(R);

impl<'a, R: ReadRef<'a>> ReadRef<'a> for Capped<R> {
    fn len(self) -> Result<u64, ()> {
        self.0.len()
    }

    fn read_bytes_at(self, offset: u64, size: u64) -> Result<&'a [u8], ()> {
        if size > MAX_READ {
            Err(())
        } else {
            self.0.read_bytes_at(offset, size)
        }
    }

    fn read_bytes_at_until(
        self,
        range: std::ops::Range<u64>,
        delimiter: u8,
    ) -> Result<&'a [u8], ()> {
        // Only section names are read this way.
        self.0.read_bytes_at_until(
            range.start..range.end.min(range.start.saturating_add(256)),
            delimiter,
        )
    }
}
