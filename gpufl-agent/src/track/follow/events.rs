//! Gives each event of a followed process its native stack, and hands it on.

use gpufl_abi::call::{Kind, flags::NO_STACK};
use gpufl_abi::ring::{Event, Source};

use super::Follower;
use crate::procfs;
use crate::step::{Item, NativeStack};
use crate::track::pages::Page;
use crate::track::process::Process;
use crate::track::unwind;

const MAX_THREADS: usize = 16_384;

impl Follower {
    pub fn event(&mut self, process: &mut Process, event: Event, pages: &[Page], now: u64) {
        if !self.policy.allocations
            && matches!(
                Kind::from_raw(event.call.kind),
                Some(Kind::Alloc | Kind::Free)
            )
        {
            return;
        }
        let native = if event.call.flags & NO_STACK != 0 {
            None
        } else if event.known_stack != 0 {
            process.followed.as_ref().and_then(|followed| {
                let is_current = followed.known.generation == event.header.generation;
                if is_current {
                    return followed.known.get(event.known_stack);
                }
                let previous = followed.previous.as_ref();
                let known = previous.filter(|known| known.generation == event.header.generation)?;
                let stack = known.get(event.known_stack)?;
                Some(unwind::remapped(
                    stack,
                    &process.space,
                    event.header.time_ns,
                ))
            })
        } else if process.obstacle.is_some() {
            // Unwinding would open the files that could not be opened.
            None
        } else {
            unwind::unwind(&mut self.unwinder, process, &event, pages, now).map(
                |(stack, teachable)| match process.followed.as_mut().filter(|followed| {
                    teachable && followed.known.is_valid_at(event.header.time_ns)
                }) {
                    Some(followed) => {
                        self.last_stack += 1;
                        let tables = process.ended.is_none().then_some(&mut self.tables);
                        followed
                            .known
                            .learn(self.last_stack, event.registers.ip, stack, tables)
                    }
                    None => NativeStack::uncached(stack.frames, stack.end),
                },
            )
        };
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
        if event.source == Source::Symbol as u8 && event.call.kind != Kind::Backward as u8 {
            followed.probes.symbol_fired = true;
            followed.throttle.count(event.call.weight);
            if event.call.kind == Kind::Launch as u8 {
                kernel_name =
                    followed
                        .kernel_names
                        .get(process.pid, process.task, event.call.args[0], now);
            }
        }
        self.items.push((
            process.key,
            Item::Event {
                event,
                native,
                kernel_name,
            },
        ));
        self.new_generation_if_full(process);
    }
}
