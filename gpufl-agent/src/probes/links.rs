//! Closes the links of probes in the background, and knows which are still open.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use gpufl_stacks::FileId;

use super::mappers::Mappers;
use super::plan::Purpose;
use super::turns;
use crate::mutex::lock;

/// Closing a link waits for the kernel, but several can wait at once.
const CLOSERS: usize = 16;

/// The process, if it is only one, the file, and which of its probes.
pub type Key = (Option<u32>, FileId, Purpose);
/// Nothing is sent. The channel closes when the last link that holds a sender has closed.
type Open = Sender<()>;
/// A link to close, whether it is a perf event, and the inode of its file.
type Closing = (OwnedFd, bool, u64, Open);

/// Some links. Dropping it closes them.
#[derive(Debug)]
pub struct Links {
    pub descriptors: Vec<OwnedFd>,
    are_perf_events: bool,
    inode: u64,
    open: Open,
    closers: Sender<Closing>,
}

impl Links {
    /// An empty set for perf events, which counts as a part of this one.
    pub fn for_perf_events(&self) -> Self {
        Self {
            descriptors: Vec::new(),
            are_perf_events: true,
            inode: self.inode,
            open: self.open.clone(),
            closers: self.closers.clone(),
        }
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        for link in self.descriptors.drain(..) {
            let closing = (link, self.are_perf_events, self.inode, self.open.clone());
            // With no closer left, the link closes here.
            drop(self.closers.send(closing));
        }
    }
}

pub struct Registry {
    open: Mutex<HashMap<Key, Receiver<()>>>,
    closers: Sender<Closing>,
}

impl Registry {
    pub fn start(mappers: &Mappers) -> io::Result<Self> {
        let (closers, links) = mpsc::channel();
        let links = Arc::new(Mutex::new(links));
        for _ in 0..CLOSERS {
            let (links, mappers) = (links.clone(), mappers.clone());
            let close = move |(link, is_perf_event, inode, _open): Closing| {
                mappers.wait(inode, None);
                // The link must close first.
                match is_perf_event {
                    true => turns::close(|| {
                        // The turn may have been long in coming.
                        mappers.wait(inode, None);
                        drop(link);
                    }),
                    false => drop(link),
                }
            };
            let next = move || {
                let links = lock(&links);
                links.recv().ok()
            };
            std::thread::Builder::new()
                .name("detach".into())
                .stack_size(64 << 10)
                .spawn(move || std::iter::from_fn(next).for_each(close))?;
        }
        Ok(Self {
            open: Mutex::default(),
            closers,
        })
    }

    /// Waits until the previous links with this key have closed, and returns an empty set. Links
    /// outlive an exec, and old and new ones together would report each call twice.
    pub fn begin(&self, key: Key, inode: u64) -> Links {
        let (open, closed) = mpsc::channel();
        let before = {
            let mut all = lock(&self.open);
            all.retain(|_, closed| closed.try_recv() == Err(TryRecvError::Empty));
            all.insert(key, closed)
        };
        let _ = before.map(|closed| closed.recv());
        Links {
            descriptors: Vec::new(),
            are_perf_events: false,
            inode,
            open,
            closers: self.closers.clone(),
        }
    }
}
