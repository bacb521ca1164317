//! Writing records into a batch, and reading them back from untrusted bytes.

use super::{Body, Header, MAX_TEXT, Prefix, Tag};

/// How many bytes [`encode`] writes for a record with `text_len` bytes of text.
pub fn encoded_len<B: Body>(text_len: usize) -> usize {
    size_of::<Prefix>() + size_of::<B>() + text_len.min(MAX_TEXT).next_multiple_of(8)
}

/// Hands the bytes of one record to `write`, in pieces.
pub fn encode<B: Body>(body: &B, text: &[u8], mut write: impl FnMut(&[u8])) {
    let text = &text[..text.len().min(MAX_TEXT)];
    write(bytemuck::bytes_of(&Prefix {
        tag: B::TAG as u16,
        fixed_len: size_of::<B>() as u16,
        text_len: text.len() as u32,
    }));
    write(bytemuck::bytes_of(body));
    if !text.is_empty() {
        write(text);
        write(&[0; 8][..text.len().next_multiple_of(8) - text.len()]);
    }
}

/// The bytes are not a batch of this version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Malformed {
    /// The header names another version.
    Version(u16),
    /// A length runs past the end, or is too small for its record.
    Length,
}

/// One record of a batch.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    /// Its type, if this version knows it.
    pub tag: Option<Tag>,
    /// Its text.
    pub text: &'a [u8],
    fixed: &'a [u8],
}

impl Record<'_> {
    /// The fixed part, as the type that [`Record::tag`] names.
    pub fn body<B: Body>(&self) -> Result<B, Malformed> {
        take(&mut { self.fixed })
    }
}

/// Iterates over a batch's records. It ends after the first error.
#[derive(Clone, Debug)]
pub struct Reader<'a> {
    /// The batch's header.
    pub header: Header,
    rest: &'a [u8],
}

impl<'a> Reader<'a> {
    /// Checks the header.
    pub fn new(mut batch: &'a [u8]) -> Result<Self, Malformed> {
        let header: Header = take(&mut batch)?;
        if header.version != crate::VERSION {
            return Err(Malformed::Version(header.version));
        }
        Ok(Self {
            header,
            rest: batch,
        })
    }

    fn record(&mut self) -> Result<Record<'a>, Malformed> {
        let prefix: Prefix = take(&mut self.rest)?;
        let text_len = prefix.text_len as usize;
        if text_len > MAX_TEXT {
            return Err(Malformed::Length);
        }
        let fixed = split(&mut self.rest, prefix.fixed_len.into())?;
        let padded = split(&mut self.rest, text_len.next_multiple_of(8))?;
        Ok(Record {
            tag: Tag::from_raw(prefix.tag),
            text: &padded[..text_len],
            fixed,
        })
    }
}

impl<'a> Iterator for Reader<'a> {
    type Item = Result<Record<'a>, Malformed>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.rest.is_empty() {
            return None;
        }
        Some(self.record().inspect_err(|_| self.rest = &[]))
    }
}

fn split<'a>(bytes: &mut &'a [u8], len: usize) -> Result<&'a [u8], Malformed> {
    bytes.split_off(..len).ok_or(Malformed::Length)
}

fn take<T: bytemuck::Pod>(bytes: &mut &[u8]) -> Result<T, Malformed> {
    split(bytes, size_of::<T>()).map(bytemuck::pod_read_unaligned)
}

#[cfg(test)]
mod tests {
    extern crate std;
    use std::vec::Vec;

    use super::*;
    use crate::batch::{Dropped, Name};

    fn batch() -> Vec<u8> {
        let header = Header {
            version: crate::VERSION,
            ..Header::default()
        };
        let mut bytes = bytemuck::bytes_of(&header).to_vec();
        encode(
            &Name {
                index: 1,
                reserved: 0,
            },
            b"saxpy",
            |piece| bytes.extend(piece),
        );
        encode(
            &Dropped {
                count: 9,
                ..Dropped::default()
            },
            b"",
            |piece| bytes.extend(piece),
        );
        bytes
    }

    #[test]
    fn records_come_back_as_written() {
        let bytes = batch();
        let expected = size_of::<Header>() + encoded_len::<Name>(5) + encoded_len::<Dropped>(0);
        assert_eq!(bytes.len(), expected);
        let records: Vec<_> = Reader::new(&bytes).unwrap().map(Result::unwrap).collect();
        assert_eq!(
            (records[0].tag, records[0].text),
            (Some(Tag::Name), &b"saxpy"[..])
        );
        assert_eq!(records[1].body::<Dropped>().unwrap().count, 9);
    }

    #[test]
    fn a_later_shims_tags_and_longer_records_are_read() {
        let mut bytes = batch();
        for (tag, count) in [(999, 1), (Tag::Dropped as u16, 4)] {
            bytes.extend(bytemuck::bytes_of(&Prefix {
                tag,
                fixed_len: 24,
                text_len: 0,
            }));
            bytes.extend(bytemuck::bytes_of(&[count, 0u64, 0]));
        }
        let records: Vec<_> = Reader::new(&bytes).unwrap().map(Result::unwrap).collect();
        assert_eq!(records[2].tag, None);
        assert_eq!(records[3].body::<Dropped>().unwrap().count, 4);
    }

    #[test]
    fn a_cut_batch_ends_in_one_error() {
        let bytes = batch();
        let results: Vec<_> = Reader::new(&bytes[..bytes.len() - 1]).unwrap().collect();
        assert!(matches!(results[..], [Ok(_), Err(Malformed::Length)]));
        assert_eq!(Reader::new(&bytes[..7]).unwrap_err(), Malformed::Length);
    }

    #[test]
    fn another_version_is_named() {
        let mut bytes = batch();
        bytes[0] = 77;
        assert_eq!(Reader::new(&bytes).unwrap_err(), Malformed::Version(77));
    }
}
