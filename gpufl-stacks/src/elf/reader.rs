//! Lets gimli parse a section without loading it, and limits how much it may parse.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::fmt;

use gimli::{LittleEndian, ReaderOffsetId};

use super::Section;
use super::source::{PAGE_BYTES, Page, Source};

const MAX_STRING_BYTES: u64 = 16 << 10;

/// A section that is open for one lookup, with a limit on the bytes read.
///
/// gimli's memory and time grow with the bytes that it reads. So limiting those bounds both,
/// whatever the file holds.
pub(crate) struct BoundedSection<'a> {
    source: &'a Source,
    place: Section,
    /// The page last read, and its offset.
    page: RefCell<(u64, Page)>,
    limit: Cell<u64>,
    step_limit: Cell<u64>,
}

impl<'a> BoundedSection<'a> {
    /// Reads fail once they add up to more than `limit` bytes.
    pub fn new(source: &'a Source, mut place: Section, limit: u64) -> Self {
        place.offset = place.offset.min(source.len());
        place.size = place.size.min(source.len() - place.offset);
        Self {
            source,
            place,
            page: RefCell::new((0, Page::default())),
            limit: Cell::new(limit),
            step_limit: Cell::new(u64::MAX),
        }
    }

    /// Sets a second, smaller limit, which lasts until the next call. It bounds one step of
    /// parsing.
    pub fn set_step_limit(&self, bytes: u64) {
        self.step_limit.set(bytes);
    }

    pub fn reader(&self) -> Reader<'_> {
        Reader {
            bounded: self,
            start: self.place.offset,
            end: self.place.offset + self.place.size,
        }
    }

    #[inline]
    fn spend(&self, bytes: u64) -> Option<()> {
        self.limit.set(self.limit.get().checked_sub(bytes)?);
        self.step_limit
            .set(self.step_limit.get().checked_sub(bytes)?);
        Some(())
    }

    #[inline]
    fn read(&self, offset: u64, buffer: &mut [u8]) -> Option<()> {
        self.spend(buffer.len() as u64)?;
        let mut current = self.page.borrow_mut();
        let rest = current.1.get(offset.wrapping_sub(current.0) as usize..);
        if let Some(bytes) = rest.and_then(|rest| rest.get(..buffer.len())) {
            buffer.copy_from_slice(bytes);
            return Some(());
        }
        // Fetching another page costs far more than the few bytes read from it, so charge for that
        // too.
        self.limit
            .set(self.limit.get().checked_sub(PAGE_BYTES / 16)?);
        *current = (offset - offset % PAGE_BYTES, self.source.page(offset).ok()?);
        self.source.read(offset, buffer).ok()
    }
}

/// A range of a [`BoundedSection`].
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    bounded: &'a BoundedSection<'a>,
    start: u64,
    end: u64,
}

impl Reader<'_> {
    fn end_of_input(&self) -> gimli::Error {
        gimli::Error::UnexpectedEof(ReaderOffsetId(self.start))
    }

    /// The offset that lies `len` bytes on.
    #[inline]
    fn ahead(&self, len: usize) -> gimli::Result<u64> {
        if len as u64 > self.end - self.start {
            return Err(self.end_of_input());
        }
        Ok(self.start + len as u64)
    }
}

impl gimli::Reader for Reader<'_> {
    type Endian = LittleEndian;
    type Offset = usize;

    fn endian(&self) -> LittleEndian {
        LittleEndian
    }

    #[inline]
    fn len(&self) -> usize {
        (self.end - self.start) as usize
    }

    fn empty(&mut self) {
        self.start = self.end;
    }

    fn truncate(&mut self, len: usize) -> gimli::Result<()> {
        self.end = self.ahead(len)?;
        Ok(())
    }

    fn offset_from(&self, base: &Self) -> usize {
        self.start.wrapping_sub(base.start) as usize
    }

    fn offset_id(&self) -> ReaderOffsetId {
        ReaderOffsetId(self.start)
    }

    fn lookup_offset_id(&self, id: ReaderOffsetId) -> Option<usize> {
        (self.start..=self.end)
            .contains(&id.0)
            .then(|| (id.0 - self.start) as usize)
    }

    fn find(&self, byte: u8) -> gimli::Result<usize> {
        let mut rest = *self;
        for index in 0..MAX_STRING_BYTES as usize {
            if rest.read_u8()? == byte {
                return Ok(index);
            }
        }
        Err(self.end_of_input())
    }

    #[inline]
    fn skip(&mut self, len: usize) -> gimli::Result<()> {
        self.start = self.ahead(len)?;
        Ok(())
    }

    fn split(&mut self, len: usize) -> gimli::Result<Self> {
        let mut head = *self;
        head.truncate(len)?;
        self.start = head.end;
        Ok(head)
    }

    fn to_slice(&self) -> gimli::Result<Cow<'_, [u8]>> {
        if self.len() as u64 > MAX_STRING_BYTES {
            return Err(self.end_of_input());
        }
        let mut bytes = vec![0; self.len()];
        { *self }.read_slice(&mut bytes)?;
        Ok(bytes.into())
    }

    fn to_string(&self) -> gimli::Result<Cow<'_, str>> {
        let text = String::from_utf8(self.to_slice()?.into_owned());
        Ok(text.map_err(|_| gimli::Error::BadUtf8)?.into())
    }

    fn to_string_lossy(&self) -> gimli::Result<Cow<'_, str>> {
        Ok(String::from_utf8_lossy(&self.to_slice()?)
            .into_owned()
            .into())
    }

    #[inline]
    fn read_slice(&mut self, buffer: &mut [u8]) -> gimli::Result<()> {
        let next = self.ahead(buffer.len())?;
        if !buffer.is_empty() {
            let read = self.bounded.read(self.start, buffer);
            read.ok_or_else(|| self.end_of_input())?;
        }
        self.start = next;
        Ok(())
    }
}

impl fmt::Debug for Reader<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:#x}..{:#x}", self.start, self.end)
    }
}
