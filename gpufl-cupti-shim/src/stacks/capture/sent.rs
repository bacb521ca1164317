//! The blobs that the recorder already has. One that is forgotten here is only sent again.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use gpufl_abi::mix;
use gpufl_abi::ring::{Content, Header};

use crate::channel::Channel;
use crate::clock;

const WAYS: usize = 8;
const SETS: usize = 1 << 13;

static SENT: [[AtomicU64; WAYS]; SETS] = [const { [const { AtomicU64::new(0) }; WAYS] }; SETS];

pub fn id(channel: Channel, header: &Header, content: Content, key: u64) -> u64 {
    let parts = [header.generation.into(), content as u64, key];
    parts.into_iter().fold(mix(0, channel.serial), mix) | 1
}

fn set_of(id: u64) -> &'static [AtomicU64; WAYS] {
    &SENT[(id >> 32) as usize % SETS]
}

pub fn has(id: u64) -> bool {
    set_of(id).iter().any(|way| way.load(Acquire) == id)
}

pub fn add(id: u64) {
    let set = set_of(id);
    let any = || &set[mix(id, clock::monotonic()) as usize % WAYS];
    let free = set.iter().find(|way| way.load(Relaxed) == 0);
    free.unwrap_or_else(any).store(id, Release);
}
