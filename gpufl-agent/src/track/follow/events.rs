//! Gives each event of a followed process its native stack, and hands it on.

use std::sync::Arc;

use gpufl_abi::call::{Kind, flags::NO_STACK};
use gpufl_abi::ring::{Event, Source};

use super::Follower;
use crate::procfs;
use crate::step::{Item, NativeStack};
use crate::track::obstacle::Obstacle;
use crate::track::pages::{Page, read};
use crate::track::process::Process;
use crate::track::unwind;

const MAX_THREADS: usize = 16_384;
const MAX_MISSED_SAMPLES: u64 = 4096;

impl Follower {
    pub fn event(&mut self, process: &mut Process, event: Event, pages: &[Page], now: u64) {
        if !self.settings.allocations
            && matches!(
                Kind::from_raw(event.call.kind),
                Some(Kind::Alloc | Kind::Free)
            )
        {
            return;
        }
        let native = self.native_stack(process, &event, pages, now);
        let Some(followed) = &mut process.followed else {
            return;
        };
        let tid = event.header.tid;
        if followed
            .translated
            .as_mut()
            .is_some_and(|seen| seen.len() < MAX_THREADS && seen.insert(tid))
        {
            self.items.extend(
                procfs::inner_id(tid)
                    .map(|inner| (process.key, Item::Thread { inner, outer: tid })),
            );
        }
        let mut kernel_name = None;
        let is_beside_shim = matches!(
            Kind::from_raw(event.call.kind),
            Some(Kind::Backward | Kind::Block | Kind::OutOfMemory | Kind::GraphUpdate)
        );
        if event.source == Source::Symbol as u8 && !is_beside_shim {
            followed.probes.symbol_fired = true;
            followed.throttle.count(event.call.weight);
            if event.call.kind == Kind::Launch as u8 {
                kernel_name =
                    followed
                        .kernel_names
                        .get(process.pid, process.task, event.call.args[0], now);
            }
        }
        if event.source == Source::Sample as u8 {
            let [period, missed, _] = event.call.args;
            for earlier in (1..=missed.min(MAX_MISSED_SAMPLES)).rev() {
                let (mut event, native) = (event, native.clone());
                event.header.time_ns =
                    (event.header.time_ns).saturating_sub(period.saturating_mul(earlier));
                let kernel_name = None;
                self.send(
                    process,
                    Item::Event {
                        event,
                        native,
                        kernel_name,
                    },
                );
            }
        }
        self.send(
            process,
            Item::Event {
                event,
                native,
                kernel_name,
            },
        );
        self.new_generation_if_full(process);
    }

    /// Looks the stack up if eBPF recognized it. Otherwise it unwinds the copied pages, and teaches
    /// the result to eBPF, or to a shim that has none.
    fn native_stack(
        &mut self,
        process: &mut Process,
        event: &Event,
        pages: &[Page],
        now: u64,
    ) -> Option<Arc<NativeStack>> {
        let (generation, time) = (event.header.generation, event.header.time_ns);
        if event.call.flags & NO_STACK != 0 {
            return None;
        }
        if event.known_stack != 0 {
            let followed = process.followed.as_ref()?;
            if followed.known.generation == generation {
                return followed.known.get(event.known_stack);
            }
            let previous = followed
                .previous
                .as_ref()
                .filter(|it| it.generation == generation)?;
            return Some(unwind::remapped(
                previous.get(event.known_stack)?,
                &process.space,
                time,
            ));
        }
        let (id, stack) = match recognize(process, event, pages) {
            Some(found) => found,
            None => self.learn(process, event, pages, now)?,
        };
        let known = &mut process.followed.as_mut()?.known;
        if process.channel.is_some() && id != 0 && known.keys.note_copy(id) {
            self.teach_pattern(process, id);
        }
        Some(stack)
    }

    /// Unwinds a new stack. The number is what eBPF calls it, or zero.
    fn learn(
        &mut self,
        process: &mut Process,
        event: &Event,
        pages: &[Page],
        now: u64,
    ) -> Option<(u32, Arc<NativeStack>)> {
        // Unwinding would open the files that could not be opened.
        if process.obstacle == Some(Obstacle::FileLimit) {
            return None;
        }
        let (stack, teachable) = unwind::unwind(&mut self.unwinder, process, event, pages, now)?;
        let known = &mut process.followed.as_mut()?.known;
        if !teachable || !known.is_valid_at(event.header.time_ns) {
            return Some((0, NativeStack::uncached(stack.frames, stack.end)));
        }
        self.last_stack += 1;
        let tables = self.tables.as_mut().filter(|_| process.ended.is_none());
        Some(known.learn(self.last_stack, event.registers.ip, stack, tables))
    }
}

/// A copy of a stack that was learnt after the copy had been made.
fn recognize(process: &Process, event: &Event, pages: &[Page]) -> Option<(u32, Arc<NativeStack>)> {
    let known = &process.followed.as_ref()?.known;
    let is_call = event.source != Source::Sample as u8;
    if pages.is_empty() || !is_call || !known.is_valid_at(event.header.time_ns) {
        return None;
    }
    let word = |slot: u32| read(pages, event.registers.sp.checked_add(slot.into())?);
    let id = known.find(event.registers, word)?;
    Some((id, known.get(id)?))
}
