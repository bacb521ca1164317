//! An ELF file's headers, segments and sections.

use std::fmt;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use nix::sys::statfs::OVERLAYFS_SUPER_MAGIC;
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, NoteHeader64, ProgramHeader64, SectionHeader64};

use super::source::{FileId, Source};
use crate::{Error, arch, open};

const MAX_PROGRAM_HEADERS: u16 = 256;
const MAX_SEGMENTS: usize = 32;
const MAX_SECTIONS: u16 = 1024;
const MAX_NOTES: usize = 32;
const MAX_BUILD_ID_BYTES: u64 = 64;

/// Where some of a file's bytes lie, in the file and in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Section {
    /// The offset in the file.
    pub offset: u64,
    /// The virtual address, before the load bias.
    pub address: u64,
    /// The size in the file.
    pub size: u64,
}

#[derive(Clone, Copy)]
struct Segment {
    place: Section,
    executable: bool,
}

/// An open ELF file. It keeps only the program headers in memory.
pub struct ObjectFile {
    source: Source,
    header: FileHeader64<LE>,
    segments: Vec<Segment>,
    eh_frame_hdr: Option<Section>,
}

impl ObjectFile {
    /// Opens the regular file at `path`.
    pub fn open(path: &Path) -> Result<Arc<Self>, Error> {
        Self::from_file(open::regular_file(path)?)
    }

    pub(crate) fn from_file(file: File) -> Result<Arc<Self>, Error> {
        Self::parse(Source::from_file(file)?)
    }

    /// Takes an image that is already in memory.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Arc<Self>, Error> {
        Self::parse(Source::from_memory(bytes))
    }

    fn parse(source: Source) -> Result<Arc<Self>, Error> {
        if source.len() < size_of::<FileHeader64<LE>>() as u64 {
            return Err(Error::NotElf);
        }
        let header: FileHeader64<LE> = source.element(0, 0)?;
        if header.e_ident.magic != elf::ELFMAG
            || header.e_ident.class != elf::ELFCLASS64
            || header.e_machine.get(LE) != arch::MACHINE
        {
            return Err(Error::NotElf);
        }
        let mut file = Self {
            source,
            header,
            segments: Vec::new(),
            eh_frame_hdr: None,
        };
        for index in 0..header.e_phnum.get(LE).min(MAX_PROGRAM_HEADERS) {
            let program = file.source.element(header.e_phoff.get(LE), index.into())?;
            file.add_program_header(&program);
        }
        Ok(Arc::new(file))
    }

    fn add_program_header(&mut self, header: &ProgramHeader64<LE>) {
        let place = Section {
            offset: header.p_offset.get(LE),
            address: header.p_vaddr.get(LE),
            size: header.p_filesz.get(LE),
        };
        let end = place.address.max(place.offset).checked_add(place.size);
        if end.is_none() {
            return;
        }
        match header.p_type.get(LE) {
            elf::PT_LOAD if self.segments.len() < MAX_SEGMENTS => self.segments.push(Segment {
                place,
                executable: header.p_flags.get(LE).contains(elf::PF_X),
            }),
            elf::PT_GNU_EH_FRAME => self.eh_frame_hdr = Some(place),
            elf::PT_NOTE if self.build_id().is_none() => {
                if let Some((offset, id)) = self.find_build_id(place, header.p_align.get(LE)) {
                    self.source.set_build_id(offset, id);
                }
            }
            _ => {}
        }
    }

    fn find_build_id(&self, notes: Section, alignment: u64) -> Option<(u64, Vec<u8>)> {
        let alignment = if alignment == 8 { 8 } else { 4 };
        let mut at = notes.offset;
        for _ in 0..MAX_NOTES {
            if at >= notes.offset + notes.size {
                break;
            }
            let note: NoteHeader64<LE> = self.source.element(at, 0).ok()?;
            let name_at = at + size_of_val(&note) as u64;
            let name_size = u64::from(note.n_namesz.get(LE));
            let id_at = (name_at + name_size).next_multiple_of(alignment);
            let id_size = u64::from(note.n_descsz.get(LE));
            if note.n_type.get(LE) == elf::NT_GNU_BUILD_ID
                && (2..=MAX_BUILD_ID_BYTES).contains(&id_size)
                && self.source.string(name_at, name_size.min(4)).ok()? == elf::ELF_NOTE_GNU
            {
                let mut id = vec![0; id_size as usize];
                self.source.read(id_at, &mut id).ok()?;
                return Some((id_at, id));
            }
            at = (id_at + id_size).next_multiple_of(alignment);
        }
        None
    }

    /// Stands for this opening of the file.
    pub fn id(&self) -> FileId {
        self.source.id()
    }

    /// The open file, which the vDSO lacks. `/proc/self/fd/N` names it even once it is deleted.
    pub fn file(&self) -> Option<&File> {
        self.source.handle().map(|handle| &**handle.file())
    }

    /// The key for caches of what was read from it. It changes whenever a read is given up, so that
    /// what was made of that failure is not used again.
    pub fn cache_key(&self) -> FileId {
        self.source.cache_key()
    }

    /// Whether both were opened from one file. It asks no file system.
    pub fn is_same_file(&self, other: &Self) -> bool {
        let Some((ours, theirs)) = self.source.handle().zip(other.source.handle()) else {
            return false;
        };
        // An overlay file system reports a device of its own for the file beneath it.
        (ours.stamp.inode, ours.stamp.size) == (theirs.stamp.inode, theirs.stamp.size)
            && (ours.stamp.device == theirs.stamp.device
                || [ours.kind, theirs.kind].contains(&OVERLAYFS_SUPER_MAGIC))
    }

    /// The GNU build id.
    pub fn build_id(&self) -> Option<&[u8]> {
        self.source.build_id()
    }

    /// Fills `buffer` from `offset`.
    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<(), Error> {
        self.source.read(offset, buffer)
    }

    /// The virtual address at which the byte at `offset` is loaded, before the load bias.
    pub fn address_of(&self, offset: u64) -> Option<u64> {
        self.segments.iter().find_map(|Segment { place, .. }| {
            let distance = offset.checked_sub(place.offset)?;
            (distance < place.size).then(|| place.address + distance)
        })
    }

    /// The offset of the byte that is loaded at `address`.
    pub fn offset_of(&self, address: u64) -> Option<u64> {
        self.segment_from(address).map(|rest| rest.offset)
    }

    /// The section called `name`, if the file holds its bytes.
    pub fn section(&self, name: &str) -> Option<Section> {
        self.place(&self.section_named(name)?)
    }

    /// The part of a segment from `address` on.
    pub(crate) fn segment_from(&self, address: u64) -> Option<Section> {
        self.segments.iter().find_map(|Segment { place, .. }| {
            let distance = address.checked_sub(place.address)?;
            (distance < place.size).then(|| Section {
                offset: place.offset + distance,
                address,
                size: place.size - distance,
            })
        })
    }

    /// What is added to virtual addresses, given that code from `offset` is mapped at `start`.
    pub fn load_bias(&self, start: u64, offset: u64) -> Option<u64> {
        // A mapping starts on a page, which may still belong to the segment before the code.
        let mut code = self.segments.iter().filter(|segment| segment.executable);
        let Segment { place, .. } =
            code.find(|segment| offset < segment.place.offset + segment.place.size)?;
        let address = offset.wrapping_add(place.address.wrapping_sub(place.offset));
        Some(start.wrapping_sub(address))
    }

    pub(crate) fn source(&self) -> &Source {
        &self.source
    }

    pub(crate) fn entry_point(&self) -> u64 {
        self.header.e_entry.get(LE)
    }

    pub(crate) fn eh_frame_hdr(&self) -> Option<Section> {
        self.eh_frame_hdr
    }

    pub(crate) fn section_named(&self, name: &str) -> Option<SectionHeader64<LE>> {
        let names = self.section_header(self.header.e_shstrndx.get(LE).0.into())?;
        let names = self.place(&names)?;
        self.section_headers().find(|header| {
            let offset = names.offset + u64::from(header.sh_name.get(LE));
            let found = self.source.string(offset, name.len() as u64 + 1);
            found.is_ok_and(|found| found == name.as_bytes())
        })
    }

    pub(crate) fn place(&self, header: &SectionHeader64<LE>) -> Option<Section> {
        let place = Section {
            offset: header.sh_offset.get(LE),
            address: header.sh_addr.get(LE),
            size: header.sh_size.get(LE),
        };
        (header.sh_type.get(LE) != elf::SHT_NOBITS
            && self.source.contains(place.offset, place.size))
        .then_some(place)
    }

    pub(super) fn section_header(&self, index: u32) -> Option<SectionHeader64<LE>> {
        if index >= self.header.e_shnum.get(LE).into() {
            return None;
        }
        let table = self.header.e_shoff.get(LE);
        self.source.element(table, index.into()).ok()
    }

    pub(super) fn section_headers(&self) -> impl Iterator<Item = SectionHeader64<LE>> {
        (0..MAX_SECTIONS).map_while(|index| self.section_header(index.into()))
    }
}

impl fmt::Debug for ObjectFile {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_tuple("ObjectFile")
            .field(&self.id())
            .finish()
    }
}
