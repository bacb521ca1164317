//! A file's DWARF sections. Plain ones stay in the file, and compressed ones are inflated.

use std::convert::Infallible;
use std::io::Read;

use gimli::{Dwarf, SectionId};
use object::LittleEndian as LE;
use object::elf::{self, CompressionHeader64};

use crate::elf::{BoundedSection, Reader, Source};
use crate::{ObjectFile, Section};

/// The most that one file's compressed sections may inflate to.
pub(super) const MAX_INFLATED_BYTES: u64 = 12 << 20;

const USED: [SectionId; 10] = [
    SectionId::DebugInfo,
    SectionId::DebugAbbrev,
    SectionId::DebugLine,
    SectionId::DebugStr,
    SectionId::DebugLineStr,
    SectionId::DebugStrOffsets,
    SectionId::DebugAddr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugAranges,
];

pub(super) struct Sections([(Section, Option<Source>); USED.len()]);

impl Sections {
    /// `None` if the file has no DWARF, or if that is too large to inflate.
    pub fn load(file: &ObjectFile) -> Option<Self> {
        file.section(SectionId::DebugInfo.name())?;
        let mut sections = Self(Default::default());
        let mut room = MAX_INFLATED_BYTES;
        for (id, (place, inflated)) in USED.iter().zip(&mut sections.0) {
            let Some(header) = file.section_named(id.name()) else {
                continue;
            };
            *place = file.place(&header).unwrap_or_default();
            if header.sh_flags.get(LE).contains(elf::SHF_COMPRESSED) {
                let bytes = inflate(file, *place, room)?;
                *place = Section {
                    size: bytes.len() as u64,
                    ..Section::default()
                };
                room -= place.size;
                *inflated = Some(Source::from_memory(bytes));
            }
        }
        Some(sections)
    }

    pub fn heap_bytes(&self) -> usize {
        let inflated = self.0.iter().filter_map(|(_, source)| source.as_ref());
        size_of_val(self) + inflated.map(Source::len).sum::<u64>() as usize
    }

    /// Opens the sections for one job, which may read `limit` bytes of each.
    pub fn open<'a>(&'a self, file: &'a ObjectFile, limit: u64) -> BoundedSections<'a> {
        BoundedSections {
            used: self.0.each_ref().map(|(place, inflated)| {
                BoundedSection::new(inflated.as_ref().unwrap_or(file.source()), *place, limit)
            }),
            empty: BoundedSection::new(file.source(), Section::default(), 0),
        }
    }
}

pub(super) struct BoundedSections<'a> {
    used: [BoundedSection<'a>; USED.len()],
    empty: BoundedSection<'a>,
}

impl<'a> BoundedSections<'a> {
    pub fn get(&self, id: SectionId) -> &BoundedSection<'a> {
        let index = USED.iter().position(|&used| used == id);
        index.map_or(&self.empty, |index| &self.used[index])
    }

    pub fn dwarf(&self) -> Dwarf<Reader<'_>> {
        let Ok(dwarf) = Dwarf::load(|id| Ok::<_, Infallible>(self.get(id).reader()));
        dwarf
    }
}

fn inflate(file: &ObjectFile, place: Section, room: u64) -> Option<Vec<u8>> {
    let header: CompressionHeader64<LE> = file.source().element(place.offset, 0).ok()?;
    let header_size = size_of_val(&header) as u64;
    let size = header.ch_size.get(LE);
    if size > room || place.size > MAX_INFLATED_BYTES {
        return None;
    }
    let mut input = vec![0; place.size.checked_sub(header_size)? as usize];
    file.source()
        .read_uncached(place.offset + header_size, &mut input)
        .ok()?;
    let mut decoder: Box<dyn Read> = match header.ch_type.get(LE) {
        elf::ELFCOMPRESS_ZLIB => Box::new(flate2::bufread::ZlibDecoder::new(&*input)),
        elf::ELFCOMPRESS_ZSTD => {
            let decoder = ruzstd::decoding::StreamingDecoder::new_with_max_window_size;
            Box::new(decoder(input.as_slice(), MAX_INFLATED_BYTES).ok()?)
        }
        _ => return None,
    };
    let mut output = vec![0; size as usize];
    decoder.read_exact(&mut output).ok()?;
    Some(output)
}
