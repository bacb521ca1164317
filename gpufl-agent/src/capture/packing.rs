//! Compresses the copied stacks that wait for the tracker, to about a seventh.
//!
//! Until a stack has been taught, each of its launches brings a copy. Jobs that start together send those
//! faster than one thread can unwind or compress them, so this has threads of its own.

use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex};

use gpufl_abi::ring::Content;
use zstd::bulk::{Compressor, decompress};

use super::round::{Record, Records, Round};
use crate::mutex::lock;
use crate::priority::{self, Rank};

const LEVEL: i32 = -1;
const MAX_THREADS: usize = 4;
const CORES_PER_THREAD: usize = 4;
/// Further rounds stay as they are. The tracker would reach them before a packer did.
const MAX_OFFERS: usize = 32;

enum Calls {
    /// A packer reads them with no lock, so that the tracker need not wait for it.
    Plain(Arc<Records>),
    /// With their true length.
    Packed(Vec<u8>, usize),
}

/// A round on its way to the tracker, and its calls.
#[derive(Clone)]
pub struct Waiting(Arc<Mutex<Option<(Round, Calls)>>>);

pub struct Packers(SyncSender<Waiting>);

impl Packers {
    pub fn start() -> std::io::Result<Self> {
        let (offers, rounds) = mpsc::sync_channel::<Waiting>(MAX_OFFERS);
        let rounds = Arc::new(Mutex::new(rounds));
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        for _ in 0..cores.div_ceil(CORES_PER_THREAD).min(MAX_THREADS) {
            let (rounds, mut compressor) = (rounds.clone(), Compressor::new(LEVEL)?);
            let run = move || {
                // Capture and the tracker wait for the locks that it takes, so it is real-time too.
                priority::raise_less();
                priority::set_rank(nix::unistd::gettid(), Rank::Backlog);
                for round in std::iter::from_fn(|| lock(&rounds).recv().ok()) {
                    round.pack(&mut compressor);
                }
            };
            std::thread::Builder::new().name("pack".into()).spawn(run)?;
        }
        Ok(Self(offers))
    }

    pub fn offer(&self, round: &Waiting) {
        let _ = self.0.try_send(round.clone());
    }
}

impl Waiting {
    pub fn new(mut round: Round) -> Self {
        let calls = Calls::Plain(Arc::new(std::mem::take(&mut round.drained.calls)));
        Self(Arc::new(Mutex::new(Some((round, calls)))))
    }

    /// It leaves alone a round whose calls are not mostly pages.
    fn pack(&self, compressor: &mut Compressor) -> Option<()> {
        let plain = match &lock(&self.0).as_ref()?.1 {
            Calls::Plain(calls) => calls.clone(),
            Calls::Packed(..) => return None,
        };
        let page_len = |record| match record {
            Record::Blob(blob, bytes) if blob.header.content == Content::StackPage as u32 => {
                size_of_val(&blob) + bytes.len()
            }
            _ => 0,
        };
        let len = plain.0.len();
        // The other records outlast tracking, and so go on counting in full.
        let lasting = len - plain.iter().map(page_len).sum::<usize>();
        (2 * lasting < len).then_some(())?;
        let mut packed = compressor.compress(&plain.0).ok()?;
        packed.shrink_to_fit();
        let mut slot = lock(&self.0);
        let (round, calls) = slot.as_mut()?;
        (round.reservation).resize(round.drained.bytes() + packed.len() + lasting);
        *calls = Calls::Packed(packed, len);
        Some(())
    }

    /// The round as it was captured. It is there only once.
    pub fn take(self) -> Option<Round> {
        let (mut round, calls) = lock(&self.0).take()?;
        round.drained.calls = match calls {
            Calls::Plain(calls) => Arc::unwrap_or_clone(calls),
            Calls::Packed(bytes, len) => {
                Records(decompress(&bytes, len).expect("a packer compressed them"))
            }
        };
        Some(round)
    }
}
