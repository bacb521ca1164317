//! Teaches a process's shim its stacks, and reads the calls that it then reports without a probe.

use gpufl_abi::batch::{KnownCall, Reader, Tag};
use gpufl_abi::ring::{Blob, Content, Event, Header, Source};

use super::Follower;
use crate::clock::{self, MILLISECOND};
use crate::shim::Message;
use crate::step::Item;
use crate::track::keys::{self, KeyAction};
use crate::track::known::KnownStacks;
use crate::track::process::Process;

/// Batches with old keys go on coming for a moment after a shim is told to forget them.
const FORGET_INTERVAL: u64 = 250 * MILLISECOND;

impl Follower {
    /// Counts an event from the shim's probe, and teaches its stack to the shim once that recurs.
    pub fn teach(&mut self, process: &mut Process, event: &Event) {
        let Some(followed) = process.followed.as_deref_mut() else {
            return;
        };
        let known = &mut followed.known;
        let is_current = known.generation == event.header.generation;
        match is_current.then(|| known.keys.note(event)).flatten() {
            Some(KeyAction::Confirm(key)) => {
                (self.shim_writer).send(followed.probes.shims(), &Message::Confirm(key));
            }
            Some(KeyAction::Teach) => _ = self.teach_pattern(process, event.known_stack),
            None => {}
        }
    }

    pub(super) fn teach_pattern(&self, process: &Process, id: u32) -> Option<()> {
        let followed = process.followed.as_deref()?;
        let (known, interpreter) = (&followed.known, followed.interpreter.as_deref());
        let mut pattern = keys::pattern(known.checks(id)?, &*known.get(id)?, interpreter)?;
        if process.channel.is_some() {
            pattern.known = [known.generation, id];
        }
        (self.shim_writer).send(followed.probes.shims(), &Message::Pattern(pattern));
        Some(())
    }

    /// Makes events of the calls that a batch reports by their stack keys.
    pub fn known_calls(&mut self, process: &mut Process, sender: Header, batch: &[u8], now: u64) {
        let Ok(reader) = Reader::new(batch) else {
            return;
        };
        let shim_now = reader.header.monotonic_ns;
        let sent = clock::batch_time(&reader.header, sender.time_ns);
        let mut names = Vec::new();
        for record in reader.flatten() {
            match record.tag {
                Some(Tag::Name) => names.push(record.text),
                Some(Tag::KnownCall) => {
                    let Ok(known) = record.body::<KnownCall>() else {
                        continue;
                    };
                    let time_ns = sent.saturating_sub(shim_now.saturating_sub(known.ended_ns));
                    let index = (known.call.ranges as usize).checked_sub(1);
                    let ranges = index.and_then(|index| names.get(index).copied());
                    self.known_call(process, &known, Header { time_ns, ..sender }, ranges, now);
                }
                _ => {}
            }
        }
    }

    fn known_call(
        &mut self,
        process: &mut Process,
        call: &KnownCall,
        header: Header,
        ranges: Option<&[u8]>,
        now: u64,
    ) {
        let Some(followed) = process.followed.as_deref_mut() else {
            return;
        };
        let event_in = |known: &KnownStacks| {
            let generation = known.generation;
            known.keys.event(
                call,
                Header {
                    generation,
                    ..header
                },
            )
        };
        let previous = followed.previous.as_mut();
        let (mut event, known) = if let Some(event) = event_in(&followed.known) {
            (event, &mut followed.known)
        } else if let Some(found) = previous.and_then(|known| Some((event_in(known)?, known))) {
            found
        } else {
            // Another agent confirmed a key that this one never saw. The call has lost its stack.
            if now >= followed.next_forget {
                followed.next_forget = now + FORGET_INTERVAL;
                self.shim_writer
                    .send(followed.probes.shims(), &Message::Forget);
                followed.known.keys.teach_again();
            }
            let event = Event {
                header: Header {
                    generation: followed.known.generation,
                    ..header
                },
                call: call.call,
                source: Source::Shim as u8,
                ..Event::default()
            };
            (event, &mut followed.known)
        };
        event.call.ended_ns = 0;
        if let Some(text) = ranges {
            event.ranges = xxhash_rust::xxh3::xxh3_64(text).max(1);
            if known.keys.range_paths.insert(event.ranges) {
                let mut blob = Blob {
                    header: event.header,
                    key: event.ranges,
                    ..Blob::default()
                };
                blob.header.content = Content::RangePath as u32;
                self.items
                    .push((process.key, Item::Blob(blob, text.into())));
                followed.blob_bytes += text.len();
            }
        }
        self.event(process, event, &[], now);
    }
}
