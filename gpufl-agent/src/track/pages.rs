//! Puts a copied stack together from its pages.

use std::sync::Arc;

use foldhash::HashMap;
use gpufl_abi::ring::{Blob, Event, MAX_STACK_PAGES, PAGE_BYTES, PageCopy, trampoline_tag};

/// Pages wait only for the rest of their own capture, so few threads have any at one time.
const MAX_WAITING_STACKS: usize = 256;
/// 64 MiB.
const MAX_KEPT_PAGES: usize = 16_384;

pub struct Page {
    address: u64,
    bytes: Arc<[u8]>,
}

/// The [`PageCopy::Kept`] pages of a process, by thread and address, each with its time.
type Kept = HashMap<(u32, u64), (u64, Arc<[u8]>)>;

#[derive(Default)]
pub struct Pages {
    /// The pages whose event has not come yet, by its thread and time.
    waiting: HashMap<(u32, u64), Vec<Page>>,
    /// By process.
    kept: HashMap<u32, Kept>,
}

impl Pages {
    pub fn add(&mut self, blob: &Blob, bytes: &[u8]) {
        if self.waiting.len() > MAX_WAITING_STACKS {
            // Their events were lost.
            let mut times: Vec<_> = self.waiting.keys().map(|(_, time)| *time).collect();
            let median = *times.select_nth_unstable(MAX_WAITING_STACKS / 2).1;
            self.waiting.retain(|(_, taken), _| *taken >= median);
        }
        let (header, address) = (blob.header, blob.key);
        let bytes = match PageCopy::from_raw(blob.detail) {
            Some(PageCopy::Unchanged) => (self.kept.get(&header.pid))
                .and_then(|kept| kept.get(&(header.tid, address)))
                .map(|(_, bytes)| bytes.clone()),
            Some(PageCopy::Kept) => Some(self.keep(blob, bytes.into())),
            _ => Some(bytes.into()),
        };
        let pages = self.waiting.entry((header.tid, header.time_ns));
        let pages = pages.or_default();
        if pages.len() < MAX_STACK_PAGES {
            pages.extend(bytes.map(|bytes| Page { address, bytes }));
        }
    }

    fn keep(&mut self, blob: &Blob, bytes: Arc<[u8]>) -> Arc<[u8]> {
        // Evict the pages of the process that has most.
        if self.kept.values().map(Kept::len).sum::<usize>() >= MAX_KEPT_PAGES
            && let Some(largest) = self.kept.values_mut().max_by_key(|kept| kept.len())
        {
            largest.clear();
        }
        let header = blob.header;
        let kept = self.kept.entry(header.pid).or_default();
        kept.insert((header.tid, blob.key), (header.time_ns, bytes.clone()));
        bytes
    }

    /// Puts a return address back where it stood, if that page came.
    pub fn restore(&mut self, blob: &Blob, bytes: &[u8]) -> Option<()> {
        let pages = (self.waiting).get_mut(&(blob.header.tid, blob.header.time_ns))?;
        if blob.detail != 0 {
            return replace_trampolines(pages, blob, bytes.try_into().ok()?);
        }
        let page = pages.iter_mut().rfind(|page| page.address <= blob.key)?;
        let at = usize::try_from(blob.key - page.address).ok()?;
        let rest = Arc::make_mut(&mut page.bytes).get_mut(at..)?;
        rest.get_mut(..bytes.len())?.copy_from_slice(bytes);
        Some(())
    }

    /// All of the event's pages, or none.
    pub fn take(&mut self, event: &Event) -> Vec<Page> {
        if event.pages == 0 {
            return Vec::new();
        }
        (self.waiting)
            .remove(&(event.header.tid, event.header.time_ns))
            .filter(|pages| pages.len() == usize::from(event.pages))
            .unwrap_or_default()
    }

    pub fn forget_before(&mut self, time: u64) {
        self.waiting.retain(|(_, taken), _| *taken >= time);
        self.kept.retain(|_, kept| {
            kept.retain(|_, (taken, _)| *taken >= time);
            !kept.is_empty()
        });
    }
}

/// Puts a return address in the place of each trampoline below its call's stack pointer. Inner calls
/// come first, so those that are left are its own, or dead.
fn replace_trampolines(pages: &mut [Page], blob: &Blob, address: [u8; 8]) -> Option<()> {
    for page in pages {
        let below = blob.key.checked_sub(page.address)? / 8;
        let (words, _) = Arc::make_mut(&mut page.bytes).as_chunks_mut();
        for word in words.iter_mut().take(below as usize) {
            let value = u64::from_ne_bytes(*word) & gpufl_abi::address_mask();
            if value.is_multiple_of(PAGE_BYTES as u64) && trampoline_tag(value) == blob.detail {
                *word = address;
            }
        }
    }
    Some(())
}

/// The word at `address`.
pub fn read(pages: &[Page], address: u64) -> Option<u64> {
    let page = &pages[pages
        .partition_point(|page| page.address <= address)
        .checked_sub(1)?];
    let bytes = page
        .bytes
        .get(usize::try_from(address - page.address).ok()?..)?;
    Some(u64::from_ne_bytes(*bytes.first_chunk()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends a stack of one page, and gives its first word.
    fn send(pages: &mut Pages, tid: u32, time: u64, copy: PageCopy, word: u64) -> Option<u64> {
        let (mut blob, mut event) = (Blob::default(), Event::default());
        (blob.header.tid, blob.header.time_ns, blob.detail) = (tid, time, copy as u32);
        (event.header, event.pages) = (blob.header, 1);
        pages.add(&blob, &word.to_ne_bytes());
        read(&pages.take(&event), 0)
    }

    #[test]
    fn each_trampoline_becomes_the_return_address_of_the_nearest_call_above_it() {
        const TRAMPOLINE: u64 = 0xffff_ffff_f000;
        let (mut pages, mut blob) = (Pages::default(), Blob::default());
        let words = [TRAMPOLINE, 0x1000, TRAMPOLINE + 8, TRAMPOLINE, TRAMPOLINE];
        pages.add(&blob, bytemuck::cast_slice(&words));
        for (sp, caller) in [(16, 1u64), (32, 2)] {
            (blob.key, blob.detail) = (sp, trampoline_tag(TRAMPOLINE));
            pages.restore(&blob, &caller.to_ne_bytes());
        }
        let stack = pages.take(&Event {
            pages: 1,
            ..Event::default()
        });
        let found = [0, 8, 16, 24, 32].map(|address| read(&stack, address).unwrap());
        assert_eq!(found, [1, 0x1000, TRAMPOLINE + 8, 2, TRAMPOLINE]);
    }

    #[test]
    fn an_unchanged_page_is_the_last_that_its_thread_had_kept() {
        let pages = &mut Pages::default();
        assert_eq!(send(pages, 1, 1, PageCopy::Kept, 7), Some(7));
        assert_eq!(send(pages, 1, 2, PageCopy::Plain, 8), Some(8));
        assert_eq!(send(pages, 1, 3, PageCopy::Unchanged, 0), Some(7));
        assert_eq!(send(pages, 2, 4, PageCopy::Unchanged, 0), None);
        pages.forget_before(2);
        assert_eq!(send(pages, 1, 5, PageCopy::Unchanged, 0), None);
    }
}
