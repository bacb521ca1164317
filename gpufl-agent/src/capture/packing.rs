//! Compresses the copied stacks that wait for the tracker, to about an eighth.
//!
//! Until a stack has been taught, each of its launches brings a copy. Jobs that start together send those
//! faster than one thread can unwind or compress them, so this has threads of its own.

use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gpufl_abi::ring::Content;
use zstd::bulk::{Compressor, decompress};

use super::round::{Record, Records, Round};
use crate::priority;

const LEVEL: i32 = -1;
const MAX_THREADS: usize = 4;
const CORES_PER_THREAD: usize = 4;
/// Further rounds stay as they are. The tracker would reach them before a packer did.
const MAX_OFFERS: usize = 32;

/// A round, and the true length of its calls if they are compressed.
type Contents = (Round, Option<usize>);

/// A round on its way to the tracker.
#[derive(Clone)]
pub struct Waiting(Arc<Mutex<Option<Contents>>>);

pub struct Packers(SyncSender<Waiting>);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Packers {
    pub fn start() -> std::io::Result<Self> {
        let (offers, rounds) = mpsc::sync_channel::<Waiting>(MAX_OFFERS);
        let rounds = Arc::new(Mutex::new(rounds));
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        for _ in 0..cores.div_ceil(CORES_PER_THREAD).min(MAX_THREADS) {
            let (rounds, mut compressor) = (rounds.clone(), Compressor::new(LEVEL)?);
            let run = move || {
                priority::raise();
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
    pub fn new(round: Round) -> Self {
        Self(Arc::new(Mutex::new(Some((round, None)))))
    }

    /// It leaves alone a round whose calls are not mostly pages.
    fn pack(&self, compressor: &mut Compressor) -> Option<()> {
        let mut slot = lock(&self.0);
        let (round, true_len) = slot.as_mut()?;
        let calls = &mut round.drained.calls;
        let page_len = |record| match record {
            Record::Blob(blob, bytes) if blob.header.content == Content::StackPage as u32 => {
                size_of_val(&blob) + bytes.len()
            }
            _ => 0,
        };
        let len = calls.0.len();
        // The other records outlast tracking, and so go on counting in full.
        let lasting = len - calls.iter().map(page_len).sum::<usize>();
        (2 * lasting < len).then_some(())?;
        calls.0 = compressor.compress(&calls.0).ok()?;
        calls.0.shrink_to_fit();
        *true_len = Some(len);
        round.reservation.resize(round.drained.bytes() + lasting);
        Some(())
    }

    /// The round as it was captured. It is there only once.
    pub fn take(self) -> Option<Round> {
        let (mut round, true_len) = lock(&self.0).take()?;
        if let Some(len) = true_len {
            let calls = decompress(&round.drained.calls.0, len);
            round.drained.calls = Records(calls.expect("a packer compressed them"));
        }
        Some(round)
    }
}
