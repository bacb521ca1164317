//! Puts a copied stack together from its pages.

use std::sync::Arc;

use foldhash::HashMap;
use gpufl_abi::ring::{Blob, Event, MAX_STACK_PAGES, PageCopy};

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
